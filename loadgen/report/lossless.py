"""The documents of a recording of answers, and of a comparison of two."""

from collections.abc import Iterator
from pathlib import Path

from loadgen.lossless.results import Example, LosslessComparison, LosslessRecording, PartFigures
from loadgen.report.document import (
    EVERYWHERE,
    FILES,
    TERMINAL,
    Block,
    Bullets,
    Divergence,
    Document,
    Paragraph,
    Section,
    Table,
)
from loadgen.report.units import UNKNOWN, counted, number, percent, whole


def recording_document(recording: LosslessRecording) -> Document:
    replies = counted(sum(part.replies for part in recording.parts), "answer")
    scores = counted(sum(score.nll is not None for score in recording.scores), "prompt score")
    header = ("Condition", "Replies", "Failed", "Right", "Length", "Cut off", "Loops", "Garbage", "Running", "Accepted")
    blocks = [
        Table("Conditions", header, list(map(_recorded_row, recording.parts))),
        Paragraph(f"Recording: {recording.folder}", "quiet", shown_in=TERMINAL),
    ]
    verdict = f"Recorded {replies} and {scores} from {recording.model}"
    return Document(Path(recording.folder).resolve().name, verdict, blocks, warnings=recording.warnings)


def answers_document(comparison: LosslessComparison) -> Document:
    verdict = f"{comparison.verdict.replace('_', ' ').capitalize()}. {comparison.sentence}"
    blocks = [_parts_table(comparison), *_evidence(comparison)] if comparison.parts else []
    return Document("Do the answers change?", verdict, blocks, warnings=comparison.warnings)


def answers_section(label: str, comparison: LosslessComparison) -> Section:
    """For one of a study's arms."""
    title = f"{label}: {comparison.verdict.replace('_', ' ')}"
    return Section(title, [Paragraph(comparison.sentence), *_evidence(comparison)])


def _evidence(comparison: LosslessComparison) -> Iterator[Block]:
    for finding in comparison.findings:
        yield Paragraph(f"{finding.kind}: {finding.summary}", "bad")
        yield from map(_example, finding.examples)
        yield Paragraph(f"Known way out: {finding.way_out}" if finding.way_out else "")
    lists = {
        "In doubt": comparison.doubts,
        "Exercised": comparison.exercised,
        "Not exercised": comparison.not_exercised,
    }
    for title, items in lists.items():
        yield Bullets(title, items, shown_in=FILES if comparison.findings else EVERYWHERE)


def _example(example: Example) -> Divergence:
    bound = "at least " if example.swing_is_bound else ""
    swing = "" if example.swing is None else f", swing {bound}{example.swing:.1f}"
    endings = {"baseline": example.baseline, "candidate": example.candidate}
    return Divergence(f"{example.condition}{swing}: {example.prompt}", example.shared, endings)


def _recorded_row(part: PartFigures) -> list[str]:
    counts = part.finish_reasons.get("length", 0), part.loops, part.garbage, part.most_running
    return [
        part.title,
        whole(part.replies),
        whole(part.failed),
        percent(part.accuracy),
        whole(part.mean_output_tokens),
        *map(whole, counts),
        percent(part.acceptance_rate),
    ]


def _parts_table(comparison: LosslessComparison) -> Table:
    header = ("Condition", "Compared", "Same", "Near-tie", "Unclear", "Fault", "Swing", "Length", "Right", "Accepted")
    rows = [
        (
            part.title,
            *map(whole, (part.compared, part.identical, part.near_ties, part.undecided, part.faults)),
            number(part.largest_swing),
            _change(whole(part.baseline.mean_output_tokens), whole(part.candidate.mean_output_tokens)),
            _change(percent(part.baseline.accuracy), percent(part.candidate.accuracy)),
            percent(part.candidate.acceptance_rate),
        )
        for part in comparison.parts
    ]
    floor = "" if comparison.floor_swing is None else f" The baseline's own largest is {comparison.floor_swing:.2f}."
    note = f"A swing is the gap in logprobs, in nats. Over {comparison.swing_limit:.2f} is a fault.{floor}"
    return Table("Conditions", header, rows, note)


def _change(before: str, after: str) -> str:
    return UNKNOWN if before == after == UNKNOWN else f"{before} → {after}"
