"""vLLM's pool of KV blocks: reference counts and the order of eviction.

A block without a hash has no identity, so those are only counted. Cached blocks are kept in runs, so that the work of
a request grows with the segments of its prompt and not with its length.
"""

from collections.abc import Callable, Iterable


class BlockRun:
    """Cached blocks `first` to `end - 1` of some sequence, which have the same holders and the same age."""

    __slots__ = ("end", "first", "forget", "holders", "marks", "newer", "node", "older", "rest")

    def __init__(self, first: int, end: int, forget: Callable[["BlockRun"], None]) -> None:
        self.first = first
        self.end = end
        self.forget = forget  # called once the last of its blocks is evicted
        self.holders = 1
        self.node: int | None = None  # see `PrefixIndex` for this and `marks`
        self.marks: tuple[tuple[int, int], ...] = ()
        self.rest: BlockRun | None = None  # the run that was last split off its end
        self.older: BlockRun
        self.newer: BlockRun


class BlockPool:
    def __init__(self, blocks: int) -> None:
        self.capacity = blocks - 1  # vLLM keeps one as its null block
        self.free = self.capacity  # held by no request, whether cached or not
        self._blank = self.capacity
        self._queue = BlockRun(0, 0, lambda _: None)  # closes a ring of the idle runs: `newer` leads to the oldest
        self._queue.older = self._queue.newer = self._queue

    @property
    def usage(self) -> float:
        return 1 - self.free / self.capacity

    def take(self, count: int) -> None:
        """Blank blocks go first, then the cached ones that have been idle longest, each run from its end."""
        self.free -= count
        self._blank -= count
        while self._blank < 0:
            oldest = self._queue.newer
            evicted = min(-self._blank, oldest.end - oldest.first)
            oldest.end -= evicted
            self._blank += evicted
            if oldest.end == oldest.first:
                _unlink(oldest)
                oldest.forget(oldest)
                oldest.rest = None

    def release_blank(self, count: int) -> None:
        self.free += count
        self._blank += count

    def hold(self, runs: Iterable[BlockRun]) -> None:
        for run in runs:
            if not run.holders:
                _unlink(run)
                self.free -= run.end - run.first
            run.holders += 1

    def release(self, runs: Iterable[BlockRun]) -> None:
        """A run that loses its last holder stays cached, at the back of the queue."""
        for run in runs:
            run.holders -= 1
            if not run.holders:
                _link(run, before=self._queue)
                self.free += run.end - run.first


def split(run: BlockRun, at: int) -> BlockRun:
    """Make the blocks from `at` on a run of their own, with the same holders and the same place in the queue."""
    rest = BlockRun(at, run.end, run.forget)
    rest.holders, rest.node, rest.rest = run.holders, run.node, run.rest
    run.end, run.rest = at, rest
    if not run.holders:
        _link(rest, before=run)
    return rest


def idle_blocks(runs: Iterable[BlockRun]) -> int:
    idle = 0
    for run in runs:
        if not run.holders:
            idle += run.end - run.first
    return idle


def _link(run: BlockRun, *, before: BlockRun) -> None:
    run.older, run.newer = before.older, before
    before.older.newer = before.older = run


def _unlink(run: BlockRun) -> None:
    run.older.newer, run.newer.older = run.newer, run.older
    del run.older, run.newer
