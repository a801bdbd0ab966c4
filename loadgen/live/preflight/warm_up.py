"""Untimed requests that make a server compile its kernels before the clock starts.

Kernels are compiled for the kinds of batch that they meet. Requests that start and end together only ever prefill or
decode, whereas in a run one agent's prefill shares a step with the others' decoding, at every batch size.
"""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from itertools import accumulate, islice

import msgspec

from loadgen.core.event_loop import together
from loadgen.workload.conversation import Reply, Request, Workload
from loadgen.workload.messages import ToolCall

MAX_STREAMS = 32
MAX_PROMPT_TOKENS = 64_000  # of the streams together, so that long prompts do not take minutes
SMALL_BATCHES = (3, 2, 1)
SHORTEST_REPLY = 4
STAGGER_TOKENS = 48

Send = Callable[[Request, int], Awaitable[object]]  # with the longest reply wanted


async def warm_up(send: Send, workload: Workload, agents: int) -> None:
    """Each stream's replies have a length of their own, so it comes back, and leaves, while the others decode."""
    most = _affordable(workload, min(agents, MAX_STREAMS, workload.count or agents))
    for streams in (most, *(size for size in SMALL_BATCHES if size < most)):
        await together(
            _converse(send, _two_steps(workload, task), SHORTEST_REPLY + STAGGER_TOKENS * task // streams)
            for task in range(streams)
        )


def _affordable(workload: Workload, streams: int) -> int:
    totals = accumulate(workload.shape(task).steps[0].prompt_tokens for task in range(streams))
    return max(min(2, streams), sum(total <= MAX_PROMPT_TOKENS for total in totals))


async def _converse(send: Send, requests: Sequence[Request], tokens: int) -> None:
    for request in requests:
        await send(request, tokens)


def _two_steps(workload: Workload, task: int) -> tuple[Request, Request]:
    first, *later = islice(rehearsed(workload, task), 2)
    return first, later[0] if later else first


def rehearsed(workload: Workload, task: int, thinking: bool = False) -> Iterator[Request]:
    """A task that waits for the model's replies gets a call of no tool that it has, so that nothing runs."""
    reply = Reply(calls=[ToolCall("", "rehearsal", "{}")], reasoning={"reasoning": "I see."} if thinking else {})
    conversation = workload.open(task)
    request: object = conversation.begin()
    while isinstance(request, Request):
        yield msgspec.structs.replace(request, messages=list(request.messages))
        request = conversation.advance(reply)
