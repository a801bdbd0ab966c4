"""The blocks that one running request holds: a row of attention blocks, and a few recurrent states."""

from collections.abc import Iterator, Sequence

from loadgen.sim.engine.block_pool import BlockPool, BlockRun
from loadgen.sim.engine.prefix_index import Content, PrefixIndex


class AttentionTable:
    """One attention group's row: cached blocks first, then blank ones."""

    __slots__ = ("_index", "_partial", "_runs", "full", "held", "tail_cached")

    def __init__(self, index: PrefixIndex, hit: list[BlockRun]) -> None:
        self._index = index
        self._runs = hit
        self._partial: BlockRun | None = None  # the block after the full ones, if a mark makes it worth keeping
        self.full = self.held = hit[-1].end if hit else 0
        self.tail_cached = False

    def cache_full_blocks(self, content: Content, count: int, block_size: int) -> None:
        while self.full < count:
            segment = content.segment_at((self.full + 1) * block_size)
            node, end = content.nodes[segment], min(content.ends[segment] // block_size, count)
            last = self._runs[-1] if self._runs else None
            if self._partial:  # a block that fills up loses its mark, which `cache_tail` then renews
                run, self._partial, self.tail_cached = self._partial, None, False
                self._index.unmark(run)
            elif last and last.end == self.full and self._index.may_extend(last, node):
                last.end = self.full = end
                continue
            else:
                run = self._index.new_run(self.full, end)
            self._index.add(run, node)
            self._runs.append(run)
            self.full = run.end

    def cache_tail(self, prefix: tuple[int, int], block: int) -> None:
        """Let lookups find the start of a block."""
        if block == self.full:
            run = self._partial = self._index.new_run(block, block + 1)
        else:
            run = next(run for run in self._full_runs() if block < run.end)
            run = self._index.split(run, block) if run.first < block else run
            if run.end > block + 1:
                self._index.split(run, block + 1)
        self._index.mark(run, prefix)
        self.tail_cached = True

    def release(self, pool: BlockPool) -> None:
        """Last block first, so that a prefix outlives what follows it."""
        cached = [*self._full_runs(), self._partial] if self._partial else [*self._full_runs()]
        pool.release_blank(self.held - (cached[-1].end if cached else 0))
        pool.release(reversed(cached))

    def _full_runs(self) -> Iterator[BlockRun]:
        """Other requests' lookups may have split a run since it was taken."""
        ends = [run.first for run in self._runs[1:]] + [self.full]
        for run, end in zip(self._runs, ends, strict=False):
            yield run
            while run.end < end:
                assert run.rest
                run = run.rest
                yield run


class StateTable:
    """The recurrent states, by the slot of the last token that each has seen. All state groups move in step."""

    __slots__ = ("_indexes", "live", "must_copy", "offered", "slots")

    def __init__(self, indexes: Sequence[PrefixIndex]) -> None:
        self._indexes = indexes
        self.slots: dict[int, list[BlockRun]] = {}  # a run for each group, or none while the state is not cached
        self.live = -1  # the slot that the next step starts from
        self.offered = 0  # slots below this one have had their chance to be cached
        self.must_copy = False  # the live state is cached in mid-block, and the next step would write over it

    def cache(self, slot: int, prefix: tuple[int, int]) -> None:
        if not self.slots[slot]:
            self.slots[slot] = [index.new_run(slot, slot + 1) for index in self._indexes]
            for index, run in zip(self._indexes, self.slots[slot], strict=True):
                index.mark(run, prefix)

    def copy_live_state(self) -> list[BlockRun]:
        """Leave the cached state to a copy, which is returned, and go on with blank blocks."""
        copies, self.slots[self.live] = self.slots[self.live], []
        for index, run in zip(self._indexes, copies, strict=True):
            (prefix,) = run.marks
            index.unmark(run)
            index.mark(run, prefix)
        self.must_copy = False
        return copies

    def release_below(self, slot: int, pool: BlockPool) -> None:
        """Group by group, and in each the latest state first."""
        if min(self.slots, default=slot) >= slot:
            return
        passed = [self.slots.pop(old) for old in sorted(self.slots, reverse=True) if old < slot]
        pool.release_blank(passed.count([]) * len(self._indexes))
        for runs in zip(*filter(None, passed), strict=True):
            pool.release(runs)
