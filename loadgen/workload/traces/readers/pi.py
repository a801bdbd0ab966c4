"""The pi coding agent's session files, and the events that `pi --mode json` prints."""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct

from loadgen.workload.traces.calls import Call
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.readers.session_counts import counted, with_known_hits
from loadgen.workload.traces.records import Record, Tokens, found

_SUMMARIES = ("compaction", "branch_summary", "compaction_end", "auto_compaction_end")


class _Usage(Struct, rename="camel"):
    input: Tokens = 0  # without the cached ones
    output: Tokens = 0  # reasoning included
    cache_read: Tokens = 0
    cache_write: Tokens = 0


def tells(fields: dict[str, Any]) -> bool:
    kind = fields.get("type")
    is_heading = kind == "session" and "id" in fields and "cwd" in fields
    return is_heading or (kind == "message" and "parentId" in fields and "message" in fields)


def read(records: Iterable[Record], notes: Notes) -> Iterator[Call]:
    """The calls of every branch were sent. A fork's file begins with a copy of its original's entries."""
    calls: dict[object, Call] = {}
    name, compacted = "", False
    for record in records:
        fields, kind = record.fields, record.fields.get("type")
        if kind == "session" or record.first:
            name, compacted = record.name("id") or record.where, False
        compacted |= kind in _SUMMARIES
        is_reply = kind in ("message", "message_end") and found(fields, "message.role") == "assistant"
        if not (is_reply or (kind in _SUMMARIES and "usage" in fields)):
            continue
        used = record.read(_Usage, found(fields, "message.usage", "usage") or {})
        call = Call(where=record.where, conversation=name, compacted=compacted, model=record.name("message.model"))
        call.usage = counted(used.input + used.cache_read + used.cache_write, used.output, 0, used.cache_read, None)
        call.failed = found(fields, "message.stopReason") in ("error", "aborted") and not used.output
        call.start_s = record.seconds(found(fields, "message.timestamp", "timestamp"))
        call.end_s = record.seconds(fields.get("timestamp"))
        calls.setdefault((record.name("id"), call.start_s or record.where, call.usage), call)
        compacted &= call.failed or not is_reply
    return with_known_hits(calls.values(), notes)
