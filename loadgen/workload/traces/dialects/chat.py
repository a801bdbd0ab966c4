"""OpenAI's chat completions."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from loadgen.workload.traces.chat_format import Function, RecordedMessage, Turn, turn_of
from loadgen.workload.traces.records import Record


class _Choice(Struct):
    message: RecordedMessage | None = None


class _Completion(Struct):
    choices: list[_Choice] | None = None


class _CallDelta(Struct):
    index: int = 0
    id: str | None = None
    function: Function | None = None


class _Delta(Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_CallDelta] | None = None


class _ChoiceDelta(Struct):
    index: int = 0
    delta: _Delta | None = None


class _Chunk(Struct):
    choices: list[_ChoiceDelta] | None = None


def reply(body: dict[str, Any], record: Record) -> Turn | None:
    choices = record.read(_Completion, body).choices or ()
    return next((turn_of(choice.message, record) for choice in choices if choice.message), None)


def whole(events: Iterable[dict[str, Any]], record: Record) -> dict[str, Any]:
    """The body that the stream's first choice would have had."""
    body: dict[str, Any] = {}
    texts, calls = defaultdict[str, list[str]](list), defaultdict[int, list[_CallDelta]](list)
    for event in events:
        body |= {key: event[key] for key in ("id", "usage", "error") if event.get(key)}
        for choice in record.read(_Chunk, event).choices or ():
            if choice.delta and not choice.index:
                for key in ("content", "reasoning", "reasoning_content"):
                    texts[key].append(getattr(choice.delta, key) or "")
                for call in choice.delta.tool_calls or ():
                    calls[call.index].append(call)
    message = {key: "".join(parts) for key, parts in texts.items()} | {"role": "assistant"}
    return body | {"choices": [{"message": message | {"tool_calls": list(map(_whole_call, calls.values()))}}]}


def _whole_call(deltas: list[_CallDelta]) -> dict[str, Any]:
    functions = [delta.function for delta in deltas if delta.function]
    name = next((function.name for function in functions if function.name), None)
    arguments = "".join(str(function.arguments or "") for function in functions)
    return {"id": deltas[0].id, "function": {"name": name, "arguments": arguments}}
