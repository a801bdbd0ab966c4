"""Tasks on a sized server, to a run in memory. Studies and plans call this in their loops."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import tee
from math import dist, log
from statistics import fmean

from msgspec.structs import astuple, replace

from loadgen.analysis.run.reuse import Reuse, match_unit, reuse_by_step, reuse_shares
from loadgen.analysis.run.server_counters import moved
from loadgen.analysis.run.steady_window import PRECISION, TASKS_TO_TIME, WindowSink, task_rate
from loadgen.analysis.run.summarize import summarize
from loadgen.analysis.run.summary import Summary
from loadgen.core.accuracy import Drafts, Spread
from loadgen.core.errors import InputError
from loadgen.core.records import RecordSink, Run, RunInfo
from loadgen.core.shape import TaskShape
from loadgen.core.vllm import counters
from loadgen.core.vllm.draft_rates import length_of
from loadgen.sim.acceptance.decode_share import PrefillTimingCost
from loadgen.sim.acceptance.rates import DraftRates, acceptance_warnings, likely_lengths, rates_of
from loadgen.sim.fleet.agents import Fleet, Team, Totals, run_agents
from loadgen.sim.fleet.replicas import Sampler
from loadgen.sim.fleet.routing import ONE_SERVER, Deployment
from loadgen.sim.sizing.server import Server
from loadgen.sim.timing.cost import StepCost
from loadgen.sim.timing.error_bars import judge
from loadgen.sim.timing.frontend import Frontend
from loadgen.sim.timing.profile import Coverage, Hardware
from loadgen.sim.timing.terms import Terms
from loadgen.workload.sessions import Plays, Sessions

CHAOTIC_SEEDS = 7
ENOUGH_STEPS = 2000  # over all seeds, without a profile: a long run averages its own luck
MOST_AGENTS = 20_000
MOST_STEPS = 60_000  # of a window whose rate does not settle
MOST_STEPS_TO_TIME_TASKS = 12_000
LEAST_GROWTH, MOST_GROWTH = 1.3, 2.0  # of a window, between two looks at its interval


@dataclass(frozen=True, kw_only=True)
class Simulation:
    server: Server
    hardware: Hardware
    agents: int
    acceptance: DraftRates | None = None  # None: the flags' synthetic rates, or else assumed ones
    duration_s: float | None = None
    deployment: Deployment = ONE_SERVER
    sampled: bool = True  # the gauges are read every second, which takes time

    @property
    def draft_rates(self) -> DraftRates | None:
        return rates_of(self.server, self.acceptance)

    def run(self, tasks: Iterable[TaskShape], seed: int = 0, terms: Terms | None = None) -> Run:
        """`terms` stand in for the hardware's, to try them out."""
        cost, run = PrefillTimingCost(self.server, terms or self.hardware.terms), self._new_run(seed)
        run.info.wall_s, run.info.joules, run.info.counters = self.drive(tasks, cost, run, seed)
        return self._described(run, cost)

    def window(self, sessions: Sessions, seed: int = 0) -> "SimulatedWindow":
        """One seed gives every server the same sessions and starting points."""
        return SimulatedWindow(self, sessions, seed)

    def _new_run(self, seed: int) -> Run:
        return Run(info=RunInfo(source="simulated", agents=self.agents, seed=seed, card=self.server.card.name))

    def _described(self, run: Run, cost: PrefillTimingCost) -> Run:
        info, drafts = run.info, self.draft_rates
        info.server, info.energy_source = self.server.info(), "simulated"
        self.deployment.describe(info, self.server.engines)
        info.step_time = cost.step_time()
        coverage = Coverage.of(self.server, cost, run)
        info.calibration, doubts = judge(self.server, self.hardware, coverage, info.step_time, self._drafts(run, cost))
        info.warnings = [*doubts, *acceptance_warnings(self.server, self.acceptance), *self.server.warnings]
        if drafts:
            info.calibration.acceptance, info.settings["acceptance"] = drafts.basis, list(drafts.rates)
        return run

    def run_seeds(self, tasks: Iterable[TaskShape], seed: int = 0, seeds: int | None = None) -> Run:
        """The most typical of several runs.

        By default there are several only where the cache thrashes, since luck then outweighs the error of the times.
        """
        first, *others = tee(tasks, seeds or CHAOTIC_SEEDS)
        runs = [self.run(first, seed)]
        if not seeds and not moved(runs[0].info, counters.PREEMPTIONS):
            return runs[0]
        if not seeds and not self.hardware.profile:
            del others[max(0, ENOUGH_STEPS // len(runs[0].steps) - 1) :]
        runs += [self.run(again, seed + offset) for offset, again in enumerate(others, 1)]
        return typical_run(runs)

    def drive(
        self,
        tasks: Iterable[TaskShape],
        cost: StepCost,
        sink: RecordSink,
        seed: int,
        frontend: type[Frontend] = Frontend,
    ) -> Totals:
        fleet = self._fleet(cost, seed, frontend)
        return run_agents(tasks, fleet, sink, self.agents, self.duration_s, self.sampled)

    def _fleet(self, cost: StepCost, seed: int, frontend: type[Frontend] = Frontend) -> Fleet:
        return Fleet(
            self.server.engine,
            cost,
            deployment=self.deployment,
            data_parallel=self.server.engines,
            frontend=partial(frontend, terms=cost.terms),
            acceptance=drafts.rates if (drafts := self.draft_rates) else (),
            seed=seed,
        )

    def _drafts(self, run: Run, cost: PrefillTimingCost) -> Drafts | None:
        if (drafts := self.draft_rates) is None:
            return None
        return Drafts(
            method=str(self.server.drafter.method),
            length=round(length_of(drafts.rates), 3),
            length_range=likely_lengths(self.server, drafts),
            decode_share=round(cost.decode_share(run, self.deployment.replicas * self.server.engines), 3),
        )


class SimulatedWindow:
    """A steady load, which goes on from where it stopped each time that more is asked of it."""

    def __init__(self, simulation: Simulation, sessions: Sessions, seed: int) -> None:
        if simulation.agents > MOST_AGENTS:
            raise InputError(f"A window takes at most {MOST_AGENTS:,} agents or people. Simulate a share of the fleet.")
        server = simulation.server
        self._simulation, self._sessions = simulation, sessions
        self._cost = cost = PrefillTimingCost(server, simulation.hardware.terms)
        self._run = simulation._new_run(seed)
        self._fleet = simulation._fleet(cost, seed)
        plays = sessions.plays(simulation.agents, server.engine.max_model_len, seed)
        engines = len(self._fleet.engines)
        window = plays.window(engines * server.pool.tokens, engines)
        self._sink = WindowSink(self._run, window, simulation.agents, plays.work)
        self._team = Team(self._fleet, self._sink, _Turns(plays))
        if simulation.sampled:
            Sampler(self._fleet.engines, self._fleet.events, self._run)
        self._team.start(simulation.agents)
        while self._sink.window.start_s is None:
            self._fleet.events.run_next()
        self._warm_up_steps, self._steps = len(self._sink.steps), 0
        self._first = self._last = self._fleet.totals()

    def measure(
        self,
        precision: float | None = None,
        duration_s: float | None = None,
        *,
        steps: int | None = None,
        whole_tasks: bool = False,
    ) -> Summary:
        """Go on for `duration_s` in all, or until the interval is within `precision` or it holds `steps` requests.

        Without any of them, the precision is 3%. With `whole_tasks` it also lasts long enough to time them.
        """
        self.advance(precision, duration_s, steps, whole_tasks)
        return summarize(self.run)

    def advance(self, precision: float | None, duration_s: float | None, steps: int | None, whole_tasks: bool) -> None:
        least = min(self.steps_to_time_tasks, MOST_STEPS_TO_TIME_TASKS) if whole_tasks else 0
        if duration_s:
            self._close_at(max(self._first.wall_s + duration_s, self._fleet.events.now_s))
        elif steps and not precision:
            self._close_after(max(steps, least))
        else:
            self._until_known(precision or PRECISION, least, steps or max(MOST_STEPS, 4 * self._sink.least_steps))

    @property
    def steps_to_time_tasks(self) -> int:
        return round((TASKS_TO_TIME + 1) * self._simulation.agents * self._sink.window.mean_task[1])

    def _until_known(self, precision: float, least: int, most: int) -> None:
        while (steps := self._steps) < most:
            if (shortfall := self._sink.shortfall(self._last.wall_s, precision)) <= 1 and steps >= least:
                return
            growth = min(max(shortfall, LEAST_GROWTH), MOST_GROWTH)
            self._close_after(min(most, max(least, self._sink.least_steps, round(growth * steps))))

    def _close_after(self, steps: int) -> None:
        if steps > self._steps:
            while len(self._sink.steps) - self._warm_up_steps < steps:
                self._fleet.events.run_next()
            self._close_at(self._fleet.events.now_s)

    @property
    def run(self) -> Run:
        """As far as it has been measured."""
        sink = self._sink
        first, last, whole = self._first, self._last, self._fleet.totals()
        counted = {name: total - first.counters.get(name, 0) for name, total in last.counters.items()}
        info = replace(self._run.info, wall_s=whole.wall_s, counters=whole.counters, settings={})
        run = Run(info=info, steps=list(sink.steps), tasks=list(self._run.tasks), samples=list(self._run.samples))
        info.window = replace(sink.window, end_s=last.wall_s, counters=counted)
        self._simulation._described(run, self._cost)
        info.wall_s, info.joules = last.wall_s - first.wall_s, last.joules - first.joules
        info.waits_cut, run.workload = self._sessions.waits_cut, list(self._sessions.shapes)
        return run

    def _close_at(self, end_s: float) -> None:
        """The load goes on until the window's last requests are answered."""
        events, sent_s = self._fleet.events, self._team.sent_s
        events.run_until(end_s)
        self._last, self._steps = self._fleet.totals(), len(self._sink.steps) - self._warm_up_steps
        while next(iter(sent_s.values()), end_s) < end_s:
            events.run_next()


class _Turns:
    def __init__(self, plays: Plays) -> None:
        self._plays = plays

    def rest_s(self, last: TaskShape | None) -> float:
        return self._plays.rest_s(last.task) if last else 0.0

    def take(self, last: TaskShape | None) -> tuple[TaskShape, bool]:
        plays = self._plays
        return plays.shape(plays.take(last.task if last else None)), last is not None and plays.is_followed(last.task)


def typical_run(runs: Sequence[Run]) -> Run:
    """Of one simulation under several seeds, the run nearest to their mean speed and reuse, with the spread noted."""
    rates = [task_rate(run).value for run in runs]
    if len(runs) == 1 or not all(rates):
        return runs[0]
    points = [(log(rate), *_reuse(run)) for rate, run in zip(rates, runs, strict=True)]
    centre = [fmean(column) for column in zip(*points, strict=True)]
    typical = runs[min(range(len(runs)), key=lambda index: dist(points[index], centre))]
    if typical.info.calibration:
        typical.info.calibration.spread = Spread(seeds=len(runs), lowest=min(rates), highest=max(rates))
    return typical


def _reuse(run: Run) -> tuple[float, ...]:
    return astuple(reuse_shares(reuse_by_step(run.steps, match_unit(run))) or Reuse(0, 0, 0, 0))
