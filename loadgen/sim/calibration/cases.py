"""A measured run beside the simulation that should match it, and the figures by which the two are compared."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from math import expm1, isnan
from typing import Self

import msgspec
import numpy as np

from loadgen.analysis.run.server_counters import moved
from loadgen.analysis.run.steady_window import task_rate
from loadgen.core.errors import InputError
from loadgen.core.records import Run, StepRecord, TaskRecord
from loadgen.core.shape import Prompt, Segment, StepShape, TaskShape, first_tokens, tokens_in
from loadgen.core.vllm import counters
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.releases.release import choose_release
from loadgen.sim.calibration.frozen_steps import Floats, FrozenSteps, Timing
from loadgen.sim.recorded_run import RecordedRun
from loadgen.sim.simulation import Simulation
from loadgen.sim.sizing.model_config import ModelConfig
from loadgen.sim.timing.profile import Hardware
from loadgen.sim.timing.terms import Terms

# How far a right model would still miss a figure, as a share.
WALL_NOISE = 0.01
CHAOS_NOISE = 0.03  # of a run with preemptions
LATENCY_NOISE = 0.05
UNDISTURBED_NOISE = 0.02
ENERGY_NOISE = 0.02
# And in seconds, which matters to short runs: a request may catch a step or miss it, and NVML counts energy in ticks.
WALL_SLACK_S = 0.1
ENERGY_SLACK_S = 0.2

# The quickest few requests met no prefill, so they time a decode step by itself.
RANKS = np.array([0, 0.015, 0.25, 0.5, 0.75, 1])
BANDS = len(RANKS) - 1
FIGURES = 3 + 2 * BANDS
MOST_PAUSES = 0.1  # as a share of the latencies, in a run whose pace the server set


@dataclass(frozen=True, kw_only=True)
class Case:
    simulation: Simulation
    tasks: Sequence[TaskShape]
    measured: Floats  # as `figures` gives them
    noise: Floats

    @classmethod
    def of(
        cls,
        recording: RecordedRun,
        model: ModelConfig,
        hardware: Hardware,
        flags: str | Sequence[str] = (),
        vllm_version: str | None = None,
    ) -> Self:
        recording = replace(recording, run=_as_it_was_sent(recording.run)) if recording.run.info.window else recording
        run = recording.run
        try:
            release = choose_release(vllm_version) if vllm_version else None
            server = recording.setup(model, hardware, flags, release).start()
        except InputError as error:
            raise InputError(f"{recording.folder}: {error}") from error
        if not recording.may_have_run(server):
            raise InputError(
                f"{recording.folder} did not run {model.name} with these flags: it has {run.info.server.model}, in "
                f"blocks of {run.info.server.block_size} tokens. Check --model, and give the missing flags after `--`."
            )
        acceptance, wall_s = recording.acceptance(server, Flags()), 3600 * len(recording.tasks) / task_rate(run).value
        measured = figures(Timing.of([step for step in run.steps if not step.failed], wall_s, run.info.joules))
        if _server_set_the_pace(recording):
            measured[-1] = np.nan  # the wall time says as much
        simulation = Simulation(server=server, hardware=hardware, agents=run.info.agents, acceptance=acceptance)
        return cls(
            simulation=simulation,
            tasks=recording.tasks,
            measured=measured,
            noise=_noise(simulation, wall_s, chaotic=bool(moved(run.info, counters.PREEMPTIONS))),
        )

    @property
    def has_agents(self) -> bool:
        return any(len(task.steps) > 1 for task in self.tasks)


class FrozenCase:
    """It gives the simulator's own figures under the terms that it was frozen with, and follows them from there."""

    def __init__(self, case: Case, terms: Terms, seeds: int) -> None:
        self.case = case
        self.steps = FrozenSteps.record(case.simulation, terms, case.tasks, seeds)
        self._anchor = figures(self.steps.simulated) / figures(self.steps.timing(terms))

    def misses(self, terms: Terms) -> Floats:
        """The logarithm of each figure, simulated over measured. It is NaN for what was not measured."""
        misses: Floats = np.log(self._anchor * figures(self.steps.timing(terms)) / self.case.measured)
        return misses

    def errors(self, terms: Terms) -> tuple[float, float | None]:
        """In speed and in joules: simulated over measured, less 1.

        Where the clients set the pace, any terms give the right tasks an hour, so speed is judged by latency.
        """
        wall, watts, *_, latency = self.misses(terms).tolist()
        return expm1(-(wall if isnan(latency) else latency)), None if isnan(watts) else expm1(wall + watts)


def _as_it_was_sent(run: Run) -> Run:
    """A steady load with its warm-up, as conversations that each begin when they did and play once."""
    answered = sorted((step for step in run.steps if not step.failed), key=lambda step: step.place)
    talks = [list(steps) for _, steps in groupby(answered, lambda step: step.place[:2])]
    talks.sort(key=lambda steps: steps[0].start_s)
    if not (talks and run.info.wall_s):
        raise InputError("A run that ended in its warm-up measured nothing. Leave it out.")
    wall_s = max(step.end_s for step in answered) - talks[0][0].start_s
    joules = run.info.joules and run.info.joules * wall_s / run.info.wall_s
    return Run(
        info=msgspec.structs.replace(run.info, window=None, agents=len(talks), wall_s=wall_s, joules=joules),
        steps=answered,
        tasks=[TaskRecord(task=n, arrival_s=0, end_s=wall_s, outcome="completed") for n in range(len(talks))],
        workload=[TaskShape(n, "sent", tuple(_shapes(n, talk)), talk[0].start_s) for n, talk in enumerate(talks)],
    )


def _shapes(task: int, steps: Sequence[StepRecord]) -> Iterator[StepShape]:
    """Of the server's own counts, with as much of each prompt known as the workload planned."""
    context: Prompt = (Segment("opening", 2**31),)
    for index, step in enumerate(steps):
        assert step.work
        tokens, planned = step.prompt_tokens or step.work.prompt_tokens, max(1, step.work.prompt_tokens)
        known = round(tokens * (1 - step.work.new_tokens / planned))
        if step.role == "warm_up":
            known = min(known, step.cached_tokens or 0)
        kept = first_tokens(context, known)
        prompt = (*kept, Segment(f"{task}.{index}", tokens - tokens_in(kept)))
        output = Segment(f"{task}.{index}:out", step.output_tokens or step.work.output_tokens)
        yield StepShape(prompt, output, max(0.0, step.start_s - steps[index - 1].end_s) if index else 0.0)
        context = (*prompt, output)


def _server_set_the_pace(recording: RecordedRun) -> bool:
    pauses_s = sum(step.delay_s for task in recording.tasks for step in task.steps)
    scheduled = any(task.arrival_s for task in recording.tasks)
    return not scheduled and pauses_s <= MOST_PAUSES * sum(step.latency_s for step in recording.run.steps)


def figures(timing: Timing) -> Floats:
    """Wall time, mean power, the times to the first token and for each later one, and mean latency.

    Requests are compared by rank, not one by one: which of them meet in a step differs from run to run.
    """
    mean_watts = (timing.joules or np.nan) / timing.wall_s
    return np.concatenate(
        [[timing.wall_s, mean_watts], _by_rank(timing.ttft_s), _by_rank(timing.token_s), [timing.latency_s]]
    )


def _by_rank(seconds: Floats) -> Floats:
    """The mean of each band of `RANKS`."""
    if not len(seconds):
        return np.full(BANDS, np.nan)
    totals = np.concatenate([[0], np.sort(seconds).cumsum()])
    sums = np.interp(RANKS * len(seconds), np.arange(len(totals)), totals)
    means: Floats = np.maximum((sums[1:] - sums[:-1]) / (RANKS[1:] - RANKS[:-1]) / len(seconds), 1e-6)
    return means


def _noise(simulation: Simulation, wall_s: float, chaotic: bool) -> Floats:
    crowded = simulation.agents > 1
    wall = (CHAOS_NOISE if chaotic else WALL_NOISE) + crowded * WALL_SLACK_S / wall_s
    bands = np.full(BANDS, LATENCY_NOISE * (3 if chaotic else 1.5 if crowded else 1))
    quickest_tokens = LATENCY_NOISE if simulation.draft_rates else UNDISTURBED_NOISE
    return np.array([wall, ENERGY_NOISE + ENERGY_SLACK_S / wall_s, *bands, quickest_tokens, *bands[1:], bands[0]])
