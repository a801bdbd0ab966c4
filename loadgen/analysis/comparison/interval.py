"""The interval around a change, from the best evidence that the runs hold.

Each margin is the half-width at 95%, in the logarithm of the ratio of two arms' rates.
"""

from collections.abc import Hashable, Sequence
from math import hypot, inf, log, sqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from loadgen.analysis.comparison import comparability
from loadgen.analysis.comparison.comparability import Tasks, paired_tasks
from loadgen.analysis.comparison.launches import ComparedArm, Launch
from loadgen.analysis.comparison.results import Metric
from loadgen.analysis.estimate import BATCHES, Basis, Estimate, rate_margins, ratio_margins, seed_margin, student
from loadgen.analysis.run.summary import Summary

MIN_BATCHES = 3  # and each holds at least one task for each agent
TAIL_TASKS = 0.35  # the margin on when a run ends, in the time of an average task
LEAST_MARGIN = 0.01  # assumed: clocks and temperature move a card by this much, however regular a run looks
UNSEEN_LAUNCHES = 0.02  # assumed: how far two launches differ throughout, which neither can show by itself
MIN_PAIRED_ROUNDS = 3  # two differences would leave one degree of freedom, and a margin of 12.7 standard errors


class Change(NamedTuple):
    ratio: Estimate  # the candidate's rate over the baseline's
    why_no_interval: str | None = None
    too_short: bool = False


def estimate_change(baseline: ComparedArm, candidate: ComparedArm, metric: Metric, unseen: float = 0) -> Change:
    """`unseen` is a further margin, for noise that these runs cannot show."""
    ratio = (candidate.rate(metric) or 0) / (baseline.rate(metric) or 1)
    unfit = comparability.why_unfit(baseline, candidate) or comparability.why_unfit(candidate, baseline)
    if reason := unfit or comparability.why_load_decides(baseline, candidate):
        return Change(Estimate(ratio), reason)
    basis = _basis(baseline, candidate)
    if not ratio:
        return Change(Estimate(0.0, (0.0, _most_when_none_solved(baseline, candidate)), basis))
    ours, theirs = baseline.typical, candidate.typical
    if (margins := _margins(basis, baseline, candidate, metric)) is None:
        return _without_batches(Estimate(ratio), ours, theirs)
    lost = max(comparability.lost_share(ours, theirs), comparability.lost_share(theirs, ours))
    below, above = (hypot(margin, unseen) + lost for margin in margins)
    # A baseline that only did the tasks that arrived could have done any number more.
    return Change(Estimate.within(ratio, inf if comparability.kept_up(ours) else below, above, basis))


def _basis(*arms: ComparedArm) -> Basis:
    if any(arm.typical.summary.source == "simulated" for arm in arms):
        return "simulator_error"
    return "launches" if all(len(arm.launches) > 1 for arm in arms) else "batch_means"


def _margins(basis: Basis, baseline: ComparedArm, candidate: ComparedArm, metric: Metric) -> tuple[float, float] | None:
    """Below the ratio and above it."""
    if basis == "launches":
        margin = _launch_margin(baseline.rates(metric), candidate.rates(metric))
        return margin, margin
    within = _batch_margin(baseline.typical, candidate.typical, metric)
    between = hypot(*(_half_range(arm.rates(metric)) for arm in (baseline, candidate)))  # where one arm has repeats
    if basis == "batch_means":
        return None if within is None else (hypot(within, between), hypot(within, between))
    if within is None and (baseline.typical.run.info.window or candidate.typical.run.info.window):
        return None  # a few steps are a sample of the sessions, where tasks that played once are all of them
    ours, theirs = baseline.typical.summary, candidate.typical.summary
    luck_is_known = ours.source == theirs.source and seed_margin(ours.calibration, theirs.calibration)
    luck = hypot(between, 0 if luck_is_known else within or 0)
    below, above = _simulator_margins(ours, theirs)
    return hypot(below, luck), hypot(above, luck)


def _simulator_margins(baseline: Summary, candidate: Summary) -> tuple[float, float]:
    """The errors of two simulations cancel in part only where they are of one model on one card, by one profile."""
    grounds = {(s.source, s.model, s.card, s.calibration and s.calibration.profile) for s in (baseline, candidate)}
    if len(grounds) == 1:
        return ratio_margins(baseline.calibration, candidate.calibration)
    ours, theirs = (
        rate_margins(summary.calibration) if summary.source == "simulated" else (0, 0)
        for summary in (baseline, candidate)
    )
    seeds = seed_margin(baseline.calibration, candidate.calibration)
    return hypot(theirs[0], ours[1], seeds), hypot(theirs[1], ours[0], seeds)


def _half_range(rates: list[float]) -> float:
    return log(max(rates) / min(filter(None, rates))) / 2


def _most_when_none_solved(baseline: ComparedArm, candidate: ComparedArm) -> float:
    """Zero has no logarithm. This is the exact upper limit on the ratio of two Poisson rates, with one count at 0."""
    solved = sum(launch.summary.solved or 0 for launch in baseline.launches)
    ours, theirs = (sum(launch.summary.wall_s or 0 for launch in arm.launches) for arm in (baseline, candidate))
    return float(0.025 ** (-1 / max(solved, 1)) - 1) * ours / theirs


def _without_batches(ratio: Estimate, *launches: Launch) -> Change:
    if any(launch.summary.offered_per_hour for launch in launches):
        return Change(
            ratio,
            "Tasks arrived on a schedule and a server fell behind, and one launch cannot show the noise of a "
            f"growing backlog. {comparability.CLOSED_LOOP}",
        )
    least = MIN_BATCHES * max(launch.summary.agents for launch in launches)
    longer = "a longer --duration" if any(launch.run.info.window for launch in launches) else f"--limit {least} or more"
    reason = f"The runs are too short to tell a change from noise. Use {longer}, or repeat the launches."
    return Change(ratio, reason, too_short=True)


def _launch_margin(baseline: Sequence[float], candidate: Sequence[float]) -> float:
    """Student's t over the launches' rates: within rounds where there are enough, since that cancels slow drift."""
    ours, theirs = (np.array(rates) / np.mean(rates) - 1 for rates in (baseline, candidate))
    if len(ours) == len(theirs) >= MIN_PAIRED_ROUNDS:
        freedom = len(ours) - 1
        variance = np.var(theirs - ours, ddof=1) / len(ours)
    else:
        freedom = len(ours) + len(theirs) - 2
        variance = (np.sum(ours**2) + np.sum(theirs**2)) / freedom * (1 / len(ours) + 1 / len(theirs))
    return max(student(freedom) * sqrt(variance), LEAST_MARGIN)


def _batch_margin(baseline: Launch, candidate: Launch, metric: Metric) -> float | None:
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
