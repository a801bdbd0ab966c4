"""From transcripts' bytes to the records of a run folder."""

import json
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from http import HTTPStatus
from math import inf
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from loadgen.analysis.run.cures import NO_USAGE_CURE
from loadgen.analysis.run.reuse import stated_match_unit
from loadgen.core.errors import InputError
from loadgen.core.files import write_atomically
from loadgen.core.records import CAPTURED, TOO_LONG, Outcome, RunInfo, StepRecord, TaskRecord
from loadgen.core.run_folder import OPEN_TASKS, RunWriter, line_of
from loadgen.live.agent import Clock
from loadgen.live.capture.transcript import MAX_BODY_BYTES, Copy, Omission, Transcript
from loadgen.live.http.failure import CUT_STREAM, STREAM_ERROR, http_failure, reply_failure
from loadgen.workload.apis import CHAT, api_at
from loadgen.workload.apis.replies import ReplyReader
from loadgen.workload.sources import AGENTS_FOR_ARRIVALS
from loadgen.workload.traces.calls import Call
from loadgen.workload.traces.dialects import answered, text_of
from loadgen.workload.traces.misses.diagnosis import MissTally
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.records import Record, parsed
from loadgen.workload.traces.tasks.traffic import Placed, Traffic

QUIET_S = 3600.0  # after which a conversation has ended
ASSUMED_BLOCK_SIZE = 16

_OMITTED: dict[Omission, str] = {
    "other_route": "Requests to routes other than chat, Messages and Responses {} were forwarded, and not recorded.",
    "other_model": "Requests for another model than --model {} were forwarded, and not recorded.",
    "too_large": f"Requests with a body over {MAX_BODY_BYTES // 2**20} MiB {{}} were forwarded, and not recorded.",
    "backlog": "Requests that ended while the recorder was far behind {} were forwarded, and not recorded. Give "
    "loadgen capture a core of its own.",
    "unreadable": "Requests whose reply could not be read {} were forwarded, and not recorded. If the server "
    "compresses replies, have the agent accept only gzip.",
}
_NO_TEXT = "Requests that could not be read {} have only their replies' counts, and each stands as a task of its own."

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


class _OpenTask(NamedTuple):
    number: int  # in the folder, where each failed request takes one too
    end_s: float
    line: bytes = b""  # of open_tasks.jsonl, until the task's next step


class Ledger:
    def __init__(
        self, writer: RunWriter, info: RunInfo, clock: Clock, only_model: str | None, warn: Callable[[str], None]
    ) -> None:
        self.window: tuple[float, float] | None = None  # from the first request to the last reply
        self._writer, self._info, self._clock, self._only_model, self._warn = writer, info, clock, only_model, warn
        self._opening_warnings = list(info.warnings)
        self._notes = Notes()
        self._tally = MissTally(stated_match_unit(info.server) or ASSUMED_BLOCK_SIZE)
        self._traffic = Traffic(CAPTURED, self._tally, self._notes)
        self._open: dict[int, _OpenTask] = {}
        self._tasks = 0
        self._usage_was_missing = self._unsaved = False

    def add(self, transcript: Transcript) -> None:
        placed = None
        try:
            step, call, model = decode(transcript, self._clock)
            if self._only_model and model not in (None, self._only_model):
                self.omit({"other_model": 1})
                return
            if call:
                self._notes.add(_NO_TEXT, times=not call.request)
                placed = self._traffic.add(call)
        except Exception:  # whatever the bytes were, later requests are still recorded
            self.omit({"unreadable": 1})
            return
        if placed:
            self._info.server.model = self._info.server.model or model
            self._add_step(step, placed)
        else:
            self._add_failure(step)
        start_s, end_s = self.window or (step.start_s, step.end_s)
        self.window, self._unsaved = (min(start_s, step.start_s), max(end_s, step.end_s)), True
        self._end_tasks(step.end_s - QUIET_S)

    def omit(self, counts: Mapping[Omission, int]) -> None:
        for why, count in counts.items():
            self._notes.add(_OMITTED[why], times=count)
            self._unsaved = True

    def checkpoint(self) -> None:
        """Make the folder whole as it stands, for a reader meanwhile or after a kill."""
        if not self._unsaved:
            return
        for shape in self._traffic.open_tasks():
            if (task := self._open.get(shape.task)) and not task.line:
                line = msgspec.json.encode(line_of(replace(shape, task=task.number))) + b"\n"
                self._open[shape.task] = task._replace(line=line)
        write_atomically(self._writer.folder / OPEN_TASKS, b"".join(task.line for task in self._open.values()))
        self._save_findings()

    def close(self) -> None:
        self._end_tasks(inf)
        self._save_findings()
        with suppress(OSError):
            (self._writer.folder / OPEN_TASKS).unlink()

    def _add_step(self, step: StepRecord, placed: Placed) -> None:
        number = self._open[placed.task].number if placed.step else self._new_number()
        self._open[placed.task] = _OpenTask(number, step.end_s)
        self._writer.add(replace(step, task=number, step=placed.step, shared_tokens=placed.shared_tokens))
        if step.prompt_tokens is None and not self._usage_was_missing:
            self._usage_was_missing = True
            self._warn(f"A reply came without usage, so the token totals will be unknown. {NO_USAGE_CURE}")

    def _add_failure(self, step: StepRecord) -> None:
        """It stands by itself: the agent's next try goes on with the conversation."""
        number = self._new_number()
        outcome: Outcome = "too_long" if step.error_kind == TOO_LONG else "errored"
        self._writer.add(replace(step, task=number))
        self._writer.add(
            TaskRecord(task=number, arrival_s=step.start_s, end_s=step.end_s, outcome=outcome, reason=step.error_kind)
        )

    def _new_number(self) -> int:
        self._tasks += 1
        return self._tasks - 1

    def _end_tasks(self, quiet_since_s: float) -> None:
        for shape in self._traffic.ended(quiet_since_s):
            if not shape.steps:  # its first request could not be read to the end
                continue
            number, end_s, _ = self._open.pop(shape.task)
            arrival_s = shape.arrival_s or 0.0
            self._writer.add(replace(shape, task=number))
            self._writer.add(
                TaskRecord(task=number, family=shape.family, arrival_s=arrival_s, end_s=end_s, outcome="completed")
            )

    def _save_findings(self) -> None:
        diagnosis, info = self._tally.diagnosis(), self._info
        if not info.server.block_size:  # what the server could have found depends on it
            diagnosis.server_misses = []
        diagnosis.save(self._writer.folder)
        info.agents = max(1, min(self._tasks, AGENTS_FOR_ARRIVALS))  # a replay's cap, out of the arrivals' way
        info.warnings = [*self._opening_warnings, *self._notes.warnings()]
        self._writer.save_info(info)
        self._unsaved = False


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
