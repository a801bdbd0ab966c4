"""The steady rate: the work done in a window, in tasks of the workload's average size.

A window holds only a part of each long session, and those parts differ. So each step counts by the time that such a
step costs this server, fitted to what got done in each slice of the window, and a task by the mean over all sessions.
The fit only weighs steps against each other: with any weights, a long window gives the true rate.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from math import hypot, sqrt

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from loadgen.analysis.estimate import BATCHES, Estimate, batch_means
from loadgen.analysis.run.open_loop import first_requests_s, is_open_loop
from loadgen.core.records import HOUR_S, NOMINAL_SECONDS, Record, RecordSink, Run, StepRecord, TaskRecord, Window, Work
from loadgen.core.shape import TaskShape

Floats = NDArray[np.float64]

PRECISION = 0.03
LONGEST_WINDOW_S = 600  # on a real server, without --duration
LEAST_STEPS = 200  # before an interval may end a window
LEAST_STEPS_AN_AGENT = 12
SETTLED_BY = 3  # times the warm-up's length, however few requests have followed it
TASKS_TO_TIME = 3  # for each agent
# These are set by benchmarks/steady_window.py, so that the interval holds the full replay's rate.
SLICES = 4 * BATCHES
RIDGE = 5e-4
MOST_CORRECTION = 3
UNSEEN_LUCK = 0.25  # over the root of the requests: a short window's batches are more alike than the workload is
TASKS_TO_SEE_SPELLS = 4  # for each agent


class WindowSink:
    """Passes records on with each step's work, and opens the window once the load has settled.

    That is when every warm-up is answered, and then as many requests again, since those had queued behind it.
    """

    def __init__(self, sink: RecordSink, window: Window, agents: int, work_of: Callable[[int, int, int], Work]) -> None:
        self.window = window
        self.steps: list[StepRecord] = []
        self._sink, self._work_of = sink, work_of
        self.least_steps = max(LEAST_STEPS, LEAST_STEPS_AN_AGENT * agents)
        self._agents = self._cold = self._settling = agents
        self._warm_s = 0.0

    def add(self, record: Record) -> None:
        if isinstance(record, StepRecord):
            record.work = self._work_of(*record.place)
            self.steps.append(record)
            if self._cold:
                self._cold -= record.role == "warm_up"
                self._warm_s = record.end_s
            else:
                self._settling -= 1
                self.is_open(record.end_s)
        elif isinstance(record, TaskRecord) and record.outcome == "unfinished":
            self._cold = 0  # a worker was lost, and its warm-ups may never come
        if not isinstance(record, TaskShape):
            self._sink.add(record)

    def is_open(self, now_s: float) -> bool:
        settled = self._settling <= 0 or now_s > SETTLED_BY * self._warm_s
        if self.window.start_s is None and settled and not self._cold:
            self.window.start_s = now_s
        return self.window.start_s is not None

    def close(self) -> tuple[float, float] | None:
        """Its start and end, however the load ended. None where nothing was measured."""
        if (start_s := self.window.start_s) is None:
            return None
        self.window.end_s = end_s = self.window.end_s or _answered_until_s(self.steps, start_s)
        return (start_s, end_s) if end_s > start_s else None

    def shortfall(self, end_s: float, precision: float) -> float:
        """How many times as long the window must be, for all that can be told at `end_s`. 1 or less will do."""
        start_s = self.window.start_s or 0
        steps = sum(start_s <= step.start_s < end_s for step in self.steps)
        if steps < self.least_steps:
            return self.least_steps / max(steps, 1)
        return (_steady_rate(self.steps, replace(self.window, end_s=end_s), self._agents).margin / precision) ** 2


def task_rate(run: Run) -> Estimate:
    """Tasks an hour: the work done in its window, or else the tasks completed over all its time."""
    if run.info.window:
        return _steady_rate(run.steps, _closed_window(run), run.info.agents)
    wall_s = measured_s(run)
    return Estimate(sum(task.outcome == "completed" for task in run.tasks) / (wall_s / HOUR_S) if wall_s else 0)


def measured_s(run: Run) -> float | None:
    """A client that was killed saved no time of its own, but its samples show how long it waited."""
    if run.info.wall_s or run.info.window or not run.steps:
        return run.info.wall_s
    waited_s = [sample.time_s for sample in run.samples if run.info.status == "running"]
    return max([*(step.end_s for step in run.steps), *waited_s]) - min(step.start_s for step in run.steps)


def _steady_rate(steps: Sequence[StepRecord], window: Window, agents: int) -> Estimate:
    start_s, end_s = window.start_s or 0, window.end_s or 0
    if end_s <= start_s:
        return Estimate(0)
    mean_task, hours = np.array(window.mean_task), (end_s - start_s) / HOUR_S
    done, served_s = _done_in_slices(steps, np.linspace(start_s, end_s, SLICES + 1))
    batch = np.arange(SLICES) * BATCHES // SLICES
    rate, *without_each = (
        _tasks_a_slice(done[batch != left_out], served_s[batch != left_out].sum(), mean_task) * SLICES / hours
        for left_out in range(-1, BATCHES)
    )
    seen = batch_means(rate, without_each)
    if not seen.interval or (requests := done[:, 1].sum()) < BATCHES:
        return Estimate(_rounded(rate))
    spells = window.spells * max(0, 1 - rate * hours / agents / TASKS_TO_SEE_SPELLS)
    margin = _rounded(hypot(max(seen.margins), UNSEEN_LUCK / sqrt(requests), spells))
    return Estimate.within(_rounded(rate), margin, margin, "batch_means")


def _done_in_slices(steps: Sequence[StepRecord], edges: Floats) -> tuple[Floats, Floats]:
    """A row of `amounts` for each slice, and its requests' seconds."""
    answered = [(step, step.work) for step in steps if step.work and not step.failed]
    amounts = np.array([work.amounts for _, work in answered]).reshape(-1, len(NOMINAL_SECONDS))
    times = [(step.start_s, step.ttft_s or 0, step.latency_s, step.role != "warm_up") for step, _ in answered]
    sent_s, ttft_s, latency_s, counts = np.array(times).reshape(-1, 4).T
    waited, prefilled, decoded = (
        np.diff(_shares_done(starts_s, lengths_s, edges), axis=0)
        for starts_s, lengths_s in (
            (sent_s + latency_s, amounts[:, 0]),
            (sent_s, ttft_s),
            (sent_s + ttft_s, latency_s - ttft_s),
        )
    )
    prefilled, decoded = prefilled * counts, decoded * counts
    done = np.hstack([waited @ amounts[:, :1], prefilled @ amounts[:, 1:-2], decoded @ amounts[:, -2:]])
    return done, prefilled @ ttft_s + decoded @ (latency_s - ttft_s)


def _tasks_a_slice(done: Floats, served_s: float, mean_task: Floats) -> float:
    """Equal slices took equal time, so the weights are those near a first guess that make their work most alike."""
    seconds = np.array(NOMINAL_SECONDS)
    if not (nominal_s := done[:, 1:].sum(axis=0) @ seconds[1:]) or not served_s:
        return 0.0
    seconds[1:] *= served_s / nominal_s
    shares = seconds * mean_task / (seconds @ mean_task)  # of a task's time
    tasks = done / np.maximum(mean_task, 1e-12)  # by each amount alone
    guess = (tasks @ shares).mean()
    tasks /= guess
    pull = RIDGE * len(tasks) * np.eye(len(shares))
    shares += np.linalg.solve(tasks.T @ tasks + pull, tasks.T @ (1 - tasks @ shares))
    correction = (tasks @ shares).mean() / shares.sum()
    return float(guess * (correction if 1 / MOST_CORRECTION < correction < MOST_CORRECTION else 1))


def _rounded(value: float) -> float:
    """BLAS rounds by the CPU, and a plan is the same on whichever nodes it runs."""
    return float(f"{value:.6g}")


def _shares_done(starts_s: Floats, lengths_s: Floats, times_s: Floats) -> Floats:
    """A row for each time, and a column for each span."""
    return np.clip((times_s[:, None] - starts_s) / np.maximum(lengths_s, 1e-9), 0, 1)


def _answered_until_s(steps: Sequence[StepRecord], start_s: float) -> float:
    """Where a window ends whose load was cut off, or still goes on. Requests that are out have left no record yet."""
    answered = [step for step in steps if not step.failed and step.end_s > start_s]
    last_s = max((step.end_s for step in answered), default=start_s)
    return max(start_s, last_s - max((step.latency_s for step in answered), default=0))


def output_tokens_in(steps: Sequence[StepRecord], window: Window) -> float:
    """A reply that crosses an edge counts by its part inside."""
    spans = [
        (step.start_s + (step.ttft_s or 0), step.end_s, step.output_tokens or 0) for step in steps if not step.failed
    ]
    first_s, last_s, tokens = np.array(spans).reshape(-1, 3).T
    before, after = _shares_done(first_s, last_s - first_s, np.array([window.start_s, window.end_s]))
    return _rounded((after - before) @ tokens)


def _closed_window(run: Run) -> Window:
    window = run.info.window
    assert window
    start_s = max((step.end_s for step in run.steps), default=0) if window.start_s is None else window.start_s
    end_s = _answered_until_s(run.steps, start_s) if window.end_s is None else window.end_s
    return replace(window, start_s=start_s, end_s=end_s)


def within_window(run: Run) -> Run:
    """The requests that were sent in it, with the samples from its start. Failures count wherever they fell."""
    window = _closed_window(run)
    start_s, end_s = window.start_s or 0, window.end_s or 0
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


def while_busy(run: Run) -> tuple[float, Estimate] | None:
    """Where tasks played once: the seconds before the run's tail, and the tasks an hour in them.

    A task counts by the share of its steps done.
    """
    if not run.steps or not run.tasks:
        return None
    start_s, end_s = _while_tasks_arrived(run) if is_open_loop(run) else _while_all_agents_worked(run)
    if end_s <= start_s:
        return None
    counted = {task.task for task in run.tasks if task.outcome == "completed"}
    steps = [step for step in run.steps if step.task in counted]
    steps_of_task = Counter(step.task for step in steps)
    worth = np.array([1 / steps_of_task[step.task] for step in steps])
    starts_s, lengths_s = np.array([step.start_s for step in steps]), np.array([step.latency_s for step in steps])
    edges, hours = np.linspace(start_s, end_s, BATCHES + 1), (end_s - start_s) / HOUR_S
    done = [float(np.sum(worth * shares)) for shares in _shares_done(starts_s, lengths_s, edges)]
    total = done[-1] - done[0]
    return end_s - start_s, batch_means(total / hours, (total - np.diff(done)).tolist())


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
