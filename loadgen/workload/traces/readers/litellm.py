"""LiteLLM's standard logging payloads, and the rows of its spend log, which mostly have no text."""

from collections.abc import Iterable, Iterator
from typing import Any

from loadgen.workload.traces.calls import Call, CallText, CallUsage
from loadgen.workload.traces.dialects import call_of, logged_text, options_of, usage_of
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.records import Record, Tokens, found

_GENERATING = ("completion", "responses", "messages", "generate_content")  # as in `acompletion`, `anthropic_messages`
_USAGES = ("metadata.usage_object", "hidden_params.usage_object", "response.usage", "metadata.additional_usage_values")


def tells_spend(fields: dict[str, Any]) -> bool:
    return {"request_id", "startTime"} <= fields.keys() and ("spend" in fields or "call_type" in fields)


def tells_standard(fields: dict[str, Any]) -> bool:
    return {"call_type", "startTime"} <= fields.keys()


def read(records: Iterable[Record], notes: Notes) -> Iterator[Call]:
    for record in records:
        if "startTime" not in record.fields:
            raise record.fault("a LiteLLM record needs a `startTime`. Mend or remove that one.")
        if not any(kind in str(record.fields.get("call_type") or "completion") for kind in _GENERATING):
            notes.add("Embeddings and other calls that generate no text {} were skipped.", record.where)
        elif str(record.fields.get("cache_hit")).lower() == "true":
            notes.add(
                "Calls that LiteLLM answered from its own cache {} reached no server, and were skipped.", record.where
            )
        else:
            yield _call(record)


def _call(record: Record) -> Call:
    call = call_of(None, record.fields.get("response"), record)
    call.request = _text(record)
    call.reply = call.reply if call.request.turns else None
    call.usage = _usage(record)
    call.failed |= record.get("status", "metadata.status") == "failure"
    call.failed |= bool(record.get("metadata.error_information.error_code", "error_str"))
    call.start_s = record.time("startTime")
    call.end_s = record.time("endTime")
    call.session = record.name("session_id", "metadata.session_id", "trace_id")
    call.replica = record.name("api_base", "model_id")
    call.id, call.model = record.name("request_id", "id"), record.name("model", "model_group")
    return call


def _usage(record: Record) -> CallUsage:
    """The row's own counts, with the details of wherever its writer kept them."""
    counts: dict[str, Any] = {}
    for details in filter(None, (record.get(path) for path in reversed(_USAGES))):
        counts |= {name: count for name, count in record.read(dict[str, Any], details).items() if count is not None}
    own = {name: record.fields.get(name) for name in ("prompt_tokens", "completion_tokens", "total_tokens")}
    return usage_of(counts | own if record.read(Tokens, own["prompt_tokens"] or 0) else counts, record)


def _text(record: Record) -> CallText:
    body = record.get("proxy_server_request.body", "proxy_server_request")
    if not found(body, "messages", "input"):
        parameters = record.read(dict[str, Any], record.get("model_parameters") or {})
        body = parameters | {"messages": record.get("messages.messages", "messages")}
    return logged_text(body, record) or CallText((), **options_of(body))
