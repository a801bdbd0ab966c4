"""The energy that the server's cards used, by NVML on this machine and NVIDIA's DCGM exporter on others."""

import asyncio
import os
import re
import socket
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any, NamedTuple, Protocol, TypeVar
from urllib.parse import urlsplit

import numpy as np
import pynvml

from loadgen.core.errors import InputError
from loadgen.core.event_loop import together
from loadgen.live.agent import Clock
from loadgen.live.http.client import Client
from loadgen.live.http.failure import RequestFailure
from loadgen.live.settings import Metering, metrics_page, place_of
from loadgen.live.telemetry.metrics import read_samples

T = TypeVar("T")

IDLE_UTILIZATION = 0.02
IDLE_POWER_RISE = 1.05
MIN_REFRESHES = 5
MOST_READINGS = 100_000
ALL_CARDS = "all"
Handle = Any

_MILLIJOULES = "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION"
_WATTS = "DCGM_FI_DEV_POWER_USAGE"
_UTILIZATION = "DCGM_FI_DEV_GPU_UTIL"
_WANTED_LINE = re.compile(rf"^(?:{_MILLIJOULES}|{_WATTS}|{_UTILIZATION})[{{ ].*", re.MULTILINE)


class NoEnergy(Exception):
    """Energy cannot be measured. The message says why, and how to get it."""


class Reading(NamedTuple):
    """Summed over the metered cards. `joules` is a counter with an arbitrary start."""

    joules: float | None = None
    watts: float | None = None
    utilization: float | None = None  # of the least busy card

    @classmethod
    def of_cards(cls, millijoules: Sequence[float], watts: Sequence[float], percent_busy: Sequence[float]) -> "Reading":
        """Each has a value for every card, or else none."""
        return cls(
            joules=sum(millijoules) / 1000 if millijoules else None,
            watts=sum(watts) if watts else None,
            utilization=min(percent_busy) / 100 if percent_busy else None,
        )


class Meter(Protocol):
    source: str
    card: str | None
    interval_s: float
    refreshes_slowly: bool

    async def read(self) -> Reading:
        """Raises `NoEnergy`."""


class Energy(NamedTuple):
    joules: float
    source: str


class EnergyLog:
    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._readings: list[tuple[float, Reading]] = []
        self._failure: NoEnergy | None = None
        self._seen_busy = False  # a card that has only idled may not be the server's

    @property
    def watts(self) -> float | None:
        return self._readings[-1][1].watts if self._seen_busy and not self._failure else None

    @property
    def joules(self) -> float | None:
        """Used so far, by the card's own counter."""
        if not self._seen_busy or self._failure:
            return None
        first, last = self._readings[0][1].joules, self._readings[-1][1].joules
        return None if first is None or last is None or last < first else last - first

    async def read(self, clock: Clock) -> None:
        try:
            reading = await self._meter.read()
        except NoEnergy as failure:
            self._failure = failure
        else:
            self._failure = None
            self._seen_busy |= reading.utilization is None or reading.utilization >= IDLE_UTILIZATION
            self._readings.append((clock.now(), reading))
            if len(self._readings) > MOST_READINGS:  # a capture runs for days
                del self._readings[1:-1:2]

    async def keep_reading(self, clock: Clock) -> None:
        while True:
            await asyncio.sleep(self._meter.interval_s)
            await self.read(clock)

    def between(self, start_s: float, end_s: float) -> Energy:
        """Raises `NoEnergy`."""
        if not self._readings or self._readings[0][0] > start_s or self._readings[-1][0] < end_s:
            raise self._failure or NoEnergy("The meter could not be read when the run began.")
        times, joules, method = self._cumulative()
        if any(later < earlier for earlier, later in pairwise(joules)):
            raise NoEnergy("The card's energy counter was reset during the run. Run again.")
        source = f"{self._meter.source}, {method}"
        refreshes = [later for earlier, later in pairwise(self._readings) if _differ(earlier[1], later[1])]
        if self._meter.refreshes_slowly and len(refreshes) < len(times) - 1:
            watts = _mean_watts([(time, reading) for time, reading in refreshes if time <= end_s])
            self._require_busy(start_s, end_s)
            return Energy(watts * (end_s - start_s), f"{source}, scaled to the window")
        self._require_busy(start_s, end_s)
        before, after = np.interp([start_s, end_s], times, joules).tolist()
        if after == before:
            raise NoEnergy("The run was shorter than one update of the card's energy counter. Run for longer.")
        return Energy(after - before, source)

    def _cumulative(self) -> tuple[list[float], list[float], str]:
        times = [time for time, _ in self._readings]
        counted = [reading.joules for _, reading in self._readings if reading.joules is not None]
        if len(counted) == len(times):
            return times, counted, "energy counter"
        watts = np.array([reading.watts for _, reading in self._readings if reading.watts is not None])
        if len(watts) < len(times):
            raise NoEnergy("The card reports neither its energy nor its power.")
        return times, [0.0, *np.cumsum(np.diff(times) * (watts[1:] + watts[:-1]) / 2).tolist()], "sampled power"

    def _require_busy(self, start_s: float, end_s: float) -> None:
        """A card that idles under load is not the server's, as when the URL is a tunnel to another host."""
        under_load = [reading for time, reading in self._readings if start_s < time <= end_s] or [self._readings[-1][1]]
        utilization = [reading.utilization for reading in under_load if reading.utilization is not None]
        cure = "Is the URL a tunnel to another host? Pick the server's cards with --gpu, or give its --dcgm-url."
        if utilization and max(utilization) < IDLE_UTILIZATION:
            raise NoEnergy(f"A metered card stayed idle under load, so it is not the server's. {cure}")
        watts = [reading.watts for reading in under_load if reading.watts is not None]
        at_rest = self._readings[0][1].watts
        if not utilization and watts and at_rest and fmean(watts) < IDLE_POWER_RISE * at_rest:
            raise NoEnergy(f"The metered card's power did not rise under load, so it may not be the server's. {cure}")


def _names_card(name: str, index: str, uuid: str) -> bool:
    """As in CUDA_VISIBLE_DEVICES, the start of a UUID will do."""
    start = name.lower().removeprefix("gpu-")
    by_uuid = not name.isdecimal() and bool(start) and uuid.lower().removeprefix("gpu-").startswith(start)
    return name in (index, ALL_CARDS) or by_uuid


def _cards_named(names: Sequence[str], cards: Mapping[str, str]) -> list[str]:
    """The UUIDs that `--gpu` names, given each card's index by its UUID. Raises ValueError."""
    chosen: list[str] = []
    for name in names:
        found = [uuid for uuid, index in cards.items() if _names_card(name, index, uuid)]
        if not found:
            raise ValueError(f"there is no card {name}")
        if len(found) > 1 and not name.isdecimal() and name != ALL_CARDS:
            raise ValueError(f"{len(found)} cards have a UUID that starts with {name}")
        chosen += found
    return list(dict.fromkeys(chosen))


def _differ(earlier: Reading, later: Reading) -> bool:
    return earlier.watts != later.watts if later.joules is None else earlier.joules != later.joules


def _mean_watts(refreshes: list[tuple[float, Reading]]) -> float:
    """An exporter repeats its last values between refreshes, so only the moments when they changed say anything."""
    if len(refreshes) < MIN_REFRESHES:
        raise NoEnergy(
            f"The run was too short: the exporter refreshed fewer than {MIN_REFRESHES} times in it. Run for longer, "
            "or start the exporter with a shorter --collect-interval."
        )
    (first_s, first), (last_s, last) = refreshes[0], refreshes[-1]
    if first.joules is not None and last.joules is not None:
        return (last.joules - first.joules) / (last_s - first_s)
    return fmean(reading.watts for _, reading in refreshes if reading.watts is not None)


async def open_meters(clients: Sequence[Client], metering: Metering) -> list[Meter]:
    """Raises `NoEnergy`."""
    urls = [client.endpoint.api("") for client in clients]
    hosts, exporters = len({place_of(url).host for url in urls}), metering.exporters
    if 0 < len(exporters) < hosts:
        raise NoEnergy(
            f"The replicas have {hosts} host names, and --dcgm-url names only {len(exporters)}. Give it for each host "
            "name, even where two are one machine: no card is counted twice."
        )
    if exporters:
        return await dcgm_meters(clients[0], exporters, metering.cards)
    if all(map(is_this_machine, urls)):
        meter = NvmlMeter(metering.cards)
        await meter.read()
        return [meter]
    if len(urls) == 1:
        raise NoEnergy("The server is on another machine. Run loadgen there, or give --dcgm-url.")
    raise NoEnergy("A replica is on another machine. Give --dcgm-url for each machine.")


class NvmlMeter:
    source = "NVML"
    interval_s = 0.25
    refreshes_slowly = False

    def __init__(self, gpus: Sequence[str]) -> None:
        try:
            pynvml.nvmlInit()
            self._handles = _servers_cards(gpus)
            self.card: str | None = pynvml.nvmlDeviceGetName(self._handles[0])
        except pynvml.NVMLError as error:
            raise NoEnergy(f"NVML finds no card here ({error}). For a card elsewhere, give --dcgm-url.") from error

    async def read(self) -> Reading:
        return await asyncio.to_thread(self._read)

    def _read(self) -> Reading:
        millijoules = _each(pynvml.nvmlDeviceGetTotalEnergyConsumption, self._handles)
        milliwatts = _each(pynvml.nvmlDeviceGetPowerUsage, self._handles)
        rates = _each(pynvml.nvmlDeviceGetUtilizationRates, self._handles)
        if not millijoules and not milliwatts:
            raise NoEnergy("The card reports neither its energy nor its power.")
        return Reading.of_cards(millijoules, [each / 1000 for each in milliwatts], [rate.gpu for rate in rates])


def _servers_cards(gpus: Sequence[str]) -> list[Handle]:
    """Those that --gpu or CUDA_VISIBLE_DEVICES names, or the only card, or the only one that runs anything."""
    cards = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    names = gpus or os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(",", " ").split()
    if any(name.startswith("MIG-") for name in names):
        raise NoEnergy("A MIG slice has no meter of its own. To count its whole card, name that card with --gpu.")
    if not names:
        in_use = [card for card in cards if _each(pynvml.nvmlDeviceGetComputeRunningProcesses, [card]) != [[]]]
        if len(cards) != 1 and len(in_use) != 1:
            raise NoEnergy(f"This machine has {len(cards)} cards. Name the server's with --gpu.")
        return in_use or cards
    by_uuid = {pynvml.nvmlDeviceGetUUID(card): card for card in cards}
    try:
        return [by_uuid[uuid] for uuid in _cards_named(names, {uuid: str(n) for n, uuid in enumerate(by_uuid)})]
    except ValueError as error:
        if gpus:
            raise InputError(f"--gpu {','.join(gpus)}: {error}. `nvidia-smi -L` lists indices and UUIDs.") from error
        raise NoEnergy(f"CUDA_VISIBLE_DEVICES does not help: {error}. Name the server's cards with --gpu.") from error


def is_this_machine(url: str) -> bool:
    """Only an address of this machine's own can be bound."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(urlsplit(url).hostname, 0, type=socket.SOCK_STREAM)[0]
        with socket.socket(family, kind) as probe:
            probe.bind(address)
    except OSError:
        return False
    return True


def _each(query: Callable[[Handle], T], handles: Sequence[Handle]) -> list[T]:
    """Empty where any card cannot answer."""
    try:
        return [query(handle) for handle in handles]
    except pynvml.NVMLError:
        return []


def used_gpu_memory() -> list[int]:
    """In bytes, for each card. Empty where NVML cannot tell."""
    try:
        pynvml.nvmlInit()
        cards = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return [pynvml.nvmlDeviceGetMemoryInfo(card).used for card in cards]
    except pynvml.NVMLError:
        return []


class _ExportedCard:
    def __init__(self) -> None:
        self.labels: dict[str, str] = {}
        self.values: dict[str, float] = {}


class DcgmMeter:
    source = "DCGM"
    interval_s = 0.5
    refreshes_slowly = True

    def __init__(self, client: Client, url: str, uuids: Sequence[str], card: str | None) -> None:
        self.card = card
        self._client = client
        self._url = url
        self._uuids = uuids

    async def read(self) -> Reading:
        cards = await _read_cards(self._client, self._url)

        def of_all_cards(name: str) -> list[float]:
            values = [cards[uuid].values[name] for uuid in self._uuids if name in cards[uuid].values]
            return values if len(values) == len(self._uuids) else []

        return Reading.of_cards(*map(of_all_cards, (_MILLIJOULES, _WATTS, _UTILIZATION)))


async def dcgm_meters(client: Client, exporters: Sequence[str], gpus: Sequence[str]) -> list[Meter]:
    """An index in `gpus` means that card of every machine. A card that two exporters show belongs to the first."""
    pages = await together(_read_cards(client, url) for url in exporters)
    indices = {uuid: card.labels.get("gpu", "") for page in pages for uuid, card in page.items()}
    if not gpus and any(len(page) > 1 or "GPU_I_ID" in card.labels for page in pages for card in page.values()):
        raise NoEnergy(
            "--dcgm-url shows several cards or MIG slices, and others may use some of them. Name the server's cards "
            "with --gpu, or give --gpu all."
        )
    try:
        wanted = set(_cards_named(gpus, indices) if gpus else indices)
    except ValueError as error:
        raise InputError(f"--gpu {','.join(gpus)}: at --dcgm-url, {error}.") from error
    meters: list[Meter] = []
    for url, page in zip(exporters, pages, strict=True):
        if own := sorted(wanted & page.keys()):
            meters.append(DcgmMeter(client, url, own, page[own[0]].labels.get("modelName")))
            wanted -= set(own)
    return meters


async def _read_cards(client: Client, url: str) -> dict[str, _ExportedCard]:
    """By UUID, since the exporter repeats a card's figures for each of its MIG slices."""
    shown = client.endpoint.mask(url)
    try:
        samples = list(read_samples(await client.get(metrics_page("--dcgm-url", url)), _WANTED_LINE))
    except (RequestFailure, ValueError) as error:
        raise NoEnergy(f"--dcgm-url {shown} cannot be read: {error}") from error
    if not samples:
        raise NoEnergy(f"--dcgm-url {shown} exports neither {_MILLIJOULES} nor {_WATTS}.")
    cards: dict[str, _ExportedCard] = defaultdict(_ExportedCard)
    for name, labels, value, *_ in samples:
        card = cards[labels.get("UUID") or f"{labels.get('gpu')} at {shown}"]
        card.labels, card.values[name] = labels, value
    return cards
