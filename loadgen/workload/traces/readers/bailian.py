"""Alibaba Bailian's traces: Mooncake's lines, but in seconds, in blocks of 16, and each naming the turn before it."""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from loadgen.workload.traces.blocks import BlockIds, BlockScope
from loadgen.workload.traces.calls import Call, CallUsage
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.records import Record, Time, Tokens
from loadgen.workload.traces.tasks.prefix_tree import PrefixTree

BLOCK_SIZE = 16


class _TurnLine(Struct):
    chat_id: int | str
    parent_chat_id: int | str | None  # -1 at a conversation's start
    timestamp: Time
    input_length: Tokens
    output_length: Tokens
    hash_ids: BlockIds


def read(records: Iterable[Record], notes: Notes) -> Iterator[Call]:
    scope = BlockScope(PrefixTree(notes), BLOCK_SIZE)
    turns: list[tuple[float, int | str, int | str | None, Call]] = []
    for place, record in enumerate(records):
        line = record.read(_TurnLine)
        prompt = scope.prompt(line.hash_ids, line.input_length, f"b{place}", record)
        call = Call(hashed=prompt, usage=CallUsage(line.input_length, line.output_length), start_s=line.timestamp)
        turns.append((line.timestamp, line.chat_id, line.parent_chat_id, call))
    roots: dict[int | str | None, str] = {}
    for _, chat, parent, call in sorted(turns, key=lambda turn: turn[0]):
        call.conversation = roots[chat] = roots.get(parent) or f"chat {chat}"
        yield call
