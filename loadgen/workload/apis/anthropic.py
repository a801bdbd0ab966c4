"""Anthropic's Messages, as vLLM serves them at /v1/messages."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from loadgen.workload.apis.replies import ChatCall, ChatMessage, Function, Json, ReplyReader, Usage, read_as

BILLING_HEADER = "x-anthropic-billing-header"

_CALLS = ("tool_use", "server_tool_use", "mcp_tool_use")
_OWN_BLOCKS = (*_CALLS, "tool_result", "thinking", "redacted_thinking")
_FINISH_REASONS = {"end_turn": "stop", "stop_sequence": "stop", "max_tokens": "length", "tool_use": "tool_calls"}


class _Block(Struct, gc=False):
    type: str = "text"
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    content: Any = None


class _Delta(Struct, gc=False):
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    stop_reason: str | None = None


class _Body(Struct, gc=False):
    content: Any = None
    stop_reason: str | None = None
    usage: Usage | None = None
    error: object = None


class _Event(Struct, gc=False):
    type: str = ""
    index: int = 0
    message: _Body | None = None
    content_block: Json | None = None
    delta: _Delta | None = None
    usage: Usage | None = None
    error: object = None


class Reader(ReplyReader[_Event]):
    event_type = _Event

    def __init__(self) -> None:
        super().__init__()
        self._content: Any = None
        self._blocks: dict[int, tuple[Json, list[_Delta]]] = {}

    def read_event(self, event: _Event) -> None:
        delta = event.delta
        if event.type == "content_block_delta" and delta:
            self._blocks.setdefault(event.index, ({}, []))[1].append(delta)
            self.chunks += bool(delta.text or delta.thinking or delta.partial_json)
        elif event.type == "content_block_start" and (block := event.content_block):
            self._blocks[event.index] = (block, [])
            self.chunks += block.get("type") in _CALLS  # it brings the tool's name
        else:
            self._read(event.message or _Body(None, delta.stop_reason if delta else None, event.usage, event.error))
            self.done |= event.type == "message_stop" or bool(self.error)

    def read_body(self, body: Json) -> None:
        self._read(whole := read_as(_Body, body))
        self._content = whole.content

    def message(self) -> ChatMessage:
        content = self._content or [_whole_block(*block) for block in self._blocks.values()]
        return list(as_chat(ChatMessage("assistant", content)))[-1]

    def _read(self, part: _Body) -> None:
        self.error = part.error or self.error
        if part.stop_reason:
            self.finish_reason = _FINISH_REASONS.get(part.stop_reason, part.stop_reason)
        if part.usage:
            self.usage = _updated(self.usage, part.usage)


def _updated(usage: Usage, later: Usage) -> Usage:
    """Later counts replace earlier ones, but for the zeros with which some servers fill an event."""
    counts = {key: count for key, count in asdict(later).items() if count or getattr(usage, key) is None}
    if later.cache_read_input_tokens is not None and later.input_tokens is not None:
        counts["input_tokens"] = later.input_tokens  # even 0: the first event may have counted cached ones in
    return replace(usage, **counts)


def _whole_block(start: Json, deltas: list[_Delta]) -> Json:
    streamed = {
        "text": "".join([delta.text or "" for delta in deltas]),
        "thinking": "".join([delta.thinking or "" for delta in deltas]),
        "input": "".join([delta.partial_json or "" for delta in deltas]),
    }
    return start | {key: text for key, text in streamed.items() if text}


def as_chat(message: ChatMessage) -> Iterator[ChatMessage]:
    """Each tool result is a message of its own, before whatever else the user said. Chat's messages pass unchanged."""
    content = message.content
    if not (isinstance(content, list) and any(isinstance(b, dict) and b.get("type") in _OWN_BLOCKS for b in content)):
        yield message
        return
    blocks = read_as(list[_Block], content)
    yield from (ChatMessage("tool", b.content, tool_call_id=b.tool_use_id) for b in blocks if b.type == "tool_result")
    rest = [raw for raw, block in zip(content, blocks, strict=True) if block.type not in _OWN_BLOCKS]
    if message.role == "assistant":
        calls = [ChatCall(Function(block.name, block.input), block.id) for block in blocks if block.type in _CALLS]
        reasoning = "".join(block.thinking or "" for block in blocks)
        yield ChatMessage("assistant", rest, reasoning=reasoning, tool_calls=calls or message.tool_calls)
    elif rest:
        yield replace(message, content=rest)


def without_billing_header(system: Any) -> Any:
    """vLLM drops this block, in which Claude Code sends a new hash with every request."""
    if not isinstance(system, list):
        return system
    return [b for b in system if not (isinstance(b, dict) and str(b.get("text")).startswith(BILLING_HEADER))]
