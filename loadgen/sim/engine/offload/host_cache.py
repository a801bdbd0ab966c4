"""What host memory holds, and what it evicts first."""

from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from itertools import count, filterfalse, islice, repeat

from loadgen.sim.engine.config import EngineConfig
from loadgen.sim.engine.text_tree import Content, TextLine

# A chunk's key is one number: its line, then the position at which it ends, then its group. A branch has a higher
# number than its parent, so keys sort by position. The factors are odd, or the keys would collide in a dict.
_POSITION, _LINE = 1021, 2**40 + 15


class Access:
    """The chunks that one request has stored, offered again or loaded. They are all renewed when it ends."""

    def __init__(self, line: TextLine) -> None:
        self.line = line  # kept alive for its number, and its parents', while a chunk refers to this
        self.rank = 0  # the time of its first access, and later of its end
        self.has_ended = False
        self.used: list[int] = []
        self.inserted: list[int] = []


class HostCache:
    def __init__(self, config: EngineConfig, chunks: int) -> None:
        self.capacity = chunks
        self._unit = config.hash_unit  # divides every position
        self._ranks_by_request = config.rules.host_ranks_by_request
        self._stores_in_part = config.rules.host_stores_in_part
        self.chunks: OrderedDict[int, Access] = OrderedDict()  # by age, but for those ranked with a request under way
        self.being_stored: set[int] = set()
        self.being_loaded: set[int] = set()
        self._loads: deque[list[int]] = deque()
        self._ranks = count(1)
        self._under_way: list[Access] = []  # by rank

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

    def group_and_end(self, key: int) -> tuple[int, int]:
        units, group = divmod(key % _LINE, _POSITION)
        return group, units * self._unit

    def presence(self, keys: list[int]) -> bytes:
        return bytes(map(self.chunks.__contains__, keys))

    def start_load(self, keys: list[int], access: Access) -> None:
        self._use(keys, access)
        self._loads.append(keys)
        self.being_loaded.update(keys)

    def finish_oldest_load(self) -> None:
        self._loads.popleft()
        self.being_loaded = set().union(*self._loads)

    def _use(self, keys: list[int], access: Access) -> None:
        if self._ranks_by_request and keys:
            if not access.rank:
                access.rank = next(self._ranks)
                self._under_way.append(access)
            chunks = self.chunks
            held = list(filter(chunks.__contains__, keys))
            for key in filterfalse(set(access.used).__contains__, held) if held and access.used else held:
                if chunks[key].rank < access.rank:
                    chunks[key] = access
        access.used += keys

    def start_store(self, keys: list[int], access: Access, *, spares_own: bool) -> tuple[list[int], list[int]]:
        """Make room for those of the keys that are new. Gives the ones to store, and by position those left over."""
        self._use(list(filterfalse(self.being_stored.__contains__, keys)), access)
        new = list(filterfalse(self.chunks.__contains__, keys))
        left: list[int] = []
        if (short := len(self.chunks) + len(new) - self.capacity) > 0:
            idle: Iterable[int] = self._oldest_first() if self._under_way else self.chunks
            own = {*(keys if len(new) < len(keys) else ()), *(access.inserted if spares_own else ())}
            for kept in filter(None, (self.being_stored, self.being_loaded, own)):
                idle = filterfalse(kept.__contains__, idle)
            if len(evicted := list(islice(idle, short))) < short:
                access.used = list(dict.fromkeys(access.used))  # they will be offered again
                if not self._stores_in_part:
                    return [], new
                new.sort()
                new, left = new[: len(evicted) - short], new[len(evicted) - short :]
            deque(map(self.chunks.pop, evicted), maxlen=0)
        self.chunks.update(zip(new, repeat(access)))
        self.being_stored.update(new)
        access.inserted += new
        return new, left

    def _oldest_first(self) -> Iterator[int]:
        under_way = self._under_way[::-1]
        for key, access in self.chunks.items():
            if access.has_ended:
                while under_way and under_way[-1].rank < access.rank:
                    yield from self._ranked_with(under_way.pop())
                yield key
        while under_way:
            yield from self._ranked_with(under_way.pop())

    def _ranked_with(self, access: Access) -> list[int]:
        """Last chunk first, and the groups in order."""
        keys = {key for key in access.used if self.chunks.get(key) is access}
        return sorted(keys, key=lambda key: 2 * (key % _LINE % _POSITION) - key)

    def finish(self, access: Access) -> None:
        """Last chunk first, so that a prefix outlives what follows it."""
        held = sorted(filter(self.chunks.__contains__, access.used), reverse=True)
        deque(map(self.chunks.move_to_end, held), maxlen=0)
        if access.rank:
            self._under_way.remove(access)
            self.chunks.update(zip(held, repeat(access)))
            access.rank = next(self._ranks)
        access.has_ended, access.used, access.inserted = True, [], []
