"""kv-cache-tester's traces: a coding agent's conversation as block hashes, with its sub-agents nested inside."""

from collections.abc import Iterable, Iterator
from functools import cache, partial
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from loadgen.workload.traces.blocks import BlockIds, BlockScope
from loadgen.workload.traces.calls import Call, CallUsage
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.records import Record, Time, Tokens
from loadgen.workload.traces.tasks.prefix_tree import PrefixTree


class _Agent(Struct):
    requests: list[dict[str, Any]]


class _Conversation(Struct):
    block_size: Annotated[int, Meta(ge=1, le=2**16)] = 64
    hash_id_scope: Literal["local", "global"] | None = None


class _Entry(Struct):
    t: Time | None = None


class _Request(Struct, kw_only=True):
    prompt_tokens: Tokens = field(name="in")
    output_tokens: Tokens = field(name="out")
    hash_ids: BlockIds
    api_time: Time | None = None
    think_time: Time | None = None  # before this request


def read(records: Iterable[Record], notes: Notes) -> Iterator[Iterator[Call]]:
    """The calls of each record."""
    new_scope = partial(BlockScope, PrefixTree(notes))
    global_scope = cache(new_scope)
    for number, record in enumerate(records):
        conversation = record.read(_Conversation)
        scope = (global_scope if conversation.hash_id_scope == "global" else new_scope)(conversation.block_size)
        yield _calls(record, str(number), None, 0.0, scope, notes)


def _calls(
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
            yield from _calls(record, f"{name}-{place}", name, start_s, scope, notes)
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
