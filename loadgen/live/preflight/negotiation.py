"""Finding the form of a request that this server takes, and that makes it do the work that the workload means."""

import asyncio
import re
from dataclasses import replace

import msgspec

from loadgen.core.records import TOO_LONG
from loadgen.live.http.client import Client, Exchange
from loadgen.live.http.dialect import EXTENSIONS, Dialect
from loadgen.live.http.failure import RATE_LIMITED, RequestFailure
from loadgen.workload.conversation import Reply, Request

PROBE_TOKENS = 4
TRIES_WHEN_RATE_LIMITED = 5

TOOL_CALLING_OFF = re.compile(r"tool[ _-]choice|tool-call-parser|support tools", re.IGNORECASE)

_QUESTION = [{"role": "user", "content": "Reply with the one word: yes"}]


class Negotiator:
    """Sends short requests, and changes `dialect` by what comes of them."""

    def __init__(self, client: Client, dialect: Dialect) -> None:
        self.dialect = dialect
        self._client = client

    async def send_first(self, request: Request) -> Exchange:
        """Leave out those of vLLM's own fields that the server rejects, and no others.

        An error may name another field than the one that caused it, or all of them. So fields are dropped until the
        request passes, and then each is tried again by itself.
        """
        dropped: set[str] = set()
        while (failure := (exchange := await self.send(request)).failure) and (more := self._blamed(failure, request)):
            dropped |= more
            self._refuse(dropped)
        if failure and failure.kind != TOO_LONG:
            return exchange
        for name in sorted(dropped) if len(dropped) > 1 else ():
            self._refuse(dropped - {name})
            again = await self.send(request)
            if not again.failure or again.failure.kind == TOO_LONG:
                dropped, exchange = dropped - {name}, again
            self._refuse(dropped)
        return exchange

    async def has_route(self) -> bool:
        failure = (await self.send(Request(messages=_QUESTION))).failure
        return not failure or failure.status not in (404, 405, 501)

    async def keep_tools_in_prompt(self, request: Request, first: Reply) -> bool:
        """Under `tool_choice: none` SGLang leaves the tools out, as vLLM can be told to. False if nothing helps."""
        if not (request.tools and request.forced_tokens and first.prompt_tokens):
            return True
        bare = (await self.send(msgspec.structs.replace(request, tools=()))).reply
        if not bare or bare.prompt_tokens != first.prompt_tokens:
            return True
        self.dialect = replace(self.dialect, forced_tool_choice="auto")
        offered = (await self.send(request)).reply
        if offered and (offered.prompt_tokens or 0) > first.prompt_tokens:
            return True
        self.dialect = replace(self.dialect, forced_tool_choice="none")
        return False

    async def forces_lengths(self) -> bool:
        """A gateway can drop the fields without a word, so ask for an answer that would be shorter by itself."""
        reply = (await self.send(Request(messages=_QUESTION, forced_tokens=PROBE_TOKENS))).reply
        return not reply or reply.output_tokens in (None, PROBE_TOKENS)

    async def send(self, request: Request) -> Exchange:
        for _ in range(TRIES_WHEN_RATE_LIMITED):
            exchange = await self.send_shortened(request, PROBE_TOKENS)
            if not exchange.failure or exchange.failure.kind != RATE_LIMITED:
                break
            await asyncio.sleep(min(exchange.failure.retry_after_s or 1, 10))
        return exchange

    async def send_shortened(self, request: Request, tokens: int) -> Exchange:
        if not request.forced_tokens:
            return await self.dialect.send(self._client, request, tokens)
        shortened = msgspec.structs.replace(request, forced_tokens=min(tokens, request.forced_tokens))
        return await self.dialect.send(self._client, shortened)

    def _blamed(self, failure: RequestFailure, request: Request) -> set[str]:
        if failure.status not in (400, 422) or failure.kind == TOO_LONG:
            return set()
        sent = self.dialect.chat_body(request).keys() & (set(EXTENSIONS) - self.dialect.sampling.extra_body.keys())
        named = {name for name in sent if name in failure.message}
        return named or (set() if TOOL_CALLING_OFF.search(failure.message) else sent)

    def _refuse(self, fields: set[str]) -> None:
        self.dialect = replace(self.dialect, refused=frozenset(fields), salt_in_prompt="cache_salt" in fields)
