"""What is watched beside the agents: the replicas' metrics, the cards' energy and the client's own lag."""

import asyncio
from collections.abc import Awaitable, Sequence
from contextlib import suppress

from loadgen.core.event_loop import together
from loadgen.core.records import RecordSink, RunInfo, Sample, Window, known_sum
from loadgen.core.vllm import counters
from loadgen.core.warnings import Caveat, Kind
from loadgen.live.agent import Clock
from loadgen.live.http.client import Client
from loadgen.live.http.failure import RequestFailure
from loadgen.live.settings import place_of
from loadgen.live.telemetry.energy import EnergyLog, Meter, NoEnergy
from loadgen.live.telemetry.lag import LoopLag
from loadgen.live.telemetry.metrics import SIMULATED_JOULES, CounterWindow, Scrape

SAMPLE_INTERVAL_S = 1.0
SETTLE_S = 0.1
SETTLE_TRIES = 5
LAST_READINGS_S = 2.0  # how long a run that did not finish waits for each


async def scrape(client: Client) -> Scrape | None:
    """None where the page cannot be read or is not vLLM's."""
    try:
        page = Scrape.parse(await client.get(client.endpoint.metrics_page))
    except (RequestFailure, ValueError):
        return None
    return page if page.totals or page.gauges or page.cache_configs else None


class _Page:
    """One metrics page, and the replicas that it speaks for."""

    def __init__(self) -> None:
        self.clients: list[Client] = []
        self._latest: Scrape | None = None

    async def read(self) -> Scrape | None:
        page = await scrape(self.clients[0])
        if page and self._latest and _engine_moved(self._latest, page):
            for client in self.clients:
                client.pulse.beat = True
        self._latest = page or self._latest
        return page


class Monitor:
    def __init__(self, clients: Sequence[Client], meters: Sequence[Meter], sink: RecordSink) -> None:
        pages: dict[object, _Page] = {}
        for client in clients:
            pages.setdefault(place_of(client.endpoint.metrics_page), _Page()).clients.append(client)
        self._pages = list(pages.values())
        self._sink = sink
        self._energy = [EnergyLog(meter) for meter in meters]
        self.lag = LoopLag()
        self._counters: CounterWindow | None = None

    async def begin(self) -> Clock:
        """Take the opening readings, and start the run's clock."""
        first = await self._settled_scrape()
        self._counters = CounterWindow(first) if first else None
        self._clock = Clock()
        await together(log.read(self._clock) for log in self._energy)
        return self._clock

    async def watch(self) -> None:
        energy = (log.keep_reading(self._clock) for log in self._energy)
        await together([self._keep_sampling(), self.lag.keep_measuring(), *energy])

    async def count_during(self, window: Window, period: Awaitable[None]) -> None:
        """Enter how far the counters moved in the window, which the period holds with a little to spare."""
        began_s = self._clock.now()
        first, _ = await asyncio.gather(self._scrape(), period)
        if first and (last := await self._scrape()):
            (counted := CounterWindow(first)).add(last)
            share = ((window.end_s or 0) - (window.start_s or 0)) / (self._clock.now() - began_s)
            window.counters = None if counted.was_reset else {name: n * share for name, n in counted.moved().items()}

    async def end(self, info: RunInfo, window: tuple[float, float] | None) -> None:
        """Take the closing readings, and enter all that was measured in `info`."""
        patience_s = None if info.status == "finished" else LAST_READINGS_S
        if self._energy and window:
            try:
                await asyncio.wait_for(self._enter_energy(info, *window), patience_s)
            except TimeoutError:
                info.why_no_energy = "The meter did not answer when the run ended."
        if self._counters:
            last = None
            with suppress(TimeoutError):
                last = await asyncio.wait_for(self._settled_scrape(), patience_s)
            self._enter_counters(info, self._counters, last)

    async def _enter_energy(self, info: RunInfo, start_s: float, end_s: float) -> None:
        await self._clock.wait_until(end_s)  # another machine's clock may be a little ahead
        await together(log.read(self._clock) for log in self._energy)
        try:
            parts = [log.between(start_s, end_s) for log in self._energy]
        except NoEnergy as reason:
            info.why_no_energy = str(reason)
            return
        info.joules = sum(part.joules for part in parts)
        info.energy_source = "; ".join(dict.fromkeys(part.source for part in parts))

    def _enter_counters(self, info: RunInfo, window: CounterWindow, last: Scrape | None) -> None:
        unknown = "so preemptions, hit rate and draft acceptance are unknown"
        if last is None:
            cause = "The server no longer answered" if info.status == "failed" else "The metrics could not be read"
            info.warnings.append(Caveat(Kind.NO_METRICS, f"{cause} when the run ended, {unknown}."))
            return
        window.add(last)
        if window.was_reset:
            info.warnings.append(
                Caveat(
                    Kind.NO_METRICS, f"A counter was reset during the run, as by a restart, {unknown}.", "Run again."
                )
            )
            return
        info.counters, info.missing_counters = window.moved(), window.missing()
        if missing := " or ".join(info.missing_counters):
            info.warnings.append(
                Caveat(Kind.NO_METRICS, f"The server exports no {missing}, so the figures from that are unknown.")
            )
        measured = info.window.counters if info.window else info.counters
        if info.source == "simulated" and (joules := (measured or {}).get(SIMULATED_JOULES)):
            info.joules, info.energy_source = joules, "simulated"

    async def _scrape(self) -> Scrape | None:
        """All replicas, as the engines of one server. A sum with one of them missing is unknown."""
        pages = await together(page.read() for page in self._pages)
        if not all(pages):
            return None
        whole = Scrape()
        for number, page in enumerate(filter(None, pages)):
            whole.totals |= {(name, (*labels, ("engine", str(number)))): n for (name, labels), n in page.totals.items()}
            for name, values in page.gauges.items():
                whole.gauges[name] += values
        return whole

    async def _settled_scrape(self) -> Scrape | None:
        """The counters can trail the last reply by a moment, so read until two readings agree."""
        page = await self._scrape()
        for _ in range(SETTLE_TRIES if page else 0):
            await asyncio.sleep(SETTLE_S)
            earlier, page = page, await self._scrape()
            if not page or not earlier or page.total(counters.OUTPUT_TOKENS) == earlier.total(counters.OUTPUT_TOKENS):
                break
        return page

    async def _keep_sampling(self) -> None:
        while self._counters or self._energy:
            await asyncio.sleep(SAMPLE_INTERVAL_S)
            sample = Sample(
                time_s=self._clock.now(),
                watts=known_sum(log.watts for log in self._energy),
                joules=known_sum(log.joules for log in self._energy),
            )
            if self._counters and (page := await self._scrape()):
                self._counters.add(page)
                sample.kv_usage, sample.running, sample.waiting = page.kv_usage, page.running, page.waiting
                sample.preemptions = self._counters.moved_total(counters.PREEMPTIONS)
                if not self._energy:
                    sample.joules = self._counters.moved_total(SIMULATED_JOULES) or None
            self._sink.add(sample)


def _engine_moved(before: Scrape, after: Scrape) -> bool:
    """A long prefill, or a tool call that a parser holds back, streams nothing although the engine works."""
    tokens = counters.OUTPUT_TOKENS
    return before.kv_usage != after.kv_usage or before.total(tokens) != after.total(tokens)
