"""Where speculation wins by context length: agents that are so far into their sessions, on the card's own memory."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, pairwise
from math import ceil
from random import Random
from statistics import fmean
from typing import NamedTuple

from loadgen.analysis.estimate import Estimate, simulated_ratio
from loadgen.core.accuracy import Calibration
from loadgen.core.shape import Segment, StepShape, TaskShape
from loadgen.planning.candidate import Candidate
from loadgen.planning.results import ContextCell, ContextStrip
from loadgen.sim.engine.engine import SchedulerStuck
from loadgen.sim.simulation import Simulation
from loadgen.sim.sizing.server import WouldNotStartError

CONTEXTS = (2_000, 8_000, 16_000, 32_000, 64_000, 100_000)
GROWTH = 0.25  # of the context: a stretch of turns grows by no more, half below it and half above
MOST_TURNS = 8
LEAST_REPLY_TOKENS = 6000  # over all agents, so that the luck of the drafts evens out
MOST_STRETCHES = 16
REPLY_SIZES = (0.5, 1.5, 1.0)  # of the mean, so that the agents do not march in step
SHIFT_TOKENS = 1600  # histories differ by up to so many, or all would end at the same place in a large block
APART_S = 1e6  # so long that a stretch's prefills have ended when its turns begin


class Turn(NamedTuple):
    """The mean step of a workload, once its conversation is under way."""

    added_tokens: float
    reply_tokens: float
    delay_s: float

    @classmethod
    def usual_in(cls, tasks: Sequence[TaskShape]) -> "Turn":
        pairs = [pair for task in tasks for pair in pairwise(task.steps)]
        added = [max(1, new.prompt_tokens - old.prompt_tokens - old.output.tokens) for old, new in pairs]
        steps = [step for task in tasks for step in task.steps]
        return cls(
            fmean(added or [step.prompt_tokens for step in steps]),
            fmean(step.output.tokens for step in steps),
            fmean([new.delay_s for _, new in pairs] or [0]),
        )


class _Turns(NamedTuple):
    per_hour: float
    calibration: Calibration | None
    fits: bool


def context_strip(
    plain: Candidate, drafting: Candidate, turn: Turn, contexts: Sequence[int], agents: int
) -> ContextStrip:
    cells = []
    for context in contexts:
        tasks = list(_stretches(turn, context, agents))
        try:
            before, after = (_simulate(each, tasks, agents) for each in (plain, drafting))
        except (WouldNotStartError, SchedulerStuck):
            break
        rates = Estimate(before.per_hour), Estimate(after.per_hour)
        ratio = simulated_ratio(*rates, before.calibration, after.calibration)
        cells.append(
            ContextCell(
                context=context,
                baseline_per_hour=before.per_hour,
                mtp_per_hour=after.per_hour,
                change=ratio.change,
                verdict=ratio.verdict,
                all_fit=after.fits,
            )
        )
    return ContextStrip(agents=agents, cells=cells, break_even_context=_first_loss(cells))


def _stretches(turn: Turn, context: int, agents: int) -> Iterator[TaskShape]:
    """For each agent, a task that only caches its history, and much later one that goes on from there."""
    growth = turn.added_tokens + turn.reply_tokens
    turns = max(1, min(MOST_TURNS, int(GROWTH * context / growth)))
    history, numbers = context - turns * growth / 2, count()
    for stretch in range(min(MOST_STRETCHES, ceil(LEAST_REPLY_TOKENS / (agents * turns * max(1, turn.reply_tokens))))):
        sessions = [_session(turn, history, turns, stretch * agents + agent) for agent in range(agents)]
        for steps in sessions:
            yield TaskShape(next(numbers), "history", steps[:1], 2 * stretch * APART_S)
        for steps in sessions:
            yield TaskShape(next(numbers), "turns", steps[1:], (2 * stretch + 1) * APART_S)


def _session(turn: Turn, history: float, turns: int, number: int) -> tuple[StepShape, ...]:
    shift = (Random(number).random() - 0.5) * min(history, SHIFT_TOKENS)
    steps = [StepShape((Segment(f"{number}", max(1, round(history + shift))),), Segment(f"{number}:out", 1))]
    for index in range(turns):
        prompt = (*steps[-1].prompt, steps[-1].output, Segment(f"{number}.{index}", max(1, round(turn.added_tokens))))
        reply_tokens = max(1, round(turn.reply_tokens * REPLY_SIZES[(number + index) % len(REPLY_SIZES)]))
        steps.append(StepShape(prompt, Segment(f"{number}.{index}:out", reply_tokens), turn.delay_s if index else 0))
    return tuple(steps)


def _simulate(candidate: Candidate, tasks: Sequence[TaskShape], agents: int) -> _Turns:
    needed = max(task.longest_context for task in tasks)
    setup = replace(candidate.setup, flags=candidate.setup.flags.without("max-model-len"))
    server = replace(candidate, setup=setup, context=needed, agents=agents).server
    simulation = Simulation(
        server=server, hardware=setup.hardware, agents=agents, acceptance=candidate.draft_rates, sampled=False
    )
    run = simulation.run(tasks)
    busy_s = sum(task.end_s - task.arrival_s for task in run.tasks if task.family == "turns")
    turns = [step for step in run.steps if tasks[step.task].family == "turns"]
    if (calibration := run.info.calibration) and calibration.drafts:  # the histories' prefills are not measured
        calibration.drafts.decode_share = sum(step.latency_s - (step.ttft_s or 0) for step in turns) / busy_s
    fits = agents * server.layout.blocks_for(needed) < server.engine.blocks
    return _Turns(3600 * agents * len(turns) / busy_s, calibration, fits)


def _first_loss(cells: Sequence[ContextCell]) -> int | None:
    for ahead, behind in pairwise(cells):
        if ahead.change > 0 >= behind.change:
            share = ahead.change / (ahead.change - behind.change)
            return int(round(ahead.context + share * (behind.context - ahead.context), -3))
    return None
