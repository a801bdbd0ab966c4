"""The engine, held to the wall clock. Times are simulated seconds, which pass `speed` times as fast as real ones."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from time import perf_counter

from loadgen.core.shape import Prompt, Segment
from loadgen.sim.engine.engine import Engine, SchedulerStuck
from loadgen.sim.engine.request import EngineRequest

MAX_LAG_S = 0.02  # real seconds: a late timer is made up for, but a longer delay is not turned into a burst


class Generation:
    """One request, and its output as far as the clock has come."""

    def __init__(self, request: EngineRequest) -> None:
        self.request = request
        self.shown = 0
        self.failure: SchedulerStuck | None = None
        self.changed = asyncio.Event()

    async def __aiter__(self) -> AsyncIterator[int]:
        """The count of tokens, whenever it has grown. A slow reader gets several at once."""
        seen = 0
        while self.request.prompt_tokens + seen < self.request.stop:
            await self.changed.wait()
            self.changed.clear()
            if self.failure:
                raise self.failure
            seen = self.shown
            yield seen


class RealTimeEngine:
    def __init__(self, engine: Engine, speed: float, origin: float) -> None:
        """`origin` is the `perf_counter` at which simulated time starts."""
        self.engine = engine
        self.on_output: Callable[[int], None] = lambda tokens: (
            None
        )  # of a step: its output and the prompts that it ended
        self._speed = speed
        self._origin = origin
        self._generations: set[Generation] = set()
        self._has_work = asyncio.Event()

    @property
    def requests(self) -> int:
        return len(self._generations)

    def now(self) -> float:
        return (perf_counter() - self._origin) * self._speed

    def joules(self) -> float:
        if not self.engine.busy:
            self.engine.idle_until(self.now())
        return self.engine.joules

    async def sleep_until(self, time_s: float) -> None:
        await asyncio.sleep(max(0.0, time_s - self.now()) / self._speed)

    @contextmanager
    def generate(self, prompt: Prompt, output: Segment, max_tokens: int) -> Iterator[Generation]:
        """Leaving early, as when the client has gone, frees the request's blocks."""
        if not self.engine.busy:
            self.engine.idle_until(self.now())
        generation = Generation(self.engine.add(prompt, output, max_tokens))
        self._generations.add(generation)
        self._has_work.set()
        try:
            yield generation
        finally:
            self._generations.remove(generation)
            self.engine.abort(generation.request)

    async def run(self) -> None:
        while True:
            await self._has_work.wait()
            while self.engine.busy:
                await self._step()
            self._has_work.clear()

    async def _step(self) -> None:
        self.engine.idle_until(self.now() - MAX_LAG_S * self._speed)
        try:
            self.engine.step()
        except SchedulerStuck as error:
            for generation in self._generations:
                self.engine.abort(generation.request)
                generation.failure = error
                generation.changed.set()
            return
        await self.sleep_until(self.engine.now_s)
        tokens = 0
        for generation in self._generations:
            request = generation.request
            if request.output_tokens > generation.shown:
                prefilled = 0 if generation.shown else request.prompt_tokens - (request.cached_tokens or 0)
                tokens += prefilled + request.output_tokens - generation.shown
                generation.shown = request.output_tokens
                generation.changed.set()
        if tokens:
            self.on_output(tokens)
