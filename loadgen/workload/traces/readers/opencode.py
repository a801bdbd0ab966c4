"""What `opencode export` writes, and the events that `opencode run --format json` prints."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct, field

from loadgen.workload.traces.calls import Call, CallUsage
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.readers.session_counts import counted, with_known_hits
from loadgen.workload.traces.records import Record, Tokens, found

_NO_SUBAGENT = "Sub-agents whose sessions are not in the log {} count as waits. Export each into the same folder."


class _Tokens(Struct):
    input: Tokens = 0  # without the cached ones
    output: Tokens = 0
    reasoning: Tokens = 0
    cache: dict[str, Tokens] = {}
    total: Tokens | None = None


class _Message(Struct):
    info: dict[str, Any]
    parts: list[dict[str, Any]] = field(default_factory=list)


def tells(fields: dict[str, Any]) -> bool:
    is_export = "messages" in fields and str(found(fields, "info.id")).startswith("ses")
    return is_export or ("sessionID" in fields and "part" in fields)


def read(records: Iterable[Record], notes: Notes) -> Iterator[Call]:
    """A fork copies its original's messages under new ids, with their times."""
    calls: dict[object, Call] = {}
    under_way, parents = defaultdict[str, Call](Call), dict[str, str]()
    for record in records:
        session = record.name("info.id", "sessionID") or record.where
        if parent := record.name("info.parentID"):
            parents[session] = parent
        for part, stamp_s in _parts(record):
            call, kind = under_way[session], part.get("type")
            if kind == "step-start":
                call.start_s, call.end_s, call.model = stamp_s, None, part.get("model")
            elif kind == "summary":
                call.compacted = True
            elif kind == "step-finish":
                call.where, call.conversation, call.end_s = record.where, session, call.end_s or stamp_s
                call.usage = _usage(record.read(_Tokens, part.get("tokens") or {}))
                call.failed = "error" in part and not call.usage.output_tokens
                calls.setdefault((call.start_s or call.end_s or len(calls), call.usage), under_way.pop(session))
            elif written_s := record.seconds(found(part, "state.time.start", "time.end")):
                call.end_s = max(call.end_s or 0, written_s)  # the step itself finishes only after its tools
            if part.get("tool") == "task" and (child := found(part, "state.metadata.sessionId")):
                parents.setdefault(str(child), session)
    for call in calls.values():
        call.parent = parents.get(call.conversation or "")
    notes.add(_NO_SUBAGENT, times=len(parents.keys() - {call.conversation for call in calls.values()}))
    return with_known_hits(calls.values(), notes)


def _parts(record: Record) -> Iterator[tuple[dict[str, Any], float | None]]:
    """An export as the events that it would have been. Its parts have no stamps, and may hold several steps."""
    fields = record.fields
    if "messages" not in fields:
        failure = {"type": "step-finish", "error": True} if fields.get("type") == "error" else {}
        yield record.read(dict[str, Any], fields.get("part") or failure), record.seconds(fields.get("timestamp"))
    for message in record.read(list[_Message], fields.get("messages") or []):
        if (info := message.info).get("role") != "assistant":
            continue
        start = {"type": "step-start", "model": str(info.get("modelID") or "") or None}
        asked_s, end_s = (record.seconds(found(info, f"time.{key}")) for key in ("created", "completed"))
        has_steps = any(part.get("type") == "step-finish" for part in message.parts)
        yield start, asked_s
        for part in message.parts if has_steps else [*message.parts, info | {"type": "step-finish"}]:
            asked_s = record.seconds(found(part, "state.time.end", "time.end")) or asked_s
            yield (start, asked_s) if part.get("type") == "step-start" else (part, end_s)
        if info.get("summary") is True:
            yield {"type": "summary"}, None


def _usage(used: _Tokens) -> CallUsage:
    """Versions without a total had the reasoning within `output`, where the provider did."""
    read = used.cache.get("read", 0)
    prompt = used.input + read + used.cache.get("write", 0)
    apart = used.reasoning if used.total or used.reasoning > used.output else 0
    return counted(prompt, used.output, apart, read, used.total)
