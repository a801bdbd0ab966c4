"""The interval around a change, from the best evidence that the runs hold, and the verdict that follows from it."""

from math import exp, hypot, log
from typing import NamedTuple

from loadgen.analysis.comparison import comparability, noise
from loadgen.analysis.comparison.launches import ComparedArm, Launch
from loadgen.analysis.comparison.results import IntervalBasis, Metric, Verdict


class Estimate(NamedTuple):
    interval: tuple[float, float] | None = None
    basis: IntervalBasis | None = None
    why_none: str | None = None

    @property
    def verdict(self) -> Verdict:
        low, high = self.interval or (0, 0)
        return "faster" if low > 0 else "slower" if high < 0 else "inconclusive"


def estimate_change(baseline: ComparedArm, candidate: ComparedArm, metric: Metric) -> Estimate:
    unfit = comparability.why_unfit(baseline, candidate) or comparability.why_unfit(candidate, baseline)
    if reason := unfit or comparability.why_load_decides(baseline, candidate):
        return Estimate(why_none=reason)
    basis = _basis(baseline, candidate)
    ratio = (candidate.rate(metric) or 0) / (baseline.rate(metric) or 1)
    if not ratio:
        return Estimate((-1.0, _most_when_none_solved(baseline, candidate) - 1), basis)
    ours, theirs = baseline.typical, candidate.typical
    if (margin := _margin(basis, baseline, candidate, metric)) is None:
        return Estimate(why_none=_why_no_batches(ours, theirs))
    lost = max(comparability.lost_share(ours, theirs), comparability.lost_share(theirs, ours))
    return Estimate(around(ratio, margin + lost), basis)


def around(ratio: float, margin: float) -> tuple[float, float]:
    return ratio * exp(-margin) - 1, ratio * exp(margin) - 1


def _basis(*arms: ComparedArm) -> IntervalBasis:
    if any(arm.typical.summary.source == "simulated" for arm in arms):
        return "simulator_error"
    return "launches" if all(len(arm.launches) > 1 for arm in arms) else "batch_means"


def _margin(basis: IntervalBasis, baseline: ComparedArm, candidate: ComparedArm, metric: Metric) -> float | None:
    if basis == "launches":
        return noise.launch_margin(baseline.rates(metric), candidate.rates(metric))
    within = noise.batch_margin(baseline.typical, candidate.typical, metric)
    between = hypot(*(_half_range(arm.rates(metric)) for arm in (baseline, candidate)))  # where one arm has repeats
    if basis == "batch_means":
        return None if within is None else hypot(within, between)
    summaries = (baseline.typical.summary, candidate.typical.summary)
    simulated = [summary.calibration for summary in summaries if summary.source == "simulated"]
    luck_is_known = len(simulated) == 2 and any(known and known.spread for known in simulated)
    return hypot(noise.simulator_margin(*simulated), between, 0 if luck_is_known else within or 0)


def _half_range(rates: list[float]) -> float:
    return log(max(rates) / min(filter(None, rates))) / 2


def _most_when_none_solved(baseline: ComparedArm, candidate: ComparedArm) -> float:
    """Zero has no logarithm. This is the exact upper limit on the ratio of two Poisson rates, with one count at 0."""
    solved = sum(launch.summary.solved or 0 for launch in baseline.launches)
    ours, theirs = (sum(launch.summary.wall_s or 0 for launch in arm.launches) for arm in (baseline, candidate))
    return float(0.025 ** (-1 / max(solved, 1)) - 1) * ours / theirs


def _why_no_batches(*launches: Launch) -> str:
    if any(launch.summary.offered_per_hour for launch in launches):
        return (
            "Tasks arrived on a schedule and a server fell behind, and one launch cannot show the noise of a growing "
            f"backlog. {comparability.CLOSED_LOOP}"
        )
    least = noise.MIN_BATCHES * max(launch.summary.agents for launch in launches)
    return f"The runs are too short to show their noise. Use --limit {least} or more, or repeat the launches."
