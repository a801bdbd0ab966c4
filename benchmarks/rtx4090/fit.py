"""Fit what the study did not publish to its plain table and its two `FITTED` rows, and to nothing else.

Usage: python -m benchmarks.rtx4090.fit      Writes fits.json beside this file, for `predict`.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache, partial
from math import log
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from scipy.optimize import least_squares

from benchmarks.rtx4090.model import Inputs
from benchmarks.rtx4090.published import BASELINE, FITTED, PLAIN
from loadgen.core.files import pretty_json
from loadgen.sim.calibration.fit import PRIOR_SPREADS
from loadgen.sim.calibration.frozen_steps import FrozenSteps

FITS = Path(__file__).with_name("fits.json")

# The terms of each stage, with how far each may plausibly lie from its default, as the spread of its logarithm.
SPEEDS = ("bandwidth_share", "state_bandwidth_share", "layer_s", "draft_pass_s", "schedule_s")
DRAFTS = {"mtp": 0.2, "mtp_decay": 0.2, "ngram": 0.8}
DECODING = {name: PRIOR_SPREADS[name] for name in SPEEDS} | {"launch_s": 0.5, "overlap": 0.5} | DRAFTS
WORKLOAD = {
    "arithmetic_share": PRIOR_SPREADS["arithmetic_share"],  # short prompts say next to nothing of prefill
    "prefix_tokens": 0.7,
    "question_tokens": 1.2,
    "steps": 0.4,
    "result_tokens": 0.9,
    "reply_tokens": 0.35,
    "family_spread": 0.6,
    "task_spread": 0.8,
    "result_spread": 0.4,
}
POWER = {name: PRIOR_SPREADS[name] for name in ("idle_power", "memory_power", "arithmetic_power")}

# How far right inputs would still miss a figure.
RATE_NOISE, SHARE_NOISE, ENERGY_NOISE = 0.015, 0.01, 0.01
ROUGH_STEP = 0.25  # in spreads: wide, since a thrashing cache is rough at a small scale
MAX_TRIALS = 14

Misses = Callable[[Inputs], Sequence[float]]


class Start(NamedTuple):
    by_family: bool
    deviations: dict[str, float]  # from the priors, in spreads


# The misses have several valleys. These starts lie in the deepest that was found for each order of the tasks.
STARTS = (
    Start(by_family=False, deviations={"steps": 1, "prefix_tokens": 0.5}),
    Start(
        by_family=True,
        deviations={"steps": 1.7, "question_tokens": 1, "prefix_tokens": -1.2, "result_tokens": -1.6}
        | {"family_spread": 0.3, "reply_tokens": -1.2, "task_spread": -1.5},
    ),
)


class Fit(msgspec.Struct):
    inputs: Inputs
    loss: float  # half the squares of its misses and of its distances from the priors


def fit_decoding() -> Inputs:
    return _fit(Inputs(), DECODING, _plain_misses).inputs


def fit_workload(inputs: Inputs, start: Start) -> Fit:
    prior = replace(inputs, suite=replace(inputs.suite, by_family=start.by_family))
    workload = _fit(prior, WORKLOAD, _agent_misses, start.deviations, ROUGH_STEP)
    return Fit(_fit_power(workload.inputs), workload.loss)


def _plain_misses(inputs: Inputs) -> np.ndarray:
    """A cell that no terms can match counts for little."""
    misses = np.log([inputs.plain_tokens_per_s(*cell) / rate for cell, rate in PLAIN.items()]) / RATE_NOISE
    return np.sign(misses) * np.sqrt(4 * np.log1p(misses**2 / 4))


def _agent_misses(inputs: Inputs) -> list[float]:
    misses = []
    for setup, published in FITTED.items():
        simulated = inputs.figures(setup)
        misses.append(log(simulated.solved_per_hour / published.solved_per_hour) / RATE_NOISE)
        shares = zip((simulated.cached, *simulated.buckets), (published.cached, *published.buckets), strict=True)
        misses += [(ours - theirs) / SHARE_NOISE for ours, theirs in shares if theirs is not None]
    return misses


def _fit_power(inputs: Inputs) -> Inputs:
    """To the baseline's mean power. It changes no step, so one schedule serves."""
    schedule = FrozenSteps.record(inputs.simulation(BASELINE), inputs.terms, inputs.suite.tasks(), seeds=1)
    watts = FITTED[BASELINE].joules_per_solved * FITTED[BASELINE].solved_per_hour / 3600

    def misses(trial: Inputs) -> list[float]:
        timing = schedule.timing(trial.terms)
        return [log(timing.joules / timing.wall_s / watts) / ENERGY_NOISE]

    return _fit(inputs, POWER, misses).inputs


def _fit(
    prior: Inputs,
    spreads: dict[str, float],
    misses: Misses,
    start: dict[str, float] | None = None,
    slope_step: float = 0.05,
) -> Fit:
    def inputs_at(deviations: np.ndarray) -> Inputs:
        return _scaled(prior, dict(zip(spreads, np.exp(deviations * list(spreads.values())).tolist(), strict=True)))

    @cache
    def residuals(*deviations: float) -> np.ndarray:
        return np.concatenate([misses(inputs_at(np.array(deviations))), deviations])

    def slopes(at: np.ndarray) -> np.ndarray:
        return (
            np.array([residuals(*near) - residuals(*at) for near in at + slope_step * np.eye(len(at))]).T / slope_step
        )

    first = [(start or {}).get(name, 0.0) for name in spreads]
    found = least_squares(lambda at: residuals(*at), first, slopes, x_scale=1.0, xtol=0.01, max_nfev=MAX_TRIALS)
    return Fit(inputs_at(found.x), float(found.cost))


def _scaled(inputs: Inputs, factors: dict[str, float]) -> Inputs:
    def changes(part: object) -> dict[str, float]:
        values = {name: getattr(part, name) * factor for name, factor in factors.items() if hasattr(part, name)}
        return {name: min(value, 1) if name.endswith("_share") else value for name, value in values.items()}

    return Inputs(
        msgspec.structs.replace(inputs.terms, **changes(inputs.terms)),
        replace(inputs.drafts, **changes(inputs.drafts)),
        replace(inputs.suite, **changes(inputs.suite)),
    )


def read_fits() -> list[Fit]:
    """The best first."""
    return msgspec.json.decode(FITS.read_bytes(), type=list[Fit])


def main() -> None:
    with ProcessPoolExecutor(len(STARTS)) as pool:
        fits = sorted(pool.map(partial(fit_workload, fit_decoding()), STARTS), key=lambda fit: fit.loss)
    FITS.write_bytes(pretty_json(fits))


if __name__ == "__main__":
    main()
