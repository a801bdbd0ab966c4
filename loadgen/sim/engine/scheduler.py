"""vLLM's scheduler, a function for each rule.

It knows no prefill phase and no decode phase. Each request has some tokens whose KV is not computed yet, and a step
hands out its token budget to let them catch up: first the running requests, oldest first, then the waiting ones.
"""

from collections import deque

from loadgen.sim.engine.admission import Admission
from loadgen.sim.engine.block_pool import NEVER
from loadgen.sim.engine.cache.kv_cache import KVCacheManager
from loadgen.sim.engine.config import EngineConfig
from loadgen.sim.engine.offload.connector import OffloadingConnector
from loadgen.sim.engine.request import EngineRequest, Scheduled
from loadgen.sim.engine.state_checkpoints import block_aligned_split


class Scheduler:
    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self.cache = KVCacheManager(config)
        self.host = OffloadingConnector(config, config.host, self.cache) if config.host else None
        self.running: list[EngineRequest] = []
        self.active: list[EngineRequest] = []  # the running requests that `SteadyDecodes` does not move on
        self.waiting: deque[EngineRequest] = deque()
        self.admission = Admission(self.cache, self.host, self.running, self.waiting)
        self.preemptions = 0
        self.capacity_bound = False  # the last step that could admit a prefill left a backlog
        self._cuts_for_states = config.prefix_caching and config.state_groups > 0
        self._takes_back_drafts = config.rules.takes_back_drafts_past_the_end
        self._budget = 0
        self._last_prefill_step = -config.prefill_interval

    def add(self, request: EngineRequest) -> None:
        self.waiting.append(request)
        if self.host:
            self.host.add(request)

    def schedule(self) -> list[Scheduled]:
        """Plan one step for the active and the waiting. In a step that had to preempt, nobody is admitted."""
        steady, preemptions = len(self.running) - len(self.active), self.preemptions
        if self.host and not (self.active or self.waiting or self.capacity_bound):  # only the host has business
            self.cache.executed_steps += steady > 0
            self.host.store([])
            return []
        self.cache.new_step_starts()
        self._budget = self.budget_beside(steady)
        longest_chunk = self.longest_chunk()
        defers_prefills = self.config.prefill_interval > 1 and self._defers_prefills()
        plan = self._continue_running(longest_chunk, defers_prefills)
        if self.cache.pool.expects_moves:
            self.cache.pool.make_moves_before(NEVER)
        continued = len(plan)
        if self.waiting and self.preemptions == preemptions:
            decodes: int | None = continued + steady
            for work in plan:
                if work[0].is_prefill_chunk:
                    decodes = None
            for work in self.admission.admit(self._budget, longest_chunk, decodes, defers_prefills):
                self.active.append(work[0])
                plan.append(work)
        if plan or steady:
            self.cache.executed_steps += 1
        if self.config.prefill_interval > 1:
            self._note_prefills(plan, continued, tried_queue=self.preemptions == preemptions and not defers_prefills)
        self.cache.end_step()
        self._update_after_schedule(plan)
        if self.host:
            self.host.store(plan)
        return plan

    def budget_beside(self, decodes: int) -> int:
        """The most tokens that the next request may have."""
        config = self.config
        budget = config.token_budget - config.draft_slots - decodes * (1 + config.draft_tokens + config.draft_slots)
        return budget if budget > 0 else 0

    def _defers_prefills(self) -> bool:
        """Prefills wait for their turn while anyone decodes, unless the last turn left requests in the queue."""
        config, steps = self.config, self.cache.executed_steps
        if config.rules.prefill_interval_from_last_prefill:
            is_turn = steps + 1 - self._last_prefill_step >= config.prefill_interval
        else:
            is_turn = steps % config.prefill_interval == 0
        return not (is_turn or self.capacity_bound or all(request.is_prefill_chunk for request in self.running))

    def _note_prefills(self, plan: list[Scheduled], continued: int, *, tried_queue: bool) -> None:
        for place, (request, _, _, _) in enumerate(plan):
            if request.is_prefill_chunk if place < continued else request.num_computed_tokens < request.num_tokens - 1:
                self._last_prefill_step = self.cache.executed_steps
        if tried_queue:
            self.capacity_bound = self.has_backlog()

    def has_backlog(self) -> bool:
        return not all(request.is_deferred for request in self.waiting)

    def longest_chunk(self) -> int:
        """The long-prefill threshold applies only while there is another request to starve."""
        config = self.config
        if not config.long_prefill_threshold or (requests := len(self.running) + len(self.waiting)) < 2:
            return config.max_model_len
        fair_share = config.token_budget // requests if config.adaptive_long_prefill else 0
        return max(config.long_prefill_threshold, fair_share)

    def _continue_running(self, longest_chunk: int, defers_prefills: bool) -> list[Scheduled]:
        """In order of admission, so a long prefill can starve the decodes behind it."""
        plan: list[Scheduled] = []
        for request in self.active:  # preemption shortens the list from its end
            tokens = self._next_tokens(request, longest_chunk)
            if tokens <= 0 or (defers_prefills and request.is_prefill_chunk):
                continue
            end = request.num_computed_tokens + tokens
            is_due = (
                end > request.room
                or request.num_tokens >= request.cache_at
                or request.num_computed_tokens - request.num_in_flight_tokens >= request.free_at
            )
            if is_due and not self._grow_or_preempt(request, end):
                break
            drafts = end - request.num_tokens - request.num_output_placeholders
            plan.append((request, tokens, drafts if drafts > 0 else 0, drafts < 0))
            self._budget -= tokens + self.config.draft_slots
        return plan

    def _next_tokens(self, request: EngineRequest, longest_chunk: int) -> int:
        """All that is not computed yet, drafts included, as far as the budget and the context allow."""
        start, placeholders = request.num_computed_tokens, request.num_output_placeholders
        if placeholders and start + 1 + request.num_output_placeholder_steps - placeholders >= request.limit:
            return 0  # the steps in flight reach max_tokens even if every draft fails
        tokens = request.num_tokens + placeholders + request.num_spec_tokens - start
        in_context = self.config.max_model_len - 1 - start
        if tokens > self._budget or tokens > longest_chunk or tokens > in_context:  # rare, and `min` is slow
            tokens = max(0, min(self._budget, longest_chunk, in_context))
        if request.is_prefill_chunk and self._cuts_for_states:
            return block_aligned_split(self.config, request, start, start + tokens) - start
        return tokens

    def _grow_or_preempt(self, request: EngineRequest, end: int) -> bool:
        """While blocks run short the newest request gives way, even if it is the one that asks."""
        if self.cache.pool.expects_moves:
            self.cache.pool.make_moves_before(request.admission_number)
        while not self.cache.allocate_slots(request, end):
            newest = self.running[-1]
            if self.cache.defers_frees and newest.num_in_flight_tokens:
                return False  # its blocks would come too late
            self._preempt(newest)
            if newest is request:
                return False
        return True

    def _preempt(self, request: EngineRequest) -> None:
        """It keeps its output and its place at the front, but has to compute again whatever is evicted meanwhile."""
        del self.running[-1], self.active[-1]
        self.cache.free(request)
        request.admission_number = request.num_computed_tokens = request.num_output_placeholders = (
            request.num_output_placeholder_steps
        ) = request.num_spec_tokens = 0
        request.num_preemptions += 1
        self.preemptions += 1
        self.admission.put_back(request)

    def _update_after_schedule(self, plan: list[Scheduled]) -> None:
        """At once, so that async scheduling can plan the next step meanwhile. It assumes that every draft passes."""
        config = self.config
        depth = config.drafts_by_batch[len(plan)] if config.drafts_by_batch else config.draft_tokens
        for request, tokens, drafts, is_prefill_chunk in plan:
            request.num_computed_tokens += tokens
            request.num_in_flight_tokens += tokens
            request.is_prefill_chunk = is_prefill_chunk
            if not is_prefill_chunk:
                request.num_spec_tokens = depth
                if config.async_scheduling:
                    request.num_output_placeholders += 1 + drafts
                    request.num_output_placeholder_steps += 1

    def update_from_output(self, request: EngineRequest, drafts: int, accepted: int) -> None:
        """Take back the drafts that failed. A request that was preempted meanwhile still gets its tokens."""
        request.num_tokens += 1 + accepted
        if request.num_tokens > request.stop:
            if self._takes_back_drafts:
                accepted -= request.num_tokens - request.stop
            request.num_tokens = request.stop
        if request.admission_number:
            request.num_computed_tokens -= drafts - accepted
            if self.config.async_scheduling:
                request.num_output_placeholders -= 1 + drafts
                request.num_output_placeholder_steps -= 1
            if request.num_tokens > request.cache_at and self.config.caches_on_output:
                self.cache.cache_blocks(request, request.num_tokens - 1)

    def remove(self, request: EngineRequest) -> None:
        if request.admission_number:
            self.running.remove(request)
            self.active.remove(request)
        else:
            self.waiting.remove(request)
        if self.host:
            self.host.finish(request)
            self.cache.remove_skipped_blocks(request)
        self.cache.free(request)
        request.content.close()
        request.admission_number, request.finished = 0, True
