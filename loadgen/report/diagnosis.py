"""A diagnosis as a document."""

import shlex

from loadgen.core.warnings import Kind, of_kind
from loadgen.diagnosis.results import Cause, Diagnosis, Finding, Reproduced
from loadgen.report.document import EVERYWHERE, FILES, Block, Code, Document, Facts, Paragraph, Section, Table
from loadgen.report.spreadsheet import csv_text
from loadgen.report.units import counted, number, percent, seconds, signed_percent, vllm, whole

_CAUSES: dict[Cause, str] = {
    "evictions": "The KV cache evicts history that the agents still need",
    "queueing": "Requests queue behind --max-num-seqs",
    "prefix_caching_off": "Prefix caching is off",
    "changing_prompts": "The prompts seem to change, so the cache cannot help",
    "speculation_loses": "Speculation costs more than it gains",
    "uneven_replicas": "The replicas are loaded unevenly",
}
_FIGURES = {
    "cached_fraction": ("Prompt tokens cached (fitted)", percent),
    "request_s": ("Time for a request", seconds),
    "decode_s": ("  of which decoding", seconds),
    "preemptions_per_request": ("Preemptions a request", number),
}


def diagnosis_document(diagnosis: Diagnosis) -> Document:
    """A healthy server gets its verdict alone in the terminal, unless the simulation misses its figures."""
    found, observed = diagnosis.findings, diagnosis.observed
    doubtful = not all(row.agrees for row in diagnosis.check)
    detail = EVERYWHERE if found or doubtful else FILES
    served = f"{counted(observed.requests, 'request')} on {counted(observed.replicas, 'replica')}"
    restarts = f", with {counted(observed.restarts, 'restart')}" * bool(observed.restarts)
    server = ", ".join(filter(None, (diagnosis.model, diagnosis.card, vllm(diagnosis.vllm_version))))
    blocks: list[Block] = [
        *(_finding(place, finding) for place, finding in enumerate(found, 1)),
        Paragraph(_headroom(diagnosis) if found else ""),
        Paragraph(diagnosis.why_unpriced or "", shown_in=detail),
        Paragraph(f"This is judged by {diagnosis.period}: {served}{restarts} ({server}).", "quiet", shown_in=detail),
        Table(
            "The check", ["Mean", "Measured", "Simulated", ""], list(map(_checked, diagnosis.check)), shown_in=detail
        ),
        Facts(_traffic(diagnosis), "The traffic of one replica", shown_in=FILES),
        Code(
            "To search all flags",
            f"loadgen plan --like {shlex.quote(diagnosis.folder)}" * bool(diagnosis.card),
            shown_in=detail,
        ),
    ]
    warnings = diagnosis.warnings if found or doubtful else of_kind(diagnosis.warnings, Kind.POOR_FIT)
    return Document("Diagnosis", _verdict(diagnosis), blocks, warnings=warnings)


def _verdict(diagnosis: Diagnosis) -> str:
    if not diagnosis.findings:
        room = _headroom(diagnosis)
        ending = f", and {room[0].lower()}{room[1:]}" if room else "."
        return f"The metrics show nothing that holds this server back{ending}"
    first = diagnosis.findings[0]
    if first.change is None:
        return f"{_CAUSES[first.cause]}."
    size = "up to" if first.could_be else "about"
    return (
        f"{_CAUSES[first.cause]}: in simulation, the cure finishes {size} {percent(first.change)} more tasks an hour."
    )


def _finding(place: int, finding: Finding) -> Section:
    rows = [("Evidence", finding.evidence), ("Cure", finding.cure)]
    if finding.change is not None and finding.change_range:
        low, high = map(signed_percent, finding.change_range)
        rows.append(
            (
                "Gain",
                f"{signed_percent(finding.change)} tasks an hour with the same agents (simulated; {low} to {high}).",
            )
        )
    rows += [("Doubt", finding.doubt)] if finding.doubt else []
    return Section(
        f"{place}. {_CAUSES[finding.cause]}", [Facts(rows), Code("Add to `vllm serve`", shlex.join(finding.flags))]
    )


def _headroom(diagnosis: Diagnosis) -> str:
    if (room := diagnosis.headroom) is None:
        return ""
    limit = f"later steps' first token within {room.max_ttft:g} s at p95"
    if not room.most_agents:
        return f"In simulation, not even one agent keeps {limit}."
    most, subject = counted(room.most_agents, "agent"), "each replica" if diagnosis.observed.replicas > 1 else "it"
    if room.most_agents <= room.agents:
        return (
            f"In simulation {subject} has no room for more load: it has about {room.agents} agents, and does best "
            f"with {room.most_agents}, which keeps {limit}."
        )
    return (
        f"In simulation {subject} can go from about {room.agents} to {most} and finish {percent(room.change)} more "
        f"tasks an hour, with {limit}."
    )


def _checked(row: Reproduced) -> list[str]:
    name, as_text = _FIGURES[row.figure]
    return [name, as_text(row.measured), as_text(row.simulated), "agrees" if row.agrees else "differs"]


def _traffic(diagnosis: Diagnosis) -> list[tuple[str, str]]:
    observed, traffic = diagnosis.observed, diagnosis.traffic
    return [
        ("Prompt (measured)", f"{whole(observed.prompt_tokens)} tokens, {percent(observed.cached_fraction)} cached"),
        ("Reply (measured)", f"{whole(observed.output_tokens)} tokens"),
        ("First token (measured)", f"{seconds(observed.ttft_s)}, of which {seconds(observed.queue_s)} in the queue"),
        ("In flight (measured)", f"{number(observed.in_flight)} requests"),
        ("Agents (fitted)", f"{traffic.agents}, which pause for {seconds(traffic.pause_s)} between steps"),
        (
            "Sessions (fitted)",
            f"{whole(traffic.shared_tokens)} shared tokens; each step adds {whole(traffic.growth_tokens)}",
        ),
    ]


def diagnosis_csv(diagnosis: Diagnosis) -> str:
    return csv_text(
        [
            {"cause": each.cause, "change": each.change}
            | dict(zip(("change_low", "change_high"), each.change_range or (None, None), strict=True))
            | {"flags": shlex.join(each.flags), "evidence": each.evidence, "cure": each.cure}
            for each in diagnosis.findings
        ]
    )
