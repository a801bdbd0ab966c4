"""What the APIs have in common: chat's messages, token counts, and the reading and writing of replies."""

import json
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Generic, NamedTuple, TypeVar
from uuid import uuid4

import msgspec
from msgspec import Meta, Struct

from loadgen.workload.conversation import Reply
from loadgen.workload.messages import ToolCall

E = TypeVar("E")
T = TypeVar("T")
Json = dict[str, Any]

DONE = b"[DONE]"
MAX_EVENT_BYTES = 64 * 2**20

_Tokens = Annotated[int, Meta(ge=0, le=10_000_000)]


class Unreadable(ValueError):
    """The bytes are no stream of this API's events."""


class Function(Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class ChatCall(Struct, gc=False):
    function: Function
    id: str | int | None = None


class ChatMessage(Struct, gc=False):
    role: str
    content: Any = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    tool_calls: list[ChatCall] | None = None
    function_call: Function | None = None  # the form before `tool_calls`
    tool_call_id: str | int | None = None


class _Part(Struct, gc=False):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None


class Counts(NamedTuple):
    prompt_tokens: int | None  # cached ones included
    output_tokens: int | None  # reasoning included
    cached_tokens: int | None
    written_tokens: int = 0  # to the cache, where the API tells
    left_out_cached: bool = False  # against its API's rule, so that they had to be added


class _Details(Struct, gc=False):
    cached_tokens: _Tokens | None = None
    reasoning_tokens: _Tokens | None = None


class Usage(Struct, gc=False):
    """A reply's token counts, under the names of any API, since gateways mix them."""

    prompt_tokens: _Tokens | None = None
    completion_tokens: _Tokens | None = None
    prompt_tokens_details: _Details | None = None
    prompt_cache_hit_tokens: _Tokens | None = None  # DeepSeek
    input_tokens: _Tokens | None = None
    output_tokens: _Tokens | None = None
    input_tokens_details: _Details | None = None
    cached_tokens: _Tokens | None = None
    cached_input_tokens: _Tokens | None = None  # Codex
    cache_read_input_tokens: _Tokens | None = None
    cache_creation_input_tokens: _Tokens | None = None
    completion_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None
    reasoning_tokens: _Tokens | None = None
    total_tokens: int | None = None

    def counts(self) -> Counts:
        """Anthropic's `input_tokens` leaves out what was read from the cache or written to it.

        Gateways do the same under other names. That shows where a part exceeds the whole, or the total does not add up.
        """
        details = self.prompt_tokens_details or self.input_tokens_details or _Details()
        names = (
            self.cache_read_input_tokens,
            self.cached_input_tokens,
            self.cached_tokens,
            self.prompt_cache_hit_tokens,
        )
        cached = max((n for n in (details.cached_tokens, *names) if n is not None), default=None)
        prompt, written = self.prompt_tokens or self.input_tokens or 0, self.cache_creation_input_tokens or 0
        output = self.output_tokens if self.completion_tokens is None else self.completion_tokens
        if not (self.prompt_tokens or self.input_tokens_details):
            prompt += (self.cache_read_input_tokens or 0) + written
        elif 0 < (details.cached_tokens or 0) <= prompt < (cached or 0) + written:
            prompt += written  # as older releases of LiteLLM count
        if not prompt:  # loggers write zeros where a stream brought no usage
            return Counts(None, output or None, None)
        apart, uncounted = (cached or 0) + written, (self.total_tokens or 0) - prompt - (output or 0)
        reasoning = self._reasoning
        if left_out := apart > prompt or (0 < apart in (uncounted, uncounted - reasoning) and uncounted != reasoning):
            prompt, uncounted = prompt + apart, uncounted - apart
        if output is not None and (reasoning > output or uncounted >= max(1, reasoning)):
            output += reasoning or uncounted
        return Counts(prompt, output, cached, written, left_out)

    @property
    def _reasoning(self) -> int:
        details = self.completion_tokens_details or self.output_tokens_details or _Details()
        return details.reasoning_tokens or self.reasoning_tokens or 0


class StreamOptions(Struct):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class ReplyReader(ABC, Generic[E]):
    """Gathers one reply. A value of the wrong type raises `msgspec.ValidationError`."""

    event_type: type[E]
    last_event: ClassVar[re.Pattern[bytes]]  # finds the end of a stream before it is parsed

    def __init__(self) -> None:
        self.events = 0
        self.chunks = 0  # events that carried output: text, reasoning, part of a tool call, or token ids
        self.begun = False  # vLLM has the first token, even if its parsers hold that back. Others may say so earlier
        self.done = False
        self.error: object = None
        self.finish_reason: str | None = None  # in chat's words
        self.reply_id: str | None = None  # by which a later request may go on from this reply
        self.token_ids: list[int] = []
        self.usage = Usage()
        self._unended_line = bytearray()
        self._data_lines: list[bytes] = []
        self._decode = msgspec.json.Decoder(self.event_type).decode

    @abstractmethod
    def read_event(self, event: E) -> None: ...

    @abstractmethod
    def read_body(self, body: Json) -> None:
        """A reply that was not streamed."""

    @abstractmethod
    def message(self) -> ChatMessage | None: ...

    def reply(self) -> Reply:
        message, counts = self.message() or ChatMessage("assistant"), self.usage.counts()
        reasoning = {"reasoning": message.reasoning, "reasoning_content": message.reasoning_content}
        return Reply(
            text=text_in(message.content),
            reasoning={key: text for key, text in reasoning.items() if text},
            calls=[
                ToolCall(str(call.id or ""), call.function.name or "", as_text(call.function.arguments))
                for call in message.tool_calls or ()
            ],
            token_ids=self.token_ids,
            finish_reason=self.finish_reason,
            chunks=self.chunks,
            prompt_tokens=counts.prompt_tokens,
            output_tokens=counts.output_tokens,
            cached_tokens=counts.cached_tokens,
        )

    def feed(self, data: bytes) -> None:
        """The next bytes of a server-sent event stream, which may end anywhere. Raises `Unreadable`.

        This is our own for its CPU cost. The openai SDK's decoder takes three times as long to split a stream as this
        takes to split and parse it, and benchmarks/client_cpu.py sets the whole client against that SDK and aiohttp.
        """
        if not self._unended_line and not self._data_lines:
            data = self._read_plain_events(data)
        whole, newline, rest = data.rpartition(b"\n")
        if newline:
            lines = b"".join((self._unended_line, whole, newline)).splitlines()
            self._unended_line.clear()
            self._read_lines(lines)
        self._unended_line += rest
        if len(self._unended_line) > MAX_EVENT_BYTES:
            raise Unreadable(f"A line of the stream is longer than {MAX_EVENT_BYTES:,} bytes.")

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
        data_lines, events = self._data_lines, []
        for line in lines:
            if line:
                if line.startswith(b"data:"):
                    data_lines.append(line[5:])
            elif data_lines:
                events.append(b"\n".join(data_lines))
                data_lines.clear()
        self._read_events(events)

    def _read_events(self, events: list[bytes]) -> None:
        decode, read_event = self._decode, self.read_event
        self.events += len(events)
        for data in events:
            try:
                event = decode(data)
            except (ValueError, RecursionError):
                self.done |= data.strip() == DONE
                if data.strip() in (DONE, b""):
                    self.events -= 1
                    continue
                event = self._decode_broken_text(data)
            read_event(event)

    def _decode_broken_text(self, data: bytes) -> E:
        """A token may end in the middle of a character, and some servers send that half as a lone surrogate."""
        try:
            return self._decode(json.dumps(json.loads(data), ensure_ascii=False).encode(errors="replace"))
        except (ValueError, RecursionError) as error:
            raise Unreadable(f"An event of the stream cannot be read: {error}") from error


class ReplyWriter(ABC):
    """Writes one reply as vLLM does. A piece of a reply holds what is new, and the counts so far.

    In a piece, a call with a name opens, and one without goes on with the last.
    """

    closing = b""

    def __init__(self, model: str, options: StreamOptions | None = None) -> None:
        self._model, self._options = model, options or StreamOptions()
        self._id, self._created = uuid4().hex[:16], int(time.time())

    def opening(self) -> Iterator[Json]:
        """The events that come before the prefill."""
        return iter(())

    @abstractmethod
    def events(self, piece: Reply) -> Iterator[Json]: ...

    @abstractmethod
    def whole(self, reply: Reply) -> Json: ...

    @staticmethod
    def error(details: Json) -> Json:
        return {"error": details}

    @staticmethod
    def framed(event: Json) -> bytes:
        name = f"event: {event['type']}\n" if "type" in event else ""
        return b"%bdata: %b\n\n" % (name.encode(), msgspec.json.encode(event))


def only(fields: Json, *names: str) -> Json:
    return {name: fields[name] for name in names if fields.get(name) is not None}


def without(fields: Json, *names: str) -> Json:
    return {name: value for name, value in fields.items() if name not in names}


def read_as(kind: type[T], value: object) -> T:
    """Loggers may keep a number as text."""
    return msgspec.convert(value, kind, strict=False)


def as_text(value: object) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def texts_in(content: object) -> list[str | None]:
    """The text of each part of a message's content, or None for a part without any."""
    if not _is_parts(content):  # text, or a tool's result that was logged before it was made text
        return [as_text(content)]
    parts = [_Part(text=part) if isinstance(part, str) else part for part in read_as(list[_Part | str], content)]
    if foreign := next((part.type for part in parts if part.type in ("tool_use", "tool_result")), None):
        raise msgspec.ValidationError(f"a {foreign} part is in Anthropic's format, among messages in OpenAI's")
    return [part.refusal if part.text is None else part.text for part in parts]


def text_in(content: object) -> str:
    """The parts, joined as vLLM joins them."""
    return "\n".join(text for text in texts_in(content) if text is not None)


def _is_parts(content: object) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, str) or (isinstance(part, dict) and ("type" in part or "text" in part)) for part in content
    )
