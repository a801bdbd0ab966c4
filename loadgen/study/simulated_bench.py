"""An arm on the simulator."""

import hashlib
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from loadgen.core.errors import InputError
from loadgen.core.records import RunInfo
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.server_settings import read_settings, with_config_file
from loadgen.live.fleet.parallel_jobs import open_runner
from loadgen.sim.acceptance.given import given_rates
from loadgen.sim.simulate import simulate_setup
from loadgen.study.arm import Arm, Job
from loadgen.study.folder import AGENTS, LaunchRecord, make_room, plain_folder
from loadgen.study.resume import OWN_CODE, digest, named_in
from loadgen.study.scenario.checks import why_misspelt, why_not_on
from loadgen.study.scenario.scenario import Scenario

_SIMULATOR = ("sim", "workload", "analysis/run", "core", "study/simulated_bench.py")


class SimulatedBench:
    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._setup = scenario.simulated_server.shared
        self._code = [digest(OWN_CODE / part) for part in _SIMULATOR]

    def check(self, arms: Sequence[Arm]) -> None:
        scenario = self._scenario
        for arm in arms:
            if problem := why_misspelt(scenario, arm):
                raise InputError(problem)
            try:
                if problem := why_not_on(arm.release, scenario, arm):
                    raise InputError(problem)
                read_settings(with_config_file(arm.flags or Flags()))
            except InputError as error:
                raise InputError(f"{scenario.path}: arms.{arm.name}: {error}") from error

    def settings(self, arm: Arm) -> dict[str, Any]:
        keys, model, hardware = self._scenario.keys.simulation, self._setup.model, self._setup.hardware
        resolved = repr((replace(model, name=""), hardware.card, hardware.profile))
        return {
            "simulator": self._code,
            "model_card_and_profile": hashlib.sha256(resolved.encode()).hexdigest()[:16],
            "vllm_version": arm.release.asked_for,
            "start": arm.start,
            "deployment": asdict(arm.deployment),
            "acceptance": arm.acceptance and asdict(arm.acceptance),
            "solve_rate": keys.solve_rate,
            "seeds": keys.seeds,
        }

    def files(self, arm: Arm) -> list[Path]:
        """Of a checkpoint, only the JSON files are read."""
        flags = arm.flags or Flags()
        words = [flags.model or "", *flags.arguments(), *with_config_file(flags).arguments()]
        named = dict.fromkeys(named_in(shlex.join(words), [Path.cwd()]))
        return [file for path in named for file in (sorted(path.glob("*.json")) if path.is_dir() else [path])]

    def server_is_unchanged(self, arm: Arm, earlier: RunInfo) -> bool:
        return True

    def measure(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, LaunchRecord]]:
        with open_runner() as run:
            for index, record in run([partial(_simulate_launch, self._scenario, job) for job in jobs]):
                yield jobs[index], record


def _simulate_launch(scenario: Scenario, job: Job) -> LaunchRecord:
    arm, keys = job.arm, scenario.keys.simulation
    make_room(job.folder)
    if arm.flags is None:
        return LaunchRecord(failure="It names a url and no flags, so there is nothing to simulate. Add its flags.")
    record = LaunchRecord(command=scenario.commands_of(arm).shown(arm.flags))
    try:
        setup = scenario.simulated_server.setup(arm.flags, arm.release)
        simulate = partial(simulate_setup, setup, acceptance=given_rates(arm.acceptance, setup.draft()))
        for streams, load in scenario.plain_loads().items():
            simulate(load, deployment=arm.deployment, seeds=1, out=plain_folder(job.folder, streams))
        simulate(
            arm.load, deployment=arm.deployment, solve_rate=keys.solve_rate, seeds=keys.seeds, out=job.folder / AGENTS
        )
    except InputError as error:
        record.failure = str(error)
    return record
