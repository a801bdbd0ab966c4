"""The kinds of attention. They differ in how far back a token reads, and so in what a hit needs."""

from abc import abstractmethod
from collections.abc import Sequence

from loadgen.sim.engine.block_pool import NEVER, BlockPool, BlockRow, BlockRun, CachedLine, Slide, Unstored, idle_blocks
from loadgen.sim.engine.cache.manager import Found, SingleTypeManager, kept_windows, resume_points
from loadgen.sim.engine.cache.prefix_index import WHOLE_LINE, PrefixIndex, add_blocks, longest_mark
from loadgen.sim.engine.config import EngineConfig
from loadgen.sim.engine.groups import ChunkedGroup, DraftWindowGroup, WindowGroup, ceil_div
from loadgen.sim.engine.request import BlockTable, EngineRequest
from loadgen.sim.engine.text_tree import Content

WINDOW_SPAN = 256  # blocks: each turn leaves a window behind, which would make a whole line's list long


class AttentionManager(SingleTypeManager):
    def __init__(self, config: EngineConfig, numbers: range, pool: BlockPool, span: int = WHOLE_LINE) -> None:
        super().__init__(config, numbers, pool)
        self.indexes = [PrefixIndex(number, self.size, span) for number in numbers]
        self.proof = min(self.size, self.unit)
        self.most_blocks = config.groups[numbers[0]].most_blocks(config.max_model_len, config.in_flight_tokens)
        self.marks_tail = False
        self.spoils_stores = bool(config.host) and config.rules.host_takes_hits_for_reuse
        self.tracks_unmaterialized = config.hits_inside_blocks and config.rules.unmaterialized_blocks
        self.unmaterialized: dict[BlockRow, int] = {}  # the first block that each row has cached in this step

    def new_step_starts(self) -> None:
        self.unmaterialized.clear()

    @abstractmethod
    def first_needed(self, done: int) -> int:
        """The first block that the tokens after `done` read."""

    @abstractmethod
    def passes_block_at(self, block: int) -> int:
        """The fewest tokens after which a block is not read again."""

    def kept(self, request: EngineRequest, blocks: range) -> list[range]:
        """Those of its full blocks that are cached."""
        return [blocks]

    def keeps_none_from(self, request: EngineRequest, block: int) -> bool:
        return False

    def table(self, request: EngineRequest, found: Found, hit: int, start: int) -> BlockTable:
        return AttentionTable(self, request, found, hit, start)

    def _unbroken(self, content: Content, first: int, end: int) -> tuple[int, Found]:
        """How far from `first` every group has the blocks."""
        found = []
        for index in self.indexes:
            runs = index.unbroken(content, first, end)
            end = runs[-1].end if runs else first
            found.append(runs)
        return end, found


class FullAttentionManager(AttentionManager):
    def __init__(self, config: EngineConfig, numbers: range, pool: BlockPool) -> None:
        super().__init__(config, numbers, pool)
        self.most_blocks, self.spoils_stores = NEVER, False
        self.marks_tail = config.hash_unit < self.size

    def first_needed(self, done: int) -> int:
        return 0

    def passes_block_at(self, block: int) -> int:
        return NEVER

    def find_longest_cache_hit(self, content: Content, most: int, *, drop: bool) -> tuple[int, Found]:
        """Every block from the start, and with a finer match unit a part of the next."""
        blocks, found = self._unbroken(content, 0, most // self.size)
        tokens = blocks * self.size
        if self.unit < self.size:
            tail, runs = longest_mark(self.indexes, content, tokens, min(tokens + self.size - 1, most), self.unit)
            if tail:
                tokens, found = tail, self._unbroken(content, 0, blocks)[1] if len(found) > 1 else found
                for row, run in zip(found, runs, strict=True):
                    row.append(run)
        if drop and tokens:
            tokens -= self.proof
        return tokens - tokens % self.unit, found


class SlidingWindowManager(AttentionManager):
    def __init__(self, config: EngineConfig, numbers: range, pool: BlockPool) -> None:
        super().__init__(config, numbers, pool, WINDOW_SPAN)
        group = config.groups[numbers[0]]
        assert isinstance(group, WindowGroup)
        self._group, self._behind = group, group.window - 1
        self.proof = self.size

    def first_needed(self, done: int) -> int:
        return (done - self._behind) // self.size if done > self._behind else 0

    def passes_block_at(self, block: int) -> int:
        return (block + 1) * self.size + self._behind

    def kept(self, request: EngineRequest, blocks: range) -> list[range]:
        interval = self.config.retention_interval
        points = resume_points(self, request)
        return kept_windows(self._group, blocks, self.unit, interval, points, drops=self.drops)

    def keeps_none_from(self, request: EngineRequest, block: int) -> bool:
        last = max(request.prompt_tokens, request.shared_prefix_boundary) // self.size + self.drops
        return self.config.retention_interval == 0 and block >= last

    def table(self, request: EngineRequest, found: Found, hit: int, start: int) -> BlockTable:
        return SlidingWindowTable(self, request, found, hit, start)

    def find_longest_cache_hit(self, content: Content, most: int, *, drop: bool) -> tuple[int, Found]:
        """The last whole window, whatever is missing before it."""
        length, period = ceil_div(self._behind, self.size) + drop, max(self.unit // self.size, 1)
        end = most // self.size
        while end := self.indexes[0].last_cached(content, end):
            end -= (end - drop) % period
            if end <= 0:
                break
            reach, found = self._unbroken(content, max(end - length, 0), end)
            if reach == end:
                if drop and end < length:  # vLLM aligns a window that the start cuts both before and after the drop
                    end -= end % period
                return max(end - drop, 0) // period * period * self.size, found
            end = reach
        return 0, [[] for _ in self.indexes]


class ChunkedLocalAttentionManager(AttentionManager):
    def __init__(self, config: EngineConfig, numbers: range, pool: BlockPool) -> None:
        super().__init__(config, numbers, pool)
        group = config.groups[numbers[0]]
        assert isinstance(group, ChunkedGroup)
        self._chunk = group.chunk

    def first_needed(self, done: int) -> int:
        return (done - done % self._chunk) // self.size

    def passes_block_at(self, block: int) -> int:
        return ceil_div((block + 1) * self.size, self._chunk) * self._chunk

    def find_longest_cache_hit(self, content: Content, most: int, *, drop: bool) -> tuple[int, Found]:
        """Earlier chunks are never read, so they count as a hit."""
        blocks, found = self._unbroken(content, self.first_needed(most), most // self.size)
        return blocks * self.size, found


class AttentionTable(BlockTable):
    """Blocks `first` to `held - 1` in each group. Those that are not in the group's row are blank."""

    def __init__(self, manager: AttentionManager, request: EngineRequest, found: Found, hit: int, start: int) -> None:
        self._manager = manager
        self.first = first = manager.first_needed(start)
        blocks = -(-hit // manager.size)
        self._rows = [BlockRow(_between(runs, first, blocks)) for runs in found]
        self._in_part = hit % manager.size > 0
        self.held = blocks if blocks > first else first
        self._offered = self.held - self._in_part  # blocks below this one have had their chance to be cached
        self._tail = self._tail_marked = False  # `_tail`: each row ends with a block that only a mark makes cached
        self._defers_hit = self._in_part and bool(manager.unmaterialized) and not self._find_written(request, hit)
        self.idle = sum([idle_blocks(row.runs) for row in self._rows])
        self.room = self.cache_at = 0
        self.free_at = manager.passes_block_at(first)

    def _find_written(self, request: EngineRequest, hit: int) -> bool:
        """A block that is hit in part is copied before the step runs. If the step writes it, an older one may do."""
        manager, block = self._manager, self._offered
        for index, row in zip(manager.indexes, self._rows, strict=True):
            if self._is_unmaterialized(row.runs[-1]):
                older = index.marked(request.content.line_at(hit), hit)
                if not older or self._is_unmaterialized(older):
                    return False
                row.runs = [*_between(row.runs, 0, block), older]
        return True

    def _is_unmaterialized(self, run: BlockRun) -> bool:
        return any(self._manager.unmaterialized.get(holder, NEVER) <= self._offered for holder in run.holders)

    def _note_unmaterialized(self, block: int) -> None:
        if self._manager.tracks_unmaterialized:
            for row in self._rows:
                self._manager.unmaterialized.setdefault(row, block)

    def defers_hit(self) -> bool:
        return self._defers_hit

    def add_computed_blocks(self) -> None:
        """A block that was hit in part is not shared but copied, since the request writes to it."""
        manager = self._manager
        for number, row in zip(manager.numbers, self._rows, strict=True):
            if manager.spoils_stores:
                _spoil_stores(row.runs)
            manager.pool.touch(row.runs, row)
            if self._in_part:
                if row.runs[-1].first < self._offered:
                    row.runs[-1].split(self._offered)
                manager.copying.append((number, row.runs.pop(), row))

    def blocks_to_allocate(self, start: int, end: int, reach: int, *, whole_prompt: bool) -> int:
        """vLLM caps a whole prompt's blocks before it takes off those behind the window, so a long hit needs none."""
        blocks = -(-reach // self._manager.size)
        if whole_prompt and blocks > self._manager.most_blocks:
            blocks = self._manager.most_blocks
        return ((blocks - self.held if blocks > self.held else 0) + self._in_part) * len(self._rows)

    def allocate_new_blocks(self, start: int, end: int, reach: int) -> None:
        size = self._manager.size
        if reach > self.held * size:
            self.held = -(-reach // size)
        self._in_part, self.room = False, self.held * size - self._manager.config.lookahead_tokens

    def cache_blocks(self, request: EngineRequest, tokens: int, hashed: int) -> None:
        manager = self._manager
        tokens = manager.cacheable(tokens)
        if (full := (tokens if tokens < hashed else hashed) // manager.size) > self._offered:
            self._note_unmaterialized(self._offered)
            if self._tail:  # a block that fills up loses its mark, which is then renewed
                for row in self._rows:
                    row.runs.pop().unmark()
                self._tail = self._tail_marked = False
            for blocks in self._kept(request, range(max(self._offered, self.first), full)):
                add_blocks(manager.indexes, self._rows, request.content, blocks)
            self._offered = full
        self.cache_at = (
            NEVER if manager.keeps_none_from(request, self._offered) else manager.fills_block_at(self._offered)
        )
        if manager.marks_tail and not self._tail_marked:
            self._mark_tail(request, tokens)

    def _kept(self, request: EngineRequest, blocks: range) -> list[range]:
        return self._manager.kept(request, blocks)

    def _count(self, end: int) -> int:
        """The blocks that it holds before `end`, in one group."""
        return end - self.first

    def _mark_tail(self, request: EngineRequest, tokens: int) -> None:
        """With a finer hash than the block, lookups can also find the start of the block in which the prompt ends."""
        manager, unit = self._manager, self._manager.config.hash_unit
        tail = (request.prompt_tokens - (not manager.drops)) // unit * unit
        if tail > tokens:
            self.cache_at = min(self.cache_at, tail) if manager.drops or manager.unit < manager.size else self.cache_at
            return
        block, line = tail // manager.size, request.content.line_at(tail)
        self._tail, self._tail_marked = tail % manager.size > 0 and block == self._offered, True
        if self._tail:
            self._note_unmaterialized(block)
        if self._tail or (tail % manager.size and manager.unit < manager.size):
            for number, row in zip(manager.numbers, self._rows, strict=True):
                if self._tail:
                    row.runs.append(BlockRun(block, block + 1, line, [row], []))
                _between(row.runs, block, block + 1)[0].mark(line, number, tail)

    def watch(self, end: int) -> list[Unstored]:
        """From now on, note which of the blocks before `end` are reused before the host has them."""
        watches = [Unstored(self.first, end) for _ in self._rows]
        for row, unstored in zip(self._rows, watches, strict=True):
            row.unstored = unstored
        return watches

    def _is_watched(self, end: int) -> bool:
        """Whether the host has yet to be offered a block before `end`."""
        for row in self._rows:
            if not row.unstored:
                break
            if row.unstored.first < row.unstored.end and row.unstored.first < end:
                return True
        return False

    def _before_freeing(self, end: int) -> None:
        if self._is_watched(end):
            self._manager.pool.watch(self._rows, range(self.first, end))

    def remove_skipped_blocks(self, done: int) -> None:
        manager = self._manager
        first, pool = min(manager.first_needed(done), self.held), manager.pool
        if first <= self.first:
            return
        self._before_freeing(first)
        pool.free_blank(self._count(first) * len(self._rows) - pool.free_before(first, self._rows))
        self.first, self.free_at = first, manager.passes_block_at(first)

    def free(self, *, last_group_first: bool) -> None:
        pool = self._manager.pool
        self._before_freeing(self.held)
        blank = self._count(self.held) * len(self._rows)
        for row in reversed(self._rows) if last_group_first else self._rows:
            joined = row.runs[:1]
            for run in row.runs[1:]:
                if not joined[-1].absorb(run):
                    joined.append(run)
            if joined:
                blank -= pool.free_blocks(reversed(joined), row)
        pool.free_blank(blank)
        self.free_at = NEVER


class SlidingWindowTable(AttentionTable):
    """While its request decodes steadily, it frees ahead of time the blocks that nobody else could miss."""

    def __init__(self, manager: AttentionManager, request: EngineRequest, found: Found, hit: int, start: int) -> None:
        super().__init__(manager, request, found, hit, start)
        self._slides: list[Slide] = []
        self._slid_line: CachedLine | None = None

    def slides_until(self, request: EngineRequest) -> int:
        """The tokens at which it passes the first block that only the scheduler can free."""
        manager = self._manager
        frees_singly = manager.config.draft_tokens < manager.size and request.num_tokens <= self.free_at + manager.size
        if not frees_singly or self._is_watched(NEVER) or self._count(self.held) != self.held - self.first:
            return self.free_at
        end = NEVER if self.cache_at == NEVER or not manager.config.prefix_caching else self._offered
        shared = request.content.shared() // manager.size
        for row in self._rows:
            for run in row.runs:
                if run.first < end and (run.first < shared or len(run.holders) > 1):
                    end = run.first
        return NEVER if end == NEVER else manager.passes_block_at(end)

    def slide(self, request: EngineRequest, start: int, steps: Sequence[int]) -> list[range]:
        """It will free its next blocks so many steps after the moment `start`. Says which of them are cached."""
        manager, first = self._manager, self.first
        for number, row in zip(manager.numbers, self._rows, strict=True):
            if not (runs := row.cut_before(first + len(steps))):
                return []
            self._slides.append(slide := Slide(runs, number, start, first, steps))
            manager.pool.add_slide(slide)
        tokens = (runs[0].first + 1) * manager.size
        line = request.content.line_at(tokens)
        line.slides_from, self._slid_line = tokens, line
        return [range(run.first - first, run.end - first) for run in runs]

    def stop_sliding(self, done: int) -> None:
        """Takes back the blocks that it has not passed after all."""
        manager = self._manager
        self.first = first = max(manager.first_needed(done), self.first)
        self.free_at = manager.passes_block_at(first)
        for row, slide in zip(self._rows, self._slides, strict=False):
            while slide.runs and (run := slide.runs[-1]).end > first:
                run = run.split(first) if run.first < first else run
                manager.pool.leave_slide(run, slide)
                run.holders.append(row)
                row.runs.insert(0, run)
        if self._slid_line:
            self._slid_line.slides_from = NEVER
        self._slides, self._slid_line = [], None


def _spoil_stores(hit: list[BlockRun]) -> None:
    for run in hit:
        for unstored in (*run.unstored, *[row.unstored for row in run.holders]):
            if unstored:
                unstored.lose(run.first, run.end)


def _between(runs: list[BlockRun], first: int, end: int) -> list[BlockRun]:
    if not runs or (first <= runs[0].first and runs[-1].end <= end):
        return runs
    kept = [run for run in runs if run.first < end and first < run.end] if first < end else []
    if kept and kept[0].first < first:
        kept[0] = kept[0].split(first)
    if kept and kept[-1].end > end:
        kept[-1].split(end)
    return kept


class DFlashSlidingWindowManager(SlidingWindowManager):
    """The sliding window of DFlash and DSpark, which is read only from the end of a request's tokens.

    Its entries are projections of the model's hidden states, and do not depend on each other. So a long chunk gets
    blocks only for its end, and a hit needs none that the rest of the prompt pushes out of the window.
    """

    def __init__(self, config: EngineConfig, numbers: range, pool: BlockPool) -> None:
        super().__init__(config, numbers, pool)
        group = config.groups[numbers[0]]
        assert isinstance(group, DraftWindowGroup)
        self._tail_tokens = group.tail_tokens

    def first_backed(self, end: int) -> int:
        """The first block that a step up to `end` needs."""
        return max(end - self._tail_tokens, 0) // self.size

    def kept(self, request: EngineRequest, blocks: range) -> list[range]:
        if self.config.retention_interval is None:
            return [blocks]
        kept: list[range] = []
        for point in sorted(resume_points(self, request)):
            first = max(self.first_needed(point + 1), kept[-1].stop if kept else blocks.start)
            if part := range(first, min(point // self.unit * self.unit // self.size, blocks.stop)):
                kept.append(part)
        return kept

    def hit_for(self, request: EngineRequest, most: int, *, drop: bool) -> tuple[int, Found]:
        end, first = most // self.size, self.first_needed(request.num_tokens)
        blocks, found = self._unbroken(request.content, min(first, end), end)
        return blocks * self.size // self.unit * self.unit, found

    def table(self, request: EngineRequest, found: Found, hit: int, start: int) -> BlockTable:
        return DFlashTable(self, request, found, hit, start)


class DFlashTable(SlidingWindowTable):
    """It has no blocks in its gaps."""

    def __init__(
        self, manager: DFlashSlidingWindowManager, request: EngineRequest, found: Found, hit: int, start: int
    ) -> None:
        super().__init__(manager, request, found, hit, start)
        self._window = manager
        self._gaps = [range(self.first, min(manager.first_needed(request.num_tokens), self.held))]

    def blocks_to_allocate(self, start: int, end: int, reach: int, *, whole_prompt: bool) -> int:
        if whole_prompt:  # vLLM reckons with all of its tails, and with no hit
            return min(-(-reach // self._window.size), self._window.most_blocks) * len(self._rows) - self.idle
        skipped = max(self._window.first_backed(end) - self.held, 0) * len(self._rows)
        return max(super().blocks_to_allocate(start, end, reach, whole_prompt=False) - skipped, 0)

    def allocate_new_blocks(self, start: int, end: int, reach: int) -> None:
        if gap := range(self.held, self._window.first_backed(end)):
            self._gaps.append(gap)
        super().allocate_new_blocks(start, end, reach)

    def _backed(self, blocks: range) -> list[range]:
        parts, first = [], blocks.start
        for gap in self._gaps:
            if gap and gap.stop > first:
                parts.append(range(first, min(gap.start, blocks.stop)))
                first = gap.stop
        return [part for part in (*parts, range(first, blocks.stop)) if part]

    def _count(self, end: int) -> int:
        return sum([len(part) for part in self._backed(range(self.first, end))])

    def _kept(self, request: EngineRequest, blocks: range) -> list[range]:
        return [part for kept in self._window.kept(request, blocks) for part in self._backed(kept)]
