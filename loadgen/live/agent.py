"""Agents: each takes a task, talks to the server until it ends, and takes the next.

They are handed their tasks, their clock and where to put records, and write no files, so they can run in any process.
"""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from math import inf
from time import perf_counter
from typing import NamedTuple, Protocol, TypeVar

from loadgen.core.event_loop import together
from loadgen.core.records import TOO_LONG, Outcome, RecordSink, StepRecord, TaskRecord
from loadgen.core.shape import StepSize, TaskShape
from loadgen.live.http.client import Client
from loadgen.live.http.dialect import Dialect
from loadgen.live.http.failure import RATE_LIMITED, RequestFailure
from loadgen.workload.conversation import Ending, Reply, Request, Subagent, Workload, with_subagents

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
    closed: asyncio.Event  # a window has: no further request is sent

    async def work(self, agents: Sequence[int]) -> None:
        # Tools run off the event loop, so that a slow one delays no stream. An agent always gets the same thread,
        # since state such as a SQLite connection belongs to the thread that made it.
        threads = [ThreadPoolExecutor(1) for _ in agents[:MAX_TOOL_THREADS]]
        with ExitStack() as stack:
            for thread in threads:
                stack.callback(thread.shutdown, wait=False, cancel_futures=True)
            await together(Agent(self, agent, threads[i % len(threads)]).work() for i, agent in enumerate(agents))


@dataclass
class _OpenTask:
    """What a task's own conversation and those of its sub-agents have in common."""

    number: int
    first_request_s: float = inf
    last_reply_s: float = 0.0
    failure: str | None = None  # the kind of the first; it ends them all, each after the request that it has out
    cut_short: bool = False  # by the end of a window

    @property
    def outcome(self) -> Outcome:
        if self.failure:
            return "too_long" if self.failure == TOO_LONG else "errored"
        return "unfinished" if self.cut_short else "completed"


class _Finished(NamedTuple):
    ending: Ending
    shape: TaskShape | None  # None where the task failed, or a reply had no usage


class Agent:
    def __init__(self, team: Team, number: int, thread: Executor) -> None:
        self._team = team
        self._number = number
        self._thread = thread
        self._pause_s = 0.0

    async def work(self) -> None:
        while assignment := await self._team.source.take(self._number):
            await rest(self._pause_s, self._team.closed)
            self._pause_s = 0.0
            await self._do(assignment)

    async def _do(self, assignment: Assignment) -> None:
        team, task = self._team, _OpenTask(assignment.task)
        conversation = await self._off_loop(team.workload.open, task.number)
        ending, shape = await self._converse(task, Subagent(0, conversation), assignment.replica, assignment.arrival_s)
        if shape:
            team.sink.add(shape)
        if ending.transcript and (transcript := await self._off_loop(lambda write: write(), ending.transcript)):
            team.sink.add(transcript)
        if task.first_request_s == inf:
            task.first_request_s = task.last_reply_s = team.clock.now()
        team.sink.add(
            TaskRecord(
                task=task.number,
                family=conversation.family,
                agent=self._number,
                arrival_s=task.first_request_s if assignment.arrival_s is None else assignment.arrival_s,
                end_s=round(task.last_reply_s, 6),
                outcome=task.outcome,
                solved=ending.solved,
                reason=ending.reason,
                failure=ending.failure,
                call_form=ending.call_form,
            )
        )

    async def _converse(self, task: _OpenTask, talk: Subagent, replica: int, due_s: float | None = None) -> _Finished:
        team, conversation = self._team, talk.conversation
        sizes: list[StepSize | None] = []
        awaited: list[list[TaskShape | None]] = []
        turn: Request | Ending = await self._off_loop(lambda unbegun: unbegun.begin(), conversation)
        await team.clock.wait_until(due_s or 0)
        while isinstance(turn, Request):
            subagents = [self._converse(task, subagent, replica) for subagent in turn.subagents]
            awaited.append([finished.shape for finished in await together(subagents)] if subagents else [])
            await rest(0 if task.failure else turn.delay_s, team.closed)
            task.cut_short = team.closed.is_set()
            reply = None if task.failure or task.cut_short else await self._ask(task, talk, len(sizes), replica, turn)
            if task.failure or reply is None:
                return _Finished(Ending(task.failure), None)
            prompt, output = reply.prompt_tokens, reply.output_tokens
            sizes.append(None if prompt is None or output is None else StepSize(prompt, output, turn.delay_s))
            replica = (replica + team.round_robin) % len(team.servers)
            turn = await self._off_loop(conversation.advance, reply)
        if not all(sizes) or not all(map(all, awaited)):
            return _Finished(turn, None)
        shape = conversation.shape(list(filter(None, sizes)))
        if any(awaited):
            shape = with_subagents(shape, (tuple(own.steps for own in shapes if own) for shapes in awaited))
        return _Finished(turn, shape)

    async def _ask(self, task: _OpenTask, talk: Subagent, index: int, replica: int, request: Request) -> Reply | None:
        """Send one step, and record it."""
        team = self._team
        client, dialect = team.servers[replica]
        exchange = await dialect.send(client, request)
        step = StepRecord(
            task=task.number,
            subagent=talk.number,
            step=index,
            agent=self._number,
            replica=replica if len(team.servers) > 1 else None,
            start_s=team.clock.at(exchange.sent_at),
            latency_s=round(exchange.ended_at - exchange.sent_at, 6),
            shared_tokens=request.shared_tokens,
            forced_tokens=request.forced_tokens,
            new_connection=exchange.new_connection,
            role=request.role,
        )
        if exchange.first_token_at is not None:
            step.ttft_s = round(exchange.first_token_at - exchange.sent_at, 6)
        if failure := exchange.failure:
            step.error, step.error_kind = failure.message, failure.kind
            task.failure = task.failure or failure.kind
            self._pause_s = max(self._pause_s, _pause_after(failure))
        if reply := exchange.reply:
            step.prompt_tokens, step.output_tokens = reply.prompt_tokens, reply.output_tokens
            step.cached_tokens = dialect.cached_tokens(reply)
            step.chunks, step.finish_reason = reply.chunks, reply.finish_reason
            step.tool_calls, step.bad_tool_calls = len(reply.calls), talk.conversation.bad_calls(reply)
            if dialect.filled_context(request, reply):
                task.failure = task.failure or TOO_LONG
        task.first_request_s = min(task.first_request_s, step.start_s)
        task.last_reply_s = max(task.last_reply_s, step.end_s)
        team.sink.add(step)
        return reply

    async def _off_loop(self, work: Callable[[A], T], argument: A) -> T:
        if not self._team.workload.may_block:
            return work(argument)
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, argument)


def _pause_after(failure: RequestFailure) -> float:
    if failure.kind != RATE_LIMITED:
        return 0.0 if failure.kind == TOO_LONG else PAUSE_AFTER_ERROR_S
    return min(PAUSE_AFTER_429_S if failure.retry_after_s is None else failure.retry_after_s, MAX_PAUSE_S)


async def rest(seconds: float, closed: asyncio.Event) -> None:
    if seconds:
        with suppress(TimeoutError):
            await asyncio.wait_for(closed.wait(), seconds)
