"""How far the ratio of two arms' rates may be off. Each margin is the half-width at 95%, in the ratio's logarithm."""

from collections.abc import Hashable, Sequence
from math import hypot, sqrt

import numpy as np
from numpy.typing import NDArray

from loadgen.analysis.comparison.launches import Launch
from loadgen.analysis.comparison.results import Metric
from loadgen.analysis.comparison.same_work import Tasks, paired_tasks
from loadgen.analysis.estimate import BATCHES, student

MIN_BATCHES = 3  # and each holds at least one task for each agent
TAIL_TASKS = 0.35  # the margin on when a run ends, in the time of an average task
LEAST_MARGIN = 0.01  # assumed: clocks and temperature move a card by this much, however regular a run looks
UNSEEN_LAUNCHES = 0.02  # assumed: how far two launches differ throughout, which neither can show by itself
MIN_PAIRED_ROUNDS = 3  # two differences would leave one degree of freedom, and a margin of 12.7 standard errors


def launch_margin(baseline: Sequence[float], candidate: Sequence[float]) -> float:
    """Student's t over the launches' rates: within rounds where there are enough, since that cancels slow drift."""
    ours, theirs = (np.array(rates) / np.mean(rates) - 1 for rates in (baseline, candidate))
    if len(ours) == len(theirs) >= MIN_PAIRED_ROUNDS:
        freedom = len(ours) - 1
        variance = np.var(theirs - ours, ddof=1) / len(ours)
    else:
        freedom = len(ours) + len(theirs) - 2
        variance = (np.sum(ours**2) + np.sum(theirs**2)) / freedom * (1 / len(ours) + 1 / len(theirs))
    return max(student(freedom) * sqrt(variance), LEAST_MARGIN)


def batch_margin(baseline: Launch, candidate: Launch, metric: Metric) -> float | None:
    """Batch means within one launch of each. None where the runs are too short to cut into batches.

    A window has its own. Where tasks played once, those that ran at about the same time share a cache and a
    queue, so they go into one batch. A task's pull on the candidate's rate is set against its own pull on the
    baseline's, so that its size and difficulty cancel.
    """
    if baseline.run.info.window or candidate.run.info.window:
        ratio = candidate.summary.rate.over(baseline.summary.rate).widened(UNSEEN_LAUNCHES, UNSEEN_LAUNCHES)
        return max(ratio.margins) if ratio.interval else None
    turns = [len(launch.run.tasks) / launch.summary.agents for launch in (baseline, candidate)]
    batches = min(BATCHES, int(min(turns)))
    if batches < MIN_BATCHES:
        return None
    ours, theirs = paired_tasks(baseline.run, candidate.run)
    before, after = _pulls(ours, baseline, metric), _pulls(theirs, candidate, metric)
    keys = list(ours | theirs)
    pulls = np.array([after.get(key, 0) - before.get(key, 0) for key in keys])

    # The runs may have taken the tasks in different orders, and neighbours in either are dependent.
    first, second = _batch_numbers(keys, ours, theirs, batches), _batch_numbers(keys, theirs, ours, batches)
    by_first, by_second, by_both = (_variance(pulls, batch) for batch in (first, second, first * batches + second))
    variance = max(by_first, by_second, by_first + by_second - by_both) * batches / (batches - 1)
    tails = (TAIL_TASKS / count for count in turns)
    return hypot(student(batches - 1) * sqrt(variance), *tails, UNSEEN_LAUNCHES)


def _pulls(tasks: Tasks, launch: Launch, metric: Metric) -> dict[Hashable, float]:
    """How much each task raises its run's rate: its share of the work done, less its share of the agents' time."""
    graded = metric == "solved_per_hour" and launch.summary.solved_basis == "graded"
    starts = {step.task: step.start_s for step in launch.run.steps if step.step == 0 and not step.subagent}
    done = np.array([task.outcome == "completed" and (bool(task.solved) or not graded) for task in tasks.values()])
    time = np.array([max(task.end_s - starts.get(task.task, task.arrival_s), 1e-9) for task in tasks.values()])
    return dict(zip(tasks, (done / max(done.sum(), 1) - time / time.sum()).tolist(), strict=True))


def _batch_numbers(keys: Sequence[Hashable], order: Tasks, other: Tasks, batches: int) -> NDArray[np.int_]:
    """By a task's place in `order`, or in the other run if only that one did it."""
    batch = {key: place * batches // len(tasks) for tasks in (other, order) for place, key in enumerate(tasks)}
    return np.array([batch[key] for key in keys])


def _variance(pulls: NDArray[np.float64], batch: NDArray[np.int_]) -> float:
    totals = np.bincount(batch, weights=pulls)
    return float(np.sum(totals**2))
