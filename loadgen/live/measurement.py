"""The timed part of a live run: the agents, and all that watches them."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from loadgen.core.errors import LoadgenError, ServerError
from loadgen.core.observer import Observer
from loadgen.core.records import Record, RecordSink, RunInfo, StepRecord
from loadgen.core.run_folder import RunWriter
from loadgen.core.warnings import Caveat, Kind
from loadgen.live.agent import Target, Team
from loadgen.live.concurrency import accompanied, together
from loadgen.live.fleet.replicas import naming
from loadgen.live.fleet.workers import WorkerLost, Workers
from loadgen.live.task_queue import TaskQueue
from loadgen.live.telemetry.energy import Meter
from loadgen.live.telemetry.lag import noticeable_wait, short_pauses, worst
from loadgen.live.telemetry.monitor import Monitor
from loadgen.live.watchdog import Watchdog
from loadgen.workload.conversation import Workload


@dataclass(kw_only=True)
class Measurement:
    workload: Workload
    duration_s: float | None
    servers: Sequence[Target]
    round_robin: bool
    meters: Sequence[Meter]
    workers: Workers | None  # None: the agents work in this process
    observer: Observer

    async def take(self, info: RunInfo, writer: RunWriter) -> None:
        """Write the records, and complete `info` however the run ends."""
        watchdogs = _Watchdogs(self.servers, info.agents)
        sinks = _Sinks(writer, watchdogs, self.observer)
        monitor = Monitor([server.client for server in self.servers], self.meters, sinks)
        if self.workers:
            info.settings["clock_error_s"] = round(await self.workers.set_clocks(), 6)
        clock = await monitor.begin()
        self.observer.describe(info)
        self.observer.begin(self.workload.count, self.duration_s)
        queue = TaskQueue(self.workload, self.duration_s, clock, len(self.servers), self.observer.take)
        team = Team(queue, self.workload, self.servers, self.round_robin, clock, sinks)
        waited_before_s = self._waited_s
        try:
            with short_pauses():
                work = self.workers.work(team) if self.workers else team.work(range(info.agents))
                await accompanied(work, monitor.watch(), watchdogs.watch())
            await watchdogs.check_failures()
            info.status = "finished"
            info.warnings += _backlog(queue.never_started())
        except asyncio.CancelledError:
            info.status = "interrupted"
            raise
        except LoadgenError as error:
            info.status, info.stop_reason = "failed", str(error)
            if not isinstance(error, ServerError | WorkerLost):
                raise
        finally:
            window = sinks.window
            if window and info.status != "finished":  # requests were still out, as in a stall
                window = window[0], max(window[1], clock.now())
            info.wall_s = round(window[1] - window[0], 6) if window else None
            if lag := worst([monitor.lag.so_far(), self.workers.lag if self.workers else None]):
                info.median_loop_lag_s, info.loop_lag_s = lag
            info.client_wait_fraction = noticeable_wait(self._waited_s - waited_before_s, sinks.served_s, sinks.steps)
            writer.save_info(info)
            await monitor.end(info, window)

    @property
    def _waited_s(self) -> float:
        return self.workers.waited_s if self.workers else sum(server.client.waited_s for server in self.servers)


def _backlog(tasks: int) -> list[Caveat]:
    text = Caveat(
        Kind.OVERLOADED,
        f"When --duration ended, {tasks:,} of the tasks that had arrived had not started. The figures are those of "
        "the tasks before them.",
        "Raise --agents, or let fewer arrive.",
    )
    return [text] if tasks else []


class _Sinks:
    """Passes each record on, and keeps the window from the first request to the last reply."""

    def __init__(self, *sinks: RecordSink) -> None:
        self.window: tuple[float, float] | None = None
        self.steps, self.served_s = 0, 0.0
        self._sinks = sinks

    def add(self, record: Record) -> None:
        if isinstance(record, StepRecord):
            start_s, end_s = self.window or (record.start_s, record.end_s)
            self.window = min(start_s, record.start_s), max(end_s, record.end_s)
            self.steps, self.served_s = self.steps + 1, self.served_s + record.latency_s
        for sink in self._sinks:
            sink.add(record)


class _Watchdogs:
    """One for each replica, so that those which work hide none that has died."""

    def __init__(self, servers: Sequence[Target], agents: int) -> None:
        self._each = [(client.endpoint, Watchdog(client, -(-agents // len(servers)))) for client, _ in servers]

    def add(self, record: Record) -> None:
        if isinstance(record, StepRecord):
            self._each[record.replica or 0][1].add(record)

    async def watch(self) -> None:
        await together(naming(endpoint, len(self._each), dog.watch) for endpoint, dog in self._each)

    async def check_failures(self) -> None:
        await together(naming(endpoint, len(self._each), dog.check_failures) for endpoint, dog in self._each)
