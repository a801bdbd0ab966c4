"""OpenAI's Responses, whose items are laid out as chat messages."""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from loadgen.workload.traces.chat_format import RecordedMessage, Turn, reply_turn, result_turn, tool_call, turn_of
from loadgen.workload.traces.records import Record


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


def turns(items: object, record: Record) -> list[Turn]:
    """A reply's reasoning, text and calls are items in a row, and become one message."""
    if isinstance(items, str):
        return [Turn("user", items)]
    joined: list[Turn] = []
    for item in record.read(list[_Item], items or []):
        turn = _turn(item, record)
        if joined and turn.role == joined[-1].role == "assistant":
            start = joined.pop()
            turn = reply_turn(start.text + turn.text, start.calls + turn.calls, start.reasoning + turn.reasoning)
        joined.append(turn)
    return joined


def reply(body: dict[str, Any], record: Record) -> Turn | None:
    return next((turn for turn in turns(body["output"], record) if turn.role == "assistant"), None)


def whole(events: Iterable[dict[str, Any]], record: Record) -> dict[str, Any]:
    """The last event holds the whole response, though some servers leave its items to the events before it."""
    body: dict[str, Any] = {}
    items = []
    for event in events:
        body |= record.read(dict[str, Any], event.get("response") or {})
        if event.get("type") == "response.output_item.done":
            items.append(event.get("item"))
        elif event.get("type") == "error":
            body["error"] = event
    return body | {"output": body.get("output") or items}


def _turn(item: _Item, record: Record) -> Turn:
    if item.type == "message":
        return turn_of(RecordedMessage(item.role, item.content), record)
    if item.type == "reasoning":
        return reply_turn("", (), turn_of(RecordedMessage("assistant", item.content or item.summary), record).text)
    if item.type.endswith("_output"):
        return result_turn(item.call_id, item.output, record)
    if item.type.endswith("_call"):
        arguments = item.arguments or item.action or (item.input and {"input": item.input})
        return reply_turn("", [tool_call(item.call_id or item.type, item.name or item.type, arguments)])
    return Turn("user", "", lost_parts=True)  # a reference to a stored item, or an encrypted summary
