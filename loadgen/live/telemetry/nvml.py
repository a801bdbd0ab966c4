"""This machine's cards, through NVIDIA's management library."""

import asyncio
import os
import socket
from collections.abc import Callable, Sequence
from typing import Any, TypeVar
from urllib.parse import urlsplit

import pynvml

from loadgen.core.errors import InputError
from loadgen.live.telemetry.energy import NoEnergy, Reading, cards_named

T = TypeVar("T")
Handle = Any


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
