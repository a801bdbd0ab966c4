"""From a transcript's bytes to a call and its step."""

import json
import zlib
from collections.abc import Iterator
from contextlib import suppress
from http import HTTPStatus
from typing import Any, NamedTuple

from loadgen.core.errors import InputError
from loadgen.core.records import TOO_LONG, StepRecord
from loadgen.live.agent import Clock
from loadgen.live.capture.transcript import MAX_BODY_BYTES, Copy, Transcript
from loadgen.live.http.failure import STREAM_ERROR, http_failure, stream_failure
from loadgen.workload.traces.calls import Call
from loadgen.workload.traces.dialects.anthropic import without_billing_header
from loadgen.workload.traces.dialects.bodies import call_of, text_of, whole_body
from loadgen.workload.traces.records import Record, found, parsed

Event = dict[str, Any]

_ANY_ZLIB_HEADER = zlib.MAX_WBITS | 32
_DONE: Event = {"type": "[DONE]"}
_LAST_EVENTS = ("[DONE]", "message_stop")
_FINISH_REASONS = {  # in chat's words. Any other is the server's own text, and is not saved
    **dict.fromkeys(("stop", "end_turn", "stop_sequence", "completed"), "stop"),
    **dict.fromkeys(("length", "max_tokens", "incomplete"), "length"),
    **dict.fromkeys(("tool_calls", "tool_use", "function_call"), "tool_calls"),
}
_ERRORS = {
    "hung_up": "The client hung up before the reply ended.",
    "cut_stream": "The server ended the reply before it was whole.",
    "connection": "The server could not be reached, or closed the connection without a reply.",
    "stopped": "The capture was stopped before the reply ended.",
    STREAM_ERROR: "The server reported an error in its reply.",
    TOO_LONG: "The prompt was too long for the server's context.",
}


class Decoded(NamedTuple):
    step: StepRecord  # its task and its place in it are not known yet
    call: Call | None  # None where it failed
    model: str | None


def decode(transcript: Transcript, clock: Clock) -> Decoded:
    """Raises where a reply cannot be read. A server's messages quote the request, so `error` is in our own words."""
    request, record = _request(transcript), Record({}, "a request")
    model = request["model"] if isinstance(request.get("model"), str) else None
    start_s = clock.at(transcript.started_at)
    step = StepRecord(task=0, step=0, start_s=start_s, latency_s=round(transcript.ended_at - transcript.started_at, 6))

    def failed(kind: str, words: str | None = None) -> Decoded:
        step.error_kind, step.error, step.ttft_s, step.chunks = kind, words or _ERRORS[kind], None, None
        return Decoded(step, None, model)

    if (status := transcript.status) not in (None, HTTPStatus.OK):
        return failed(http_failure(status or 0, _text(transcript.reply)).kind, f"HTTP {status}")
    if transcript.streamed:
        events = _timed_events(transcript, step)
    elif transcript.ending == "whole":
        events = [json.loads(_text(transcript.reply))]
    else:
        return failed(transcript.ending)
    body = whole_body([event for event in events if event is not _DONE] if transcript.streamed else events[0], record)
    call, reason = call_of(None, body, record), _finish_reason(events)
    if call.failed or reason in ("abort", "error"):
        return failed(stream_failure(body.get("error")).kind)
    if transcript.streamed and not reason and not any(event.get("type") in _LAST_EVENTS for event in events):
        return failed("cut_stream" if transcript.ending == "whole" else transcript.ending)
    with suppress(InputError):  # the reply's counts still make a step
        call.request = text_of(request, record)
    if not (call.usage.prompt_tokens or (call.request and call.reply)):
        raise ValueError("neither counts nor text")
    call.start_s, call.end_s = start_s, step.end_s
    _enter_reply(step, call, reason)
    return Decoded(step, call, model)


def _enter_reply(step: StepRecord, call: Call, reason: str | None) -> None:
    usage, calls = call.usage, call.reply.calls if call.reply else ()
    step.prompt_tokens, step.cached_tokens = usage.prompt_tokens, usage.cached_tokens
    step.output_tokens, step.finish_reason = usage.output_tokens, _FINISH_REASONS.get(reason or "")
    step.tool_calls = len(calls)
    step.bad_tool_calls = sum(not isinstance(parsed(each.arguments), dict) for each in calls)


def _request(transcript: Transcript) -> dict[str, Any]:
    """Empty where it cannot be read."""
    try:
        request = json.loads(_text(transcript.request))
    except (ValueError, RecursionError, zlib.error):
        return {}
    if not isinstance(request, dict):
        return {}
    if b"/messages" in transcript.path:
        request["system"] = without_billing_header(request.get("system"))
    return request


def _timed_events(transcript: Transcript, step: StepRecord) -> list[Event]:
    """Also enters the stream's times in `step`. It ends with its last event, however late the connection does."""
    events, step.chunks = [], 0
    for read_at, event in _events(transcript.reply):
        events.append(event)
        step.latency_s = round(read_at - transcript.started_at, 6)
        if _carries_output(event):
            step.chunks += 1
            step.ttft_s = step.latency_s if step.ttft_s is None else step.ttft_s
    return events


def _events(stream: Copy) -> Iterator[tuple[float, Event]]:
    unended, data = b"", []
    for read_at, content in _unpacked(stream):
        *lines, unended = (unended + content).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                data.append(line[5:])
            elif not line.strip() and (text := b"\n".join(data).strip()):
                data.clear()
                yield read_at, _DONE if text == b"[DONE]" else json.loads(text.decode(errors="replace"))


def _carries_output(event: Event) -> bool:
    """Text, reasoning or part of a tool call, as opposed to a role, a ping or the usage."""
    if kind := event.get("type"):
        opened = event.get("content_block") or event.get("item") or {}
        names_a_tool = kind.endswith(("_start", ".added")) and opened.get("type") in ("tool_use", "function_call")
        if kind == "content_block_delta":
            return any(text for key, text in event["delta"].items() if key != "type")
        return bool(names_a_tool or (kind.endswith(".delta") and event.get("delta")))
    deltas = (choice.get("delta") or {} for choice in event.get("choices") or ())
    return any(
        delta.get(key) for delta in deltas for key in ("content", "reasoning", "reasoning_content", "tool_calls")
    )


def _finish_reason(events: list[Event]) -> str | None:
    for event in reversed(events):
        reasons = [choice.get("finish_reason") for choice in event.get("choices") or ()]
        reasons += [found(event, "stop_reason", "delta.stop_reason", "response.status", "status")]
        if reason := next((each for each in reasons if each not in (None, "", "in_progress", "queued")), None):
            return str(reason)
    return None


def _text(body: Copy) -> str:
    return b"".join(content for _, content in _unpacked(body)).decode("utf-8-sig", errors="replace")


def _unpacked(body: Copy) -> Iterator[tuple[float, bytes]]:
    if body.encoding not in (b"gzip", b"x-gzip", b"deflate"):
        yield from body.reads
        return
    unpacker, room = zlib.decompressobj(_ANY_ZLIB_HEADER), MAX_BODY_BYTES
    for read_at, packed in body.reads:
        content = unpacker.decompress(packed, room + 1)
        if (room := room - len(content)) < 0:
            raise ValueError("too large once it is unpacked")
        yield read_at, content
