"""vLLM's pool of KV blocks: who holds each, and the order of eviction.

A block without a hash has no identity, so those are only counted. Cached blocks are kept in runs.
"""

from bisect import bisect_left
from collections.abc import Container, Iterable
from operator import attrgetter

from loadgen.sim.engine.bit_sets import span, stretches, without

_first = attrgetter("first")


class CachedLine:
    """The cached blocks that end on one line of the text tree."""

    __slots__ = ("changes", "marks", "runs")

    def __init__(self) -> None:
        self.runs: dict[int, list[BlockRun]] = {}  # see `PrefixIndex` for this and `marks`
        self.marks: dict[int, dict[int, list[BlockRun]]] = {}
        self.changes = 0  # goes up whenever one of them is cached, freed or evicted


class Unstored:
    """Blocks `first` to `end - 1` of a row have yet to be offloaded. They can be even once freed, until reused."""

    def __init__(self, held_from: int, end: int) -> None:
        self.first, self.end = 0, end
        self.held_from = held_from  # it never had the blocks before this one
        self.known = 0  # to the connector, before this step
        self.lost = self.newly_lost = 0  # a bit for each block

    def lose(self, first: int, end: int) -> None:
        if self.first < self.end:
            blocks = span(max(first, self.first), min(end, self.end, self.known))
            self.lost |= blocks
            self.newly_lost |= blocks


class BlockRow:
    """The cached blocks that one request holds in one group, in the order of its text."""

    __slots__ = ("runs", "unstored")

    def __init__(self, runs: list["BlockRun"]) -> None:
        self.runs = runs
        self.unstored: Unstored | None = None


class BlockRun:
    """Cached blocks `first` to `end - 1` of a line, which have the same holders and the same age."""

    __slots__ = ("copies", "end", "first", "holders", "line", "marks", "newer", "older", "unstored")
    __deletable__ = ("newer", "older")  # for mypyc

    def __init__(
        self, first: int, end: int, line: CachedLine, holders: list[BlockRow], copies: list["BlockRun"]
    ) -> None:
        self.first = first
        self.end = end
        self.line = line
        self.holders = holders
        self.copies = copies  # the list in which lookups find it; empty if only a mark leads to it
        self.marks: tuple[tuple[CachedLine, int, int], ...] = ()  # each a line, a group and a position
        self.unstored: tuple[Unstored, ...] = ()  # of the rows that freed it too early
        self.older: BlockRun
        self.newer: BlockRun

    def split(self, at: int) -> "BlockRun":
        """Make the blocks from `at` on a run of their own, with the same holders and the same place in every order."""
        copies = self.copies
        rest = BlockRun(at, self.end, self.line, self.holders.copy(), copies)
        self.end, rest.unstored = at, self.unstored
        copies.insert(copies.index(self) + 1, rest)
        for row in rest.holders:
            row.runs.insert(row.runs.index(self) + 1, rest)
        if not rest.holders:
            rest.older, rest.newer = self.older, self
            self.older.newer = self.older = rest
        return rest

    def absorb(self, after: "BlockRun") -> bool:
        """Undo a split, if their one holder is alone with both and no lookup could tell."""
        copies = self.copies
        if copies is not after.copies or self.end != after.first or self.marks or after.marks:
            return False
        if len(self.holders) > 1 or len(after.holders) > 1 or self.unstored != after.unstored:
            return False
        here, there = copies.index(self), copies.index(after)
        for other in copies[here + 1 : there] if here < there else copies[there + 1 : here]:
            if other.first < after.end and after.first < other.end:
                return False
        self.end = after.end
        del copies[there]
        return True

    def mark(self, line: CachedLine, group: int, tokens: int) -> None:
        if (line, group, tokens) not in self.marks:
            self.marks += ((line, group, tokens),)
            line.marks.setdefault(group, {}).setdefault(tokens, []).append(self)
            line.changes += 1

    def unmark(self) -> None:
        for line, group, tokens in self.marks:
            positions = line.marks[group]
            positions[tokens].remove(self)
            if not positions[tokens]:
                del positions[tokens]
            line.changes += 1
        self.marks = ()


class BlockPool:
    def __init__(self, blocks: int) -> None:
        self.capacity = blocks - 1  # vLLM keeps one as its null block
        self.free = self.capacity  # held by no request, whether cached or not
        self._blank = self.capacity
        self._queue = _empty_queue()
        self._superseded = _empty_queue()
        # Blank blocks are a stack. These have so many others under them, and are those blocks of a row.
        self._unstored: list[tuple[int, Unstored, range]] = []

    @property
    def usage(self) -> float:
        return 1 - self.free / self.capacity

    def get_new_blocks(self, count: int) -> None:
        """Blank blocks go first, then superseded states, then the cached ones that have been idle longest."""
        self.free -= count
        self._blank -= count
        while self._unstored and self._unstored[-1][0] + len(self._unstored[-1][2]) > self._blank:
            under, row, blocks = self._unstored.pop()
            kept = max(self._blank - under, 0)
            row.lose(blocks.start + kept, blocks.stop)
            if kept:
                self._unstored.append((under, row, blocks[:kept]))
        if self._blank >= 0:
            return
        short, self._blank = -self._blank, 0
        if self._superseded.newer is not self._superseded:
            short = _evict(self._superseded, short)
        _evict(self._queue, short)

    def unnoticed(self, most: int, lines: Container[CachedLine]) -> int:
        """How many blocks, up to `most`, can be taken before one that is unstored or lies on one of `lines`."""
        if self._unstored:
            return min(most, max(0, self._blank - self._unstored[-1][0] - len(self._unstored[-1][2])))
        blocks = self._blank
        for queue in (self._superseded, self._queue):
            run = queue.newer
            while blocks < most and run is not queue:
                if run.line in lines or any(row.first < row.end for row in run.unstored):
                    return blocks
                blocks, run = blocks + run.end - run.first, run.newer
        return min(blocks, most)

    def deprioritize(self, run: BlockRun) -> None:
        if not run.holders:
            queue = self._superseded
            run.older.newer, run.newer.older = run.newer, run.older
            run.older, run.newer = queue.older, queue
            queue.older.newer = queue.older = run

    def watch(self, rows: list[BlockRow], blocks: range) -> None:
        """Have rows that are about to free these blocks told when one is reused."""
        under = self._blank
        for row in rows:
            assert row.unstored
            blank = span(blocks.start, blocks.stop)
            for run in row.runs:
                if run.first < blocks.stop:
                    blank = without(blank, span(run.first, run.end))
                    if row.unstored not in run.unstored:
                        run.unstored += (row.unstored,)
            for part in reversed(stretches(blank)):
                self._unstored.append((under, row.unstored, part))
                under += len(part)

    def free_blank(self, count: int) -> None:
        self.free += count
        self._blank += count

    def touch(self, runs: Iterable[BlockRun], holder: BlockRow) -> None:
        for run in runs:
            if not run.holders:
                run.older.newer, run.newer.older = run.newer, run.older
                del run.older, run.newer
                self.free -= run.end - run.first
            run.holders.append(holder)

    def free_blocks(self, runs: Iterable[BlockRun], holder: BlockRow) -> int:
        """A run that loses its last holder stays cached, at the back of the queue. Says how many blocks these were."""
        queue, blocks = self._queue, 0
        for run in runs:
            blocks += run.end - run.first
            run.holders.remove(holder)
            if not run.holders:
                run.older, run.newer = queue.older, queue
                queue.older.newer = queue.older = run
                run.line.changes += 1
                self.free += run.end - run.first
        return blocks

    def free_before(self, block: int, rows: list[BlockRow]) -> int:
        """Release the start of each row, last block first. A window does this for every block that it moves on."""
        queue, blocks = self._queue, 0
        for row in rows:
            runs = row.runs
            if not runs or (run := runs[0]).first >= block:
                continue
            if run.end > block and len(run.holders) == 1:  # the usual case, without the cost of `split`
                passed = BlockRun(run.first, block, run.line, [], run.copies)
                passed.unstored = run.unstored
                run.copies.insert(run.copies.index(run), passed)
                passed.older, passed.newer = queue.older, queue
                queue.older.newer = queue.older = passed
                run.line.changes += 1
                self.free += block - run.first
                blocks, run.first = blocks + block - run.first, block
                continue
            count = bisect_left(runs, block, key=_first)
            if runs[count - 1].end > block:
                runs[count - 1].split(block)
            blocks += self.free_blocks(runs[count - 1 :: -1], row)
            del runs[:count]
        return blocks


def _empty_queue() -> BlockRun:
    """A run without blocks, which closes a ring of idle ones: its `newer` is the oldest."""
    queue = BlockRun(0, 0, CachedLine(), [], [])
    queue.older = queue.newer = queue
    return queue


def _evict(queue: BlockRun, short: int) -> int:
    """Oldest first, and each run from its end. Says how many blocks are still short."""
    oldest = queue.newer
    while short and oldest is not queue:
        oldest.line.changes += 1
        for row in oldest.unstored:
            row.lose(max(oldest.first, oldest.end - short), oldest.end)
        if oldest.end - oldest.first > short:
            oldest.end, short = oldest.end - short, 0
            break
        short -= oldest.end - oldest.first
        if oldest.copies:
            oldest.copies.remove(oldest)
        if oldest.marks:
            oldest.unmark()
        oldest = oldest.newer
        del oldest.older.newer  # or it would take the cycle collector to free them
    queue.newer, oldest.older = oldest, queue
    return short


def idle_blocks(runs: Iterable[BlockRun]) -> int:
    idle = 0
    for run in runs:
        if not run.holders:
            idle += run.end - run.first
    return idle
