"""`loadgen inspect`: the shape of a workload, before any server has seen it."""

import gc
import heapq
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from random import Random
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Literal, Self

import msgspec
from msgspec import Struct

from loadgen.core.errors import InputError, listed, require_range
from loadgen.core.files import writing
from loadgen.core.records import ServerInfo
from loadgen.core.result import Result
from loadgen.core.run_folder import line_of, read_info
from loadgen.core.shape import Prompt, StepShape, TaskShape, shared_tokens
from loadgen.core.vllm.releases.release import choose_release
from loadgen.core.warnings import Caveat
from loadgen.workload.compaction import ContextCost, ContextCosts
from loadgen.workload.load import MAX_AGENTS, Load
from loadgen.workload.long_shapes import LONG_SHAPES
from loadgen.workload.replay import has_long_waits
from loadgen.workload.sources import make_workload
from loadgen.workload.suite.families import BUILT_IN, DEFAULT_SUITE
from loadgen.workload.traces.misses.diagnosis import Diagnosis, Miss
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.tasks.prefix_tree import RecentPrefixes
from loadgen.workload.traces.trace import USUAL_BLOCK_SIZE, Trace

CUT_SHARE = 0.1
TASKS_KEPT = 128
DRAWS = 50

_Kept = tuple[float, int, tuple[StepShape, ...]]  # a key, a number and a task

Counting = Literal["recorded", "tokenizer", "estimated"]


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


class Cure(msgspec.Struct, kw_only=True):
    """What mending a cause is worth, by simulation."""

    cause: str  # or `all`
    agents: int
    tasks_per_hour: float | None
    mended_tasks_per_hour: float | None


class Inspection(Result, kw_only=True):
    format: str
    vllm_version: str | None = None  # where the block size or the cures are those of a release
    token_counts: Counting
    tasks: int  # sub-agents counted apart
    subagents: int = 0
    steps: int
    prompt_tokens: int
    output_tokens: int
    steps_per_task: Sizes | None
    first_prompt: Sizes | None
    growth_per_step: Sizes | None  # of the prompt, over the steps that cut nothing
    output_per_step: Sizes | None
    longest_context: Sizes | None  # each task's, prompt and reply together
    shorter_contexts: list[ContextCost] = []
    cut_steps: int  # those that drop or rewrite over a tenth of the previous prompt
    delay_s: float  # between steps, in all
    last_arrival_s: float | None
    block_size: int
    best_cached_fraction: float | None  # with a cache that never forgets
    best_cached_fraction_within_tasks: float | None
    recorded_cached_fraction: float | None = None  # by the server that the log saw
    reusable_fraction: float | None = None  # the best, with the misses mended
    misses: list[Miss] = []  # the client's, largest first
    server_misses: list[Miss] = []
    cures: list[Cure] = []
    kv_tokens: list[KvNeed]
    saved: str | None
    warnings: list[Caveat]


def inspect_trace(
    trace: Path | str,
    *,
    agents: int | Sequence[int] = (1, 2, 4, 8, 16, 32),
    block_size: int | None = None,
    vllm_version: str | None = None,
    limit: int | None = None,
    tokenizer: Path | str | None = None,
    trace_format: str | None = None,
    trace_model: str | None = None,
    context: int | None = None,
    out: Path | str | None = None,
) -> Inspection:
    """Size a trace, a run folder or task families, and save the result as a workload.jsonl at `out`, if given."""
    require_range("--block-size", block_size, 1)
    counts: list[int] = listed(agents)
    for count in counts:
        require_range("--agents", count, 1, MAX_AGENTS)
    if out is not None and Path(out).exists():
        raise InputError(f"{out} already exists. Give --out the name of a new file.")
    path, source, server = Path(trace), None, recorded_server(Path(trace))
    release = None if vllm_version is None else choose_release(vllm_version)
    if release and not block_size:
        ran_on_it = server.vllm_version == release.asked_for
        block_size = (ran_on_it and server.block_size) or release.table.default_block_size
    load = Load(
        tasks=str(path) if _names_families(path) else DEFAULT_SUITE,
        trace=None if _names_families(path) else path,
        limit=limit,
        tokenizer=tokenizer,
        trace_format=trace_format,
        trace_model=trace_model,
        context=context,
    )
    if load.trace is None:
        notes, shapes = _families(load)
    else:
        source = Trace(path, load, block_size=block_size)
        notes, shapes = source.notes, (shape for shape, _ in source.tasks())
    block_size = source.tally.block_size if source else block_size or USUAL_BLOCK_SIZE
    survey, costs = Survey(block_size, notes), ContextCosts()
    if out is not None and source and source.provenance in ("log", "capture"):
        shapes = (msgspec.structs.replace(shape, recorded_waits=has_long_waits(shape)) for shape in shapes)
    with _without_collecting():
        for shape in shapes if out is None else _saving(shapes, Path(out)):
            survey.add(shape)
            costs.add(shape)
    diagnosis = source.diagnosis() if source else Diagnosis()
    of_text: Counting = "estimated" if tokenizer is None or (source and source.format == "workload") else "tokenizer"
    return Inspection(
        format=source.format if source else "suite",
        vllm_version=release.version if release else None,
        token_counts="recorded" if source and source.counts_recorded and not source.is_fitted else of_text,
        tasks=sum(survey.steps.values()),
        subagents=survey.subagents,
        steps=sum(survey.outputs.values()),
        prompt_tokens=survey.prompt_tokens,
        output_tokens=survey.output_tokens,
        steps_per_task=Sizes.of(survey.steps),
        first_prompt=Sizes.of(survey.first_prompts),
        growth_per_step=Sizes.of(survey.growths),
        output_per_step=Sizes.of(survey.outputs),
        longest_context=Sizes.of(survey.longest_contexts),
        shorter_contexts=costs.shorter(),
        cut_steps=survey.cut_steps,
        delay_s=round(survey.delay_s + (source.joined.subagent_s if source else 0), 6),
        last_arrival_s=survey.last_arrival_s,
        block_size=block_size,
        best_cached_fraction=survey.share(survey.cached_tokens),
        best_cached_fraction_within_tasks=survey.share(survey.cached_within_tasks),
        recorded_cached_fraction=diagnosis.recorded_cached_fraction,
        reusable_fraction=survey.share(survey.cached_tokens + sum(miss.lost_tokens for miss in diagnosis.misses)),
        misses=diagnosis.misses,
        server_misses=diagnosis.server_misses,
        kv_tokens=[survey.kv_need(count) for count in counts],
        saved=None if out is None else str(out),
        warnings=[*(release.caveats if release else ()), *notes.warnings()],
    )


def recorded_server(trace: Path) -> ServerInfo:
    """Nothing is known of it unless the trace is a run folder."""
    return read_info(trace).server if (trace / "run.json").is_file() else ServerInfo()


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Reading makes no reference cycles, and looking for them takes a sixth of its time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _families(load: Load) -> tuple[Notes, Iterable[TaskShape]]:
    suite, notes = make_workload(load), Notes()
    for warning in suite.warnings:
        notes.add(warning)
    return notes, map(suite.shape, range(suite.count or 0))


def _names_families(path: Path) -> bool:
    built_in = () if path.exists() else (DEFAULT_SUITE, *BUILT_IN, *LONG_SHAPES)
    return all(name.endswith(".py") or name.strip() in built_in for name in str(path).split(","))


def _saving(shapes: Iterable[TaskShape], out: Path) -> Iterator[TaskShape]:
    """The file appears only once it is whole, since half a workload would pass for one."""
    with writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=out.parent) as scratch:
            with (draft := Path(scratch, out.name)).open("wb") as file:
                for shape in shapes:
                    file.write(msgspec.json.encode(line_of(shape)) + b"\n")
                    yield shape
            draft.rename(out)
