"""vLLM's KV cache: what a request finds in all the groups together, what it needs, and what it leaves behind."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from operator import itemgetter

from loadgen.sim.engine.block_pool import NEVER, BlockPool
from loadgen.sim.engine.cache.attention import (
    ChunkedLocalAttentionManager,
    DFlashSlidingWindowManager,
    FullAttentionManager,
    SlidingWindowManager,
)
from loadgen.sim.engine.cache.mamba import MambaManager
from loadgen.sim.engine.cache.manager import Found, Retained, SingleTypeManager
from loadgen.sim.engine.config import EngineConfig
from loadgen.sim.engine.groups import ChunkedGroup, DraftWindowGroup, FullGroup, StateGroup, WindowGroup, ceil_div
from loadgen.sim.engine.request import BlockTable, EngineRequest
from loadgen.sim.engine.text_tree import TextTree

_MANAGERS: dict[type, Callable[[EngineConfig, range, BlockPool], SingleTypeManager]] = {
    FullGroup: FullAttentionManager,
    WindowGroup: SlidingWindowManager,
    DraftWindowGroup: DFlashSlidingWindowManager,
    ChunkedGroup: ChunkedLocalAttentionManager,
    StateGroup: MambaManager,
}


class KVCacheManager:
    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self.pool = BlockPool(config.blocks)
        self.tree = TextTree(config.hash_lookahead)
        self.managers = list(_managers(config, self.pool))
        self.states = [manager for manager in self.managers if isinstance(manager, MambaManager)]
        self.changes = 0  # goes up whenever a request takes up or leaves its blocks
        # A load could write over a block that the step in flight still uses, so vLLM frees it after that step.
        self.defers_frees = bool(config.host) and config.async_scheduling
        self.deferred_frees: deque[tuple[int, Callable[[], None]]] = deque()  # each with the step that it waits for
        self.executed_steps = 0  # those that were not empty, with the ones in flight
        self._tracking = self.managers if config.hits_inside_blocks else [*self.states]
        self._least_state_blocks = sum([(1 + manager.scratch_blocks) * len(manager.numbers) for manager in self.states])
        self._full_sizes = [group.block_size for group in config.groups if isinstance(group, FullGroup)]
        self._asked = sorted(enumerate(self.managers), key=lambda each: not isinstance(each[1], FullAttentionManager))

    def new_step_starts(self) -> None:
        for manager in self._tracking:
            manager.new_step_starts()

    def end_step(self) -> None:
        """Let go of the blocks that the step copies, and then of those into which it exports."""
        for manager in self._tracking:
            if manager.copying:
                self._release_after_step(manager.copying)
                manager.copying = []
        for manager in self._tracking:
            if manager.exporting:
                self._release_after_step(manager.exporting)
                manager.exporting = []

    def _release_after_step(self, retained: Retained) -> None:
        retained.sort(key=itemgetter(0))
        if self.defers_frees:
            self.deferred_frees.append((self.executed_steps, partial(self._release_retained, retained)))
        else:
            self._release_retained(retained)

    def _release_retained(self, retained: Retained) -> None:
        self.changes += 1
        for _, run, holder in retained:
            self.pool.free_blocks((run,), holder)

    def steps_have_run(self, steps: int) -> None:
        while self.deferred_frees and self.deferred_frees[0][0] <= steps:
            self.deferred_frees.popleft()[1]()

    # Lookup

    def get_computed_blocks(self, request: EngineRequest) -> tuple[int, list[Found]]:
        """The longest prefix that every kind can resume from. The last token is always computed, for its logits."""
        if not self.config.prefix_caching:
            request.shared_prefix_boundary = 0
            return 0, [[[] for _ in manager.numbers] for manager in self.managers]
        if len(self.config.groups) > 1:
            return self._common_hit(request)
        tokens, found = self.managers[0].find_longest_cache_hit(
            request.content, request.num_tokens - 1, drop=self.managers[0].drops
        )
        return tokens, [found]

    def cached_tokens(self, request: EngineRequest) -> int:
        """The hit of a waiting request, which is looked up again only once a block of its text has changed."""
        if (changes := request.content.changes()) != request.known_hit[0]:
            request.known_hit = changes, self.get_computed_blocks(request)[0]
        return request.known_hit[1]

    def _common_hit(self, request: EngineRequest) -> tuple[int, list[Found]]:
        """Each kind shortens the hit until none does. Where one reached further, the request has its junction."""
        found: list[Found] = [[] for _ in self.managers]
        tokens, furthest, dropped = request.num_tokens - 1, 0, set()
        hashed = request.num_tokens - request.num_tokens % self.config.hash_unit
        once = len(self.managers) == 2 and isinstance(self._asked[0][1], FullAttentionManager)
        while True:
            before = tokens
            for place, manager in self._asked:
                if found[place] and isinstance(manager, FullAttentionManager):
                    continue
                drop = manager.drops and place not in dropped
                most = min(tokens + manager.proof, hashed) if drop else tokens
                reach, found[place] = manager.hit_for(request, most, drop=drop)
                if drop:
                    dropped.add(place)
                elif reach < tokens:
                    dropped.clear()
                tokens, furthest = reach, max(furthest, reach)
            if once or tokens >= before:
                request.shared_prefix_boundary = furthest if furthest > tokens else 0
                return tokens, found

    def tables(self, request: EngineRequest, found: list[Found], hit: int, start: int) -> list[BlockTable]:
        return [manager.table(request, runs, hit, start) for manager, runs in zip(self.managers, found, strict=True)]

    # Allocation

    def blocks_to_allocate(
        self, tables: list[BlockTable], start: int, end: int, lookahead: int, *, whole_prompt: bool = False
    ) -> int:
        """What it takes from the free blocks to compute up to `end`. Idle blocks that were hit count too."""
        reach, needed = min(end + lookahead, self.config.max_model_len), 0
        for table in tables:
            needed += table.idle + table.blocks_to_allocate(start, end, reach, whole_prompt=whole_prompt)
        return needed

    def least_blocks(self, request: EngineRequest) -> int:
        """What its whole prompt takes whatever it hits, since only blocks that others hold are already paid for."""
        shared, blocks = request.content.most_shared(), self._least_state_blocks
        for size in self._full_sizes:
            blocks -= -request.num_tokens // size + shared // size
        return blocks

    def attention_blocks(self, tokens: int) -> int:
        return sum(
            ceil_div(tokens, manager.size) * len(manager.numbers)
            for manager in self.managers
            if manager not in self.states
        )

    def add_computed_blocks(self, request: EngineRequest, tables: list[BlockTable]) -> None:
        for table in tables:
            table.add_computed_blocks()
            table.idle = 0
        request.tables, request.room = tables, 0
        self.changes += 1

    def allocate_slots(self, request: EngineRequest, end: int) -> bool:
        """Give a request the blocks to compute up to `end`, if there are enough, and cache them at once."""
        if request.num_computed_tokens - request.num_in_flight_tokens >= request.free_at:
            self.remove_skipped_blocks(request)
        if not self.reserve(request, end, self.config.lookahead_tokens):
            return False
        self.cache_blocks(request, end if end < request.num_tokens else request.num_tokens)  # never drafts
        return True

    def reserve(self, request: EngineRequest, end: int, lookahead: int) -> bool:
        if end <= request.room:
            return True
        start, reach, needed = request.num_computed_tokens, min(end + lookahead, self.config.max_model_len), 0
        for table in request.tables:
            if end > table.room:
                needed += table.blocks_to_allocate(start, end, reach, whole_prompt=False)
        if needed > self.pool.free:
            return False
        self.pool.get_new_blocks(needed)
        for table in request.tables:
            if end > table.room:
                table.allocate_new_blocks(start, end, reach)
        return True

    def cache_blocks(self, request: EngineRequest, tokens: int) -> None:
        """Let lookups find the request's first `tokens` tokens, and note when it next has anything to do here."""
        room = free_at = cache_at = NEVER
        for table in request.tables:
            if self.config.prefix_caching:
                if tokens >= table.cache_at:
                    table.cache_blocks(request, tokens, request.num_tokens - self.config.hash_lookahead)
                if table.cache_at < cache_at:
                    cache_at = table.cache_at
            if table.room < room:
                room = table.room
            if table.free_at < free_at:
                free_at = table.free_at
        request.room, request.free_at, request.cache_at = room, free_at, cache_at

    def remove_skipped_blocks(self, request: EngineRequest) -> None:
        done = request.num_computed_tokens - request.num_in_flight_tokens
        for table in request.tables:
            if done >= table.free_at:
                table.remove_skipped_blocks(done)

    def free(self, request: EngineRequest) -> None:
        """Group by group. Whatever is cached stays so until it is evicted."""
        tables, request.tables = request.tables, []
        for table in tables:
            table.cache_blocks_on_free(request)
        for manager in self.states if not tables and request.num_tokens == request.stop else ():
            manager.note_finished(request, 0, 0)  # it was preempted while its last step was in flight
        if self.defers_frees and request.num_in_flight_tokens:
            release = partial(self._release, tables[::-1], last_group_first=True)
            self.deferred_frees.append((self.executed_steps, release))
            self.changes += 1  # the watermark goes with the last running request
        else:
            self._release(tables, last_group_first=False)

    def _release(self, tables: list[BlockTable], *, last_group_first: bool) -> None:
        self.changes += 1
        for table in tables:
            table.free(last_group_first=last_group_first)


def _managers(config: EngineConfig, pool: BlockPool) -> Iterator[SingleTypeManager]:
    first = 0
    for group, alike in groupby(replace(group, holds_drafter=False) for group in config.groups):
        numbers = range(first, first := first + len(list(alike)))
        yield _MANAGERS[type(group)](config, numbers, pool)
