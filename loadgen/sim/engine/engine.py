"""The simulated engine: vLLM's loop of planning a step, running it and reading its output, stepped from outside."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate, islice, pairwise

from msgspec import Struct

from loadgen.core.errors import InputError
from loadgen.core.shape import Prompt, Segment
from loadgen.core.vllm import counters as names
from loadgen.sim.engine.acceptance import Acceptance
from loadgen.sim.engine.batch import EMPTY, Batch, Cost
from loadgen.sim.engine.config import EngineConfig
from loadgen.sim.engine.decode_fast_forward import decode_room
from loadgen.sim.engine.request import EngineRequest
from loadgen.sim.engine.scheduler import Scheduler, Work

MAX_EMPTY_STEPS = 100


class SchedulerStuck(InputError):
    """vLLM would start with these settings, and then never answer."""


class _Step(Struct, frozen=True):
    plan: list[Work]
    mid_prefill: list[bool]  # for each of the plan's requests: its chunk yields no token


_NO_STEP = _Step([], [])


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
        self._in_flight = _NO_STEP
        self._backlog_s = self._backlog_watts = 0.0  # what the GPU has left to do of the step in flight
        self._last_batch = EMPTY
        self._fruitless_steps = self._empty_steps = 0
        self._output_tokens = self._draft_tokens = 0
        self._steps_by_accepted = [0] * (config.draft_tokens + 1)
        self._counts: Counter[str] = Counter()

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self._in_flight.plan)

    def add(self, prompt: Prompt, output: Segment, max_tokens: int | None = None) -> EngineRequest:
        """Queue a prompt that is shorter than the context. The model stops after `output`, if not cut short."""
        room = self.config.max_model_len - sum(segment.tokens for segment in prompt)
        max_tokens = min(max_tokens or output.tokens, room)
        request = EngineRequest(
            prompt, output, max_tokens, self._acceptance(min(output.tokens, max_tokens)), self.now_s
        )
        self.scheduler.waiting.append(request)
        return request

    def abort(self, request: EngineRequest) -> None:
        if not request.finished:
            self.scheduler.remove(request)
            self._last_batch = EMPTY

    def idle_until(self, time_s: float) -> None:
        if time_s > self.now_s:
            self.joules += (time_s - self.now_s) * self._cost.idle_watts
            self.now_s = time_s

    def step(self, jump_until_s: float = 0.0) -> list[EngineRequest]:
        """Launch a step, read one's output, and return the requests that it ended.

        With async scheduling the output is that of the step before. Decode steps that change nothing, and end
        before `jump_until_s`, are jumped over first.
        """
        if jump_until_s > self.now_s:
            self._jump(jump_until_s)
        step = self._plan()
        self._launch((self._last_batch,))
        if self.config.async_scheduling:
            step, self._in_flight = self._in_flight, step
        output_tokens = self._output_tokens
        ended = self._read_output(step)
        self._check_progress(step, self._output_tokens > output_tokens)
        return ended

    def _plan(self) -> _Step:
        plan = self.scheduler.schedule()
        self.steps += 1
        decodes = decode_tokens = decode_context = prefills = prefill_tokens = prefill_context = attention = 0
        for request, tokens, drafts in plan:
            if request.cached_tokens is None:
                self._record_admission(request, request.computed - tokens)
            if tokens - drafts == 1 and not request.mid_prefill:
                decodes += 1
                decode_tokens += tokens
                decode_context += request.computed
            else:
                prefills += 1
                prefill_tokens += tokens
                prefill_context += request.computed
                attention += tokens * request.computed - tokens * (tokens - 1) // 2
        self._last_batch = Batch(
            decodes, decode_tokens, decode_context, prefills, prefill_tokens, prefill_context, attention
        )
        return _Step(plan, [work[0].mid_prefill for work in plan])

    def _launch(self, batches: Iterable[Batch], deadline_s: float = math.inf) -> int:
        """For each step, move the clock to when vLLM next reads an output. Say how many came before the deadline.

        With async scheduling vLLM first launches the step, so a slow launch holds back the output of the one before.
        """
        price, is_async, steps = self._cost.price, self.config.async_scheduling, 0
        for batch in batches:
            held_s, backlog_s, watts = price(batch, self._backlog_s)
            if not is_async:
                held_s, backlog_s = held_s + backlog_s, 0.0
            if (now_s := self.now_s + self._backlog_s + held_s) >= deadline_s:
                break
            self.joules += self._backlog_s * self._backlog_watts + held_s * watts
            self.now_s, self._backlog_s, self._backlog_watts = now_s, backlog_s, watts
            steps += 1
        return steps

    def _read_output(self, step: _Step) -> list[EngineRequest]:
        ended = []
        for (request, tokens, drafts), mid_prefill in zip(step.plan, step.mid_prefill, strict=True):
            request.in_flight -= tokens
            if mid_prefill or request.finished:
                continue
            before = request.tokens
            self.scheduler.add_output(request, drafts, self._verify(request, drafts) if drafts else 0)
            self._output_tokens += request.tokens - before
            if before == request.prompt_tokens:
                request.first_token_s = self.now_s
                self._counts[names.PROMPT_TOKENS] += request.prompt_tokens
            if request.tokens == request.stop:
                self._finish(request)
                ended.append(request)
        return ended

    def _verify(self, request: EngineRequest, drafts: int) -> int:
        accepted = request.verifier.verify(drafts)
        self._draft_tokens += drafts
        self._steps_by_accepted[accepted] += 1
        return accepted

    def _record_admission(self, request: EngineRequest, cached_tokens: int) -> None:
        """vLLM counts a request's first admission only, so work that is done again after a preemption is invisible."""
        request.cached_tokens, request.admitted_s = cached_tokens, self.now_s
        if self.config.prefix_caching:
            self._counts[names.CACHE_QUERIES] += request.prompt_tokens
            self._counts[names.CACHE_HITS] += cached_tokens

    def _finish(self, request: EngineRequest) -> None:
        self.abort(request)
        request.end_s = self.now_s
        self._counts[names.labelled(names.REQUESTS, finished_reason=request.finish_reason)] += 1

    def _check_progress(self, step: _Step, made_tokens: bool) -> None:
        self._fruitless_steps = 0 if made_tokens else self._fruitless_steps + 1
        self._empty_steps = 0 if step.plan else self._empty_steps + 1
        if self._empty_steps > MAX_EMPTY_STEPS or self._fruitless_steps > self.config.max_model_len + MAX_EMPTY_STEPS:
            self._fruitless_steps = self._empty_steps = 0
            request = next(iter(self.scheduler.running or self.scheduler.waiting))
            raise SchedulerStuck(
                f"vLLM's scheduler would be stuck: a request of {request.tokens:,} tokens never gets through "
                f"{self.config.blocks:,} blocks of {self.config.block_size} tokens at {self.config.token_budget:,} "
                "tokens a step. Give the KV cache more memory, or raise --max-num-batched-tokens."
            )

    def _jump(self, until_s: float) -> None:
        """Only lengths move here. The step that follows takes and caches the blocks that the jump grew into."""
        running = self.scheduler.running
        if not (rooms := decode_room(self.scheduler, self._last_batch)):
            return
        steps = min(rooms)
        gains = [self._foreseen_gains(request, steps) for request in running]
        steps = min(map(bisect_right, gains, rooms)) - 1
        steps = self._run_decodes(islice(map(sum, zip(*gains, strict=True)), steps), until_s)
        for request, gained in zip(running, gains, strict=True):
            request.tokens += gained[steps]
            request.computed += gained[steps]
            self._output_tokens += gained[steps]
            if self.config.draft_tokens:
                request.verifier.skip(steps)
                self._draft_tokens += steps * self.config.draft_tokens
                for before, after in pairwise(gained[: steps + 1]):
                    self._steps_by_accepted[after - before - 1] += 1
        self.steps += steps

    def _foreseen_gains(self, request: EngineRequest, steps: int) -> Sequence[int]:
        """The tokens that a request will have gained after 0, 1, ... `steps` more steps."""
        if not self.config.draft_tokens:
            return range(steps + 1)
        return list(accumulate([1 + accepted for accepted in request.verifier.foresee(steps)], initial=0))

    def _run_decodes(self, growth: Iterable[int], until_s: float) -> int:
        """Run a step for each growth of the context, as long as they end before `until_s`, and say how many did."""
        requests, tokens = self._last_batch.decode_requests, self._last_batch.decode_tokens
        context = sum([request.computed for request in self.scheduler.running]) + tokens
        return self._launch((Batch(requests, tokens, context + grown) for grown in growth), until_s)

    def counters(self) -> dict[str, float]:
        """vLLM's counters as run.json names them. Those that have not moved are left out."""
        by_accepted = self._steps_by_accepted
        at_least = [sum(by_accepted[count:]) for count in range(len(by_accepted))]
        counts = {
            **self._counts,
            names.OUTPUT_TOKENS: self._output_tokens,
            names.PREEMPTIONS: self.scheduler.preemptions,
            names.DRAFTS: at_least[0],
            names.DRAFT_TOKENS: self._draft_tokens,
            names.ACCEPTED_TOKENS: sum(at_least[1:]),
            **{names.labelled(names.ACCEPTED_BY_POSITION, position=at): n for at, n in enumerate(at_least[1:])},
        }
        return {name: float(count) for name, count in counts.items() if count}
