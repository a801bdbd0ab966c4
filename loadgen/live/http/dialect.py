"""A request as this server takes it: vLLM's extensions where it accepts them, and stand-ins where it does not."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from uuid import NAMESPACE_OID, uuid4, uuid5

from msgspec import structs

from loadgen.live.http.client import Client, Exchange
from loadgen.live.settings import Sampling
from loadgen.workload.apis import APIS, CHAT, HISTORY_FIELDS
from loadgen.workload.apis.replies import without
from loadgen.workload.conversation import Reply, ReplyLimit, Request
from loadgen.workload.messages import Message
from loadgen.workload.replay import ORDINARY_TOKEN_IDS

# Fields that a server other than vLLM may refuse, and without which a run is still possible.
EXTENSIONS = ("cache_salt", "chat_template_kwargs", "ignore_eos", "min_tokens", "return_token_ids", "stream_options")

DEFAULT_MAX_TOKENS = 1024
DEFAULT_MAX_TOKENS_THINKING = 8192


def new_salt() -> str:
    return uuid4().hex


@dataclass(frozen=True, kw_only=True)
class Dialect:
    model: str
    sampling: Sampling
    api: str = CHAT.name
    max_model_len: int | None = None
    is_vllm: bool = False
    refused: frozenset[str] = frozenset()
    salt: str = field(default_factory=new_salt)
    salt_in_prompt: bool = False
    forced_tool_choice: str = "none"  # with which vLLM keeps the tools in the prompt, and needs no tool parser
    omits_zero_cached: bool = False  # shown to report cached tokens on a hit, and nothing on a miss

    async def send(self, client: Client, request: Request, max_tokens: int | None = None) -> Exchange:
        # The tokens of a forced reply may have no text. In chat their ids show them, and in Messages only its opening.
        unseen = self.is_vllm and bool(request.forced_tokens)
        return await client.stream(self.body(request, max_tokens), APIS[self.api], begins_with_token=unseen)

    def body(self, request: Request, max_tokens: int | None = None) -> dict[str, Any]:
        """A logged prompt goes as it was logged, where it is for this API and the run need not change it."""
        logged, changed = request.logged, self.salt_in_prompt or self.sampling.strict_tools
        own = json.loads(logged.prompt) if logged and logged.api == self.api and not changed else {}
        whole = not own.keys().isdisjoint(HISTORY_FIELDS)
        body = self.chat_body(structs.replace(request, messages=()) if whole else request)
        body = APIS[self.api].from_chat(body | {"max_tokens": max_tokens} if max_tokens else body) | own
        return without(body, "tools", "tool_choice") if own and not (request.tools and body.get("tools")) else body

    def chat_body(self, request: Request) -> dict[str, Any]:
        body: dict[str, Any] = {
            "model": self.model,
            "stream": True,
            "stream_options": {"include_usage": True},
            "max_tokens": self._max_tokens(request.limit),
            "cache_salt": self._salt_of(request),
        }
        if self.sampling.temperature is not None:
            body["temperature"] = self.sampling.temperature
        if request.token_ids:
            body |= {"prompt": self._salted_ids(request), "return_token_ids": True, **self.sampling.extra_body}
        else:
            body |= self._chat(request)
        if request.forced_tokens:
            body |= self._forcing(request)
        return without(body, *self.refused)

    def cached_tokens(self, reply: Reply) -> int | None:
        if reply.cached_tokens is None and self.omits_zero_cached and reply.prompt_tokens is not None:
            return 0
        return reply.cached_tokens

    def filled_context(self, request: Request, reply: Reply) -> bool:
        """vLLM does not refuse a reply that has no room: it cuts it at the context's end, without a word."""
        if reply.finish_reason != "length" or reply.output_tokens == request.forced_tokens or not self.max_model_len:
            return False
        return (reply.prompt_tokens or 0) + (reply.output_tokens or 0) >= self.max_model_len

    def _max_tokens(self, logged: ReplyLimit | None) -> int:
        default = DEFAULT_MAX_TOKENS_THINKING if self.sampling.thinking else DEFAULT_MAX_TOKENS
        if logged:
            default = logged.tokens if logged.stated else max(default, logged.tokens)
        wanted = self.sampling.max_tokens or default
        return min(wanted, self.max_model_len or wanted)

    def _chat(self, request: Request) -> dict[str, Any]:
        extra = self.sampling.extra_body
        fields: dict[str, Any] = {"messages": self._salted(request), **extra}
        fields["chat_template_kwargs"] = {
            "enable_thinking": self.sampling.thinking,
            **extra.get("chat_template_kwargs", {}),
        }
        if request.tools:
            fields["tools"] = [_strict(tool) for tool in request.tools] if self.sampling.strict_tools else request.tools
        else:
            fields.pop("tool_choice", None)
        return fields

    def _forcing(self, request: Request) -> dict[str, Any]:
        fields: dict[str, Any] = {"max_tokens": request.forced_tokens, "min_tokens": request.forced_tokens}
        fields["ignore_eos"] = True
        if request.tools:
            fields["tool_choice"] = self.forced_tool_choice
        if self.is_vllm:
            fields["return_token_ids"] = True  # else a first token that vLLM's parsers swallow would come unseen
        return fields

    def _salt_of(self, request: Request) -> str:
        return uuid5(NAMESPACE_OID, ascii((self.salt, request.cache_salt))).hex if request.cache_salt else self.salt

    def _salted(self, request: Request) -> Sequence[Message]:
        if not self.salt_in_prompt:
            return request.messages
        first, *rest = request.messages
        tag, content = f"[{self._salt_of(request)[:8]}] ", first.get("content") or ""
        tagged = tag + content if isinstance(content, str) else [{"type": "text", "text": tag}, *content]
        return [{**first, "content": tagged}, *rest]

    def _salted_ids(self, request: Request) -> Sequence[int]:
        """The first ids are shifted by the salt, so that lengths and sharing stay as they are."""
        if not self.salt_in_prompt:
            return request.token_ids
        (low, high), shifts = ORDINARY_TOKEN_IDS, bytes.fromhex(self._salt_of(request))[:4]
        first = [low + (token + shift) % (high - low) for token, shift in zip(request.token_ids, shifts, strict=False)]
        return [*first, *request.token_ids[len(first) :]]


def _strict(tool: Message) -> Message:
    return {**tool, "function": {**tool["function"], "strict": True}}
