"""Agents: each takes a task, talks to the server until it ends, and takes the next.

They are handed their tasks, their clock and where to put records, and write no files, so they can run in any process.
"""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from time import perf_counter
from typing import NamedTuple, Protocol, TypeVar

from loadgen.core.records import TOO_LONG, Outcome, RecordSink, StepRecord, TaskRecord
from loadgen.core.shape import StepSize
from loadgen.live.concurrency import together
from loadgen.live.http.client import Client, Exchange
from loadgen.live.http.dialect import Dialect
from loadgen.live.http.failure import RATE_LIMITED, RequestFailure
from loadgen.workload.conversation import Conversation, Ending, Request, Workload

A = TypeVar("A")
T = TypeVar("T")

MAX_TOOL_THREADS = 32
PAUSE_AFTER_ERROR_S = 0.25  # so that a failing server does not get the whole queue in a moment
PAUSE_AFTER_429_S = 1.0
MAX_PAUSE_S = 30.0


@dataclass(frozen=True)
class Clock:
    """Seconds from the start of the run."""

    origin: float = field(default_factory=perf_counter)

    def at(self, perf_time: float) -> float:
        return max(0.0, round(perf_time - self.origin, 6))

    def now(self) -> float:
        return self.at(perf_counter())

    async def wait_until(self, time_s: float) -> None:
        if (left_s := time_s - self.now()) > 0:
            await asyncio.sleep(max(left_s, 0.001))
            await self.wait_until(time_s)  # the loop's timers count whole milliseconds, and may fire early


class Assignment(NamedTuple):
    task: int
    replica: int  # of its first step
    arrival_s: float | None  # None: it starts at once


class TaskSource(Protocol):
    async def take(self, agent: int) -> Assignment | None:
        """The agent's last task has ended. None when there are no more."""


class Target(NamedTuple):
    client: Client
    dialect: Dialect


@dataclass(frozen=True)
class Team:
    """What all agents of one process share."""

    source: TaskSource
    workload: Workload
    servers: Sequence[Target]  # one for each replica
    round_robin: bool  # each step goes to the replica after the last step's
    clock: Clock
    sink: RecordSink

    async def work(self, agents: Sequence[int]) -> None:
        # Tools run off the event loop, so that a slow one delays no stream. An agent always gets the same thread,
        # since state such as a SQLite connection belongs to the thread that made it.
        threads = [ThreadPoolExecutor(1) for _ in agents[:MAX_TOOL_THREADS]]
        with ExitStack() as stack:
            for thread in threads:
                stack.callback(thread.shutdown, wait=False, cancel_futures=True)
            await together(Agent(self, agent, threads[i % len(threads)]).work() for i, agent in enumerate(agents))


class Agent:
    def __init__(self, team: Team, number: int, thread: Executor) -> None:
        self._team = team
        self._number = number
        self._thread = thread
        self._pause_s = 0.0

    async def work(self) -> None:
        while assignment := await self._team.source.take(self._number):
            await _sleep(self._pause_s)
            self._pause_s = 0.0
            await self._do(assignment, *await self._off_loop(self._open, assignment.task))

    def _open(self, task: int) -> tuple[Conversation, Request]:
        conversation = self._team.workload.open(task)
        return conversation, conversation.begin()

    async def _do(self, assignment: Assignment, conversation: Conversation, turn: Request | Ending) -> None:
        team = self._team
        task, replica, arrival_s = assignment
        steps: list[StepRecord] = []
        sizes: list[StepSize] = []
        outcome: Outcome = "completed"
        await team.clock.wait_until(arrival_s or 0)
        while isinstance(turn, Request):
            await _sleep(turn.delay_s)
            client, dialect = team.servers[replica]
            exchange = await client.stream(dialect.body(turn))
            step = self._record(task, len(steps), replica, turn, exchange, conversation)
            replica = (replica + team.round_robin) % len(team.servers)
            team.sink.add(step)
            steps.append(step)
            if step.prompt_tokens is not None and step.output_tokens is not None:
                sizes.append(StepSize(step.prompt_tokens, step.output_tokens, turn.delay_s))
            if (reply := exchange.reply) and not dialect.filled_context(turn, reply):
                turn = await self._off_loop(conversation.advance, reply)
            elif exchange.failure and exchange.failure.kind != TOO_LONG:
                outcome, turn = "errored", Ending(exchange.failure.kind)
                self._pause_s = _pause_after(exchange.failure)
            else:
                outcome, turn = "too_long", Ending(TOO_LONG)
        if outcome == "completed" and len(sizes) == len(steps):
            team.sink.add(conversation.shape(sizes))
        team.sink.add(
            TaskRecord(
                task=task,
                family=conversation.family,
                agent=self._number,
                arrival_s=steps[0].start_s if arrival_s is None else arrival_s,
                end_s=round(steps[-1].end_s, 6),
                outcome=outcome,
                solved=turn.solved,
                reason=turn.reason,
            )
        )

    def _record(
        self, task: int, index: int, replica: int, request: Request, exchange: Exchange, talk: Conversation
    ) -> StepRecord:
        servers = self._team.servers
        step = StepRecord(
            task=task,
            step=index,
            agent=self._number,
            replica=replica if len(servers) > 1 else None,
            start_s=self._team.clock.at(exchange.sent_at),
            latency_s=round(exchange.ended_at - exchange.sent_at, 6),
            shared_tokens=request.shared_tokens,
            forced_tokens=request.forced_tokens,
            new_connection=exchange.new_connection,
        )
        if exchange.first_token_at is not None:
            step.ttft_s = round(exchange.first_token_at - exchange.sent_at, 6)
        if failure := exchange.failure:
            step.error, step.error_kind = failure.message, failure.kind
        if reply := exchange.reply:
            step.prompt_tokens, step.output_tokens = reply.prompt_tokens, reply.output_tokens
            step.cached_tokens = servers[replica].dialect.cached_tokens(reply)
            step.chunks, step.finish_reason = reply.chunks, reply.finish_reason
            step.tool_calls, step.bad_tool_calls = len(reply.calls), talk.bad_calls(reply)
        return step

    async def _off_loop(self, work: Callable[[A], T], argument: A) -> T:
        if not self._team.workload.may_block:
            return work(argument)
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, argument)


def _pause_after(failure: RequestFailure) -> float:
    if failure.kind != RATE_LIMITED:
        return PAUSE_AFTER_ERROR_S
    return min(PAUSE_AFTER_429_S if failure.retry_after_s is None else failure.retry_after_s, MAX_PAUSE_S)


async def _sleep(seconds: float) -> None:
    if seconds:
        await asyncio.sleep(seconds)
