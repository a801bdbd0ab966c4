"""Tracers' trees of spans: OpenTelemetry's GenAI spans, also OpenLLMetry's and OpenInference's, and Langfuse's."""

from collections.abc import Iterable, Iterator, Sequence
from sys import intern
from typing import Any, NamedTuple

from msgspec.structs import replace

from loadgen.core.errors import InputError
from loadgen.workload.traces.calls import Call, CallText, CallUsage
from loadgen.workload.traces.dialects import logged_reply, logged_text, options_of, usage_of
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.records import Record, Tokens, found, unquoted

MOST_DEPTH = 200
_NO_SPAN = "Records that are no spans {} were skipped."

_LISTS = (
    *("resourceSpans", "resource_spans", "batches"),
    *("scopeSpans", "scope_spans", "instrumentationLibrarySpans", "spans"),
)
_KINDS = ("gen_ai.operation.name", "openinference.span.kind", "llm.request.type", "traceloop.span.kind")
_CALLS = ("chat", "text_completion", "generate_content", "completion", "llm", "responses")
_AGENTS = ("invoke_agent", "execute_tool", "agent", "tool")
_GROUPS = ("create_agent", "invoke_workflow", "workflow", "task", "chain")  # these too may repeat their calls' usage
_COUNTS = {
    "prompt_tokens": ("input_tokens", "prompt_tokens", "prompt"),
    "completion_tokens": ("output_tokens", "completion_tokens", "completion"),
    "cached_tokens": (
        *("cache_read.input_tokens", "cache_read_input_tokens", "input_tokens.cached", "cached_tokens"),
        *("details.cache_read_tokens", "prompt_details.cache_read"),
    ),
    "cache_creation_input_tokens": ("cache_creation.input_tokens", "cache_creation_input_tokens"),
    "reasoning_tokens": ("reasoning.output_tokens", "reasoning_tokens", "completion_details.reasoning"),
    "total_tokens": ("total_tokens", "total"),
}
_OPTIONS = {"max_tokens": "gen_ai.request.max_tokens", "n": "gen_ai.request.choice.count"}
_ERROR = (2, "STATUS_CODE_ERROR", "ERROR", "Error")

Attributes = dict[str, Any]

_CACHED = (
    *("input_cached_tokens", "input_cache_read", "cache_read_input_tokens", "prompt_details.cache_read"),
    *("input_cached", "cached_tokens"),
)


class Span(NamedTuple):
    id: str
    parent: str | None
    is_agent: bool  # or a tool, which may run one
    call: Call | None


def _calls_among(batches: Iterable[Sequence[Span]]) -> Iterator[Call]:
    """Two instrumentations may wrap one call, and then the inner counts. Parents are filled in at the end."""
    parents: dict[str, str | None] = {}
    agents: set[str] = set()
    wrappers: set[str | None] = set()
    calls: dict[str, Call] = {}
    for spans in batches:
        wrappers.update(span.parent for span in spans if span.call and span.call.usage.prompt_tokens)
        for span in spans:
            parents[span.id] = span.parent
            agents.update([span.id] * span.is_agent)
            if span.call and span.id not in wrappers and span.id not in calls:
                yield calls.setdefault(span.id, span.call)
    lines = {name: [above for above in _ancestors(name, parents) if above in agents] for name in calls}
    calling = {line[0] for line in lines.values() if line}
    for name, call in calls.items():
        call.agent = next(iter(lines[name]), f"top of {call.session}")
        call.parent = next((above for above in lines[name][1:] if above in calling), None)
        call.session = call.agent if call.parent else call.session


def _add_text(
    call: Call, asked: object, said: object, options: object, record: Record, notes: Notes, **beside: object
) -> None:
    """A tracer logs whatever a program gave it. Where that is no conversation, the call's counts still serve."""
    try:
        call.request, call.reply = logged_text(asked, record, **beside), logged_reply(said, record)
    except InputError:
        if not call.usage.prompt_tokens:
            raise
        notes.add("Calls whose messages are in no known form {} are read by their token counts alone.", call.where)
    if options:
        stated = {name: value for name, value in options_of(options).items() if value}
        call.request = replace(call.request or CallText(()), **stated)


def _ancestors(name: str, parents: dict[str, str | None]) -> Iterator[str]:
    for _ in range(MOST_DEPTH):
        if (parent := parents.get(name)) is None:
            return
        yield (name := parent)


def tells_otlp(fields: dict[str, Any]) -> bool:
    return any(isinstance(fields.get(key), list) for key in _LISTS) or bool(
        "attributes" in fields and found(fields, "spanId", "span_id", "context.span_id")
    )


def read_otlp(records: Iterable[Record], notes: Notes) -> Iterator[Call]:
    return _calls_among([_otlp_span(span, notes) for span in _spans_in(record, notes)] for record in records)


def _spans_in(record: Record, notes: Notes) -> Iterator[Record]:
    if key := next((key for key in _LISTS if key in record.fields), None):
        for inner in record.each(record.fields[key]):
            yield from _spans_in(inner, notes)
    elif "name" in record.fields or "attributes" in record.fields:
        yield record
    else:
        notes.add(_NO_SPAN, record.where)


def _otlp_span(record: Record, notes: Notes) -> Span:
    attributes = _attributes(record.fields.get("attributes"), record)
    trace = record.name("traceId", "trace_id", "context.trace_id")
    name = record.name("spanId", "span_id", "context.span_id")
    parent = record.name("parentSpanId", "parent_span_id", "parent_id")
    usage = _otlp_usage(attributes, record)
    kind = str(_first(attributes, *_KINDS)).lower()
    generated = usage.output_tokens and kind not in (*_AGENTS, *_GROUPS)
    call = _otlp_call(record, attributes, usage, trace, notes) if kind in _CALLS or generated else None
    return Span(f"{trace}/{name or id(call)}", parent and f"{trace}/{parent}", kind in _AGENTS, call)


def _otlp_call(record: Record, attributes: Attributes, usage: CallUsage, trace: str | None, notes: Notes) -> Call:
    for event in record.read(list[dict[str, Any]], record.fields.get("events") or []):
        attributes = _attributes(event.get("attributes"), record) | attributes
    model = _first(attributes, "gen_ai.request.model", "llm.model_name", "gen_ai.response.model")
    host = _first(attributes, "server.address")
    call = Call(
        where=record.where,
        usage=usage,
        failed=record.get("status.code", "status.status_code", "status_code") in _ERROR or "error.type" in attributes,
        start_s=record.time("startTimeUnixNano", "start_time_unix_nano", "start_time"),
        end_s=record.time("endTimeUnixNano", "end_time_unix_nano", "end_time"),
        session=str(_first(attributes, "gen_ai.conversation.id", "session.id") or trace),
        model=intern(str(model)) if model else None,
        replica=host and f"{host}:{attributes.get('server.port')}",
    )
    asked = _first(attributes, "gen_ai.input.messages", "gen_ai.prompt", "ai.prompt.messages") or _listed(
        attributes, "gen_ai.prompt.", "llm.input_messages."
    )
    said = _first(attributes, "gen_ai.output.messages", "gen_ai.output.text", "gen_ai.completion")
    said = said or _listed(attributes, "gen_ai.completion.", "llm.output_messages.")
    tools = attributes.get("gen_ai.tool.definitions") or _listed(attributes, "llm.request.functions.", "llm.tools.")
    system = attributes.get("gen_ai.system_instructions")
    options = {
        option: record.read(int, attributes[name]) for option, name in _OPTIONS.items() if attributes.get(name)
    } or unquoted(attributes.get("llm.invocation_parameters"))
    _add_text(call, asked, said, options, record, notes, system=system, tools=tools)
    return call


def _otlp_usage(attributes: Attributes, record: Record) -> CallUsage:
    counts = {
        count: _first(
            attributes, *(f"{group}.{name}" for group in ("gen_ai.usage", "llm.token_count") for name in names)
        )
        for count, names in _COUNTS.items()
    }
    return usage_of(counts, record)


def _first(attributes: Attributes, *names: str) -> Any:
    return next((attributes[name] for name in names if attributes.get(name) is not None), None)


def _attributes(logged: object, record: Record) -> Attributes:
    if isinstance(logged, dict):
        return logged
    pairs = record.read(list[dict[str, Any]], logged or [])
    return {str(pair.get("key")): _value(pair.get("value"), record) for pair in pairs}


def _value(typed: object, record: Record) -> object:
    """OTLP wraps each value in the name of its type."""
    kind, value = next(iter(record.read(dict[str, Any], typed or {}).items()), ("", None))
    if kind.startswith("kvlist"):
        return _attributes(found(value, "values"), record)
    return [_value(item, record) for item in found(value, "values") or ()] if kind.startswith("array") else value


def _listed(attributes: Attributes, *prefixes: str) -> list[Any]:
    """A list that was flattened into keys such as `gen_ai.prompt.0.role`."""
    tree: dict[str, Any] = {}
    for key, value in attributes.items():
        for prefix in filter(key.startswith, prefixes):
            *path, last = key.removeprefix(prefix).split(".", 12)
            branch = tree
            for step in path:
                branch = inner if isinstance(inner := branch.setdefault(step, {}), dict) else {}
            branch[last] = value
    return listed if isinstance(listed := _unflattened(tree), list) else []


def _unflattened(tree: object) -> object:
    if not isinstance(tree, dict):
        return tree
    if places := sorted(filter(str.isdecimal, tree), key=int):
        return [_unflattened(tree[place]) for place in places]
    if wrapped := found(tree, "message", "message_content", "tool_call", "tool.json_schema"):
        return _unflattened(wrapped)
    plain = {"content" if key == "contents" else key: _unflattened(value) for key, value in tree.items()}
    return plain | ({"parameters": found(plain, "parameters")} if "parameters" in plain else {})


def tells_langfuse(fields: dict[str, Any]) -> bool:
    return ("messages" not in fields and bool(found(fields, "observations", "trace.observations"))) or (
        fields.get("type") in ("GENERATION", "SPAN", "AGENT", "TOOL") and bool(found(fields, "traceId", "trace_id"))
    )


def read_langfuse(records: Iterable[Record], notes: Notes) -> Iterator[Call]:
    return _calls_among(list(_observations(record, notes)) for record in records)


def _observations(record: Record, notes: Notes) -> Iterator[Span]:
    session = record.name("trace.sessionId", "sessionId", "session_id")
    observations = record.get("observations", "trace.observations") or [record.fields]
    for place, seen in enumerate(record.each(observations)):
        kind = str(seen.fields.get("type")).upper()
        trace, parent = seen.name("traceId", "trace_id"), seen.name("parentObservationId", "parent_observation_id")
        notes.add(_NO_SPAN, record.where, times=not (trace or "id" in seen.fields))
        call = _generation(seen, session or trace, notes) if "GENERATION" in kind else None
        name = seen.name("id") or f"{record.where} {place}"
        yield Span(f"{trace}/{name}", parent and f"{trace}/{parent}", kind in ("AGENT", "TOOL"), call)


def _generation(record: Record, session: str | None, notes: Notes) -> Call:
    call = Call(
        where=record.where,
        usage=_langfuse_usage(record),
        failed=record.fields.get("level") == "ERROR",
        start_s=record.time("startTime", "start_time"),
        end_s=record.time("endTime", "end_time"),
        session=session,
        model=record.name("model", "providedModelName", "provided_model_name"),
    )
    asked, tools = record.get("input"), record.get("metadata.tools", "modelParameters.tools")
    options = record.get("modelParameters", "model_parameters")
    _add_text(call, asked, record.get("output"), options, record, notes, tools=tools)
    return call


def _langfuse_usage(record: Record) -> CallUsage:
    """Langfuse's kinds of token do not overlap, so the prompt is the sum of all that have `input` in their name."""
    logged = record.read(dict[str, Any], record.get("usageDetails", "usage_details") or {})
    if "prompt_tokens" in logged:
        return usage_of(logged, record)
    details = record.read(dict[str, Tokens | None], logged)
    prompt, output = (sum(n or 0 for key, n in details.items() if side in key) for side in ("input", "output"))
    total = details.get("total") or prompt + output
    if prompt + output > total >= (details.get("input") or 0) + (details.get("output") or 0):
        output = details.get("output") or 0  # an integration that left the parts in the whole, as older ones do
        prompt = min(prompt, total - output)
    counts = {
        "prompt_tokens": prompt or record.get("inputUsage", "usage.input", "promptTokens", "usage.promptTokens"),
        "completion_tokens": output
        or record.get("outputUsage", "usage.output", "completionTokens", "usage.completionTokens"),
        "cached_tokens": next((details[key] for key in _CACHED if key in details), None),
    }
    return usage_of(counts, record)
