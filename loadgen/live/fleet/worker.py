"""A worker process: some of a run's agents, which take tasks from the main process and send it their records.

It is started with the number of its socket, and lives only while the other end is open.
"""

import asyncio
import os
import socket
import sys
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from time import perf_counter
from typing import TypeVar

import uvloop

from loadgen.core.errors import InputError, LoadgenError, ServerError
from loadgen.core.event_loop import accompanied, together
from loadgen.live.agent import Assignment, Clock, Target, Team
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
from loadgen.live.http.client import Client, allow_open_files
from loadgen.live.http.failure import RequestFailure
from loadgen.live.settings import KEY_VARIABLES, THIS_MACHINE, Endpoint, place_of
from loadgen.live.telemetry.lag import LoopLag, short_pauses
from loadgen.workload.sources import as_served, make_workload

T = TypeVar("T")

NEWS_INTERVAL_S = 0.1


class _Main:
    """The main process as the agents see it: their `TaskSource` and their `RecordSink`."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.waited_s = 0.0
        self.closed = asyncio.Event()
        self._reader = reader
        self._writer = writer
        self._orders = asyncio.Queue[object]()
        self._wants: dict[int, asyncio.Future[Assignment | None]] = {}

    def add(self, record: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(encode(record))

    async def take(self, agent: int) -> Assignment | None:
        answer = self._wants[agent] = asyncio.Future[Assignment | None]()
        asked_at = perf_counter()
        self.add(Want(agent))
        assignment = await answer
        if assignment and assignment.arrival_s is None:
            self.waited_s += perf_counter() - asked_at
        return assignment

    async def order(self, kind: type[T]) -> T:
        message = await self._orders.get()
        assert isinstance(message, kind)
        return message

    async def listen(self) -> None:
        decoder = Decoder()
        with suppress(ConnectionError):
            while data := await self._reader.read(READ_BYTES):
                for message in decoder.feed(data):
                    self._obey(message)
        os._exit(0)  # without waiting for a tool's thread: there is nobody left to want its result

    def _obey(self, message: object) -> None:
        match message:
            case Ping():
                self.add(Pong(perf_counter()))
            case Close():
                self.closed.set()
            case Grant(agent, assignment):
                if not (answer := self._wants.pop(agent)).cancelled():
                    answer.set_result(assignment)
            case _:
                self._orders.put_nowait(message)


async def _serve(descriptor: int) -> None:
    main = _Main(*await asyncio.open_connection(sock=socket.socket(fileno=descriptor)))
    os.set_inheritable(descriptor, False)  # a tool's child process must not hide this one's death
    await together([main.listen(), _report(main)])


async def _report(main: _Main) -> None:
    try:
        await _work(main)
    except LoadgenError as error:
        main.add(error)


async def _work(main: _Main) -> None:
    setup = await main.order(WorkerSetup)
    with suppress(OSError):  # another machine needs that folder only if the load names a file in it
        os.chdir(setup.folder)
    allow_open_files(len(setup.agents), len(setup.endpoints))
    workload = make_workload(setup.load)
    async with AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(Client(endpoint)) for endpoint in _with_keys(setup)]
        await together(_require_reachable(client, setup.host) for client in clients)
        main.add(Ready(fingerprint(workload)))
        fit = await main.order(Fit)
        workload = as_served(workload, setup.load, fit.agents, fit.context, fit.scale)
        main.add(Ready(fingerprint(workload)))
        stack.enter_context(short_pauses())
        start = await main.order(Start)
        servers = list(map(Target, clients, start.dialects))
        team = Team(main, workload, servers, start.round_robin, Clock(start.origin), main, main.closed)
        lag = LoopLag()
        await accompanied(team.work(setup.agents), lag.keep_measuring(), _keep_telling(main, clients, lag))
        _tell(main, clients, lag)
        main.add(Done())


def _with_keys(setup: WorkerSetup) -> list[Endpoint]:
    """The server gets the key of whoever started the run, and never one that this machine happens to hold."""
    for name in KEY_VARIABLES:
        os.environ.pop(name, None)
    endpoints = []
    for number, (endpoint, key) in enumerate(zip(setup.endpoints, setup.keys, strict=True)):
        os.environ[name := f"LOADGEN_KEY_{number}"] = key or ""
        endpoints.append(replace(endpoint, api_key_env=name if key else None))
    return endpoints


async def _require_reachable(client: Client, main_host: str) -> None:
    endpoint = client.endpoint
    url = endpoint.mask(endpoint.url)
    if socket.gethostname() != main_host and place_of(endpoint.api("")).host == THIS_MACHINE and not endpoint.proxy:
        raise InputError(f"--url {url} means another server on each machine. Give an address that all can reach.")
    try:
        await client.get(endpoint.api("models"))
    except RequestFailure as failure:
        if failure.status is None:
            raise ServerError(f"Cannot reach {url}: {failure.message}. Every worker must reach --url.") from failure


async def _keep_telling(main: _Main, clients: list[Client], lag: LoopLag) -> None:
    while True:
        await asyncio.sleep(NEWS_INTERVAL_S)
        _tell(main, clients, lag)


def _tell(main: _Main, clients: list[Client], lag: LoopLag) -> None:
    in_flight, heard_output = [client.in_flight for client in clients], [client.pulse.beat for client in clients]
    main.add(News(in_flight, heard_output, lag.so_far(), main.waited_s + sum(client.waited_s for client in clients)))
    for client in clients:
        client.pulse.beat = False


if __name__ == "__main__":
    uvloop.run(_serve(int(sys.argv[1])))
