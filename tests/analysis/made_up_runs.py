"""Runs with chosen figures, for the tests of comparisons."""

from random import Random

from msgspec.structs import replace

from loadgen.core.records import TOO_LONG, Run, RunInfo, ServerInfo, StepRecord, TaskRecord
from loadgen.core.shape import StepSize, growing_task

MTP = ["--speculative-config", '{"method":"mtp","num_speculative_tokens":1}']
BLOCK = 400


def made_up_run(
    wall_s=600.0,
    *,
    tasks=192,
    agents=4,
    solved=None,
    lengths=None,
    busy=1.0,
    order=None,
    cached=lambda task: 1600,
    lost=None,
    arrival_gap_s=None,
    args=(),
    kv=36_253,
    **info,
):
    """Agents take two-step tasks in turn. `solved` holds task numbers, and `lost` maps them to outcomes.

    `lengths` are the tasks' relative times, and `busy` is the share of each task's slot that its steps fill.
    """
    lengths = lengths or [1.0] * tasks
    free, slots = [0.0] * agents, {}
    for task in order or range(tasks):
        agent = free.index(min(free))
        slots[task] = free[agent]
        free[agent] += lengths[task]
    scale = wall_s / max(free)
    server = ServerInfo(model="m", args=list(args), block_size=BLOCK, kv_cache_tokens=kv)
    run = Run(info=RunInfo(**{"source": "measured", "agents": agents, "wall_s": wall_s, "server": server, **info}))
    for task in range(tasks):
        start, half = slots[task] * scale, lengths[task] * scale * busy / 2
        due = None if arrival_gap_s is None else task * arrival_gap_s
        outcome = (lost or {}).get(task, "completed")
        sizes = [StepSize(1700 + task, 40), StepSize(2000 + task, 40)]
        run.add(growing_task(task, "family", 1000, sizes, arrival_s=due))
        for step, size in enumerate(sizes):
            record = StepRecord(task=task, step=step, start_s=start + step * half, ttft_s=half / 2, latency_s=half)
            record.prompt_tokens, record.output_tokens = size.prompt_tokens, size.output_tokens
            record.cached_tokens = cached(task) if step else 0
            if step and outcome in ("errored", "too_long"):
                record.error, record.error_kind = "no", TOO_LONG if outcome == "too_long" else "server"
            run.add(record)
        run.add(
            TaskRecord(
                task=task,
                arrival_s=start if due is None else due,
                end_s=start + 2 * half,
                outcome=outcome,
                solved=None if solved is None else task in solved,
            )
        )
    return run


def relaunched(run, times):
    """The same figures from launches on different days."""
    days = range(1, times + 1)
    return [replace(run, info=replace(run.info, started_at=f"2026-01-{day:02}T00:00:00+00:00")) for day in days]


def uneven(seed, tasks=192):
    rng = Random(seed)
    return [rng.lognormvariate(0, 0.6) for _ in range(tasks)]
