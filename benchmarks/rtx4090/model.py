"""What the study did not publish, as a few terms, and the figures that the simulator gives for them."""

from dataclasses import dataclass, field
from math import exp
from random import Random
from statistics import NormalDist

import numpy as np

from benchmarks.rtx4090.published import AGENTS, SOLVE_RATE, TASKS, Figures, Setup
from loadgen.analysis.run.summarize import summarize
from loadgen.core.records import Run, RunInfo
from loadgen.core.shape import StepSize, TaskShape, growing_task
from loadgen.sim.simulate import shapes_of
from loadgen.sim.simulation import DraftRates, Simulation
from loadgen.sim.timing.cost import StepCost
from loadgen.sim.timing.profile import Hardware
from loadgen.sim.timing.terms import Terms
from loadgen.workload.load import Load
from loadgen.workload.sources import make_workload

# Assumed, not fitted.
FAMILIES = 6
REPLY_SPREAD = 0.4  # of its logarithm
LONGEST_TASK = 8000  # every task fits the shortest context that the study used
NGRAM_DECAY = 0.6


@dataclass(frozen=True)
class Suite:
    """Families of tool-calling tasks that differ in the size of their questions and results."""

    prefix_tokens: float = 800
    question_tokens: float = 150
    steps: float = 5
    result_tokens: float = 200
    reply_tokens: float = 50
    family_spread: float = 0.7  # of the logarithm of the size
    task_spread: float = 0.4  # of a task's question and steps, within its family
    result_spread: float = 0.8  # of the logarithm of one result, around its family's
    by_family: bool = False  # whether the tasks come a family at a time, or the families take turns

    def tasks(self) -> list[TaskShape]:
        return [self._task(number) for number in range(TASKS)]

    def _task(self, number: int) -> TaskShape:
        """Its draws are the same whatever the terms, so that a fit sees slopes."""
        rng, family = Random(number), number * FAMILIES // TASKS if self.by_family else number % FAMILIES
        size = exp(self.family_spread * NormalDist().inv_cdf((family + 0.5) / FAMILIES))
        steps = max(2, round(self.steps * (1 + 1.25 * self.task_spread * rng.uniform(-1, 1))))
        said, added = np.array([(rng.gauss(), rng.gauss()) for _ in range(steps)]).T
        replies = np.ceil(self.reply_tokens * np.exp(REPLY_SPREAD * said))
        question = self.question_tokens * exp(self.task_spread * added[0])
        news = size * np.array([question, *self.result_tokens * np.exp(self.result_spread * added[1:])])
        news *= np.clip((LONGEST_TASK - self.prefix_tokens - replies.sum()) / news.sum(), 0, 1)
        prompts = self.prefix_tokens + np.cumsum(news + np.append(0, replies[:-1]))
        sizes = (StepSize(int(prompt), int(reply)) for prompt, reply in zip(prompts, replies, strict=True))
        return growing_task(number, family, int(self.prefix_tokens), sizes)


@dataclass(frozen=True)
class Drafts:
    mtp: float = 0.7  # the chance that the first draft passes
    mtp_decay: float = 0.7  # and that each later one does, given those before it
    ngram: float = 0.08

    def rates(self, method: str | None) -> tuple[float, ...]:
        first, decay = (self.mtp, self.mtp_decay) if method == "mtp" else (self.ngram, NGRAM_DECAY)
        return tuple(round(min(first, 1) * min(decay, 1) ** place, 3) for place in range(3))


@dataclass(frozen=True)
class Inputs:
    """One set for every server."""

    terms: Terms = field(default_factory=Terms)
    drafts: Drafts = Drafts()
    suite: Suite = Suite()

    def simulation(self, setup: Setup, agents: int = AGENTS) -> Simulation:
        server = setup.server()
        rates = DraftRates(self.drafts.rates(server.drafter.method), "given")
        return Simulation(server=server, hardware=Hardware(server.card), agents=agents, acceptance=rates)

    def run(self, setup: Setup, tasks: list[TaskShape], agents: int = AGENTS, seed: int = 0) -> Run:
        simulation = self.simulation(setup, agents)
        run = Run(info=RunInfo(source="simulated", agents=agents, server=simulation.server.info()))
        totals = simulation.drive(tasks, StepCost(simulation.server, self.terms), run, seed)
        run.info.wall_s, run.info.joules, run.info.counters = totals
        return run

    def plain_tokens_per_s(self, setup: Setup, streams: int) -> float:
        run = self.run(setup, plain_tasks(streams), streams)
        return sum(step.output_tokens for step in run.steps) / run.info.wall_s

    def figures(self, setup: Setup, seed: int = 0) -> Figures:
        summary = summarize(self.run(setup, self.suite.tasks(), seed=seed))
        return Figures(
            summary.tasks_per_hour * SOLVE_RATE,
            summary.cached_fraction,
            summary.joules_per_task / SOLVE_RATE,
            (summary.reuse.full, summary.reuse.one_block_short, summary.reuse.none),
        )


def plain_tasks(streams: int) -> list[TaskShape]:
    return list(shapes_of(make_workload(Load(plain=True, agents=streams, limit=max(16, 4 * streams)))))
