"""vLLM 0.32's scheduler, a function for each rule.

It knows no prefill phase and no decode phase. Each request has some tokens whose KV is not computed yet, and a step
hands out its token budget to let them catch up: first the running requests, oldest first, then the waiting ones.
"""

from collections import deque

from msgspec import Struct

from loadgen.sim.engine.config import EngineConfig
from loadgen.sim.engine.kv_cache import Hit, KVCache
from loadgen.sim.engine.request import EngineRequest
from loadgen.sim.engine.state_checkpoints import chunk_end

Work = tuple[EngineRequest, int, int]  # so many tokens of a request, of which so many are drafts


class Refusal(Struct, frozen=True):
    """The head of the queue was turned away for a reason that lasts until a seat or a block is freed."""

    request: EngineRequest
    running: int
    free_blocks: int


class Scheduler:
    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self.cache = KVCache(config)
        self.running: list[EngineRequest] = []
        self.waiting: deque[EngineRequest] = deque()
        self.preemptions = 0
        self.refusal: Refusal | None = None
        self._cuts_for_states = config.prefix_caching and config.state_groups > 0
        self._budget = 0

    def schedule(self) -> list[Work]:
        """Plan one step. In a step that had to preempt, nobody is admitted."""
        self.cache.begin_step()
        self._budget, self.refusal, preemptions = self.config.token_budget, None, self.preemptions
        longest_chunk = self._longest_chunk()
        plan = self._continue_running(longest_chunk)
        if self.waiting and self.preemptions == preemptions:
            self._admit_waiting(plan, longest_chunk)
        self.cache.end_step()
        self._count_as_computed(plan)
        return plan

    def _longest_chunk(self) -> int:
        """The long-prefill threshold applies only while there is another request to starve."""
        config, requests = self.config, len(self.running) + len(self.waiting)
        if not config.long_prefill_threshold or requests < 2:
            return config.max_model_len
        fair_share = config.token_budget // requests if config.adaptive_long_prefill else 0
        return max(config.long_prefill_threshold, fair_share)

    # Running requests

    def _continue_running(self, longest_chunk: int) -> list[Work]:
        """In order of admission, so a long prefill can starve the decodes behind it."""
        plan: list[Work] = []
        for request in self.running:  # preemption shortens the list from its end
            tokens = self._next_tokens(request, longest_chunk)
            if tokens <= 0:
                continue
            end = request.computed + tokens
            if end > request.quiet_until and not self._grow_or_preempt(request, end):
                break
            drafts = end - request.tokens - request.promised
            plan.append((request, tokens, drafts if drafts > 0 else 0))
            self._budget -= tokens
        return plan

    def _next_tokens(self, request: EngineRequest, longest_chunk: int) -> int:
        """All that is not computed yet, drafts included, as far as the budget and the context allow."""
        start, promised = request.computed, request.promised
        if promised and start + 2 - promised >= request.limit:
            return 0  # the step in flight reaches max_tokens even if every draft fails
        tokens = request.tokens + promised + request.drafts - start
        in_context = self.config.max_model_len - 1 - start
        if tokens > self._budget or tokens > longest_chunk or tokens > in_context:  # rare, and `min` is slow
            tokens = min(self._budget, longest_chunk, in_context)
        if request.mid_prefill and self._cuts_for_states:
            return chunk_end(self.config, request, start, start + tokens) - start
        return tokens

    def _grow_or_preempt(self, request: EngineRequest, end: int) -> bool:
        """While blocks run short the newest request gives way, even if it is the one that asks."""
        while not self.cache.grow(request, end):
            newest = self.running.pop()
            self._preempt(newest)
            if newest is request:
                return False
        return True

    def _preempt(self, request: EngineRequest) -> None:
        """It keeps its output and its place at the front, but has to compute again whatever is evicted meanwhile."""
        self.cache.release(request)
        request.running = False
        request.computed = request.promised = request.drafts = 0
        request.preemptions += 1
        self.preemptions += 1
        self.waiting.appendleft(request)

    # Waiting requests

    def _admit_waiting(self, plan: list[Work], longest_chunk: int) -> None:
        """First come, first served: nobody overtakes a request that does not fit."""
        only_decodes = not any(request.mid_prefill for request, _, _ in plan)
        joins_decodes = only_decodes and bool(plan)
        while self.waiting and self._budget:
            request = self.waiting[0]
            hit = self._find_room(request)
            if hit is None:
                self.refusal = Refusal(request, len(self.running), self.cache.pool.free)
                return
            drafts = self._padding(request, hit) if joins_decodes or (only_decodes and hit.tokens) else 0
            tokens = self._first_chunk(request, hit, drafts, longest_chunk)
            if tokens <= 0 or self.cache.must_wait(hit):
                return
            if not self._fits(hit, hit.tokens + tokens, self.config.lookahead_tokens):
                return
            self._admit(self.waiting.popleft(), hit, tokens)
            plan.append((request, tokens, drafts if tokens > 1 else 0))

    def _find_room(self, request: EngineRequest) -> Hit | None:
        """A request needs a seat, and free blocks for all the tokens that it has now.

        Those blocks are not reserved, and its future output is ignored: this is why preemption happens at all.
        """
        if len(self.running) >= self.config.max_num_seqs:
            return None
        hit = self.cache.lookup(request)
        request.junction = hit.junction
        return None if self.config.reserve_full_prompt and not self._fits(hit, request.tokens, 0) else hit

    def _fits(self, hit: Hit, end: int, lookahead: int) -> bool:
        watermark = int(self.config.watermark * self.config.blocks) if self.running else 0
        return self.cache.blocks_to_admit(hit, end, lookahead) + watermark <= self.cache.pool.free

    def _padding(self, request: EngineRequest, hit: Hit) -> int:
        """A request with one token to compute gets blank drafts, so that a batch of decodes keeps its CUDA graph."""
        drafts = self.config.draft_tokens
        return drafts if request.tokens - hit.tokens == 1 and request.tokens + drafts < self.config.max_model_len else 0

    def _first_chunk(self, request: EngineRequest, hit: Hit, drafts: int, longest_chunk: int) -> int:
        wanted = 1 + drafts if drafts else min(request.tokens - hit.tokens, longest_chunk)
        if wanted > self._budget and (drafts or not self.config.chunked_prefill):
            return 0
        tokens = min(wanted, self._budget)
        if self._cuts_for_states:
            tokens = chunk_end(self.config, request, hit.tokens, hit.tokens + tokens) - hit.tokens
        return 1 if drafts and 0 < tokens < wanted else tokens  # padding is all or nothing

    def _admit(self, request: EngineRequest, hit: Hit, tokens: int) -> None:
        self.cache.admit(request, hit, hit.tokens + tokens)
        request.running, request.computed = True, hit.tokens
        self.running.append(request)
        self._budget -= tokens

    # After the plan

    def _count_as_computed(self, plan: list[Work]) -> None:
        """At once, so that async scheduling can plan the next step meanwhile. It assumes that every draft passes."""
        config = self.config
        for request, tokens, drafts in plan:
            request.computed += tokens
            request.in_flight += tokens
            request.mid_prefill = request.computed < request.tokens + request.promised
            if not request.mid_prefill:
                request.drafts = config.draft_tokens
                if config.async_scheduling:
                    request.promised += 1 + drafts

    def add_output(self, request: EngineRequest, drafts: int, accepted: int) -> None:
        """Take back the drafts that failed. A request that was preempted meanwhile still gets its tokens."""
        request.tokens += 1 + accepted
        if request.tokens > request.stop:
            request.tokens = request.stop
        if request.running:
            request.computed -= drafts - accepted
            if self.config.async_scheduling:
                request.promised -= 1 + drafts
                if request.tokens > request.quiet_until:
                    self.cache.cache(request, request.tokens - 1)

    def remove(self, request: EngineRequest) -> None:
        if request.running:
            self.running.remove(request)
            self.cache.release(request)
        else:
            self.waiting.remove(request)
        request.running, request.finished = False, True
