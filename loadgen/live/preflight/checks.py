"""Trying the server before the load. What would spoil the run is an error; what only costs a figure is a warning."""

from dataclasses import replace
from random import Random

from loadgen.analysis.run.cures import cures_for, no_cached_count
from loadgen.analysis.run.reuse import stated_match_unit
from loadgen.core.errors import InputError, ServerError
from loadgen.core.records import TOO_LONG
from loadgen.core.shape import Segment
from loadgen.core.vllm.releases.release import nearest_release
from loadgen.core.vllm.releases.versions import is_version
from loadgen.core.warnings import Caveat, Kind
from loadgen.live.http.client import Client
from loadgen.live.http.dialect import Dialect, new_salt
from loadgen.live.http.discovery import Discovery, explain, require_listed_model
from loadgen.live.http.failure import RequestFailure
from loadgen.live.preflight.negotiation import TOOL_CALLING_OFF, Negotiator
from loadgen.live.preflight.template_check import TASKS_SEARCHED, step_pairs, template_warnings
from loadgen.live.preflight.tool_calls import require_parsed_calls
from loadgen.live.preflight.warm_up import warm_up
from loadgen.live.settings import Sampling
from loadgen.workload.apis import APIS, CHAT, COMPLETIONS, MESSAGES
from loadgen.workload.conversation import Reply, Request, Workload
from loadgen.workload.plain import filler
from loadgen.workload.replay import seeded_tokens

TASKS_SIZED = 48
CACHE_PROBE_LENGTHS = (300, 5000)  # without a known block size: enough for a dense model, then for a hybrid

_COST_OF_REFUSAL = {
    "chat_template_kwargs": "the server decides whether the model thinks",
    "stream_options": "token counts may be unknown",
}


class Preflight:
    """Its requests carry their own cache salt, so that they warm nothing for the run."""

    def __init__(self, client: Client, found: Discovery, workload: Workload, sampling: Sampling) -> None:
        self.warnings: list[Caveat] = []
        self.scale = 1.0  # the server's count of the first prompt, over ours
        self._client = client
        self._found = found
        self._workload = workload
        self._cures = cures_for(found.server)
        context = found.server.max_model_len
        self._talk = Negotiator(
            client, Dialect(model=found.model, sampling=sampling, max_model_len=context, is_vllm=found.is_vllm)
        )

    async def check(self) -> Dialect:
        """How to speak to this server, with a salt that has not been used. Raises `ServerError`."""
        request = self._workload.open(0).begin()
        await self._choose_api(request)
        first = await self._check_first_request(request)
        self._check_context(first)
        if self._workload.kind == "graded" and not self._found.stand_in:
            await require_parsed_calls(self._client, self._talk.dialect, self._workload, self._found.server)
        if request.forced_tokens and self._workload.kind != "natural":
            self._require_min_tokens()
        if request.forced_tokens and self._workload.kind not in ("plain", "natural"):
            await self._require_forced_lengths(request)
        lost_reuse = await self._check_cache(as_token_ids=bool(request.token_ids))
        if lost_reuse and self._workload.kind != "plain":
            self.warnings.append(lost_reuse)
        if not lost_reuse and self._talk.dialect.api == MESSAGES.name:
            await self._check_inline_system()
        if self._talk.dialect.salt_in_prompt:
            self.warnings.append(
                Caveat(
                    Kind.LOST_REUSE,
                    "The server may not honour cache_salt, so a tag opens each prompt to keep the cache cold. Only "
                    "what its chat template puts before the first message can still be warm from an earlier run.",
                )
            )
        if self._found.is_vllm and not self._found.stand_in:
            self.warnings += await template_warnings(self._client, self._talk.dialect, self._workload)
        return replace(self._talk.dialect, salt=new_salt())

    async def warm_up(self, agents: int) -> None:
        await warm_up(self._talk.send_shortened, self._workload, agents)

    async def _choose_api(self, request: Request) -> None:
        """An agent reaches a server that lacks its API through a gateway that translates to chat, and so do we."""
        asked = self._talk.dialect.sampling.api or self._client.endpoint.typed_api
        if request.token_ids and asked not in (None, CHAT.name):
            raise InputError(
                f"The {asked} API takes text, and this workload has only lengths, which go to /v1/completions as token "
                "ids. Leave out --api, or replay a log that holds whole requests."
            )
        own = request.logged.api if request.logged else CHAT.name
        api = COMPLETIONS.name if request.token_ids else asked or own
        self._talk.dialect = replace(self._talk.dialect, api=api)
        if api in (CHAT.name, COMPLETIONS.name) or await self._talk.has_route():
            return
        lacking = f"The server has no /v1/{APIS[api].route}"
        self._talk.dialect = replace(self._talk.dialect, api=CHAT.name)
        if not await self._talk.has_route():  # then the model or the URL is wrong, which the first request will say
            return
        if asked:
            raise ServerError(f"{lacking}. Let that route through the gateway, or give --api chat.")
        self.warnings.append(
            Caveat(
                Kind.MENDED_INPUT,
                f"{lacking}, so the log's requests are translated to chat, whose prompts may differ from their own.",
                "Let that route through the gateway to replay them as they were.",
            )
        )

    async def _check_first_request(self, request: Request) -> Reply | None:
        exchange = await self._talk.send_first(request)
        if exchange.failure and exchange.failure.kind != TOO_LONG:
            raise self._explain(exchange.failure)
        for name in sorted(self._talk.dialect.refused & _COST_OF_REFUSAL.keys()):
            self.warnings.append(
                Caveat(Kind.UNUSED_SETTING, f"The server refuses the field {name}, so {_COST_OF_REFUSAL[name]}.")
            )
        if failure := exchange.failure:
            self.warnings.append(
                Caveat(
                    Kind.TOO_LONG, f"The first task does not fit ({failure.message}).", f"{self._cures.longer_context}."
                )
            )
        if (reply := exchange.reply) is None:
            return None
        if not await self._talk.keep_tools_in_prompt(request, reply):
            self.warnings.append(
                Caveat(
                    Kind.SERVER_FAULT,
                    "The server leaves the tools out of the prompt, so its prompts are shorter than with a model "
                    "that calls tools.",
                    "Give it a chat template that shows tools, and turn on its tool calling.",
                )
            )
        if request.token_ids and not reply.token_ids:
            self.warnings.append(
                Caveat(
                    Kind.LOST_REUSE,
                    "The server returns no token ids, so where a prompt should hold the model's last reply it holds "
                    "other tokens, which the server computes anew.",
                    "Let return_token_ids through the gateway.",
                )
            )
        return reply

    def _require_min_tokens(self) -> None:
        """A short probe can reach its length by chance, so where the release is known, that decides."""
        version, dialect = self._found.server.version, self._talk.dialect
        if (
            dialect.api == MESSAGES.name
            and is_version(version)
            and not nearest_release(version).apis.messages_min_tokens
        ):
            natural = {"trace": "add --natural", "scripted": "leave out --scripted"}.get(self._workload.kind)
            raise ServerError(
                f"vLLM {version} cannot force a reply's length through /v1/messages, so it would do other work than "
                f"this workload. Use vLLM 0.34 or later, or give --api chat{f', or {natural}' if natural else ''}."
            )

    async def _check_inline_system(self) -> None:
        """Where a chat template wants its system message first, vLLM moves every later one there."""
        tasks = range(min(TASKS_SEARCHED, self._workload.count or TASKS_SEARCHED))
        if not any(_adds_system_message(*pair) for task in tasks for pair in step_pairs(self._workload, task)):
            return
        opening = [{"role": "user", "content": filler(Random(), self._cache_probe_lengths()[-1])}]
        later = [{"role": role, "content": "Go on."} for role in ("assistant", "system", "user")]
        await self._cached_tokens(Request(messages=opening))
        if await self._cached_tokens(Request(messages=opening + later)) == 0:
            self.warnings.append(
                Caveat(
                    Kind.LOST_REUSE,
                    "The log adds system messages in mid-conversation, and this server's /v1/messages moves them to "
                    "the start of the prompt, so after each one the whole history is computed again.",
                    "Start vLLM with a --chat-template that takes a system message anywhere.",
                )
            )

    async def _require_forced_lengths(self, request: Request) -> None:
        """A server that is sent token ids may have no chat template with which to be asked."""
        dialect = self._talk.dialect
        refused = "min_tokens" in dialect.refused and ("ignore_eos" in dialect.refused or dialect.api == MESSAGES.name)
        if refused or not (request.token_ids or await self._talk.forces_lengths()):
            raise ServerError(
                "The server does not keep to a forced output length, so it would do other work than this workload. "
                "Let ignore_eos, min_tokens and max_tokens through the gateway, or let the model stop by itself: "
                "leave out --scripted, or replay a log's text with --natural."
            )

    def _explain(self, failure: RequestFailure) -> Exception:
        if TOOL_CALLING_OFF.search(failure.message):
            return ServerError(
                f"Tool calling is off ({failure.message}). {self._cures.tool_calling}, or use --scripted, which does "
                "not need it."
            )
        require_listed_model(failure, self._found)
        return explain(failure, self._client.endpoint)

    def _check_context(self, first: Reply | None) -> None:
        context = self._found.server.max_model_len
        if context is None:
            return
        shapes = [self._workload.shape(task) for task in range(min(TASKS_SIZED, self._workload.count or TASKS_SIZED))]
        # Our sizes are estimates; the first reply shows how this server's tokenizer and template compare.
        if first and first.prompt_tokens:
            self.scale = first.prompt_tokens / max(1, shapes[0].steps[0].prompt_tokens)
        scale = self.scale if self._workload.kind in ("graded", "scripted") else 1.0
        needs = [max(round(s.prompt_tokens * scale) + s.output.tokens for s in shape.all_steps) for shape in shapes]
        too_long = sum(need > context for need in needs)
        cure = f"Its longest tasks need about {max(needs):,} tokens. {self._cures.longer_context}."
        if first is None and too_long == len(needs):
            raise ServerError(f"The server's context of {context:,} tokens is too short for this workload. {cure}")
        if too_long:
            self.warnings.append(
                Caveat(
                    Kind.TOO_LONG,
                    f"The server's context of {context:,} tokens is too short for about {too_long / len(needs):.0%} "
                    "of this workload.",
                    cure,
                )
            )

    async def _check_cache(self, *, as_token_ids: bool) -> Caveat | None:
        """See that the run starts cold. Gives the reason if the run will show no reuse."""
        if self._found.server.cache_config.get("enable_prefix_caching") == "False":
            return Caveat(
                Kind.LOST_REUSE, "Prefix caching is off, so no step reuses anything.", f"{self._cures.prefix_caching}."
            )
        reported = False
        for length in self._cache_probe_lengths():
            request = Request(messages=[{"role": "user", "content": filler(Random(), length)}])
            if as_token_ids:
                request = Request(token_ids=seeded_tokens(Segment(new_salt(), length), seed=0))
            cold, warm = await self._cached_tokens(request), await self._cached_tokens(request)
            reported |= warm is not None
            if warm:
                self._talk.dialect = replace(self._talk.dialect, omits_zero_cached=cold is None, salt=new_salt())
                # A gateway can drop cache_salt without a word. The same prompt under a new salt must miss.
                if (await self._cached_tokens(request) or 0) > (cold or 0):
                    self._talk.dialect = replace(self._talk.dialect, salt_in_prompt=True)
                return None
        if reported:
            return Caveat(
                Kind.LOST_REUSE,
                "A repeated prompt was not served from the cache, so either replicas share this URL or prefix "
                "caching is off.",
                f"{self._cures.prefix_caching}.",
            )
        if not self._found.is_vllm:  # nothing shows whether it honours the salt
            self._talk.dialect = replace(self._talk.dialect, salt_in_prompt=True)
        return no_cached_count(self._found.server)

    def _cache_probe_lengths(self) -> list[int]:
        """Three blocks always leave one to hit, even where speculation drops the last."""
        server = self._found.server
        block_size = max(server.block_size or 0, stated_match_unit(server) or 0)
        lengths = (max(3 * block_size, CACHE_PROBE_LENGTHS[0]),) if block_size else CACHE_PROBE_LENGTHS
        return [min(length, server.max_model_len * 3 // 4) if server.max_model_len else length for length in lengths]

    async def _cached_tokens(self, request: Request) -> int | None:
        reply = (await self._talk.send(request)).reply
        return reply.cached_tokens if reply else None


def _adds_system_message(earlier: Request, later: Request) -> bool:
    return any(message["role"] == "system" for message in later.messages[len(earlier.messages) :])
