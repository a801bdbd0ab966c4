"""Fitting the cost model's terms to measured runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np

from loadgen.core.shape import TaskShape
from loadgen.sim.calibration.frozen_steps import Floats, FrozenSteps, Timing
from loadgen.sim.simulation import Simulation
from loadgen.sim.timing.cost import Terms

# How far each term may plausibly lie from its data-sheet value, as the spread of its logarithm. A term that the runs
# say nothing about stays where it is.
PRIOR_SPREADS = {
    "bandwidth_share": 0.1,
    "state_bandwidth_share": 0.6,
    "arithmetic_share": 0.2,
    "overlap": 0.2,
    "layer_s": 0.5,
    "draft_pass_s": 0.7,
    "launch_s": 1.5,
    "mixing_share": 0.4,
    "draft_mixing": 0.5,
    "piecewise_share": 0.7,
    "schedule_s": 0.8,
    "request_s": 0.4,
    "idle_power": 0.3,
    "memory_power": 0.4,
    "arithmetic_power": 0.3,
}

# A step's time can be put down to the GPU or to the host, so a search from one start may end in the wrong valley.
SLOWER_HOSTS = (1, 2, 4)

# How far a right model would still miss a figure, as a share.
WALL_NOISE = 0.01
CHAOS_NOISE = 0.03  # of a run with preemptions
LATENCY_NOISE = 0.05
UNDISTURBED_NOISE = 0.02
ENERGY_NOISE = 0.02
# And in seconds, which matters to short runs: a request may catch a step or miss it, and NVML counts energy in ticks.
WALL_SLACK_S = 0.1
ENERGY_SLACK_S = 0.2

# The quickest few requests met no prefill, so they time a decode step by itself.
RANKS = np.array([0, 0.015, 0.25, 0.5, 0.75, 1])


@dataclass(frozen=True, kw_only=True)
class Case:
    """A measured run, and the simulation that should match it."""

    simulation: Simulation
    tasks: list[TaskShape]
    measured: Timing
    chaotic: bool


class FrozenCase(NamedTuple):
    case: Case
    schedule: FrozenSteps

    def errors(self, terms: Terms) -> tuple[float, float | None]:
        """In tasks an hour and in joules: simulated over measured, less 1."""
        simulated, measured = self.schedule.timing(terms), self.case.measured
        energy_error = simulated.joules / measured.joules - 1 if simulated.joules and measured.joules else None
        return measured.wall_s / simulated.wall_s - 1, energy_error


def freeze(case: Case, terms: Terms, seeds: int) -> FrozenCase:
    return FrozenCase(case, FrozenSteps.record(case.simulation, terms, case.tasks, seeds))


def fit_terms(runs: Sequence[FrozenCase], prior: Terms, start: Terms | None = None) -> Terms:
    """The most likely terms, given the priors. A figure that no terms can match counts for little."""
    from scipy.optimize import least_squares

    centre = np.array([getattr(prior, name) for name in PRIOR_SPREADS])
    spreads = np.array(list(PRIOR_SPREADS.values()))
    targets = [(run.schedule, _figures(run.case.measured), _noise(run.case)) for run in runs]

    def terms_at(deviations: Floats) -> Terms:
        values = (centre * np.exp(np.clip(deviations, -6, 6) * spreads)).tolist()
        return msgspec.structs.replace(prior, **dict(zip(PRIOR_SPREADS, values, strict=True)))

    def residuals(deviations: Floats) -> Floats:
        terms = terms_at(deviations)
        misses = np.concatenate(
            [np.log(_figures(schedule.timing(terms)) / measured) / noise for schedule, measured, noise in targets]
        )
        misses = np.nan_to_num(misses)  # what was not measured
        return np.concatenate([misses / (1 + misses**2 / 4) ** 0.25, deviations])

    starts = [start] if start else [msgspec.structs.replace(prior, launch_s=prior.launch_s * n) for n in SLOWER_HOSTS]
    firsts = [np.log([getattr(terms, name) for name in PRIOR_SPREADS] / centre) / spreads for terms in starts]
    valleys = [least_squares(residuals, first, method="lm", x_scale=1.0, ftol=1e-3) for first in firsts]
    return terms_at(min(valleys, key=lambda valley: valley.cost).x)


def _figures(timing: Timing) -> Floats:
    """Requests are compared by rank, not one by one: which of them meet in a step differs from run to run."""
    mean_watts = (timing.joules or np.nan) / timing.wall_s
    return np.concatenate([[timing.wall_s, mean_watts], _by_rank(timing.ttft_s), _by_rank(timing.token_s)])


def _by_rank(seconds: Floats) -> Floats:
    """The mean of each band of `RANKS`."""
    if not len(seconds):
        return np.full(len(RANKS) - 1, np.nan)
    totals = np.concatenate([[0], np.sort(seconds).cumsum()])
    means: Floats = np.diff(np.interp(RANKS * len(seconds), np.arange(len(totals)), totals)) / np.diff(RANKS)
    return np.maximum(means / len(seconds), 1e-6)


def _noise(case: Case) -> Floats:
    wall_s, crowded = case.measured.wall_s, case.simulation.agents > 1
    wall = (CHAOS_NOISE if case.chaotic else WALL_NOISE) + crowded * WALL_SLACK_S / wall_s
    bands = np.full(len(RANKS) - 1, LATENCY_NOISE * (3 if case.chaotic else 1.5 if crowded else 1))
    quickest_tokens = LATENCY_NOISE if case.simulation.draft_rates else UNDISTURBED_NOISE
    return np.array([wall, ENERGY_NOISE + ENERGY_SLACK_S / wall_s, *bands, quickest_tokens, *bands[1:]])
