"""Figures over a workload's tasks, gathered one task at a time."""

import heapq
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from random import Random
from statistics import fmean
from typing import Self

from msgspec import Struct

from loadgen.core.shape import Prompt, StepShape, TaskShape, conversations, shared_tokens
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.recent import RecentPrefixes

CUT_SHARE = 0.1
TASKS_KEPT = 128
DRAWS = 50


class Sizes(Struct, frozen=True):
    p50: int
    p95: int
    max: int

    @classmethod
    def of(cls, counts: Counter[int]) -> Self | None:
        sizes = sorted(counts)
        up_to = list(accumulate(counts[size] for size in sizes))
        return cls(*(sizes[bisect_left(up_to, share * up_to[-1])] for share in (0.5, 0.95, 1))) if sizes else None


class KvNeed(Struct, frozen=True):
    """The tokens that so many agents hold at once, with what they share counted once."""

    agents: int
    typical: int  # each at a random step
    peak: int  # the longest tasks, each at its longest
    scaled: bool  # up from fewer tasks than agents


class _BestCaseCache:
    def __init__(self, notes: Notes) -> None:
        self._lengths = RecentPrefixes[int](notes)  # of each segment, by all that leads up to it
        self._stem: Prompt = ()  # the latest context but for its last segment: the next one mostly begins with it
        self._stem_key = self._stem_tokens = 0

    def add(self, context: Prompt) -> int:
        """Hold these tokens, and say how many of them were held already."""
        if context[: len(self._stem)] != self._stem:
            self._stem, self._stem_key, self._stem_tokens = (), 0, 0
        held, rest = self._stem_tokens, context[len(self._stem) :]
        for place, (key, tokens) in enumerate(_keyed(rest, self._stem_key, self._stem_tokens), 1):
            before = self._lengths.get(key) or 0
            held += min(tokens, before)
            self._lengths.keep(key, max(tokens, before))
            if place < len(rest):
                self._stem_key, self._stem_tokens = key, self._stem_tokens + tokens
        self._stem += rest[:-1]
        return held

    def held(self, context: Prompt) -> int:
        return sum(min(tokens, self._lengths.get(key) or 0) for key, tokens in _keyed(context))


def _keyed(context: Prompt, key: int = 0, start: int = 0) -> Iterator[tuple[int, int]]:
    for name, tokens in context:
        key = hash((key, start, name))
        start += tokens
        yield key, tokens


class Survey:
    def __init__(self, block_size: int, notes: Notes) -> None:
        self.steps, self.first_prompts, self.longest_contexts = Counter[int](), Counter[int](), Counter[int]()  # tasks
        self.growths, self.outputs = Counter[int](), Counter[int]()  # steps
        self.prompt_tokens = self.cached_tokens = self.cached_within_tasks = self.cut_steps = 0
        self.subagents = self._tasks = 0
        self.delay_s = 0.0
        self.last_arrival_s: float | None = None
        self._block_size = block_size
        self._notes = notes
        self._cache = _BestCaseCache(notes)
        self._rng = Random(0)
        self._sampled: list[tuple[float, int, TaskShape]] = []  # heaps, of the tasks with the greatest keys
        self._longest: list[tuple[float, int, TaskShape]] = []

    @property
    def output_tokens(self) -> int:
        return sum(tokens * steps for tokens, steps in self.outputs.items())

    def add(self, task: TaskShape) -> None:
        """Each sub-agent counts as a task."""
        for steps in conversations(task.steps):
            self._add(TaskShape(self._tasks, task.family, tuple(steps), task.arrival_s))
            self._tasks += 1
        self.subagents += sum(len(step.subagents) for step in task.all_steps)

    def _add(self, task: TaskShape) -> None:
        prompts = [step.prompt_tokens for step in task.steps]
        longest = max(tokens + step.output.tokens for tokens, step in zip(prompts, task.steps, strict=True))
        self.steps[len(task.steps)] += 1
        self.first_prompts[prompts[0]] += 1
        self.longest_contexts[longest] += 1
        self.outputs.update(step.output.tokens for step in task.steps)
        self.prompt_tokens += sum(prompts)
        self.delay_s += sum(step.delay_s for step in task.steps)
        if task.arrival_s is not None:
            self.last_arrival_s = max(task.arrival_s, self.last_arrival_s or 0.0)
        self.cached_tokens += self._cached(task, prompts, self._cache)
        self.cached_within_tasks += self._cached(task, prompts, _BestCaseCache(self._notes))
        for (previous, step), (before, after) in zip(pairwise(task.steps), pairwise(prompts), strict=True):
            if shared_tokens(previous.prompt, step.prompt) < (1 - CUT_SHARE) * before:
                self.cut_steps += 1
            else:
                self.growths[after - before] += 1
        _keep(self._longest, longest, task)
        _keep(self._sampled, self._rng.random() ** (1 / len(task.steps)), task)  # a long task holds its agent longer

    def share(self, tokens: int) -> float | None:
        return tokens / self.prompt_tokens if self.prompt_tokens else None

    def kv_need(self, agents: int) -> KvNeed:
        rng, count = Random(0), min(agents, len(self._longest))
        draws = ([rng.choice(task.steps) for *_, task in rng.sample(self._sampled, count)] for _ in range(DRAWS))
        typical = fmean(_distinct_tokens(steps, _BestCaseCache(self._notes)) for steps in draws)
        longest = [max(task.steps, key=_context_tokens) for *_, task in self._longest]
        peak = _most_distinct_tokens(longest, count, _BestCaseCache(self._notes))
        return KvNeed(agents, round(typical * agents / count), round(peak * agents / count), scaled=agents > count)

    def _cached(self, task: TaskShape, prompts: Sequence[int], cache: _BestCaseCache) -> int:
        """A hit is whole blocks, short of the prompt's last token. A reply's last token is never computed."""
        cached = 0
        for index, step in enumerate(task.steps):
            if index and task.steps[index - 1].output.id in dict(step.prompt):
                previous = task.steps[index - 1]
                cache.add((*previous.prompt, previous.output._replace(tokens=max(0, previous.output.tokens - 1))))
            cached += max(0, min(cache.add(step.prompt), prompts[index] - 1)) // self._block_size * self._block_size
        return cached


def _keep(heap: list[tuple[float, int, TaskShape]], key: float, task: TaskShape) -> None:
    (heapq.heappush if len(heap) < TASKS_KEPT else heapq.heappushpop)(heap, (key, task.task, task))


def _context_tokens(step: StepShape) -> int:
    return step.prompt_tokens + step.output.tokens


def _distinct_tokens(steps: Iterable[StepShape], cache: _BestCaseCache) -> int:
    return sum(_context_tokens(step) - cache.add(step.prompt) for step in steps)


def _most_distinct_tokens(steps: list[StepShape], count: int, cache: _BestCaseCache) -> int:
    """Of `count` of the steps, each chosen for adding the most: the longest may be copies of one another."""
    total = 0
    for _ in range(count):
        steps.sort(key=lambda step: _context_tokens(step) - cache.held(step.prompt))
        total += _context_tokens(steps[-1]) - cache.add(steps.pop().prompt)
    return total
