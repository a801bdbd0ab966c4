"""A live run from start to end: check the server, warm it up, load it, and leave a run folder."""

from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextlib import AsyncExitStack
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from loadgen.analysis.requirements import Rules, rules_for_a_run, with_requirements
from loadgen.analysis.run.summarize import read_summary
from loadgen.analysis.run.summary import Summary
from loadgen.core.errors import InputError, Interrupted, listed
from loadgen.core.event_loop import accompanied, run_to_end, together
from loadgen.core.observer import Observer
from loadgen.core.records import Replica, RunInfo
from loadgen.core.run_folder import RunWriter, check_unused, new_folder
from loadgen.core.secrets import MASK, mask_arguments, mask_values
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.releases.flag_table import long_name
from loadgen.live.agent import Target
from loadgen.live.fleet.replicas import as_one_server, name_of, naming, require_alike, require_distinct
from loadgen.live.fleet.worker_protocol import Fit
from loadgen.live.fleet.workers import Link, Workers, worker_links
from loadgen.live.http.client import Client, allow_open_files
from loadgen.live.http.discovery import Discovery, discover, require_own_flags
from loadgen.live.measurement import Measurement
from loadgen.live.preflight.checks import Preflight
from loadgen.live.preflight.warm_up import MAX_STREAMS
from loadgen.live.settings import Endpoint, Fleet, Metering, Routing, Sampling
from loadgen.live.telemetry.energy import Meter, NoEnergy, open_meters
from loadgen.live.watchdog import Watchdog
from loadgen.workload.load import Load
from loadgen.workload.replay import ReplayWorkload
from loadgen.workload.sources import agent_count, as_served, make_workload
from loadgen.workload.suite.workload import SuiteWorkload

T = TypeVar("T")
Job = Callable[[], Coroutine[Any, Any, T]]


def run(
    endpoint: Endpoint | str | Sequence[Endpoint | str],
    load: Load | None = None,
    *,
    sampling: Sampling | None = None,
    metering: Metering | None = None,
    out: Path | str | None = None,
    warm_up: bool = True,
    require: Rules = None,
    card: str | None = None,
    vllm_flags: str | Sequence[str] = (),
    other_flags: Sequence[str] = (),
    observer: Observer | None = None,
    workers: int = 1,
    ray: str | None = None,
    routing: Routing = "sticky",
) -> Summary:
    """Load a server, or several replicas, with agents, write a run folder, and return its summary.

    `card` and `vllm_flags` are only recorded; `other_flags` lists a plugin's, so that none is taken for a slip.
    A server that cannot take the load raises `ServerError`; one that fails midway, or a lost worker, gives a summary
    whose status is `failed`. Ctrl-C raises `Interrupted`, which names the folder. `require` takes rules
    such as `cached_fraction>=0.7`, and fills the summary's `requirements`.
    """
    rules = rules_for_a_run(require)
    given: list[Endpoint | str] = listed(endpoint)
    live = _LiveRun(
        endpoints=[Endpoint(each) if isinstance(each, str) else each for each in given],
        load=load or Load(),
        sampling=sampling or Sampling(),
        metering=metering or Metering(),
        fleet=Fleet(workers=workers, ray=ray, routing=routing),
        out=None if out is None else Path(out),
        warm_up=warm_up,
        card=card,
        flags=Flags.parse(vllm_flags),
        other_flags=[long_name(flag)[0] for flag in other_flags],
        observer=observer or Observer(),
    )
    try:
        with worker_links(live.workers, ray) as links:
            folder = run_to_end(live.run(links))
        return with_requirements(read_summary(folder), rules)
    except KeyboardInterrupt:
        raise Interrupted(live.folder) from None


@dataclass(kw_only=True)
class _LiveRun:
    endpoints: Sequence[Endpoint]
    load: Load
    sampling: Sampling
    metering: Metering
    fleet: Fleet
    out: Path | None
    warm_up: bool
    card: str | None
    flags: Flags
    other_flags: Sequence[str]
    observer: Observer
    folder: Path | None = None

    def __post_init__(self) -> None:
        check_unused(self.out)
        require_distinct(self.endpoints)
        self.replicas = len(self.endpoints)
        if self.replicas == 1 and self.fleet.routing != Fleet.routing:
            raise InputError("--routing spreads steps over replicas. Repeat --url for each, or leave it out.")
        self.workload = make_workload(self.load)
        self.agents = agent_count(self.load, self.workload)
        processes = min(self.fleet.workers, self.agents)
        self.workers = processes if processes > 1 or self.fleet.ray is not None else 0
        if self.workers and self.load.trace and not (Path(self.load.trace).is_file() or Path(self.load.trace).is_dir()):
            raise InputError("Each worker reads --trace for itself, so it cannot be a pipe. Save it as a file.")
        allow_open_files(MAX_STREAMS + self.workers if self.workers else self.agents, self.replicas)

    async def run(self, links: Sequence[Link]) -> Path:
        async with AsyncExitStack() as stack:
            clients = [await stack.enter_async_context(Client(endpoint)) for endpoint in self.endpoints]
            self.observer.stage("Checking the server")
            found = await together(map(discover, clients))
            require_alike(self.endpoints, found)
            require_own_flags(found[0], self.flags.without(*self.other_flags))
            info = self._describe(found)
            meters = [] if found[0].stand_in else await self._meters(clients, info)
            workers = await stack.enter_async_context(Workers(links, self.agents, clients)) if links else None
            if workers:
                self.observer.stage("Starting the workers")
                await workers.start(self.load, self.workload)
            servers, fit = await self._prepare(clients, found, info)
            workload = as_served(self.workload, self.load, fit.agents, fit.context, fit.scale)
            info.warnings += [warning for warning in workload.warnings if warning not in info.warnings]
            if workers:
                await workers.fit(fit, workload)
            measurement = Measurement(
                workload=workload,
                duration_s=self.load.duration,
                servers=servers,
                round_robin=self.fleet.routing == "round-robin",
                meters=meters,
                workers=workers,
                observer=self.observer,
            )
            self.folder = new_folder(self.out, self.workload.kind)
            with RunWriter(self.folder, info) as writer:
                try:
                    await measurement.take(info, writer)
                finally:
                    writer.save_info(info)
                    self.observer.end(info)
            return self.folder

    async def _prepare(
        self, clients: Sequence[Client], found: Sequence[Discovery], info: RunInfo
    ) -> tuple[list[Target], Fit]:
        context = min(filter(None, (each.server.max_model_len for each in found)), default=None)
        if isinstance(self.workload, ReplayWorkload):
            self.workload.fit(context)
            info.waits_cut = self.workload.waits_cut
        if isinstance(self.workload, SuiteWorkload):
            self.workload.require_context(context)
        checks = [Preflight(*replica, self.workload, self.sampling) for replica in zip(clients, found, strict=True)]
        dialects = await self._on_each(clients, [preflight.check for preflight in checks])
        info.warnings += dict.fromkeys(warning for preflight in checks for warning in preflight.warnings)
        info.api = dialects[0].api
        if any(dialect.api != info.api for dialect in dialects):
            raise InputError("Only some of the replicas have the log's API. Give --api chat.")
        info.settings["isolation"] = "prompt_tag" if any(each.salt_in_prompt for each in dialects) else "cache_salt"
        for warning in info.warnings:
            self.observer.warn(warning)
        if self.warm_up:
            self.observer.stage("Warming up")
            share = -(-self.agents // self.replicas)
            await self._on_each(clients, [partial(preflight.warm_up, share) for preflight in checks])
        # One salt for all, so that replicas which pass cached blocks to each other can do so.
        servers = list(map(Target, clients, (replace(dialect, salt=dialects[0].salt) for dialect in dialects)))
        return servers, Fit(self.agents, context, checks[0].scale)

    async def _on_each(self, clients: Sequence[Client], jobs: Sequence[Job[T]]) -> list[T]:
        async def watched(client: Client, job: Job[T]) -> T:
            return await naming(client.endpoint, self.replicas, lambda: accompanied(job(), Watchdog(client, 1).watch()))

        return await together(map(watched, clients, jobs))

    async def _meters(self, clients: Sequence[Client], info: RunInfo) -> list[Meter]:
        try:
            meters = await open_meters(clients, self.metering)
        except NoEnergy as reason:
            info.why_no_energy = str(reason)
            if self.metering != Metering():
                self.observer.warn(f"Energy will not be measured. {reason}")
            return []
        info.card = info.card or _names(meter.card for meter in meters)
        return meters

    def _describe(self, found: Sequence[Discovery]) -> RunInfo:
        given = mask_arguments(self.flags.with_environment())
        for each in found:
            each.server.args = given or (each.stand_in.args if each.stand_in else None)
        stand_in, servers = found[0].stand_in, [each.server for each in found]
        server, differences = as_one_server(self.endpoints, servers)
        replicas = [Replica(url=name_of(at), server=own) for at, own in zip(self.endpoints, servers, strict=True)]
        warnings = [*self.workload.warnings, *(warning for each in found for warning in each.warnings), *differences]
        return RunInfo(
            source="simulated" if stand_in else "measured",
            status="running",
            started_at=datetime.now(UTC).isoformat(timespec="seconds"),
            agents=self.agents,
            seed=self.load.seed,
            workload=self.workload.kind,
            card=self.card or _names(each.stand_in.card for each in found if each.stand_in),
            server=server,
            replicas=replicas if self.replicas > 1 else [],
            calibration=stand_in.calibration if stand_in else None,
            settings=self._settings(),
            warnings=list(dict.fromkeys(warnings)),
        )

    def _settings(self) -> dict[str, Any]:
        endpoint = self.endpoints[0]
        settings = asdict(endpoint) | asdict(self.load) | asdict(self.sampling) | asdict(self.metering)
        settings |= {"headers": dict.fromkeys(endpoint.headers, MASK), "warm_up": self.warm_up}
        exporters = list(self.metering.exporters)
        settings["dcgm_url"] = exporters if len(exporters) > 1 else next(iter(exporters), None)
        routing = self.fleet.routing if self.replicas > 1 else None
        settings |= {"workers": self.workers or 1, "ray": self.fleet.ray, "routing": routing}
        settings["reasoning"] = "resent under the key that the server used"
        return dict(mask_values(settings))


def _names(cards: Iterable[str | None]) -> str | None:
    return " and ".join(dict.fromkeys(filter(None, cards))) or None
