"""Anthropic's Messages, as vLLM serves them at /v1/messages."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any

from msgspec import Struct, to_builtins
from msgspec.structs import asdict, replace

from loadgen.workload.apis.replies import (
    ChatCall,
    ChatMessage,
    Function,
    Json,
    ReplyReader,
    ReplyWriter,
    Usage,
    only,
    read_as,
    text_in,
    texts_in,
    without,
)
from loadgen.workload.conversation import Reply

BILLING_HEADER = "x-anthropic-billing-header"

_CALLS = ("tool_use", "server_tool_use", "mcp_tool_use")
_OWN_BLOCKS = (*_CALLS, "tool_result", "thinking", "redacted_thinking")
_FINISH_REASONS = {"end_turn": "stop", "stop_sequence": "stop", "max_tokens": "length", "tool_use": "tool_calls"}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_TOOL_CHOICES = {"auto": "auto", "none": "none", "required": "any"}
_TAKEN_BLOCKS = ("text", "thinking", "redacted_thinking", "tool_use", "tool_result", "tool_reference")
_SYSTEM_ROLES = ("system", "developer")
_NOT_ITS_FIELDS = ("stream_options", "return_token_ids", "ignore_eos")


class _Block(Struct, gc=False):
    type: str = "text"
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    content: Any = None


class _Request(Struct):
    messages: list[ChatMessage]
    system: Any = None
    tools: list[Json] | None = None
    tool_choice: Json | None = None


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
    last_event = re.compile(rb"event: ?message_stop\r?\n")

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
            self.begun |= event.type == "message_start"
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


class Writer(ReplyWriter):
    _blocks = -1  # the index of the open one
    _begun = False

    def events(self, piece: Reply) -> Iterator[Json]:
        if not self._begun:
            self._begun = True
            yield {"type": "message_start", "message": self.whole(Reply(prompt_tokens=piece.prompt_tokens))}
        if piece.text:
            yield from self._open({"type": "text", "text": ""}) if self._blocks < 0 else ()
            yield self._delta({"type": "text_delta", "text": piece.text})
        for call in piece.calls:
            yield from (
                self._open({"type": "tool_use", "id": call.id, "name": call.name, "input": {}}) if call.name else ()
            )
            yield self._delta({"type": "input_json_delta", "partial_json": call.arguments})
        if piece.finish_reason:
            yield from self._close()
            yield {"type": "message_delta", "delta": _ending(piece), "usage": _usage(piece)}
            yield {"type": "message_stop"}

    def whole(self, reply: Reply) -> Json:
        content: list[Json] = [{"type": "text", "text": reply.text}] if reply.text else []
        for call in reply.calls:
            with suppress(ValueError):  # it was cut short
                content.append(
                    {"type": "tool_use", "id": call.id, "name": call.name, "input": json.loads(call.arguments)}
                )
        head = {"id": f"chatcmpl-{self._id}", "type": "message", "role": "assistant", "model": self._model}
        return head | {"content": content, "usage": _usage(reply)} | _ending(reply)

    @staticmethod
    def error(details: Json) -> Json:
        kind = {400: "invalid_request_error", 404: "not_found_error"}.get(details["code"], "api_error")
        return {"type": "error", "error": {"type": kind, "message": details["message"]}}

    def _open(self, block: Json) -> Iterator[Json]:
        yield from self._close()
        self._blocks += 1
        yield {"type": "content_block_start", "index": self._blocks, "content_block": block}

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": self._blocks, "delta": delta}

    def _close(self) -> Iterator[Json]:
        if self._blocks >= 0:
            yield {"type": "content_block_stop", "index": self._blocks}


def _ending(reply: Reply) -> Json:
    return {"stop_reason": _STOP_REASONS.get(reply.finish_reason or ""), "stop_sequence": None}


def _usage(reply: Reply) -> Json:
    cached = reply.cached_tokens
    usage = {"input_tokens": (reply.prompt_tokens or 0) - (cached or 0), "output_tokens": reply.output_tokens or 0}
    return usage if cached is None else usage | {"cache_read_input_tokens": cached, "cache_creation_input_tokens": 0}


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
    if not _has_own_blocks(content):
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


def is_own(body: Json) -> bool:
    """Whether a request with `messages` has a mark of this API, and none of chat's."""
    tools, messages = (
        [each for each in _listed(body.get(key)) if isinstance(each, dict)] for key in ("tools", "messages")
    )
    if any("function" in tool for tool in tools) or any(
        m.get("role") == "tool" or m.get("tool_calls") for m in messages
    ):
        return False
    return (
        "system" in body
        or any("input_schema" in tool for tool in tools)
        or any(_has_own_blocks(m.get("content")) for m in messages)
    )


def own_prompt(body: Json) -> Json:
    """Without images, documents and the tools that run on Anthropic's side."""
    prompt = {
        "messages": [message | {"content": _taken(message.get("content"))} for message in _listed(body.get("messages"))]
    }
    return (
        prompt
        | only(body, "system")
        | {"tools": [tool for tool in _listed(body.get("tools")) if "input_schema" in tool]}
    )


def from_chat(body: Json) -> Json:
    messages = list(body["messages"])
    system = []
    while messages and messages[0]["role"] in _SYSTEM_ROLES:
        system.append(text_in(messages.pop(0).get("content")))
    own = without(body, *_NOT_ITS_FIELDS) | {"messages": _from_chat_messages(messages)}
    if system:
        own["system"] = "\n\n".join(system)
    if "tools" in body:
        own["tools"] = [_from_chat_tool(tool["function"]) for tool in body["tools"]]
    if isinstance(choice := body.get("tool_choice"), str):
        own["tool_choice"] = {"type": _TOOL_CHOICES.get(choice, choice)}
    return own


def to_chat(body: Json) -> Json:
    request = read_as(_Request, body)
    system = without_billing_header(request.system)
    messages = [ChatMessage("system", "".join(filter(None, texts_in(system))))] if system else []
    messages += (each for message in request.messages for each in as_chat(message))
    functions = (
        only(tool, "name", "description") | {"parameters": tool.get("input_schema")} for tool in request.tools or ()
    )
    return without(body, *_NOT_ITS_FIELDS) | {
        "messages": to_builtins(messages),
        "tools": [{"type": "function", "function": function} for function in functions] or None,
        "tool_choice": request.tool_choice and request.tool_choice.get("type"),
    }


def _from_chat_messages(messages: list[Json]) -> list[Json]:
    """The results of one reply's calls share a message."""
    own: list[Json] = []
    for role, group in groupby(messages, lambda message: message["role"]):
        if role == "tool":
            results = [
                {"type": "tool_result", "tool_use_id": m.get("tool_call_id"), "content": m["content"]} for m in group
            ]
            own.append({"role": "user", "content": results})
        elif role == "assistant":
            own += ({"role": role, "content": list(_reply_blocks(message)) or ""} for message in group)
        else:
            own += ({"role": "system" if role in _SYSTEM_ROLES else role, "content": m["content"]} for m in group)
    return own


def _reply_blocks(message: Json) -> Iterator[Json]:
    if thinking := message.get("reasoning") or message.get("reasoning_content"):
        yield {"type": "thinking", "thinking": thinking, "signature": ""}
    if text := text_in(message.get("content")):
        yield {"type": "text", "text": text}
    for call in message.get("tool_calls") or ():
        function = call["function"]
        yield {
            "type": "tool_use",
            "id": call["id"],
            "name": function["name"],
            "input": json.loads(function["arguments"]),
        }


def _from_chat_tool(function: Json) -> Json:
    schema = function.get("parameters") or {"type": "object"}
    return only(function, "name", "description", "strict") | {"input_schema": schema}


def _taken(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    blocks = (block for block in content if isinstance(block, dict) and block.get("type") in _TAKEN_BLOCKS)
    return [block | {"content": _taken(block["content"])} if "content" in block else block for block in blocks]


def _has_own_blocks(content: Any) -> bool:
    return any(isinstance(block, dict) and block.get("type") in _OWN_BLOCKS for block in _listed(content))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
