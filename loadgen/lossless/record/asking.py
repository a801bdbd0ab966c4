"""Greedy requests with as much detail as the server will give, and their replies as they are stored."""

import asyncio
import re
from collections.abc import Iterator
from statistics import fmean
from typing import Annotated, Any, TypeVar
from zlib import crc32

import msgspec
from msgspec import Meta, Struct

from loadgen.core.warnings import Caveat, Kind
from loadgen.live.http.client import Client
from loadgen.live.http.dialect import new_salt
from loadgen.live.http.discovery import Discovery, explain, require_listed_model
from loadgen.live.http.failure import BAD_STREAM, RATE_LIMITED, RequestFailure
from loadgen.lossless.recording import NAN, RecordedReply, Token
from loadgen.lossless.script import Question, ask
from loadgen.workload.apis.replies import Usage

T = TypeVar("T")

TOP_LOGPROBS = (10, 5, 2)  # the first that --max-logprobs allows
TRIES_WHEN_RATE_LIMITED = 5

_EXTENSIONS: dict[str, Any] = {
    "cache_salt": None,
    "chat_template_kwargs": {"enable_thinking": False},
    "ignore_eos": False,
    "repetition_penalty": 1.0,  # a model's own default would choose tokens that its logprobs do not favour
    "return_token_ids": True,
    "return_tokens_as_token_ids": True,
}
_NAN_MESSAGE = re.compile(r"\bnan\b|not JSON compliant", re.IGNORECASE)
_BARE_NAN = re.compile(r'"logprob":\s*NaN')
_TOKEN_ID = re.compile(r"token_id:(\d+)")


class _Logprob(Struct):
    logprob: float | None
    token: str = ""
    bytes: list[Annotated[int, Meta(ge=0, le=255)]] | None = None
    top_logprobs: "list[_Logprob] | None" = None


class _Logprobs(Struct):
    content: list[_Logprob] | None = None


class _Message(Struct):
    content: str | None = None


class _GreedyChoice(Struct):
    message: _Message | None = None
    finish_reason: str | None = None
    token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None
    prompt_logprobs: list[dict[str, _Logprob] | None] | None = None


class _Completion(Struct):
    choices: tuple[_GreedyChoice]
    usage: Usage | None = None
    prompt_token_ids: list[int] | None = None


class _Tokenized(Struct):
    tokens: list[int]


class Asker:
    """Each method raises `RequestFailure`."""

    def __init__(self, client: Client, found: Discovery) -> None:
        self._client = client
        self._found = found
        self._extensions = set(_EXTENSIONS)
        self._top_logprobs = list(TOP_LOGPROBS)

    async def negotiate(self) -> list[Caveat]:
        """Drop what the server refuses, and return what its replies lack. Raises `ServerError`."""
        while True:
            try:
                reply = RecordedReply(part="", probe=0, prompt="")
                await self.answer(ask("Say hello.", 4), new_salt(), reply)
                return list(_lacking(reply))
            except RequestFailure as failure:
                if failure.kind == NAN:
                    return []
                require_listed_model(failure, self._found)
                if failure.status not in (400, 422, 501) or not self._ask_for_less(failure.message):
                    raise explain(failure, self._client.endpoint) from failure

    async def answer(self, probe: Question, salt: str, reply: RecordedReply) -> None:
        """Fill in `reply`."""
        body = self._body(probe, salt)
        if self._top_logprobs:
            body |= {"logprobs": True, "top_logprobs": self._top_logprobs[0]}
        completion = await self._post(self._client.endpoint.api("chat/completions"), body, _Completion)
        (choice,), usage = completion.choices, (completion.usage or Usage()).counts()
        tokens, text = _tokens(choice), (choice.message and choice.message.content) or ""
        if choice.finish_reason in ("abort", "error") or not (tokens or text):
            raise RequestFailure(
                BAD_STREAM, f"The reply is empty or unfinished (finish_reason {choice.finish_reason})."
            )
        reply.text, reply.tokens, reply.finish_reason = text, tokens, choice.finish_reason
        reply.prompt_tokens, reply.output_tokens = usage.prompt_tokens, usage.output_tokens or len(tokens) or None
        reply.cached_tokens = usage.cached_tokens
        if completion.prompt_token_ids:
            reply.prompt_checksum = crc32(msgspec.json.encode(completion.prompt_token_ids))

    async def occupy(self, probe: Question, salt: str) -> None:
        """Make the server generate all of `max_tokens`."""
        body = self._body(probe, salt, ignore_eos=True)
        await self._post(self._client.endpoint.api("chat/completions"), body, _Completion)

    async def tokenize(self, text: str) -> list[int]:
        body = {"model": self._found.model, "prompt": text}
        return (await self._post(self._client.endpoint.root("tokenize"), body, _Tokenized)).tokens

    async def mean_nll(self, token_ids: list[int]) -> float:
        body = {"model": self._found.model, "prompt": token_ids, "max_tokens": 1, "temperature": 0}
        url = self._client.endpoint.api("completions")
        (choice,) = (await self._post(url, body | {"prompt_logprobs": 1}, _Completion)).choices
        positions = zip(token_ids[1:], (choice.prompt_logprobs or [])[1:], strict=False)
        scored = [entry for token, entries in positions if (entry := (entries or {}).get(str(token)))]
        if len(scored) != len(token_ids) - 1:
            raise RequestFailure(BAD_STREAM, "The reply lacks prompt_logprobs.")
        return max(0.0, -fmean(map(_finite, scored)))

    def _body(self, probe: Question, salt: str, **extensions: object) -> dict[str, Any]:
        body = {"model": self._found.model, "messages": probe.messages, "max_tokens": probe.max_tokens}
        body["temperature"] = 0
        if probe.tools:
            body |= {"tools": probe.tools, "tool_choice": "none"}  # so that the server needs no tool parser
        wanted = _EXTENSIONS | {"cache_salt": salt} | extensions
        return body | {name: value for name, value in wanted.items() if name in self._extensions}

    def _ask_for_less(self, complaint: str) -> bool:
        if blamed := {name for name in self._extensions if name in complaint}:
            self._extensions -= blamed
        elif self._top_logprobs and ("logprob" in complaint.lower() or not self._extensions):
            self._top_logprobs.pop(0)
        elif self._extensions:
            self._extensions.clear()
        else:
            return False
        return True

    async def _post(self, url: str, body: dict[str, Any], kind: type[T], tries: int = TRIES_WHEN_RATE_LIMITED) -> T:
        try:
            return _decode(await self._client.post(url, body), kind)
        except RequestFailure as failure:
            if failure.status in (400, 500) and _NAN_MESSAGE.search(failure.message):
                raise RequestFailure(NAN, failure.message, failure.status) from failure
            if failure.kind != RATE_LIMITED or tries == 1:
                raise
            await asyncio.sleep(min(failure.retry_after_s or 1, 10))
        return await self._post(url, body, kind, tries - 1)


def _decode(text: str, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        if _BARE_NAN.search(text):
            raise RequestFailure(NAN, "A logprob is NaN.") from error
        raise RequestFailure(BAD_STREAM, f"The reply is not in OpenAI's format: {error}") from error


def _tokens(choice: _GreedyChoice) -> list[Token]:
    entries = (choice.logprobs and choice.logprobs.content) or []
    if not entries:
        return [Token(token_id, None) for token_id in choice.token_ids or ()]
    tokens = list(map(_token, entries))
    if choice.token_ids and len(choice.token_ids) == len(tokens):
        for token, token_id in zip(tokens, choice.token_ids, strict=True):
            token.id = token_id
    return tokens


def _token(entry: _Logprob) -> Token:
    """Asked for ids in place of text, vLLM still gives the chosen token's text as `bytes`."""
    name = _name(entry)
    top = [(_name(rival), _finite(rival)) for rival in entry.top_logprobs or () if rival.logprob is not None]
    if isinstance(name, str):
        return Token(None, name, _finite(entry), top)
    text = None if entry.bytes is None else bytes(entry.bytes).decode(errors="replace")
    return Token(name, text, _finite(entry), top)


def _name(entry: _Logprob) -> int | str:
    return int(match[1]) if (match := _TOKEN_ID.fullmatch(entry.token)) else entry.token


def _finite(entry: _Logprob) -> float:
    if entry.logprob is None:
        raise RequestFailure(NAN, "A logprob is null, which is how JSON spells NaN.")
    return round(entry.logprob, 4)


def _lacking(reply: RecordedReply) -> Iterator[Caveat]:
    if not any(token.top for token in reply.tokens):
        yield Caveat(
            Kind.UNKNOWN_FIGURE,
            "The server gives no top logprobs, so a near-tie cannot be told from a fault: any changed reply will "
            "leave a comparison inconclusive.",
            "Start vLLM with --max-logprobs 10 or more.",
        )
    elif reply.tokens[0].id is None:
        yield Caveat(Kind.UNKNOWN_FIGURE, "The server gives no token ids, so tokens are compared by their text.")
