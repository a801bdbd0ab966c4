"""The meters of the replicas' cards: NVML on this machine, and NVIDIA's DCGM exporter on others."""

import asyncio
import os
import re
import socket
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar
from urllib.parse import urlsplit

import pynvml

from loadgen.core.errors import InputError
from loadgen.live.concurrency import together
from loadgen.live.http.client import Client
from loadgen.live.http.failure import RequestFailure
from loadgen.live.settings import Metering, metrics_page, place_of
from loadgen.live.telemetry.energy import Meter, NoEnergy, Reading, cards_named
from loadgen.live.telemetry.metrics import read_samples

T = TypeVar("T")
Handle = Any

_MILLIJOULES = "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION"
_WATTS = "DCGM_FI_DEV_POWER_USAGE"
_UTILIZATION = "DCGM_FI_DEV_GPU_UTIL"
_WANTED_LINE = re.compile(rf"^(?:{_MILLIJOULES}|{_WATTS}|{_UTILIZATION})[{{ ].*", re.MULTILINE)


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
        return [by_uuid[uuid] for uuid in cards_named(names, {uuid: str(n) for n, uuid in enumerate(by_uuid)})]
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
        wanted = set(cards_named(gpus, indices) if gpus else indices)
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
