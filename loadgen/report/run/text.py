"""A run's summary in words, for whichever view shows it."""

from collections.abc import Iterator

from loadgen.analysis.run.summary import Percentiles, Summary
from loadgen.report.units import UNKNOWN, counted, number, percent, seconds, whole

_CALIBRATION = {"calibrated": "calibrated", "extrapolated": "extrapolated", "data_sheet": "from the data sheet"}


def provenance(summary: Summary) -> str:
    if summary.calibration:
        return f"{summary.source}, {_CALIBRATION[summary.calibration.status]}"
    return summary.source


def headline(summary: Summary) -> str:
    if not summary.tasks:
        return "No task was completed"
    if summary.workload == "plain":
        return f"{number(summary.output_tokens_per_s)} output tokens a second"
    text = f"{number(summary.tasks_per_hour)} tasks an hour"
    return text if summary.solved is None else f"{text}, {number(summary.solved_per_hour)} of them solved"


def subtitle(summary: Summary) -> str:
    parts = [
        provenance(summary),
        "PARTIAL" if summary.partial else None,
        "OVERLOADED" if summary.overloaded else None,
        summary.model,
        summary.card,
        ", ".join(filter(None, (f"{summary.replicas} replicas", summary.routing))) if summary.replicas > 1 else None,
        _load(summary),
        "task suite" if summary.workload == "graded" and summary.solved_basis != "graded" else summary.workload,
        seconds(summary.wall_s),
    ]
    return " · ".join(filter(None, parts))


def rows(summary: Summary) -> Iterator[tuple[str, str]]:
    """Each figure's label and text."""
    yield "Tasks", _tasks(summary)
    if summary.steady_tasks_per_hour is not None and summary.workload != "plain":
        yield (
            "While arriving" if summary.wait_s else "All agents busy",
            f"{number(summary.steady_tasks_per_hour)} tasks an hour, over {seconds(summary.steady_s)}",
        )
    if under_way := summary.tasks_under_way:
        yield "Under way", f"{number(under_way.mean)} tasks on average, {whole(under_way.peak)} at the peak"
    if summary.wait_s:
        yield "Wait to start", _percentiles(summary.wait_s)
    yield "Steps", _steps(summary)
    yield "Tokens", _tokens(summary)
    yield "First token", _percentiles(summary.ttft_s)
    if summary.first_ttft_s and summary.later_ttft_s:
        yield "  first steps", _percentiles(summary.first_ttft_s)
        yield "  later steps", _percentiles(summary.later_ttft_s)
    yield "Per output token", _percentiles(summary.tpot_s)
    yield "Task time", _percentiles(summary.task_s)
    yield (
        "Cached",
        UNKNOWN if summary.cached_fraction is None else f"{percent(summary.cached_fraction)} of prompt tokens",
    )
    if summary.workload != "plain":
        yield "Reuse", _reuse(summary)
    yield "KV cache", _cache(summary)
    if summary.running and summary.waiting:
        yield (
            "Requests",
            f"{number(summary.running.mean)} running and {number(summary.waiting.mean)} waiting, on average",
        )
    if summary.acceptance_rate is not None:
        yield "Drafts", _drafts(summary)
    yield "Energy", _energy(summary)


def load_verdict(summary: Summary) -> str | None:
    """One sentence on whether the server kept up with tasks that arrived by the clock."""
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
    """One sentence on what the reuse buckets mean."""
    if (reuse := summary.reuse) is None:
        return None
    only_block = summary.only_block_missed or 0
    speculating = summary.acceptance_rate is not None
    # A server that drops the last block does so on nearly every step, so hardly any is full.
    drops_last_block = reuse.one_block_short + only_block * speculating > reuse.full
    dropped = only_block if drops_last_block else 0
    if (lost := reuse.partial + reuse.none - dropped) >= 0.1:
        return f"{percent(lost)} of steps had to compute their history again: {_why_lost(summary)}."
    if (short := reuse.one_block_short + dropped) < 0.1:
        return f"The cache keeps up: {percent(reuse.full)} of steps reused all that they could."
    cause = ", as MTP and EAGLE drop the last block" if speculating and drops_last_block else ""
    text = f"The cache keeps up, but {percent(short)} of steps were one block short{cause}."
    if dropped >= 0.005:
        text += f" For {percent(dropped)} that was their only block: they count as none, and a larger cache won't help."
    return text


def _why_lost(summary: Summary) -> str:
    if not summary.cached_tokens:
        return "nothing was cached at all"
    if summary.replicas > 1 and summary.routing == "round-robin":
        return "a step that goes to another replica does not find its history there"
    computed = (summary.prompt_tokens or 0) - summary.cached_tokens + (summary.output_tokens or 0)
    if summary.kv_cache_tokens and computed < summary.kv_cache_tokens / 2 and not summary.preemptions:
        return "the KV cache had room, so look for a template that rewrites turns, or replicas behind one URL"
    return f"a larger KV cache or {'a lower rate' if summary.wait_s else 'fewer agents'} would help"


def _load(summary: Summary) -> str:
    if summary.offered_per_hour is not None:
        return f"{number(summary.offered_per_hour)} arrivals an hour"
    return counted(summary.agents, "stream" if summary.workload == "plain" else "agent")


def _tasks(summary: Summary) -> str:
    parts = [f"{summary.tasks:,} completed"]
    if summary.solved_basis:
        basis = {"graded": "", "assumed": " (assumed)", "carried_over": " (at a measured run's rate)"}
        parts.append(f"{whole(summary.solved)} solved{basis[summary.solved_basis]}")
    lost = {"errored": summary.errored, "too long": summary.too_long, "unfinished": summary.unfinished}
    return ", ".join(parts + [f"{count:,} {name}" for name, count in lost.items() if count])


def _steps(summary: Summary) -> str:
    text = whole(summary.steps)
    if summary.tool_calls:
        bad = percent(summary.bad_tool_calls / summary.tool_calls)
        text += f", with {counted(summary.tool_calls, 'tool call')} ({bad} malformed)"
    return text


def _tokens(summary: Summary) -> str:
    totals = f"{whole(summary.prompt_tokens)} in, {whole(summary.output_tokens)} out"
    return f"{totals}, {number(summary.output_tokens_per_s)} out a second"


def _percentiles(times: Percentiles | None) -> str:
    return f"p50 {seconds(times.p50)}, p95 {seconds(times.p95)}, p99 {seconds(times.p99)}" if times else UNKNOWN


def _reuse(summary: Summary) -> str:
    if (reuse := summary.reuse) is None:
        return UNKNOWN
    return (
        f"{percent(reuse.full)} full, {percent(reuse.one_block_short)} one block short, "
        f"{percent(reuse.partial)} partial, {percent(reuse.none)} none"
    )


def _cache(summary: Summary) -> str:
    parts = []
    if summary.kv_cache_tokens:
        parts.append(f"{whole(summary.kv_cache_tokens)} tokens")
    if summary.block_size:
        parts.append(f"blocks of {whole(summary.block_size)}")
    if summary.kv_usage:
        parts.append(f"{percent(summary.kv_usage.peak)} used at the peak")
    if summary.preemptions is not None:
        parts.append(counted(summary.preemptions, "preemption"))
    return ", ".join(parts) or UNKNOWN


def _drafts(summary: Summary) -> str:
    text = f"{percent(summary.acceptance_rate)} accepted, {number(summary.mean_acceptance_length)} tokens a step"
    by_position = summary.acceptance_by_position or []
    return f"{text}; by position {', '.join(map(percent, by_position))}" if len(by_position) > 1 else text


def _energy(summary: Summary) -> str:
    if summary.joules is None:
        return UNKNOWN
    per_solved = f", {number(summary.joules_per_solved_task)} J a solved task" if summary.solved else ""
    source = f" ({summary.energy_source})" if summary.energy_source else ""
    return f"{number(summary.joules_per_task)} J a task{per_solved}, at {whole(summary.mean_watts)} W{source}"
