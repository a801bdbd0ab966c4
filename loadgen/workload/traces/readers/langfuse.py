"""Langfuse's exports: a trace with its observations, or the observations alone. Only generations are calls."""

from collections.abc import Iterable, Iterator
from typing import Any

from loadgen.workload.traces.calls import Call, CallUsage
from loadgen.workload.traces.dialects.frameworks import logged_reply, logged_text
from loadgen.workload.traces.dialects.usage import usage_of
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.readers.spans import NO_SPAN, Span, add_text, calls_among
from loadgen.workload.traces.records import Record, Tokens, found

_CACHED = (
    *("input_cached_tokens", "input_cache_read", "cache_read_input_tokens", "prompt_details.cache_read"),
    *("input_cached", "cached_tokens"),
)


def tells(fields: dict[str, Any]) -> bool:
    return ("messages" not in fields and bool(found(fields, "observations", "trace.observations"))) or (
        fields.get("type") in ("GENERATION", "SPAN", "AGENT", "TOOL") and bool(found(fields, "traceId", "trace_id"))
    )


def read(records: Iterable[Record], notes: Notes) -> Iterator[Call]:
    return calls_among(list(_spans(record, notes)) for record in records)


def _spans(record: Record, notes: Notes) -> Iterator[Span]:
    session = record.name("trace.sessionId", "sessionId", "session_id")
    observations = found(record.fields, "observations", "trace.observations") or [record.fields]
    for place, fields in enumerate(record.read(list[dict[str, Any]], observations)):
        seen, kind = record._replace(fields=fields), str(fields.get("type")).upper()
        trace, parent = seen.name("traceId", "trace_id"), seen.name("parentObservationId", "parent_observation_id")
        notes.add(NO_SPAN, record.where, times=not (trace or "id" in fields))
        call = _call(seen, session or trace, notes) if "GENERATION" in kind else None
        name = seen.name("id") or f"{record.where} {place}"
        yield Span(f"{trace}/{name}", parent and f"{trace}/{parent}", kind in ("AGENT", "TOOL"), call)


def _call(record: Record, session: str | None, notes: Notes) -> Call:
    fields = record.fields
    call = Call(
        where=record.where,
        usage=_usage(record),
        failed=fields.get("level") == "ERROR",
        start_s=record.seconds(found(fields, "startTime", "start_time"), "startTime"),
        end_s=record.seconds(found(fields, "endTime", "end_time"), "endTime"),
        session=session,
        model=record.name("model", "providedModelName", "provided_model_name"),
    )
    asked, tools = found(fields, "input"), found(fields, "metadata.tools", "modelParameters.tools")
    add_text(
        call,
        lambda: logged_text(asked, record, tools=tools),
        lambda: logged_reply(found(fields, "output"), record),
        found(fields, "modelParameters", "model_parameters"),
        notes,
    )
    return call


def _usage(record: Record) -> CallUsage:
    """Langfuse's kinds of token do not overlap, so the prompt is the sum of all that have `input` in their name."""
    fields = record.fields
    logged = record.read(dict[str, Any], found(fields, "usageDetails", "usage_details") or {})
    if "prompt_tokens" in logged:
        return usage_of(logged, record)
    details = record.read(dict[str, Tokens | None], logged)
    prompt, output = (sum(n or 0 for key, n in details.items() if side in key) for side in ("input", "output"))
    if (
        prompt + output
        > (details.get("total") or prompt + output)
        >= (details.get("input") or 0) + (details.get("output") or 0)
    ):
        output = details.get("output") or 0  # an integration that left the parts in the whole, as older ones do
        prompt = min(prompt, (details.get("total") or 0) - output)
    counts = {
        "prompt_tokens": prompt or found(fields, "inputUsage", "usage.input", "promptTokens", "usage.promptTokens"),
        "completion_tokens": output
        or found(fields, "outputUsage", "usage.output", "completionTokens", "usage.completionTokens"),
        "cached_tokens": next((details[key] for key in _CACHED if key in details), None),
    }
    return usage_of(counts, record)
