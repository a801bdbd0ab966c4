"""Qwen Code's sessions. Their telemetry lines repeat each reply's counts, and alone hold most sub-agents' calls."""

import re
from collections.abc import Iterable
from typing import Any

from loadgen.workload.traces.calls import Call
from loadgen.workload.traces.dialects import usage_of
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.records import Record, Time

_IN_TELEMETRY = {
    "prompt_tokens": "input_token_count",
    "output_tokens": "output_token_count",
    "reasoning_tokens": "thoughts_token_count",
    "cached_tokens": "cached_content_token_count",
    "total_tokens": "total_token_count",
}
_SUBAGENTS_PROMPT = re.compile(r"[^#]+#([^#]+)#\d+")  # the main agent's is SESSION########TURN
_ASIDE = "Qwen Code's calls outside the conversation {}, such as for summaries and titles, were skipped."


def tells(fields: dict[str, Any]) -> bool:
    message = fields.get("message")
    return "sessionId" in fields and ("systemPayload" in fields or (isinstance(message, dict) and "parts" in message))


def read(records: Iterable[Record], notes: Notes) -> Iterable[Call]:
    """A fork copies its original's lines with their `uuid`. A reply without counts has those of the line before it."""
    replies, events = dict[str, Call](), dict[str, Call]()
    asked_s, compacted, latest = dict[str, float | None](), set[str](), dict[str | None, Call]()
    for record in records:
        kind, stamp_s = record.fields.get("type"), record.time()
        session, agent = record.name("forkedFrom.sessionId", "sessionId") or "session", record.name("agentId")
        name, line = f"{session}/{agent}" if agent else session, record.name("uuid") or record.where
        if kind in ("user", "tool_result"):
            asked_s[name] = stamp_s
        elif record.get("subtype") == "chat_compression":
            compacted.add(name)
        elif kind == "assistant":
            call = Call(where=record.where, conversation=name, parent=session if agent else None, end_s=stamp_s)
            call.start_s, call.model, call.compacted = (
                asked_s.pop(name, stamp_s),
                record.name("model"),
                name in compacted,
            )
            compacted.discard(name)
            call.usage = latest.pop(name, call).usage
            call = replies.setdefault(line, call)
            call.usage = usage_of(counts, record) if (counts := record.get("usageMetadata")) else call.usage
        elif reported := _reported(record, session):
            latest[reported.conversation] = events.setdefault(line, reported)
    replied = {_mark(call) for call in replies.values()}
    others = [call for call in events.values() if call.failed or _mark(call) not in replied]
    notes.add(_ASIDE, times=sum(not (call.parent or call.failed) for call in others))
    return [*replies.values(), *(call for call in others if call.parent or call.failed)]


def _mark(call: Call) -> object:
    return call.parent or call.conversation, call.usage.prompt_tokens, call.usage.output_tokens


def _reported(record: Record, session: str) -> Call | None:
    event = record.get("systemPayload.uiEvent")
    kind = str(record.read(dict[str, Any], event or {}).get("event.name")).rpartition(".")[2]
    if kind not in ("api_response", "api_error"):
        return None
    call = Call(where=record.where, conversation=session, failed=kind == "api_error", end_s=record.time())
    call.usage, call.model = usage_of(event, record, _IN_TELEMETRY), record.name("systemPayload.uiEvent.model")
    call.start_s = call.end_s and call.end_s - record.read(Time, event.get("duration_ms") or 0) / 1000
    if agent := _SUBAGENTS_PROMPT.fullmatch(str(event.get("prompt_id"))):
        call.conversation, call.parent = f"{session}/{agent[1]}", session
    return call
