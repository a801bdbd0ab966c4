"""A plan's rows: the user's own flags with each speculation, KV type and number of GPUs, under several loads."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from loadgen.planning.candidate import NO_SPECULATION, Candidate
from loadgen.planning.capacity import DOUBLING_PAYS, Capacities, Effort, Trial
from loadgen.planning.levers import named_levers
from loadgen.planning.options import MAX_AGENTS
from loadgen.planning.question import Question
from loadgen.planning.results import Row
from loadgen.planning.speculations import with_speculation


def choice_of(candidate: Candidate, card: str, agents: int) -> dict[str, Any]:
    """The fields of a `Choice`."""
    flags = candidate.flags
    return {
        "card": card,
        "speculation": candidate.speculation,
        "kv_cache_dtype": flags.text("kv-cache-dtype") or "auto",
        "tensor_parallel_size": int(flags.text("tensor-parallel-size") or 1),
        "agents": agents,
    }


def variants_of(candidate: Candidate, question: Question) -> list[Candidate]:
    """With each mix of the KV types and the numbers of GPUs that the user named."""
    levers, variants = named_levers(question), []
    for values in product(*(lever.values for lever in levers)):
        variant = candidate
        for lever, value in zip(levers, values, strict=True):
            variant = variant.changed(lever.name, value)
        variants.append(variant)
    return variants


class Rows:
    """A view of what has been simulated, so that an interrupted plan has those that it got to."""

    def __init__(self, question: Question, capacities: Capacities, card: str, start: Candidate) -> None:
        self._question, self._capacities, self._card = question, capacities, card
        self._loads = [] if question.goals.users else question.row_loads
        variants = variants_of(start, question)
        self.candidates = [with_speculation(each, name) for each in variants for name in question.speculations]

    def simulate(self) -> None:
        if self._question.sweep.agents:
            self.add(self.candidates, self._loads, "quick")
        elif self._loads:
            startable = [each for each in self.candidates if not each.refusal]
            tried = self._capacities.each(f"Simulating {self._card}", self._double, startable)
            self._loads = sorted({*self._loads, *(load for loads in tried for load in loads)})

    def add(self, candidates: list[Candidate], loads: list[int], effort: Effort) -> None:
        self._loads = sorted({*self._loads, *loads})
        points = [
            (each, load, effort) for each, load in product(candidates, sorted(loads, reverse=True)) if not each.refusal
        ]
        self._capacities.each(f"Simulating {self._card}", lambda point: self._simulate(*point), points)

    def trials(self, candidate: Candidate) -> list[Trial]:
        """By load, each from its longest window."""
        known = self._capacities.known
        found = (known(candidate, load, "sure") or known(candidate, load, "quick") for load in self._loads)
        return [trial for trial in found if trial]

    def __iter__(self) -> Iterator[Row]:
        for candidate in self.candidates:
            if reason := self._capacities.refusal(candidate, self._loads):
                loads = self._question.row_loads[:1] if self._question.goals.users else self._question.row_loads
                yield from (Row(**choice_of(candidate, self._card, load), fits=False, reason=reason) for load in loads)
                continue
            plain = with_speculation(candidate, NO_SPECULATION)
            baselines = {trial.load: trial for trial in self.trials(plain)} if plain != candidate else {}
            yield from (self._row(trial, baselines.get(trial.load)) for trial in self.trials(candidate))

    def _simulate(self, candidate: Candidate, load: int, effort: Effort = "quick") -> Trial | None:
        if trial := self._capacities.trial(candidate, load, effort):
            self._capacities.thrashes(trial)
            if self._question.traffic.load.rate:
                self._capacities.trial(candidate, load, "arrivals")
        return trial

    def _double(self, candidate: Candidate) -> list[int]:
        """Through the usual loads, unless it has slowed down beyond the limits, and on for as long as that pays."""
        loads, before = [self._loads[0]], 0.0
        while (trial := self._simulate(candidate, loads[-1])) and 2 * trial.load <= MAX_AGENTS:
            rises = trial.rate > DOUBLING_PAYS * before
            if not ((rises or trial.within) if trial.load < self._loads[-1] else (rises and trial.within)):
                break
            loads, before = [*loads, 2 * trial.load], trial.rate
        return loads

    def _row(self, trial: Trial, baseline: Trial | None) -> Row:
        arrivals = self._capacities.known(trial.candidate, trial.load, "arrivals")
        row = Row(
            **choice_of(trial.candidate, self._card, trial.load),
            fits=True,
            max_model_len=trial.candidate.server.engine.max_model_len,
            capacity_per_hour=trial.rate,
            capacity_interval=trial.summary.rate.interval,
            thrashes=self._capacities.thrashes(trial),
            within_limits=(arrivals if arrivals and not arrivals.summary.overloaded else trial).strain <= 1,
            summary=(arrivals or trial).summary,
        )
        if baseline and baseline.rate and not trial.counts_people:
            ratio = trial.over(baseline)
            row.change, row.verdict = ratio.change, ratio.verdict
        return row
