"""The timed part of a live run: the agents, the queue that they take tasks from, and all that watches them."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, takewhile

from loadgen.analysis.run.steady_window import LONGEST_WINDOW_S, PRECISION, WindowSink
from loadgen.core.errors import LoadgenError, ServerError
from loadgen.core.event_loop import accompanied
from loadgen.core.observer import Observer
from loadgen.core.records import Record, RecordSink, RunInfo, StepRecord
from loadgen.core.routings import Homes
from loadgen.core.run_folder import RunWriter
from loadgen.core.warnings import Caveat, Kind
from loadgen.live.agent import Assignment, Clock, Target, Team, rest
from loadgen.live.fleet.workers import WorkerLost, Workers
from loadgen.live.telemetry.energy import Meter
from loadgen.live.telemetry.lag import noticeable_wait, short_pauses, worst
from loadgen.live.telemetry.monitor import Monitor
from loadgen.live.watchdog import ParserWatch, Watchdogs
from loadgen.workload.conversation import Workload
from loadgen.workload.sessions import Plays
from loadgen.workload.sources import SteadyWorkload

LOOK_INTERVAL_S = 0.05
LOOK_AGAIN = 1.2  # at the interval, with so many times the steps
HEAD_START_S = 0.1  # a task is handed out this long before its time, so that opening it does not make it late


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
        watchdogs = Watchdogs(self.servers, info.agents)
        sinks = _Sinks(writer, watchdogs, parser := ParserWatch(), self.observer)
        if isinstance(self.workload, SteadyWorkload):
            for shape in self.workload.sessions.shapes:
                writer.add(shape)
        monitor = Monitor([server.client for server in self.servers], self.meters, sinks)
        if self.workers:
            info.settings["clock_error_s"] = round(await self.workers.set_clocks(), 6)
        clock = await monitor.begin()
        self.observer.describe(info)
        workload, closed, companions = self.workload, asyncio.Event(), [monitor.watch, watchdogs.watch, parser.watch]
        queue: TaskQueue | TurnQueue
        sink: RecordSink = sinks
        if isinstance(workload, SteadyWorkload):
            info.window = workload.plays.window(info.server.kv_cache_tokens, info.server.engines)
            sink = WindowSink(sinks, info.window, info.agents, workload.plays.work)
            queue = TurnQueue(workload.plays, closed, len(self.servers), self.observer.take)
            save = partial(writer.save_info, info)
            companions.append(partial(self._keep_window, sink, clock, monitor, closed, save))
            save()
            self.observer.stage("Filling the cache with sessions under way")
        else:
            queue = TaskQueue(workload, self.duration_s, clock, len(self.servers), self.observer.take)
            self.observer.begin(workload.count, self.duration_s)
        team = Team(queue, workload, self.servers, self.round_robin, clock, sink, closed)
        waited_before_s = self._waited_s
        try:
            with short_pauses():
                work = self.workers.work(team) if self.workers else team.work(range(info.agents))
                await accompanied(work, *(companion() for companion in companions))
            await watchdogs.check_failures()
            info.status = "finished"
            info.warnings += _backlog(queue.never_started()) if isinstance(queue, TaskQueue) else []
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
            if isinstance(sink, WindowSink):
                window = sink.close()
            info.wall_s = round(window[1] - window[0], 6) if window else None
            if lag := worst([monitor.lag.so_far(), self.workers.lag if self.workers else None]):
                info.median_loop_lag_s, info.loop_lag_s = lag
            info.client_wait_fraction = noticeable_wait(self._waited_s - waited_before_s, sinks.served_s, sinks.steps)
            writer.save_info(info)
            await monitor.end(info, window)

    async def _keep_window(
        self, sink: WindowSink, clock: Clock, monitor: Monitor, closed: asyncio.Event, save: Callable[[], None]
    ) -> None:
        """Requests that are in flight when it closes are answered, and count by their part inside it."""
        while not sink.is_open(clock.now()):
            await clock.wait_until(clock.now() + LOOK_INTERVAL_S)
        save()
        self.observer.begin(None, self.duration_s or LONGEST_WINDOW_S)
        await monitor.count_during(sink.window, self._until_known(sink, clock))
        closed.set()

    async def _until_known(self, sink: WindowSink, clock: Clock) -> None:
        end_s = (sink.window.start_s or 0) + (self.duration_s or LONGEST_WINDOW_S)
        looked_at = 0
        while (now_s := clock.now()) < end_s:
            await clock.wait_until(min(end_s, now_s + 1))
            if not self.duration_s and len(sink.steps) > LOOK_AGAIN * looked_at:
                looked_at = len(sink.steps)
                answered_s = now_s - max(step.latency_s for step in sink.steps[-sink.least_steps :])
                if await asyncio.to_thread(sink.shortfall, answered_s, PRECISION) <= 1:
                    end_s = answered_s
        sink.window.end_s = end_s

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


class TaskQueue:
    """Hands out tasks until the count or the duration is reached. Tasks under way then run to their end."""

    def __init__(
        self, workload: Workload, duration_s: float | None, clock: Clock, replicas: int, on_take: Callable[[int], None]
    ) -> None:
        self._workload = workload
        self._duration_s = duration_s or float("inf")
        self._clock = clock
        self._on_take = on_take
        self._next = 0
        self._given_back = deque[int]()
        self._homes = Homes(replicas)

    async def take(self, agent: int) -> Assignment | None:
        self._homes.leave(agent)
        task = self._given_back[0] if self._given_back else self._next
        if task == self._workload.count:
            return None
        arrival_s = self._workload.arrival_s(task)
        if max(self._clock.now(), arrival_s or 0) >= self._duration_s:
            return None
        if self._given_back:
            self._given_back.popleft()
        else:
            self._next += 1
        try:
            await self._clock.wait_until((arrival_s or 0) - HEAD_START_S)
        except BaseException:  # the agent's worker was lost, and another may have the task
            self._given_back.append(task)
            raise
        self._on_take(task)
        return Assignment(task, self._homes.choose(agent), arrival_s)

    def never_started(self) -> int:
        """How many tasks arrived in time, but found no free agent before the duration ended."""
        left = count(self._next) if self._workload.count is None else range(self._next, self._workload.count)
        arrivals = map(self._workload.arrival_s, left)
        return sum(1 for _ in takewhile(lambda due_s: due_s is not None and due_s < self._duration_s, arrivals))


class TurnQueue:
    """Hands out turns at sessions until the window closes."""

    def __init__(self, plays: Plays, closed: asyncio.Event, replicas: int, on_take: Callable[[int], None]) -> None:
        self._plays = plays
        self._closed = closed
        self._on_take = on_take
        self._homes = Homes(replicas)
        self._last: dict[int, int] = {}

    async def take(self, agent: int) -> Assignment | None:
        home, last = self._homes.leave(agent), self._last.get(agent)
        await rest(0 if last is None else self._plays.rest_s(last), self._closed)
        if self._closed.is_set():
            return None
        turn = self._last[agent] = self._plays.take(last)
        self._on_take(turn)
        goes_on = last is not None and self._plays.is_followed(last)
        return Assignment(turn, self._homes.choose(agent, home if goes_on else None), None)
