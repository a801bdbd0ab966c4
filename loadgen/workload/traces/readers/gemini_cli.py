"""Gemini CLI's sessions: one object with all the messages, or a heading and then a line for each change."""

from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any

from msgspec import Struct, field

from loadgen.workload.traces.calls import Call
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.readers.session_counts import counted, with_known_hits
from loadgen.workload.traces.records import Record, Tokens, found


class _Tokens(Struct):
    input: Tokens = 0  # cached ones included
    output: Tokens = 0
    thoughts: Tokens | None = None
    cached: Tokens | None = None
    total: Tokens | None = None


class _Message(Struct):
    id: str
    type: str
    timestamp: Any = None
    content: Any = None
    model: str | None = None
    tokens: _Tokens | None = None
    tool_calls: list[dict[str, Any]] | None = field(name="toolCalls", default=None)


def tells(fields: dict[str, Any]) -> bool:
    return ("sessionId" in fields and "projectHash" in fields) or (fields.get("type") == "gemini" and "id" in fields)


def read(records: Iterable[Record], notes: Notes) -> Iterator[Call]:
    """A message is written again as it grows, and when a session is resumed. One that was rewound was still sent."""
    calls: dict[str, Call] = {}
    name, parent, asked_s, summaries, compacted = "", None, None, set[str](), False
    for record in records:
        fields = record.fields
        if "projectHash" in fields or record.first:
            (name, parent), asked_s, compacted = _names(record), None, False
        listed = [fields] if "type" in fields else found(fields, "messages", "$set.messages") or []
        for message in record.read(list[_Message], listed):
            stamp_s = record.seconds(message.timestamp)
            if message.tokens or message.type == "gemini":  # early versions of Qwen Code have their own type
                if message.id not in calls:
                    calls[message.id] = Call(where=record.where, conversation=name, parent=parent, model=message.model)
                    call = calls[message.id]
                    call.start_s, call.end_s = min(filter(None, (asked_s, stamp_s)), default=None), stamp_s
                    call.compacted, compacted = compacted, False
                if used := message.tokens:
                    usage = counted(used.input, used.output, used.thoughts or 0, used.cached or 0, used.total)
                    calls[message.id].usage = usage
            elif message.type != "user":
                continue
            elif message.id not in summaries and "<state_snapshot>" in str(message.content):
                compacted = True
                summaries.add(message.id)
            results_s = (record.seconds(tool.get("timestamp")) for tool in message.tool_calls or ())
            asked_s = max(filter(None, (asked_s, stamp_s, *results_s)), default=None)
    return with_known_hits(calls.values(), notes)


def _names(heading: Record) -> tuple[str, str | None]:
    """A sub-agent's file lies in a folder named after its parent. Earlier versions gave it its parent's id."""
    session = heading.name("sessionId") or heading.where
    if heading.fields.get("kind") != "subagent":
        return session, None
    file = PurePath(heading.where.rpartition(", line ")[0])
    return f"{session}/{file.stem}", session if file.name.startswith("session-") else file.parent.name or session
