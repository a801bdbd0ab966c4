"""The pi coding agent's session files, and the events that `pi --mode json` prints."""

from collections.abc import Iterable
from typing import Any

from loadgen.workload.traces.calls import Call
from loadgen.workload.traces.dialects import usage_of
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.records import Record

_SUMMARIES = ("compaction", "branch_summary", "compaction_end", "auto_compaction_end")
_COUNTS = {
    "input_tokens": "input",
    "output_tokens": "output",
    "cache_read_input_tokens": "cacheRead",
    "cache_creation_input_tokens": "cacheWrite",
}


def tells(fields: dict[str, Any]) -> bool:
    kind = fields.get("type")
    is_heading = kind == "session" and "id" in fields and "cwd" in fields
    is_entry = kind == "message" and {"parentId", "message"} <= fields.keys()
    return is_heading or is_entry or (kind == "message_end" and "message" in fields)


def read(records: Iterable[Record], notes: Notes) -> Iterable[Call]:
    """The calls of every branch were sent. A fork's file begins with a copy of its original's entries."""
    calls: dict[object, Call] = {}
    name, compacted = "", False
    for record in records:
        kind = record.fields.get("type")
        if kind == "session" or record.first:
            name, compacted = record.name("id") or record.where, False
        compacted |= kind in _SUMMARIES
        is_reply = kind in ("message", "message_end") and record.get("message.role") == "assistant"
        if is_reply or (kind in _SUMMARIES and "usage" in record.fields):
            call = Call(where=record.where, conversation=name, compacted=compacted, model=record.name("message.model"))
            call.usage = usage_of(record.get("message.usage", "usage"), record, _COUNTS)
            call.failed = record.get("message.stopReason") in ("error", "aborted") and not call.usage.output_tokens
            call.start_s, call.end_s = record.time("message.timestamp", "timestamp"), record.time()
            calls.setdefault((call.start_s or record.where, call.usage), call)
            compacted &= call.failed or not is_reply
    return calls.values()
