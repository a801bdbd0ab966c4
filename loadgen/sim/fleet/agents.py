"""Agents on a virtual clock. They leave the records that live agents would."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

from loadgen.core.records import TOO_LONG, Outcome, RecordSink, StepRecord, TaskRecord
from loadgen.core.routings import Homes
from loadgen.core.shape import Segment, StepShape, TaskShape, conversations, shared_tokens
from loadgen.sim.engine.acceptance import RandomAcceptance
from loadgen.sim.engine.batch import Cost
from loadgen.sim.engine.config import EngineConfig
from loadgen.sim.engine.engine import Engine
from loadgen.sim.engine.request import EngineRequest
from loadgen.sim.fleet.replicas import DataParallelGroup, EventHeap, Sampler, ServedEngine, summed_counters
from loadgen.sim.fleet.routing import ONE_SERVER, Deployment
from loadgen.sim.timing.frontend import Frontend


class Totals(NamedTuple):
    wall_s: float  # from the first request to the last reply
    joules: float  # over that time, idle draw included
    counters: dict[str, float]  # vLLM's, named as in run.json; those that did not move are absent


def run_agents(
    tasks: Iterable[TaskShape],
    fleet: "Fleet",
    sink: RecordSink,
    agents: int,
    duration_s: float | None = None,
    sampled: bool = True,
) -> Totals:
    """Let `agents` agents work through `tasks`, which may be endless. No task starts after `duration_s`."""
    team = Team(fleet, sink, _Once(tasks), duration_s or math.inf)
    if sampled:
        Sampler(fleet.engines, fleet.events, sink)
    team.start(agents)
    while team.working:
        fleet.events.run_next()
    first_request_s = min(team.first_request_s, team.last_reply_s)
    for served in fleet.engines:
        served.engine.idle_until(team.last_reply_s)
    joules = sum(served.engine.joules - first_request_s * fleet.idle_watts for served in fleet.engines)
    return Totals(team.last_reply_s - first_request_s, joules, summed_counters(fleet.engines))


class Fleet:
    """The engines of all replicas on one clock, and the router in front of them."""

    def __init__(
        self,
        config: EngineConfig,
        cost: Cost,
        *,
        deployment: Deployment = ONE_SERVER,
        data_parallel: int = 1,
        frontend: Callable[[Cost, int], Frontend] = Frontend,
        acceptance: Sequence[float] = (),
        seed: int = 0,
        jump: bool = True,
    ) -> None:
        """`acceptance[i]` is the chance that drafts 0 to i all pass, as in vLLM's `synthetic_acceptance_rates`.

        Without `jump` the result is the same, and one engine asks `cost` for every batch once, in order.
        """
        self.idle_watts = cost.idle_watts
        self.events, self.router, self.context = EventHeap(), deployment.router(), config.max_model_len
        self.engines: list[ServedEngine] = []
        count = deployment.replicas * data_parallel
        for own_seed in range(seed * count, (seed + 1) * count):
            engine = Engine(config, cost, RandomAcceptance(acceptance[: config.draft_tokens], own_seed))
            self.engines.append(
                ServedEngine(engine, cost, frontend(cost, own_seed), self.events, jump=jump, alone=count == 1)
            )
        firsts = range(0, count, data_parallel)
        self.replicas = [DataParallelGroup(self.engines[first : first + data_parallel]) for first in firsts]

    def totals(self) -> Totals:
        """From the clock's start until now."""
        for served in self.engines:
            served.catch_up()
        joules = sum(served.engine.joules for served in self.engines)
        return Totals(self.events.now_s, joules, summed_counters(self.engines))


class TaskSupply(Protocol):
    def rest_s(self, last: TaskShape | None) -> float:
        """An agent's pause after its last task."""

    def take(self, last: TaskShape | None) -> tuple[TaskShape | None, bool]:
        """Its next, and whether that continues the conversation."""


class _Once:
    def __init__(self, tasks: Iterable[TaskShape]) -> None:
        self._tasks = iter(tasks)

    def rest_s(self, last: TaskShape | None) -> float:
        return 0.0

    def take(self, last: TaskShape | None) -> tuple[TaskShape | None, bool]:
        return next(self._tasks, None), False


@dataclass
class _TaskUnderWay:
    shape: TaskShape
    agent: int
    due_s: float
    home: int
    outcome: Outcome = "completed"


@dataclass
class _Talk:
    """A task's own conversation, or one of its sub-agents'."""

    task: _TaskUnderWay
    steps: Sequence[StepShape]
    parent: "_Talk | None" = None
    subagent: int = 0
    step: int = 0
    awaited: int = 0  # sub-agents that have not ended
    descendants: int = 0  # the sub-agents that it has started so far, and theirs


class Team:
    """No task starts after `duration_s`."""

    def __init__(self, fleet: Fleet, sink: RecordSink, supply: TaskSupply, duration_s: float = math.inf) -> None:
        self.first_request_s, self.last_reply_s = math.inf, 0.0
        self.working = 0
        self.sent_s: dict[tuple[int, int, int], float] = {}  # of the requests in flight, the oldest first
        self._replicas = fleet.replicas
        self._router = fleet.router
        self._homes = Homes(len(fleet.replicas))
        self._events = fleet.events
        self._context = fleet.context
        self._ranks = len(fleet.replicas[0].engines)
        self._sink = sink
        self._supply = supply
        self._duration_s = duration_s

    def start(self, agents: int) -> None:
        self.working = agents
        for agent in range(agents):
            self._pause_and_take_task(agent, None)

    def _pause_and_take_task(self, agent: int, last: _TaskUnderWay | None) -> None:
        rest_s = self._supply.rest_s(last.shape if last else None)
        self._events.at(self._events.now_s + rest_s, partial(self._take_task, agent, last))

    def _take_task(self, agent: int, last: _TaskUnderWay | None) -> None:
        now_s = self._events.now_s
        shape, continues = self._supply.take(last.shape if last else None)
        if shape is None or (start_s := max(now_s, shape.arrival_s or 0.0)) >= self._duration_s:
            self.working -= 1
            return
        self._events.at(start_s, partial(self._begin_task, shape, agent, last.home if last and continues else None))

    def _begin_task(self, shape: TaskShape, agent: int, home: int | None) -> None:
        due_s = self._events.now_s if shape.arrival_s is None else shape.arrival_s
        self._begin_step(_Talk(_TaskUnderWay(shape, agent, due_s, self._homes.choose(agent, home)), shape.steps))

    def _begin_step(self, talk: _Talk) -> None:
        subagents = talk.steps[talk.step].subagents
        talk.awaited = len(subagents)
        for steps in subagents:
            child = _Talk(talk.task, steps, talk, talk.subagent + 1 + talk.descendants)
            talk.descendants += sum(1 for _ in conversations(steps))
            self._begin_step(child)
        if not subagents:
            self._send_after_delay(talk)

    def _send_after_delay(self, talk: _Talk) -> None:
        self._events.at(self._events.now_s + talk.steps[talk.step].delay_s, partial(self._send, talk))

    def _send(self, talk: _Talk) -> None:
        step, now_s = talk.steps[talk.step], self._events.now_s
        self.first_request_s = min(self.first_request_s, now_s)
        record = StepRecord(
            task=talk.task.shape.task,
            subagent=talk.subagent,
            step=talk.step,
            agent=talk.task.agent,
            start_s=now_s,
            latency_s=0,
            shared_tokens=_shared_if_rewritten(talk.steps[talk.step - 1], step) if talk.step else None,
            role=step.role,
        )
        if (tokens := step.prompt_tokens) >= self._context:
            record.error = f"The prompt has {tokens:,} tokens, and the context holds {self._context:,}."
            record.error_kind, talk.task.outcome = TOO_LONG, "too_long"
            self._sink.add(record)
            self._end(talk)
            return
        replica = self._router.choose(talk.task.home, talk.step, step.prompt)
        self._router.requests[replica] += 1
        self.sent_s[record.place] = now_s
        rank = self._replicas[replica].choose()
        if len(self._replicas) * self._ranks > 1:
            record.replica = replica * self._ranks + rank
        # A server can neither start from nothing nor say nothing.
        prompt, output = (
            step.prompt if tokens else (Segment("", 1),),
            Segment(step.output.id, max(1, step.output.tokens)),
        )
        self._replicas[replica].engines[rank].send(prompt, output, partial(self._read_reply, talk, record, replica))

    def _read_reply(
        self, talk: _Talk, record: StepRecord, replica: int, request: EngineRequest, first_token_s: float
    ) -> None:
        self._router.requests[replica] -= 1
        del self.sent_s[record.place]
        record.ttft_s, record.latency_s = first_token_s - record.start_s, self._events.now_s - record.start_s
        record.prompt_tokens, record.output_tokens = request.prompt_tokens, request.output_tokens
        record.cached_tokens, record.finish_reason = request.cached_tokens, request.finish_reason
        self._sink.add(record)
        if request.output_tokens < talk.steps[talk.step].output.tokens:
            talk.task.outcome = "too_long"
        talk.step += 1
        if talk.task.outcome == "completed" and talk.step < len(talk.steps):
            self._begin_step(talk)
        else:
            self._end(talk)

    def _end(self, talk: _Talk) -> None:
        if (parent := talk.parent) is None:
            self._end_task(talk.task)
            return
        parent.awaited -= 1
        if not parent.awaited:
            (self._send_after_delay if talk.task.outcome == "completed" else self._end)(parent)

    def _end_task(self, task: _TaskUnderWay) -> None:
        self.last_reply_s = now_s = self._events.now_s
        self._homes.leave(task.agent)
        self._sink.add(task.shape)
        self._sink.add(
            TaskRecord(
                task=task.shape.task,
                family=task.shape.family,
                agent=task.agent,
                arrival_s=task.due_s,
                end_s=now_s,
                outcome=task.outcome,
                reason=TOO_LONG if task.outcome == "too_long" else None,
            )
        )
        self._pause_and_take_task(task.agent, task)


def _shared_if_rewritten(previous: StepShape, step: StepShape) -> int | None:
    if step.prompt[: len(previous.prompt)] == previous.prompt:
        return None
    shared = shared_tokens(previous.prompt, step.prompt)
    return shared if shared < previous.prompt_tokens else None
