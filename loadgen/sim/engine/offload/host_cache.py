"""What host memory holds, and what it evicts first."""

from collections import OrderedDict, deque
from collections.abc import Iterable
from itertools import filterfalse, islice, repeat

from loadgen.sim.engine.cache.text_line import TextLine
from loadgen.sim.engine.cache.text_tree import Content

# A chunk's key is one number: its line, then the position at which it ends, then its group. A branch has a higher
# number than its parent, so keys sort by position. The factors are odd, or the keys would collide in a dict.
_POSITION, _LINE = 1021, 2**40 + 15


class HostCache:
    """A chunk is as old as its first copy, or as the end of the last request that loaded it or offered it again."""

    def __init__(self, chunks: int, unit: int) -> None:
        self.capacity = chunks
        self._unit = unit  # divides every position
        self.chunks: OrderedDict[int, TextLine] = OrderedDict()  # oldest first; the line is kept alive for its number
        self.being_stored: set[int] = set()
        self.being_loaded: set[int] = set()
        self._loads: deque[list[int]] = deque()

    def key(self, content: Content, group: int, tokens: int) -> int:
        return content.line_at(tokens).number * _LINE + tokens // self._unit * _POSITION + group

    def keys(self, content: Content, group: int, size: int, first: int, end: int) -> list[int]:
        """Those of chunks `first` to `end - 1`, of `size` tokens each."""
        keys: list[int] = []
        for line, line_end in zip(content.lines, content.ends, strict=True):
            if (stop := min(line_end // size, end)) > first:
                base, stride = line.number * _LINE + group, size // self._unit * _POSITION
                keys += range(base + (first + 1) * stride, base + (stop + 1) * stride, stride)
                first = stop
        return keys

    def start_load(self, keys: list[int]) -> None:
        self._loads.append(keys)
        self.being_loaded.update(keys)

    def finish_oldest_load(self) -> None:
        self._loads.popleft()
        self.being_loaded = set().union(*self._loads)

    def presence(self, keys: list[int]) -> bytes:
        return bytes(map(self.chunks.__contains__, keys))

    def make_room(self, keys: list[int], line: TextLine) -> list[int] | None:
        """Reserve chunks for those of the keys that are new, and return them. It is all of them or None."""
        new = list(filterfalse(self.chunks.__contains__, keys))
        if (short := len(self.chunks) + len(new) - self.capacity) > 0:
            idle: Iterable[int] = self.chunks
            for kept in filter(None, (self.being_stored, self.being_loaded, set(keys) if len(new) < len(keys) else ())):
                idle = filterfalse(kept.__contains__, idle)
            if len(evicted := list(islice(idle, short))) < short:
                return None
            deque(map(self.chunks.pop, evicted), maxlen=0)
        self.chunks.update(zip(new, repeat(line)))
        self.being_stored.update(new)
        return new

    def refresh(self, keys: list[int]) -> None:
        """Last chunk first, so that a prefix outlives what follows it."""
        held = sorted(filter(self.chunks.__contains__, keys), reverse=True)
        deque(map(self.chunks.move_to_end, held), maxlen=0)
