"""Runs whose tasks arrive by the clock, however busy the server is: what was offered, and whether it kept up."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import sqrt
from statistics import fmean, median

import numpy as np

from loadgen.core.records import Run, TaskRecord

MIN_TASKS_TO_JUDGE = 40
MIN_SLOWDOWN = 1.25


def is_open_loop(run: Run) -> bool:
    return bool(run.info.settings.get("rate")) or any(shape.arrival_s is not None for shape in run.workload)


def first_requests_s(run: Run) -> dict[int, float]:
    openings = sorted((step for step in run.steps if step.step == 0), key=lambda step: -step.start_s)
    return {step.task: step.start_s for step in openings}


def waits_s(run: Run) -> list[float]:
    """From each task's arrival to its first request."""
    sent_s = first_requests_s(run)
    return [max(0.0, sent_s[task.task] - task.arrival_s) for task in run.tasks if task.task in sent_s]


def arrival_span_s(tasks: Sequence[TaskRecord]) -> tuple[float, float] | None:
    times = [task.arrival_s for task in tasks]
    return (min(times), max(times)) if len(set(times)) > 1 else None


def mean_under_way(tasks: Sequence[TaskRecord], start_s: float, end_s: float) -> float:
    """Tasks that have arrived and not ended, whether they run or wait."""
    return sum(max(0.0, min(task.end_s, end_s) - max(task.arrival_s, start_s)) for task in tasks) / (end_s - start_s)


def peak_under_way(tasks: Sequence[TaskRecord]) -> int:
    changes = sorted([(task.arrival_s, 1) for task in tasks] + [(task.end_s, -1) for task in tasks])
    return max(accumulate(change for _, change in changes), default=0)


def is_overloaded(run: Run) -> bool | None:
    """Whether the backlog kept growing while tasks arrived. None where the run is too short to tell.

    The last quarter of that time is set against the second, since in the first any server fills up. Chance alone moves
    a backlog by about the root of the arrivals in between. A server that is still filling up also has a growing
    backlog, so its answers must have become slower too.
    """
    span = arrival_span_s(run.tasks)
    if span and _queue_outgrew(run, span[1] - span[0]):
        return True
    if span is None or len(run.tasks) < MIN_TASKS_TO_JUDGE:
        return None
    edges = np.linspace(*span, 5).tolist()
    second, third, last = pairwise(edges[1:])
    early, middle, late = (mean_under_way(run.tasks, *quarter) for quarter in (second, third, last))
    chance = sqrt(len(run.tasks) / 2)
    if late - early < chance / 3 and late < len(run.tasks) / 10:
        return False
    before_s, after_s = _mean_answer_s(run, *second), _mean_answer_s(run, *last)
    slower = before_s is not None and after_s is not None and after_s > MIN_SLOWDOWN * before_s
    return True if slower and late > middle and late - early > chance else None


def _queue_outgrew(run: Run, span_s: float) -> bool:
    """Far above capacity, all tasks arrive before many have ended. The wait for a first token then tells."""
    arrivals = {task.task: task.arrival_s for task in run.tasks}
    waits = sorted(
        (arrivals[step.task], step.start_s + step.ttft_s - arrivals[step.task])
        for step in run.steps
        if step.ttft_s is not None and not (step.step or step.subagent)
    )
    if not (quarter := len(waits) // 4):
        return False
    early, late = (median(wait_s for _, wait_s in part) for part in (waits[:quarter], waits[-quarter:]))
    return late - early > span_s * (0.3 + 4 / sqrt(len(waits)))


def _mean_answer_s(run: Run, start_s: float, end_s: float) -> float | None:
    """Of the requests that fell due in this time. A task's first is due at its arrival."""
    arrivals = {task.task: task.arrival_s for task in run.tasks}
    due = ((s.start_s if s.step or s.subagent else arrivals[s.task], s) for s in run.steps if not s.failed)
    times = [step.end_s - due_s for due_s, step in due if start_s <= due_s <= end_s]
    return fmean(times) if times else None
