"""Qwen Code's sessions. Their telemetry lines repeat each reply's counts, and alone hold most sub-agents' calls."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from loadgen.workload.traces.calls import Call, CallUsage
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.readers.session_counts import counted, with_known_hits
from loadgen.workload.traces.records import Record, Time, Tokens, found

_IN_REPLY = (
    "promptTokenCount",
    "candidatesTokenCount",
    "thoughtsTokenCount",
    "cachedContentTokenCount",
    "totalTokenCount",
)
_IN_TELEMETRY = tuple(f"{name}_token_count" for name in ("input", "output", "thoughts", "cached_content", "total"))
_SUBAGENTS_PROMPT = re.compile(r"[^#]+#([^#]+)#\d+")  # the main agent's is SESSION########TURN
_ASIDE = "Qwen Code's calls outside the conversation {}, such as for summaries and titles, were skipped."


def tells(fields: dict[str, Any]) -> bool:
    message = fields.get("message")
    return "sessionId" in fields and ("systemPayload" in fields or (isinstance(message, dict) and "parts" in message))


def read(records: Iterable[Record], notes: Notes) -> Iterator[Call]:
    """A fork copies its original's lines with their `uuid`."""
    replies, events = dict[str, Call](), dict[str, Call]()
    asked_s, compacted = dict[str, float | None](), set[str]()
    for record in records:
        fields, stamp_s = record.fields, record.seconds(record.fields.get("timestamp"))
        session, agent = record.name("forkedFrom.sessionId", "sessionId") or "session", record.name("agentId")
        name, line = f"{session}/{agent}" if agent else session, record.name("uuid") or record.where
        if fields.get("type") in ("user", "tool_result"):
            asked_s[name] = stamp_s
        elif fields.get("subtype") == "chat_compression":
            compacted.add(name)
        elif fields.get("type") == "assistant":
            start_s, parent = asked_s.pop(name, stamp_s), session if agent else None
            new = Call(where=record.where, conversation=name, parent=parent, start_s=start_s, end_s=stamp_s)
            new.model, new.compacted = record.name("model"), name in compacted
            compacted.discard(name)
            call = replies.setdefault(line, new)
            call.usage = (
                _usage(fields["usageMetadata"], _IN_REPLY, record) if fields.get("usageMetadata") else call.usage
            )
        elif reported := _reported(record, session, stamp_s):
            events.setdefault(line, reported)
    replied = {(call.parent or call.conversation, call.usage) for call in replies.values()}
    others = [
        call for call in events.values() if (call.parent or call.conversation, call.usage) not in replied or call.failed
    ]
    notes.add(_ASIDE, times=sum(not (call.parent or call.failed) for call in others))
    return with_known_hits([*replies.values(), *(call for call in others if call.parent or call.failed)], notes)


def _reported(record: Record, session: str, end_s: float | None) -> Call | None:
    event = record.read(dict[str, Any], found(record.fields, "systemPayload.uiEvent") or {})
    if (kind := str(event.get("event.name")).rpartition(".")[2]) not in ("api_response", "api_error"):
        return None
    call = Call(where=record.where, conversation=session, usage=_usage(event, _IN_TELEMETRY, record), end_s=end_s)
    call.failed, call.model = kind == "api_error", record.name("systemPayload.uiEvent.model")
    call.start_s = end_s and end_s - record.read(Time, event.get("duration_ms") or 0) / 1000
    if agent := _SUBAGENTS_PROMPT.fullmatch(str(event.get("prompt_id"))):
        call.conversation, call.parent = f"{session}/{agent[1]}", session
    return call


def _usage(counts: object, keys: tuple[str, ...], record: Record) -> CallUsage:
    held = record.read(dict[str, Any], counts)
    return counted(*record.read(tuple[Tokens, Tokens, Tokens, Tokens, Tokens], [held.get(key) or 0 for key in keys]))
