"""The main process's side of its workers: one queue for all, one clock, and every record in one place."""

import asyncio
import socket
import subprocess
import sys
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from time import perf_counter
from types import ModuleType
from typing import Any, Protocol, Self, TypeVar

from loadgen.core.errors import InputError, LoadgenError
from loadgen.core.event_loop import accompanied, together
from loadgen.core.records import Record, RecordSink, StepRecord, TaskRecord, Transcript
from loadgen.core.shape import StepSize, TaskShape, growing_task
from loadgen.live.agent import Team
from loadgen.live.fleet.ray_cluster import connected
from loadgen.live.fleet.worker_protocol import (
    READ_BYTES,
    Close,
    Decoder,
    Done,
    Fit,
    Grant,
    News,
    Ping,
    Pong,
    Ready,
    Start,
    Want,
    WorkerSetup,
    encode,
    fingerprint,
)
from loadgen.live.http.client import Client
from loadgen.live.telemetry.lag import Lag, worst
from loadgen.workload.conversation import Workload, with_subagents
from loadgen.workload.load import Load

T = TypeVar("T")

PINGS = 20
CHECK_INTERVAL_S = 0.1
STALE_NEWS_S = 1.0
LOST_AFTER_S = 30.0
PARTING_S = 2.0
WORKER_LOST = "worker_lost"

COMMAND = (sys.executable, "-P", "-m", "loadgen.live.fleet.worker")
PLACEMENT_TIMEOUT_S = 120.0


class WorkerLost(LoadgenError):
    pass


class Link(Protocol):
    async def open(self) -> str:
        """Start the worker, and return the name of its machine."""

    async def send(self, data: bytes) -> None:
        """Never fails: `receive` shows that a worker is gone."""

    async def receive(self) -> bytes:
        """Empty once the worker is gone and all that it sent has been received."""

    async def kill(self) -> str:
        """End the worker if it still runs, and say how it ended."""


class Workers:
    """Leaving the `async with` block ends them all."""

    def __init__(self, links: Sequence[Link], agents: int, clients: Sequence[Client]) -> None:
        bounds = pairwise(agents * number // len(links) for number in range(len(links) + 1))
        shares = [range(*bound) for bound in bounds]
        self._all = [_Worker(f"Worker {n + 1} of {len(links)}", link, shares[n]) for n, link in enumerate(links)]
        self._clients = clients

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._dismiss()

    async def start(self, load: Load, workload: Workload) -> None:
        self._load = load
        endpoints = [client.endpoint for client in self._clients]
        keys = [endpoint.api_key for endpoint in endpoints]
        here, host, expected = Path.cwd(), socket.gethostname(), fingerprint(workload)
        await together(w.start(WorkerSetup(load, endpoints, keys, here, w.agents, host), expected) for w in self._all)

    async def fit(self, fit: Fit, workload: Workload) -> None:
        expected = fingerprint(workload)
        await together(worker.require_same_tasks(fit, expected) for worker in self._all)

    async def set_clocks(self) -> float:
        """How far any worker's clock may be from ours, at most."""
        return max([await worker.set_clock() for worker in self._all])

    async def work(self, team: Team) -> None:
        """Do the work of `team` in its place. Raises `WorkerLost`, but only when the others have emptied the queue."""
        sink = SharedPrefixEstimate(team.sink, self._load, team.workload)
        try:
            losses = await accompanied(together(worker.work(team, sink) for worker in self._all), self._pass_news_on())
        finally:
            await self._dismiss()
        if any(losses):
            raise WorkerLost(f"{' '.join(filter(None, losses))} Run again: fewer agents did the rest of the work.")

    @property
    def lag(self) -> Lag | None:
        return worst(worker.news.lag for worker in self._all if worker.news)

    @property
    def waited_s(self) -> float:
        return sum(worker.news.waited_s for worker in self._all if worker.news)

    async def _pass_news_on(self) -> None:
        """The watchdogs look at this process's clients, which send nothing themselves."""
        while True:
            await asyncio.sleep(CHECK_INTERVAL_S)
            fresh = [worker.news for worker in self._all if worker.news and worker.silent_s < STALE_NEWS_S]
            for replica, client in enumerate(self._clients):
                client.in_flight = sum(news.in_flight[replica] for news in fresh)
            for worker in self._all:
                worker.give_up_if_silent()

    async def _dismiss(self) -> None:
        await together(worker.dismiss() for worker in self._all)


class _Worker:
    def __init__(self, name: str, link: Link, agents: range) -> None:
        self.agents = agents
        self.news: News | None = None
        self._name = name
        self._link = link
        self._answers = asyncio.Queue[object]()
        self._listening: asyncio.Task[None] | None = None
        self._serving: set[asyncio.Task[None]] = set()
        self._under_way: dict[int, TaskRecord] = {}  # as each would stand if the worker were lost now
        self._working = False
        self._heard_at = perf_counter()

    @property
    def silent_s(self) -> float:
        return perf_counter() - self._heard_at

    async def start(self, setup: WorkerSetup, expected: str) -> None:
        self._name += f" on {await self._link.open()}"
        self._listening = asyncio.create_task(self._listen())
        await self.require_same_tasks(setup, expected)

    async def require_same_tasks(self, order: WorkerSetup | Fit, expected: str) -> None:
        if (await self._ask(order, Ready)).fingerprint != expected:
            raise InputError(
                f"{self._name} makes other tasks from the same flags. Give every machine the same loadgen and the same "
                "files, and let a task family draw only on the `rng` that it is handed."
            )

    async def set_clock(self) -> float:
        """As NTP does: the worker read its clock halfway through the quickest round trip, give or take that half."""
        trips = []
        for _ in range(PINGS):
            sent_at = perf_counter()
            theirs = (await self._ask(Ping(), Pong, LOST_AFTER_S)).perf_time
            half_s = (perf_counter() - sent_at) / 2
            trips.append((half_s, theirs - sent_at - half_s))
        error_s, self._ahead_s = min(trips)
        return error_s

    async def work(self, team: Team, sink: RecordSink) -> str | None:
        """Says what happened, if the worker was lost."""
        self._team, self._sink, self._working, self._heard_at = team, sink, True, perf_counter()
        dialects = [server.dialect for server in team.servers]
        self._in_background(self._pass_closing_on())
        try:
            await self._ask(Start(team.clock.origin + self._ahead_s, dialects, team.round_robin), Done)
        except WorkerLost as loss:
            lost_s = team.clock.now()
            await self.dismiss()
            for task in self._under_way.values():
                task.end_s = max(lost_s, task.arrival_s)
                sink.add(task)
            return f"{loss} That was after {lost_s:.1f} s; its finished steps are kept."
        finally:
            self._working = False
        return None

    async def _pass_closing_on(self) -> None:
        await self._team.closed.wait()
        await self._link.send(encode(Close()))

    def give_up_if_silent(self) -> None:
        if self._working and self.silent_s > LOST_AFTER_S:
            self._answers.put_nowait(self._loss(f"silent for {LOST_AFTER_S:g} s"))

    async def dismiss(self) -> None:
        """Records that are already on their way are still taken."""
        self._working = False
        for task in self._serving:
            task.cancel()
        with suppress(TimeoutError):
            async with asyncio.timeout(PARTING_S):
                await self._link.kill()
                if self._listening:
                    await asyncio.wait([self._listening])
        if self._listening:
            self._listening.cancel()

    async def _ask(self, question: object, kind: type[T], patience_s: float | None = None) -> T:
        self._in_background(self._link.send(encode(question)))
        try:
            answer = await asyncio.wait_for(self._answers.get(), patience_s)
        except TimeoutError:
            answer = self._loss(f"silent for {patience_s:g} s")
        if isinstance(answer, Exception):
            raise answer
        assert isinstance(answer, kind)
        return answer

    async def _listen(self) -> None:
        decoder = Decoder()
        try:
            while data := await self._link.receive():
                self._heard_at = perf_counter()
                for message in decoder.feed(data):
                    self._hear(message)
            self._answers.put_nowait(self._loss(await self._link.kill()))
        except Exception as error:  # such as a full disk; whoever awaits an answer raises it
            self._answers.put_nowait(error)

    def _hear(self, message: object) -> None:
        match message:
            case StepRecord() | TaskShape() | Transcript():
                self._sink.add(message)
            case TaskRecord():
                del self._under_way[message.task]
                self._sink.add(message)
            case Want(agent):
                if self._working:
                    self._in_background(self._grant(agent))
            case News():
                self.news = message
                for server, heard in zip(self._team.servers, message.heard_output, strict=True):
                    server.client.pulse.beat |= heard
            case LoadgenError():
                self._answers.put_nowait(type(message)(f"{self._name}: {message}"))
            case _:
                self._answers.put_nowait(message)

    async def _grant(self, agent: int) -> None:
        if assignment := await self._team.source.take(agent):
            task, _, due_s = assignment
            due_s = self._team.clock.now() if due_s is None else due_s
            self._under_way[task] = TaskRecord(
                task=task, agent=agent, arrival_s=due_s, end_s=due_s, outcome="unfinished", reason=WORKER_LOST
            )
        await self._link.send(encode(Grant(agent, assignment)))

    def _in_background(self, job: Coroutine[Any, Any, None]) -> None:
        self._serving.add(task := asyncio.create_task(job))
        task.add_done_callback(self._served)

    def _served(self, task: asyncio.Task[None]) -> None:
        self._serving.discard(task)
        if not task.cancelled() and task.exception():
            self._answers.put_nowait(task.exception())

    def _loss(self, how: str) -> WorkerLost:
        return WorkerLost(f"{self._name} was lost ({how}), and with it {len(self.agents)} of the agents.")


class SharedPrefixEstimate:
    """Restates the workers' task shapes so that they agree.

    Where a shared prefix ends is estimated from the first reply that a process sees. A replay of workload.jsonl shares
    that prefix among all tasks only if all use one estimate.
    """

    def __init__(self, sink: RecordSink, load: Load, workload: Workload) -> None:
        self._sink = sink
        self._load = load
        self._workload = workload
        self._prefix_tokens: dict[str | int, int] = {}

    def add(self, record: Record) -> None:
        self._sink.add(self._restated(record) if isinstance(record, TaskShape) and not self._load.plain else record)

    def _restated(self, shape: TaskShape) -> TaskShape:
        sizes = [StepSize(step.prompt_tokens, step.output.tokens, step.delay_s) for step in shape.steps]
        if self._workload.kind in ("trace", "natural"):
            return with_subagents(self._workload.open(shape.task).shape(sizes), (s.subagents for s in shape.steps))
        estimate = sum(tokens for name, tokens in shape.steps[0].prompt if name == f"family:{shape.family}")
        prefix = self._prefix_tokens.setdefault(shape.family, estimate)
        scripted = self._load.scripted
        return growing_task(shape.task, shape.family, prefix, sizes, scripted=scripted, arrival_s=shape.arrival_s)


@contextmanager
def worker_links(count: int, ray_address: str | None) -> Iterator[list[Link]]:
    if ray_address is None:
        yield [ProcessLink() for _ in range(count)]
        return
    with connected(ray_address) as ray:
        if (cores := ray.cluster_resources().get("CPU", 0)) < count:
            raise InputError(f"--workers {count} needs a CPU for each, and the cluster has {cores:g}. Use fewer.")
        yield [RayLink(ray) for _ in range(count)]


class ProcessLink:
    _process: subprocess.Popen[bytes] | None = None

    async def open(self) -> str:
        ours, theirs = socket.socketpair()
        with theirs:
            self._reader, self._writer = await asyncio.open_connection(sock=ours)
            self._process = _start(theirs.fileno())
        return socket.gethostname()

    async def send(self, data: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(data)

    async def receive(self) -> bytes:
        with suppress(ConnectionError):
            if data := await self._reader.read(READ_BYTES):
                return data
        self._writer.close()
        return b""

    async def kill(self) -> str:
        if self._process is None:
            return "it never started"
        self._process.kill()
        status = await asyncio.to_thread(self._process.wait)
        return f"signal {-status}" if status < 0 else f"exit status {status}"


def _start(descriptor: int) -> subprocess.Popen[bytes]:
    """In a session of its own, so that Ctrl-C reaches only the main process, which first saves what has finished."""
    command = [*COMMAND, str(descriptor)]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[descriptor], start_new_session=True)


class RayLink:
    """The actor is a `ProcessLink`. It only passes bytes on, so Ray's own threads never delay a token's time."""

    def __init__(self, ray: ModuleType) -> None:
        self._failed: type[Exception] = ray.exceptions.RayError
        self._actor: Any = ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(ProcessLink).remote()
        self._opened = False

    async def open(self) -> str:
        try:
            async with asyncio.timeout(PLACEMENT_TIMEOUT_S):
                host: str = await self._actor.open.remote()
        except TimeoutError as error:
            raise InputError(
                f"--ray: no CPU of the cluster came free in {PLACEMENT_TIMEOUT_S:g} s. Use fewer --workers."
            ) from error
        except self._failed as error:
            cause = str(error).strip().splitlines()[-1]
            raise InputError(f"--ray: a worker did not start ({cause}). Install loadgen on every node.") from error
        self._opened = True
        return host

    async def send(self, data: bytes) -> None:
        with suppress(self._failed):
            await self._actor.send.remote(data)

    async def receive(self) -> bytes:
        with suppress(self._failed):
            data: bytes = await self._actor.receive.remote()
            return data
        return b""

    async def kill(self) -> str:
        if not self._opened:
            return "it never started"
        with suppress(self._failed):
            ending: str = await self._actor.kill.remote()
            return ending
        return "its Ray actor or node died"
