"""ShareGPT's conversations, with LLaMA-Factory's turns for tool calls: a task a record."""

from collections.abc import Iterable, Iterator
from typing import Any

from loadgen.workload.messages import call_id
from loadgen.workload.traces.calls import Call
from loadgen.workload.traces.dialects.frameworks import loose_turns
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.readers.transcript import calls_in
from loadgen.workload.traces.records import Record, found, unquoted

_TURNS = ("conversations", "conversation", "items")


def tells(fields: dict[str, Any]) -> bool:
    turns = found(fields, *_TURNS)
    return isinstance(turns, list) and bool(found(turns[0], "from", "role")) and "messages" not in fields


def read(records: Iterable[Record], notes: Notes) -> Iterator[Call]:
    for record in records:
        turns = record.read(list[dict[str, Any]], found(record.fields, *_TURNS) or [])
        messages = list(map(_message, turns))
        if (system := record.fields.get("system")) and not (messages and messages[0]["role"] == "system"):
            messages.insert(0, {"role": "system", "content": system})
        yield from calls_in(loose_turns(messages, record), record.fields.get("tools"), record, notes)


def _message(turn: dict[str, Any]) -> dict[str, Any]:
    role, value = turn.get("from", turn.get("role")), turn.get("value", turn.get("content"))
    if role in ("observation", "tool"):
        return {"tool_call_id": call_id(0, 0)} | turn | {"role": "tool", "content": value}
    if role != "function_call":
        return turn | {"role": role, "content": value}
    if not isinstance(called := unquoted(value), dict | list):
        return {"role": "assistant", "content": value}
    return {"role": "assistant", "tool_calls": called if isinstance(called, list) else [called]}
