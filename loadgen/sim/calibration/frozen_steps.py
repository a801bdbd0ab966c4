"""A simulated run with its steps frozen, so that it can be priced again under other terms.

A thrashing cache is chaotic: the least change in timing gives other steps, and a fit would see noise for a slope.
"""

from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np
from msgspec.structs import astuple
from numpy.typing import NDArray

from loadgen.core.records import Record, Run, RunInfo, StepRecord
from loadgen.core.shape import TaskShape
from loadgen.sim.engine.batch import EMPTY, Batch, Price
from loadgen.sim.simulation import Simulation
from loadgen.sim.timing.cost import (
    HOST_SHARPNESS,
    Demand,
    StepCost,
    Terms,
    Work,
    demand_of,
    power_share,
    request_size,
    step_seconds,
)
from loadgen.sim.timing.profile import Coverage

Floats = NDArray[np.float64]

BACKLOG_MEMORY = 3  # stretches: a backlog never outgrows one step, so it soon forgets its past


class Timing(NamedTuple):
    """Of a run, measured or simulated. The arrays have an entry a request."""

    wall_s: float
    joules: float | None
    ttft_s: Floats
    token_s: Floats  # for each token after the first, of the requests that have any


class _Recorder(StepCost):
    """Both the cost and the sink of a simulation: it notes each step, and where among them each request ended."""

    def __init__(self, simulation: Simulation, terms: Terms) -> None:
        super().__init__(simulation.server, terms)
        self.run = Run(info=RunInfo(source="simulated", agents=simulation.agents))
        self.batches: list[Batch] = []
        self.follows: list[bool] = []  # for each step: it was planned while another ran
        self.busy_s = [0.0]
        self.ends_s: list[float] = []
        self._read_s = 0.0  # when the engine next reads an output, on a clock that stops while it idles

    def price(self, batch: Batch, backlog_s: float) -> Price:
        late_s, rest_s, watts = super().price(batch, backlog_s)
        launched_s = self.busy_s[-1] + late_s
        self._read_s = launched_s if self._server.engine.async_scheduling else launched_s + rest_s
        if batch != EMPTY:
            self.batches.append(batch)
            self.follows.append(backlog_s > 0)
            self.busy_s.append(launched_s + rest_s)
        return late_s, rest_s, watts

    def add(self, record: Record) -> None:
        if isinstance(record, StepRecord) and not record.failed:
            self.run.add(record)
            self.ends_s.append(self._read_s)


@dataclass(frozen=True)
class FrozenSteps:
    """The steps of a simulation under several seeds, one after another. Like steps in a row make a stretch."""

    seeds: int
    work: Work[Floats]  # an entry for each kind of step
    kinds: NDArray[np.intp]  # of each stretch
    follows: NDArray[np.bool_]  # whether each stretch is planned while the last one runs
    edges: Floats  # how many steps lie before each stretch, and after the last
    marks: Floats  # for each request, how many steps lay before its arrival, its first token and its end
    request_sizes: Floats
    later_tokens: Floats
    idle_s: float  # with agents away at their tools
    idle_requests: float  # with a request on its way, in units of `request_s`
    limit_watts: float
    coverage: Coverage

    @classmethod
    def record(cls, simulation: Simulation, terms: Terms, tasks: list[TaskShape], seeds: int) -> Self:
        recorder = _Recorder(simulation, terms)
        wall_s = sum(simulation.drive(tasks, recorder, recorder, seed, jump=False).wall_s for seed in range(seeds))
        steps, busy_s = recorder.run.steps, np.array(recorder.busy_s)
        sizes = np.array([request_size(step.prompt_tokens or 0) for step in steps])
        idle_s = max(0.0, wall_s - busy_s[-1])
        idle_requests = min(idle_s / terms.request_s, sizes.sum())

        # The engine never idles while it holds a request, so a request's times can be counted back from its end.
        end_s = np.array(recorder.ends_s)
        sent_s = end_s - [step.latency_s for step in steps]
        moments = np.array([sent_s + sizes * terms.request_s, sent_s + [step.ttft_s or 0 for step in steps], end_s])

        stretches = [list(batches) for _, batches in groupby(recorder.batches, key=_likeness)]
        middles = [astuple(recorder.work(batches[len(batches) // 2])) for batches in stretches]
        work, kinds = _few_kinds(np.array(middles, float))
        edges = np.cumsum([0, *map(len, stretches)])
        return cls(
            seeds=seeds,
            work=work,
            kinds=kinds,
            follows=np.array(recorder.follows)[edges[:-1]],
            edges=edges.astype(float),
            marks=np.interp(moments, busy_s, np.arange(len(busy_s))),
            request_sizes=sizes,
            later_tokens=np.array([(step.output_tokens or 1) - 1 for step in steps], float),
            idle_s=idle_s - idle_requests * terms.request_s,
            idle_requests=idle_requests,
            limit_watts=recorder.limit_watts,
            coverage=Coverage.of(simulation.server, recorder, recorder.run),
        )

    def timing(self, terms: Terms) -> Timing:
        demand = Demand(*(amounts[self.kinds] for amounts in astuple(demand_of(self.work, terms))))
        steps = np.diff(self.edges)
        stretch_s = self._stretch_seconds(demand, steps)
        busy_s = np.concatenate([[0], stretch_s.cumsum()])
        arrival_s, first_token_s, end_s = np.interp(self.marks, self.edges, busy_s)
        idle_s = self.idle_s + self.idle_requests * terms.request_s
        energy = (stretch_s * power_share(demand, terms, stretch_s / steps)).sum() + idle_s * terms.idle_power
        return Timing(
            wall_s=float(busy_s[-1] + idle_s) / self.seeds,
            joules=float(energy) * self.limit_watts / self.seeds,
            ttft_s=first_token_s - arrival_s + self.request_sizes * terms.request_s,
            token_s=per_token(end_s - first_token_s, self.later_tokens),
        )

    def _stretch_seconds(self, demand: Demand[Floats], steps: Floats) -> Floats:
        """A stretch's first step starts from the backlog that the last one left, and the others have settled."""
        behind_s = np.maximum(0, demand.host_s**HOST_SHARPNESS - demand.gpu_s**HOST_SHARPNESS) ** (1 / HOST_SHARPNESS)
        pace_s = np.maximum(demand.gpu_s, demand.host_s)
        left_s = settled_left_s = pace_s - behind_s
        for _ in range(BACKLOG_MEMORY):
            late_s, first_s = step_seconds(demand, np.roll(left_s, 1) * self.follows)
            left_s = np.where(steps > 1, settled_left_s, first_s - late_s)
        settled_s = np.where(demand.apart_s > 0, first_s, pace_s)
        seconds: Floats = first_s + (steps - 1) * settled_s
        return seconds


def per_token(decode_s: Floats, later_tokens: Floats) -> Floats:
    return decode_s[later_tokens > 0] / later_tokens[later_tokens > 0]


def _likeness(batch: Batch) -> object:
    """A prefill is like no other step, since its time depends on the backlog that it finds."""
    return object() if batch.prefill_requests else (batch.decode_requests, batch.decode_tokens)


def _few_kinds(rows: Floats) -> tuple[Work[Floats], NDArray[np.intp]]:
    """Stretches whose work differs by under a tenth, or under a millisecond, are priced once, at their mean."""
    _, kinds = np.unique(np.round(10 * np.log(rows + 0.01)), axis=0, return_inverse=True)
    kinds = kinds.ravel()
    return Work(*(np.bincount(kinds, column) / np.bincount(kinds) for column in rows.T)), kinds
