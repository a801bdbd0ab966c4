"""An arm on the simulator."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib.resources import files
from typing import Any

from loadgen.core.errors import InputError
from loadgen.core.vllm.server_settings import read_settings, with_config_file
from loadgen.live.fleet.parallel_jobs import open_runner
from loadgen.sim.resolve import resolve_setup
from loadgen.sim.setup import Setup
from loadgen.sim.simulate import given_rates, simulate_setup
from loadgen.sim.sizing.model_config import load_model
from loadgen.study.arm import Arm, Job
from loadgen.study.folder import AGENTS, LaunchRecord, make_room, plain_folder
from loadgen.study.scenario.scenario import Scenario


class SimulatedBench:
    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario

    def check(self, arms: Sequence[Arm]) -> None:
        scenario = self._scenario
        if scenario.simulated_model is None:
            raise InputError(f"{scenario.path}: the key model is missing. Add it, or give --model.")
        if scenario.card is None and scenario.profile is None:
            raise InputError(f"{scenario.path}: the key card is missing. Add it, or give --card or --profile.")
        self._setup = resolve_setup(scenario.simulated_model, scenario.card, scenario.profile)
        for arm in arms:
            try:
                if arm.flags:
                    read_settings(with_config_file(arm.flags))
            except InputError as error:
                raise InputError(f"{scenario.path}: arms.{arm.name}: {error}") from error

    def settings(self, arm: Arm) -> dict[str, Any]:
        scenario = self._scenario
        return {
            "simulator": files("loadgen.sim"),
            "model": scenario.simulated_model,
            "card": scenario.card,
            "profile": scenario.profile,
            "acceptance": arm.acceptance,
            "solve_rate": scenario.keys.simulation.solve_rate,
            "seeds": scenario.keys.simulation.seeds,
        }

    def measure(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, LaunchRecord]]:
        with open_runner() as run:
            for index, record in run([partial(_simulate_launch, self._scenario, self._setup, job) for job in jobs]):
                yield jobs[index], record


def _simulate_launch(scenario: Scenario, setup: Setup, job: Job) -> LaunchRecord:
    arm, keys = job.arm, scenario.keys.simulation
    make_room(job.folder)
    if arm.flags is None:
        return LaunchRecord(failure="It names a url and no flags, so there is nothing to simulate. Add its flags.")
    record = LaunchRecord(command=scenario.commands.shown(arm.flags))
    try:
        setup = replace(setup, flags=arm.flags, model=load_model(arm.flags.model) if arm.flags.model else setup.model)
        drafts = given_rates(arm.acceptance, setup.draft())
        for streams, load in scenario.plain_loads().items():
            simulate_setup(setup, load, drafts, seeds=1, out=plain_folder(job.folder, streams))
        simulate_setup(setup, arm.load, drafts, solve_rate=keys.solve_rate, seeds=keys.seeds, out=job.folder / AGENTS)
    except InputError as error:
        record.failure = str(error)
    return record
