"""Where draft acceptance was not the model's own: the acceptance at which speculation would break even."""

from collections.abc import Callable, Sequence
from dataclasses import replace as replace_fields
from functools import cache
from math import log
from pathlib import Path
from typing import cast

from msgspec.structs import replace

from loadgen.analysis.comparison.results import Comparison
from loadgen.analysis.run.server_counters import acceptance_by_position
from loadgen.core.errors import InputError
from loadgen.sim.fleet.routing import Deployment, SimulatedRouting
from loadgen.sim.recorded_run import RecordedRun, open_recorded_run
from loadgen.sim.setup import Setup
from loadgen.sim.simulation import DraftRates, Simulation, tasks_per_hour

MOST_TASKS = 192
TASKS_AN_AGENT = 3  # where that is more
CLOSE_ENOUGH = 0.01  # in the logarithm of tasks an hour, below which a thrashing cache's luck decides
MOST_GUESSES = 4


def add_break_even(comparison: Comparison, candidate: Path, resolve: Callable[[RecordedRun], Setup]) -> Comparison:
    """Only the effect of acceptance is simulated: the tie is sought from the candidate's own result."""
    change = comparison.change
    if comparison.interval is None or change is None or change <= -1 or not comparison.adds_speculation:
        return comparison
    if comparison.source == "measured" and comparison.acceptance_basis is None:
        return comparison
    try:
        recording = open_recorded_run(candidate, several_engines=True)
        if not (rates := acceptance_by_position(recording.run.info)):
            return comparison
        speed_at = _log_speed(recording, rates, resolve(recording))
    except InputError as error:
        warning = f"The draft acceptance at which speculation would break even could not be simulated. {error}"
        return replace(comparison, warnings=[*comparison.warnings, warning])
    known = rates[0]
    tie = _crossing(lambda first: log(1 + change) + speed_at(first) - speed_at(known), known, float(change < 0))
    return replace(comparison, turning_acceptance=tie and round(tie, 2), acceptance_can_turn=tie is not None)


def _log_speed(recording: RecordedRun, rates: Sequence[float], setup: Setup) -> Callable[[float], float]:
    """The logarithm of the run's tasks an hour, by the acceptance of the first draft."""
    run, agents = recording.run, recording.run.info.agents
    tasks = recording.tasks[: max(MOST_TASKS, TASKS_AN_AGENT * agents)]
    routing = (recording.replicas > 1 and run.info.settings.get("routing")) or "sticky"
    deployment = Deployment(recording.replicas, cast(SimulatedRouting, routing))
    simulation = Simulation(server=setup.start(), hardware=setup.hardware, agents=agents, deployment=deployment)
    already_simulated = (
        run.info.source == "simulated" and len(tasks) == len(run.tasks) and "url" not in run.info.settings
    )

    @cache
    def speed_at(first: float) -> float:
        if first == rates[0] and already_simulated:
            return log(tasks_per_hour(run))
        drafts = DraftRates(_with_first(rates, first), "given")
        return log(tasks_per_hour(replace_fields(simulation, acceptance=drafts).run(tasks, run.info.seed or 0)) or 1e-9)

    return speed_at


def _with_first(rates: Sequence[float], first: float) -> tuple[float, ...]:
    """Deeper drafts keep their standing to the first: rates of a, a² and a³ stay so for any a."""
    if not 0 < rates[0] < 1:
        return tuple(first ** (position + 1) for position in range(len(rates)))
    return tuple(first ** (log(rate) / log(rates[0])) if rate else float(first == 1) for rate in rates)


def _crossing(gap: Callable[[float], float], near: float, far: float) -> float | None:
    """Where `gap` is 0, by false position. Each value costs a simulation and is noisy, so a few guesses must do."""
    if gap(near) * gap(far) > 0 or gap(near) == gap(far):
        return None
    for _ in range(MOST_GUESSES):
        guess = near + (far - near) * gap(near) / (gap(near) - gap(far))
        if abs(gap(guess)) < CLOSE_ENOUGH:
            break
        near, far = (guess, far) if gap(guess) * gap(near) > 0 else (near, guess)
    return guess
