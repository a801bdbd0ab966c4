"""Finding cached blocks by what they hold.

vLLM hashes each block together with all that came before it. Here each *segment* is hashed that way, into a `node`:
a node and a position then name a prefix just as a block hash does.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator

from loadgen.core.shape import Segment
from loadgen.sim.engine.block_pool import BlockRun, split


class Content:
    """A request's prompt and output: the node of each segment, and the position at which the segment ends."""

    __slots__ = ("ends", "nodes")

    def __init__(self, segments: Iterable[Segment]) -> None:
        self.nodes: list[int] = []
        self.ends: list[int] = []
        node = end = 0
        for name, tokens in segments:
            if tokens:
                node = hash((node, end, name))
                end += tokens
                self.nodes.append(node)
                self.ends.append(end)

    def segment_at(self, tokens: int) -> int:
        return bisect_left(self.ends, tokens)

    def prefix(self, tokens: int) -> tuple[int, int]:
        """The name of the first `tokens` tokens."""
        return self.nodes[bisect_left(self.ends, tokens)], tokens


class PrefixIndex:
    """The cached blocks of one KV group.

    Full attention blocks are listed in runs, under the node in which they end. A *mark* names one block by one
    position: a recurrent state, or an attention block that is partly filled. vLLM does not merge blocks of equal
    content, and a lookup finds the copy that was cached first, so the lists are in order of arrival.
    """

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._runs: dict[int, list[BlockRun]] = {}
        self._marks: dict[int, dict[int, list[BlockRun]]] = {}

    def new_run(self, first: int, end: int) -> BlockRun:
        return BlockRun(first, end, self._forget)

    def add(self, run: BlockRun, node: int) -> None:
        run.node = node
        self._runs.setdefault(node, []).append(run)

    def may_extend(self, run: BlockRun, node: int) -> bool:
        """Whether its holder may add blocks to a run without changing anything for another request."""
        return run.node == node and run.holders == 1 and not run.marks and self._runs[node][-1] is run

    def split(self, run: BlockRun, at: int) -> BlockRun:
        assert run.node is not None
        copies, rest = self._runs[run.node], split(run, at)
        copies.insert(copies.index(run) + 1, rest)
        return rest

    def leading_blocks(self, content: Content, limit: int) -> list[BlockRun]:
        """The unbroken row of cached blocks from the start, `limit` blocks at most."""
        found: list[BlockRun] = []
        at = 0
        for node, end in zip(content.nodes, content.ends, strict=True):
            stop = min(end // self._block_size, limit)
            while at < stop:
                run = self._earliest_copy(node, at, stop)
                if run is None:
                    return found
                found.append(run)
                at = run.end
        return found

    def _earliest_copy(self, node: int, at: int, stop: int) -> BlockRun | None:
        for run in self._runs.get(node, ()):
            if run.first <= at < run.end:
                found = self.split(run, at) if run.first < at else run
                if found.end > stop:
                    self.split(found, stop)
                return found
            if at < run.first < stop:
                stop = run.first  # an earlier copy takes over there
        return None

    def mark(self, run: BlockRun, prefix: tuple[int, int]) -> None:
        if prefix not in run.marks:
            node, tokens = prefix
            run.marks += (prefix,)
            self._marks.setdefault(node, {}).setdefault(tokens, []).append(run)

    def unmark(self, run: BlockRun) -> None:
        for node, tokens in run.marks:
            positions = self._marks[node]
            positions[tokens].remove(run)
            if not positions[tokens]:
                del positions[tokens]
            if not positions:
                del self._marks[node]
        run.marks = ()

    def marked(self, prefix: tuple[int, int]) -> BlockRun | None:
        node, tokens = prefix
        copies = self._marks.get(node, {}).get(tokens)
        return copies[0] if copies else None

    def marked_prefixes(self, content: Content, above: int, most: int) -> Iterator[tuple[int, int]]:
        """The marks on prefixes of `content` longer than `above` and no longer than `most`, longest first."""
        for segment in range(content.segment_at(most), content.segment_at(above) - 1, -1):
            node, end = content.nodes[segment], min(content.ends[segment], most)
            for tokens in sorted(self._marks.get(node, ()), reverse=True):
                if above < tokens <= end:
                    yield node, tokens

    def _forget(self, run: BlockRun) -> None:
        self.unmark(run)
        if run.node is not None:
            self._runs[run.node].remove(run)
            if not self._runs[run.node]:
                del self._runs[run.node]
