"""OpenTelemetry's GenAI spans, as OTLP JSON or as the SDKs print them; also OpenLLMetry's and OpenInference's."""

from collections.abc import Iterable, Iterator
from sys import intern
from typing import Any

from loadgen.workload.traces.calls import Call, CallUsage
from loadgen.workload.traces.dialects.frameworks import logged_reply, logged_text
from loadgen.workload.traces.dialects.usage import usage_of
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.readers.spans import NO_SPAN, Span, add_text, calls_among
from loadgen.workload.traces.records import Record, found, unquoted

_LISTS = (
    "resourceSpans",
    "resource_spans",
    "batches",
    "scopeSpans",
    "scope_spans",
    "instrumentationLibrarySpans",
    "spans",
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


def tells(fields: dict[str, Any]) -> bool:
    return any(isinstance(fields.get(key), list) for key in _LISTS) or bool(
        "attributes" in fields and found(fields, "spanId", "span_id", "context.span_id")
    )


def read(records: Iterable[Record], notes: Notes) -> Iterator[Call]:
    return calls_among([_span(span, notes) for span in _spans_in(record, notes)] for record in records)


def _spans_in(record: Record, notes: Notes) -> Iterator[Record]:
    if key := next((key for key in _LISTS if key in record.fields), None):
        for fields in record.read(list[dict[str, Any]], record.fields[key] or []):
            yield from _spans_in(record._replace(fields=fields), notes)
    elif "name" in record.fields or "attributes" in record.fields:
        yield record
    else:
        notes.add(NO_SPAN, record.where)


def _span(record: Record, notes: Notes) -> Span:
    attributes = _attributes(record.fields.get("attributes"), record)
    trace = record.name("traceId", "trace_id", "context.trace_id")
    name, parent = (
        record.name("spanId", "span_id", "context.span_id"),
        record.name("parentSpanId", "parent_span_id", "parent_id"),
    )
    usage = _usage(attributes, record)
    kind = str(_first(attributes, *_KINDS)).lower()
    generated = usage.output_tokens and kind not in (*_AGENTS, *_GROUPS)
    call = _call(record, attributes, usage, trace, notes) if kind in _CALLS or generated else None
    return Span(f"{trace}/{name or id(call)}", parent and f"{trace}/{parent}", kind in _AGENTS, call)


def _call(record: Record, attributes: Attributes, usage: CallUsage, trace: str | None, notes: Notes) -> Call:
    fields = record.fields
    for event in record.read(list[dict[str, Any]], fields.get("events") or []):
        attributes = _attributes(event.get("attributes"), record) | attributes
    model = _first(attributes, "gen_ai.request.model", "llm.model_name", "gen_ai.response.model")
    host = _first(attributes, "server.address")
    call = Call(
        where=record.where,
        usage=usage,
        failed=found(fields, "status.code", "status.status_code", "status_code") in _ERROR
        or "error.type" in attributes,
        start_s=record.seconds(found(fields, "startTimeUnixNano", "start_time_unix_nano", "start_time"), "start time"),
        end_s=record.seconds(found(fields, "endTimeUnixNano", "end_time_unix_nano", "end_time"), "end time"),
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
    add_text(
        call,
        lambda: logged_text(asked, record, system=system, tools=tools),
        lambda: logged_reply(said, record),
        options,
        notes,
    )
    return call


def _usage(attributes: Attributes, record: Record) -> CallUsage:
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
