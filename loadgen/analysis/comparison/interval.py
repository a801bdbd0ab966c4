"""The interval around a change, from the best evidence that the runs hold, and the verdict that follows from it."""

from math import hypot, inf, log
from typing import NamedTuple

from loadgen.analysis.comparison import comparability, noise
from loadgen.analysis.comparison.launches import ComparedArm, Launch
from loadgen.analysis.comparison.results import Metric
from loadgen.analysis.estimate import Basis, Estimate, rate_margins, ratio_margins, seed_margin
from loadgen.analysis.run.summary import Summary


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
        margin = noise.launch_margin(baseline.rates(metric), candidate.rates(metric))
        return margin, margin
    within = noise.batch_margin(baseline.typical, candidate.typical, metric)
    between = hypot(*(_half_range(arm.rates(metric)) for arm in (baseline, candidate)))  # where one arm has repeats
    if basis == "batch_means":
        return None if within is None else (hypot(within, between), hypot(within, between))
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
    least = noise.MIN_BATCHES * max(launch.summary.agents for launch in launches)
    longer = "a longer --duration" if any(launch.run.info.window for launch in launches) else f"--limit {least} or more"
    reason = f"The runs are too short to tell a change from noise. Use {longer}, or repeat the launches."
    return Change(ratio, reason, too_short=True)
