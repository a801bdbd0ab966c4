"""This machine's cards, through NVIDIA's management library."""

import asyncio
import os
import socket
from collections.abc import Callable, Sequence
from typing import Any, TypeVar
from urllib.parse import urlsplit

import pynvml

from loadgen.core.errors import InputError
from loadgen.live.telemetry.energy import NoEnergy, Reading

T = TypeVar("T")
Handle = Any


class NvmlMeter:
    source = "NVML"
    interval_s = 0.25
    refreshes_slowly = False

    def __init__(self, gpus: Sequence[str]) -> None:
        self.warnings: list[str] = []
        try:
            pynvml.nvmlInit()
            handles = self._named(gpus) if gpus else self._likely()
            self._handles = list({pynvml.nvmlDeviceGetUUID(handle): handle for handle in handles}.values())
            self.card: str | None = pynvml.nvmlDeviceGetName(self._handles[0])
        except pynvml.NVMLError as error:
            raise NoEnergy(f"NVML finds no card here ({error}). For a card elsewhere, give --dcgm-url.") from error
        if _each(pynvml.nvmlDeviceGetTotalEnergyConsumption, self._handles) is None:
            self.warnings.append("This card has no energy counter, so its energy is integrated from sampled power.")

    async def read(self) -> Reading:
        return await asyncio.to_thread(self._read)

    def _read(self) -> Reading:
        millijoules = _each(pynvml.nvmlDeviceGetTotalEnergyConsumption, self._handles)
        milliwatts = _each(pynvml.nvmlDeviceGetPowerUsage, self._handles)
        rates = _each(pynvml.nvmlDeviceGetUtilizationRates, self._handles)
        if not millijoules and not milliwatts:
            raise NoEnergy("The card reports neither its energy nor its power.")
        return Reading(
            joules=sum(millijoules) / 1000 if millijoules else None,
            watts=sum(milliwatts) / 1000 if milliwatts else None,
            utilization=min(rate.gpu for rate in rates) / 100 if rates else None,
        )

    def _named(self, gpus: Sequence[str]) -> list[Handle]:
        try:
            return [self._handle(name) for name in gpus]
        except pynvml.NVMLError as error:
            raise InputError(f"--gpu {','.join(gpus)}: {error}. `nvidia-smi -L` lists indices and UUIDs.") from error

    def _likely(self) -> list[Handle]:
        """The cards that CUDA_VISIBLE_DEVICES names, or the only card, or the only one that runs anything."""
        if visible := os.environ.get("CUDA_VISIBLE_DEVICES", "").strip():
            return [self._handle(name.strip()) for name in visible.split(",")]
        cards = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        if len(cards) == 1:
            return cards
        in_use = [card for card in cards if _each(pynvml.nvmlDeviceGetComputeRunningProcesses, [card]) != [[]]]
        if len(in_use) != 1:
            raise NoEnergy(f"This machine has {len(cards)} cards. Name the server's with --gpu.")
        return in_use

    def _handle(self, name: str) -> Handle:
        if name.isdecimal():
            return pynvml.nvmlDeviceGetHandleByIndex(int(name))
        handle = pynvml.nvmlDeviceGetHandleByUUID(name)
        if not name.startswith("MIG-"):
            return handle
        self.warnings.append("A MIG slice has no meter of its own: the energy is the whole card's.")
        return pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle)


def is_this_machine(url: str) -> bool:
    """Only an address of this machine's own can be bound."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(urlsplit(url).hostname, 0, type=socket.SOCK_STREAM)[0]
        with socket.socket(family, kind) as probe:
            probe.bind(address)
    except OSError:
        return False
    return True


def _each(query: Callable[[Handle], T], handles: Sequence[Handle]) -> list[T] | None:
    try:
        return [query(handle) for handle in handles]
    except pynvml.NVMLError:
        return None


def used_gpu_memory() -> list[int]:
    """In bytes, for each card. Empty where NVML cannot tell."""
    try:
        pynvml.nvmlInit()
        cards = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return [pynvml.nvmlDeviceGetMemoryInfo(card).used for card in cards]
    except pynvml.NVMLError:
        return []
