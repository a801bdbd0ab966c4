"""Requests, replies and token counts as calls: in the three APIs, and as frameworks and tracers rewrite them."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import msgspec
from msgspec import Struct, ValidationError

from loadgen.workload.apis import CHAT, MESSAGES, RESPONSES, Api, anthropic, chat, responses
from loadgen.workload.apis.replies import ChatMessage, ReplyReader, Usage, read_as
from loadgen.workload.traces.calls import (
    Call,
    CallText,
    CallUsage,
    Tools,
    Turn,
    reply_turn,
    result_turn,
    tool_schemas,
    turn_of,
)
from loadgen.workload.traces.records import Record, found, parsed, unquoted

MOST_CHOICES = 1024
RECENT_BYTES = 2**23

_SETTINGS = (
    *("reasoning_effort", "reasoning", "thinking", "output_config", "chat_template_kwargs", "chat_template"),
    *("documents", "mm_processor_kwargs", "truncate_prompt_tokens", "response_format", "tool_choice"),
)
_RESPONSES_KEYS = ("instructions", "previous_response_id", "tools", "max_output_tokens", "reasoning", "store", "stream")

_OTHER_NAMES = {  # Gemini's, Bedrock's, the AI SDK's and Ollama's
    "prompt_tokens": "promptTokenCount prompt_token_count promptTokens prompt_eval_count",
    "input_tokens": "inputTokens",
    "output_tokens": "candidatesTokenCount candidates_token_count completionTokens outputTokens eval_count",
    "cached_tokens": "cachedContentTokenCount cached_content_token_count cachedInputTokens",
    "cache_read_input_tokens": "cacheReadInputTokens",
    "cache_creation_input_tokens": "cacheWriteInputTokens",
    "reasoning_tokens": "thoughtsTokenCount thoughts_token_count reasoningTokens",
    "total_tokens": "totalTokenCount total_token_count totalTokens",
}
_NAMES = {other: name for name, others in _OTHER_NAMES.items() for other in others.split()}

_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("ai", "gpt", "chatgpt", "bing", "bard", "model", "agent"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "ipython"), "tool"),
}
_RESULT_PARTS = ("tool_call_response", "tool-result", "tool-return")
_CALL_PARTS = ("tool_call", "tool-call")


class _RequestBody(Struct):
    messages: list[ChatMessage] | None = None
    system: Any = None
    input: Any = None
    instructions: Any = None
    tools: Tools = None
    functions: Tools = None  # the form before `tools`


class RecentTurns:
    """A log's requests repeat the messages of those before them, so each is worked out once."""

    def __init__(self) -> None:
        self._turns: dict[bytes, list[Turn]] = {}
        self._bytes = 0

    def of(self, messages: list[ChatMessage], record: Record) -> list[Turn]:
        try:
            keys = list(map(msgspec.json.encode, messages))
        except UnicodeError:  # half an emoji
            return turns_of(messages, record)
        if self._bytes > RECENT_BYTES:
            self._turns, self._bytes = {}, 0
        for key, message in zip(keys, messages, strict=True):
            if key not in self._turns:
                self._turns[key], self._bytes = turns_of([message], record), self._bytes + len(key)
        return [turn for key in keys for turn in self._turns[key]]


def call_of(
    request: object, response: object, record: Record, api: Api | None = None, recent: RecentTurns | None = None
) -> Call:
    """`response` is a body, a stream's events or its text. Either may be missing. `api` is that of a logged route."""
    with _blaming(record):
        call = answered(_read_reply(unquoted(response)), record)
    if request:
        call.api = (api or _api_of(request, response)).name
        call.request = text_of(request, record, call.api, recent)
    if call.request and isinstance(choices := found(response, "choices"), list):  # a logger may leave `n` out
        call.request.choices = max(call.request.choices, min(len(choices), MOST_CHOICES))
    return call


def answered(reader: ReplyReader[Any], record: Record) -> Call:
    """The call that had this reply, as yet without its request."""
    message = reader.message()
    return Call(
        where=record.where,
        reply=turn_of(message, record) if message else None,
        reply_id=reader.reply_id,
        usage=CallUsage(*reader.usage.counts()),
        failed=bool(reader.error) or reader.finish_reason in ("error", "abort"),
    )


def is_request(body: object, response: object = None) -> bool:
    """An embedding has an `input` too, but no messages in it, nothing beside it and no `output` in answer."""
    if not isinstance(body, dict) or "messages" in body:
        return isinstance(body, dict)
    if isinstance(items := body.get("input"), list):
        return any(isinstance(item, dict) for item in items)
    answered = isinstance(response, dict) and "output" in response
    return isinstance(items, str) and (answered or any(key in body for key in ("conversation", *_RESPONSES_KEYS)))


def text_of(request: object, record: Record, api: str, recent: RecentTurns | None = None) -> CallText | None:
    body = record.read(_RequestBody, request)
    read = recent.of if recent else turns_of
    turns = item_turns(body.input, record) if body.messages is None else read(body.messages, record)
    system = anthropic.without_billing_header(body.system) if api == MESSAGES.name else body.system or body.instructions
    text = CallText(turns, tool_schemas(body.tools or body.functions, record), **options_of(request))
    text.instructions = turn_of(ChatMessage("system", system), record) if system else None
    if isinstance(request, dict) and not (text.follows or isinstance(body.tools, str)):
        text.body = request
    return text if turns or text.follows else None


def options_of(request: object) -> dict[str, Any]:
    """The fields of a `CallText` that are no text."""
    if not isinstance(request, dict):
        return {}
    if isinstance(extra := unquoted(request.get("extra_body")), dict):
        request = extra | request
    limit = request.get("max_completion_tokens") or request.get("max_tokens") or request.get("max_output_tokens")
    salt, follows, choices = request.get("cache_salt"), request.get("previous_response_id"), request.get("n")
    return {
        "salt": str(salt) if salt else None,
        "follows": str(follows) if follows else None,
        "max_tokens": limit if isinstance(limit, int) and limit > 0 else None,
        "choices": choices if isinstance(choices, int) and 1 < choices <= MOST_CHOICES else 1,
        "settings": tuple((name, hash(repr(request[name]))) for name in _SETTINGS if request.get(name) is not None),
    }


def turns_of(messages: Iterable[ChatMessage], record: Record) -> list[Turn]:
    """Of messages in chat's form or in Anthropic's."""
    with _blaming(record):
        return [turn_of(each, record) for message in messages for each in anthropic.as_chat(message)]


def item_turns(items: object, record: Record) -> list[Turn]:
    """Of the items of a Responses request."""
    with _blaming(record):
        return [turn_of(message, record) for message in responses.as_chat(items)]


def _api_of(request: object, response: object) -> Api:
    if not isinstance(request, dict):
        return CHAT
    if request.get("messages") is None:
        return RESPONSES
    return MESSAGES if anthropic.is_own(request) or found(response, "type") == "message" else CHAT


def _read_reply(response: object) -> ReplyReader[Any]:
    if isinstance(response, str):
        # By the line, since loggers drop the empty lines between events, and cut a long stream short.
        response = [parsed(line[len("data:") :]) for line in response.split("\n") if line.startswith("data:")]
    if not isinstance(response, list):
        return _read_body(response if isinstance(response, dict) else {})
    events = [e for event in response if isinstance(e := found(event, "data") or event, dict)]
    reader = _reader_for(events[0] if events else None)
    for event in events:
        reader.read_event(read_as(reader.event_type, event))
    reader.events = len(events)
    return reader


def _reader_for(first_event: object) -> ReplyReader[Any]:
    kind = str(found(first_event, "type") or "")
    return responses.Reader() if kind.startswith("response.") else anthropic.Reader() if kind else chat.Reader()


def _read_body(body: dict[str, Any]) -> ReplyReader[Any]:
    reader: ReplyReader[Any] = chat.Reader()
    if isinstance(body.get("output"), list) or body.get("status") == "failed":
        reader = responses.Reader()
    elif body.get("role") == "assistant" and "content" in body and not body.get("tool_calls"):
        reader = anthropic.Reader()
    elif body.get("role") == "assistant":  # a bare message
        body = body | {"choices": [{"message": body}]}
    reader.read_body(body)
    return reader


@contextmanager
def _blaming(record: Record) -> Iterator[None]:
    try:
        yield
    except (ValidationError, UnicodeError) as error:
        raise record.invalid(error) from error


def usage_of(usage: object, record: Record, paths: Mapping[str, str] | None = None) -> CallUsage:
    """Under the names of any API or SDK. For a program with names of its own, `paths` says where each count stands."""
    if paths:
        try:
            return CallUsage(*read_as(Usage, {name: found(usage, path) for name, path in paths.items()}).counts())
        except ValidationError as error:
            cause = re.sub(r"(?<=`\$\.)\w+", lambda name: paths[name[0]], str(error))  # in the file's own words
            raise record.invalid(ValidationError(cause)) from error
    if isinstance(usage, dict) and not _NAMES.keys().isdisjoint(usage):
        usage = {_NAMES.get(name, name): count for name, count in usage.items()}
    return CallUsage(*record.read(Usage, usage or {}).counts())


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
