"""The proxy's end of the line to the recorder. It never waits for it."""

import asyncio
import pickle
import socket
import struct
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from threading import Thread
from typing import NamedTuple, Self

from loadgen.core.errors import LoadgenError
from loadgen.core.records import RunInfo
from loadgen.live.capture.transcript import MAX_BODY_BYTES, Omission, Transcript
from loadgen.live.settings import Endpoint, Metering

COMMAND = (sys.executable, "-P", "-m", "loadgen.live.capture.recorder")
READY = "ready"  # its other lines are warnings
SIZE = struct.Struct("!Q")  # before each message
MAX_BACKLOG_BYTES = 64 * 2**20
KERNEL_BACKLOG_BYTES = 4 * 2**20  # this part of it outlives a kill. The system may allow less


class Job(NamedTuple):
    endpoint: Endpoint
    metering: Metering
    info: RunInfo
    folder: Path


class RecorderProcess:
    def __init__(self, job: Job, warn: Callable[[str], None]) -> None:
        self.failure: str | None = None
        self._job, self._warn = job, warn

    def __enter__(self) -> Self:
        """Returns once the opening counters are read. In a process group of its own, it outlives a kill of ours."""
        self.line, theirs = socket.socketpair()
        self.line.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, KERNEL_BACKLOG_BYTES)
        with theirs:
            self._process = subprocess.Popen(
                [*COMMAND, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                encoding="utf-8",
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        self._said = map(str.strip, self._process.stdout or ())
        try:
            self.line.sendall(_message(self._job))
            if (first := next(self._said, "")) != READY:
                raise LoadgenError(first or "The recorder's process did not start.")
        except BaseException:
            self._process.kill()
            self._process.wait()
            raise
        self._listener = Thread(target=self._pass_on_warnings, daemon=True)
        self._listener.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.line.close()
        self._listener.join()

    def _pass_on_warnings(self) -> None:
        with self._process as process:
            last = ""
            for last in self._said:
                self._warn(last)
        if status := process.returncode:
            self.failure = last if status == 1 and last else f"The recorder's process ended with status {status}."
            self._warn("Recording has ended early. Requests are still forwarded.")


class Feed:
    """A `Listener`. What a slow recorder has no room for is counted, and dropped."""

    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self._writer = writer
        self._omitted = Counter[Omission]()

    def add(self, transcript: Transcript) -> None:
        if max(transcript.request.size, transcript.reply.size) > MAX_BODY_BYTES:
            self.omit("too_large")
        elif self._writer.is_closing() or self._writer.transport.get_write_buffer_size() > MAX_BACKLOG_BYTES:
            self.omit("backlog")
        else:
            self._send(transcript)

    def omit(self, why: Omission) -> None:
        self._omitted[why] += 1

    async def close(self) -> None:
        if not self._writer.is_closing():
            self._send(None)
        self._writer.close()
        with suppress(OSError):
            await self._writer.wait_closed()

    def _send(self, transcript: Transcript | None) -> None:
        self._writer.write(_message((dict(self._omitted), transcript)))
        self._omitted.clear()


def _message(content: object) -> bytes:
    data = pickle.dumps(content)
    return SIZE.pack(len(data)) + data
