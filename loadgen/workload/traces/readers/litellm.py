"""LiteLLM's standard logging payloads, and the rows of its spend log, which mostly have no text."""

from collections.abc import Iterable, Iterator
from typing import Any

from loadgen.workload.traces.calls import Call, CallText, CallUsage
from loadgen.workload.traces.dialects.bodies import call_of
from loadgen.workload.traces.dialects.frameworks import logged_text
from loadgen.workload.traces.dialects.usage import usage_of
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.records import Record, found

_REDACTED = "redacted-by-litellm"
_GENERATING = ("completion", "responses", "messages", "generate_content")  # as in `acompletion`, `anthropic_messages`
_USAGES = ("metadata.usage_object", "hidden_params.usage_object", "response.usage")


def tells_spend(fields: dict[str, Any]) -> bool:
    return {"request_id", "startTime"} <= fields.keys() and ("spend" in fields or "call_type" in fields)


def tells_standard(fields: dict[str, Any]) -> bool:
    return {"call_type", "startTime"} <= fields.keys()


def read(records: Iterable[Record], notes: Notes) -> Iterator[Call]:
    for record in records:
        fields = record.fields
        if "startTime" not in fields:
            raise record.fault("a LiteLLM record needs a `startTime`. Mend or remove that one.")
        if not any(kind in str(fields.get("call_type") or "completion") for kind in _GENERATING):
            notes.add("Embeddings and other calls that generate no text {} were skipped.", record.where)
        elif str(fields.get("cache_hit")).lower() == "true":
            notes.add(
                "Calls that LiteLLM answered from its own cache {} reached no server, and were skipped.", record.where
            )
        else:
            yield _call(record)


def _call(record: Record) -> Call:
    fields = record.fields
    call = call_of(None, fields.get("response"), record)
    call.request = _text(record)
    call.reply = call.reply if call.request else None
    usages = [usage_of(found(fields, path), record) for path in _USAGES]
    counted = usage_of({key: fields.get(key) for key in ("prompt_tokens", "completion_tokens")}, record)
    counted = counted if counted.prompt_tokens else next((usage for usage in usages if usage.prompt_tokens), counted)
    details = found(fields, "metadata.additional_usage_values") or {}
    usages.append(usage_of(record.read(dict[str, Any], details) | {"prompt_tokens": counted.prompt_tokens}, record))
    cached = next((usage.cached_tokens for usage in usages if usage.cached_tokens is not None), None)
    call.usage = CallUsage(counted.prompt_tokens, counted.output_tokens, cached)
    call.failed |= found(fields, "status", "metadata.status") == "failure"
    call.start_s = record.seconds(found(fields, "startTime"), "startTime")
    call.end_s = record.seconds(found(fields, "endTime"), "endTime")
    call.session = record.name("session_id", "metadata.session_id", "trace_id")
    call.replica = record.name("api_base", "model_id")
    return call


def _text(record: Record) -> CallText | None:
    fields = record.fields
    body = found(fields, "proxy_server_request.body", "proxy_server_request")
    if not found(body, "messages", "input"):
        parameters = record.read(dict[str, Any], found(fields, "model_parameters") or {})
        body = parameters | {"messages": found(fields, "messages.messages", "messages")}
    text = logged_text(body, record)
    return None if text is None or any(turn.text == _REDACTED for turn in text.turns) else text
