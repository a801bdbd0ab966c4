"""Why one server finishes more or fewer tasks than another, from what their runs show."""

from collections.abc import Iterator

from loadgen.analysis.run.summary import Summary

NOTICEABLE = 0.03


def why_rates_differ(ours: Summary, theirs: Summary) -> str:
    """A clause to follow "since". Only what pulls the same way as the result is named."""
    faster = (ours.steady_tasks_per_hour or ours.tasks_per_hour or 0) >= (
        theirs.steady_tasks_per_hour or theirs.tasks_per_hour or 0
    )
    reasons = [text for helps, text in _differences(ours, theirs) if helps == faster]
    return reasons[0] if reasons else f"its steps are {'quicker' if faster else 'slower'}"


def _differences(ours: Summary, theirs: Summary) -> Iterator[tuple[bool, str]]:
    """Whether each helps, and what it is. Causes come before their effects."""
    new, old = (summary.mean_acceptance_length or 1 for summary in (ours, theirs))
    if _apart(new, old):
        yield new > old, f"each decoding step yields {new:.1f} tokens in place of {old:.1f}"
    new, old = (((each.prompt_tokens or 0) - (each.cached_tokens or 0)) / each.steps for each in (ours, theirs))
    if _apart(new, old):
        more = "fewer" if new < old else "more"
        yield (
            new < old,
            f"{_cache_change(ours, theirs, new < old)}each step recomputes {abs(new - old):,.0f} {more} tokens",
        )
    new, old = ((summary.preemptions or 0) / summary.steps for summary in (ours, theirs))
    if abs(new - old) > NOTICEABLE:
        yield new < old, f"{new:.0%} of the requests are preempted, in place of {old:.0%}"
    for _, what, new, old in sorted(_latencies(ours, theirs), reverse=True):
        yield new < old, f"{what} {1000 * new:,.1f} ms in place of {1000 * old:,.1f} ms"


def _latencies(ours: Summary, theirs: Summary) -> Iterator[tuple[float, str, float, float]]:
    """The medians that differ, each after the seconds that it makes up of a step."""
    for what, new, old, times_a_step in (
        ("each token takes", ours.tpot_s, theirs.tpot_s, (ours.output_tokens or 0) / ours.steps),
        ("the first token comes after", ours.ttft_s, theirs.ttft_s, 1),
    ):
        if new and old and _apart(new.p50, old.p50):
            yield times_a_step * abs(new.p50 - old.p50), what, new.p50, old.p50


def _cache_change(ours: Summary, theirs: Summary, helps: bool) -> str:
    if (ours.host_cached_fraction or 0) > NOTICEABLE + (theirs.host_cached_fraction or 0):
        return "evicted blocks come back from host memory, so "
    new, old = ours.kv_cache_tokens or 1, theirs.kv_cache_tokens or 1
    if _apart(new, old) and (new > old) == helps:
        return f"the KV cache holds {new:,} tokens in place of {old:,}, so "
    new, old = ours.block_size or 1, theirs.block_size or 1
    if new != old and (new < old) == helps:
        return f"a cached block has {new:,} tokens in place of {old:,}, so "
    return ""


def _apart(new: float, old: float) -> bool:
    return abs(new - old) > NOTICEABLE * max(new, old)
