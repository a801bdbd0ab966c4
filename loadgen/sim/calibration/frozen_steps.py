"""A simulated run with its steps frozen, so that it can be priced again under other terms, all steps at once.

That is far quicker than simulating, and smooth: in a thrashing cache the least change in timing gives other steps, and
a fit would see noise for a slope.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean
from typing import NamedTuple, Self

import numpy as np
from msgspec.structs import astuple
from numpy.typing import NDArray

from loadgen.core.records import Run, RunInfo, StepRecord
from loadgen.core.shape import TaskShape
from loadgen.sim.engine.batch import EMPTY, Batch, Cost, Price
from loadgen.sim.engine.request import EngineRequest
from loadgen.sim.simulation import Simulation
from loadgen.sim.timing.cost import StepCost, StepTimes, UnitCosts, power_share, step_seconds
from loadgen.sim.timing.frontend import Frontend, request_seconds
from loadgen.sim.timing.profile import Coverage
from loadgen.sim.timing.terms import Terms
from loadgen.sim.timing.work import FixedWork, Work

Floats = NDArray[np.float64]

BACKLOG_MEMORY = 3  # stretches: a backlog never outgrows one step, so it soon forgets its past


class Timing(NamedTuple):
    """Of a run, measured or simulated. The arrays have an entry a request."""

    wall_s: float
    joules: float | None
    latency_s: float  # the mean
    ttft_s: Floats
    token_s: Floats  # for each token after the first, of the requests that have any

    @classmethod
    def of(cls, steps: Sequence[StepRecord], wall_s: float, joules: float | None) -> Self:
        streamed = [(s.ttft_s, s.latency_s, s.output_tokens or 1) for s in steps if s.ttft_s is not None]
        ttft_s, latency_s, tokens = np.array(streamed).reshape(-1, 3).T
        mean_s = fmean(step.latency_s for step in steps)
        return cls(wall_s, joules or None, mean_s, ttft_s, _per_token(latency_s - ttft_s, tokens - 1))


class _Recorder(StepCost):
    """Notes each step, and where among the steps each request ended."""

    def __init__(self, simulation: Simulation, terms: Terms) -> None:
        super().__init__(simulation.server, terms)
        self.batches: list[Batch] = []
        self.follows: list[bool] = []  # for each step: it was planned while another ran
        self._running = False
        self.busy_s = [0.0]
        self.read_s = 0.0  # when the engine next reads an output, on a clock that stops while it idles
        self.replies: list[tuple[float, int]] = []  # that clock at each request's end, and the streams then open

    def price(self, batch: Batch, backlog_s: float) -> Price:
        late_s, rest_s, watts = super().price(batch, backlog_s)
        self.holds_until = 0  # every step is recorded
        launched_s = self.busy_s[-1] + late_s
        self.read_s = launched_s + rest_s * self.work_counter.fixed.synchronous
        if batch != EMPTY:
            self.batches.append(batch)
            self.follows.append(self._running and not self.work_counter.fixed.synchronous)
            self.busy_s.append(launched_s + rest_s)
        self._running = batch != EMPTY
        return late_s, rest_s, watts


class _RecordingFrontend(Frontend):
    def __init__(self, recorder: Cost, seed: int, terms: Terms) -> None:
        super().__init__(recorder, seed, terms)
        assert isinstance(recorder, _Recorder)
        self._recorder = recorder

    def deliver(self, request: EngineRequest) -> tuple[float, float]:
        self._recorder.replies.append((self._recorder.read_s, self.streams))
        return super().deliver(request)


@dataclass(frozen=True)
class FrozenSteps:
    """The steps of a simulation under several seeds, one after another. Like steps in a row make a stretch."""

    simulated: Timing  # under the terms that it was recorded with
    seeds: int
    fixed: FixedWork
    work: Work[Floats]  # of each stretch's middle step
    follows: NDArray[np.bool_]  # whether each stretch is planned while the last one runs
    edges: Floats  # how many steps lie before each stretch, and after the last
    marks: Floats  # for each request, how many steps lay before its arrival, its first token and its end
    prompt_tokens: Floats
    later_tokens: Floats
    streams: Floats
    idle_s: float  # with agents away at their tools
    exposed: float  # the share of the API server's work during which the engine idled too
    limit_watts: float
    coverage: Coverage

    @classmethod
    def record(cls, simulation: Simulation, terms: Terms, tasks: Sequence[TaskShape], seeds: int) -> Self:
        recorder, run = _Recorder(simulation, terms), Run(info=RunInfo(source="simulated", agents=simulation.agents))
        totals = [simulation.drive(tasks, recorder, run, seed, _RecordingFrontend) for seed in range(seeds)]
        wall_s, joules = sum(each.wall_s for each in totals), sum(each.joules for each in totals)
        steps, busy_s = [step for step in run.steps if not step.failed], np.array(recorder.busy_s)
        sizes = [(step.prompt_tokens, step.output_tokens, step.ttft_s, step.latency_s) for step in steps]
        prompt_tokens, output_tokens, ttft_s, latency_s = np.array(sizes, float).T
        end_s, streams = np.array(recorder.replies).T

        # The engine never idles while it holds a request, so a request's times can be counted back from its end.
        frontend_s = request_seconds(prompt_tokens, terms) + streams * terms.chunk_s
        moments = np.array([end_s - latency_s + frontend_s, end_s - latency_s + ttft_s, end_s])
        idle_s = max(0.0, wall_s - busy_s[-1])
        exposed = min(1.0, idle_s / frontend_s.sum())

        stretches = [list(batches) for _, batches in groupby(recorder.batches, key=_likeness)]
        middles = [astuple(recorder.work_counter.work(batches[len(batches) // 2])) for batches in stretches]
        edges = np.cumsum([0, *map(len, stretches)])
        return cls(
            simulated=Timing.of(steps, wall_s / seeds, joules / seeds),
            seeds=seeds,
            fixed=recorder.work_counter.fixed,
            work=Work(*np.array(middles, float).T.copy()),
            follows=np.array(recorder.follows)[edges[:-1]],
            edges=edges.astype(float),
            marks=np.interp(moments, busy_s, np.arange(len(busy_s))),
            prompt_tokens=prompt_tokens,
            later_tokens=output_tokens - 1,
            streams=streams,
            idle_s=idle_s - exposed * frontend_s.sum(),
            exposed=exposed,
            limit_watts=recorder.limit_watts,
            coverage=Coverage.of(simulation.server, recorder, run),
        )

    def timing(self, terms: Terms) -> Timing:
        times, steps = UnitCosts(self.fixed, terms).times(self.work), np.diff(self.edges)
        stretch_s = self._stretch_seconds(times, steps)
        busy_s = np.concatenate([[0], stretch_s.cumsum()])
        arrival_s, first_token_s, end_s = np.interp(self.marks, self.edges, busy_s)
        frontend_s = request_seconds(self.prompt_tokens, terms) + self.streams * terms.chunk_s
        idle_s = self.idle_s + self.exposed * frontend_s.sum()
        energy = stretch_s @ power_share(times, terms, stretch_s / steps) + idle_s * terms.idle_power
        return Timing(
            wall_s=float(busy_s[-1] + idle_s) / self.seeds,
            joules=float(energy) * self.limit_watts / self.seeds,
            latency_s=float((end_s - arrival_s + frontend_s).mean()),
            ttft_s=first_token_s - arrival_s + frontend_s,
            token_s=_per_token(end_s - first_token_s, self.later_tokens),
        )

    def _stretch_seconds(self, times: StepTimes[Floats], steps: Floats) -> Floats:
        """A stretch's first step finds the backlog that the last stretch left, and its others that of their like."""
        left_s = own_left_s = np.zeros_like(steps)
        for _ in range(BACKLOG_MEMORY):
            late_s, first_s = step_seconds(times, np.append(0, left_s[:-1]) * self.follows)
            later_late_s, later_s = step_seconds(times, own_left_s * (not self.fixed.synchronous))
            own_left_s = later_s - later_late_s
            left_s = np.where(steps > 1, own_left_s, first_s - late_s)
        seconds: Floats = first_s + (steps - 1) * later_s
        return seconds


def _per_token(decode_s: Floats, later_tokens: Floats) -> Floats:
    return decode_s[later_tokens > 0] / later_tokens[later_tokens > 0]


def _likeness(batch: Batch) -> object:
    """A prefill is like no other step, since its time depends on the backlog that it finds."""
    return object() if batch.prefill_requests else (batch.decode_requests, batch.decode_tokens)
