"""A run's figures in words, what they mean, and its reuse as a chart, which a study shows too."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate

from msgspec.structs import astuple

from loadgen.analysis.requirements import Rule
from loadgen.analysis.run.summary import Percentiles, ReplicaLoad, Requirement, Summary
from loadgen.core.accuracy import STATUS_WORDS
from loadgen.core.records import MemoryUse
from loadgen.core.vllm.releases.release import nearest_release
from loadgen.report.document import Bar, BarChart, Paragraph, Span
from loadgen.report.html import palette
from loadgen.report.units import UNKNOWN, counted, joined, number, percent, seconds, vllm, whole

MOST_REPLICAS_SHOWN = 8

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


def provenance(summary: Summary) -> str:
    if summary.calibration:
        return f"{summary.source}, {STATUS_WORDS[summary.calibration.status]}"
    return summary.source


def headline(summary: Summary) -> str:
    if summary.captured:
        cached = (
            "" if summary.cached_fraction is None else f", {percent(summary.cached_fraction)} of prompt tokens cached"
        )
        return f"Captured {counted(summary.steps, 'step')} in {counted(summary.tasks, 'task')}{cached}"
    if not summary.tasks:
        return "No task was completed"
    plain = summary.workload == "plain"
    if (rate := summary.output_tokens_per_s if plain else summary.tasks_per_hour) is None:
        return f"{counted(summary.tasks, 'task')} completed, but this run cannot give the server's rate"
    text = f"{number(rate)} {'output tokens a second' if plain else 'tasks an hour'}"
    if summary.overloaded:
        text = f"Overloaded: {number(summary.offered_per_hour)} tasks arrive an hour, and the server does about {text}"
    if summary.tasks_per_hour_interval and not plain and not summary.tasks_per_hour_range:  # which is wider
        text += f" ({' to '.join(map(number, summary.tasks_per_hour_interval))})"
    if summary.solved is not None:
        text += f", {number(summary.solved_per_hour)} of them solved"
    return f"{text}, on a server that also had other traffic" if summary.other_traffic else text


def subtitle(summary: Summary) -> str:
    parts = [
        provenance(summary),
        "PARTIAL" if summary.partial else None,
        "OVERLOADED" if summary.overloaded else None,
        vllm(summary.vllm_version),
        summary.model,
        summary.card,
        ", ".join(filter(None, (f"{summary.replicas} replicas", summary.routing))) if summary.replicas > 1 else None,
        _load(summary),
        "task suite" if summary.workload == "graded" and summary.solved_basis != "graded" else summary.workload,
        summary.api and f"{summary.api} API",
        seconds(summary.wall_s),
    ]
    return " · ".join(filter(None, parts))


def rows(summary: Summary) -> Iterator[tuple[str, str]]:
    """Each figure's label and text."""
    yield "Tasks", _tasks(summary)
    if summary.steady_tasks_per_hour is not None and summary.workload != "plain" and summary.warm_up_s is None:
        yield (
            "While arriving" if summary.wait_s else "All agents busy",
            f"{number(summary.steady_tasks_per_hour)} tasks an hour, over {seconds(summary.steady_s)}",
        )
    if under_way := summary.tasks_under_way:
        yield "Under way", f"{number(under_way.mean)} tasks on average, {whole(under_way.peak)} at the peak"
    if summary.wait_s:
        yield "Wait to start", _percentiles(summary.wait_s)
    yield "Steps", _steps(summary)
    if summary.waits_cut:
        yield "Waits", f"{counted(summary.waits_cut, 'recorded wait')} cut to --max-wait"
    yield "Tokens", _tokens(summary)
    yield "First token", _percentiles(summary.ttft_s)
    if summary.first_ttft_s and summary.later_ttft_s:
        yield "  first steps", _percentiles(summary.first_ttft_s)
        yield "  later steps", _percentiles(summary.later_ttft_s)
    yield "Per output token", _percentiles(summary.tpot_s)
    yield "Task time", _percentiles(summary.task_s)
    yield "Cached", _cached(summary)
    if summary.workload != "plain":
        yield "Reuse", _reuse(summary)
    yield "KV cache", _cache(summary)
    if summary.running and summary.waiting:
        yield (
            "Requests",
            f"{number(summary.running.mean)} running and {number(summary.waiting.mean)} waiting, on average",
        )
    yield from _replicas(summary)
    if summary.acceptance_rate is not None:
        yield "Drafts", _drafts(summary)
    if summary.attention_backend:
        yield "Attention", _attention(summary)
    yield "Energy", _energy(summary)


def reuse_chart(runs: Iterable[tuple[str, Summary, bool]]) -> BarChart:
    """A stack for each label and summary; a minor one is indented."""
    bars = []
    for label, summary, minor in runs:
        shares = astuple(summary.reuse) if summary.reuse else ()
        stack = zip(shares, accumulate(shares), palette.REUSE.values(), strict=False)
        spans = [Span(end - share, end, colour, percent(share)) for share, end, colour in stack if share]
        bars.append(Bar(label, spans, "" if spans else UNKNOWN, minor=minor))
    return BarChart(
        "What each step found in the cache",
        bars,
        note="Share of steps, by how much of their own history they reused.",
        legend=palette.REUSE,
        if_empty="Not known: no step had a history to reuse, or the server reported no cached tokens.",
    )


def _load(summary: Summary) -> str | None:
    if summary.captured:
        return None
    if summary.offered_per_hour is not None:
        return f"{number(summary.offered_per_hour)} arrivals an hour"
    return counted(summary.agents, "stream" if summary.workload == "plain" else "user" if summary.people else "agent")


def _tasks(summary: Summary) -> str:
    if summary.captured:
        failed = summary.errored + summary.too_long
        return counted(summary.tasks, "conversation") + f", and {counted(failed, 'failed request')}" * bool(failed)
    parts = [f"{summary.tasks:,} completed"]
    if summary.warm_up_s is not None:
        window = f"a window of {seconds(summary.steady_s)}, after {seconds(summary.warm_up_s)} of warm-up"
        parts = [f"the work of {counted(summary.tasks, 'task')} in {window}"]
    if summary.solved_basis:
        basis = {"graded": "", "assumed": " (assumed)", "carried_over": " (at a measured run's rate)"}
        parts.append(f"{whole(summary.solved)} solved{basis[summary.solved_basis]}")
    elif summary.tasks and summary.workload != "plain":
        parts.append("not graded")
    lost = {"errored": summary.errored, "too long": summary.too_long, "unfinished": summary.unfinished}
    return ", ".join(parts + [f"{count:,} {name}" for name, count in lost.items() if count])


def _steps(summary: Summary) -> str:
    text = whole(summary.steps)
    if summary.subagents:
        text += f", with those of {counted(summary.subagents, 'sub-agent')}"
    if summary.compactions:
        text += f", {counted(summary.compactions, 'compaction')} among them"
    if summary.tool_calls:
        bad = percent(summary.bad_tool_calls / summary.tool_calls)
        text += f", with {counted(summary.tool_calls, 'tool call')} ({bad} malformed)"
    return text


def _tokens(summary: Summary) -> str:
    totals = f"{whole(summary.prompt_tokens)} in, {whole(summary.output_tokens)} out"
    return totals if summary.captured else f"{totals}, {number(summary.output_tokens_per_s)} out a second"


def _percentiles(times: Percentiles | None) -> str:
    return f"p50 {seconds(times.p50)}, p95 {seconds(times.p95)}, p99 {seconds(times.p99)}" if times else UNKNOWN


def _cached(summary: Summary) -> str:
    if summary.cached_fraction is None:
        return UNKNOWN
    text = f"{percent(summary.cached_fraction)} of prompt tokens"
    if host := summary.host_cached_fraction:
        text += f": {percent(max(0, summary.cached_fraction - host))} on the GPU, {percent(host)} from host memory"
    return text


def _replicas(summary: Summary) -> Iterator[tuple[str, str]]:
    replicas = summary.by_replica
    if len(replicas) > MOST_REPLICAS_SHOWN:
        least, *_, most = sorted(replicas, key=lambda replica: replica.requests_at_once or 0)
        yield "Busiest replica", _replica(most)
        yield "Idlest replica", _replica(least)
    else:
        yield from ((f"Replica {index}", _replica(replica)) for index, replica in enumerate(replicas))


def _replica(replica: ReplicaLoad) -> str:
    text = f"{counted(replica.steps, 'step')}, {number(replica.requests_at_once)} at once"
    text += f", {percent(replica.cached_fraction)} cached"
    return f"{text}, full reuse on {percent(replica.reuse.full)} of steps" if replica.reuse else text


def _reuse(summary: Summary) -> str:
    if (reuse := summary.reuse) is None:
        return UNKNOWN
    kept = ", of the history that the workload kept" * ((summary.rewritten_fraction or 0) >= NOTABLE_REWRITING)
    return (
        f"{percent(reuse.full)} full, {percent(reuse.one_block_short)} one block short, "
        f"{percent(reuse.partial)} partial, {percent(reuse.none)} none{kept}"
    )


def _cache(summary: Summary) -> str:
    parts = []
    if summary.kv_cache_tokens:
        estimated = summary.memory is not None and summary.memory.kv_cache_basis == "estimated"
        parts.append(f"{whole(summary.kv_cache_tokens)} tokens{' (estimated)' * estimated}")
    if summary.block_size:
        parts.append(f"blocks of {whole(summary.block_size)}")
    if summary.match_unit not in (None, summary.block_size):
        parts.append(f"matched in units of {whole(summary.match_unit)}")
    if summary.kv_usage:
        parts.append(f"{percent(summary.kv_usage.peak)} used at the peak")
    if summary.preemptions is not None:
        parts.append(counted(summary.preemptions, "preemption"))
    return ", ".join(parts) or UNKNOWN


def _drafts(summary: Summary) -> str:
    text = f"{percent(summary.acceptance_rate)} accepted, {number(summary.mean_acceptance_length)} tokens a step"
    if summary.calibration and summary.calibration.acceptance == "assumed":
        text += " (assumed)"
    by_position = summary.acceptance_by_position or []
    return f"{text}; by position {', '.join(map(percent, by_position))}" if len(by_position) > 1 else text


def _attention(summary: Summary) -> str:
    version = f" (FlashAttention {summary.flash_attn_version})" if summary.flash_attn_version else ""
    graphs = "no CUDA graphs" if summary.cuda_graphs == "NONE" else f"{summary.cuda_graphs} CUDA graphs"
    return f"{summary.attention_backend}{version}, with {graphs}"


def _energy(summary: Summary) -> str:
    if summary.joules is None:
        return UNKNOWN
    per_solved = f", {number(summary.joules_per_solved_task)} J a solved task" if summary.solved else ""
    source = f" ({summary.energy_source})" if summary.energy_source else ""
    if summary.captured:
        return f"{whole(summary.joules)} J with the idle time, at {whole(summary.mean_watts)} W{source}"
    return f"{number(summary.joules_per_task)} J a task{per_solved}, at {whole(summary.mean_watts)} W{source}"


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


def requirement_lines(
    requirements: Sequence[Requirement], source: str, labels: Mapping[str, str]
) -> Iterator[Paragraph]:
    """The arms with the same outcome share a line, and the misses come last."""
    outcomes = defaultdict(list)
    for each in sorted(requirements, key=lambda each: not each.passed):
        outcomes[each.rule, each.passed, each.reason].append(each)
    for (rule, passed, reason), arms in outcomes.items():
        found = joined([_finding(each, labels.get(each.arm or "", "")) for each in arms])
        lead = f"{'Passed' if passed else 'Failed'} --require '{rule}'{' (simulated)' * (source == 'simulated')}"
        text = f"{lead}{f' for {found}' * bool(found)}. {reason}" if reason else f"{lead}: {found}."
        yield Paragraph(text, "good" if passed else "bad")


def _finding(found: Requirement, label: str) -> str:
    if found.reason or found.figure is None:
        return label
    subject = f"{label} has" if label else "it is"
    if found.baseline is None:
        return f"{subject} {_judged_value(found, found.figure)}"
    both = f"{_rounded(found.figure)} against {_rounded(found.baseline)}"
    return f"{subject} {both}" if found.value is None else f"{subject} {_judged_value(found, found.value)}x ({both})"


def _judged_value(found: Requirement, value: float) -> str:
    """With the digits that it takes to show on which side of the limit it lies."""
    rule = Rule.parse(found.rule)
    enough = (digits for digits in range(3, 17) if rule.allows(float(f"{value:.{digits}g}")) == found.passed)
    return _rounded(value, next(enough, 17))


def _rounded(value: float, digits: int = 3) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:,.{max(digits, len(f'{abs(value):.0f}'))}g}"
