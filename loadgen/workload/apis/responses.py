"""OpenAI's Responses, as vLLM serves them at /v1/responses."""

from typing import Any

from msgspec import Struct

from loadgen.workload.apis.replies import ChatCall, ChatMessage, Function, Json, ReplyReader, Usage, read_as, text_in

_FINISH_REASONS = {"completed": "stop", "incomplete": "length", "cancelled": "abort", "failed": "error"}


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
