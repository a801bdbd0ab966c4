"""The requests that the stand-in server reads, and vLLM's errors. Fields that change no timing are ignored."""

from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from loadgen.core.records import Count, Positive
from loadgen.core.vllm.releases.rules import ApiRules
from loadgen.workload.apis import MESSAGES, RESPONSES, Api
from loadgen.workload.apis.replies import ChatMessage, Json, StreamOptions, as_text, text_in, texts_in
from loadgen.workload.messages import Message

T = TypeVar("T")

_ERROR_TYPES = {400: "BadRequestError", 404: "NotFoundError", 500: "InternalServerError"}


class ApiError(Exception):
    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.status = status
        self.details = {"message": message, "type": _ERROR_TYPES[status], "param": param, "code": status}


class Body(Struct, kw_only=True):
    """A chat request has `messages`, and a completion `prompt`."""

    model: str | None = None
    messages: Annotated[list[ChatMessage], Meta(min_length=1)] | None = None
    tools: Annotated[list[dict[str, Any]], Meta(min_length=1)] | None = None
    tool_choice: str | dict[str, Any] | None = None
    prompt: str | list[Count] | None = None
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    min_tokens: Count = 0
    ignore_eos: bool = False
    cache_salt: Annotated[str, Meta(min_length=1, max_length=128, pattern=r"^[^@/\\\x00]*$")] | None = None
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = False
    n: Annotated[int, Meta(ge=1, le=1)] | None = None
    logprobs: bool | int | None = None
    prompt_logprobs: int | None = None
    previous_response_id: str | None = None


def read_body(data: bytes, api: Api, rules: ApiRules) -> Body:
    try:
        body = msgspec.convert(api.to_chat(msgspec.json.decode(data, type=Json)), Body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ApiError(f"The request cannot be read: {error}") from error
    if (api is MESSAGES and not rules.messages_min_tokens) or (api is RESPONSES and not rules.responses_min_tokens):
        body.min_tokens = 0
    if body.previous_response_id:
        raise ApiError("The stand-in server stores no responses, like vLLM by default.", "previous_response_id", 404)
    if body.prompt_logprobs is not None or not (body.logprobs is None or body.logprobs is False):
        raise ApiError("This is loadgen's stand-in server: it runs no model, so it has no logprobs.", "logprobs")
    return body


def plain_message(message: ChatMessage) -> Message:
    if None in texts_in(message.content):
        raise ApiError("The stand-in server models only text, and no images or sound.", "messages")
    calls = [
        {"name": call.function.name, "arguments": as_text(call.function.arguments)} for call in message.tool_calls or ()
    ]
    return {
        "role": message.role,
        "content": text_in(message.content),
        "reasoning": message.reasoning or message.reasoning_content or None,
        "tool_calls": [{"function": call} for call in calls],
    }


def required(value: T | None, name: str) -> T:
    if not value:
        raise ApiError(f"The request needs `{name}`.", name)
    return value


def output_limit(body: Body, prompt_tokens: int, context: int) -> int:
    """As in vLLM, a reply that has no room is not refused but cut short."""
    wanted = body.max_completion_tokens or body.max_tokens or (context if body.messages else min(16, context))
    if wanted > context:
        raise ApiError(f"max_tokens={wanted} cannot be greater than max_model_len={context}.", "max_tokens")
    if prompt_tokens >= context:
        raise ApiError(
            f"This model's maximum context length is {context} tokens. However, your prompt contains {prompt_tokens} "
            "input tokens, which leaves no room for output.",
            "input_tokens",
        )
    if body.min_tokens > wanted:
        raise ApiError(f"min_tokens must be less than or equal to max_tokens={wanted}.", "min_tokens")
    return min(wanted, context - prompt_tokens)
