"""Untimed requests that make a server compile its kernels before the clock starts.

Kernels are compiled for the kinds of batch that they meet. Requests that start and end together only ever prefill or
decode, whereas in a run one agent's prefill shares a step with the others' decoding, at every batch size.
"""

from collections.abc import Awaitable, Callable, Sequence
from itertools import accumulate

import msgspec

from loadgen.live.concurrency import together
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
    """A task that waits for the model's reply gets a call of no tool that it has, so that nothing runs."""
    conversation = workload.open(task)
    first = conversation.begin()
    first = msgspec.structs.replace(first, messages=list(first.messages))
    second = conversation.advance(Reply(calls=[ToolCall("", "warm_up", "{}")]))
    return first, second if isinstance(second, Request) else first
