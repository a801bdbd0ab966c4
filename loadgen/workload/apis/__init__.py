"""The APIs through which agents call models: chat completions, Anthropic's Messages and OpenAI's Responses.

Each has one module, which the client, `capture`, the log readers and the stand-in share. As in vLLM, the other two are
translated to and from chat's requests.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from loadgen.workload.apis import anthropic, chat, responses
from loadgen.workload.apis.replies import Json, ReplyReader, ReplyWriter

HISTORY_FIELDS = ("messages", "input")  # of a request; the system prompt and the tools may stand beside them


class Api(NamedTuple):
    name: str
    route: str  # after /v1/
    reader: type[ReplyReader[Any]]
    writer: type[ReplyWriter]
    from_chat: Callable[[Json], Json] = dict  # a request's body
    to_chat: Callable[[Json], Json] = dict
    own_prompt: Callable[[Json], Json] | None = None  # a logged body's prompt, less what vLLM refuses of it


CHAT = Api("chat", "chat/completions", chat.Reader, chat.Writer)
COMPLETIONS = Api("completions", "completions", chat.Reader, chat.CompletionWriter)  # for prompts of token ids
MESSAGES = Api(
    "messages",
    "messages",
    anthropic.Reader,
    anthropic.Writer,
    anthropic.from_chat,
    anthropic.to_chat,
    anthropic.own_prompt,
)
RESPONSES = Api(
    "responses",
    "responses",
    responses.Reader,
    responses.Writer,
    responses.from_chat,
    responses.to_chat,
    responses.own_prompt,
)
APIS = {api.name: api for api in (CHAT, COMPLETIONS, MESSAGES, RESPONSES)}


def api_at(path: str) -> Api | None:
    return next((api for api in APIS.values() if path.rstrip("/").endswith(f"/{api.route}")), None)
