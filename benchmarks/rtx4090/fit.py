"""Correct the RTX 4090's default terms by the study's short prompts and two of its agent rows.

Usage: python -m benchmarks.rtx4090.fit      Writes scenarios/rtx4090/.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.rtx4090.published import (
    AGENTS,
    BASELINE,
    BEYOND_THE_POOL,
    FITTED,
    OTHERS,
    PLAIN,
    SOLVE_RATE,
    TASKS,
    Setup,
)
from benchmarks.rtx4090.workload import DRAFT_RATES, agent_tasks, plain_tasks
from loadgen.core.files import pretty_json
from loadgen.core.run_folder import line_of
from loadgen.core.shape import TaskShape
from loadgen.sim.acceptance.rates import DraftRates
from loadgen.sim.calibration.cases import FIGURES, Case, FrozenCase
from loadgen.sim.calibration.fit import correct
from loadgen.sim.simulation import Simulation
from loadgen.sim.timing.profile import Coverage, Hardware, ModelIdentity, Profile, RunFit

SCENARIO_FOLDER = Path(__file__).parents[2] / "scenarios/rtx4090"
SEEDS = 2
NOISE = 0.01  # how far right terms would still miss a figure


def simulation(setup: Setup, agents: int = AGENTS, rates: Sequence[float] = ()) -> Simulation:
    server = setup.server()
    drafts = DraftRates(tuple(rates or DRAFT_RATES[server.drafter.method]), "given")
    return Simulation(server=server, hardware=Hardware(server.card), agents=agents, acceptance=drafts)


def _case(simulated: Simulation, tasks: list[TaskShape], wall_s: float, watts: float = np.nan) -> Case:
    measured = np.append([wall_s, watts], np.full(FIGURES - 2, np.nan))
    return Case(simulation=simulated, tasks=tasks, measured=measured, noise=np.full(FIGURES, NOISE))


def _plain_cases() -> Iterator[Case]:
    for (setup, streams), rate in PLAIN.items():
        if (setup, streams) not in BEYOND_THE_POOL:
            tasks = plain_tasks(streams)
            yield _case(simulation(setup, streams), tasks, sum(task.steps[0].output.tokens for task in tasks) / rate)


def _agent_case(setup: Setup) -> Case:
    solved_per_hour, _, joules, _ = (FITTED | OTHERS)[setup]
    wall_s, watts = 3600 * TASKS * SOLVE_RATE / solved_per_hour, (joules or np.nan) * solved_per_hour / 3600
    return _case(simulation(setup), agent_tasks(), wall_s, watts)


def fit_profile() -> Profile:
    server, corrected = BASELINE.server(), correct([*_plain_cases(), *map(_agent_case, FITTED)])
    terms = corrected.terms
    rows = {setup: FrozenCase(_agent_case(setup), terms, SEEDS) for setup in FITTED | OTHERS}
    fits = [
        RunFit(
            run=setup.name, tasks_per_hour=3600 * TASKS / row.case.measured[0].item(), error=rate, energy_error=energy
        )
        for setup, row in rows.items()
        for rate, energy in [row.errors(terms)]
    ]
    return Profile(
        basis="published",
        model=ModelIdentity.of(server.model),
        card=server.card.model_dump(),
        terms=terms,
        coverage=Coverage.joined(run.steps.coverage for run in (*corrected.runs, *rows.values())),
        energy_fitted=True,
        error=max(abs(fit.error) for fit in fits),
        runs=fits,
    )


def workload_lines() -> bytes:
    return msgspec.json.Encoder().encode_lines(map(line_of, agent_tasks()))


if __name__ == "__main__":
    (SCENARIO_FOLDER / "workload.jsonl").write_bytes(workload_lines())
    (SCENARIO_FOLDER / "profile.json").write_bytes(pretty_json(fit_profile()))
