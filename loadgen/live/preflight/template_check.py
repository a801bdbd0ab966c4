"""Does the server's chat template rewrite earlier turns? Then no setting of the cache can serve them again."""

from collections.abc import Iterator
from itertools import islice, pairwise, takewhile

import msgspec
from msgspec import Struct

from loadgen.core.warnings import Caveat, Kind
from loadgen.live.http.client import Client
from loadgen.live.http.dialect import Dialect
from loadgen.live.http.failure import RequestFailure
from loadgen.live.preflight.warm_up import rehearsed
from loadgen.workload.conversation import Request, Workload
from loadgen.workload.messages import Message

TASKS_SEARCHED = 4
STEPS_SEARCHED = 24
PAIRS_TRIED = 6
MERGED_TOKENS = 2  # the last tokens of a prompt may merge with the text that follows them

_TEMPLATE_FIELDS = ("model", "tools", "chat_template", "chat_template_kwargs")


class _TokenIds(Struct):
    tokens: list[int]


async def template_warnings(client: Client, dialect: Dialect, workload: Workload) -> list[Caveat]:
    """Nothing where the server has no /tokenize."""
    try:
        for earlier, later in islice(_telling_pairs(workload, dialect.sampling.thinking), PAIRS_TRIED):
            prompt = await _tokenize(client, dialect, earlier)
            turns = _common(prompt, await _tokenize(client, dialect, earlier, add_generation_prompt=False))
            kept = _common(prompt, await _tokenize(client, dialect, later))
            if kept < turns - MERGED_TOKENS:
                return [
                    Caveat(
                        Kind.LOST_REUSE,
                        "The server's chat template rewrites earlier turns: a step that only adds messages keeps "
                        f"{kept:,} of the {turns:,} tokens before it. The rest cannot come from the cache, whatever "
                        "the settings.",
                        "Start vLLM with a --chat-template that only appends.",
                    )
                ]
    except RequestFailure as failure:
        if failure.status not in (404, 405):
            return [
                Caveat(
                    Kind.UNKNOWN_FIGURE,
                    f"The chat template could not be checked for rewriting earlier turns ({failure.message}).",
                )
            ]
    except msgspec.DecodeError:
        return [
            Caveat(
                Kind.UNKNOWN_FIGURE,
                "The chat template could not be checked for rewriting earlier turns: /tokenize gave no tokens.",
            )
        ]
    return []


def _telling_pairs(workload: Workload, thinking: bool) -> Iterator[tuple[Request, Request]]:
    """Steps that extend the one before: the first for each way of doing so, since templates go by roles."""
    seen = set()
    for task in range(min(TASKS_SEARCHED, workload.count or TASKS_SEARCHED)):
        for earlier, later in step_pairs(workload, task, thinking):
            way = (frozenset(map(_kind, earlier.messages)), _kind(earlier.messages[-1]), _kind(later.messages[-1]))
            if later.shared_tokens is None and way not in seen:
                seen.add(way)
                yield earlier, later


def step_pairs(workload: Workload, task: int, thinking: bool = False) -> Iterator[tuple[Request, Request]]:
    with_text = takewhile(lambda request: request.messages, rehearsed(workload, task, thinking))
    return pairwise(islice(with_text, STEPS_SEARCHED))


def _kind(message: Message) -> tuple[str, bool]:
    return message["role"], "reasoning" in message or "reasoning_content" in message


async def _tokenize(client: Client, dialect: Dialect, request: Request, **options: bool) -> list[int]:
    chat = dialect.chat_body(request)
    body = {name: chat[name] for name in _TEMPLATE_FIELDS if name in chat}
    body["messages"] = list(map(_with_current_names, chat["messages"]))
    page = await client.post(client.endpoint.root("tokenize"), body | options)
    return msgspec.json.decode(page, type=_TokenIds).tokens


def _with_current_names(message: Message) -> Message:
    """vLLM's chat route takes `reasoning_content` for `reasoning`, and /tokenize does not."""
    return {"reasoning": message["reasoning_content"], **message} if "reasoning_content" in message else message


def _common(first: list[int], second: list[int]) -> int:
    differences = (index for index, (ours, theirs) in enumerate(zip(first, second, strict=False)) if ours != theirs)
    return next(differences, min(len(first), len(second)))
