"""A comparison in words and as a table, for whichever view shows it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, repeat
from pathlib import Path

from loadgen.analysis.comparison.comparability import KV_TOLERANCE
from loadgen.analysis.comparison.results import Comparison, Metric
from loadgen.analysis.run.summary import Summary
from loadgen.report.terminal import console, print_table, printable
from loadgen.report.units import number, percent, whole

NOTABLE_SHARE = 0.1  # of steps, moved from one reuse bucket to another
OF_LAUNCHES = "The rate is the mean over the launches. The other figures are the median launch's."
_FRACTIONS = {
    1 / 10: "A tenth",
    1 / 5: "A fifth",
    1 / 4: "A quarter",
    1 / 3: "A third",
    1 / 2: "Half",
    2 / 3: "Two thirds",
    3 / 4: "Three quarters",
    4 / 5: "Four fifths",
    9 / 10: "Nine tenths",
}


def print_comparison(comparison: Comparison, labels: tuple[str, str], summaries: Sequence[Summary]) -> None:
    """`summaries` are the baseline's, the candidate's and, if there is one, the control's."""
    baseline, candidate, *controls = summaries
    repeated = max(comparison.launches) > 1
    means = (comparison.baseline, comparison.candidate, comparison.control) if repeated else ()
    print_table(*comparison_table(zip((*labels, "  control"), summaries, strict=False), comparison.metric, means))
    if repeated:
        console().print(OF_LAUNCHES, style="dim")
    verdict, *reasons = verdict_sentences(
        comparison,
        candidate=labels[1],
        baseline=baseline,
        candidate_summary=candidate,
        control=controls[0] if controls else None,
    )
    console().print(printable(f"\n{verdict}"), style="bold")
    for reason in reasons:
        console().print(printable(reason))


def folder_labels(baseline: Path, candidate: Path) -> tuple[str, str]:
    """The last part in which the two paths differ."""
    pairs = zip(reversed(baseline.resolve().parts), reversed(candidate.resolve().parts), strict=False)
    return next((pair for pair in pairs if pair[0] != pair[1]), ("baseline", "candidate"))


def comparison_table(
    arms: Iterable[tuple[str, Summary]], metric: Metric | None = None, means: Sequence[float | None] = ()
) -> tuple[list[str], list[list[str]]]:
    """The header, and a row for each label and summary. Without `metric`, it is solved tasks if all arms have them.

    `means` are rates over several launches, which stand in for the summaries' own, so as to agree with the verdict.
    """
    arms = list(arms)
    solved = metric == "solved_per_hour" if metric else all(summary.solved is not None for _, summary in arms)
    columns: dict[str, Callable[[Summary], str]] = {
        "Cached": lambda s: percent(s.cached_fraction),
        "Full": lambda s: percent(s.reuse.full if s.reuse else None),
        "One short": lambda s: percent(s.reuse.one_block_short if s.reuse else None),
        "None": lambda s: percent(s.reuse.none if s.reuse else None),
        "J/solved" if solved else "J/task": lambda s: number(s.joules_per_solved_task if solved else s.joules_per_task),
    }
    sources = {summary.source for _, summary in arms}
    rows = []
    for (label, summary), mean in zip(arms, chain(means, repeat(None)), strict=False):
        marks = {"simulated": summary.source == "simulated" and len(sources) > 1, "partial": summary.partial}
        marked = label + "".join(f" ({mark})" for mark, applies in marks.items() if applies)
        rate = mean or (summary.solved_per_hour if solved else summary.tasks_per_hour)
        rows.append(
            [marked, whole(summary.kv_cache_tokens), number(rate), *(cell(summary) for cell in columns.values())]
        )
    server = "Server (simulated)" if sources == {"simulated"} else "Server"
    return [server, "KV tokens", "Solved/h" if solved else "Tasks/h", *columns], rows


def verdict_sentences(
    comparison: Comparison, *, candidate: str, baseline: Summary, candidate_summary: Summary, control: Summary | None
) -> list[str]:
    """The verdict, then why, then how sure. The first sentence can stand alone."""
    return [
        *_verdict(comparison, candidate, more_memory=_kv_ratio(baseline, candidate_summary) > 1 + KV_TOLERANCE),
        *_causes(comparison, baseline, candidate_summary, control),
        *_certainty(comparison),
        *_turning_point(comparison),
        *_reverse_control(comparison),
    ]


def _verdict(comparison: Comparison, name: str, *, more_memory: bool) -> Iterator[str]:
    """Speculation only takes memory: a candidate that has more differs in something else, which may be the cause."""
    mark = " (simulated)" if comparison.source == "simulated" else ""
    advise = comparison.adds_speculation and comparison.like_for_like and not more_memory
    if comparison.answers == "not_equivalent":
        advice = f"Leave {name} off" if comparison.adds_speculation else f"Do not use {name}"
        speed = f" It {_speed(comparison)}{mark}." if comparison.interval else ""
        yield f"{advice}: it changes the answers, which no speed makes up for.{speed}"
    elif comparison.interval is None:
        yield f"No verdict on {name}{mark}. {comparison.why_no_interval or ''}".strip()
    elif comparison.verdict == "inconclusive":
        noise = "the simulator's error" if comparison.interval_basis == "simulator_error" else "the noise"
        yield f"No clear difference{mark}: {name} {_speed(comparison)}, which is within {noise}{_plain(comparison)}."
    elif advise:
        advice = f"Turn {name} on" if comparison.verdict == "faster" else f"Leave {name} off"
        yield f"{advice}{mark}: it {_speed(comparison)}{_plain(comparison)}."
    else:
        yield f"{comparison.verdict.capitalize()}{mark}: {name} {_speed(comparison)}{_plain(comparison)}."
    if comparison.interval and not comparison.like_for_like:
        yield "The arms differ in more than the server's settings: see the warnings."
    if comparison.answers == "inconclusive":
        yield "The check on its answers was inconclusive."
    elif comparison.answers == "equivalent":
        yield "The check on its answers found no change."


def _speed(comparison: Comparison) -> str:
    verb = "solves" if comparison.metric == "solved_per_hour" else "finishes"
    return f"{verb} {_more(comparison.change or 0)} tasks an hour"


def _plain(comparison: Comparison) -> str:
    if (plain := comparison.plain_change) is None or abs(plain) < 0.05:
        return ""
    if (plain > 0) != ((comparison.change or 0) > 0):
        lead = ", though it"
    else:
        lead = ". It" if comparison.verdict == "inconclusive" else ", and"
    return f"{lead} makes {_more(plain)} tokens a second on short prompts"


def _causes(comparison: Comparison, baseline: Summary, candidate: Summary, control: Summary | None) -> Iterator[str]:
    share, kv_ratio = comparison.memory_share, _kv_ratio(baseline, candidate)
    if share is not None:
        if comparison.verdict == "inconclusive":
            yield "It does finish fewer tasks an hour, but the luck of grading blurs how many fewer it solves."
        memory = "the memory that it takes from the KV cache" if comparison.adds_speculation else "its smaller KV cache"
        yield f"{_fraction(share)} of the loss is {memory}."
        if share < 0.9 and control and (rest := _other_loss(comparison, control, candidate)):
            yield f"{'The rest' if share >= 0.05 else 'It'} {rest}"
    elif comparison.verdict == "slower":
        if kv_ratio < 1 - KV_TOLERANCE and _evicted(candidate) >= NOTABLE_SHARE:
            yield (
                f"Its KV cache is {percent(1 - kv_ratio)} smaller, and {percent(_lost(candidate))} of its steps "
                f"compute their history again, against {percent(_lost(baseline))}."
                + " A control would say how much of the loss that explains."
                * comparison.adds_speculation
            )
        elif rest := _other_loss(comparison, baseline, candidate):
            yield f"The loss {rest}"
    elif comparison.verdict == "faster" and _lost(baseline) - _lost(candidate) >= NOTABLE_SHARE and candidate.reuse:
        cause = f"Its KV cache is {percent(kv_ratio - 1)} larger" if kv_ratio > 1 + KV_TOLERANCE else "It reuses more"
        yield (
            f"{cause}: {percent(_lost(candidate))} of its steps compute their history again, "
            f"against {percent(_lost(baseline))}."
        )


def _other_loss(comparison: Comparison, reference: Summary, candidate: Summary) -> str | None:
    """What the reuse buckets say of the candidate's loss against `reference`, as the predicate of a sentence."""
    if reference.reuse is None or candidate.reuse is None:
        return None
    short, was_short = candidate.reuse.one_block_short, reference.reuse.one_block_short
    signs = []
    if short - was_short >= NOTABLE_SHARE:
        signs.append(f"{percent(short)} of its steps are one block short, against {percent(was_short)}")
    if _evicted(candidate) - _evicted(reference) >= NOTABLE_SHARE:
        steps = "" if signs else " of its steps"
        signs.append(
            f"{percent(_lost(candidate))}{steps} compute their history again, against {percent(_lost(reference))}"
        )
    if signs:
        whose = "baseline" if comparison.memory_share is None else "control"
        return f"goes with worse reuse than the {whose}'s: {', and '.join(signs)}."
    ours, theirs = reference.preemptions, candidate.preemptions
    if ours is not None and theirs is not None and theirs - ours >= max(ours, NOTABLE_SHARE * candidate.steps):
        return f"does not show in the reuse buckets, but it preempts {theirs:,} requests, against {ours:,}."
    cause = ", which points to the cost of drafting" if comparison.adds_speculation else ""
    return f"does not show in the reuse buckets{cause}."


def _kv_ratio(baseline: Summary, candidate: Summary) -> float:
    ours, theirs = baseline.kv_cache_tokens, candidate.kv_cache_tokens
    return theirs / ours if ours and theirs else 1.0


def _evicted(summary: Summary) -> float:
    """Where speculation drops the last block, a step with only one to reuse counts as `none` without any eviction."""
    drops_a_block = summary.reuse is not None and summary.reuse.one_block_short >= NOTABLE_SHARE
    return _lost(summary) - ((summary.only_block_missed or 0) if drops_a_block else 0)


def _lost(summary: Summary) -> float:
    return summary.reuse.partial + summary.reuse.none if summary.reuse else 0.0


def _reverse_control(comparison: Comparison) -> Iterator[str]:
    if comparison.reverse_control is not None and comparison.baseline and comparison.interval:
        verb = "solves" if comparison.metric == "solved_per_hour" else "finishes"
        change = comparison.reverse_control / comparison.baseline - 1
        yield f"Given the baseline's KV size, it {verb} {_more(change)} tasks an hour."


def _certainty(comparison: Comparison) -> Iterator[str]:
    if comparison.interval is None:
        return
    low, high = comparison.interval
    ours, theirs = comparison.launches
    launches = f"{ours} launches of each" if ours == theirs else f"{ours} and {theirs} launches"
    basis = {
        "launches": f"at 95%, from {launches}",
        "batch_means": "at 95%; provisional, until launches are repeated",
        "simulator_error": "by the simulator's error",
    }[comparison.interval_basis or "batch_means"]
    if low <= 0 <= high:
        yield f"A loss of more than {_size(low)} and a gain of more than {_size(high)} are ruled out ({basis})."
    else:
        yield f"The change lies between {signed_percent(low)} and {signed_percent(high)} ({basis})."


def _turning_point(comparison: Comparison) -> Iterator[str]:
    if comparison.interval is None:
        return
    if comparison.acceptance_can_turn is False:
        yield "By simulation, no draft acceptance would turn this."
    elif (acceptance := comparison.turning_acceptance) is not None:
        yield f"By simulation, it ties with the baseline when {percent(acceptance)} of first drafts are accepted."


def _fraction(share: float) -> str:
    if share < 0.05:
        return "None" if share == 0 else "Almost none"
    if share > 0.95:
        return "All" if share == 1 else "Almost all"
    nearest = min(_FRACTIONS, key=lambda fraction: abs(fraction - share))
    return _FRACTIONS[nearest] if abs(nearest - share) <= 0.025 else percent(share)


def _more(change: float) -> str:
    return "about as many" if abs(change) < 0.0005 else f"{_size(change)} {'more' if change > 0 else 'fewer'}"


def signed_percent(change: float) -> str:
    return f"{'+' if change > 0 else '−'}{_size(change)}"


def _size(change: float) -> str:
    return f"{abs(change):.{1 if abs(change) < 0.0295 else 0}%}"
