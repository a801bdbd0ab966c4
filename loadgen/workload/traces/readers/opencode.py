"""What `opencode export` writes, its stored messages, and the events that `opencode run --format json` prints."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from loadgen.workload.traces.calls import Call
from loadgen.workload.traces.dialects import usage_of
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.records import Record, found

_NO_SUBAGENT = "Sub-agents whose sessions are not in the log {} count as waits. Export each into the same folder."
_COUNTS = {
    "input_tokens": "input",
    "output_tokens": "output",
    "reasoning_tokens": "reasoning",
    "cache_read_input_tokens": "cache.read",
    "cache_creation_input_tokens": "cache.write",
    "total_tokens": "total",
}


def tells(fields: dict[str, Any]) -> bool:
    is_export = "messages" in fields and str(found(fields, "info.id")).startswith("ses")
    is_listed = "parts" in fields and bool(found(fields, "info.sessionID"))  # as its server gives a session's messages
    return is_export or is_listed or ("sessionID" in fields and ("part" in fields or "role" in fields))


def read(records: Iterable[Record], notes: Notes) -> Iterable[Call]:
    """A fork copies its original's messages under new ids, with their times."""
    calls: dict[object, Call] = {}
    under_way, parents = defaultdict[str, Call](Call), dict[str, str]()
    for record in records:
        session = record.name("info.sessionID", "info.id", "sessionID") or record.where
        if "messages" in record.fields and (parent := record.name("info.parentID")):
            parents[session] = parent
        for part, stamp_s in _parts(record):
            call, kind = under_way[session], part.get("type")
            if kind == "step-start":
                call.start_s, call.end_s, call.model = call.start_s or stamp_s, None, part.get("model")
            elif kind == "summary":
                call.compacted = True
            elif kind == "step-finish":
                call.where, call.conversation, call.end_s = record.where, session, call.end_s or stamp_s
                call.usage = usage_of(part.get("tokens"), record, _COUNTS)
                call.failed = "error" in part and not call.usage.output_tokens
                calls.setdefault((call.start_s or call.end_s or len(calls), call.usage), under_way.pop(session))
                if "part" in record.fields and part.get("reason") == "tool-calls":
                    under_way[session].start_s = stamp_s  # its own event comes only once the server answers
            elif written_s := record.seconds(found(part, "state.time.start", "time.end")):
                call.end_s = max(call.end_s or 0, written_s)  # the step itself finishes only after its tools
            if part.get("tool") == "task" and (child := found(part, "state.metadata.sessionId")):
                parents.setdefault(str(child), session)
    for call in calls.values():
        call.parent = parents.get(call.conversation or "")
    notes.add(_NO_SUBAGENT, times=len(parents.keys() - {call.conversation for call in calls.values()}))
    return calls.values()


def _parts(record: Record) -> Iterator[tuple[dict[str, Any], float | None]]:
    """An export as the events that it would have been. Its parts have no stamps, and may hold several steps."""
    fields = record.fields
    messages = fields.get("messages", [fields] if "parts" in fields else [{"info": fields}] if "role" in fields else [])
    if "part" in fields or "type" in fields:
        failure = {"type": "step-finish", "error": True} if fields.get("type") == "error" else {}
        yield record.read(dict[str, Any], fields.get("part") or failure), record.time()
    for message in record.each(messages):
        if message.get("info.role") != "assistant":
            continue
        start = {"type": "step-start", "model": message.name("info.modelID")}
        asked_s, end_s = message.time("info.time.created"), message.time("info.time.completed")
        parts = record.read(list[dict[str, Any]], message.get("parts") or [])
        has_steps = any(part.get("type") == "step-finish" for part in parts)
        yield start, asked_s
        for part in parts if has_steps else [*parts, message.get("info") | {"type": "step-finish"}]:
            asked_s = record.seconds(found(part, "state.time.end", "time.end")) or asked_s
            yield (start, asked_s) if part.get("type") == "step-start" else (part, end_s)
        if message.get("info.summary") is True:
            yield {"type": "summary"}, None
