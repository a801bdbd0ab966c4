"""OpenHands: its logged completions, a file a call, and its trajectories of events. Both stamp a call's end."""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from loadgen.workload.traces.calls import Call, CallUsage
from loadgen.workload.traces.dialects import call_of, logged_text, usage_of
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.records import Record, Time, found, lists_in


def tells_completion(fields: dict[str, Any]) -> bool:
    is_a_call = "timestamp" in fields and ("messages" in fields or "input" in fields)
    return is_a_call and ("latency_sec" in fields or {"kwargs", "cost"} <= fields.keys())


def tells_events(fields: dict[str, Any]) -> bool:
    history = fields.get("history")
    event = history[0] if isinstance(history, list) and history and isinstance(history[0], dict) else fields
    return "source" in event and ("action" in event or "observation" in event) and "step_id" not in event


def read_completions(records: Iterable[Record], notes: Notes) -> Iterator[Call]:
    for record in records:
        fields = record.fields
        call = call_of(None, fields.get("response"), record)
        tools = record.get("kwargs.tools", "tools")
        named = isinstance(tools, list) and all(found(tool, "function.name", "name") for tool in tools)
        body = record.read(dict[str, Any], fields.get("kwargs") or {}) | fields | {"tools": tools if named else None}
        call.request = logged_text(body, record)
        call.model = record.name("model", "kwargs.model", "response.model")
        call.failed |= bool(fields.get("error"))
        call.end_s = record.time()
        if call.end_s is not None and (latency_s := fields.get("latency_sec")) is not None:
            call.start_s = call.end_s - record.read(Time, latency_s)
        yield call


def read_events(records: Iterable[Record], notes: Notes) -> Iterator[Iterator[Call]]:
    """An evaluation's output has a trajectory a record; an exported trajectory is one list of events."""
    for listed in lists_in(records):
        events = []
        for record in listed:
            if "history" in record.fields:
                yield _calls(record.each(record.fields["history"]))
            else:
                events.append(record)
        yield _calls(events)


def _calls(events: Iterable[Record]) -> Iterator[Call]:
    """Parallel actions repeat their response. A plain message has none, and only moves the running totals."""
    asked_s, seen, totals = None, set(), CallUsage()
    for event in events:
        stamp_s = event.time()
        if event.fields.get("source") == "agent" and "action" in event.fields:
            response = event.get("tool_call_metadata.model_response")
            running = usage_of(event.get("llm_metrics.accumulated_token_usage"), event)
            before, totals = totals, replace(running, cached_tokens=None) if running.prompt_tokens else totals
            counts, name = found(response, "usage"), str(found(response, "id") or totals)
            usage = usage_of(counts, event) if counts else totals.since(before)
            if usage.prompt_tokens and name not in seen:
                seen.add(name)
                yield Call(where=event.where, usage=usage, start_s=asked_s, end_s=stamp_s, conversation="events")
        asked_s = stamp_s
