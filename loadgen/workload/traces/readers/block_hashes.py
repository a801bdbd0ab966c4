"""Prompts that were recorded as the hashes of their blocks: Mooncake's, Alibaba Bailian's and kv-cache-tester's."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import chain, islice
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from loadgen.core.shape import Prompt, Segment, StepShape, TaskShape, first_tokens
from loadgen.workload.traces.calls import Call, CallUsage
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.records import Record, Time, Tokens
from loadgen.workload.traces.tasks.prefix_tree import Position, PrefixTree
from loadgen.workload.traces.tasks.traffic import by_arrival

MOONCAKE_BLOCK = 512
BAILIAN_BLOCK = 16
LARGEST_BLOCK = 2**16
LINES_THAT_TELL_THE_BLOCK = 1000

BlockIds = list[int | str]


class BlockScope:
    """Within one scope, prompts share the blocks for which their ids agree from the start."""

    def __init__(self, tree: PrefixTree, block_size: int) -> None:
        self._tree = tree
        self._root: Position = tree.new_root()
        self._block_size = block_size

    def prompt(self, ids: Sequence[int | str], tokens: int, name: str, record: Record) -> Prompt:
        """A last, partial block may have an id. If it has none it is the request's own, and is called `name`."""
        size = self._block_size
        if abs(tokens - len(ids) * size) >= size:
            raise record.fault(
                f"a prompt of {tokens:,} tokens cannot have {len(ids):,} `hash_ids` for blocks of {size} tokens. "
                "Mend or remove that record."
            )
        pieces, whole = array("q", map(hash, ids)), tokens // size
        place, count = self._tree.follow(self._root, pieces)
        if count < whole:
            place = self._tree.grow(place, pieces[count:whole], range(size, (whole - count + 1) * size, size))
        if not (rest := tokens - whole * size):
            return place.prompt()
        if count > whole:
            return first_tokens(place.prompt(), tokens)
        if whole < len(ids):
            return self._tree.set_aside(place, pieces[whole:], size, rest)
        return (*place.prompt(), Segment(name, rest))


class _Blocks(Struct):
    input_length: Tokens | None = None
    hash_ids: BlockIds | None = None


def fitting_scope(records: Iterable[Record], notes: Notes) -> tuple[BlockScope, Iterator[Record]]:
    """No line states the size of a block. It is Mooncake's if that fits the first lines, or the roundest that does."""
    records = iter(records)
    sample = list(islice(records, LINES_THAT_TELL_THE_BLOCK))
    least, most = 1, LARGEST_BLOCK
    for line in (record.read(_Blocks) for record in sample):
        if line.input_length and (count := len(line.hash_ids or ())):
            least = max(least, line.input_length // (count + 1) + 1)
            most = min(most, (line.input_length - 1) // (count - 1) if count > 1 else most)
    size = MOONCAKE_BLOCK
    if least <= most and not least <= size <= most:
        size = max(range(least, most + 1), key=lambda size: size & -size)
        notes.add(f"The `hash_ids` do not fit blocks of {MOONCAKE_BLOCK} tokens, and are read as blocks of {size}.")
    return BlockScope(PrefixTree(notes), size), chain(iter(sample), records)


class _MooncakeLine(Struct):
    timestamp: Time  # in milliseconds
    input_length: Tokens
    output_length: Tokens
    hash_ids: BlockIds | None = None
    session_id: int | str | None = None


def read_mooncake(records: Iterable[Record], limit: int | None, notes: Notes) -> Iterator[TaskShape]:
    """A request a line, with its arrival. Nothing names a conversation."""
    notes.add(
        "A Mooncake trace names no conversations, so each request is a task of one step, and `reuse` is unknown. "
        "Read the cached fraction."
    )
    scope, records = fitting_scope(records, notes)
    first_ms = None
    for task, (timestamp, step) in enumerate(by_arrival(_mooncake_steps(islice(records, limit), scope))):
        first_ms = timestamp if first_ms is None else first_ms
        yield TaskShape(task, "mooncake", (step,), arrival_s=(timestamp - first_ms) / 1000)


def _mooncake_steps(records: Iterable[Record], scope: BlockScope) -> Iterator[tuple[float, str, StepShape]]:
    for place, record in enumerate(records):
        line = record.read(_MooncakeLine)
        if line.session_id is not None:
            raise record.fault("this line names a session, as AIPerf's do. Give --trace-format aiperf.")
        name, tokens = f"{place}.0", line.input_length
        prompt = scope.prompt(line.hash_ids, tokens, name, record) if line.hash_ids else (Segment(name, tokens),)
        yield line.timestamp, record.where, StepShape(prompt, Segment(f"{place}.0:out", line.output_length))


class _BailianLine(Struct):
    chat_id: int | str
    parent_chat_id: int | str | None  # -1 at a conversation's start
    timestamp: Time
    input_length: Tokens
    output_length: Tokens
    hash_ids: BlockIds


def read_bailian(records: Iterable[Record], notes: Notes) -> Iterator[Call]:
    """Mooncake's lines, but in seconds, and each naming the turn before it."""
    scope = BlockScope(PrefixTree(notes), BAILIAN_BLOCK)
    turns: list[tuple[float, int | str, int | str | None, Call]] = []
    for place, record in enumerate(records):
        line = record.read(_BailianLine)
        prompt = scope.prompt(line.hash_ids, line.input_length, f"b{place}", record)
        call = Call(hashed=prompt, usage=CallUsage(line.input_length, line.output_length), start_s=line.timestamp)
        turns.append((line.timestamp, line.chat_id, line.parent_chat_id, call))
    roots: dict[int | str | None, str] = {}
    for _, chat, parent, call in sorted(turns, key=lambda turn: turn[0]):
        call.conversation = roots[chat] = roots.get(parent) or f"chat {chat}"
        yield call


class _Agent(Struct):
    requests: list[dict[str, Any]]


class _Conversation(Struct):
    block_size: Annotated[int, Meta(ge=1, le=LARGEST_BLOCK)] = 64
    hash_id_scope: Literal["local", "global"] | None = None


class _Entry(Struct):
    t: Time | None = None


class _Request(Struct, kw_only=True):
    prompt_tokens: Tokens = field(name="in")
    output_tokens: Tokens = field(name="out")
    hash_ids: BlockIds
    api_time: Time | None = None
    think_time: Time | None = None  # before this request


def read_kv_cache_tester(records: Iterable[Record], notes: Notes) -> Iterator[Iterator[Call]]:
    """A record is a coding agent's conversation, with its sub-agents nested inside."""
    new_scope = partial(BlockScope, PrefixTree(notes))
    global_scope = cache(new_scope)
    for number, record in enumerate(records):
        conversation = record.read(_Conversation)
        scope = (global_scope if conversation.hash_id_scope == "global" else new_scope)(conversation.block_size)
        yield _agents_calls(record, str(number), None, 0.0, scope, notes)


def _agents_calls(
    agent: Record, name: str, parent: str | None, begin_s: float | None, scope: BlockScope, notes: Notes
) -> Iterator[Call]:
    """A sub-agent's `t` counts from its own start."""
    entries = agent.read(_Agent).requests
    notes.add("Agents without a request {} were skipped.", agent.where, times=not entries)
    for place, fields in enumerate(entries, 1):
        record = agent._replace(fields=fields, where=f"{agent.where}, request {place}")
        t = record.read(_Entry).t
        start_s = None if t is None or begin_s is None else begin_s + t
        if fields.get("type") == "subagent":
            yield from _agents_calls(record, f"{name}-{place}", name, start_s, scope, notes)
            continue
        request = record.read(_Request)
        yield Call(
            where=record.where,
            hashed=scope.prompt(request.hash_ids, request.prompt_tokens, f"{name}-{place}", record),
            usage=CallUsage(request.prompt_tokens, request.output_tokens),
            start_s=start_s,
            end_s=None if start_s is None or request.api_time is None else start_s + request.api_time,
            wait_s=request.think_time,
            conversation=name,
            parent=parent,
        )
