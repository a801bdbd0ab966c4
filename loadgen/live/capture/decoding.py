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
from loadgen.live.http.failure import CUT_STREAM, STREAM_ERROR, http_failure, reply_failure
from loadgen.workload.apis import CHAT, api_at
from loadgen.workload.apis.replies import ReplyReader
from loadgen.workload.traces.calls import Call
from loadgen.workload.traces.dialects.bodies import answered, text_of
from loadgen.workload.traces.records import Record, parsed

_ANY_ZLIB_HEADER = zlib.MAX_WBITS | 32
_SAVED_REASONS = ("stop", "length", "tool_calls")  # any other is the server's own text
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
    api = api_at(transcript.path.decode(errors="replace")) or CHAT
    reader = api.reader()
    if transcript.streamed:
        _time_stream(transcript, reader, step)
    elif transcript.ending == "whole":
        reader.read_body(json.loads(_text(transcript.reply)))
    else:
        return failed(transcript.ending)
    if (failure := reply_failure(reader)) and failure.kind != CUT_STREAM:
        return failed(failure.kind)
    if failure and transcript.streamed and not reader.done:
        return failed(CUT_STREAM if transcript.ending == "whole" else transcript.ending)
    call = answered(reader, record)
    with suppress(InputError):  # the reply's counts still make a step
        call.request = text_of(request, record, api.name)
    if not (call.usage.prompt_tokens or (call.request and call.reply)):
        raise ValueError("neither counts nor text")
    call.start_s, call.end_s = start_s, step.end_s
    _enter_reply(step, call, reader.finish_reason)
    return Decoded(step, call, model)


def _enter_reply(step: StepRecord, call: Call, reason: str | None) -> None:
    usage, calls = call.usage, call.reply.calls if call.reply else ()
    step.prompt_tokens, step.cached_tokens = usage.prompt_tokens, usage.cached_tokens
    step.output_tokens, step.finish_reason = usage.output_tokens, reason if reason in _SAVED_REASONS else None
    step.tool_calls = len(calls)
    step.bad_tool_calls = sum(not isinstance(parsed(each.arguments), dict) for each in calls)


def _request(transcript: Transcript) -> dict[str, Any]:
    """Empty where it cannot be read."""
    try:
        request = json.loads(_text(transcript.request))
    except (ValueError, RecursionError, zlib.error):
        return {}
    return request if isinstance(request, dict) else {}


def _time_stream(transcript: Transcript, reader: ReplyReader[Any], step: StepRecord) -> None:
    """It ends with its last event, however late the connection does."""
    ended_at = transcript.ended_at
    for read_at, content in _unpacked(transcript.reply):
        before = reader.events, reader.done
        reader.feed(content)
        if (reader.events, reader.done) != before:
            ended_at = read_at
        if reader.chunks and step.ttft_s is None:
            step.ttft_s = round(read_at - transcript.started_at, 6)
    step.latency_s, step.chunks = round(ended_at - transcript.started_at, 6), reader.chunks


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
