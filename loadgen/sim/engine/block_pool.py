"""vLLM's pool of KV blocks: who holds each, and the order of eviction.

A block without a hash has no identity, so those are only counted. Cached blocks are kept in runs.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Container, Iterable, Sequence
from heapq import heappop, heappush
from itertools import count
from operator import attrgetter

from mypy_extensions import mypyc_attr

from loadgen.sim.engine.bit_sets import span, stretches, without

NEVER = 2**30
# What a steady decode does to the pool in one step: its number in the order of admission, 0 if it frees blocks and 1 if
# it takes them, the cached blocks that it leaves, and the blank ones that it leaves or, if negative, takes.
Move = tuple[int, int, int, int]

_END_OF_TIME = 2**61
_first = attrgetter("first")


def moment(step: int, admission_number: int = NEVER) -> int:
    """In each step the running requests free their blocks in the order of admission, and all else follows."""
    return step * (NEVER + 1) + admission_number


@mypyc_attr(weakrefs=True)
class CachedLine:
    """The cached blocks that end on one line of the text tree."""

    __slots__ = ("changes", "marks", "runs", "slides_from")

    def __init__(self) -> None:
        self.runs: dict[int, list[BlockRun]] = {}  # see `PrefixIndex` for this and `marks`
        self.marks: dict[int, dict[int, list[BlockRun]]] = {}
        self.changes = 0  # goes up whenever one of them is cached, freed or evicted
        self.slides_from = NEVER  # the tokens from which a request under way has left its blocks to a `Slide`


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

    def cut_before(self, block: int) -> list["BlockRun"]:
        """Takes those runs out of the row. It still holds them."""
        runs = self.runs
        cut = bisect_left(runs, block, key=_first)
        if cut and runs[cut - 1].end > block:
            runs[cut - 1].split(block)
        self.runs = runs[cut:]
        return runs[:cut]


class BlockRun:
    """Cached blocks `first` to `end - 1` of a line, which have the same holders and the same age."""

    __slots__ = (
        "copies",
        "end",
        "first",
        "freed_at",
        "holders",
        "line",
        "marks",
        "newer",
        "older",
        "slide",
        "unstored",
    )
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
        self.freed_at = 0
        self.slide: Slide | None = None  # which then gives each block its age, in place of the queue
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
        if slide := self.slide:
            rest.slide = slide
            slide.runs.insert(slide.runs.index(self) + 1, rest)
        elif not rest.holders:
            rest.older, rest.newer, rest.freed_at = self.older, self, self.freed_at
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


class Slide:
    """The cached blocks that a window leaves behind in one group as its request decodes, each in a step of its own.

    The next turn mostly hits them again, so they stay in whole runs, and are taken apart only if eviction gets to them.
    """

    __slots__ = ("_first", "_start", "_steps", "group", "runs")

    def __init__(self, runs: list[BlockRun], group: int, start: int, first: int, steps: Sequence[int]) -> None:
        """Block `first + n` is freed `steps[n]` steps after the moment `start`."""
        self.runs, self.group = runs, group
        self._start, self._first, self._steps = start, first, steps

    def next_freed_at(self) -> int:
        return moment(self._steps[self.runs[0].first - self._first], self._start)


class BlockPool:
    def __init__(self, blocks: int) -> None:
        self.capacity = blocks - 1  # vLLM keeps one as its null block
        self.free = self.capacity  # held by no request, whether cached or not
        self._blank = self.capacity
        self._queue = _empty_queue()
        self._superseded = _empty_queue()
        self.now = 0  # a `moment`. Only steps with steady decodes count
        self._slides: OrderedDict[Slide, int] = OrderedDict()  # with the moment when each was foreseen
        self._aged_slides: list[tuple[int, int, int, Slide]] = []  # a heap of those that eviction has come near
        self._numbers = count()
        self.expects_moves = False
        self._moves: list[Move] = []  # that this step has yet to make, the first one last
        self._step = 0
        # Blank blocks are a stack. These have so many others under them, and are those blocks of a row.
        self._unstored: list[tuple[int, Unstored, range]] = []

    @property
    def usage(self) -> float:
        return 1 - self.free / self.capacity

    def get_new_blocks(self, blocks: int) -> None:
        """Blank blocks go first, then superseded states, then the cached ones that have been idle longest."""
        self.free -= blocks
        self._blank -= blocks
        while self._unstored and self._unstored[-1][0] + len(self._unstored[-1][2]) > self._blank:
            under, row, stacked = self._unstored.pop()
            kept = max(self._blank - under, 0)
            row.lose(stacked.start + kept, stacked.stop)
            if kept:
                self._unstored.append((under, row, stacked[:kept]))
        if self._blank >= 0:
            return
        short, self._blank = -self._blank, 0
        if self._superseded.newer is not self._superseded:
            short = _evict(self._superseded, short, _END_OF_TIME)
        while short and (self._slides or self._aged_slides):
            short = self._evict_beside_slides(short)
        if short:
            _evict(self._queue, short, _END_OF_TIME)

    def _evict_beside_slides(self, short: int) -> int:
        """From the queue up to the oldest block of any slide, and then that block."""
        aged, queue = self._aged_slides, self._queue
        if self._slides:
            slide = next(iter(self._slides))
            if not aged or self._slides[slide] <= aged[0][0]:
                if short := _evict(queue, short, self._slides[slide]):
                    del self._slides[slide]
                    heappush(aged, (slide.next_freed_at(), slide.group, next(self._numbers), slide))
                return short
        if queue.newer.freed_at < aged[0][0] and not (short := _evict(queue, short, aged[0][0] - 1)):
            return 0
        freed_at, group, number, slide = heappop(aged)
        if slide.runs and slide.next_freed_at() == freed_at:  # or else that block has been hit meanwhile
            run, short = slide.runs[0], short - 1
            for row in run.unstored:
                row.lose(run.first, run.first + 1)
            run.first += 1
            run.line.changes += 1
            if run.first == run.end:
                run.copies.remove(run)
                del slide.runs[0]
        if slide.runs:
            heappush(aged, (slide.next_freed_at(), group, number, slide))
        return short

    def add_slide(self, slide: Slide) -> None:
        """Its blocks count as free only once the moves that were booked for them are made."""
        for run in slide.runs:
            run.holders, run.slide = [], slide
        self._slides[slide] = self.now

    def leave_slide(self, run: BlockRun, slide: Slide) -> None:
        slide.runs.remove(run)
        run.slide = None
        if not slide.runs:
            self._slides.pop(slide, 0)

    def make_moves(self, moves: Iterable[Move], last_step: int) -> None:
        blank = least = 0
        for _, _, cached, change in moves:
            self.free += cached
            blank += change
            if blank < least:
                least = blank
        if least:
            self.get_new_blocks(-least)
        self.free_blank(blank - least)
        self.now = moment(last_step)

    def expect_moves(self, moves: list[Move], step: int) -> None:
        """In a step in which the scheduler has other requests to serve among them."""
        self._moves, self._step = sorted(moves, reverse=True), step
        self.expects_moves = True

    def make_moves_before(self, admission_number: int) -> None:
        moves = []
        while self._moves and self._moves[-1][0] < admission_number:
            moves.append(self._moves.pop())
        self.make_moves(moves, self._step)
        self.now, self.expects_moves = moment(self._step, admission_number), admission_number < NEVER

    def unnoticed(self, most: int, lines: Container[CachedLine]) -> int:
        """How many blocks, up to `most`, can be taken before one that is unstored or lies on one of `lines`."""
        if self._unstored:
            return min(most, max(0, self._blank - self._unstored[-1][0] - len(self._unstored[-1][2])))
        blocks, slid_at = self._blank, next(iter(self._slides.values()), _END_OF_TIME)
        slid_at = min(slid_at, self._aged_slides[0][0]) if self._aged_slides else slid_at
        for queue in (self._superseded, self._queue):
            run = queue.newer
            while blocks < most and run is not queue:
                if run.freed_at > slid_at or run.line in lines or any(row.first < row.end for row in run.unstored):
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

    def free_blank(self, blocks: int) -> None:
        self.free += blocks
        self._blank += blocks

    def touch(self, runs: Iterable[BlockRun], holder: BlockRow) -> None:
        for run in runs:
            if not run.holders:
                if run.slide:
                    self.leave_slide(run, run.slide)
                else:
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
                run.older, run.newer, run.freed_at = queue.older, queue, self.now
                queue.older.newer = queue.older = run
                run.line.changes += 1
                self.free += run.end - run.first
        return blocks

    def free_before(self, block: int, rows: list[BlockRow]) -> int:
        """Release the start of each row, last block first."""
        return sum([self.free_blocks(reversed(row.cut_before(block)), row) for row in rows if row.runs])


def _empty_queue() -> BlockRun:
    """A run without blocks, which closes a ring of idle ones: its `newer` is the oldest."""
    queue = BlockRun(0, 0, CachedLine(), [], [])
    queue.older = queue.newer = queue
    return queue


def _evict(queue: BlockRun, short: int, until: int) -> int:
    """What was freed until that moment: oldest first, each run from its end. Says how many blocks are still short."""
    oldest = queue.newer
    while short and oldest is not queue and oldest.freed_at <= until:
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
