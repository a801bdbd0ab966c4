"""A request and its response as a `Call`, in whichever dialect they are."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from msgspec import Struct, ValidationError

from loadgen.workload.apis import CHAT, MESSAGES, RESPONSES, Api, anthropic, chat, responses
from loadgen.workload.apis.replies import ChatMessage, ReplyReader, read_as
from loadgen.workload.traces.calls import Call, CallText, CallUsage
from loadgen.workload.traces.chat_format import Tools, Turn, tool_schemas, turn_of
from loadgen.workload.traces.records import Record, found, parsed, unquoted

MOST_CHOICES = 1024

_SETTINGS = (
    *("reasoning_effort", "reasoning", "thinking", "output_config", "chat_template_kwargs", "chat_template"),
    *("documents", "mm_processor_kwargs", "truncate_prompt_tokens", "response_format", "tool_choice"),
)
_RESPONSES_KEYS = ("instructions", "previous_response_id", "tools", "max_output_tokens", "reasoning", "store", "stream")


class _RequestBody(Struct):
    messages: list[ChatMessage] | None = None
    system: Any = None
    input: Any = None
    instructions: Any = None
    tools: Tools = None
    functions: Tools = None  # the form before `tools`


def call_of(request: object, response: object, record: Record, api: Api | None = None) -> Call:
    """`response` is a body, a stream's events or its text. Either may be missing. `api` is that of a logged route."""
    with _blaming(record):
        call = answered(_read_reply(unquoted(response)), record)
    if request:
        call.api = (api or _api_of(request, response)).name
        call.request = text_of(request, record, call.api)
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


def text_of(request: object, record: Record, api: str) -> CallText | None:
    body = record.read(_RequestBody, request)
    turns = item_turns(body.input, record) if body.messages is None else turns_of(body.messages, record)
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
