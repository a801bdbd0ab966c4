"""A candidate's capacity: the most load, as agents or as people, that it takes within the limits."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from hashlib import sha256
from math import log, log2, sqrt
from statistics import fmean
from typing import Literal, TypeVar

import msgspec

from loadgen.analysis.estimate import Estimate, simulated_ratio
from loadgen.analysis.run.steady_window import PRECISION
from loadgen.analysis.run.summarize import summarize
from loadgen.analysis.run.summary import Summary
from loadgen.core.accuracy import Calibration
from loadgen.core.records import Run, SolveRate
from loadgen.core.shape import TaskShape
from loadgen.core.version import __version__
from loadgen.planning.candidate import Candidate
from loadgen.planning.memory import Memory
from loadgen.planning.options import MAX_AGENTS, Goals
from loadgen.sim.engine.engine import SchedulerStuck
from loadgen.sim.engine.groups import FullGroup
from loadgen.sim.fleet.routing import ONE_SERVER
from loadgen.sim.simulation import Simulation
from loadgen.workload.load import Load
from loadgen.workload.sessions import Sessions

T = TypeVar("T")
R = TypeVar("R")
Effort = Literal["quick", "sure", "arrivals"]  # the last plays tasks as they arrive at --rate

WINDOW_STEPS = {"quick": (200, 5), "sure": (800, 16)}  # the least, and for each agent
LEAST_STEPS_AN_AGENT = 3  # hundreds of agents even out each other's luck
STEPS_A_PERSON = {"quick": 1, "sure": 3}  # beyond the least
UNSETTLED_STEPS = 3  # times as many, at most, while a long window's interval is wide
USABLE_PRECISION = 0.3  # people are counted by their latency, and their rate need only be near
SHORT_REPLY = 150
LEAST_ARRIVALS = 192  # with fewer, an overload of a quarter cannot be told from chance

NEARLY_BEST = 0.97  # more agents only make each task slower, where they add less than this leaves
DOUBLING_PAYS = 1.1
CLOSE_AGENTS, CLOSE_PEOPLE = 1.13, 1.1  # loads that differ by less than the luck of a window
THRASHING_PREFILL = 1.25  # times the prefill that a cache without limit would leave
THRASHING_PREEMPTIONS = 0.05  # a step
CROWDED = 0.45  # a cache that is less full evicts nothing that an agent needs
FULL, OVERFULL = 0.95, 1.3  # between the two, a cache thrashes in spells that a short window misses
NEARLY_FULL = 0.8
SAME_FILL = 1.05
MOSTLY = 0.7
LATENCY_POWER = 4
BORNE_OUT = 0.93
BUSY_MOMENT = 2.5  # standard deviations of the agents' contexts together
AMPLE = 8


@dataclass(frozen=True, kw_only=True)
class Point:
    """A server under one load, simulated or measured."""

    load: int
    summary: Summary
    strain: float  # the p95 times over their limits, at the worst
    counts_people: bool = False
    overflows: bool = False  # the requests under way outgrow the cache, so that more people finish less

    @property
    def rate(self) -> float:
        return self.summary.steady_tasks_per_hour or self.summary.tasks_per_hour or 0.0

    @property
    def within(self) -> bool:
        return self.strain <= 1 and not self.overflows

    @property
    def work(self) -> float:
        return self.load if self.counts_people else self.rate

    @property
    def may_thrash(self) -> bool:
        """So that fewer agents may finish more. Only a simulation can tell."""
        return False


@dataclass(frozen=True, kw_only=True)
class Trial(Point):
    candidate: Candidate
    fill: float  # the share of the KV cache that the agents' contexts need at a busy moment
    room: float = 1.0  # for a glance at people: how many times as many it promises to serve

    @property
    def calibration(self) -> Calibration:
        assert self.summary.calibration
        return self.summary.calibration

    @property
    def cards(self) -> int:
        return self.candidate.cards * self.candidate.deployment.replicas

    @property
    def worth(self) -> tuple[bool, float]:
        """Meeting the limits comes before the work of each GPU."""
        return self.within, self.room * self.work / self.cards

    @property
    def crowded(self) -> bool:
        """Whether the size of the KV cache can matter at this load."""
        return self.fill > CROWDED or self.counts_people  # whose idle contexts count too

    @property
    def may_thrash(self) -> bool:
        return (
            self.crowded
            and not self.counts_people
            and _lost_a_step(self.summary) > MOSTLY * _prefill_a_step(self.summary)
        )

    @property
    def promised_load(self) -> int:
        return max(1, round(self.room * self.load))

    @property
    def pressure(self) -> float:
        """A guess at its load as a multiple of its capacity. Latency rises far more steeply than the load."""
        by_memory = 0 if self.candidate.server.model.settings.kv_connector else self.fill / FULL
        return min(2.0, max(0.5, by_memory, float(self.strain ** (1 / LATENCY_POWER))))

    def over(self, other: "Trial") -> Estimate:
        """The ratio of the work of each GPU, with the luck of both windows and the simulator's error."""
        return simulated_ratio(other._estimate, self._estimate, other.calibration, self.calibration)

    def beats(self, other: "Trial") -> bool:
        """The one rule: it meets limits that the other misses, or gains more than the error of such a gain."""
        return self.within if self.within != other.within else self.over(other).verdict == "faster"

    @property
    def _estimate(self) -> Estimate:
        luck = log(CLOSE_PEOPLE) / 2
        people = Estimate.within(self.promised_load, luck, luck, None)
        return (people if self.counts_people else self.summary.rate).scaled(1 / self.cards)


P = TypeVar("P", bound=Point)


def best_of(points: Iterable[P]) -> P:
    """The least load that comes near the most work within the limits. If none is within them, the least load."""
    by_load = sorted(points, key=lambda point: point.load)
    if not (able := [point for point in by_load if point.within]):
        return by_load[0]
    least = max(point.work for point in able) * (1 if able[0].counts_people else NEARLY_BEST)
    return next(point for point in able if point.work >= least)


def walk(tried: Sequence[P], measure: Callable[[int], P | None], loads: Sequence[int], close: float) -> Iterator[P]:
    """Further points, until the load is bracketed beyond which a limit is missed or a doubling no longer pays."""
    points = {point.load: point for point in tried}
    while (load := _next_load(points, loads, close)) and (point := measure(load)):
        points[load] = point
        yield point


def _next_load(points: dict[int, P], loads: Sequence[int], close: float) -> int | None:
    def merit(point: Point) -> tuple[bool, float]:
        return point.within, point.work / point.load ** log2(DOUBLING_PAYS) if point.within else -point.load

    def between(low: float, high: float, wanted: float) -> int | None:
        return min(
            (load for load in loads if low < load < high), key=lambda load: abs(log(load / wanted)), default=None
        )

    best = max(points.values(), key=merit)
    stride = min(2, (close if best.counts_people else sqrt(2)) ** len(points))
    above = min((load for load in points if load > best.load), default=None)
    below = max((load for load in points if load < best.load), default=None)
    if (not best.within or best.may_thrash) and not below and (fewer := between(0, best.load, best.load / stride)):
        return fewer
    if best.within and not above and (more := between(best.load, loads[-1] + 1, stride * best.load)):
        return more
    falls = above and (not points[above].within or points[above].work < NEARLY_BEST * best.work)
    if best.within and above and falls and above > close * best.load:
        return between(best.load, above, sqrt(best.load * above))
    return None


def ladder(most: int, step: int = 1) -> list[int]:
    """Every count up to 16, then eight for each doubling."""
    counts = {*range(1, 8), *(count << power for count in range(8, 16) for power in range(most.bit_length()))}
    return sorted({most, *(step * count for count in counts if step * count < most)})


@dataclass(frozen=True)
class Capacities:
    """Of any candidate, for one kind of traffic and one set of limits."""

    sessions: Sessions
    goals: Goals
    memory: Memory
    loads: Sequence[int] = ()  # those to choose from, from the least; by default, any
    load: Load = Load()  # noqa: RUF009  # for its seed, limit and rate
    solve_rate: SolveRate | None = None
    hurries: bool = True  # without it, every window is a long one

    def each(self, stage: str, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return self.memory.each(stage, work, items)

    def trial(self, candidate: Candidate, load: int, effort: Effort = "quick") -> Trial | None:
        """None where the server does not start, or hangs."""
        if (key := self._key(candidate, load, effort)) not in self.memory.outcomes and not candidate.refusal:
            try:
                self.memory.outcomes[key] = self._simulate(candidate, load, effort)
            except SchedulerStuck as error:
                self.memory.outcomes[key] = str(error)
        return self.known(candidate, load, effort)

    def known(self, candidate: Candidate, load: int, effort: Effort) -> Trial | None:
        if not isinstance(summary := self.memory.outcomes.get(self._key(candidate, load, effort)), Summary):
            return None
        point = Point(load=load, summary=summary, strain=self.goals.strain(summary))
        if not self.sessions.people:
            return Trial(**vars(point), candidate=candidate, fill=self.fill(candidate, load))
        busy = max(0.0, load - point.rate * self.wait_a_task_s / 3600)
        fill, may_offload = self.fill(candidate, busy), candidate.server.model.settings.kv_connector
        overflows = fill > FULL and busy > candidate.deployment.replicas and not may_offload
        point = replace(point, counts_people=len(self.loads) != 1, overflows=overflows)
        return Trial(**vars(point), candidate=candidate, fill=fill)

    def refusal(self, candidate: Candidate, loads: Iterable[int], effort: Effort = "quick") -> str | None:
        """A server that may hang is of no use at any load."""
        outcomes = (self.memory.outcomes.get(self._key(candidate, load, effort)) for load in loads)
        return candidate.refusal or next((outcome for outcome in outcomes if isinstance(outcome, str)), None)

    def fill(self, candidate: Candidate, load: float) -> float:
        """Worked out, not simulated: the share of the KV cache that so many contexts need at a busy moment."""
        server = candidate.server
        opening, mean, deviation = self.sessions.contexts(server.engine.max_model_len)
        each_token = sum(1 / group.block_size for group in server.layout.groups if isinstance(group, FullGroup))
        own = sum(group.most_blocks(round(mean), 0) for group in server.layout.groups) - opening * each_token
        own += server.drafter.drops_block * len(server.layout.groups)  # a hit then ends a block earlier
        agents = load / (server.engines * candidate.deployment.replicas)
        return (agents * own + (opening + BUSY_MOMENT * sqrt(agents) * deviation) * each_token) / server.engine.blocks

    def loads_of(self, candidate: Candidate, near: float) -> Sequence[int]:
        """Long sessions are kept off the edge of the cache, and below it, unless `near` is well beyond."""
        if self.loads:
            return self.loads
        loads, engine = ladder(MAX_AGENTS, candidate.deployment.replicas), candidate.server.engine
        fitting, overfull = (bisect_right(loads, most, key=partial(self.fill, candidate)) for most in (FULL, OVERFULL))
        edge = loads[min(fitting, len(loads) - 1)]
        has_spells = self.steps_for(edge, "quick") < 2 * edge * self._steps_a_task and not self.sessions.people
        if not (has_spells and fitting and engine.prefix_caching) or candidate.server.model.settings.kv_connector:
            return loads
        return loads[:fitting] + (loads[overfull:] if self.fill(candidate, near) > OVERFULL else [])

    def nearest_load(self, candidate: Candidate, near: float) -> int:
        return min(self.loads_of(candidate, near), key=lambda load: abs(log(load / near)))

    def load_like(self, at: Trial, candidate: Candidate) -> int:
        """As much for each GPU as `at` has. Where the cache is what holds that load back, as much as fills it alike."""
        near = at.load * candidate.cards * candidate.deployment.replicas / at.cards
        loads = self.loads_of(candidate, 1 if at.fill <= OVERFULL else MAX_AGENTS)
        theirs, ours = self.fill(at.candidate, at.load), self.fill(candidate, near)
        is_held_back = at.fill > NEARLY_FULL or at.fill * ours / theirs > FULL
        if is_held_back and abs(log(ours / theirs)) > log(SAME_FILL):
            most = theirs * max(1, NEARLY_FULL / at.fill) * SAME_FILL
            near = min(loads[max(0, bisect_right(loads, most, key=partial(self.fill, candidate)) - 1)], 2 * near)
        return min(loads, key=lambda load: abs(log(load / near)))

    def around(self, candidate: Candidate, near: float) -> list[Trial]:
        """Short windows from a load, until the capacity is bracketed."""
        if candidate.refusal or (first := self.trial(candidate, self.nearest_load(candidate, near))) is None:
            return []
        loads, close = self.loads_of(candidate, near), CLOSE_PEOPLE if first.counts_people else CLOSE_AGENTS
        tried = [first]
        if first.counts_people and (load := self.nearest_load(candidate, first.load / first.pressure)) != first.load:
            tried += filter(None, [self.trial(candidate, load)])
        return [*tried, *walk(tried, partial(self.trial, candidate), loads, close)]

    def capacity(self, candidate: Candidate, near: float, effort: Effort = "sure") -> Trial | None:
        """Short windows find the load, and a long one measures it. The load falls until that bears them out."""
        if not (tried := self.around(candidate, near)):
            return None
        if (quick := best_of(tried)) and effort == "quick":
            return quick
        loads, sure = self.loads_of(candidate, near), list[Trial]()
        place = loads.index(quick.load)
        while place >= 0 and (trial := self.trial(candidate, loads[place], "sure")):
            sure.append(trial)
            if trial.within and (len(sure) > 1 or not trial.crowded or trial.work > BORNE_OUT * quick.work):
                break
            place = max(0, place - len(sure)) if place else -1
        return best_of(sure) if sure else None

    def thrashes(self, trial: Trial) -> bool:
        """Lost history alone cannot tell, since MTP loses a block however large the cache is."""
        summary, candidate = trial.summary, trial.candidate
        if (summary.preemptions or 0) > THRASHING_PREEMPTIONS * summary.steps:
            return True
        prefill = _prefill_a_step(summary)
        if not trial.crowded or THRASHING_PREFILL * (prefill - _lost_a_step(summary)) >= prefill:
            return False
        longest = candidate.server.layout.blocks_for(candidate.server.engine.max_model_len)
        roomy = candidate.with_pool_bytes(AMPLE * longest * candidate.server.layout.block_bytes)
        alone = self.trial(replace(roomy, deployment=ONE_SERVER), 1)
        evicted = _lost_a_step(summary) - (_lost_a_step(alone.summary) if alone else 0)
        return THRASHING_PREFILL * (prefill - evicted) < prefill

    def steps_for(self, load: int, effort: Effort) -> int:
        """--limit shortens a window to so many tasks, but to no fewer than two for each agent."""
        effort = effort if self.hurries else "sure"
        least, each = WINDOW_STEPS[effort]
        least *= 2 if self._has_short_replies and not self.sessions.people else 1
        steps = least + load * STEPS_A_PERSON[effort] if self.sessions.people else max(least, load * each)
        steps = min(steps, 2 * least + LEAST_STEPS_AN_AGENT * load)
        return min(steps, round(max(self.load.limit or steps, 2 * load) * self._steps_a_task))

    def run(self, candidate: Candidate, load: int, effort: Effort) -> Run:
        """Near a full cache, thrashing comes in spells, so a long window goes on while its interval is wide."""
        simulation = Simulation(
            server=candidate.server,
            hardware=candidate.setup.hardware,
            agents=load,
            acceptance=candidate.draft_rates,
            deployment=candidate.deployment,
            sampled=False,
        )
        if effort == "arrivals":
            return simulation.run(self._arriving(candidate, load), self.load.seed)
        window, steps = simulation.window(self.sessions, self.load.seed), self.steps_for(load, effort)
        window.advance(None, None, steps, whole_tasks=bool(self.goals.max_task_time))
        if self.sessions.people:
            if summarize(window.run).rate.margin > USABLE_PRECISION:
                window.advance(None, None, UNSETTLED_STEPS * steps, whole_tasks=False)
        elif (effort == "sure" or not self.hurries) and not self.load.limit and self.fill(candidate, load) > FULL:
            window.advance(PRECISION, None, UNSETTLED_STEPS * steps, whole_tasks=False)
        return window.run

    def _arriving(self, candidate: Candidate, load: int) -> Iterator[TaskShape]:
        plays = self.sessions.plays(0, candidate.server.engine.max_model_len, self.load.seed)
        for number in range(self.load.limit or max(LEAST_ARRIVALS, 3 * load)):
            yield msgspec.structs.replace(plays.shape(number), arrival_s=self.load.arrival_s(number))

    def _simulate(self, candidate: Candidate, load: int, effort: Effort) -> Summary:
        run = self.run(candidate, load, effort)
        run.info.solve_rate = self.solve_rate
        return summarize(run)

    def _key(self, candidate: Candidate, load: int, effort: Effort) -> str:
        length = (self.load.rate, self.load.limit) if effort == "arrivals" else self.steps_for(load, effort)
        return f"{candidate.key[:32]} {self._traffic_key} {load} {length}"

    @cached_property
    def _traffic_key(self) -> str:
        sessions = self.sessions
        pace = (sessions.people, sessions.think_s, sessions.follow_ups, bool(self.goals.max_task_time))
        settings = (__version__, self.load.seed, pace, self.solve_rate)
        return sha256(repr(settings).encode() + msgspec.msgpack.encode(sessions.shapes)).hexdigest()[:32]

    @cached_property
    def wait_a_task_s(self) -> float:
        return self.sessions.plays(0, None, 0).window(None, 1).mean_task[0]

    @cached_property
    def _has_short_replies(self) -> bool:
        """Their steps are quick to simulate, and the order in which they meet matters more."""
        return fmean(step.output.tokens for shape in self.sessions.shapes for step in shape.all_steps) < SHORT_REPLY

    @cached_property
    def _steps_a_task(self) -> float:
        return sum(len(shape.all_steps) for shape in self.sessions.shapes) / len(self.sessions.shapes)


def _prefill_a_step(summary: Summary) -> float:
    return ((summary.prompt_tokens or 0) - (summary.cached_tokens or 0)) / max(1, summary.steps)


def _lost_a_step(summary: Summary) -> float:
    """The tokens of a task's own history that were computed again."""
    return ((summary.reusable_tokens or 0) - (summary.reused_tokens or 0)) / max(1, summary.steps)
