"""A workload without text, sent as seeded token ids of exactly its lengths and sharing."""

from collections.abc import Iterator, Mapping, Sequence
from hashlib import shake_128
from math import inf
from typing import Literal

from msgspec.structs import replace

from loadgen.core.records import RunInfo
from loadgen.core.shape import Segment, StepShape, StepSize, TaskShape, conversations, shared_tokens
from loadgen.core.warnings import Caveat, Kind
from loadgen.workload.compaction import compacted
from loadgen.workload.conversation import Conversation, Ending, Reply, Request, Subagent, TextSample
from loadgen.workload.load import Load

ORDINARY_TOKEN_IDS = (1000, 30_000)  # past the control tokens, and inside the smallest common vocabulary
DEFAULT_MAX_WAIT_S = 10.0

# A log's and a capture's waits are those of people and tools. Those of a stored workload, or of a steady run's
# sessions, are as a run had them. The graded suite's agent never summarises its history.
Provenance = Literal["log", "capture", "stored", "steady", "suite", "built_in"]


class ReplayWorkload:
    kind = "trace"
    may_block = True

    def __init__(
        self,
        shapes: Sequence[TaskShape],
        load: Load,
        warnings: Sequence[Caveat] = (),
        text: TextSample | None = None,
        provenance: Provenance = "stored",
        stored_by: RunInfo | None = None,
    ) -> None:
        self._shapes, self._text = shapes, text
        self._load = load
        self.provenance, self.stored_by = provenance, stored_by
        self.context: int | None = None
        self.count: int | None = min(len(shapes), load.limit or len(shapes))
        self._has_arrivals = bool(load.rate) or any(self.arrival_s(number) for number in range(self.count))
        as_recorded = self._has_arrivals and not (load.rate or load.agents)
        self.real_pauses = load.has_people or as_recorded
        self.warnings = [*warnings, *too_few_tasks(len(shapes), load)]
        if self._has_arrivals and not (load.rate or load.has_people):
            self.warnings.append(
                Caveat(
                    Kind.CLIENT_LIMITS,
                    "No task starts before its recorded time, so tasks an hour cannot exceed the trace's own rate, "
                    "and --agents caps how many run at once.",
                    "--time-scale 0 measures what the server can do.",
                )
            )

    @property
    def is_steady(self) -> bool:
        """Whether it is measured in a window. Otherwise each task plays once from its start."""
        if self._load.has_people:
            return True
        if self._load.limit or self._has_arrivals:
            return False
        has_sessions = any(len(shape.steps) > 1 for shape in self._shapes)
        return self.provenance == "steady" or (self.provenance == "log" and has_sessions)

    @property
    def waits_cut(self) -> int:
        scale, shapes = self._load.time_scale, self._shapes[: self.count]
        return sum(step.delay_s * scale > self._max_wait_s(shape) for shape in shapes for step in shape.all_steps)

    def _max_wait_s(self, shape: TaskShape) -> float:
        """A fixed number of agents stands for a server that is kept busy, which one long pause would undo."""
        if self._load.max_wait is not None:
            return self._load.max_wait
        return DEFAULT_MAX_WAIT_S if self._has_recorded_waits(shape) and not self.real_pauses else inf

    def _has_recorded_waits(self, shape: TaskShape) -> bool:
        return shape.recorded_waits or self.provenance in ("log", "capture")

    def arrival_s(self, number: int) -> float | None:
        return paced_arrival_s(number, self._shapes[number].arrival_s, self._load)

    def text_sample(self) -> TextSample:
        return self._text or TextSample()

    def fit(self, context: int | None, scale: float = 1.0) -> None:
        """Compact what outgrows this context. The server counted `scale` times our own count of a text."""
        self.context = context

    def open(self, number: int) -> Conversation:
        return self.converse(number, self.shape(number))

    def converse(self, number: int, shape: TaskShape) -> Conversation:
        """`shape` is a turn at that task."""
        return TokenConversation(shape, self._load.seed)

    def shape(self, number: int) -> TaskShape:
        return compacted(self.whole(number), None if self.provenance == "suite" else self.context)

    def whole(self, number: int) -> TaskShape:
        """The task on a server with ample context. Pauses that stay whole are marked, so that agents can cut them."""
        shape = self._shapes[number]
        uncut = self.real_pauses and self._has_recorded_waits(shape) and has_long_waits(shape)
        return paced(replace(shape, task=number, recorded_waits=uncut), self._load, self._max_wait_s(shape))

    def sessions(self) -> list[TaskShape]:
        return [replace(self.whole(number), arrival_s=None) for number in range(self.count or 0)]


def has_long_waits(shape: TaskShape) -> bool:
    return any(step.delay_s > DEFAULT_MAX_WAIT_S for step in shape.all_steps)


def paced(shape: TaskShape, load: Load, max_wait_s: float = inf) -> TaskShape:
    """The task under --rate, --time-scale, --max-wait and --tool-delay."""
    arrival_s = paced_arrival_s(shape.task, shape.arrival_s, load)
    return replace(shape, steps=_paced_steps(shape.steps, load, max_wait_s), arrival_s=arrival_s)


def _paced_steps(steps: Sequence[StepShape], load: Load, max_wait_s: float) -> tuple[StepShape, ...]:
    return tuple(
        replace(
            step,
            delay_s=min(step.delay_s * load.time_scale, max_wait_s) + (load.tool_delay if index else 0),
            subagents=tuple(_paced_steps(subagent, load, max_wait_s) for subagent in step.subagents),
        )
        for index, step in enumerate(steps)
    )


def paced_arrival_s(number: int, recorded_s: float | None, load: Load) -> float | None:
    """--rate takes the place of a trace's own times."""
    if load.rate or not load.time_scale or recorded_s is None:
        return load.arrival_s(number)
    return recorded_s * load.time_scale


def too_few_tasks(count: int, load: Load) -> Iterator[Caveat]:
    if load.limit and load.limit > count:
        yield Caveat(
            Kind.UNUSED_SETTING,
            f"--limit is {load.limit:,} and the trace holds {count:,}. No task is repeated: it would be found cached.",
        )


def seeded_tokens(segment: Segment, seed: int) -> list[int]:
    """A longer segment of the same name begins with the same tokens, on every machine."""
    import numpy as np

    low, high = ORDINARY_TOKEN_IDS
    stream = shake_128(f"{seed}/{segment.id}".encode(errors="replace")).digest(4 * segment.tokens)
    token_ids: list[int] = (low + np.frombuffer(stream, "<u4") % (high - low)).tolist()
    return token_ids


class TokenConversation:
    def __init__(self, shape: TaskShape, seed: int, number: int = 0, replies: Mapping[str, list[int]] = {}) -> None:
        self.family = shape.family
        self._shape = shape
        self._seed = seed
        self._index = 0
        self._last_number = number  # its own, then that of the last sub-agent that it has started
        self._replies = dict(replies)  # a copy: a prompt's tokens must not depend on which sub-agent ends first

    def begin(self) -> Request:
        return self._request(shared=None)

    def advance(self, reply: Reply) -> Request | Ending:
        previous = self._shape.steps[self._index]
        self._replies[previous.output.id] = reply.token_ids
        self._index += 1
        if self._index == len(self._shape.steps):
            return Ending()
        shared = shared_tokens(previous.prompt, self._shape.steps[self._index].prompt)
        return self._request(shared if shared < previous.prompt_tokens else None)

    def bad_calls(self, reply: Reply) -> int:
        return 0

    def shape(self, measured: Sequence[StepSize]) -> TaskShape:
        return self._shape

    def _request(self, shared: int | None) -> Request:
        """A server can neither start from nothing nor say nothing."""
        step = self._shape.steps[self._index]
        token_ids: list[int] = []
        for segment in step.prompt if step.prompt_tokens else [Segment("", 1)]:
            token_ids += self._tokens(segment)
        return Request(
            token_ids=token_ids,
            forced_tokens=max(1, step.output.tokens),
            delay_s=step.delay_s,
            shared_tokens=shared,
            role=step.role,
            subagents=[self._start(steps) for steps in step.subagents],
        )

    def _start(self, steps: tuple[StepShape, ...]) -> Subagent:
        number = self._last_number + 1
        self._last_number += sum(1 for _ in conversations(steps))
        return Subagent(number, TokenConversation(replace(self._shape, steps=steps), self._seed, number, self._replies))

    def _tokens(self, segment: Segment) -> list[int]:
        """Seeded tokens also fill in for those of a reply that the server did not return."""
        said = self._replies.get(segment.id, [])[: segment.tokens]
        return said if len(said) == segment.tokens else said + seeded_tokens(segment, self._seed)[len(said) :]
