"""The recorder's process: it writes the run folder, and watches the server's counters and cards.

Being apart from the proxy, it cannot delay or break a request, and it completes the folder if the proxy is killed.
"""

import asyncio
import os
import pickle
import signal
import socket
import sys
from contextlib import suppress
from time import process_time
from typing import Any

from loadgen.core.errors import LoadgenError
from loadgen.core.event_loop import accompanied, run_to_end
from loadgen.core.run_folder import RunWriter
from loadgen.live.capture.feed import READY, SIZE, Job
from loadgen.live.capture.ledger import Ledger
from loadgen.live.http.client import Client
from loadgen.live.settings import Metering
from loadgen.live.telemetry.energy import Meter, NoEnergy, open_meters
from loadgen.live.telemetry.monitor import Monitor

NICENESS = 5  # where cores are short, tokens pass first
CHECKPOINT_S = 1.0
CHECKPOINT_SHARE = 0.02  # of the time, at most


async def record(feed: socket.socket) -> None:
    reader, _unused = await asyncio.open_connection(sock=feed)
    job: Job = await _receive(reader)
    info = job.info
    async with Client(job.endpoint) as client:
        meters = await _meters(client, job)
        with RunWriter(job.folder, info) as writer:
            monitor = Monitor([client], meters, writer)
            ledger = Ledger(writer, info, await monitor.begin(), job.endpoint.model, _tell)
            os.nice(NICENESS)
            _tell(READY)
            if info.why_no_energy and job.metering != Metering():
                _tell(f"Energy will not be measured. {info.why_no_energy}")
            try:
                stopped = await accompanied(_follow(reader, ledger), monitor.watch(), _keep_checkpoints(ledger))
                ledger.close()
            except LoadgenError as error:
                info.status, info.stop_reason = "failed", f"Recording ended early. {error}"
                with suppress(LoadgenError):
                    writer.save_info(info)
                raise
            info.status, info.stop_reason = ("finished", None) if stopped else ("interrupted", "The proxy was killed.")
            info.wall_s = round(ledger.window[1] - ledger.window[0], 6) if ledger.window else None
            await monitor.end(info, ledger.window)
            writer.save_info(info)


async def _follow(reader: asyncio.StreamReader, ledger: Ledger) -> bool:
    """Whether the proxy said that it had stopped."""
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            omitted, transcript = await _receive(reader)
            ledger.omit(omitted)
            if transcript is None:
                return True
            ledger.add(transcript)
    return False


async def _keep_checkpoints(ledger: Ledger) -> None:
    took_s = 0.0
    while True:
        await asyncio.sleep(max(CHECKPOINT_S, took_s / CHECKPOINT_SHARE))
        started = process_time()
        ledger.checkpoint()
        took_s = process_time() - started


async def _meters(client: Client, job: Job) -> list[Meter]:
    if job.info.source == "simulated":
        return []
    try:
        meters = await open_meters([client], job.metering)
    except NoEnergy as reason:
        job.info.why_no_energy = str(reason)
        return []
    job.info.card = job.info.card or meters[0].card
    return meters


async def _receive(reader: asyncio.StreamReader) -> Any:
    (size,) = SIZE.unpack(await reader.readexactly(SIZE.size))
    return pickle.loads(await reader.readexactly(size))


def _tell(line: str) -> None:
    with suppress(OSError):  # the proxy was killed
        os.write(sys.stdout.fileno(), f"{line}\n".encode())


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # a service manager signals every process at once
        signal.signal(number, signal.SIG_IGN)
    try:
        run_to_end(record(socket.socket(fileno=int(sys.argv[1]))))
    except LoadgenError as error:
        _tell(str(error))
        sys.exit(1)
