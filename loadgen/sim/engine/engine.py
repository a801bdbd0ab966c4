"""The simulated engine: vLLM's loop of planning a step, running it and reading its output, stepped from outside."""

import math
from collections import deque
from collections.abc import Iterable
from itertools import chain

from loadgen.core.errors import InputError
from loadgen.core.shape import Prompt, Segment
from loadgen.sim.engine.acceptance import Acceptance
from loadgen.sim.engine.batch import Batch, Cost
from loadgen.sim.engine.block_pool import NEVER
from loadgen.sim.engine.config import EngineConfig
from loadgen.sim.engine.request import EngineRequest, Scheduled
from loadgen.sim.engine.scheduler import Scheduler
from loadgen.sim.engine.stats import Stats
from loadgen.sim.engine.steady_decodes import SteadyDecodes

MAX_EMPTY_STEPS = 100
POLL_S = 0.001  # vLLM sleeps this long after a step that only looked whether a copy is done
FILLS_THE_GPU = 32  # decodes: beyond these, no multiprocessor idles while the longest context is read


class SchedulerStuck(InputError):
    """vLLM would start with these settings, and then never answer."""


class Engine:
    """Its clock, `now_s`, moves by the cost of each step and by `idle_until`."""

    def __init__(self, config: EngineConfig, cost: Cost, acceptance: Acceptance) -> None:
        self.config = config
        self.scheduler = Scheduler(config)
        self.now_s = 0.0
        self.joules = 0.0
        self.steps = 0  # calls of the scheduler, empty ones included
        self._cost = cost
        self._acceptance = acceptance
        self._stats = Stats(config)
        self._in_flight: deque[list[Scheduled]] = deque([[] for _ in range(config.steps_ahead)])  # oldest first
        self._steady = SteadyDecodes(self.scheduler, self._stats, self._in_flight)
        self._backlog_s = self._backlog_watts = 0.0  # what the GPU has left to do of the oldest step in flight
        self._queued = [(0.0, 0.0)] * (config.steps_ahead - 1)  # the seconds and watts of the others
        self._fruitless_steps = self._empty_steps = 0

    @property
    def busy(self) -> bool:
        scheduler = self.scheduler
        return bool(
            scheduler.running or scheduler.waiting or any(self._in_flight) or (scheduler.host and scheduler.host.busy)
        )

    def steps_to_next_reply(self) -> int:
        """At the least, and not counting the steps in flight, which may be all but done."""
        width, scheduler = 1 + self.config.draft_tokens, self.scheduler
        steps = self._steady.steps_to_reply()
        for request in chain(scheduler.active, scheduler.waiting):
            steps = min(steps, (request.stop - request.num_tokens - 1) // width)
        return 0 if steps == NEVER else max(0, steps - max(1, self.config.steps_ahead))

    def add(self, prompt: Prompt, output: Segment, max_tokens: int | None = None) -> EngineRequest:
        """Queue a prompt that is shorter than the context. The model stops after `output`, if not cut short."""
        content = self.scheduler.cache.tree.open(prompt, output)
        max_tokens = min(max_tokens or output.tokens, self.config.max_model_len - content.prompt_tokens)
        request = EngineRequest(content, max_tokens, self._acceptance(min(output.tokens, max_tokens)), self.now_s)
        self.scheduler.add(request)
        if content.reads_what_another_keeps_private():
            self._steady.hand_back_all()
        return request

    def abort(self, request: EngineRequest) -> None:
        if not request.finished:
            self._steady.hand_back_all()
            self.scheduler.remove(request)

    def idle_until(self, time_s: float) -> None:
        if time_s > self.now_s:
            self.joules += (time_s - self.now_s) * self._cost.idle_watts
            self.now_s = time_s

    def step(self, jump_until_s: float = 0.0) -> list[EngineRequest]:
        """Launch a step, read one's output, and return the requests that it ended.

        With async scheduling the output is that of an earlier step. Given a time to come, it goes on until a request
        ends, a step ends at that time or later, or nothing is left; a running request's lengths may then lag behind.
        """
        scheduler, steady = self.scheduler, self._steady
        jumps = jump_until_s > self.now_s
        while True:
            if steady.requests and not (scheduler.active or any(self._in_flight)):
                self._decode_steadily(jump_until_s)
                if jumps and self.now_s >= jump_until_s:
                    return []
            ended = self._step()
            if jumps and scheduler.active:
                steady.gather()
            if ended or self.now_s >= jump_until_s or not self.busy:
                return ended

    def _decode_steadily(self, until_s: float) -> None:
        steady, host = self._steady, self.scheduler.host
        if host:
            until_s = min(until_s, host.quiet_until_s())
        if until_s > self.now_s and (steps := steady.steps_alone()):
            width = 1 + self.config.draft_tokens
            lead = self._longest_lead(width, steady.requests, steady.context, ())
            batch = Batch(steady.requests, steady.requests * width, steady.context, longest_lead=lead)
            steps = self._launch(batch, steady.contexts(steps), until_s)
            steady.advance(steps)
            self.scheduler.cache.executed_steps += steps

    def _step(self) -> list[EngineRequest]:
        steady, host, planned_s = self._steady, self.scheduler.host, self.now_s
        decodes = context = 0
        if steady.requests:
            decodes, context = steady.begin_step()
        plan = self.scheduler.schedule()
        batch = self._batch(plan, decodes, context)
        self._launch(batch, (batch.decode_context,))
        if host:
            if stall_s := host.start_copies(planned_s, self.now_s + self._backlog_s + self._queued_s()):
                self._wait_for_gpu()
                self.idle_until(self.now_s + stall_s)
            if host.busy and not (plan or decodes):
                self.idle_until(planned_s + POLL_S)
        if self.config.async_scheduling:
            self._in_flight.append(plan)
            plan = self._in_flight.popleft()
        output_tokens = self._stats.output_tokens
        ended = self._read_output(plan)
        if decodes or self._stats.output_tokens > output_tokens:
            self._fruitless_steps = self._empty_steps = 0
        elif plan or not (host and host.busy):
            self._count_fruitless_step(plan)
        return ended

    def _batch(self, plan: list[Scheduled], decodes: int, decode_context: int) -> Batch:
        decode_tokens = decodes * (1 + self.config.draft_tokens)
        prefills = prefill_tokens = prefill_context = attention = 0
        for request, tokens, drafts, is_prefill_chunk in plan:
            if not request.has_run:
                request.has_run, request.admitted_s = True, self.now_s
            if tokens - drafts == 1 and not is_prefill_chunk:
                decodes += 1
                decode_tokens += tokens
                decode_context += request.num_computed_tokens
            else:
                prefills += 1
                prefill_tokens += tokens
                prefill_context += request.num_computed_tokens
                attention += tokens * request.num_computed_tokens - tokens * (tokens - 1) // 2
        lead = self._longest_lead(prefill_tokens + 1 + self.config.draft_tokens, decodes, decode_context, plan)
        return Batch(decodes, decode_tokens, decode_context, prefills, prefill_tokens, prefill_context, attention, lead)

    def _longest_lead(self, queries: int, decodes: int, context: int, plan: Iterable[Scheduled]) -> int:
        if queries < self._cost.waits_for_longest_from or not 1 < decodes <= FILLS_THE_GPU:
            return 0
        longest = self._steady.longest_context()
        for request, tokens, drafts, is_prefill_chunk in plan:
            if request.num_computed_tokens > longest and tokens - drafts == 1 and not is_prefill_chunk:
                longest = request.num_computed_tokens
        lead = longest - context // decodes
        return lead if lead > 0 else 0

    def _launch(self, batch: Batch, contexts: Iterable[int], deadline_s: float = math.inf) -> int:
        """For each step, move the clock to when vLLM next reads an output. Stop at the deadline, and say how many ran.

        With async scheduling vLLM first launches the step, so a slow launch holds back the output of the one before.
        A batch that only decodes may run for several steps, one for each of its growing `contexts`.
        """
        cost, is_async, steps = self._cost, self.config.async_scheduling, 0
        now_s, joules, backlog_s, backlog_watts = self.now_s, self.joules, self._backlog_s, self._backlog_watts
        holds_until, repeats, priced_backlog_s = 0, 0, -1.0
        for context in contexts:
            if backlog_s == priced_backlog_s and context <= holds_until:
                repeats += 1
            else:
                if repeats:
                    cost.count_again(repeats)
                if context != batch.decode_context:
                    batch = Batch(batch.decode_requests, batch.decode_tokens, context, longest_lead=batch.longest_lead)
                held_s, rest_s, watts = cost.price(batch, backlog_s)
                holds_until, repeats, priced_backlog_s = cost.holds_until, 0, backlog_s
                if not is_async:
                    held_s, rest_s = held_s + rest_s, 0.0
            joules += backlog_s * backlog_watts + held_s * watts
            now_s += backlog_s + held_s
            backlog_s, backlog_watts = rest_s, watts
            if self._queued:
                backlog_s, backlog_watts = self._enqueue(held_s, rest_s, watts)
            steps += 1
            if now_s >= deadline_s:
                break
        if repeats:
            cost.count_again(repeats)
        self.now_s, self.joules, self._backlog_s, self._backlog_watts = now_s, joules, backlog_s, backlog_watts
        self.steps += steps
        return steps

    def _enqueue(self, held_s: float, rest_s: float, watts: float) -> tuple[float, float]:
        """Put a step behind those in flight, which run on while its launch is late. Gives the one that is read next."""
        queued = self._queued
        queued.append((held_s + rest_s, watts))
        for place, (seconds, its_watts) in enumerate(queued):
            done_s = min(seconds, held_s)
            queued[place], held_s = (seconds - done_s, its_watts), held_s - done_s
        return queued.pop(0)

    def _queued_s(self) -> float:
        return sum([seconds for seconds, _ in self._queued], 0.0) if self._queued else 0.0

    def _wait_for_gpu(self) -> None:
        for seconds, watts in [(self._backlog_s, self._backlog_watts), *self._queued]:
            self.joules += seconds * watts
            self.now_s += seconds
        self._backlog_s, self._queued = 0.0, [(0.0, 0.0)] * len(self._queued)

    def _read_output(self, plan: list[Scheduled]) -> list[EngineRequest]:
        scheduler, stats, ended = self.scheduler, self._stats, []
        if scheduler.cache.deferred_frees:
            running = len(self._in_flight) if self._steady.requests else sum(map(bool, self._in_flight))
            scheduler.cache.steps_have_run(scheduler.cache.executed_steps - running)
        for request, tokens, drafts, is_prefill_chunk in plan:
            request.num_in_flight_tokens -= tokens
            if is_prefill_chunk or request.finished:
                continue
            before, accepted = request.num_tokens, 0
            if drafts:
                accepted = request.verifier.verify(drafts)
                stats.add_drafts(drafts, accepted)
            scheduler.update_from_output(request, drafts, accepted)
            stats.output_tokens += request.num_tokens - before
            if before == request.prompt_tokens:
                request.first_token_s = self.now_s
                stats.add_first_token(request)
            if request.num_tokens == request.stop:
                scheduler.remove(request)
                request.end_s = self.now_s
                stats.add_ending(request)
                ended.append(request)
        if scheduler.host:
            scheduler.host.read_reports()
        return ended

    def _count_fruitless_step(self, plan: list[Scheduled]) -> None:
        self._fruitless_steps += 1
        self._empty_steps = 0 if plan else self._empty_steps + 1
        if self._empty_steps > MAX_EMPTY_STEPS or self._fruitless_steps > self.config.max_model_len + MAX_EMPTY_STEPS:
            self._fruitless_steps = self._empty_steps = 0
            request = next(iter(self.scheduler.running or self.scheduler.waiting))
            raise SchedulerStuck(
                f"vLLM's scheduler would be stuck: a request of {request.num_tokens:,} tokens never gets through "
                f"{self.config.blocks:,} blocks of {self.config.block_size} tokens at {self.config.token_budget:,} "
                "tokens a step. Give the KV cache more memory, or raise --max-num-batched-tokens."
            )

    def counters(self) -> dict[str, float]:
        self._steady.hand_back_all()
        return self._stats.counters(self.scheduler.preemptions)
