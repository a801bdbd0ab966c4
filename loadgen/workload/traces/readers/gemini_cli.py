"""Gemini CLI's sessions: one object with all the messages, or a heading and then a line for each change."""

from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

from loadgen.workload.traces.calls import Call
from loadgen.workload.traces.dialects import usage_of
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.records import Record

_COUNTS = {
    "prompt_tokens": "input",
    "output_tokens": "output",
    "reasoning_tokens": "thoughts",
    "cached_tokens": "cached",
    "total_tokens": "total",
}


def tells(fields: dict[str, Any]) -> bool:
    return ("sessionId" in fields and "projectHash" in fields) or (fields.get("type") == "gemini" and "id" in fields)


def read(records: Iterable[Record], notes: Notes) -> Iterable[Call]:
    """A message is written again as it grows, and when a session is resumed. One that was rewound was still sent.

    Not every `gemini` message was a call: tool calls may have one of their own, and a summary gets a canned reply.
    """
    calls, starts_s = dict[str, Call](), dict[str, float | None]()
    name, parent, asked_s, compacted = "", None, None, False
    for record in records:
        if "projectHash" in record.fields or record.first:
            (name, parent), asked_s, compacted = _names(record), None, False
        for message in [record] if "type" in record.fields else record.each(record.get("messages", "$set.messages")):
            key, kind, stamp_s = (
                message.name("id") or f"{record.where} {len(starts_s)}",
                message.get("type"),
                message.time(),
            )
            compacted |= kind == "user" and key not in starts_s and "<state_snapshot>" in str(message.get("content"))
            start_s = starts_s.setdefault(key, min(filter(None, (asked_s, stamp_s)), default=None))
            if tokens := message.get("tokens"):
                if key not in calls:
                    calls[key] = Call(where=record.where, conversation=name, parent=parent, compacted=compacted)
                    calls[key].start_s, calls[key].end_s, compacted = start_s, stamp_s, False
                calls[key].usage, calls[key].model = usage_of(tokens, record, _COUNTS), message.name("model")
            if tokens or kind in ("user", "gemini"):
                results_s = (tool.time() for tool in record.each(message.get("toolCalls")))
                asked_s = max(filter(None, (asked_s, stamp_s, *results_s)), default=None)
    return calls.values()


def _names(heading: Record) -> tuple[str, str | None]:
    """A sub-agent's file lies in a folder named after its parent. Earlier versions gave it its parent's id."""
    session = heading.name("sessionId") or heading.where
    if heading.fields.get("kind") != "subagent":
        return session, None
    file = PurePath(heading.where.rpartition(", line ")[0])
    return f"{session}/{file.stem}", session if file.name.startswith("session-") else file.parent.name or session
