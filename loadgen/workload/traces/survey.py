"""Figures over a workload's tasks, gathered one task at a time."""

import heapq
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from random import Random
from statistics import fmean
from typing import Self

from msgspec import Struct

from loadgen.core.shape import Prompt, StepShape, TaskShape, shared_tokens
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.tasks.prefix_tree import RecentPrefixes

CUT_SHARE = 0.1
TASKS_KEPT = 128
DRAWS = 50

_Kept = tuple[float, int, tuple[StepShape, ...]]  # a key, a number and a task


class Sizes(Struct, frozen=True):
    p50: int
    p95: int
    max: int

    @classmethod
    def of(cls, counts: Mapping[int, int]) -> Self | None:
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
        key, start, lengths = self._stem_key, self._stem_tokens, self._lengths
        held = start
        for name, tokens in context[len(self._stem) :]:
            self._stem_key, self._stem_tokens = key, start
            before = lengths.get(key := hash((key, start, name)), 0)
            if before < tokens:
                lengths.keep(key, tokens)
            elif before:
                lengths.move_to_end(key)
            held += before if before < tokens else tokens
            start += tokens
        if len(context) > len(self._stem):
            self._stem = context[:-1]
        return held

    def held(self, context: Prompt) -> int:
        return sum(min(tokens, self._lengths.get(key) or 0) for key, tokens in _keyed(context))


def _keyed(context: Prompt) -> Iterator[tuple[int, int]]:
    key = start = 0
    for name, tokens in context:
        key = hash((key, start, name))
        start += tokens
        yield key, tokens


class Survey:
    def __init__(self, block_size: int, notes: Notes) -> None:
        self.steps, self.first_prompts, self.longest_contexts = _counts(), _counts(), _counts()  # tasks
        self.growths, self.outputs = _counts(), _counts()  # steps
        self.prompt_tokens = self.cached_tokens = self.cached_within_tasks = self.cut_steps = 0
        self.subagents = self._tasks = 0
        self.delay_s = 0.0
        self.last_arrival_s: float | None = None
        self._block_size = block_size
        self._notes = notes
        self._cache = _BestCaseCache(notes)
        self._rng = Random(0)
        self._sampled: list[_Kept] = []  # heaps, of the tasks with the greatest keys
        self._longest: list[_Kept] = []

    @property
    def output_tokens(self) -> int:
        return sum(tokens * steps for tokens, steps in self.outputs.items())

    def add(self, task: TaskShape) -> None:
        """Each sub-agent counts as a task."""
        if task.arrival_s is not None and task.arrival_s >= (self.last_arrival_s or 0.0):
            self.last_arrival_s = task.arrival_s
        self._add(task.steps)

    def _add(self, steps: tuple[StepShape, ...]) -> None:
        """A hit is whole blocks, short of the prompt's last token. A reply's last token is never computed."""
        own_cache = _BestCaseCache(self._notes) if len(steps) > 1 else None
        previous, before, longest, size = None, 0, 0, self._block_size
        for step in steps:
            for subagent in step.subagents:
                self.subagents += 1
                self._add(subagent)
            tokens = sum([segment[1] for segment in step.prompt])
            longest = max(longest, tokens + step.output.tokens)
            self.outputs[step.output.tokens] += 1
            self.prompt_tokens += tokens
            self.delay_s += step.delay_s
            if previous and own_cache:
                self._add_later(previous, step, before, tokens, own_cache)
            else:
                self.first_prompts[tokens] += 1
            if tokens:
                self.cached_tokens += min(self._cache.add(step.prompt), tokens - 1) // size * size
            if tokens and own_cache:
                self.cached_within_tasks += min(own_cache.add(step.prompt), tokens - 1) // size * size
            previous, before = step, tokens
        self.steps[len(steps)] += 1
        self.longest_contexts[longest] += 1
        self._tasks += 1
        _keep(self._longest, (longest, self._tasks, steps))
        _keep(
            self._sampled, (self._rng.random() ** (1 / len(steps)), self._tasks, steps)
        )  # a long task holds its agent longer

    def _add_later(self, previous: StepShape, step: StepShape, before: int, after: int, own: _BestCaseCache) -> None:
        if previous.output.id in dict(step.prompt):
            said = (*previous.prompt, previous.output._replace(tokens=max(0, previous.output.tokens - 1)))
            self._cache.add(said)
            own.add(said)
        if shared_tokens(previous.prompt, step.prompt) < (1 - CUT_SHARE) * before:
            self.cut_steps += 1
        else:
            self.growths[after - before] += 1

    def share(self, tokens: int) -> float | None:
        return tokens / self.prompt_tokens if self.prompt_tokens else None

    def kv_need(self, agents: int) -> KvNeed:
        rng, count = Random(0), min(agents, len(self._longest))
        draws = ([rng.choice(steps) for *_, steps in rng.sample(self._sampled, count)] for _ in range(DRAWS))
        typical = fmean(_distinct_tokens(steps, _BestCaseCache(self._notes)) for steps in draws)
        longest = [max(steps, key=_context_tokens) for *_, steps in self._longest]
        peak = _most_distinct_tokens(longest, count, _BestCaseCache(self._notes))
        return KvNeed(agents, round(typical * agents / count), round(peak * agents / count), scaled=agents > count)


def _counts() -> defaultdict[int, int]:
    return defaultdict(int)  # twice as quick as a Counter


def _keep(heap: list[_Kept], task: _Kept) -> None:
    if len(heap) < TASKS_KEPT:
        heapq.heappush(heap, task)
    elif task[0] >= heap[0][0]:
        heapq.heapreplace(heap, task)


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
