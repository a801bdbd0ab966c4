"""The steady rate: the work done in a window, in tasks of the workload's average size.

A window holds only a part of each long session, and those parts differ. So each step counts by the time that such a
step takes on this server, fitted to the window's own steps, and a task by the mean over all sessions. The fit only
weighs steps against each other: with any weights, a long window gives the true rate.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from math import sqrt

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from loadgen.analysis.estimate import BATCHES, Estimate, student
from loadgen.analysis.run.open_loop import first_requests_s, is_open_loop
from loadgen.core.records import Record, RecordSink, Run, StepRecord, TaskRecord, Window, Work

Floats = NDArray[np.float64]

HOUR_S = 3600
PRECISION = 0.03
LEAST_STEPS = 200  # before an interval may end a window
LEAST_STEPS_AN_AGENT = 12
TASKS_TO_TIME = 3  # for each agent


class WindowSink:
    """Passes records on with each step's work, and opens the window once the load has settled.

    That is when every warm-up is answered, and then as many requests again, since those had queued behind it.
    """

    def __init__(self, sink: RecordSink, window: Window, agents: int, work_of: Callable[[int, int, int], Work]) -> None:
        self.window = window
        self.steps: list[StepRecord] = []
        self._sink, self._work_of = sink, work_of
        self.least_steps = max(LEAST_STEPS, LEAST_STEPS_AN_AGENT * agents)
        self._cold = self._settling = agents

    def add(self, record: Record) -> None:
        if isinstance(record, StepRecord):
            record.work = self._work_of(*record.place)
            self.steps.append(record)
            if self._cold:
                self._cold -= record.role == "warm_up"
            elif self._settling:
                self._settling -= 1
                self.window.start_s = None if self._settling else record.end_s
        self._sink.add(record)

    def shortfall(self, end_s: float, precision: float) -> float:
        """How many times as long the window must be, for all that can be told at `end_s`. 1 or less will do."""
        start_s = self.window.start_s or 0
        steps = sum(start_s <= step.start_s < end_s for step in self.steps)
        if steps < self.least_steps:
            return self.least_steps / max(steps, 1)
        return (steady_rate(self.steps, replace(self.window, end_s=end_s)).margin / precision) ** 2


def steady_rate(steps: Sequence[StepRecord], window: Window) -> Estimate:
    """Tasks an hour. The interval comes from leaving out each of several equal batches of time."""
    start_s, end_s = window.start_s or 0, window.end_s or 0
    answered = [(step, step.work) for step in steps if step.work and not step.failed]
    if end_s <= start_s or not answered:
        return Estimate(0)
    amounts = np.array([work.amounts for _, work in answered])
    sent_s, latency_s = np.array([(step.start_s, step.latency_s) for step, _ in answered]).T
    mean_task, edges = np.array(window.mean_task), np.linspace(start_s, end_s, BATCHES + 1)
    waited = np.diff(_shares_done(sent_s + latency_s, amounts[:, 0], edges), axis=0)
    served = np.diff(_shares_done(sent_s, latency_s, edges), axis=0)
    served[:, [step.role == "warm_up" for step, _ in answered]] = 0

    def rate_in(batches: NDArray[np.bool_]) -> float:
        shares = served[batches].sum(axis=0)
        weights = _seconds_for(amounts[:, 1:], latency_s, shares)
        done_s = np.sum(shares * np.sum(amounts[:, 1:] * weights, axis=1)) + np.sum(waited[batches] * amounts[:, 0])
        task_s = mean_task[0] + np.sum(mean_task[1:] * weights)
        return float(done_s / task_s / np.sum(np.diff(edges)[batches]) * HOUR_S) if shares.any() else 0.0

    rate = _rounded(rate_in(np.full(BATCHES, True)))
    without_each = [rate_in(np.arange(BATCHES) != batch) for batch in range(BATCHES)]
    if not all(without_each):
        return Estimate(rate)
    margin = _rounded(student(BATCHES - 1) * sqrt((BATCHES - 1) * np.var(np.log(without_each))))
    return Estimate.within(rate, margin, margin, "batch_means")


def _seconds_for(amounts: Floats, latency_s: Floats, shares: Floats) -> Floats:
    """What a unit of each amount takes, by least squares. None takes less than no time."""
    root, scale = np.sqrt(shares), np.maximum(amounts.mean(axis=0), 1e-9)
    rows, weights = amounts / scale * root[:, None], np.zeros(amounts.shape[1])
    gram, target = rows.T @ rows, rows.T @ (latency_s * root)
    kept = list(range(len(weights)))
    while (found := np.linalg.lstsq(gram[np.ix_(kept, kept)], target[kept])[0]).min() < 0:
        del kept[found.argmin()]
    weights[kept] = found
    return np.asarray(weights / scale)


def _rounded(value: float) -> float:
    """BLAS rounds by the CPU, and a plan is the same on whichever nodes it runs."""
    return float(f"{value:.6g}")


def _shares_done(starts_s: Floats, lengths_s: Floats, times_s: Floats) -> Floats:
    """A row for each time, and a column for each span."""
    return np.clip((times_s[:, None] - starts_s) / np.maximum(lengths_s, 1e-9), 0, 1)


def within_window(run: Run) -> Run:
    """The requests that were sent in it, with the samples from its start. Failures count wherever they fell."""
    window = run.info.window
    assert window
    last_s = max((step.end_s for step in run.steps), default=0)
    start_s = last_s if window.start_s is None else window.start_s
    end_s = last_s if window.end_s is None else window.end_s
    window = replace(window, start_s=start_s, end_s=end_s)
    return Run(
        info=replace(run.info, window=window, wall_s=end_s - start_s, counters=window.counters),
        steps=[step for step in run.steps if step.failed or start_s <= step.start_s < end_s],
        tasks=[task for task in run.tasks if task.outcome in ("errored", "too_long")],
        samples=[replace(s, time_s=s.time_s - start_s) for s in run.samples if start_s < s.time_s <= end_s],
    )


def whole_tasks(run: Run, done: float) -> list[TaskRecord]:
    """Those that played from their start. A short window holds only the short ones, and gives none."""
    midway = {step.task for step in run.steps if step.role == "warm_up"}
    enough = done >= TASKS_TO_TIME * run.info.agents
    return [task for task in run.tasks if enough and task.outcome == "completed" and task.task not in midway]


def tasks_done_by(run: Run, times_s: Sequence[float]) -> list[float]:
    """Where tasks played once: the completed at each time, and those under way by the share of their steps done."""
    counted = {task.task for task in run.tasks if task.outcome == "completed"}
    steps = [step for step in run.steps if step.task in counted]
    steps_of_task = Counter(step.task for step in steps)
    worth = np.array([1 / steps_of_task[step.task] for step in steps])
    starts_s, lengths_s = np.array([step.start_s for step in steps]), np.array([step.latency_s for step in steps])
    return [float(np.sum(worth * shares)) for shares in _shares_done(starts_s, lengths_s, np.array(times_s))]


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
