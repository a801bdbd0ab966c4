"""Messages as agent frameworks and tracers rewrite them: other names for the roles, typed parts, flat tool calls."""

from collections.abc import Iterator
from typing import Any

from loadgen.workload.apis.replies import ChatMessage
from loadgen.workload.traces.calls import CallText
from loadgen.workload.traces.chat_format import Turn, reply_turn, result_turn, tool_schemas
from loadgen.workload.traces.dialects.bodies import call_of, item_turns, options_of, turns_of
from loadgen.workload.traces.records import Record, found, unquoted

_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("ai", "gpt", "chatgpt", "bing", "bard", "model", "agent"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "ipython"), "tool"),
}
_RESULT_PARTS = ("tool_call_response", "tool-result", "tool-return")
_CALL_PARTS = ("tool_call", "tool-call")


def logged_text(logged: object, record: Record, *, system: object = None, tools: object = None) -> CallText | None:
    """A request body, a list of messages or a bare prompt."""
    logged = unquoted(logged)
    messages = found(logged, "messages", "input", "contents") if isinstance(logged, dict) else logged
    if not isinstance(messages, list | str) or not messages:
        return None
    items = [{"role": "user", "content": messages}] if isinstance(messages, str) else list(map(unquoted, messages))
    defined = [item["content"] for item in items if found(item, "content.function.parameters")]  # LangChain's way
    turns = loose_turns([item for item in items if not found(item, "content.function.parameters")], record)
    system = unquoted(system) or found(logged, "system", "instructions", "config.system_instruction")
    if system and not (turns and turns[0].role == "system"):
        instructions = loose_turns(
            [{"role": "system", "parts" if isinstance(system, list) else "content": system}], record
        )
    else:
        instructions = []
    listed = found(logged, "tools", "functions") or unquoted(tools) or defined
    return CallText(
        turns, tool_schemas(listed, record), instructions=next(iter(instructions), None), **options_of(logged)
    )


def logged_reply(logged: object, record: Record) -> Turn | None:
    """A response body, a message, a list of messages or items, or bare text."""
    logged = unquoted(logged)
    if not logged:
        return None
    if isinstance(logged, dict) and ("choices" in logged or "output" in logged):
        return call_of(None, logged, record).reply
    if not isinstance(logged, list) or not found(logged[0], "role", "call_id", "summary", "content"):
        is_message = isinstance(logged, dict) and not logged.keys().isdisjoint(("role", "content", "tool_calls"))
        logged = [{"role": "assistant"} | (logged if is_message else {"content": logged})]
    return next((turn for turn in loose_turns(logged, record) if turn.role == "assistant"), None)


def loose_turns(messages: object, record: Record) -> list[Turn]:
    items = record.read(list[dict[str, Any]], messages)
    if any("call_id" in item or item.get("type") == "reasoning" for item in items):
        return item_turns(items, record)
    return [turn for item in items for turn in _turns(item, record)]


def _turns(message: dict[str, Any], record: Record) -> Iterator[Turn]:
    named = str(message.get("role") or message.get("type")).lower()
    role = _ROLES.get(named, named)
    content = message.get("parts", message.get("content"))
    calls = record.read(list[dict[str, Any]], found(message, "tool_calls", "additional_kwargs.tool_calls") or [])
    reasoning = found(message, "reasoning_content", "reasoning")
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        results = [part for part in content if part.get("type") in _RESULT_PARTS or "function_response" in part]
        for part in results:
            result = found(part, "response", "result", "output", "content", "function_response.response")
            yield result_turn(found(part, "id", "toolCallId"), result, record)
        called = [part for part in content if part.get("type") in _CALL_PARTS or "function_call" in part]
        thoughts = [part for part in content if part.get("type") == "reasoning"]
        calls += [part.get("function_call", part) for part in called]
        reasoning = reasoning or "".join(str(part.get("content") or part.get("text") or "") for part in thoughts)
        content = [_text_part(part) for part in content if part not in (*results, *called, *thoughts)]
        if results and not content:
            return
    answers = record.read(list[str | None], message.get("tool_call_ids") or [])  # SWE-agent's way
    fields = {
        "role": role,
        "content": content,
        "tool_calls": list(map(_chat_call, calls)),
        "tool_call_id": message.get("tool_call_id") or next(iter(answers), None),
    }
    for turn in turns_of([record.read(ChatMessage, fields)], record):
        yield reply_turn(turn.text, turn.calls, str(reasoning)) if reasoning and turn.role == "assistant" else turn


def _text_part(part: dict[str, Any]) -> dict[str, Any]:
    return {"type": "text", "text": str(part["content"])} if part.get("type") == "text" and "content" in part else part


def _chat_call(call: dict[str, Any]) -> dict[str, Any]:
    name = found(call, "function.name", "name", "function_name", "toolName")
    arguments = found(call, "function.arguments", "arguments", "args", "input")
    return {"id": found(call, "id", "tool_call_id", "toolCallId"), "function": {"name": name, "arguments": arguments}}
