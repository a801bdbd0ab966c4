"""Fitting terms to measured runs. `loadgen calibrate` does it for one host, and the shipped defaults for many."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from loadgen.sim.calibration.cases import Case, FrozenCase
from loadgen.sim.calibration.frozen_steps import Floats
from loadgen.sim.timing.terms import Terms

SEEDS = 3
SLOPE_STEP = 0.02
FURTHEST = 6  # spreads

# One way in which terms may differ from what was expected: how far each then plausibly moves, in its logarithm.
Freedom = Mapping[str, float]
Deviations = dict[str, float]  # along each freedom, in its spreads


def slower_gpu(spread: float) -> Freedom:
    shares = ("bandwidth_share", "arithmetic_share", "state_bandwidth_share", "link_share")
    return dict.fromkeys(shares, -spread) | dict.fromkeys(("floor_scale", "layer_s", "router_s"), spread)


def slower_frontend(spread: float) -> Freedom:
    return dict.fromkeys(("request_s", "handling_s", "tokenize_s", "chunk_s"), spread)


def slower_host(spread: float) -> Freedom:
    return {**dict.fromkeys(("launch_s", "schedule_s", "sequence_s", "prefill_s"), spread), **slower_frontend(spread)}


# How one host may differ from the defaults. The first two carry what a probe shows over to work that it did not hold.
_OWN_SPREADS = {
    0.05: "bandwidth_share",
    0.1: "arithmetic_share kv_bandwidth_share attention_share expert_bandwidth_share",
    0.15: "state_launch state_piecewise_share expert_launch state_bandwidth_share",
    0.2: "overlap unpack_share expert_arithmetic_share unfused_kernels idle_power memory_power",
    0.3: "unpack_rows link_share layer_s router_s piecewise_share mixing_share draft_mixing arithmetic_power",
    0.5: "draft_pass_s launch_s schedule_s prefill_s request_s tokenize_s",
    0.7: "expert_skew",
}
CORRECTIONS = {"gpu": slower_gpu(0.08), "host": slower_host(0.7)} | {
    name: {name: spread} for spread, names in _OWN_SPREADS.items() for name in names.split()
}


class Expectation(NamedTuple):
    """The terms expected of a run. Runs that name the same freedom move along it together."""

    terms: Terms
    freedoms: Mapping[str, Freedom]

    def at(self, deviations: Deviations) -> Terms:
        logs = dict[str, float]()
        for key, freedom in self.freedoms.items():
            for name, spread in freedom.items():
                logs[name] = logs.get(name, 0) + spread * max(-FURTHEST, min(FURTHEST, deviations.get(key, 0)))
        return replace(self.terms, **{name: getattr(self.terms, name) * np.e**log for name, log in logs.items()})


class Fit:
    """The most likely deviations. One that the runs say nothing of stays at 0, and a figure that no terms can match
    counts for little."""

    def __init__(self, runs: Sequence[FrozenCase], expectations: Sequence[Expectation]) -> None:
        self._runs, self._expectations = runs, expectations
        self._keys = list({key: None for each in expectations for key in each.freedoms})
        self._slopes: dict[int, Floats] = {}

    def solve(self, start: Deviations, without: Collection[int] = ()) -> Deviations:
        """To leave runs out, first solve with all: the slopes found then are used again."""
        from scipy.optimize import least_squares

        kept = [index for index in range(len(self._runs)) if index not in without]

        def misses(point: Floats) -> Floats:
            deviations = self._named(point)
            return np.concatenate([self._misses(index, self._expectations[index].at(deviations)) for index in kept])

        def residuals(point: Floats) -> Floats:
            missed = misses(point)
            return np.concatenate([missed / (1 + missed**2 / 4) ** 0.25, point])

        def slopes(point: Floats) -> Floats:
            if not without:
                self._slopes = {index: self._slopes_of(index, self._named(point)) for index in kept}
            squares = misses(point) ** 2
            damping = (1 + squares / 8) / (1 + squares / 4) ** 1.25
            return np.vstack(
                [damping[:, None] * np.vstack([self._slopes[index] for index in kept]), np.eye(len(point))]
            )

        first = np.array([start.get(key, 0.0) for key in self._keys])
        found = least_squares(residuals, first, slopes, method="lm", x_scale=1.0, ftol=2e-4, max_nfev=25)
        return self._named(found.x)

    def _named(self, point: Floats) -> Deviations:
        return dict(zip(self._keys, point.tolist(), strict=True))

    def _misses(self, index: int, terms: Terms) -> Floats:
        run = self._runs[index]
        misses: Floats = (run.misses(terms) / run.case.noise)[~np.isnan(run.case.measured)]
        return misses

    def _slopes_of(self, index: int, deviations: Deviations) -> Floats:
        """A run has few terms, however many freedoms there are, so its slopes are found by term."""
        expectation = self._expectations[index]
        here = self._misses(index, terms := expectation.at(deviations))
        by_term = {
            name: self._misses(index, replace(terms, **{name: getattr(terms, name) * np.e**SLOPE_STEP})) - here
            for name in {name for freedom in expectation.freedoms.values() for name in freedom}
        }
        slopes = np.zeros((len(here), len(self._keys)))
        for key, freedom in expectation.freedoms.items():
            slopes[:, self._keys.index(key)] = sum(by_term[name] * spread for name, spread in freedom.items())
        return slopes / SLOPE_STEP


class Corrected(NamedTuple):
    """One host's terms."""

    runs: list[FrozenCase]
    expected: Expectation
    deviations: Deviations

    @property
    def terms(self) -> Terms:
        return self.expected.at(self.deviations)

    def terms_without(self, runs: Collection[int]) -> Terms:
        """From the defaults again: a search that began at these terms could stay where those runs had led it."""
        others = [run for index, run in enumerate(self.runs) if index not in runs]
        return self.expected.at(Fit(others, [self.expected] * len(others)).solve({}))


def correct(cases: Sequence[Case]) -> Corrected:
    """The steps depend on the terms a little, through the moments at which requests arrive: so fit, and fit again."""
    expected, deviations = Expectation(cases[0].simulation.hardware.terms, CORRECTIONS), Deviations()
    for seeds in (1, SEEDS):
        runs = [FrozenCase(case, expected.at(deviations), seeds) for case in cases]
        deviations = Fit(runs, [expected] * len(cases)).solve(deviations)
    return Corrected(runs, expected, deviations)
