"""An arm on a real server, which is started, measured and stopped, and an arm on the simulator."""

import hashlib
import os
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from loadgen.analysis.comparison.differences import server_differences
from loadgen.core.errors import InputError, ServerError
from loadgen.core.event_loop import run_to_end
from loadgen.core.observer import Observer
from loadgen.core.records import RunInfo, ServerInfo
from loadgen.core.secrets import MASK, mask_arguments, mask_text
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.server_settings import read_settings, with_config_file
from loadgen.core.warnings import Caveat, Kind, of_kind
from loadgen.live.fleet.parallel_jobs import open_runner
from loadgen.live.http.client import Client
from loadgen.live.http.discovery import discover
from loadgen.live.launcher import launched
from loadgen.live.run import run
from loadgen.live.settings import Endpoint
from loadgen.lossless.record import record_lossless
from loadgen.lossless.script import make_script
from loadgen.sim.acceptance.given import given_rates
from loadgen.sim.resolve import resolve_hardware
from loadgen.sim.simulate import simulate_setup
from loadgen.study.arms import Arm, Job
from loadgen.study.checks import (
    flag_warnings,
    version_started,
    why_misspelt,
    why_not_on,
    why_not_on_server,
    why_unservable,
)
from loadgen.study.controls import resized
from loadgen.study.folder import AGENTS, LOSSLESS, LOSSLESS_FLOOR, SERVER_LOG, LaunchRecord, make_room, plain_folder
from loadgen.study.resume import OWN_CODE, digest, named_in, read_by_command
from loadgen.study.scenario import Scenario
from loadgen.workload.load import Load

Watch = Callable[[str, Observer], Observer]  # wraps the observer for the run of that name

_SIMULATOR = ("sim", "workload", "analysis/run", "core", "study/benches.py")


class RealBench:
    def __init__(self, scenario: Scenario, observer: Observer, watch: Watch | None = None) -> None:
        self._scenario = scenario
        self._observer = observer
        self._watch = watch or (lambda _name, inner: inner)
        self._versions: dict[str, str | None] = {}  # of vLLM, by the start commands that have run

    def check(self, arms: Sequence[Arm]) -> None:
        scenario = self._scenario
        for arm in arms:
            if problem := why_unservable(scenario, arm):
                raise InputError(problem)
            launch = scenario.commands_of(arm).launch(Flags())
            scenario.endpoint(arm.url or launch.url, arm.flags).headers_for(arm.url or launch.url)
            if not arm.url:
                launch.require_free_port()
        if profile := scenario.simulated_server.profile:
            resolve_hardware(None, profile)
        if lossless := scenario.lossless:
            make_script(lossless.limit, lossless.seed, Path(lossless.prompts) if lossless.prompts else None)
        for warning in flag_warnings(scenario):
            self._observer.note(f"Warning: {warning}")  # now, while there is still time to stop

    def settings(self, arm: Arm) -> dict[str, Any]:
        scenario = self._scenario
        connection = scenario.keys.model_dump(exclude_unset=True).get("connection", {})
        return {
            "server": arm.url or scenario.commands_of(arm).shown(arm.flags or Flags()),
            "environment": {} if arm.url else _inherited(scenario.commands_of(arm).keys.start),
            "requests": asdict(scenario.sampling),
            "energy": asdict(scenario.metering),
            "warm_up": None if scenario.warm_up else False,
            "connection": connection | {"headers": dict.fromkeys(connection.get("headers", ()), MASK)},
            "lossless": scenario.lossless.model_dump() if scenario.lossless and not arm.most_kv_tokens else None,
        }

    def files(self, arm: Arm) -> list[Path]:
        commands, lossless = self._scenario.commands_of(arm), self._scenario.lossless
        prompts = [Path(lossless.prompts)] if lossless and lossless.prompts and not arm.most_kv_tokens else []
        if arm.url:
            return prompts
        return [*read_by_command(commands.shown(arm.flags or Flags()), commands.directory.absolute()), *prompts]

    def server_is_unchanged(self, arm: Arm, earlier: RunInfo) -> bool:
        """One that is no longer up keeps its result, so that two servers can take turns on one card."""
        if not arm.url:
            return True
        try:
            server = run_to_end(_ask_server(self._scenario.endpoint(arm.url, arm.flags)))
        except ServerError:
            return True
        now = RunInfo(source=earlier.source, agents=earlier.agents, server=server)
        return not server_differences(earlier, now)

    def measure(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, LaunchRecord]]:
        for job in jobs:
            make_room(job.folder)
            record = LaunchRecord()
            try:
                if job.arm.url:
                    endpoint = self._scenario.endpoint(job.arm.url, job.arm.flags)
                    self._require_release(job.arm, run_to_end(_ask_server(endpoint)).vllm_version)
                    self._load(job, endpoint, record)
                elif corrected := self._launch(job, record, may_resize=True):
                    make_room(job.folder)
                    self._launch(job._replace(arm=corrected), record, may_resize=False)
            except ServerError as error:
                record.failure = mask_text(str(error))
            yield job, record

    def _launch(self, job: Job, record: LaunchRecord, *, may_resize: bool) -> Arm | None:
        """Returns the control to start in this one's place, where it came up with the wrong KV size."""
        arm, commands = job.arm, self._scenario.commands_of(job.arm)
        flags = arm.flags or Flags()
        launch, record.command = commands.launch(flags), commands.shown(flags)
        endpoint = self._scenario.endpoint(launch.url, flags)
        self._require_release(arm, self._versions.get(commands.keys.start) or version_started(self._scenario, arm))
        self._observer.stage(f"{arm.name}: starting the server")
        with launched(launch, job.folder / SERVER_LOG, record.warnings.append) as server:
            try:
                reported = run_to_end(_ask_server(endpoint))
                self._versions[commands.keys.start] = reported.vllm_version
                self._require_release(arm, reported.vllm_version)
                if arm.most_kv_tokens and (corrected := _checked_size(arm, reported, may_resize)):
                    return corrected
                self._load(job, endpoint, record)
                if cause := server.why_it_broke():
                    record.warnings.append(Caveat(Kind.SERVER_FAULT, f"The server died near the end. {cause}"))
            except ServerError as error:
                cause = server.why_it_broke()
                raise ServerError(f"The server died under load. {cause}") if cause else error from None
            finally:
                self._observer.stage(f"{arm.name}: stopping the server")
        return None

    def _require_release(self, arm: Arm, version: str | None) -> None:
        if problem := why_not_on_server(version, self._scenario, arm):
            raise ServerError(problem)

    def _load(self, job: Job, endpoint: Endpoint, record: LaunchRecord) -> None:
        arm, scenario = job.arm, self._scenario
        for streams, load in scenario.plain_loads().items():
            self._run(arm, f"{arm.name} (plain, {streams})", endpoint, load, plain_folder(job.folder, streams))
        self._run(arm, arm.name, endpoint, arm.load, job.folder / AGENTS)
        if (lossless := scenario.lossless) and job.number == 1 and not arm.most_kv_tokens:
            is_reference = any(other.baseline == arm.name for other in scenario.arms)
            try:
                for name in (LOSSLESS, LOSSLESS_FLOOR)[: 1 + is_reference]:
                    made = record_lossless(
                        endpoint, job.folder / name, observer=self._observer, **lossless.model_dump()
                    )
                    record.incomplete |= made.status != "finished"
            except ServerError as error:
                record.incomplete = True
                record.warnings.append(Caveat(Kind.UNKNOWN_FIGURE, f"Its answers could not be recorded. {error}"))

    def _run(self, arm: Arm, name: str, endpoint: Endpoint, load: Load, folder: Path) -> None:
        scenario, sampling = self._scenario, self._scenario.sampling
        if load.plain:  # vLLM refuses a tool_choice without tools
            fields = {name: value for name, value in sampling.extra_body.items() if name != "tool_choice"}
            sampling = replace(sampling, extra_body=fields)
        summary = run(
            endpoint,
            load,
            sampling=sampling,
            metering=scenario.metering,
            out=folder,
            warm_up=scenario.warm_up,
            card=scenario.card_to_record,
            vllm_flags=scenario.flags_to_record(arm) or (),
            other_flags=scenario.other_flags,
            observer=self._watch(name, self._observer),
        )
        if wrong_parser := of_kind(summary.warnings, Kind.WRONG_PARSER):
            raise ServerError(wrong_parser[0])
        if summary.partial or not summary.tasks:
            causes = of_kind(summary.warnings, Kind.PARTIAL, Kind.FAILED_TASKS, Kind.TOO_LONG)
            raise ServerError(causes[0] if causes else "No task was completed.")


def _inherited(start: str) -> dict[str, str]:
    """Our own variables that vLLM or the start command reads, each as a digest, since any might hold a key."""
    named = set(re.findall(r"\$\{?(\w+)", start)) - {"HOME", "PWD", "PATH"}
    read = sorted(name for name in os.environ if name in named or name.startswith("VLLM_"))
    return {name: hashlib.sha256(os.fsencode(os.environ[name])).hexdigest()[:8] for name in read if not _is_key(name)}


def _is_key(name: str) -> bool:
    return mask_arguments([f"{name}=x"]) != [f"{name}=x"]


def _checked_size(control: Arm, server: ServerInfo, may_resize: bool) -> Arm | None:
    corrected = resized(control, server)
    if server.kv_cache_tokens is None or (corrected and (not may_resize or corrected == control)):
        raise ServerError(
            f"It should have a KV cache of just under {control.most_kv_tokens:,} tokens, and reported "
            f"{server.kv_cache_tokens or 'none'}. Check that server.start passes {{flags}} on to vLLM."
        )
    return corrected


async def _ask_server(endpoint: Endpoint) -> ServerInfo:
    async with Client(endpoint) as client:
        return (await discover(client)).server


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
