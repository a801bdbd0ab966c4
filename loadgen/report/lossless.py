"""The terminal's view of a recording, and of a comparison of two."""

from rich.text import Text

from loadgen.lossless.results import Example, Finding, LosslessComparison, LosslessRecording, PartFigures
from loadgen.report.terminal import console, print_table, printable
from loadgen.report.units import UNKNOWN, counted, number, percent, whole

_VERDICTS = {
    "equivalent": ("Equivalent", "bold green"),
    "not_equivalent": ("Not equivalent", "bold red"),
    "inconclusive": ("Inconclusive", "bold yellow"),
}


def print_recording(recording: LosslessRecording) -> None:
    out = console()
    replies = counted(sum(part.replies for part in recording.parts), "answer")
    scores = counted(sum(score.nll is not None for score in recording.scores), "prompt score")
    out.print(printable(f"Recorded {replies} and {scores} from {recording.model}"), style="bold", end="\n\n")
    print_table(
        ("Condition", "Replies", "Failed", "Right", "Length", "Cut off", "Loops", "Garbage", "Running", "Accepted"),
        map(_recorded_row, recording.parts),
    )
    out.print(printable(f"\nRecording: {recording.folder}"), style="dim")


def print_comparison(comparison: LosslessComparison) -> None:
    out = console()
    out.print(Text.assemble(_VERDICTS[comparison.verdict], ". ", printable(comparison.sentence)))
    if not comparison.parts:
        return
    out.print()
    _print_parts(comparison)
    for finding in comparison.findings:
        _print_finding(finding)
    if comparison.findings:
        return
    lists = {
        "In doubt": comparison.doubts,
        "Exercised": comparison.exercised,
        "Not exercised": comparison.not_exercised,
    }
    for title, items in lists.items():
        if items:
            out.print(f"\n{title}", style="bold")
            out.print(printable("\n".join(f"  {item}" for item in items)))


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


def _print_parts(comparison: LosslessComparison) -> None:
    print_table(
        ("Condition", "Compared", "Same", "Near-tie", "Unclear", "Fault", "Swing", "Length", "Right", "Accepted"),
        (
            (
                part.title,
                *map(whole, (part.compared, part.identical, part.near_ties, part.undecided, part.faults)),
                number(part.largest_swing),
                _change(whole(part.baseline.mean_output_tokens), whole(part.candidate.mean_output_tokens)),
                _change(percent(part.baseline.accuracy), percent(part.candidate.accuracy)),
                percent(part.candidate.acceptance_rate),
            )
            for part in comparison.parts
        ),
    )
    floor = "" if comparison.floor_swing is None else f" The baseline's own largest is {comparison.floor_swing:.2f}."
    console().print(
        f"A swing is the gap in logprobs, in nats. Over {comparison.swing_limit:.2f} is a fault.{floor}", style="dim"
    )


def _change(before: str, after: str) -> str:
    return UNKNOWN if before == after == UNKNOWN else f"{before} → {after}"


def _print_finding(finding: Finding) -> None:
    out = console()
    out.print(Text.assemble((f"\n{finding.kind}", "bold red"), ": ", printable(finding.summary)))
    for example in finding.examples:
        _print_example(example)
    if finding.way_out:
        out.print(Text.assemble(("  Known way out: ", "bold"), finding.way_out))


def _print_example(example: Example) -> None:
    out = console()
    bound = "at least " if example.swing_is_bound else ""
    swing = "" if example.swing is None else f", swing {bound}{example.swing:.1f}"
    out.print(_one_line(f"  {example.condition}{swing}: {example.prompt}"), style="dim", no_wrap=True)
    for label, text, colour in (("baseline", example.baseline, "green"), ("candidate", example.candidate, "red")):
        shared = _one_line(example.shared) + "│" * bool(example.shared)
        out.print(Text.assemble(f"    {label:<10} ", shared, (_one_line(text), colour)))


def _one_line(text: str) -> str:
    return printable(text.replace("\n", "⏎"))
