"""Trying the server before the load. What would spoil the run is an error; what only costs a figure is a warning."""

import asyncio
import re
from dataclasses import replace
from random import Random

import msgspec

from loadgen.analysis.run.warnings import NO_CACHED_COUNT
from loadgen.core.errors import InputError, ServerError, suggest
from loadgen.core.records import TOO_LONG
from loadgen.live.http.client import Client, Exchange
from loadgen.live.http.dialect import EXTENSIONS, Dialect, new_salt
from loadgen.live.http.discovery import Discovery, explain
from loadgen.live.http.failure import RATE_LIMITED, RequestFailure
from loadgen.live.preflight.template_check import template_warnings
from loadgen.live.preflight.warm_up import warm_up
from loadgen.live.settings import Sampling
from loadgen.workload.conversation import Reply, Request, Workload
from loadgen.workload.plain import filler

PROBE_TOKENS = 4
TASKS_SIZED = 48
CACHE_PROBE_LENGTHS = (300, 5000)  # without a known block size: enough for a dense model, then for a hybrid
TRIES_WHEN_RATE_LIMITED = 5

_TOOL_CALLING_OFF = re.compile(r"tool[ _-]choice|tool-call-parser|support tools", re.IGNORECASE)
_COST_OF_REFUSAL = {
    "chat_template_kwargs": "thinking is as the server has it",
    "ignore_eos": "output lengths may not be forced",
    "stream_options": "token counts may be unknown",
}


class Preflight:
    """Its requests carry their own cache salt, so that they warm nothing for the run."""

    def __init__(self, client: Client, found: Discovery, workload: Workload, sampling: Sampling) -> None:
        self.warnings: list[str] = []
        self._client = client
        self._found = found
        self._workload = workload
        self._dialect = Dialect(
            model=found.model, sampling=sampling, max_model_len=found.server.max_model_len, is_vllm=found.is_vllm
        )

    async def check(self) -> Dialect:
        """How to speak to this server, with a salt that has not been used. Raises `ServerError`."""
        first = await self._first_request()
        self._check_context(first)
        lost_reuse = await self._check_cache()
        if lost_reuse and self._workload.kind != "plain":
            self.warnings.append(lost_reuse)
        if self._found.is_vllm and not self._found.stand_in:
            self.warnings += await template_warnings(self._client, self._dialect, self._workload)
        return replace(self._dialect, salt=new_salt())

    async def warm_up(self, agents: int) -> None:
        await warm_up(self._send_shortened, self._workload, agents)

    async def _first_request(self) -> Reply | None:
        """Send the run's own first request, dropping each of vLLM's extensions that the server refuses."""
        request = self._workload.open(0).begin()
        while failure := (exchange := await self._send(request)).failure:
            if failure.kind == TOO_LONG:
                self.warnings.append(f"The first task does not fit ({failure.message}). Raise vLLM's --max-model-len.")
                return None
            if not self._drop_refused_fields(failure, request):
                raise self._explain(failure)
        for name in sorted(self._dialect.refused & _COST_OF_REFUSAL.keys()):
            self.warnings.append(f"The server refuses the field {name}, so {_COST_OF_REFUSAL[name]}.")
        if request.token_ids and exchange.reply and not exchange.reply.token_ids:
            self.warnings.append(
                "The server returns no token ids, so where a prompt should hold the model's last reply it holds other "
                "tokens, which are never cached. Let return_token_ids through the gateway."
            )
        return exchange.reply

    def _drop_refused_fields(self, failure: RequestFailure, request: Request) -> bool:
        if failure.status not in (400, 422) or _TOOL_CALLING_OFF.search(failure.message):
            return False
        sent = self._dialect.body(request).keys() & (set(EXTENSIONS) - self._dialect.sampling.extra_body.keys())
        blamed = {name for name in sent if name in failure.message} or (sent - {"stream_options"}) or sent
        refused = self._dialect.refused | blamed
        self._dialect = replace(self._dialect, refused=refused, salt_in_prompt="cache_salt" in refused)
        return bool(blamed)

    def _explain(self, failure: RequestFailure) -> Exception:
        listed, model = self._found.listed_models, self._found.model
        if _TOOL_CALLING_OFF.search(failure.message):
            return ServerError(
                f"Tool calling is off ({failure.message}). Start vLLM with --enable-auto-tool-choice and the model's "
                "--tool-call-parser, or use --scripted, which needs neither."
            )
        if failure.status in (400, 404) and listed and model not in listed:
            return InputError(f"--model: the server has no model {model!r}. {suggest(model, listed)}")
        return explain(failure, self._client.endpoint)

    def _check_context(self, first: Reply | None) -> None:
        context = self._found.server.max_model_len
        if context is None:
            return
        shapes = [self._workload.shape(task) for task in range(min(TASKS_SIZED, self._workload.count or TASKS_SIZED))]
        # Our sizes are estimates; the first reply shows how this server's tokenizer and template compare.
        scale = 1.0
        if first and first.prompt_tokens and self._workload.kind in ("graded", "scripted"):
            scale = first.prompt_tokens / shapes[0].steps[0].prompt_tokens
        needs = [max(round(s.prompt_tokens * scale) + s.output.tokens for s in shape.all_steps) for shape in shapes]
        too_long = sum(need > context for need in needs)
        cure = f"Its longest tasks need about {max(needs):,}: raise vLLM's --max-model-len."
        if first is None and too_long == len(needs):
            raise ServerError(f"The server's context of {context:,} tokens is too short for this workload. {cure}")
        if too_long:
            self.warnings.append(
                f"The server's context of {context:,} tokens is too short for about {too_long / len(needs):.0%} of "
                f"this workload. {cure}"
            )

    async def _check_cache(self) -> str | None:
        """See that the run starts cold. Gives the reason if the run will show no reuse."""
        if self._found.server.cache_config.get("enable_prefix_caching") == "False":
            return "Prefix caching is off, so no step reuses anything. Use --enable-prefix-caching."
        reported = False
        for length in self._cache_probe_lengths():
            request = Request(messages=[{"role": "user", "content": filler(Random(), length)}])
            cold, warm = await self._cached_tokens(request), await self._cached_tokens(request)
            reported |= warm is not None
            if warm:
                self._dialect = replace(self._dialect, omits_zero_cached=cold is None)
                await self._check_salt(request, shared_by_all=cold or 0)
                return None
        if reported:
            return (
                "A repeated prompt was not served from the cache. Prefix caching may be off "
                "(--enable-prefix-caching), or replicas may share this URL."
            )
        if not self._found.is_vllm and not self._dialect.salt_in_prompt:
            self.warnings.append("It cannot be checked that this server starts the run with a cold cache. Restart it.")
        return NO_CACHED_COUNT

    def _cache_probe_lengths(self) -> list[int]:
        """Three blocks always leave one to hit, even where speculation drops the last."""
        block_size, context = self._found.server.block_size, self._found.server.max_model_len
        lengths = (max(3 * block_size, CACHE_PROBE_LENGTHS[0]),) if block_size else CACHE_PROBE_LENGTHS
        return [min(length, context * 3 // 4) if context else length for length in lengths]

    async def _check_salt(self, request: Request, shared_by_all: int) -> None:
        """A gateway can drop cache_salt without a word. The same prompt under a new salt must miss."""
        self._dialect = replace(self._dialect, salt=new_salt())
        if not self._dialect.salt_in_prompt and (await self._cached_tokens(request) or 0) > shared_by_all:
            self._dialect = replace(self._dialect, salt_in_prompt=True)
        if self._dialect.salt_in_prompt:
            self.warnings.append(
                "The server does not honour cache_salt, so a tag opens each prompt instead. What its template puts "
                "before the first message, and token-id prompts, may still be warm from an earlier run."
            )

    async def _cached_tokens(self, request: Request) -> int | None:
        reply = (await self._send(request)).reply
        return reply.cached_tokens if reply else None

    async def _send(self, request: Request) -> Exchange:
        for _ in range(TRIES_WHEN_RATE_LIMITED):
            exchange = await self._send_shortened(request, PROBE_TOKENS)
            if not exchange.failure or exchange.failure.kind != RATE_LIMITED:
                break
            await asyncio.sleep(min(exchange.failure.retry_after_s or 1, 10))
        return exchange

    async def _send_shortened(self, request: Request, tokens: int) -> Exchange:
        if not request.forced_tokens:
            return await self._client.stream(self._dialect.body(request) | {"max_tokens": tokens})
        shortened = msgspec.structs.replace(request, forced_tokens=min(tokens, request.forced_tokens))
        return await self._client.stream(self._dialect.body(shortened))
