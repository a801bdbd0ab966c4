"""Work done over time, for rates over a part of a run."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from loadgen.analysis.run.open_loop import first_requests_s, is_open_loop
from loadgen.core.records import Run


def tasks_done_by(run: Run, times_s: Sequence[float], *, solved_only: bool = False) -> list[float]:
    """Completed tasks at each time, counting a task under way by the share of its steps done.

    Counting whole tasks would bias a short window by the tasks that straddle its edges.
    """
    counted = {task.task for task in run.tasks if task.outcome == "completed" and (task.solved or not solved_only)}
    steps = [step for step in run.steps if step.task in counted]
    steps_of_task = Counter(step.task for step in steps)
    worth = np.array([1 / steps_of_task[step.task] for step in steps])
    start = np.array([step.start_s for step in steps])
    latency = np.maximum([step.latency_s for step in steps], 1e-9)
    # Not a dot product: BLAS rounds by the CPU, and a plan is the same on whichever nodes it runs.
    return [float(np.sum(worth * np.clip((time - start) / latency, 0, 1))) for time in times_s]


def busy_window(run: Run) -> tuple[float, float] | None:
    """The part of a run without its tail. None where there is no such part."""
    if not run.steps or not run.tasks:
        return None
    start, end = _while_tasks_arrived(run) if is_open_loop(run) else _while_all_agents_worked(run)
    return (start, end) if end > start else None


def _while_all_agents_worked(run: Run) -> tuple[float, float]:
    """From the first request until the first agent found the queue empty, if any agent took a second task."""
    if len(run.tasks) <= run.info.agents:
        return 0, 0
    last_start = max(task.arrival_s for task in run.tasks)
    end = min((task.end_s for task in run.tasks if task.end_s > last_start), default=last_start)
    return min(step.start_s for step in run.steps), end


def _while_tasks_arrived(run: Run) -> tuple[float, float]:
    """From the first task's end, by when the server has filled up, until the last task began."""
    return min(task.end_s for task in run.tasks), max(first_requests_s(run).values(), default=0)
