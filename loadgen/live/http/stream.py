"""From the bytes of a server-sent event stream to a reply. Reads may end at any byte."""

import json
from collections import defaultdict

import msgspec
from msgspec import Struct

from loadgen.core.records import Count
from loadgen.live.http.failure import BAD_STREAM, CUT_STREAM, STREAM_ERROR, RequestFailure, stream_failure
from loadgen.workload.conversation import Reply
from loadgen.workload.messages import ToolCall

DONE = b"[DONE]"
MAX_EVENT_BYTES = 64 * 2**20


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: str | None = None


class _CallDelta(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Delta(Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_CallDelta] | None = None


class _Choice(Struct, gc=False):
    delta: _Delta | None = None
    text: str | None = None
    token_ids: list[int] | None = None
    finish_reason: str | None = None


class _Details(Struct, gc=False):
    cached_tokens: Count | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    prompt_tokens_details: _Details | None = None


class _Event(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: object = None


class _CallParts(Struct):
    id: str = ""
    name: str = ""
    arguments: list[str] = []


_decode_event = msgspec.json.Decoder(_Event).decode


def _decode_broken_text(data: bytes) -> _Event:
    """A token may end in the middle of a character, and some servers send that half as a lone surrogate."""
    try:
        return _decode_event(json.dumps(json.loads(data), ensure_ascii=False).encode(errors="replace"))
    except (ValueError, RecursionError) as error:
        raise RequestFailure(BAD_STREAM, f"An event of the stream cannot be read: {error}") from error


class ReplyParser:
    def __init__(self) -> None:
        self.events = 0
        self.chunks = 0  # events that carried output: text, reasoning, part of a tool call, or token ids
        self.done = False
        self._unended_line = bytearray()
        self._data_lines: list[bytes] = []
        self._text: list[str] = []
        self._reasoning: dict[str, list[str]] = defaultdict(list)
        self._calls: dict[int, _CallParts] = defaultdict(_CallParts)
        self._token_ids: list[int] = []
        self._finish_reason: str | None = None
        self._usage = _Usage()

    def feed(self, data: bytes) -> None:
        if not self._unended_line and not self._data_lines:
            data = self._read_plain_events(data)
        whole, newline, rest = data.rpartition(b"\n")
        if newline:
            lines = b"".join((self._unended_line, whole, newline)).splitlines()
            self._unended_line.clear()
            self._read_lines(lines)
        self._unended_line += rest
        if len(self._unended_line) > MAX_EVENT_BYTES:
            raise RequestFailure(BAD_STREAM, f"A line of the stream is longer than {MAX_EVENT_BYTES:,} bytes.")

    def reply(self) -> Reply:
        """Call once the stream has ended."""
        if self._finish_reason is None:
            raise RequestFailure(CUT_STREAM, "The stream ended without a finish reason.")
        if self._finish_reason in ("abort", "error"):
            raise RequestFailure(STREAM_ERROR, f"The server ended the reply with {self._finish_reason}.")
        details = self._usage.prompt_tokens_details
        return Reply(
            text="".join(self._text),
            reasoning={key: "".join(parts) for key, parts in self._reasoning.items()},
            calls=[ToolCall(call.id, call.name, "".join(call.arguments)) for call in self._calls.values()],
            token_ids=self._token_ids,
            finish_reason=self._finish_reason,
            chunks=self.chunks,
            prompt_tokens=self._usage.prompt_tokens,
            output_tokens=self._usage.completion_tokens,
            cached_tokens=details.cached_tokens if details else None,
        )

    def _read_plain_events(self, data: bytes) -> bytes:
        """A short cut for events of one `data: ` line each, as nearly all servers send. Returns what it left unread."""
        *events, rest = data.split(b"\n\ndata: ")
        if not events or not data.startswith(b"data: ") or b"\r" in data:
            return data
        if data.count(b"\n", 0, len(data) - len(rest)) != 2 * len(events):
            return data
        events[0] = events[0].removeprefix(b"data: ")
        self._read_events(events)
        return b"data: " + rest

    def _read_lines(self, lines: list[bytes]) -> None:
        data_lines = self._data_lines
        for line in lines:
            if line:
                if line.startswith(b"data:"):
                    data_lines.append(line[5:])
            elif data_lines:
                self._read_events([b"\n".join(data_lines)])
                data_lines.clear()

    def _read_events(self, events: list[bytes]) -> None:
        for data in events:
            try:
                event = _decode_event(data)
            except (ValueError, RecursionError):
                self.done |= data.strip() == DONE
                if data.strip() in (DONE, b""):
                    continue
                event = _decode_broken_text(data)
            self.events += 1
            if event.error:
                raise stream_failure(event.error)
            if event.usage:
                self._usage = event.usage
            if event.choices:
                self._read_choice(event.choices[0])

    def _read_choice(self, choice: _Choice) -> None:
        delta = choice.delta
        if text := delta.content if delta else choice.text:
            self._text.append(text)
        if choice.token_ids:
            self._token_ids += choice.token_ids
        if delta and (delta.tool_calls or delta.reasoning or delta.reasoning_content):
            self._read_calls_and_reasoning(delta)
            self.chunks += 1
        elif text or choice.token_ids:
            self.chunks += 1
        if choice.finish_reason:
            self._finish_reason = choice.finish_reason

    def _read_calls_and_reasoning(self, delta: _Delta) -> None:
        if delta.reasoning:
            self._reasoning["reasoning"].append(delta.reasoning)
        if delta.reasoning_content:
            self._reasoning["reasoning_content"].append(delta.reasoning_content)
        for part in delta.tool_calls or ():
            # Some gateways send no index: there an id opens the next call.
            call = self._calls[max(0, len(self._calls) - (not part.id)) if part.index is None else part.index]
            call.id = call.id or part.id or ""
            if part.function:
                call.name = call.name or part.function.name or ""
                call.arguments.append(part.function.arguments or "")
