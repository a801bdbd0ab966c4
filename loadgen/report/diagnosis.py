"""A diagnosis as a document."""

import shlex
from collections.abc import Callable

from loadgen.core.warnings import Kind, of_kind
from loadgen.diagnosis.causes import LEAST_GAIN
from loadgen.diagnosis.results import Cause, Diagnosis, Finding, Reproduced
from loadgen.diagnosis.twin import TIME_AGREES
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
_FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "cached_fraction": ("Prompt tokens cached (fitted)", percent),
    "request_s": ("Time for a request", seconds),
    "decode_s": ("  of which decoding", seconds),
    "preemptions_per_request": ("Preemptions for 100 requests", lambda each: f"{100 * each:,.1f}"),
}


def has_nothing_to_show(diagnosis: Diagnosis) -> bool:
    """No finding, and no simulation that failed or missed the figures. The terminal then gets the verdict alone."""
    failed = diagnosis.card and diagnosis.why_unpriced
    return not (diagnosis.findings or failed) and all(row.agrees for row in diagnosis.check)


def diagnosis_document(diagnosis: Diagnosis) -> Document:
    found, brief = diagnosis.findings, has_nothing_to_show(diagnosis)
    detail = FILES if brief else EVERYWHERE
    blocks: list[Block] = [
        *(_finding(place, finding) for place, finding in enumerate(found, 1)),
        Paragraph(_headroom(diagnosis) if found else ""),
        Paragraph(diagnosis.why_unpriced or "", shown_in=detail),
        Table(
            "Does the simulation reproduce the server?",
            ["Mean", "Measured", "Simulated", "Agrees"],
            list(map(_checked, diagnosis.check)),
            note=f"Two times agree if they are within a factor of {TIME_AGREES:g}.",
            shown_in=detail,
        ),
        Facts(_traffic(diagnosis), "The traffic of one replica", shown_in=FILES),
        Code(
            "To search all flags",
            "" if diagnosis.why_unpriced else f"loadgen plan --like {shlex.quote(diagnosis.folder)}",
            shown_in=detail,
        ),
    ]
    warnings = of_kind(diagnosis.warnings, Kind.POOR_FIT) if brief else diagnosis.warnings
    return Document("Diagnosis", _verdict(diagnosis), blocks, subtitle=_subtitle(diagnosis), warnings=warnings)


def _subtitle(diagnosis: Diagnosis) -> str:
    observed = diagnosis.observed
    parts = (
        f"judged by {diagnosis.period}",
        counted(observed.requests, "request"),
        observed.replicas > 1 and counted(observed.replicas, "replica"),
        observed.restarts and counted(observed.restarts, "restart"),
        vllm(diagnosis.vllm_version),
        diagnosis.model,
        diagnosis.card,
    )
    return " · ".join(str(part) for part in parts if part)


def _verdict(diagnosis: Diagnosis) -> str:
    if not diagnosis.findings:
        room = _headroom(diagnosis)
        has_room = diagnosis.headroom and diagnosis.headroom.most_agents > diagnosis.headroom.agents
        ending = f", {'and' if has_room else 'but'} {room[0].lower()}{room[1:]}" if room else "."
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
    label = "Or add this, which has the same effect" if "None" in finding.flags else "Add to the server's flags"
    return Section(f"{place}. {_CAUSES[finding.cause]}", [Facts(rows), Code(label, shlex.join(finding.flags))])


def _headroom(diagnosis: Diagnosis) -> str:
    if (room := diagnosis.headroom) is None:
        return ""
    limit = f"later steps' first token within {room.max_ttft:g} s at p95"
    if not room.most_agents:
        return f"In simulation, not even one agent keeps {limit}."
    most, today = counted(room.most_agents, "agent"), counted(room.agents, "agent")
    subject = "the average replica" if diagnosis.observed.replicas > 1 else "the server" if diagnosis.findings else "it"
    if room.most_agents > room.agents:
        return (
            f"In simulation {subject} can go from about {room.agents} to {most} and finish {percent(room.change)} "
            f"more tasks an hour, with {limit}."
        )
    if room.change >= LEAST_GAIN:
        return (
            f"In simulation {subject} is overloaded with its present flags: {most} would finish "
            f"{percent(room.change)} more tasks an hour than the {room.agents} or so that it has."
        )
    if room.change <= -LEAST_GAIN:
        return (
            f"In simulation {subject} must go from about {room.agents} down to {most} to keep {limit}, and would "
            f"then finish {percent(-room.change)} fewer tasks an hour."
        )
    return (
        f"In simulation {subject} is full with about {today}: with more, it would gain little or fail to keep {limit}."
    )


def _checked(row: Reproduced) -> list[str]:
    name, as_text = _FIGURES[row.figure]
    return [name, as_text(row.measured), as_text(row.simulated), "yes" if row.agrees else "no"]


def _traffic(diagnosis: Diagnosis) -> list[tuple[str, str]]:
    observed, traffic = diagnosis.observed, diagnosis.traffic
    basis = "estimated" if observed.paused is None else "measured"  # without the gauges, it comes from the mean batch
    return [
        ("Prompt (measured)", f"{whole(observed.prompt_tokens)} tokens, {percent(observed.cached_fraction)} cached"),
        ("Reply (measured)", f"{whole(observed.output_tokens)} tokens"),
        ("First token (measured)", f"{seconds(observed.ttft_s)}, of which {seconds(observed.queue_s)} in the queue"),
        (f"In flight ({basis})", f"{number(observed.in_flight)} requests"),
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
