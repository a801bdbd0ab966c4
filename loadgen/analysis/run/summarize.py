"""From a run's records to its summary."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from math import inf
from pathlib import Path
from statistics import fmean, median

import numpy as np

from loadgen.analysis.estimate import rate_margins
from loadgen.analysis.run import open_loop
from loadgen.analysis.run.reuse import (
    StepReuse,
    match_unit,
    only_block_missed,
    reuse_by_step,
    reuse_shares,
    rewritten_fraction,
    with_previous,
)
from loadgen.analysis.run.server_counters import acceptance_by_position, counter_ratio, host_cached_tokens, moved
from loadgen.analysis.run.spoilt_figures import has_other_traffic, spoilt_figures
from loadgen.analysis.run.steady_window import (
    measured_s,
    output_tokens_in,
    task_rate,
    while_busy,
    whole_tasks,
    within_window,
)
from loadgen.analysis.run.summary import Gauge, Percentiles, ReplicaLoad, Status, Summary
from loadgen.analysis.run.unsolved import by_family
from loadgen.analysis.run.warnings import warnings_for
from loadgen.core.records import HOUR_S, TOO_LONG, Run, StepRecord, known_sum
from loadgen.core.run_folder import read_run
from loadgen.core.vllm import counters

MAX_TOKENS_PER_CHUNK = 16  # more than any speculation yields in a step: beyond it, something buffered the stream


def read_summary(folder: Path | str) -> Summary:
    """Rebuild the summary of a run folder."""
    return summarize(read_run(Path(folder)), Path(folder))


def summarize(run: Run, folder: Path | None = None) -> Summary:
    whole, window, status = run, run.info.window, _status(run)
    run = within_window(run) if window else run
    info = run.info
    steps = [step for step in run.steps if not step.failed]
    completed = [task for task in run.tasks if task.outcome == "completed"]
    outcomes = Counter(task.outcome for task in run.tasks)
    wall_s, rate = measured_s(run), task_rate(whole)
    hours = _ratio(wall_s, HOUR_S)
    done = rate.value * (hours or 0) if window else len(completed)
    solved = info.solve_rate.value * done if info.solve_rate else known_sum(task.solved for task in completed)
    timed = whole_tasks(whole, done) if window else completed
    steady = (wall_s, rate) if window else while_busy(run) if status == "finished" else None

    prompt_tokens = known_sum(step.prompt_tokens for step in steps)
    output_tokens = known_sum(step.output_tokens for step in steps)
    output_in_time = output_tokens_in(whole.steps, info.window) if info.window and output_tokens else output_tokens
    cached_tokens = known_sum(step.credible_cached_tokens for step in steps)
    unit = match_unit(run)
    reuse = [] if cached_tokens is None else reuse_by_step(whole.steps, unit)
    if window:
        places = {step.place for step in steps}
        reuse = [found for found in reuse if found.step.place in places]
    decode_rates = _decode_rates(steps)
    accepted_per_draft = counter_ratio(info, counters.ACCEPTED_TOKENS, counters.DRAFTS)
    preemptions = moved(info, counters.PREEMPTIONS)

    summary = Summary(
        source=info.source,
        status=status,
        partial=status != "finished",
        captured=info.is_captured,
        folder=str(folder) if folder else None,
        workload=info.workload,
        api=info.api,
        vllm_version=info.server.vllm_version,
        model=info.server.model,
        card=info.card,
        agents=info.agents,
        people=info.has_people,
        replicas=len(info.replicas) or 1,
        routing=str(routing) if (routing := info.settings.get("routing")) else None,
        calibration=info.calibration,
        tasks=done,
        solved=None if solved is None else round(solved),
        solved_basis=None if solved is None else info.solve_rate.basis if info.solve_rate else "graded",
        errored=outcomes["errored"],
        too_long=outcomes["too_long"] + (window.too_long if window else 0),
        unfinished=outcomes["unfinished"],
        endings=dict(Counter(task.reason for task in completed if task.reason)),
        errors=dict(Counter(s.error_kind or "other" for s in run.steps if s.failed and s.error_kind != TOO_LONG)),
        by_family=by_family(run),
        steps=len(steps),
        subagents=len({(step.task, step.subagent) for step in run.steps if step.subagent}),
        compactions=sum(step.role == "compaction" for step in steps),
        waits_cut=info.waits_cut,
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
        cached_tokens=cached_tokens,
        tool_calls=sum(step.tool_calls for step in steps),
        bad_tool_calls=sum(step.bad_tool_calls for step in steps),
        reconnects=_reconnects(whole.steps),
        wall_s=wall_s,
        warm_up_s=window.start_s if window else None,
        tasks_per_hour=rate.value if hours and (done or not window) else None,
        tasks_per_hour_interval=rate.interval,
        solved_per_hour=_ratio(solved, hours),
        steady_s=steady[0] if steady else None,
        steady_tasks_per_hour=steady[1].value or None if steady else None,
        output_tokens_per_s=_ratio(output_in_time, wall_s),
        decode_tokens_per_s=median(decode_rates) if decode_rates else None,
        ttft_s=_percentiles(step.ttft_s for step in steps),
        first_ttft_s=_percentiles(step.ttft_s for step in steps if not step.step),
        later_ttft_s=_percentiles(step.ttft_s for step in steps if step.step),
        tpot_s=_percentiles(1 / rate for rate in decode_rates),
        step_s=_percentiles(step.latency_s for step in steps),
        task_s=_percentiles(task.end_s - task.arrival_s for task in timed),
        cached_fraction=_ratio(cached_tokens, prompt_tokens),
        host_cached_fraction=_ratio(host_cached_tokens(info), prompt_tokens),
        rewritten_fraction=rewritten_fraction(steps),
        reuse=reuse_shares(reuse),
        only_block_missed=only_block_missed(reuse, unit),
        reusable_tokens=known_sum(step.reusable_tokens for step in reuse),
        reused_tokens=known_sum(step.reused_tokens for step in reuse),
        prefix_cache_hit_rate=counter_ratio(info, counters.CACHE_HITS, counters.CACHE_QUERIES),
        kv_cache_tokens=info.server.kv_cache_tokens,
        block_size=info.server.block_size,
        match_unit=unit,
        memory=info.server.memory,
        attention_backend=info.server.attention_backend,
        flash_attn_version=info.server.flash_attn_version,
        cuda_graphs=info.server.cuda_graphs,
        step_time=info.step_time,
        kv_usage=_gauge((sample.time_s, sample.kv_usage) for sample in run.samples),
        running=_gauge((sample.time_s, sample.running) for sample in run.samples),
        waiting=_gauge((sample.time_s, sample.waiting) for sample in run.samples),
        preemptions=None if preemptions is None else round(preemptions),
        acceptance_rate=counter_ratio(info, counters.ACCEPTED_TOKENS, counters.DRAFT_TOKENS),
        acceptance_by_position=acceptance_by_position(info),
        mean_acceptance_length=None if accepted_per_draft is None else 1 + accepted_per_draft,
        joules=info.joules,
        mean_watts=_ratio(info.joules, wall_s),
        joules_per_task=_ratio(info.joules, done),
        joules_per_solved_task=_ratio(info.joules, solved),
        energy_source=info.energy_source,
        loop_lag_s=info.loop_lag_s,
    )
    if open_loop.is_open_loop(run):
        _add_arrivals(summary, run)
    if (per_hour := summary.tasks_per_hour) and info.calibration and (factors := info.calibration.rate_factors):
        most = max(per_hour, summary.offered_per_hour or inf)  # a faster server cannot finish more tasks than arrive
        with_luck = summary.rate.widened(*rate_margins(info.calibration)).interval
        summary.tasks_per_hour_range = with_luck or (per_hour * factors[0], min(per_hour * factors[1], most))
    if any(step.replica is not None for step in steps):
        _add_replicas(summary, run, reuse)
    summary.other_traffic = has_other_traffic(whole, summary)
    for spoilt in spoilt_figures(whole, summary):
        for figure in spoilt.figures:
            setattr(summary, figure, None)
    summary.warnings = warnings_for(whole, summary)
    return summary


def _add_arrivals(summary: Summary, run: Run) -> None:
    summary.wait_s = _percentiles(open_loop.waits_s(run))
    if span := open_loop.arrival_span_s(run.tasks):
        summary.offered_per_hour = HOUR_S * (len(run.tasks) - 1) / (span[1] - span[0])
        summary.tasks_under_way = Gauge(open_loop.mean_under_way(run.tasks, *span), open_loop.peak_under_way(run.tasks))
    summary.overloaded = None if summary.partial else open_loop.is_overloaded(run)
    if summary.overloaded:  # a growing crowd of tasks is mostly at its first, short steps, which would flatter the rate
        summary.steady_s = summary.steady_tasks_per_hour = None


def _add_replicas(summary: Summary, run: Run, reuse: Sequence[StepReuse]) -> None:
    steps_on, reuse_on = defaultdict(list), defaultdict(list)
    for step in run.steps:
        if not step.failed:
            steps_on[step.replica or 0].append(step)
    for found in reuse:
        reuse_on[found.step.replica].append(found)
    urls = dict(enumerate(replica.url for replica in run.info.replicas))
    for replica in sorted({*urls, *steps_on}):
        steps = steps_on[replica]
        prompt_tokens = known_sum(step.prompt_tokens for step in steps)
        load = ReplicaLoad(
            url=urls.get(replica),
            steps=len(steps),
            requests_at_once=_ratio(sum(step.latency_s for step in steps), summary.wall_s),
            prompt_tokens=prompt_tokens,
            output_tokens=known_sum(step.output_tokens for step in steps),
            cached_fraction=_ratio(known_sum(step.credible_cached_tokens for step in steps), prompt_tokens),
            reuse=reuse_shares(reuse_on[replica]),
        )
        summary.by_replica.append(load)
    switched = [step.replica != previous.replica for step, previous in with_previous(run.steps)]
    summary.replica_switch_fraction = _ratio(sum(switched), len(switched))


def _status(run: Run) -> Status:
    """`incomplete` is a run that is still going, or whose client was killed."""
    if run.info.status in ("interrupted", "failed"):
        return run.info.status
    if run.info.window:
        return "finished" if run.info.status == "finished" else "incomplete"
    ended = {task.task for task in run.tasks if task.outcome != "unfinished"}
    all_ended = len(ended) == len(run.tasks) and all(shape.task in ended for shape in run.workload)
    return "finished" if run.info.status == "finished" and all_ended else "incomplete"


def _decode_rates(steps: Sequence[StepRecord]) -> list[float]:
    """Tokens a second on one stream after its first token, for each step that streamed token by token."""
    return [
        (step.output_tokens - 1) / (step.latency_s - step.ttft_s)
        for step in steps
        if step.output_tokens and step.output_tokens > 1 and step.ttft_s is not None and step.latency_s > step.ttft_s
        if step.chunks is None or (step.chunks > 2 and step.output_tokens <= MAX_TOKENS_PER_CHUNK * step.chunks)
    ]


def _reconnects(steps: Sequence[StepRecord]) -> int:
    """New connections, but for each agent's first to each replica, and those that sub-agents need beside it."""
    steps = [step for step in steps if not step.subagent]
    first = {(step.agent, step.replica): step for step in sorted(steps, key=lambda step: -step.start_s)}
    return sum(step.new_connection and step is not first[step.agent, step.replica] for step in steps)


def _ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator is not None and denominator else None


def _percentiles(values: Iterable[float | None]) -> Percentiles | None:
    known = [value for value in values if value is not None]
    return Percentiles(*np.percentile(known, [50, 95, 99]).tolist()) if known else None


def _gauge(readings: Iterable[tuple[float, float | None]]) -> Gauge | None:
    """Each value weighs as the time since the one before, since an idle server or a slow page is sampled less."""
    known = sorted((time_s, value) for time_s, value in readings if value is not None and time_s > 0)
    if not known:
        return None
    times, values = zip(*known, strict=True)
    return Gauge(fmean(values, np.diff(times, prepend=0).tolist()), max(values))
