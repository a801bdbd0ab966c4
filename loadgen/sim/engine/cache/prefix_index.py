"""Finding one group's cached blocks by what they hold."""

from bisect import bisect_left
from collections.abc import Iterator

from loadgen.sim.engine.block_pool import BlockRow, BlockRun, CachedLine
from loadgen.sim.engine.text_tree import Content

WHOLE_LINE = 2**30


class PrefixIndex:
    """Full attention blocks are listed in runs, under the line on which they end, in a list for each `span` blocks.

    A *mark* names one block by one position: a recurrent state, or an attention block that is partly filled. vLLM
    does not merge blocks of equal content, and a lookup finds the copy that was cached first, so the lists are in
    order of arrival.
    """

    def __init__(self, group: int, block_size: int, span: int = WHOLE_LINE) -> None:
        self.group = group
        self._size = block_size
        self._span = span

    def stretch(self, content: Content, block: int, end: int) -> tuple[CachedLine, int, int]:
        """A block's line, the number of its list there, and how far below `end` that list serves this content."""
        place, number = bisect_left(content.ends, (block + 1) * self._size), block // self._span
        on_line, in_span = content.ends[place] // self._size, (number + 1) * self._span
        stop = on_line if on_line < in_span else in_span
        return content.lines[place], number, stop if stop < end else end

    def unbroken(self, content: Content, first: int, end: int) -> list[BlockRun]:
        """The cached blocks from `first` on, up to a gap or to `end`."""
        found: list[BlockRun] = []
        while first < end:
            line, number, stop = self.stretch(content, first, end)
            copies = line.runs.get(self.group << 32 | number, ())
            while first < stop:
                until = stop
                for run in copies:
                    if run.first <= first:
                        if first < run.end:
                            break
                    elif run.first < until:
                        until = run.first  # an earlier copy takes over there
                else:
                    return found
                if run.first < first:
                    run = run.split(first)
                if run.end > until:
                    run.split(until)
                found.append(run)
                first = run.end
        return found

    def last_cached(self, content: Content, end: int) -> int:
        """The end of the last cached block below `end`, or 0."""
        for place in range(bisect_left(content.ends, end * self._size), -1, -1):
            lists, first = content.lines[place].runs, content.ends[place - 1] // self._size if place else 0
            for number in range((end - 1) // self._span, first // self._span - 1, -1):
                if (copies := lists.get(self.group << 32 | number)) and (
                    ends := [run.end for run in copies if run.first < end]
                ):
                    return min(max(ends), end)
            end = first
        return 0

    def marked(self, line: CachedLine, tokens: int) -> BlockRun | None:
        copies = line.marks.get(self.group, {}).get(tokens)
        return copies[0] if copies else None

    def marked_prefixes(self, content: Content, above: int, most: int) -> Iterator[tuple[CachedLine, int]]:
        """The marks on prefixes of `content` longer than `above` and no longer than `most`, longest first."""
        for place in range(bisect_left(content.ends, most), bisect_left(content.ends, above) - 1, -1):
            line, end = content.lines[place], min(content.ends[place], most)
            for tokens in sorted(line.marks.get(self.group, ()), reverse=True):
                if above < tokens <= end:
                    yield line, tokens


def add_blocks(indexes: list[PrefixIndex], rows: list[BlockRow], content: Content, blocks: range) -> None:
    """Cache the same blank blocks in the row of each of some like groups."""
    first = blocks.start
    while first < blocks.stop:
        line, number, stop = indexes[0].stretch(content, first, blocks.stop)
        for index, row in zip(indexes, rows, strict=True):
            copies = line.runs.setdefault(index.group << 32 | number, [])
            last = copies[-1] if copies else None
            if last and last.end == first and last.holders == [row] and not last.marks:
                last.end = stop
            else:
                run = BlockRun(first, stop, line, [row], copies)
                copies.append(run)
                row.runs.append(run)
        line.changes += 1
        first = stop


def longest_mark(
    indexes: list[PrefixIndex], content: Content, above: int, most: int, unit: int
) -> tuple[int, list[BlockRun]]:
    """The longest prefix of whole units that is marked in every one of the groups, and its block in each."""
    for line, tokens in indexes[0].marked_prefixes(content, above, most):
        runs = [run for index in indexes if (run := index.marked(line, tokens))]
        if len(runs) == len(indexes) and tokens % unit == 0:
            return tokens, runs
    return 0, []
