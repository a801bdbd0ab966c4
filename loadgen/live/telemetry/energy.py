"""The energy that the server's cards used over a window, from whichever meter there is."""

import asyncio
from collections.abc import Mapping, Sequence
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple, Protocol

import numpy as np

from loadgen.live.agent import Clock

IDLE_UTILIZATION = 0.02
IDLE_POWER_RISE = 1.05
MIN_REFRESHES = 5
MOST_READINGS = 100_000
ALL_CARDS = "all"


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


def cards_named(names: Sequence[str], cards: Mapping[str, str]) -> list[str]:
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
