"""What a reader must know before trusting a summary: one function a concern, each naming the cure."""

from collections.abc import Iterator

from loadgen.analysis.run.open_loop import is_open_loop
from loadgen.analysis.run.server_counters import moved
from loadgen.analysis.run.summary import Summary
from loadgen.core.records import Run
from loadgen.core.vllm import counters

MIN_TASKS_PER_AGENT = 5
FEW_TASKS = "under five tasks an agent"
NO_CACHED_COUNT = "Cached tokens are not reported, so reuse is unknown. Start vLLM with --enable-prompt-tokens-details."
COUNTER_TOLERANCE = 0.01
NOTICEABLE_LAG_S = 0.02
UNFINISHED_TASKS_LISTED = 10


def warnings_for(run: Run, summary: Summary) -> list[str]:
    failures = [text for check in (_partial, _lost_tasks) for text in check(run, summary)]
    pacing = (_overload, _capped) if is_open_loop(run) else (_few_tasks,)
    checks = (
        *pacing,
        _forced_text,
        _forced_length,
        _other_traffic,
        _hit_rate_gap,
        _held_back,
        _client_lag,
        _unknown_figures,
    )
    doubts = [text for check in checks for text in check(run, summary)]
    return list(dict.fromkeys([*failures, *run.info.warnings, *doubts]))


def distortions(run: Run, summary: Summary) -> list[str]:
    """The warnings that say that a rate is not the server's own."""
    return [text for check in (_forced_length, _other_traffic, _client_lag) for text in check(run, summary)]


def _partial(run: Run, summary: Summary) -> Iterator[str]:
    if not summary.partial:
        return
    causes = {"interrupted": "It was interrupted.", "incomplete": "It was killed, or is still going."}
    text = f"This run is partial. {run.info.stop_reason or causes.get(summary.status, 'It failed.')}"
    if unfinished := [str(task.task) for task in run.tasks if task.outcome == "unfinished"]:
        more = " and more" if len(unfinished) > UNFINISHED_TASKS_LISTED else ""
        listed = ", ".join(unfinished[:UNFINISHED_TASKS_LISTED])
        text += f" Unfinished tasks ({listed}{more}) took time and are not counted, so the rates read low."
    yield text


def _lost_tasks(run: Run, summary: Summary) -> Iterator[str]:
    for kind, count in summary.errors.items():
        example = next(step.error for step in run.steps if step.failed and (step.error_kind or "other") == kind)
        flag = "--rate" if run.info.settings.get("rate") else "--agents"
        cure = {"rate_limited": f" Lower {flag}, or raise the gateway's limit.", "timeout": " Raise --timeout."}
        yield f'{_tasks(count)} ended in an error of kind {kind}, such as "{example}".{cure.get(kind, "")}'
    if summary.too_long:
        yield (
            f"{_tasks(summary.too_long)} outgrew the server's context: too long, and not counted as completed. "
            "Raise vLLM's --max-model-len."
        )
    if at_limit := summary.endings.get("step_limit"):
        yield f"{_tasks(at_limit)} reached the step limit unsolved. --max-steps raises it."
    if cut := summary.endings.get("output_limit"):
        yield f"{_tasks(cut)} ended on a reply that the output limit cut short. --max-tokens raises it."


def _few_tasks(run: Run, summary: Summary) -> Iterator[str]:
    if summary.tasks and len(run.tasks) < MIN_TASKS_PER_AGENT * summary.agents:
        cure = f"Use --limit {MIN_TASKS_PER_AGENT * summary.agents} or more, or --duration."
        if run.info.settings.get("trace"):
            cure = "Replay more tasks, or lower --agents."
        yield (
            f"{_tasks(len(run.tasks))} for {summary.agents:,} agent{'s' * (summary.agents != 1)} is {FEW_TASKS}, so "
            f"the start and the tail weigh on every rate. {cure}"
        )


def _overload(run: Run, summary: Summary) -> Iterator[str]:
    if summary.overloaded:
        slower = "Lower --rate" if run.info.settings.get("rate") else "Raise --time-scale"
        yield (
            "Overloaded: tasks arrived faster than they ended, and the backlog kept growing. Task times and their "
            f"percentiles then depend on the run's length, and a longer run gives worse ones. {slower}."
        )
    elif summary.overloaded is None and summary.tasks and not summary.partial:
        yield (
            f"{_tasks(len(run.tasks))} cannot show whether the server keeps up with these arrivals, so task times "
            "may still be growing. Run for longer, with --limit or --duration."
        )


def _capped(run: Run, summary: Summary) -> Iterator[str]:
    if summary.tasks_under_way and summary.tasks_under_way.peak > summary.agents:
        yield (
            f"Up to {summary.tasks_under_way.peak:,.0f} tasks were under way and --agents allows {summary.agents:,}, "
            "so some waited in the client, not at the server. That wait is part of their task time. Raise --agents, "
            "unless your own service has such a cap."
        )


def _forced_text(run: Run, summary: Summary) -> Iterator[str]:
    synthetic = any("synthetic" in argument for argument in run.info.server.args or ())
    if summary.workload == "scripted" and summary.source == "simulated":
        yield "Scripted replies are not graded."
    elif summary.workload == "scripted":
        yield "Scripted replies are not graded, and draft acceptance on such forced text is not the real one."
    elif summary.source == "measured" and summary.acceptance_rate is not None and summary.workload == "trace":
        yield "Reply lengths were forced, and draft acceptance on such text is not the real one."
    if summary.source == "measured" and summary.acceptance_rate is not None and synthetic:
        yield "Draft acceptance was set by the server's synthetic rates, not by its model."


def _forced_length(run: Run, summary: Summary) -> Iterator[str]:
    too_long = {task.task for task in run.tasks if task.outcome == "too_long"}
    forced = [s for s in run.steps if s.forced_tokens and s.output_tokens is not None and s.task not in too_long]
    if missed := sum(step.output_tokens != step.forced_tokens for step in forced):
        yield (
            f"The server ignored the forced output length on {missed} of {len(forced)} steps, so it did other work "
            "than asked. Let ignore_eos and max_tokens through the gateway, or load vLLM directly."
        )


def _other_traffic(run: Run, summary: Summary) -> Iterator[str]:
    """Set the server's counters against our own replies."""
    if summary.source != "measured":
        return
    requests = moved(run.info, counters.REQUESTS)
    sent_at_most = len(run.steps) + (summary.agents if summary.partial else 0)
    # A failed or cancelled request moves the token counters by an amount that we never learn.
    all_known = not summary.partial and not summary.errors
    prompt_gap = _gap(moved(run.info, counters.PROMPT_TOKENS), summary.prompt_tokens)
    output_gap = _gap(moved(run.info, counters.OUTPUT_TOKENS), summary.output_tokens)
    if (requests or 0) > sent_at_most or (all_known and max(prompt_gap, output_gap) > COUNTER_TOLERANCE):
        yield (
            "The server's counters show other traffic that was not ours, which took part of its time, cache and "
            "energy. Measure on a server that nobody else uses."
        )
    elif min(prompt_gap, output_gap) < -COUNTER_TOLERANCE:
        yield (
            "The server's counters show less work than our replies, so its metrics cover only part of this run. "
            "Point --metrics-url at the server behind --url."
        )


def _hit_rate_gap(run: Run, summary: Summary) -> Iterator[str]:
    hit_rate, cached_fraction = summary.prefix_cache_hit_rate, summary.cached_fraction
    if hit_rate is None or cached_fraction is None or summary.source != "measured" or summary.partial or summary.errors:
        return
    if abs(hit_rate - cached_fraction) > COUNTER_TOLERANCE and not any(_other_traffic(run, summary)):
        yield (
            f"The server's prefix-cache hit rate ({hit_rate:.0%}) differs from the cached fraction in its replies "
            f"({cached_fraction:.0%}): it counts some lookups again. Trust the cached fraction."
        )


def _held_back(run: Run, summary: Summary) -> Iterator[str]:
    busy = min(summary.agents, summary.tasks_under_way.peak) if summary.tasks_under_way else summary.agents
    if summary.running and summary.waiting and summary.waiting.mean >= 1 and summary.running.peak < busy:
        cure = "" if summary.wait_s else "; try fewer --agents too"
        yield (
            f"The server ran at most {summary.running.peak:.0f} of {busy:.0f} agents at once, and the rest "
            f"waited. Its KV cache or --max-num-seqs is the limit{cure}."
        )


def _client_lag(run: Run, summary: Summary) -> Iterator[str]:
    lag_s = summary.loop_lag_s or 0
    if lag_s > NOTICEABLE_LAG_S and summary.ttft_s and lag_s > summary.ttft_s.p50 / 10:
        yield (
            f"The client's event loop lagged by {lag_s * 1000:.0f} ms (p99), so the client, not only the server, "
            "shaped these times. Split the agents over processes with --workers, or give loadgen a core of its own."
        )


def _unknown_figures(run: Run, summary: Summary) -> Iterator[str]:
    if not summary.steps:
        return
    if summary.solved is None and summary.tasks and summary.workload not in ("scripted", "plain"):
        yield "No model's answers were graded, so `solved` is unknown. `loadgen run` on the task suite measures it."
    if summary.prompt_tokens is None or summary.output_tokens is None:
        yield "Replies came without usage, so token counts are unknown. Let stream_options through the gateway."
    elif summary.cached_tokens is None:
        yield NO_CACHED_COUNT
    if summary.block_size is None and summary.workload != "plain":
        yield "The KV block size is unknown, and so is reuse. Give --metrics-url, or --block-size."
    if summary.ttft_s is None:
        yield "No reply held any text, so the time to the first token is unknown."
    if run.info.status == "running":
        yield "The server's counters and the energy are read at a run's end, so here they are unknown."
    elif summary.joules is None:
        why = run.info.why_no_energy or "Run on the server's machine, or give --dcgm-url."
        yield f"Energy was not measured. {why}"


def _gap(counted: float | None, ours: int | None) -> float:
    return (counted - ours) / ours if counted is not None and ours else 0.0


def _tasks(count: int) -> str:
    return f"{count:,} task" + "s" * (count != 1)
