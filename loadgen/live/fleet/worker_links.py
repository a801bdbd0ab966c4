"""The two ways to a worker: a child process of ours, or a child process of an actor on a Ray cluster."""

import asyncio
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any, Protocol

from loadgen.core.errors import InputError
from loadgen.live.fleet.ray_cluster import connected
from loadgen.live.fleet.worker_protocol import READ_BYTES

COMMAND = (sys.executable, "-P", "-m", "loadgen.live.fleet.worker")
PLACEMENT_TIMEOUT_S = 120.0


class Link(Protocol):
    async def open(self) -> str:
        """Start the worker, and return the name of its machine."""

    async def send(self, data: bytes) -> None:
        """Never fails: `receive` shows that a worker is gone."""

    async def receive(self) -> bytes:
        """Empty once the worker is gone and all that it sent has been received."""

    async def kill(self) -> str:
        """End the worker if it still runs, and say how it ended."""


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
