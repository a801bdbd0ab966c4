"""A capture from start to end: check the server, pass traffic on until Ctrl-C, and sum up the run folder."""

import asyncio
import os
import socket
import ssl
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import urlsplit

from msgspec.structs import asdict

from loadgen.analysis.run.summarize import read_summary
from loadgen.analysis.run.summary import Summary
from loadgen.core.errors import InputError, ServerError, require_range
from loadgen.core.event_loop import run_to_end
from loadgen.core.observer import Observer
from loadgen.core.records import CAPTURED, RunInfo
from loadgen.core.run_folder import check_unused, new_folder
from loadgen.core.secrets import mask_arguments
from loadgen.core.vllm.flags import Flags
from loadgen.core.warnings import Caveat, Kind
from loadgen.live.capture.feed import Feed, Job, RecorderProcess
from loadgen.live.capture.proxy import Proxy
from loadgen.live.fleet.replicas import name_of
from loadgen.live.http.client import Client, allow_open_files
from loadgen.live.http.discovery import Discovery, discover, require_own_flags
from loadgen.live.settings import Endpoint, Metering
from loadgen.live.telemetry.lag import short_pauses
from loadgen.workload.traces.misses.diagnosis import Diagnosis, Miss

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 8100
LAST_REPLIES_S = 5.0  # Docker kills 10 s after it asks a program to stop


class Capture(Summary, kw_only=True):
    recorded_cached_fraction: float | None = None  # of the replies that had a count
    misses: list[Miss] = []  # the client's, largest first
    server_misses: list[Miss] = []


def capture(
    endpoint: Endpoint | str,
    *,
    port: int = DEFAULT_PORT,
    out: Path | str | None = None,
    metering: Metering | None = None,
    card: str | None = None,
    vllm_flags: str | Sequence[str] = (),
    on_ready: Callable[[str, Path], None] = lambda url, folder: None,
    observer: Observer | None = None,
) -> Capture:
    """Stand before a server on a loopback port until Ctrl-C, and record what passes as a run folder.

    `on_ready` gets the proxy's URL and the folder. `card` and `vllm_flags` are only recorded. The endpoint's key and
    headers are for reading the server's model list and metrics: forwarded requests carry only the agent's own.
    """
    endpoint = Endpoint(endpoint) if isinstance(endpoint, str) else endpoint
    out, flags, observer = None if out is None else Path(out), Flags.parse(vllm_flags), observer or Observer()
    _check(endpoint, port, out)
    info = run_to_end(_describe(endpoint, flags, card))
    for warning in info.warnings:
        observer.warn(warning)
    with _bind(port) as bound:
        url, folder = f"http://{LOOPBACK}:{bound.getsockname()[1]}", new_folder(out, CAPTURED)
        recorder = RecorderProcess(Job(endpoint, metering or Metering(), info, folder), observer.warn)
        with recorder, suppress(KeyboardInterrupt), short_pauses():
            run_to_end(_forward(endpoint, bound, recorder.line, lambda: on_ready(url, folder), observer))
    summary, found = read_summary(folder), Diagnosis.saved_in(folder) or Diagnosis()
    if recorder.failure and summary.status != "failed":  # a recorder that could still write has said so itself
        summary.warnings.insert(0, Caveat(Kind.PARTIAL, f"Recording ended early. {recorder.failure}"))
    return Capture(
        **asdict(summary),
        recorded_cached_fraction=found.recorded_cached_fraction,
        misses=found.misses,
        server_misses=found.server_misses,
    )


def _check(endpoint: Endpoint, port: int, out: Path | None) -> None:
    require_range("--port", port, 0, 65535)
    check_unused(out)
    if (url := urlsplit(endpoint.root(""))).query or "@" in url.netloc or endpoint.proxy:
        raise InputError(
            "capture adds nothing to a request and sends it straight to the server, so it takes no proxy, and no user "
            "or query in --url. Give those to the agent."
        )
    allow_open_files(256, replicas=16)


async def _describe(endpoint: Endpoint, flags: Flags, card: str | None) -> RunInfo:
    found = await _discover(endpoint)
    require_own_flags(found, flags)
    stand_in = found.stand_in
    found.server.args = mask_arguments(flags.with_environment()) or (stand_in.args if stand_in else None)
    return RunInfo(
        source="simulated" if stand_in else "measured",
        status="running",
        started_at=datetime.now(UTC).isoformat(timespec="seconds"),
        agents=1,
        workload=CAPTURED,
        card=card or (stand_in.card if stand_in else None),
        server=found.server,
        calibration=stand_in.calibration if stand_in else None,
        settings={"url": name_of(endpoint), "model": endpoint.model},
        warnings=found.warnings,
    )


async def _discover(endpoint: Endpoint) -> Discovery:
    """The model list may want a key that only the agent has. Its requests name the model too."""
    try:
        async with Client(endpoint) as client:
            return await discover(client)
    except ServerError:
        async with Client(replace(endpoint, model="unlisted")) as client:
            found = await discover(client)
    found.server.model = None
    found.warnings.append(
        Caveat(
            Kind.UNKNOWN_FIGURE,
            "The server's model list could not be read, so its context length is not recorded.",
            "If it wants a key, set VLLM_API_KEY.",
        )
    )
    return found


def _bind(port: int) -> socket.socket:
    try:
        return socket.create_server((LOOPBACK, port))
    except OSError as error:
        raise InputError(
            f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Give another --port."
        ) from error


async def _forward(
    endpoint: Endpoint, bound: socket.socket, line: socket.socket, on_ready: Callable[[], None], observer: Observer
) -> None:
    _, writer = await asyncio.open_connection(sock=line)
    feed = Feed(writer)
    proxy = Proxy(endpoint.root(""), ssl.create_default_context(cafile=endpoint.ca_file), feed)
    await proxy.listen(bound)
    try:
        on_ready()
        await asyncio.Event().wait()
    finally:
        try:
            if proxy.under_way:
                observer.note(f"Waiting up to {LAST_REPLIES_S:g} s for the replies under way. Ctrl-C cuts them off.")
            await proxy.stop(LAST_REPLIES_S)
        finally:
            await feed.close()
