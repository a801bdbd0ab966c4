"""A figure with its interval, and the one rule by which one rate is better than another.

Margins are half-widths at 95%, in the figure's logarithm. Independent ones add as the sides of a right triangle.
"""

from collections.abc import Sequence
from math import exp, expm1, hypot, inf, log, log1p, sqrt
from statistics import pvariance
from typing import Literal, Self

from msgspec import Struct

from loadgen.core.accuracy import Calibration

Basis = Literal["batch_means", "launches", "simulator_error"]
Verdict = Literal["faster", "slower", "inconclusive"]

BATCHES = 8
UNSTATED_ERROR = 0.15  # assumed, for simulated runs that release 0.1.0 stored without their error


class Estimate(Struct, frozen=True):
    """A rate, or the ratio of two. Without an interval nothing is known of its error."""

    value: float
    interval: tuple[float, float] | None = None
    basis: Basis | None = None

    @classmethod
    def within(cls, value: float, below: float, above: float, basis: Basis | None) -> Self:
        return cls(value, (value * exp(-below), value * exp(above)), basis)

    @property
    def margins(self) -> tuple[float, float]:
        """Below the value and above it."""
        if not (self.interval and self.value):
            return inf, inf
        low, high = self.interval
        return log(self.value / low) if low else inf, log(high / self.value)

    @property
    def margin(self) -> float:
        """The wider of the two, as a share of the value."""
        return expm1(max(self.margins))

    def scaled(self, factor: float) -> "Estimate":
        interval = self.interval and (self.interval[0] * factor, self.interval[1] * factor)
        return Estimate(self.value * factor, interval, self.basis)

    def widened(self, below: float, above: float, basis: Basis | None = None) -> "Estimate":
        """By an error of another origin, which may become its basis."""
        if not (self.interval and self.value):
            return self
        own_below, own_above = self.margins
        return Estimate.within(self.value, hypot(own_below, below), hypot(own_above, above), basis or self.basis)

    def over(self, baseline: "Estimate") -> "Estimate":
        """The ratio of this rate to another."""
        if not (baseline.interval and baseline.interval[0]):
            return Estimate(self.value / baseline.value if baseline.value else inf)
        below, above = baseline.margins
        return self.scaled(1 / baseline.value).widened(above, below)

    @property
    def change(self) -> float:
        """Of a ratio: -0.56 is 56% fewer."""
        return self.value - 1

    @property
    def change_interval(self) -> tuple[float, float] | None:
        return self.interval and (self.interval[0] - 1, self.interval[1] - 1)

    @property
    def verdict(self) -> Verdict:
        """Of a ratio: one rate is better only if the whole interval says so."""
        low, high = self.interval or (1, 1)
        return "faster" if low > 1 else "slower" if high < 1 else "inconclusive"


def batch_means(rate: float, without_each: Sequence[float]) -> Estimate:
    """A rate's interval, from how it moves when each of several equal batches of time is left out."""
    if min(rate, *without_each) <= 0:
        return Estimate(rate)
    freedom = len(without_each) - 1
    margin = student(freedom) * sqrt(freedom * pvariance(map(log, without_each)))
    return Estimate.within(rate, margin, margin, "batch_means")


def student(freedom: int) -> float:
    """The standard errors in a margin. Most runs have all their batches, and need not wait for scipy."""
    if freedom == BATCHES - 1:
        return 2.364624251592785
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 0.975))


def simulated_ratio(
    baseline: Estimate, candidate: Estimate, before: Calibration | None, after: Calibration | None
) -> Estimate:
    """Of two settings on one simulated card: the luck of both, where it is known, and the simulator's error."""
    ours, theirs = (
        rate if rate.interval else Estimate.within(rate.value, 0, 0, None) for rate in (baseline, candidate)
    )
    return theirs.over(ours).widened(*ratio_margins(before, after), "simulator_error")


def ratio_margins(baseline: Calibration | None, candidate: Calibration | None) -> tuple[float, float]:
    """Below the ratio of two settings on one card and above it, with what an unsure draft acceptance adds.

    Two settings that assume it of one method are both too high or both too low, so most of that cancels.
    """
    ours, theirs = (known.drafts if known else None for known in (baseline, candidate))
    (our_low, our_high), (their_low, their_high) = (
        map(log, drafts.speed_range if drafts else (1, 1)) for drafts in (ours, theirs)
    )
    if ours and theirs and ours.method == theirs.method:
        shifts = (0, their_low - our_low, their_high - our_high)
        below, above = min(shifts), max(shifts)
    else:
        below, above = hypot(their_low, our_high), hypot(their_high, our_low)
    errors = (
        known.ratio_error if known and known.ratio_error is not None else UNSTATED_ERROR
        for known in (baseline, candidate)
    )
    margin = hypot(log1p(max(errors)), seed_margin(baseline, candidate))
    return hypot(margin, below), hypot(margin, above)


def rate_margins(calibration: Calibration | None) -> tuple[float, float]:
    """How far a real server's rate may lie below a simulated one, and how far above."""
    if calibration is None or calibration.rate_factors is None:
        return log1p(UNSTATED_ERROR), log1p(UNSTATED_ERROR)
    low, high = calibration.rate_factors
    return max(-log(low), 0), max(log(high), 0)


def seed_margin(*calibrations: Calibration | None) -> float:
    spreads = [known.spread for known in calibrations if known and known.spread and known.spread.lowest]
    return hypot(*(log(spread.highest / spread.lowest) / 2 for spread in spreads))
