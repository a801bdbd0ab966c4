"""From the queue into the batch. Nobody overtakes a request that does not fit, unless the queue is sorted by hits."""

from collections import deque
from enum import Enum, auto
from itertools import count, islice, takewhile
from typing import NamedTuple

from loadgen.sim.engine.cache.kv_cache import KVCacheManager
from loadgen.sim.engine.offload.connector import OffloadingConnector
from loadgen.sim.engine.request import BlockTable, EngineRequest, Scheduled
from loadgen.sim.engine.state_checkpoints import block_aligned_split
from loadgen.sim.engine.text_tree import TextLine


class _NotNow(Enum):
    BLOCKS_THE_QUEUE = auto()
    LETS_OTHERS_PASS = auto()  # it waits for the host, or for output from before its preemption


class Shortage(NamedTuple):
    """The head of the queue needed more blocks than were free. Until its cached blocks change, it needs as many."""

    request: EngineRequest
    blocks: int
    changes: int
    chunk_limits: tuple[int, int] | None  # the step's budget and longest chunk, unless its whole prompt was too long


class Admission:
    def __init__(
        self,
        cache: KVCacheManager,
        host: OffloadingConnector | None,
        running: list[EngineRequest],
        waiting: deque[EngineRequest],
    ) -> None:
        self.config = config = cache.config
        self._shortage: Shortage | None = None
        self._cache, self._host, self._running = cache, host, running
        self._waiting = waiting  # those that hold blocks for a load come first
        self._passed: list[EngineRequest] = []
        self._trusts_least = config.reserve_full_prompt and not host  # with a host, ended requests hold blocks too
        self._admission_numbers = count(1)
        self._loads_in_step = 0
        self._watermark = int(config.watermark * config.blocks)

    def put_back(self, request: EngineRequest) -> None:
        self._waiting.insert(self._loading(), request)

    def _loading(self) -> int:
        return sum(1 for _ in takewhile(lambda other: other.tables, self._waiting))

    def sortable(self) -> list[int]:
        """The places in the queue that cache-aware admission fills by hits. Preempted requests keep theirs."""
        if not self.config.cache_aware_window or len(self._waiting) < 2:
            return []
        first = self._loading()
        window = islice(self._waiting, first, first + self.config.cache_aware_window)
        places = [place for place, request in enumerate(window, first) if not request.num_preemptions]
        return places if len(places) > 1 else []

    def moves_by_hits(self) -> list[tuple[int, EngineRequest]]:
        """Those that would take another place now."""
        if not (places := self.sortable()) or self._cache.pool.usage < self.config.cache_aware_threshold:
            return []
        requests = sorted([self._waiting[place] for place in places], key=self._cache.cached_tokens, reverse=True)
        return [each for each in zip(places, requests, strict=True) if self._waiting[each[0]] is not each[1]]

    def is_shut(self, budget: int, longest_chunk: int, decodes: int | None) -> bool:
        """Whether it is known without a lookup that nobody gets in."""
        if not self._waiting or budget <= 0 or len(self._running) >= self.config.max_num_seqs:
            return True
        if (head := self._head()) is None:
            return True
        if head.num_in_flight_tokens:
            return False
        if self._trusts_least and self._cache.least_blocks(head) > self._cache.pool.free:
            self._shortage = None
            return True
        if not self._shortage:
            return False
        request, blocks, changes, chunk_limits = self._shortage
        if request is not head or blocks <= self._cache.pool.free or changes != self._changes(request):
            return False
        return not chunk_limits or (chunk_limits == (budget, longest_chunk) and decodes == len(self._running))

    def _head(self) -> EngineRequest | None:
        """The first that is not known to be waiting for the host."""
        for request in self._waiting:
            if not (self._host and self._awaits_host(request, self._host)):
                return request
        return None

    def _awaits_host(self, request: EngineRequest, host: OffloadingConnector) -> bool:
        if request.tables:
            return host.awaits_load(request)
        return request.is_deferred and request.deferred_at == request.content.changes() + host.changes_to(request)

    def lines_that_matter(self) -> list[TextLine]:
        """While the queue is shut: those from which an eviction could open it.

        That never helps a request that needs a block for each of its tokens, unless it then has to wait for a copy.
        """
        shortage, lines = self._shortage, []
        may_wait = self._host is not None and self._host.is_copying
        if may_wait or (shortage and (shortage.chunk_limits or len(self.config.groups) > 1)):
            head = self._head()
            for request in self._waiting:
                if not request.tables:
                    lines += request.content.lines
                if request is head:
                    break
        return lines

    def _changes(self, request: EngineRequest) -> int:
        return self._cache.changes + request.content.changes() + (self._host.changes if self._host else 0)

    def admit(self, budget: int, longest_chunk: int, decodes: int | None, defers_prefills: bool) -> list[Scheduled]:
        """`decodes` is how many requests the step holds already, or None if one of them is in its prefill."""
        plan: list[Scheduled] = []
        self._loads_in_step = 0
        if self.config.cache_aware_window and not defers_prefills:
            for place, request in self.moves_by_hits():
                self._waiting[place] = request
        while not self.is_shut(budget, longest_chunk, decodes):
            self._shortage = None
            work = self._try(self._waiting[0], budget, longest_chunk, decodes, defers_prefills)
            if work is _NotNow.BLOCKS_THE_QUEUE:
                break
            request = self._waiting.popleft()
            request.is_deferred = work is _NotNow.LETS_OTHERS_PASS
            if work is _NotNow.LETS_OTHERS_PASS:
                self._passed.append(request)
                continue
            request.admission_number = next(self._admission_numbers)
            self._running.append(request)
            plan.append(work)
            budget -= work[1] + self.config.draft_slots
        if self._passed:
            self._passed.sort(key=lambda request: not request.tables)
            self._waiting.extendleft(reversed(self._passed))
            self._passed.clear()
        return plan

    def _try(
        self, request: EngineRequest, budget: int, longest_chunk: int, decodes: int | None, defers_prefills: bool
    ) -> Scheduled | _NotNow:
        config, cache = self.config, self._cache
        if self._host and self._awaits_host(request, self._host):
            return _NotNow.LETS_OTHERS_PASS
        if request.num_in_flight_tokens or not (found := self._find(request)):
            return _NotNow.LETS_OTHERS_PASS
        tables, hit, start = found
        if self._has_enough_loads() if hit < start else defers_prefills and start < request.num_tokens - 1:
            return _NotNow.BLOCKS_THE_QUEUE
        spare = self._watermark if self._running else 0
        # The blocks for all of its tokens must be free. They are not reserved, and its future output is ignored:
        # this is why preemption happens at all.
        needed = spare + cache.blocks_to_allocate(tables, start, request.num_tokens, 0, whole_prompt=True)
        if config.reserve_full_prompt and needed > cache.pool.free:
            self._shortage = Shortage(request, needed, self._changes(request), None)
            return _NotNow.BLOCKS_THE_QUEUE

        if hit < start:
            tokens, drafts, needed = (
                0,
                0,
                spare + cache.blocks_to_allocate(tables, start, start, 0) + self._reserved_blocks(),
            )
        else:
            drafts = self._padding(request, start) if decodes or (decodes == 0 and start) else 0
            tokens = self._first_chunk(request, start, drafts, budget, longest_chunk)
            needed = spare + cache.blocks_to_allocate(tables, start, start + tokens, config.lookahead_tokens)
        if (hit == start and tokens <= 0) or (hit and cache.states and any(table.defers_hit() for table in tables)):
            return _NotNow.BLOCKS_THE_QUEUE
        if needed > cache.pool.free:
            if decodes == len(self._running):
                self._shortage = Shortage(request, needed, self._changes(request), (budget, longest_chunk))
            return _NotNow.BLOCKS_THE_QUEUE

        was_loaded, request.num_computed_tokens = bool(request.tables), start
        if not was_loaded:
            cache.add_computed_blocks(request, tables)
        if not (was_loaded or request.num_preemptions):  # so work that is done again after a preemption is invisible
            request.cached_tokens, request.host_tokens = start, start - hit
        if self._host and hit < start:
            cache.reserve(request, start, 0)
            self._host.load(request, hit)
            self._loads_in_step += 1
            return _NotNow.LETS_OTHERS_PASS
        cache.allocate_slots(request, start + tokens)
        is_prefill_chunk = start + tokens < request.num_tokens
        request.is_prefill_chunk = is_prefill_chunk or was_loaded
        return request, tokens, drafts if tokens > 1 else 0, is_prefill_chunk

    def _find(self, request: EngineRequest) -> tuple[list[BlockTable], int, int] | None:
        """Its tables, the tokens that the GPU has, and those that it has once the host's are loaded; or not yet."""
        cache, host = self._cache, self._host
        if host and request.tables:
            return (
                (request.tables, request.num_computed_tokens, request.num_computed_tokens)
                if host.take_delivery(request)
                else None
            )
        hit, found = cache.get_computed_blocks(request)
        start = hit
        if host:
            whole_blocks = hit - hit % self.config.alignment
            if (on_host := host.lookup(request, whole_blocks)) is None:
                request.deferred_at = request.content.changes() + host.changes_to(request)
                return None
            if on_host > hit:
                hit, start = whole_blocks, on_host
        return cache.tables(request, found, hit, start), hit, start

    def _has_enough_loads(self) -> bool:
        loads = sum(1 for request in self._passed if request.tables)
        return loads == self.config.max_loads or self._loads_in_step == self.config.max_loads_per_step

    def _reserved_blocks(self) -> int:
        """A load must leave enough for every prefill and load under way to finish: it cannot be preempted."""
        config = self.config
        verified = config.draft_tokens and 1 + config.draft_tokens + config.lookahead_tokens
        under_way = [request for request in self._running if request.is_prefill_chunk] + self._passed
        return self._cache.attention_blocks(verified) + sum(
            table.blocks_to_allocate(
                request.num_computed_tokens, request.num_tokens, request.num_tokens + verified, whole_prompt=True
            )
            for request in under_way
            for table in request.tables
        )

    def _padding(self, request: EngineRequest, start: int) -> int:
        """A request with one token to compute gets blank drafts, so that a batch of decodes keeps its CUDA graph."""
        drafts = 0 if self.config.drafts_by_batch else self.config.draft_tokens
        return (
            drafts if request.num_tokens - start == 1 and request.num_tokens + drafts < self.config.max_model_len else 0
        )

    def _first_chunk(self, request: EngineRequest, start: int, drafts: int, budget: int, longest_chunk: int) -> int:
        wanted = 1 + drafts if drafts else min(request.num_tokens - start, longest_chunk)
        if wanted > budget and (drafts or not self.config.chunked_prefill):
            return 0
        tokens = min(wanted, budget)
        if self._cache.states and self.config.prefix_caching:
            tokens = block_aligned_split(self.config, request, start, start + tokens) - start
        return 1 if drafts and 0 < tokens < wanted else tokens  # padding is all or nothing
