"""OpenAI's Responses, as vLLM serves them at /v1/responses."""

import re
from collections.abc import Iterator
from itertools import count
from typing import Any

from msgspec import Struct, to_builtins

from loadgen.workload.apis.replies import (
    ChatCall,
    ChatMessage,
    Function,
    Json,
    ReplyReader,
    ReplyWriter,
    StreamOptions,
    Usage,
    only,
    read_as,
    text_in,
    without,
)
from loadgen.workload.conversation import Reply

_FINISH_REASONS = {"completed": "stop", "incomplete": "length", "cancelled": "abort", "failed": "error"}
_TAKEN_ITEMS = re.compile(r"message|reasoning|(function|custom_tool)_call(_output)?|tool_search_(call|output)")


class _Request(Struct):
    input: Any
    instructions: str | None = None
    tools: list[Json] | None = None


class _Item(Struct, gc=False):
    type: str = "message"
    role: str = "user"
    content: Any = None
    summary: Any = None
    call_id: str | None = None
    name: str | None = None
    arguments: Any = None
    input: Any = None
    action: Any = None
    output: Any = None


class _Body(Struct, gc=False):
    id: Any = None
    status: str | None = None
    output: list[_Item] | None = None
    usage: Usage | None = None
    error: object = None


class _Event(Struct, gc=False):
    type: str = ""
    delta: object = None
    item: _Item | None = None
    response: _Body | None = None
    message: object = None  # of an error
    error: object = None


class Reader(ReplyReader[_Event]):
    """The last event holds the whole response, though some servers leave its items to the events before it."""

    event_type = _Event
    last_event = re.compile(rb"event: ?response\.(?:completed|incomplete|failed)\r?\n")

    def __init__(self) -> None:
        super().__init__()
        self._items: list[_Item] = []

    def read_event(self, event: _Event) -> None:
        if event.delta:
            self.chunks += 1
        elif event.response:
            self._read(event.response)
        elif event.item and event.type == "response.output_item.added":
            self.chunks += event.item.type == "function_call"  # it brings the tool's name
        elif event.item:
            self._items.append(event.item)
        elif event.error or event.type == "error":
            self.error, self.done = event.error or event.message or event.type, True

    def read_body(self, body: Json) -> None:
        self._read(read_as(_Body, body))

    def message(self) -> ChatMessage | None:
        return next((message for message in _joined(self._items) if message.role == "assistant"), None)

    def _read(self, body: _Body) -> None:
        self._items, self.usage = body.output or self._items, body.usage or self.usage
        self.reply_id = body.id if isinstance(body.id, str) else self.reply_id
        self.finish_reason = _FINISH_REASONS.get(body.status or "")
        self.error = body.error or self.error or ("The response failed." if body.status == "failed" else None)
        self.done |= bool(self.finish_reason)
        if self.finish_reason == "stop" and any(item.type == "function_call" for item in self._items):
            self.finish_reason = "tool_calls"


class Writer(ReplyWriter):
    def __init__(self, model: str, options: StreamOptions | None = None) -> None:
        super().__init__(model, options)
        self.length_event = "incomplete"
        self._numbers = count()
        self._items: list[Json] = []
        self._written: list[str] = []  # of the last item

    def opening(self) -> Iterator[Json]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._response("in_progress"))

    def events(self, piece: Reply) -> Iterator[Json]:
        if piece.text:
            if not self._items:
                yield from self._open({"type": "message", "role": "assistant", "content": []})
                yield self._item_event("content_part.added", content_index=0, part=_output_text(""))
            self._written.append(piece.text)
            yield self._item_event("output_text.delta", content_index=0, delta=piece.text, logprobs=[])
        for call in piece.calls:
            if call.name:
                yield from self._open({"type": "function_call", "call_id": call.id, "name": call.name, "arguments": ""})
            self._written.append(call.arguments)
            yield self._item_event("function_call_arguments.delta", delta=call.arguments)
        if piece.finish_reason:
            yield from self._close()
            yield self._event(
                self.length_event if piece.finish_reason == "length" else "completed", response=self._ended(piece)
            )

    def whole(self, reply: Reply) -> Json:
        *_, last = self.events(reply)
        return dict(last["response"])

    def _open(self, item: Json) -> Iterator[Json]:
        yield from self._close()
        self._items.append({"id": f"item_{self._id}{len(self._items)}", "status": "in_progress"} | item)
        yield self._event("output_item.added", output_index=len(self._items) - 1, item=self._items[-1])

    def _close(self) -> Iterator[Json]:
        if not self._items:
            return
        item, text = self._items[-1] | {"status": "completed"}, "".join(self._written)
        if item["type"] == "message":
            item["content"] = [_output_text(text)]
            yield self._item_event("output_text.done", content_index=0, text=text, logprobs=[])
            yield self._item_event("content_part.done", content_index=0, part=_output_text(text))
        else:
            item["arguments"] = text
            yield self._item_event("function_call_arguments.done", name=item["name"], arguments=text)
        self._items[-1], self._written = item, []
        yield self._event("output_item.done", output_index=len(self._items) - 1, item=item)

    def _item_event(self, name: str, /, **fields: object) -> Json:
        return self._event(name, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _ended(self, reply: Reply) -> Json:
        prompt, output = reply.prompt_tokens or 0, reply.output_tokens or 0
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": reply.cached_tokens},
            "output_tokens": output,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": prompt + output,
        }
        if reply.finish_reason != "length":
            return self._response("completed") | {"usage": usage}
        return self._response("incomplete") | {"usage": usage, "incomplete_details": {"reason": "max_output_tokens"}}

    def _response(self, status: str) -> Json:
        head = {"id": f"resp_{self._id}", "object": "response", "created_at": self._created, "model": self._model}
        return head | {"status": status, "output": list(self._items)}


def _output_text(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": []}


def own_prompt(body: Json) -> Json:
    """Without images, encrypted reasoning and the calls that ran on OpenAI's side."""
    items = body.get("input")
    if isinstance(items, list):
        items = [_taken(item) for item in items if _TAKEN_ITEMS.fullmatch(item.get("type", "message"))]
    return only(body, "instructions", "tools") | {"input": items}


def from_chat(body: Json) -> Json:
    own = without(body, "messages", "max_tokens", "stream_options", "return_token_ids")
    own |= {"max_output_tokens": body["max_tokens"], "store": False}
    messages = list(body["messages"])
    if len(messages) > 1 and messages[0]["role"] == "system":
        own["instructions"] = text_in(messages.pop(0).get("content"))
    own["input"] = [item for place, message in enumerate(messages) for item in _items(message, place)]
    if "tools" in body:
        own["tools"] = [{"type": "function", **tool["function"]} for tool in body["tools"]]
    if body.get("return_token_ids"):  # it returns none, so this is the only way to see a first token that is special
        own["skip_special_tokens"] = False
    return own


def to_chat(body: Json) -> Json:
    request = read_as(_Request, body)
    system = [ChatMessage("system", request.instructions)] if request.instructions else []
    return body | {
        "messages": to_builtins(system + as_chat(request.input)),
        "tools": [{"type": "function", "function": without(tool, "type")} for tool in request.tools or ()] or None,
        "max_tokens": body.get("max_output_tokens"),
    }


def _items(message: Json, place: int) -> Iterator[Json]:
    role, text = message["role"], text_in(message.get("content"))
    if reasoning := message.get("reasoning") or message.get("reasoning_content"):
        content = [{"type": "reasoning_text", "text": reasoning}]
        yield {"type": "reasoning", "id": f"rs_{place}", "summary": [], "content": content}
    if role == "tool":
        yield {"type": "function_call_output", "call_id": message.get("tool_call_id", ""), "output": text}
    elif text or not message.get("tool_calls"):
        yield {"role": role, "content": text}
    for call in message.get("tool_calls") or ():
        yield {"type": "function_call", "call_id": call["id"], **call["function"]}


def _taken(item: Json) -> Json:
    lists = {key: item[key] for key in ("content", "output") if isinstance(item.get(key), list)}
    texts = {key: [part for part in parts if isinstance(part, dict) and "text" in part] for key, parts in lists.items()}
    return without(item, "encrypted_content") | texts


def as_chat(items: object) -> list[ChatMessage]:
    return [ChatMessage("user", items)] if isinstance(items, str) else _joined(read_as(list[_Item], items or []))


def _joined(items: list[_Item]) -> list[ChatMessage]:
    """A reply's reasoning, text and calls are items in a row, and become one message."""
    messages: list[ChatMessage] = []
    for message in map(_message, items):
        if messages and message.role == messages[-1].role == "assistant":
            start = messages.pop()
            message = ChatMessage(
                "assistant",
                text_in(start.content) + text_in(message.content),
                reasoning=(start.reasoning or "") + (message.reasoning or ""),
                tool_calls=[*(start.tool_calls or ()), *(message.tool_calls or ())],
            )
        messages.append(message)
    return messages


def _message(item: _Item) -> ChatMessage:
    if item.type == "message":
        return ChatMessage(item.role, item.content)
    if item.type == "reasoning":
        return ChatMessage("assistant", reasoning=text_in(item.content or item.summary))
    if item.type.endswith("_output"):
        return ChatMessage("tool", item.output, tool_call_id=item.call_id)
    if item.type.endswith("_call"):
        function = Function(
            item.name or item.type, item.arguments or item.action or (item.input and {"input": item.input})
        )
        return ChatMessage("assistant", tool_calls=[ChatCall(function, item.call_id or item.type)])
    return ChatMessage("user", [{"type": item.type}])  # a reference to a stored item, or an encrypted summary
