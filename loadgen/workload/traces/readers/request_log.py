"""A log of requests in any of the three dialects, each bare or wrapped together with its response and times."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from loadgen.workload.apis import api_at
from loadgen.workload.traces.calls import Call, CallUsage
from loadgen.workload.traces.dialects import RecentTurns, call_of, is_request, usage_of
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.records import Record, Time, found

MOST_AWAITED = 200  # requests held for a response on a line of its own; one more for each that came

_REQUESTS = (
    *("request", "body", "request.body", "request_body", "requestBody", "request.json"),
    *("params", "payload", "input.inputBodyJson"),
)
_RESPONSES = (
    *("response.body", "response.body_raw", "response.events", "response.sse_events", "response.json"),
    *("response", "response_body", "responseBody", "result.message", "output.outputBodyJson"),
)
_STATUSES = (
    *("status_code", "response.status_code", "status", "response.status", "statusCode", "response.statusCode"),
    *("http_status", "response_status", "response_code"),
)
_STARTS = (
    *("request.timestamp", "start_time", "startTime", "started_at"),
    *("timestamp", "ts", "@timestamp", "created_at"),
)
_ENDS = ("response.timestamp", "end_time", "endTime", "ended_at", "finished_at")
_SECONDS_TAKEN = ("latency_s", "latency_sec", "latency_seconds", "duration_s", "elapsed_s")
_MILLISECONDS_TAKEN = ("latency_ms", "duration_ms", "elapsed_ms", "response_time_ms", "latencyMs", "durationMs")
_SESSIONS = ("session_id", "sessionId", "conversation_id", "thread_id", "metadata.session_id")
_USAGES = ("usage", "response.usage", "response.usageMetadata", "response.usage_metadata", "usage_metadata")
_FAILURES = ("error", "failed", "failure", "timeout", "timed_out", "cancelled", "canceled", "aborted")
_ERROR_KEYS = ("detail", "errors", "error_message", "errorMessage", "errorCode", "exception", "fault")
_REPLICAS = ("replica", "upstream", "upstream_addr", "backend", "api_base")
_MODELS = ("model", "modelId", "request.model", "response.model")
_IDS = ("request_id", "requestId", "id")
_ERROR_PAGE = re.compile(
    r"(?i)\s*(<!doctype|<html|([45]\d\d )?(upstream |no healthy upstream|bad gateway|gateway time|too many requests"
    r"|internal server error|service unavailable))"
)
_NOT_A_CALL = ("/count_tokens", "/input_tokens", "/tokenize", "/embeddings")


def request_in(fields: dict[str, Any]) -> dict[str, Any] | None:
    holders = (found(fields, path) for path in _REQUESTS)
    response = fields.get("response")
    return fields if is_request(fields, response) else next((h for h in holders if is_request(h, response)), None)


def has_counts(fields: dict[str, Any]) -> bool:
    """Of one call, and not of a day or a session. An embedding has no output."""
    counts = found(fields, *_USAGES) or fields
    is_one_call = found(fields, "response.usage") or (found(fields, *_IDS[:2]) and found(fields, *_STARTS))
    return bool(is_one_call) and found(counts, "completion_tokens", "output_tokens") is not None


def read(records: Iterable[Record], notes: Notes, *, bare_counts: bool = False) -> Iterator[Call]:
    """Among requests, counts that stand alone may repeat those of one."""
    stored, recent = defaultdict[str, list[Call]](list), RecentTurns()
    for record in _paired(records):
        request = request_in(record.fields) or {}
        is_call = request or ((bare_counts or record.get(*_REQUESTS)) and has_counts(record.fields))
        if not is_call or _route(record).endswith(_NOT_A_CALL):
            notes.add("Records without `messages` {} are no chat requests, and were skipped.", record.where)
            continue
        call = _call(request, record, recent)
        if "input" in request and not call.failed and (name := found(request, "conversation.id", "conversation")):
            stored[str(name)].append(call)
        else:
            yield call
    for name, calls in stored.items():
        yield from _chained(name, calls)


def _paired(records: Iterable[Record]) -> Iterator[Record]:
    """A logger may write a request and its response as two records with one id."""
    awaiting, most = dict[str | None, Record](), MOST_AWAITED
    for record in records:
        name = record.name(*_IDS)
        if name in awaiting and not request_in(record.fields) and record.get(*_RESPONSES, "body", "usage", "error"):
            asked, most = awaiting.pop(name), most + 1
            answer = {"response": record.get(*_RESPONSES, "body"), "end_time": record.get(*_ENDS, *_STARTS)}
            yield asked._replace(fields=record.fields | asked.fields | answer)
        elif name and name not in awaiting and not record.get(*_RESPONSES, *_USAGES) and request_in(record.fields):
            awaiting[name] = record
            if len(awaiting) > most:
                yield awaiting.pop(next(iter(awaiting)))
        else:
            yield record
    yield from awaiting.values()


def _chained(conversation: str, calls: list[Call]) -> Iterator[Call]:
    """The server puts a stored conversation's history before each input, as it does a previous response's."""
    follows = conversation
    for number, call in enumerate(sorted(calls, key=lambda call: call.start_s or call.end_s or 0)):
        if call.request:
            call.request.follows, follows = follows, call.reply_id or f"{conversation}/{number}"
            call.conversation, call.reply_id, call.request.body = conversation, follows, None
        yield call


def _call(request: dict[str, Any], record: Record, recent: RecentTurns) -> Call:
    fields = record.fields
    answer = {key: fields[key] for key in ("choices", "usage") if key in fields}
    response = record.get(*_RESPONSES) or {}
    response = answer | response if isinstance(response, dict) else response
    is_withheld = isinstance(request.get("messages"), str) and not isinstance(found(request, "messages"), list)
    call = call_of(None if is_withheld else request, response, record, api_at(_route(record)), recent)
    if call.usage == CallUsage():
        call.usage = usage_of(record.get(*_USAGES) or found(response, "usage") or fields, record)
        call.failed |= not call.reply and call.usage == CallUsage() and _is_error(response)
    if call.request and not call.reply and len(turns := call.request.turns) > 1 and turns[-1].role == "assistant":
        *call.request.turns, call.reply = turns
        call.request.body = None
    call.failed |= bool(record.get("error", "response.error")) or record.get("success", "ok") is False
    call.failed |= any(_is_failure(record.get(status)) for status in _STATUSES)
    call.failed |= "logged_at" in fields and not fields.get("response")  # claude-trace's, where none ever came
    call.start_s, call.end_s = record.time(*_STARTS), record.time(*_ENDS)
    if (taken_s := _seconds_taken(record)) is not None:
        if call.start_s is not None:
            call.end_s = call.start_s + taken_s
        elif call.end_s is not None:
            call.start_s = call.end_s - taken_s
    call.session, call.replica = record.name(*_SESSIONS), record.name(*_REPLICAS)
    call.id = record.name("request_id", "response.id")
    call.model = record._replace(fields=request).name("model") or record.name(*_MODELS)
    return call


def _route(record: Record) -> str:
    return str(record.get("request.url", "url", "request.path", "path")).partition("?")[0]


def _is_error(body: object) -> bool:
    """Of a response with neither a reply nor usage."""
    if not isinstance(body, dict):
        return isinstance(body, str) and bool(_ERROR_PAGE.match(body))
    named = "error" in f"{body.get('object')} {body.get('type')}".lower() or isinstance(body.get("message"), str)
    return named or _is_failure(body.get("code")) or any(map(body.get, _ERROR_KEYS))


def _is_failure(status: object) -> bool:
    return int(text) >= 400 if (text := str(status)[:9]).isdecimal() else text.lower() in _FAILURES


def _seconds_taken(record: Record) -> float | None:
    for keys, unit_s in ((_SECONDS_TAKEN, 1.0), (_MILLISECONDS_TAKEN, 0.001)):
        if (taken := record.get(*keys)) is not None and record.read(float, taken) >= 0:
            return unit_s * record.read(Time, taken)
    return None
