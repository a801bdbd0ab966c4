"""Engines on one clock.

An engine's own clock may lag behind: it catches up when a request reaches it, or by the earliest moment at which it
could finish one. So each engine decodes in long stretches, however many others there are.
"""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count

from loadgen.core.records import RecordSink, Sample
from loadgen.core.shape import Prompt, Segment, tokens_in
from loadgen.sim.engine.batch import Batch, Cost
from loadgen.sim.engine.engine import Engine
from loadgen.sim.engine.request import EngineRequest
from loadgen.sim.timing.frontend import Frontend

SAMPLE_INTERVAL_S = 1.0
WAITING_PENALTY = 6  # in vLLM's balancing: for each waiting request, times the KV usage beyond a half

OnReply = Callable[[EngineRequest, float], None]  # gets the finished request, and when its first token was seen


class EventHeap:
    """Events of one moment happen in the order in which they were set, and engines step after all of them."""

    def __init__(self) -> None:
        self.now_s = 0.0
        self._heap: list[tuple[float, bool, int, Callable[[], None]]] = []
        self._order = count()

    @property
    def next_s(self) -> float:
        return self._heap[0][0] if self._heap else math.inf

    def at(self, time_s: float, event: Callable[[], None], *, last: bool = False) -> None:
        heapq.heappush(self._heap, (time_s, last, next(self._order), event))

    def run_next(self) -> None:
        self.now_s, _, _, event = heapq.heappop(self._heap)
        event()

    def run_until(self, time_s: float) -> None:
        self.at(time_s, lambda: None)  # engines decode no further than the next event
        while self.now_s < time_s:
            self.run_next()


class ServedEngine:
    """An engine with the API server in front of it."""

    def __init__(
        self, engine: Engine, cost: Cost, frontend: Frontend, events: EventHeap, *, jump: bool, alone: bool
    ) -> None:
        self.engine = engine
        self.requests = 0  # sent and not yet answered
        self._frontend = frontend
        self._events = events
        self._jump = jump
        self._least_step_s = 0.0 if alone else sum(cost.price(Batch(1, 1, 1), math.inf)[:2])
        self._on_reply: dict[EngineRequest, OnReply] = {}
        self._alarm = 0  # only the last one that was set counts

    def send(self, prompt: Prompt, output: Segment, on_reply: OnReply) -> None:
        self.requests += 1
        arrival_s = self._frontend.receive(self._events.now_s, tokens_in(prompt))
        self._events.at(arrival_s, partial(self._admit, prompt, output, on_reply))

    def catch_up(self) -> None:
        now_s = self._events.now_s
        while self.engine.busy and self.engine.now_s < now_s:
            self._step(now_s)
        self.engine.idle_until(now_s)

    def _admit(self, prompt: Prompt, output: Segment, on_reply: OnReply) -> None:
        self.catch_up()
        self._on_reply[self.engine.add(prompt, output)] = on_reply
        self._wake_at(self.engine.now_s)

    def _wake_at(self, time_s: float) -> None:
        self._alarm += 1
        self._events.at(time_s, partial(self._work, self._alarm), last=True)

    def _work(self, alarm: int) -> None:
        engine, events = self.engine, self._events
        while alarm == self._alarm and engine.busy:
            if engine.now_s <= events.now_s or engine.now_s < events.next_s:  # a sample may have moved it on
                self._step(events.next_s)
            if engine.now_s >= events.next_s:
                steps = engine.steps_to_next_reply() if self._least_step_s else 0
                self._wake_at(engine.now_s + self._least_step_s * steps)

    def _step(self, until_s: float) -> None:
        for request in self.engine.step(until_s if self._jump else 0.0):
            first_token_s, end_s = self._frontend.deliver(request)
            self._events.at(end_s, partial(self._reply, self._on_reply.pop(request), request, first_token_s))

    def _reply(self, on_reply: OnReply, request: EngineRequest, first_token_s: float) -> None:
        self.requests -= 1
        on_reply(request, first_token_s)


class DataParallelGroup:
    """The engines of one `vllm serve`, balanced as vLLM does: by load alone, without a thought for the cache."""

    def __init__(self, engines: Sequence[ServedEngine]) -> None:
        self.engines = engines
        self._first = 0  # the scan starts one further each time, so that ties favour no engine

    def choose(self) -> int:
        ranks = len(self.engines)
        if ranks == 1:
            return 0
        rank = min(((self._first + offset) % ranks for offset in range(ranks)), key=self._score)
        self._first = (self._first + 1) % ranks
        return rank

    def _score(self, rank: int) -> float:
        served = self.engines[rank]
        scheduler = served.engine.scheduler
        return served.requests + len(scheduler.waiting) * WAITING_PENALTY * max(0, scheduler.cache.pool.usage - 0.5)


class Sampler:
    """Writes the engines' gauges every second, added up as a live run's are. A long pause gets one at each end."""

    def __init__(self, engines: Sequence[ServedEngine], events: EventHeap, sink: RecordSink) -> None:
        self._served = engines
        self._events = events
        self._sink = sink
        self._last = [(0.0, 0.0)] * len(engines)  # each engine's clock and joules
        events.at(SAMPLE_INTERVAL_S, self._sample)

    def _sample(self) -> None:
        for served in self._served:
            served.catch_up()
        engines, events = [served.engine for served in self._served], self._events
        readings = [(engine.now_s, engine.joules) for engine in engines]
        spans = [(now[0] - then[0], now[1] - then[1]) for then, now in zip(self._last, readings, strict=True)]
        if all(seconds for seconds, _ in spans):  # else a step has outlasted the interval
            self._last = readings
            self._sink.add(
                Sample(
                    time_s=events.now_s,
                    kv_usage=sum(engine.scheduler.cache.pool.usage for engine in engines) / len(engines),
                    running=sum(len(engine.scheduler.running) for engine in engines),
                    waiting=sum(len(engine.scheduler.waiting) for engine in engines),
                    preemptions=sum(engine.scheduler.preemptions for engine in engines),
                    watts=sum(joules / seconds for seconds, joules in spans),
                    joules=sum(engine.joules for engine in engines),
                )
            )
        idle = not any(engine.busy for engine in engines)
        events.at(max(events.now_s + SAMPLE_INTERVAL_S, events.next_s if idle else 0), self._sample)


def summed_counters(engines: Sequence[ServedEngine]) -> dict[str, float]:
    total = Counter[str]()
    for served in engines:
        total.update(served.engine.counters())
    return dict(total)
