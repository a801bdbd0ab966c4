"""Why one server finishes more or fewer tasks than another, from what their runs show."""

from collections.abc import Iterator

from loadgen.analysis.run.summary import Summary
from loadgen.planning.capacity import Trial

NOTICEABLE = 0.03
LUCK_OF_PREFILL = 0.1  # two windows hold somewhat different steps
MUCH_SLOWER = 1.25
UNEVEN = 1.5  # times an even share of the requests


def why_work_differs(ours: Trial, theirs: Trial) -> str:
    """A clause to follow "since", for two lines that are each at their own best load."""
    more_work, more_cards = ours.room * ours.work / (theirs.room * theirs.work), ours.cards / theirs.cards
    helps, who = more_work >= more_cards, "people" if ours.counts_people else "agents"
    if reason := _routing(ours.summary, theirs.summary, helps=helps):
        return reason
    if ours.within != theirs.within:
        return f"the limits are missed {'without' if ours.within else 'with'} it"
    if 1 <= more_work < more_cards:
        return f"{more_cards:g} times the GPUs do only {more_work:.1f} times the work"
    if _apart(ours.load / ours.cards, theirs.load / theirs.cards) and (ours.load / theirs.load > more_cards) == helps:
        room = _cache_change(ours.summary, theirs.summary, helps, blocks=False)
        if (room and (ours.crowded or theirs.crowded)) or ours.counts_people:
            counts = f"{ours.promised_load:,} {who} within the limits, in place of {theirs.promised_load:,}"
            slower = (ours.load / ours.rate) / (theirs.load / theirs.rate)
            price = f", though each gets through tasks {slower:.1f} times as slowly" * (slower > MUCH_SLOWER)
            return f"{room}a server takes {counts}{price * ours.counts_people}"
    return why_rates_differ(ours.summary, theirs.summary, faster=helps)


def why_rates_differ(ours: Summary, theirs: Summary, *, faster: bool | None = None) -> str:
    """A clause to follow "since". Only what pulls the same way as the result is named."""
    faster = ours.rate.value >= theirs.rate.value if faster is None else faster
    reasons = [text for helps, text in _differences(ours, theirs) if helps == faster]
    return reasons[0] if reasons else f"its steps are {'quicker' if faster else 'slower'}"


def _routing(ours: Summary, theirs: Summary, *, helps: bool) -> str | None:
    """The fault of whichever does less. A rank of --data-parallel-size counts as a replica."""
    worse, otherwise = (theirs, "otherwise ") if helps else (ours, "")
    if (ours.routing, ours.replicas) == (theirs.routing, theirs.replicas) or not worse.by_replica:
        return None
    busiest = max(replica.steps for replica in worse.by_replica) / worse.steps
    if busiest > UNEVEN / worse.replicas:
        cause = ", because every prompt begins alike" * (worse.routing == "cache-aware")
        return f"one of {worse.replicas} replicas {otherwise}gets {busiest:.0%} of the requests{cause}"
    if (switched := worse.replica_switch_fraction or 0) > NOTICEABLE:
        return f"{switched:.0%} of the steps {otherwise}go to another replica than the one that holds their history"
    return None


def _differences(ours: Summary, theirs: Summary) -> Iterator[tuple[bool, str]]:
    """Whether each helps, and what it is. Causes come before their effects."""
    new, old = (summary.mean_acceptance_length or 1 for summary in (ours, theirs))
    if _apart(new, old):
        yield new > old, f"each decoding step yields {new:.1f} tokens in place of {old:.1f}"
    new, old = (((each.prompt_tokens or 0) - (each.cached_tokens or 0)) / each.steps for each in (ours, theirs))
    if _apart(new, old, LUCK_OF_PREFILL):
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


def _cache_change(ours: Summary, theirs: Summary, helps: bool, *, blocks: bool = True) -> str:
    if (ours.host_cached_fraction or 0) > NOTICEABLE and not theirs.host_cached_fraction:
        return "evicted blocks come back from host memory, so "
    new, old = ours.kv_cache_tokens or 1, theirs.kv_cache_tokens or 1
    if _apart(new, old) and (new > old) == helps:
        return f"the KV cache holds {new:,} tokens in place of {old:,}, so "
    new, old = ours.block_size or 1, theirs.block_size or 1
    if blocks and new != old and (new < old) == helps:
        return f"a cached block has {new:,} tokens in place of {old:,}, so "
    return ""


def _apart(new: float, old: float, share: float = NOTICEABLE) -> bool:
    return abs(new - old) > share * max(new, old)
