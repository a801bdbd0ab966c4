"""`coding` and `support`: endless, seeded workloads without text, for agents that run longer than the suite's.

Only statistics are taken from public traces; docs/reference/plan.md says which, and what is assumed.
"""

from collections.abc import Callable
from math import log
from random import Random
from typing import NamedTuple

from loadgen.core.shape import StepSize, TaskShape, growing_task
from loadgen.core.warnings import Caveat, Kind
from loadgen.workload.load import Load
from loadgen.workload.replay import ReplayWorkload, paced

SESSIONS = 128


class _LogNormal(NamedTuple):
    median: float
    spread: float  # the standard deviation of the logarithm
    most: float

    def draw(self, rng: Random) -> float:
        return min(self.most, rng.lognormvariate(log(self.median), self.spread))

    def count(self, rng: Random) -> int:
        return max(1, round(self.draw(rng)))


# After a Claude Code session in kv-cache-tester (Callan Fox, WEKA); the tools' time after MLPerf's agentic coding set.
CODING_PREFIX = 15_330
CODING_CONTEXT = (30_000, 100_000)
_CODING_REQUEST = _LogNormal(490, 0.5, 3000)
_CODING_REPLY = _LogNormal(360, 0.95, 2600)
_CODING_RESULT = _LogNormal(380, 1.5, 13_000)
_CODING_TOOL_S = _LogNormal(0.08, 0.65, 3)

# After tau-bench's airline conversations (Sierra). They hold no tool definitions and no times, so those are assumed.
SUPPORT_PREFIX = 1400 + 2000
_SUPPORT_STEPS = _LogNormal(11.4, 0.48, 30)
_SUPPORT_REPLY = _LogNormal(62, 0.64, 540)
_SUPPORT_RESULT = _LogNormal(150, 1.3, 3000)
_PERSONS_WORDS = _LogNormal(35, 0.3, 120)
_PERSONS_SHARE = 0.54  # of the steps after the first; the others follow a tool
_PERSONS_PAUSE_S = _LogNormal(15, 0.7, 120)
_SUPPORT_TOOL_S = _LogNormal(0.2, 0.5, 3)


def coding_context(load: Load) -> int:
    return load.context or CODING_CONTEXT[1]


def _coding(rng: Random, load: Load) -> tuple[int, list[StepSize]]:
    """Works until its context reaches a size drawn from the range. --context stretches what follows the prefix."""
    longest = coding_context(load)
    prefix = min(CODING_PREFIX, longest // 2)
    room = longest - prefix
    goal = prefix + (rng.uniform(*CODING_CONTEXT) - CODING_PREFIX) * room / (CODING_CONTEXT[1] - CODING_PREFIX)
    steps = [StepSize(prefix + min(_CODING_REQUEST.count(rng), room // 2), min(_CODING_REPLY.count(rng), room // 2))]
    while (context := steps[-1].prompt_tokens + steps[-1].output_tokens) < goal:
        result, reply = _CODING_RESULT.count(rng), _CODING_REPLY.count(rng)
        if context + result + reply > longest:
            break
        steps.append(StepSize(context + result, reply, _CODING_TOOL_S.draw(rng)))
    return prefix, steps


def _support(rng: Random, load: Load) -> tuple[int, list[StepSize]]:
    steps = [StepSize(SUPPORT_PREFIX + _PERSONS_WORDS.count(rng), _SUPPORT_REPLY.count(rng))]
    for _ in range(_SUPPORT_STEPS.count(rng) - 1):
        by_person = rng.random() < _PERSONS_SHARE
        added, wait = (_PERSONS_WORDS, _PERSONS_PAUSE_S) if by_person else (_SUPPORT_RESULT, _SUPPORT_TOOL_S)
        context = steps[-1].prompt_tokens + steps[-1].output_tokens
        steps.append(StepSize(context + added.count(rng), _SUPPORT_REPLY.count(rng), wait.draw(rng)))
    return SUPPORT_PREFIX, steps


class _Kind(NamedTuple):
    draw: Callable[[Random, Load], tuple[int, list[StepSize]]]  # the shared prefix's tokens, and the steps
    default_tasks: int
    typical_seed: int  # its first `SESSIONS` tasks are of the long run's mean size, which a test holds
    assumed: str


LONG_SHAPES = {
    "coding": _Kind(_coding, 48, 55, "Within a task, its agents never wait for a person."),
    "support": _Kind(_support, 96, 119, "A person's reply is assumed to take about 15 s."),
}


class LongShapeWorkload(ReplayWorkload):
    def __init__(self, load: Load) -> None:
        super().__init__((), load, provenance="built_in")
        self._kind = LONG_SHAPES[load.tasks]
        self.count = self._kind.default_tasks if self.is_steady else load.task_count(default=self._kind.default_tasks)
        self.warnings = [
            Caveat(
                Kind.ASSUMED,
                f"`{load.tasks}` is a made-up workload without text, sized after public traces. {self._kind.assumed}",
                "--trace takes your own traffic.",
            )
        ]

    @property
    def is_steady(self) -> bool:
        return not (self._load.limit or self._load.rate)

    def arrival_s(self, number: int) -> float | None:
        return self._load.arrival_s(number)

    def whole(self, number: int) -> TaskShape:
        return self._drawn(number, self._load.seed)

    def sessions(self) -> list[TaskShape]:
        """The same under every seed, which only chooses their order and the starting points."""
        return [self._drawn(number, self._kind.typical_seed) for number in range(self._load.limit or SESSIONS)]

    def _drawn(self, number: int, seed: int) -> TaskShape:
        load = self._load
        prefix, steps = self._kind.draw(Random(f"{seed}/{load.tasks}/{number}"), load)
        return paced(growing_task(number, load.tasks, prefix, steps, scripted=load.scripted), load)
