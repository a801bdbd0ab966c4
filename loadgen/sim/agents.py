"""Agents on a virtual clock. They leave the records that live agents would."""

import heapq
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from loadgen.core.records import TOO_LONG, Outcome, RecordSink, Sample, StepRecord, TaskRecord
from loadgen.core.shape import Segment, TaskShape, shared_tokens
from loadgen.sim.engine.acceptance import RandomAcceptance
from loadgen.sim.engine.batch import Cost
from loadgen.sim.engine.config import EngineConfig
from loadgen.sim.engine.engine import Engine
from loadgen.sim.engine.request import EngineRequest
from loadgen.sim.timing.frontend import Frontend

SAMPLE_INTERVAL_S = 1.0


class Totals(NamedTuple):
    wall_s: float  # from the first request to the last reply
    joules: float  # over that time, idle draw included
    counters: dict[str, float]  # vLLM's, named as in run.json; those that did not move are absent


def run_agents(
    tasks: Iterable[TaskShape],
    config: EngineConfig,
    cost: Cost,
    sink: RecordSink,
    *,
    agents: int,
    duration_s: float | None = None,
    acceptance: Sequence[float] = (),
    seed: int = 0,
    jump: bool = True,
) -> Totals:
    """Let `agents` agents work through `tasks`, which may be endless. No task starts after `duration_s`.

    `acceptance[i]` is the chance that drafts 0 to i all pass, as in vLLM's `synthetic_acceptance_rates`.
    Without `jump` the result is the same and `cost` is asked for every batch once, in order.
    """
    engine = Engine(config, cost, RandomAcceptance(acceptance[: config.draft_tokens], seed))
    return _Agents(engine, cost, tasks, sink, duration_s or math.inf, seed).run(agents, jump)


@dataclass
class _Turn:
    """Where an agent stands in its task."""

    agent: int
    task: TaskShape
    due_s: float
    step: int = 0
    sent_s: float = 0.0


class _Agents:
    def __init__(
        self, engine: Engine, cost: Cost, tasks: Iterable[TaskShape], sink: RecordSink, duration_s: float, seed: int
    ) -> None:
        self._engine = engine
        self._cost = cost
        self._tasks = iter(tasks)
        self._sink = sink
        self._duration_s = duration_s
        self._frontend = Frontend(cost, seed)
        self._on_the_way: list[tuple[float, int, _Turn]] = []  # a heap, by when the scheduler can see each
        self._in_engine: dict[EngineRequest, _Turn] = {}
        self._last_reply_s = self._joules_by_last_reply = 0.0
        self._sampled_s = self._sampled_joules = 0.0
        self._pause_sampled = False

    def run(self, agents: int, jump: bool) -> Totals:
        engine, on_the_way = self._engine, self._on_the_way
        for agent in range(agents):
            self._start_task(agent, 0.0)
        first_s = min((turn.sent_s for _, _, turn in on_the_way), default=0.0)
        while on_the_way or self._in_engine:
            sample_s = self._sampled_s + SAMPLE_INTERVAL_S
            if engine.busy:
                next_event_s = min(on_the_way[0][0], sample_s) if on_the_way else sample_s
                for request in engine.step(next_event_s if jump else 0.0):
                    self._read_reply(self._in_engine.pop(request), request)
            else:  # a long pause gets a sample at each end
                engine.idle_until(on_the_way[0][0] if self._pause_sampled else min(on_the_way[0][0], sample_s))
            if engine.now_s >= sample_s:
                self._sample()
            while on_the_way and on_the_way[0][0] <= engine.now_s:
                arrival_s, _, turn = heapq.heappop(on_the_way)
                self._submit(turn, arrival_s)
                self._pause_sampled = False
        joules = self._joules_by_last_reply - first_s * self._cost.idle_watts
        return Totals(self._last_reply_s - first_s, joules, engine.counters())

    def _start_task(self, agent: int, now_s: float) -> None:
        task = next(self._tasks, None) if now_s < self._duration_s else None
        if task and (start_s := max(now_s, task.arrival_s or 0.0)) < self._duration_s:
            self._send(_Turn(agent, task, now_s if task.arrival_s is None else task.arrival_s), start_s)

    def _send(self, turn: _Turn, now_s: float) -> None:
        step = turn.task.steps[turn.step]
        turn.sent_s = now_s + step.delay_s
        arrival_s = self._frontend.receive(turn.sent_s, step.prompt_tokens)
        heapq.heappush(self._on_the_way, (arrival_s, turn.agent, turn))

    def _submit(self, turn: _Turn, arrival_s: float) -> None:
        step, longest = turn.task.steps[turn.step], self._engine.config.max_model_len
        if step.prompt_tokens >= longest:
            record = self._record(turn, arrival_s)
            record.error = f"The prompt has {step.prompt_tokens:,} tokens, and the context holds {longest:,}."
            record.error_kind = TOO_LONG
            self._sink.add(record)
            self._end_task(turn, arrival_s, "too_long")
        else:  # a server can neither start from nothing nor say nothing
            prompt = step.prompt if step.prompt_tokens else (Segment("", 1),)
            request = self._engine.add(prompt, Segment(step.output.id, max(1, step.output.tokens)))
            self._in_engine[request] = turn

    def _read_reply(self, turn: _Turn, request: EngineRequest) -> None:
        wanted = turn.task.steps[turn.step].output.tokens
        record = self._record(turn, request.end_s)
        record.ttft_s = request.first_token_s - turn.sent_s
        record.prompt_tokens, record.output_tokens = request.prompt_tokens, request.output_tokens
        record.cached_tokens, record.finish_reason = request.cached_tokens, request.finish_reason
        self._sink.add(record)
        turn.step += 1
        if request.output_tokens < wanted:
            self._end_task(turn, request.end_s, "too_long")
        elif turn.step == len(turn.task.steps):
            self._end_task(turn, request.end_s, "completed")
        else:
            self._send(turn, request.end_s)

    def _record(self, turn: _Turn, end_s: float) -> StepRecord:
        record = StepRecord(
            task=turn.task.task, step=turn.step, agent=turn.agent, start_s=turn.sent_s, latency_s=end_s - turn.sent_s
        )
        if turn.step:
            previous, step = turn.task.steps[turn.step - 1 : turn.step + 1]
            if step.prompt[: len(previous.prompt)] != previous.prompt:
                shared = shared_tokens(previous.prompt, step.prompt)
                record.shared_tokens = shared if shared < previous.prompt_tokens else None
        return record

    def _end_task(self, turn: _Turn, now_s: float, outcome: Outcome) -> None:
        task, reason = turn.task, TOO_LONG if outcome == "too_long" else None
        self._sink.add(task)
        self._sink.add(
            TaskRecord(
                task=task.task,
                family=task.family,
                agent=turn.agent,
                arrival_s=turn.due_s,
                end_s=now_s,
                outcome=outcome,
                reason=reason,
            )
        )
        self._last_reply_s, self._joules_by_last_reply = max(self._last_reply_s, now_s), self._engine.joules
        self._start_task(turn.agent, now_s)

    def _sample(self) -> None:
        engine, scheduler = self._engine, self._engine.scheduler
        self._sink.add(
            Sample(
                time_s=engine.now_s,
                kv_usage=scheduler.cache.pool.usage,
                running=len(scheduler.running),
                waiting=len(scheduler.waiting),
                preemptions=scheduler.preemptions,
                watts=(engine.joules - self._sampled_joules) / (engine.now_s - self._sampled_s),
                joules=engine.joules,
            )
        )
        self._sampled_s, self._sampled_joules, self._pause_sampled = engine.now_s, engine.joules, not engine.busy
