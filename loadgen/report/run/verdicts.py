"""What a run's figures mean, in a sentence for each question."""

from collections.abc import Iterator

from loadgen.analysis.run.summary import Summary
from loadgen.core.records import MemoryUse
from loadgen.core.vllm.releases.release import nearest_release
from loadgen.report.units import counted, number, percent

NOTABLE_SHARE = 0.1
NOTABLE_REWRITING = 0.02
_LEAST_SHARE = 0.005
_RANGE_BASIS = {
    "calibrated": "judging by how far profiles have missed on runs held out of their fit",
    "fitted": "judging by how far the profile misses the published figures",
    "extrapolated": "judging by the errors on similar servers",
    "data_sheet": "judging by the errors on similar servers. `loadgen calibrate` narrows that",
}
_MEMORY_BASIS = {"estimated": "estimated", "stated": "as the flags set it", "measured": "as in the recorded run"}


def verdicts(summary: Summary) -> list[str]:
    return list(filter(None, (load_verdict(summary), cache_verdict(summary))))


def simulation_notes(summary: Summary) -> list[str]:
    """Nothing for a measured run."""
    return [*_simulation_sentences(summary), *([memory_sentence(summary.memory)] if summary.memory else [])]


def load_verdict(summary: Summary) -> str | None:
    """Whether the server kept up with tasks that arrived by the clock."""
    if summary.offered_per_hour is None:
        return None
    offered = f"{number(summary.offered_per_hour)} tasks an hour"
    if summary.overloaded:
        return f"Overloaded: {offered} arrived, and the backlog kept growing."
    if summary.overloaded is None:
        return f"This run cannot tell whether the server keeps up with {offered}."
    if lost := summary.errored + summary.too_long:
        return f"No backlog grew at {offered}, but {counted(lost, 'task')} did not complete."
    return f"The server kept up with {offered}. That is the rate offered, not the most that it can do."


def cache_verdict(summary: Summary) -> str | None:
    """Who lost reuse: the workload, the server, or neither."""
    losses = _server_losses(summary)
    if (summary.rewritten_fraction or 0) < NOTABLE_REWRITING:
        return losses or _all_clear(summary)
    traffic = "this run's folder" if summary.captured else "the agent's log"
    rewriting = (
        f"The workload itself throws away {percent(summary.rewritten_fraction)} of the history that its steps could "
        "reuse, because it changes text that it has already sent. No server setting brings that back: "
        f"`loadgen inspect` on {traffic} shows what changes, and where."
    )
    return f"{rewriting} {losses}" if losses else rewriting


def _all_clear(summary: Summary) -> str | None:
    if (reuse := summary.reuse) is None:
        return None
    return f"The cache keeps up: {percent(reuse.full)} of steps reused all that they could."


def _server_losses(summary: Summary) -> str | None:
    if (reuse := summary.reuse) is None:
        return None
    only_block = summary.only_block_missed or 0
    may_drop = summary.acceptance_rate is not None and _has_block_drop(summary.vllm_version)
    # A server that drops the last block does so on nearly every step, so hardly any is full.
    drops_last_block = reuse.one_block_short + only_block * may_drop > reuse.full
    dropped = only_block if drops_last_block else 0
    if (lost := reuse.partial + reuse.none - dropped) >= NOTABLE_SHARE:
        return f"{percent(lost)} of steps had to compute their history again: {_why_lost(summary, lost)}."
    if (short := reuse.one_block_short + dropped) < NOTABLE_SHARE:
        return None
    cause = ", as MTP and EAGLE drop the last block" if may_drop and drops_last_block else ""
    text = f"The cache is large enough, but {percent(short)} of steps were one block short{cause}."
    if dropped >= 0.005:
        text += f" For {percent(dropped)} of steps that was their only block, so they reused nothing."
    return text


def _has_block_drop(version: str | None) -> bool:
    return version is None or nearest_release(version).takes("speculative-config.disable_eagle_block_drop")


def _why_lost(summary: Summary, lost: float) -> str:
    if (switched := summary.replica_switch_fraction or 0) >= lost / 2:
        return f"{percent(switched)} of steps went to another replica than the step before, which held their history"
    computed = (summary.prompt_tokens or 0) - (summary.cached_tokens or 0) + (summary.output_tokens or 0)
    if not summary.cached_tokens and not summary.preemptions:
        return "nothing was cached at all"
    if not summary.kv_cache_tokens or summary.other_traffic:
        return "the KV cache may be too small for its load, or replicas may share this URL"
    if computed < summary.kv_cache_tokens / 2 and not summary.preemptions:
        return "the KV cache had room, so look for a chat template that rewrites turns, or replicas behind one URL"
    return f"a larger KV cache or {'a lower rate' if summary.wait_s else 'fewer agents'} would help"


def _simulation_sentences(summary: Summary) -> Iterator[str]:
    if (calibration := summary.calibration) is None:
        return
    if summary.tasks_per_hour and summary.tasks_per_hour_range:
        unit, scale = "tasks an hour", 1.0
        if summary.workload == "plain" and summary.output_tokens_per_s:
            unit, scale = "output tokens a second", summary.output_tokens_per_s / summary.tasks_per_hour
        low, high = (number(scale * rate) for rate in summary.tasks_per_hour_range)
        yield f"Expect {low} to {high} {unit} from a real server, {_RANGE_BASIS[calibration.status]}."
        if (drafts := calibration.drafts) and drafts.length_range:
            lowest, highest = drafts.length_range
            yield f"That range allows for {lowest:.1f} to {highest:.1f} tokens a step."
    if spread := calibration.spread:
        span = f"{number(spread.lowest)} to {number(spread.highest)} tasks an hour"
        yield f"This is the most typical of {spread.seeds} seeds, which gave {span}."
    if summary.step_time:
        parts = sorted(summary.step_time.items(), key=lambda part: -part[1])
        shares = (f"{name.replace('_', ' ')} {percent(share)}" for name, share in parts if share >= _LEAST_SHARE)
        yield f"Where a step's time goes: {', '.join(shares)}."


def memory_sentence(memory: MemoryUse) -> str:
    cure = " Paste its start-up log after -- for the exact size." * (memory.kv_cache_basis == "estimated")
    return (
        f"Of each card's {memory.card_gib:.1f} GiB, the weights take {memory.weights_gib:.1f}, overhead about "
        f"{memory.overhead_gib:.1f} and the KV cache {memory.kv_cache_gib:.1f} "
        f"({_MEMORY_BASIS[memory.kv_cache_basis]}). vLLM leaves {memory.unclaimed_gib:.1f} unused.{cure}"
    )
