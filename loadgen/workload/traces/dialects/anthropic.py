"""Anthropic's Messages, laid out as vLLM's /v1/messages does it: as chat messages."""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from loadgen.workload.traces.chat_format import RecordedMessage, Turn, reply_turn, result_turn, tool_call, turn_of
from loadgen.workload.traces.records import Record

BILLING_HEADER = "x-anthropic-billing-header"

_CALLS = ("tool_use", "server_tool_use", "mcp_tool_use")
_OWN_BLOCKS = (*_CALLS, "tool_result", "thinking", "redacted_thinking")


class _Block(Struct, gc=False):
    type: str = "text"
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    content: Any = None


class _BlockDelta(Struct):
    text: str = ""
    thinking: str = ""
    partial_json: str = ""


class _Event(Struct):
    type: str = ""
    index: int = 0
    message: dict[str, Any] = {}
    content_block: dict[str, Any] = {}
    delta: _BlockDelta | None = None
    usage: dict[str, Any] | None = None
    error: Any = None


def has_own_blocks(message: RecordedMessage) -> bool:
    content = message.content
    return isinstance(content, list) and any(isinstance(b, dict) and b.get("type") in _OWN_BLOCKS for b in content)


def turns(message: RecordedMessage, record: Record) -> Iterator[Turn]:
    """Each tool result is a message of its own, before whatever else the user said."""
    blocks = record.read(list[_Block], message.content)
    yield from (result_turn(b.tool_use_id, b.content, record) for b in blocks if b.type == "tool_result")
    rest = [raw for raw, block in zip(message.content, blocks, strict=True) if block.type not in _OWN_BLOCKS]
    said = turn_of(replace(message, content=rest), record)
    if message.role == "assistant":
        calls = [tool_call(block.id, block.name, block.input) for block in blocks if block.type in _CALLS]
        yield reply_turn(said.text, calls or said.calls, "".join(block.thinking or "" for block in blocks))
    elif rest:
        yield said


def reply(body: dict[str, Any], record: Record) -> Turn:
    message = RecordedMessage("assistant", body["content"])
    return list(turns(message, record))[-1] if has_own_blocks(message) else turn_of(message, record)


def without_billing_header(system: Any) -> Any:
    """vLLM drops this block, in which Claude Code sends a new hash with every request."""
    if not isinstance(system, list):
        return system
    return [b for b in system if not (isinstance(b, dict) and str(b.get("text")).startswith(BILLING_HEADER))]


def whole(events: Iterable[dict[str, Any]], record: Record) -> dict[str, Any]:
    """The body that the stream would have had. Later counts replace earlier ones."""
    body: dict[str, Any] = {}
    usage: dict[str, Any] = {}
    blocks: dict[int, tuple[dict[str, Any], list[_BlockDelta]]] = {}
    for event in (record.read(_Event, fields) for fields in events):
        body |= event.message | ({"error": event.error} if event.error else {})
        counts = record.read(dict[str, Any], event.usage or event.message.get("usage") or {})
        if counts.get("cache_read_input_tokens") is not None and counts.get("input_tokens") is not None:
            usage["input_tokens"] = counts["input_tokens"]  # even 0: the first event may have counted cached ones in
        usage |= {key: count for key, count in counts.items() if count or key not in usage}
        if event.type == "content_block_start":
            blocks[event.index] = (event.content_block, [])
        elif event.type == "content_block_delta" and event.delta:
            blocks.setdefault(event.index, ({}, []))[1].append(event.delta)
    return body | {"usage": usage, "content": [_whole_block(*block) for block in blocks.values()]}


def _whole_block(start: dict[str, Any], deltas: list[_BlockDelta]) -> dict[str, Any]:
    streamed = {
        "text": "".join(delta.text for delta in deltas),
        "thinking": "".join(delta.thinking for delta in deltas),
        "input": "".join(delta.partial_json for delta in deltas),
    }
    return start | {key: text for key, text in streamed.items() if text}
