"""The three ways to a server's metrics: watching its page, saved pages, and Prometheus. Only GET is ever sent."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from math import isfinite
from pathlib import Path
from time import monotonic, time
from typing import Any
from urllib.parse import urlencode, urlsplit

import msgspec
from prometheus_client.samples import Sample

from loadgen.core.errors import InputError, ServerError
from loadgen.core.files import read_text
from loadgen.core.records import HOUR_S, ServerInfo
from loadgen.diagnosis.history import CACHE_CONFIG, GAUGES, REQUEST_TIME, EngineHistory, wanted_names
from loadgen.diagnosis.results import DIAGNOSIS_FILE
from loadgen.live.http.client import Client
from loadgen.live.http.discovery import discover, explain
from loadgen.live.http.failure import RequestFailure
from loadgen.live.settings import Endpoint, checked_url
from loadgen.live.telemetry.metrics import read_samples

WATCH_S = 40.0
IDLE_AFTER_S = 5.0
MOST_READINGS = 240
FEW_REQUESTS = 30
MOST_POINTS = 2000  # Prometheus refuses a range of over 11,000

_NAME = re.compile(r"^[a-zA-Z_:][\w:.]*(?=[{ ])", re.MULTILINE)
_STARTED = re.compile(r"^(?:process_start_time_seconds|\w*vllm[_:]\w+_created\{.*\}) +([\d.e+]+)\s*$", re.MULTILINE)
_REPLICA_LABELS = ("cluster", "namespace", "instance", "pod", "ReplicaId", "engine")
_MATCHER = r"""\s*[a-zA-Z_]\w*\s*(?:=~|!~|!=|=)\s*(?:"(?:[^"\\\n]|\\.)*"|'[^'\\\n]*'|[^\s,"'{}\\]+)\s*"""
_UNITS_S = {"s": 1, "m": 60, "h": HOUR_S, "d": 24 * HOUR_S, "w": 7 * 24 * HOUR_S}


class NotVllmsError(ValueError):
    pass


@dataclass
class Reading:
    engines: list[EngineHistory]
    period: str  # in words, such as "40 s of its traffic"
    server: ServerInfo = field(default_factory=ServerInfo)  # what it says of itself outside its metrics


@dataclass
class Page:
    process: float | str  # when it started, or else where the page came from
    samples: list[Sample]

    @classmethod
    def parse(cls, text: str, place: str) -> "Page":
        """Raises ValueError."""
        names = wanted_names(set(_NAME.findall(text)))
        if not names:
            raise NotVllmsError
        wanted = re.compile(rf"^(?:{'|'.join(map(re.escape, names))})[{{ ].*", re.MULTILINE)
        samples = [sample._replace(name=names[sample.name]) for sample in read_samples(text, wanted)]
        return cls(min(map(float, _STARTED.findall(text)), default=place), samples)

    def total(self, *names: str) -> float:
        return sum(sample.value for sample in self.samples if sample.name in names)


def engines_of(pages: Iterable[tuple[float, Page]]) -> list[EngineHistory]:
    """Told apart by their processes, since a balancer may hand each reading to another replica."""
    engines: dict[tuple[object, ...], EngineHistory] = defaultdict(EngineHistory)
    for time_s, page in pages:
        for sample in page.samples:
            engine = engines[page.process, *map(sample.labels.get, _REPLICA_LABELS)]
            engine.add(sample.name, sample.labels, [(time_s, sample.value)])
            if isinstance(page.process, float):
                engine.alive = (page.process, time_s)
    return list(engines.values())


def _since_start_if_quiet(engines: list[EngineHistory], period: str) -> Reading:
    if sum(engine.requests for engine in engines) >= FEW_REQUESTS:
        return Reading(engines, period)
    for engine in engines:
        engine.since_start = True
    return Reading(engines, "its totals since it started")


def read_pages(paths: Sequence[Path]) -> Reading:
    """A process with several pages counts from its first to its last, and one with a single page since it started."""
    pages = []
    for path in (file for given in paths for file in _pages_in(given)):
        try:
            pages.append(Page.parse(read_text(path), str(path.parent)))
        except ValueError as error:
            cause = (
                "it holds no metric of vLLM's" if isinstance(error, NotVllmsError) else "it is not Prometheus's text"
            )
            raise InputError(f"{path} is not a saved /metrics page: {cause}.") from None
    pages.sort(key=lambda page: page.total("generation_tokens") if isinstance(page.process, float) else 0)
    engines = engines_of(enumerate(pages))
    for engine in engines:
        engine.since_start = len(engine.values(REQUEST_TIME)) == 1
        # A page does not say when it was saved, but it says how long its server worked.
        if isfinite(started := engine.alive[0]):
            total = EngineHistory(series=engine.series, since_start=True)
            engine.alive = (started, started + total.moved("request_decode_time_seconds_sum") / (total.batch or 1))
    if all(engine.since_start for engine in engines):
        return Reading(engines, "its totals since it started")
    return _since_start_if_quiet(engines, f"the traffic between {len(pages)} saved pages")


def _pages_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if (path / DIAGNOSIS_FILE).exists():
        raise InputError(f"{path} is a finished diagnosis. `loadgen report` opens it.")
    files = [file for file in path.rglob("*") if file.is_file() and not file.name.startswith(".")]
    files.sort(key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)))
    if not (pages := [file for file in files if "metrics" in file.name.lower()] or files):
        raise InputError(f"{path} is an empty folder. Give saved /metrics pages.")
    return pages


async def watch(endpoints: Sequence[Endpoint], duration_s: float | None) -> Reading:
    """Without a duration, a server that does nothing is not watched for long."""
    async with AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(Client(endpoint)) for endpoint in endpoints]
        pages = [(time(), await _page_of(client)) for client in clients]
        began, length_s = monotonic(), duration_s or WATCH_S
        worked = False
        while (left_s := began + (length_s if duration_s or worked else IDLE_AFTER_S) - monotonic()) > 0:
            await asyncio.sleep(min(left_s, max(min(1.0, length_s / 20), length_s / MOST_READINGS)))
            read = await asyncio.gather(*map(_page_unless_down, clients))
            for (_, first), page in zip(pages, read, strict=False):
                worked |= bool(
                    page and (page.total(*GAUGES[:2]) or page.total(REQUEST_TIME) != first.total(REQUEST_TIME))
                )
            pages += [(time(), page) for page in read if page]
        reading = _since_start_if_quiet(engines_of(pages), f"{monotonic() - began:,.0f} s of its traffic")
        with suppress(ServerError, InputError):  # its model list may want a key, which its metrics do not
            found = await discover(clients[0])
            reading.server = msgspec.structs.replace(found.server, model=found.weights or found.model)
        return reading


async def _page_of(client: Client) -> Page:
    endpoint = client.endpoint
    where = endpoint.mask(endpoint.metrics_page)
    try:
        return Page.parse(await client.get(endpoint.metrics_page), endpoint.metrics_page)
    except RequestFailure as failure:
        if failure.status is None or failure.kind == "refused":
            raise explain(failure, endpoint) from failure
        raise ServerError(f"Cannot read {where}: {failure.message}. Give the server's own --url.") from failure
    except ValueError:
        raise ServerError(f"{where} holds no metrics of vLLM's. Was it started with --disable-log-stats?") from None


async def _page_unless_down(client: Client) -> Page | None:
    """It may be restarting."""
    with suppress(ServerError):
        return await _page_of(client)
    return None


class _Series(msgspec.Struct):
    metric: dict[str, str]
    values: list[tuple[float, str]]


class _Matrix(msgspec.Struct):
    result: list[_Series]


async def query_prometheus(endpoint: Endpoint, since: str, match: str | None) -> Reading:
    """The busiest hour is found first, and only its samples are fetched: raw, so that restarts count exactly."""
    span_s, selector, end = _seconds(since), _selector(match), time()
    async with Client(endpoint) as client:
        listed = await _ask(client, "label/__name__/values", list[str], start=end - span_s, end=end)
        names = wanted_names(listed)
        load = next((name for name, ours in names.items() if ours == REQUEST_TIME), None)
        period = f"the last {since}"
        if load and span_s > HOUR_S:
            step = max(300, span_s // MOST_POINTS)
            hourly = await _ask(
                client,
                "query_range",
                _Matrix,
                query=f"sum(increase({load}{selector}[1h]))",
                start=end - (span_s - HOUR_S) // step * step,
                end=end,
                step=step,
            )
            end = max(((float(value), at) for each in hourly.result for at, value in each.values), default=(0, end))[1]
            period = (
                f"the busiest hour of {period}, which ended at {datetime.fromtimestamp(end, UTC):%Y-%m-%d %H:%M} UTC"
            )
        engines: dict[tuple[object, ...], EngineHistory] = defaultdict(EngineHistory)
        for name, ours in names.items():
            found = await _ask(client, "query", _Matrix, query=f"{name}{selector}[{min(span_s, HOUR_S)}s]", time=end)
            for series in sorted(found.result, key=lambda series: series.values[0][0]):
                engine = engines[tuple(map(series.metric.get, _REPLICA_LABELS))]
                points = [(at, number) for at, value in series.values if isfinite(number := float(value))]
                engine.add(ours, series.metric, points[-1:] if ours == CACHE_CONFIG else points)
                if ours == REQUEST_TIME:
                    engine.alive = (engine.series[ours][0][0][0], points[-1][0])
    if not engines:
        matching = f" that match {selector}" if match else ""
        raise ServerError(f"{endpoint.mask(endpoint.url)} has no metrics of vLLM's{matching} in the last {since}.")
    return _since_start_if_quiet(list(engines.values()), period)


async def _ask(client: Client, route: str, kind: Any, **parameters: object) -> Any:
    endpoint = client.endpoint
    base = urlsplit(checked_url("--prometheus", endpoint.url))
    path = f"{base.path.rstrip('/').removesuffix('/api/v1')}/api/v1/{route}"
    query = "&".join(filter(None, (base.query, urlencode(parameters))))
    try:
        reply = msgspec.json.decode(
            await client.get(base._replace(path=path, query=query).geturl(), timeout_s=endpoint.timeout),
            type=dict[str, msgspec.Raw],
        )
        if warnings := msgspec.json.decode(reply.get("warnings", b"[]")):
            raise ServerError(f"Prometheus could answer only in part: {endpoint.mask(str(warnings[0]))}")
        return msgspec.json.decode(reply["data"], type=kind)
    except RequestFailure as failure:
        raise ServerError(f"Prometheus at {endpoint.mask(endpoint.url)} did not answer: {failure.message}") from failure
    except (msgspec.DecodeError, KeyError):
        raise ServerError(f"{endpoint.mask(endpoint.url)} does not answer as Prometheus does.") from None


def _seconds(since: str) -> int:
    if not re.fullmatch(r"(\d{1,6}[smhdw])+", since := since.strip().lower()):
        raise InputError("--since takes a length of time, such as 30m, 24h or 7d.")
    seconds = sum(int(count) * _UNITS_S[unit] for count, unit in re.findall(r"(\d+)(\D)", since))
    if not 0 < seconds <= 366 * _UNITS_S["d"]:
        raise InputError(f"--since must be from 1s to 366d, not {since}.")
    return seconds


def _selector(match: str | None) -> str:
    """Only matchers get into a query. A shell takes the quotes off their values, so those may be missing."""
    text = (match or "").strip().removeprefix("{").removesuffix("}")
    if text and not re.fullmatch(rf"{_MATCHER}(?:,{_MATCHER})*", text):
        raise InputError("""--match takes labels as Prometheus does, such as 'namespace="prod",pod=~"qwen-.*"'.""")
    matchers = (
        re.sub(r"^(\w+\s*[=!~]+\s*)([^\s\"'=~].*)", r'\1"\2"', one.strip()) for one in re.findall(_MATCHER, text)
    )
    return f"{{{','.join(matchers)}}}"
