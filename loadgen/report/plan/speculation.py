"""Is speculation worth it on a card, on what does that rest, and where would MTP pay?"""

from collections.abc import Iterator

from loadgen.core.vllm.draft_methods import method_named
from loadgen.core.vllm.draft_rates import length_of
from loadgen.planning.results import Advice, Cell, ContextCell, MtpMap, Plan, Rival, Strip
from loadgen.planning.search import LEAST_GAIN
from loadgen.report.document import FILES, Block, Paragraph, Shaded, Table
from loadgen.report.plan.phrases import about, judged, short
from loadgen.report.speculation import break_even_sentence, method_label
from loadgen.report.units import UNKNOWN, counted, joined, number, whole

FULL_COLOUR_AT = 0.5  # the change that gets the strongest colour

_BASES = {
    "assumed": "an assumed draft acceptance of {length}: give `{flag}`, or `--like` a run that measured it",
    "given": "the draft acceptance that you gave, {length}",
    "logged": "the draft acceptance in your log, {length}",
    "synthetic": "a synthetic draft acceptance of {length}, not the model's own",
    "measured": "the draft acceptance that the run measured, {length}",
    "from_text": "a draft acceptance of {length}, worked out from the workload's text",
}


def decisive_rival(advice: Advice) -> Rival | None:
    """The advised speculation, or else the one that came nearest."""
    return max(
        advice.speculations,
        key=lambda rival: (rival.speculation == advice.speculation, rival.change is not None, rival.change or 0),
        default=None,
    )


def what_acceptance_would_change(advice: Advice) -> str:
    if not ((rival := decisive_rival(advice)) and rival.acceptance and rival.acceptance_basis):
        return ""
    method = method_named(rival.speculation.partition("-")[0])
    flag = "--ngram-acceptance" if method and method.is_lookup else "--acceptance-length"
    own, depth = length_of(rival.acceptance), rival.acceptance_known_to or len(rival.acceptance)
    length = f"{rival.acceptance_known_length or own:.2f} tokens a step with {counted(depth, 'draft')}"
    basis = _BASES[rival.acceptance_basis].format(length=length, flag=flag)
    sentences = [f"The verdict on {method_label(rival.speculation)} rests on {basis}."]
    if depth != len(rival.acceptance):
        sentences.append(f"Carried to {counted(len(rival.acceptance), 'draft')}, that is {own:.2f}.")
    if rival.acceptance_can_turn is not None:
        wins = (rival.change or 0) > 0
        sentences.append(
            break_even_sentence(rival.speculation, rival.break_even_length, rival.published_lengths, wins=wins)
        )
    return " ".join(sentences)


def speculation_blocks(plan: Plan, advice: Advice) -> Iterator[Block]:
    rivals = sorted(advice.speculations, key=lambda rival: rival.speculation)
    helpers = next((" ".join(rival.flags[2:]) for rival in rivals if rival.flags[2:]), None)
    yield Table(
        "Each speculation against none",
        [
            "Speculation",
            "People" if advice.people else "Agents",
            "Tasks/h",
            "Change",
            "Tokens a step",
            "Ties at",
            "Verdict",
        ],
        [_row(rival, advice) for rival in rivals],
        "Each line is at its own best load. A change in brackets is within the simulator's error."
        + (f" Those that draft also have `{helpers}`." if helpers else ""),
        words=(0, 6),
        chosen=next((place for place, rival in enumerate(rivals) if rival.speculation == advice.speculation), None),
    )
    if mtp_map := advice.mtp_map:
        strips = [strip for strip in mtp_map.strips if strip.agents == advice.agents]
        yield Paragraph(" ".join([*(_by_size(mtp_map, strip) for strip in strips), *_by_context(mtp_map)]))
        yield from (_size_map(mtp_map), _context_map(mtp_map))


def _row(rival: Rival, advice: Advice) -> list[str]:
    if rival.speculation == advice.speculation:
        verdict = "advised"
    elif rival.change is None:
        verdict = "meets the limits" if rival.better else "misses the limits"
    else:
        unsure = "worth measuring" if rival.change > LEAST_GAIN - 1 else "no gain"
        verdict = {"faster": "gains", "slower": "loses"}.get(str(rival.verdict), unsure)
    length = f"{length_of(rival.acceptance):.2f}" if rival.acceptance else UNKNOWN
    tie = f"{rival.break_even_length:.2f}" if rival.break_even_length else UNKNOWN
    return [
        method_label(rival.speculation),
        whole(rival.agents),
        about(rival.capacity_per_hour),
        judged(rival.change, rival.verdict),
        length,
        tie,
        verdict,
    ]


def _by_size(mtp_map: MtpMap, strip: Strip) -> str:
    lead = f"With {counted(strip.agents, 'agent')}, {method_label(mtp_map.speculation)}"
    if strip.break_even_kv_tokens is None:
        return f"{lead} is slower with a KV cache of any size."
    if all(cell.change > 0 for cell in strip.cells):
        return f"{lead} is ahead with any KV cache that was tried."
    return (
        f"{lead} breaks even at about {whole(strip.break_even_kv_tokens)} KV tokens before it is turned on, and this "
        f"card has {whole(mtp_map.kv_cache_tokens)}."
    )


def _by_context(mtp_map: MtpMap) -> Iterator[str]:
    turning = [strip for strip in mtp_map.by_context if strip.break_even_context]
    if ends := [f"{whole(strip.break_even_context)} tokens with {counted(strip.agents, 'agent')}" for strip in turning]:
        yield f"Its gain ends at a context of about {joined(ends)}."


def _size_map(mtp_map: MtpMap) -> Table:
    """A strip's last cell holds for the larger sizes too."""
    rows: list[list[str | Shaded]] = []
    for strip in mtp_map.strips:
        cells = [_shaded(cell, "tasks") for cell in strip.cells]
        rows.append([whole(strip.agents), *cells, *cells[-1:] * (len(mtp_map.sizes) - len(cells))])
    return Table(
        f"Where {method_label(mtp_map.speculation)} wins, by KV size",
        ["Agents", *map(short, mtp_map.sizes)],
        rows,
        "Its change in tasks an hour, if the card had more or less memory. Columns are KV tokens without "
        f"speculation, of which this card has {short(mtp_map.kv_cache_tokens)}.",
        shown_in=FILES,
    )


def _context_map(mtp_map: MtpMap) -> Table:
    contexts = sorted({cell.context for strip in mtp_map.by_context for cell in strip.cells})
    rows: list[list[str | Shaded]] = []
    for strip in mtp_map.by_context:
        cells = [_shaded(cell, "turns", "" if cell.all_fit else "*") for cell in strip.cells]
        rows.append([whole(strip.agents), *cells, *[UNKNOWN] * (len(contexts) - len(cells))])
    return Table(
        f"Where {method_label(mtp_map.speculation)} wins, by context",
        ["Agents", *map(short, contexts)],
        rows,
        "Its change in turns an hour on this card, if each agent held so many tokens of its own. With a *, the "
        "contexts do not all fit.",
        shown_in=FILES,
    )


def _shaded(cell: Cell | ContextCell, unit: str, mark: str = "") -> Shaded:
    shade = 0 if cell.verdict == "inconclusive" else max(-1, min(1, cell.change / FULL_COLOUR_AT))
    detail = f"{number(cell.mtp_per_hour)} {unit} an hour with MTP, and {number(cell.baseline_per_hour)} without"
    return Shaded(judged(cell.change, cell.verdict) + mark, shade, detail)
