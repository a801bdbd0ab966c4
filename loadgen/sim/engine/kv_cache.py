"""vLLM's KV cache: what a request finds there, what it needs from the pool, and what it leaves behind."""

from operator import itemgetter

from msgspec import Struct

from loadgen.sim.engine.block_pool import BlockPool, BlockRun, idle_blocks
from loadgen.sim.engine.block_tables import AttentionTable, StateTable
from loadgen.sim.engine.config import EngineConfig
from loadgen.sim.engine.prefix_index import Content, PrefixIndex
from loadgen.sim.engine.request import EngineRequest
from loadgen.sim.engine.state_checkpoints import is_prompt_checkpoint, keeps_state, match_unit


class Hit(Struct, frozen=True):
    tokens: int
    attention: list[list[BlockRun]]  # a row for each group
    states: list[BlockRun]  # one for each group, or none
    junction: int = 0


class KVCache:
    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self.pool = BlockPool(config.blocks)
        self._size = config.block_size
        self._unit = match_unit(config)
        self._slot_size = config.block_size if config.prefix_caching else config.max_model_len
        self._attention = [PrefixIndex(self._size) for _ in range(config.attention_groups)]
        self._states = [PrefixIndex(self._size) for _ in range(config.state_groups)]
        self._unwritten: set[tuple[int, int]] = set()  # states cached in this step, which has yet to compute them
        self._copying: list[
            tuple[int, BlockRun]
        ] = []  # held until this step has copied them, each with its group's place

    def begin_step(self) -> None:
        self._unwritten.clear()

    def end_step(self) -> None:
        if self._copying:
            self.pool.release(run for _, run in sorted(self._copying, key=itemgetter(0)))
            self._copying.clear()

    # Lookup

    def lookup(self, request: EngineRequest) -> Hit:
        """The longest cached prefix: as far as attention reaches, and then back to a state that every group has."""
        if not self.config.prefix_caching:
            return Hit(0, [[] for _ in self._attention], [])
        reach, rows = self._attention_hit(request)
        tokens, states = _longest_mark(self._states, request.content, 0, reach) if self._states else (reach, [])
        rows = [
            _first_blocks(index, row, self._blocks(tokens)) for index, row in zip(self._attention, rows, strict=True)
        ]
        return Hit(tokens, rows, states, junction=reach if reach > tokens else 0)

    def _attention_hit(self, request: EngineRequest) -> tuple[int, list[list[BlockRun]]]:
        """The last token is always computed, for its logits. A drafter also drops the last unit that matches."""
        drop = self.config.block_drop
        most = request.tokens if drop and self._states else request.tokens - 1
        rows = [index.leading_blocks(request.content, most // self._size) for index in self._attention]
        blocks = min(row[-1].end if row else 0 for row in rows)
        reach = blocks * self._size
        if self._unit < self._size:
            tail, runs = _longest_mark(self._attention, request.content, reach, min(reach + self._size - 1, most))
            if tail:
                groups = zip(self._attention, rows, runs, strict=True)
                reach, rows = tail, [[*_first_blocks(index, row, blocks), run] for index, row, run in groups]
        return max(reach - self._unit, 0) if drop else reach, rows

    def must_wait(self, hit: Hit) -> bool:
        """A state cannot be read in the step that writes it."""
        return bool(hit.states) and hit.states[0].marks[0] in self._unwritten

    # Allocation

    def blocks_to_admit(self, hit: Hit, end: int, lookahead: int) -> int:
        """What a new request takes from the free blocks to compute up to `end`. Idle blocks that it hits count too."""
        in_part = hit.tokens % self._size > 0
        attention = self._blocks(min(end + lookahead, self.config.max_model_len)) - self._blocks(hit.tokens) + in_part
        states = (self._slot(end) > self._slot(hit.tokens)) + in_part + self.config.draft_tokens
        idle = sum(map(idle_blocks, hit.attention)) + idle_blocks(hit.states)
        return attention * len(self._attention) + states * len(self._states) + idle

    def admit(self, request: EngineRequest, hit: Hit, end: int) -> None:
        """Hold what was hit. A block that was hit in part is not shared but copied, since the request writes to it."""
        in_part = hit.tokens % self._size > 0
        for runs in (*hit.attention, hit.states):
            self.pool.hold(runs)
        if in_part:
            self._hold_for_copy(list(map(_pop_last_block, self._attention, hit.attention)), states=False)
            self._hold_for_copy(hit.states, states=True)
        request.attention = [AttentionTable(*group) for group in zip(self._attention, hit.attention, strict=True)]
        if self._states:
            request.states = states = StateTable(self._states)
            states.offered = hit.tokens // self._size
            if hit.tokens:
                states.live = self._slot(hit.tokens)
                states.slots[states.live] = [] if in_part else hit.states
            self.pool.take((in_part + self.config.draft_tokens) * len(self._states))
        self._take(request, end, self._blocks_to_grow(request, end))

    def grow(self, request: EngineRequest, end: int) -> bool:
        """Give a running request the blocks to compute up to `end`, if there are enough."""
        if request.states and len(request.states.slots) > 1:
            request.states.release_below(self._slot(request.computed - request.in_flight), self.pool)
        needed = self._blocks_to_grow(request, end)
        if needed > self.pool.free:
            return False
        self._take(request, end, needed)
        return True

    def _blocks_to_grow(self, request: EngineRequest, end: int) -> int:
        """Attention needs room for the drafter's lookahead. A state needs a new block on reaching a new slot."""
        needed = max(self._attention_blocks(end) - request.attention[0].held, 0) * len(self._attention)
        if states := request.states:
            needed += ((self._slot(end) > states.live) + states.must_copy) * len(self._states)
        return needed

    def _take(self, request: EngineRequest, end: int, needed: int) -> None:
        if needed:
            self.pool.take(needed)
            self._add_blocks(request, end)
        self.cache(request, min(end, request.tokens))  # before they are computed, and never drafts

    def _add_blocks(self, request: EngineRequest, end: int) -> None:
        blocks = self._attention_blocks(end)
        for table in request.attention:
            if blocks > table.held:
                table.held = blocks
        if states := request.states:
            if states.must_copy:
                copies = states.copy_live_state()
                self._hold_for_copy(copies, states=True)
                self._unwritten.update(copies[0].marks)
            if (slot := self._slot(end)) > states.live:
                states.live = slot
                states.slots[slot] = []

    def _hold_for_copy(self, runs: list[BlockRun], *, states: bool) -> None:
        first = 0 if states == self.config.states_first else len(self._attention) + len(self._states)
        self._copying += enumerate(runs, first)

    def release(self, request: EngineRequest) -> None:
        """Group by group, in the order of the model's layers. Whatever is cached stays so until it is evicted."""
        if self.config.states_first:
            self._release_states(request)
        for table in request.attention:
            table.release(self.pool)
        self._release_states(request)
        request.attention, request.quiet_until = [], 0

    def _release_states(self, request: EngineRequest) -> None:
        if states := request.states:
            states.release_below(states.live + 1, self.pool)
            self.pool.release_blank(self.config.draft_tokens * len(self._states))  # a scratch state for each draft
            request.states = None

    # Caching

    def cache(self, request: EngineRequest, tokens: int) -> None:
        """Let lookups find the request's first `tokens` tokens."""
        if self.config.prefix_caching:
            self._cache_attention(request, tokens)
            if request.states:
                self._cache_states(request, request.states, tokens)
        request.quiet_until = self._quiet_until(request) if tokens >= request.prompt_tokens else 0

    def _cache_attention(self, request: EngineRequest, tokens: int) -> None:
        """Every full block, output included, and with a finer match unit also the block in which the prompt ends."""
        tail = (request.prompt_tokens - (not self.config.block_drop)) // self._unit * self._unit
        for table in request.attention:
            table.cache_full_blocks(request.content, tokens // self._size, self._size)
            if tail % self._size and tail <= tokens and not table.tail_cached:
                table.cache_tail(request.content.prefix(tail), tail // self._size)

    def _cache_states(self, request: EngineRequest, states: StateTable, tokens: int) -> None:
        full = tokens // self._size
        for slot in states.slots:
            if states.offered <= slot < full and keeps_state(self.config, request, slot + 1):
                self._cache_state(request, states, (slot + 1) * self._size)
        states.offered = max(states.offered, full)
        if self._unit == self._size:
            tokens = full * self._size  # so vLLM takes a checkpoint for unwritten for as long as it is held
        if self._slot(tokens) in states.slots and is_prompt_checkpoint(self.config, request, tokens):
            self._cache_state(request, states, tokens)
            states.must_copy = tokens % self._size > 0

    def _cache_state(self, request: EngineRequest, states: StateTable, tokens: int) -> None:
        prefix = request.content.prefix(tokens)
        states.cache(self._slot(tokens), prefix)
        self._unwritten.add(prefix)

    def _quiet_until(self, request: EngineRequest) -> int:
        table, states = request.attention[0], request.states
        if states and len(states.slots) > 1:
            return 0
        quiet = table.held * self._size - self.config.lookahead_tokens
        if self.config.prefix_caching:
            quiet = min(quiet, (table.full + 1) * self._size - 1)
        return min(quiet, (states.live + 1) * self._slot_size) if states else quiet

    def _blocks(self, tokens: int) -> int:
        return -(-tokens // self._size)

    def _attention_blocks(self, end: int) -> int:
        return self._blocks(min(end + self.config.lookahead_tokens, self.config.max_model_len))

    def _slot(self, tokens: int) -> int:
        return (tokens - 1) // self._slot_size


def _longest_mark(indexes: list[PrefixIndex], content: Content, above: int, most: int) -> tuple[int, list[BlockRun]]:
    """The longest prefix that is marked in every one of the groups, and its block in each."""
    for prefix in indexes[0].marked_prefixes(content, above, most):
        runs = [run for index in indexes if (run := index.marked(prefix))]
        if len(runs) == len(indexes):
            return prefix[1], runs
    return 0, []


def _first_blocks(index: PrefixIndex, row: list[BlockRun], count: int) -> list[BlockRun]:
    kept = [run for run in row if run.first < count]
    if kept and kept[-1].end > count:
        index.split(kept[-1], count)
    return kept


def _pop_last_block(index: PrefixIndex, row: list[BlockRun]) -> BlockRun:
    last = row[-1]
    return index.split(last, last.end - 1) if last.end - last.first > 1 else row.pop()
