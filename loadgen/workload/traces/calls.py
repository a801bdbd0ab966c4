"""One call to a model, as any log or proxy saw it, with its messages and tools in the one form that vLLM takes.

`None` always means "not recorded".
"""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from msgspec import Struct, ValidationError

from loadgen.core.errors import suggest
from loadgen.core.shape import Prompt
from loadgen.workload.apis.replies import ChatCall, ChatMessage, texts_in
from loadgen.workload.messages import Message, ToolCall, assistant_message, call_id
from loadgen.workload.traces.records import Record, parsed

_BROKEN_ARGUMENTS = 'Tool calls whose arguments are no JSON object {} are sent as {"input": TEXT}, which servers take.'
_NOT_TEXT = "Messages with images or other parts that are not text {} lose those parts, so their prompts run short."

ROLES = ("system", "developer", "user", "assistant", "tool", "function")

_TOOL_KEYS = {"input_schema": "parameters"}
_NOT_IN_A_PROMPT = ("type", "cache_control")

Tools = list[dict[str, Any]] | str | None

_dump = json.JSONEncoder(ensure_ascii=False).encode

Settings = tuple[tuple[str, int], ...]  # those that a chat template may write into the prompt, each with its hash


class Turn(Struct, frozen=True, gc=False, cache_hash=True):
    """A message, however it was spelt."""

    role: str
    text: str
    calls: tuple[ToolCall, ...] = ()
    extras: tuple[tuple[str, str], ...] = ()  # its name, its reasoning, the call that it answers
    media: tuple[int, ...] = ()  # the hashes of its parts that are not text

    @property
    def reasoning(self) -> str:
        return next((text for key, text in self.extras if key.startswith("reasoning")), "")

    def as_sent(self) -> Message:
        return self._message(lambda text: text if _is_object(text) else _dump({"input": text}))

    def as_templated(self) -> Message:
        """vLLM parses a call's arguments, and the template writes them again, so their spacing reaches no model."""
        return self._message(lambda text: _dump(parsed(text) if _is_object(text) else {"input": text}))

    def notes(self) -> Iterator[str]:
        if self.media:
            yield _NOT_TEXT
        yield from (_BROKEN_ARGUMENTS for call in self.calls if not _is_object(call.arguments))

    def _message(self, spell: Callable[[str], str]) -> Message:
        calls = [call._replace(arguments=spell(call.arguments)) for call in self.calls]
        return assistant_message(self.text, calls) | {"role": self.role} | dict(self.extras)


def turn_of(message: ChatMessage, record: Record) -> Turn:
    if message.role not in ROLES:
        raise record.fault(f"a message's role is not one of OpenAI's. {suggest(message.role[:40], ROLES)}")
    try:
        texts = texts_in(message.content)
    except (ValidationError, UnicodeError) as error:
        raise record.invalid(error) from error
    text = "\n".join(text for text in texts if text is not None)  # as vLLM joins them
    recorded = message.tool_calls or ([ChatCall(message.function_call)] if message.function_call else ())
    calls = tuple(
        tool_call(call.id or call_id(0, index), call.function.name, call.function.arguments)
        for index, call in enumerate(recorded)
    )
    role, answers = ("tool", call_id(0, 0)) if message.role == "function" else (message.role, message.tool_call_id)
    optional = (
        ("name", message.name),
        ("reasoning", message.reasoning),
        ("reasoning_content", message.reasoning_content),
        ("tool_call_id", answers),
    )
    extras = tuple((key, str(value)) for key, value in optional if value)
    parts = zip(message.content, texts, strict=True) if None in texts else ()
    media = tuple(hash(_dump(part | {"cache_control": None})) for part, its_text in parts if its_text is None)
    return Turn(role, text or message.refusal or "", calls, extras, media)


def reply_turn(text: str, calls: Iterable[ToolCall] = (), reasoning: str = "") -> Turn:
    return Turn("assistant", text, tuple(calls), (("reasoning", reasoning),) if reasoning else ())


def result_turn(call: object, content: object, record: Record) -> Turn:
    return turn_of(ChatMessage("tool", content, tool_call_id=str(call or "")), record)


def tool_call(call: object, name: str | None, arguments: object) -> ToolCall:
    """Arguments are logged as JSON text or as the object itself."""
    arguments = arguments or "{}"
    return ToolCall(str(call), name or "unnamed", arguments if isinstance(arguments, str) else _dump(arguments))


def tool_schemas(tools: object, record: Record) -> list[Message]:
    """In any dialect. Data sets often keep the list as a JSON string, and a built-in tool has only a type."""
    if isinstance(tools, str):
        if (listed := parsed(tools or "[]")) is None:
            raise record.fault("`tools` is text that is not JSON. Mend or remove that record.")
        tools = listed
    schemas = []
    for tool in record.read(list[dict[str, Any]], tools or []):
        flat = {_TOOL_KEYS.get(key, key): value for key, value in tool.items() if key not in _NOT_IN_A_PROMPT}
        built_in = {"name": tool["type"]} if tool.get("type", "function") != "function" else {}
        function = tool.get("function") or built_in | flat
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise record.fault("each of `tools` must be a function with a `name`. Mend or remove the others.")
        in_vllms_order = {key: function[key] for key in ("name", "description", "parameters") if key in function}
        schemas.append({"type": "function", "function": in_vllms_order | function})
    return schemas


def _is_object(text: str) -> bool:
    return isinstance(parsed(text), dict)


class CallUsage(Struct, frozen=True, gc=False):
    prompt_tokens: int | None = None  # cached ones included
    output_tokens: int | None = None  # reasoning included
    cached_tokens: int | None = None
    written_tokens: int = 0  # to the cache, where the API tells
    left_out_cached: bool = False  # against its API's rule, so that they had to be added

    def since(self, before: "CallUsage") -> "CallUsage":
        """Of running totals."""
        return CallUsage(
            max(0, (self.prompt_tokens or 0) - (before.prompt_tokens or 0)),
            max(0, (self.output_tokens or 0) - (before.output_tokens or 0)),
            self.cached_tokens and max(0, self.cached_tokens - (before.cached_tokens or 0)),
        )


class CallText(Struct, gc=False):
    """What a request puts before the model. It has no turns where the log kept only its options."""

    turns: Sequence[Turn]
    tools: Sequence[Message] = ()
    salt: str | None = None
    follows: str | None = None  # the `reply_id` of a call whose messages and reply the server puts before `turns`
    instructions: Turn | None = None  # a system prompt that stands first, and that no later call inherits
    max_tokens: int | None = None
    body: Message | None = None  # the logged request itself, where it holds just this prompt
    choices: int = 1
    settings: Settings = ()


class Call(Struct, kw_only=True, gc=False):
    where: str = ""
    id: str | None = None  # tells a record's copy from another call like it
    request: CallText | None = None
    hashed: Prompt | None = None  # the prompt, where the log has the hashes of its blocks in place of text
    reply: Turn | None = None
    reply_id: str | None = None
    usage: CallUsage = CallUsage()
    failed: bool = False
    start_s: float | None = None
    end_s: float | None = None
    wait_s: float | None = None  # since the conversation's previous reply, where the log states it
    conversation: str | None = None  # all calls that name the same one are one task
    agent: str | None = None  # the name that its sub-agents know it by, if not `conversation`
    parent: str | None = None  # that name of the one that started it. Both may be set until the last call is read
    session: str | None = None  # may hold several conversations, so it only decides where the text does not
    compacted: bool = False  # the log says that the history was replaced by a summary before this call
    replica: str | None = None
    api: str | None = None  # `chat`, `messages` or `responses`, where the log has the request's body
    model: str | None = None
