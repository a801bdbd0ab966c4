"""What host memory holds, and what it evicts first.

vLLM names each chunk by a hash. Here a set of one request's chunks is one integer, with a bit for each position and
group, so that a long prompt takes a few operations and not a few thousand.
"""

from collections import OrderedDict, deque
from enum import Enum, auto
from itertools import count
from weakref import WeakKeyDictionary

from loadgen.sim.engine.bit_sets import highest, lowest, span, without
from loadgen.sim.engine.config import EngineConfig
from loadgen.sim.engine.text_tree import Content, TextLine


class _Order(Enum):
    """In which the chunks of one age are evicted."""

    LAST_FIRST = auto()  # once their request has ended, so that a prefix outlives what follows it
    LAST_FIRST_GROUPS_IN_ORDER = auto()  # while it is under way
    FIRST_FIRST = auto()  # as they were stored, where a request under way has no rank


class _LineChunks:
    """The chunks that end on one line of the text tree."""

    def __init__(self) -> None:
        self.held = self.being_stored = self.being_loaded = 0
        self.by_age: dict[_Age, int] = {}
        self.changes = 0  # goes up with each change to the first three


class Access:
    """The chunks that one request has stored, offered again or loaded. They are all renewed when it ends."""

    def __init__(self, content: Content, lines: dict[_LineChunks, int]) -> None:
        self.content = content  # which keeps its lines in the tree for as long as the host has their chunks
        self.lines = lines  # each with the keys that lie on it
        self.used = self.inserted = 0
        self.age: _Age | None = None

    def changes(self) -> int:
        changes = 0
        for line in self.lines:
            changes += line.changes
        return changes

    def on_host(self) -> tuple[int, int, int]:
        """Its chunks that the host has, and those that are being stored and being loaded."""
        held = being_stored = being_loaded = 0
        for line, keys in self.lines.items():
            held |= line.held & keys
            if line.being_stored:
                being_stored |= line.being_stored & keys
            if line.being_loaded:
                being_loaded |= line.being_loaded & keys
        return held, being_stored, being_loaded


class _Age:
    """A place in the order of eviction, which some chunks of one request share."""

    def __init__(self, access: Access, rank: int, order: _Order) -> None:
        self.access, self.rank, self.order = access, rank, order
        self.lines = 0  # on which it has chunks


class HostCache:
    def __init__(self, config: EngineConfig, chunks: int, chunk_sizes: list[int]) -> None:
        self._capacity = self._free = chunks
        self._unit, self._groups = config.hash_unit, len(chunk_sizes)  # the unit divides every position
        self._sizes = chunk_sizes
        self._ranks_by_request = config.rules.host_ranks_by_request
        self._stores_in_part = config.rules.host_stores_in_part
        self._lines: WeakKeyDictionary[TextLine, _LineChunks] = WeakKeyDictionary()
        self._ages: OrderedDict[_Age, None] = OrderedDict()  # oldest first
        self._ranks = count(1)
        self._loads: deque[tuple[Access, int]] = deque()
        self._longest = 0  # the tokens that these two cover:
        self._whole_chunks: list[int] = []  # each group's keys at the ends of its chunks,
        self._all_positions = 0  # and the first group's at every unit

    def open(self, content: Content) -> Access:
        if content.tokens > self._longest:
            self._longest = 2 * content.tokens
            self._whole_chunks = [self._every(size) << group for group, size in enumerate(self._sizes)]
            self._all_positions = self._every(self._unit)
        lines, start = {}, 0
        for line, end in zip(content.lines, content.ends, strict=True):
            if (chunks := self._lines.get(line)) is None:
                chunks = self._lines[line] = _LineChunks()
            lines[chunks], start = self.between(start, end), end
        return Access(content, lines)

    # Keys

    def _every(self, tokens: int) -> int:
        stride = tokens // self._unit * self._groups
        return span(0, stride * (self._longest // tokens + 2)) // span(0, stride)

    def key(self, group: int, tokens: int) -> int:
        return 1 << (tokens // self._unit * self._groups + group)

    def between(self, start: int, end: int) -> int:
        """All keys at positions above `start`, up to `end`."""
        return span((start // self._unit + 1) * self._groups, (end // self._unit + 1) * self._groups)

    def keys(self, group: int, first: int, end: int) -> int:
        """Those of chunks `first` to `end - 1`."""
        size = self._sizes[group]
        return self._whole_chunks[group] & self.between(first * size, end * size)

    def of_group(self, keys: int, group: int) -> int:
        return keys & (self._all_positions << group)

    def first_end(self, keys: int) -> int:
        """The position at which the first of some chunks ends."""
        return self.last_end(keys & -keys)

    def last_end(self, keys: int) -> int:
        return (keys.bit_length() - 1) // self._groups * self._unit

    # Copies

    def start_load(self, access: Access, keys: int) -> None:
        self._use(access, keys)
        self._loads.append((access, keys))
        for line, on_line in access.lines.items():
            if loaded := keys & on_line:
                line.being_loaded |= loaded
                line.changes += 1

    def finish_oldest_load(self) -> None:
        for line in self._loads.popleft()[0].lines:
            if not line.being_loaded:
                continue
            line.being_loaded = 0
            line.changes += 1
            for access, keys in self._loads:
                line.being_loaded |= keys & access.lines.get(line, 0)

    def start_store(self, access: Access, keys: int, *, spares_own: bool) -> tuple[int, int]:
        """Make room for those of the keys that are new. Gives the ones to store, and those left over."""
        held, being_stored, _ = access.on_host()
        self._use(access, without(keys, being_stored))
        new, left = without(keys, held), 0
        if (short := new.bit_count() - self._free) > 0:
            if short > self._capacity - self._free and not self._stores_in_part:
                return 0, new
            evicted, short = self._oldest(short, access, keys | access.inserted if spares_own else keys)
            if short and not self._stores_in_part:
                return 0, new
            left = highest(new, short)
            new ^= left
            for age, line, old in evicted:
                self._take_from(age, line, old)
                line.held ^= old
                line.changes += 1
                self._free += old.bit_count()
        if new:
            self._insert(access, new)
        return new, left

    def _insert(self, access: Access, new: int) -> None:
        self._free -= new.bit_count()
        access.inserted |= new
        for line, on_line in access.lines.items():
            if keys := new & on_line:
                line.held |= keys
                line.being_stored |= keys
                line.changes += 1
                if access.age:
                    _give_to(access.age, line, keys)
        for group in range(0 if access.age else self._groups):
            if keys := self.of_group(new, group):
                self._renew(self._new_age(access, _Order.FIRST_FIRST), keys)

    def finish_store(self, access: Access, keys: int) -> None:
        for line, on_line in access.lines.items():
            if stored := keys & on_line:
                line.being_stored ^= stored
                line.changes += 1

    # The order of eviction

    def _use(self, access: Access, keys: int) -> None:
        if self._ranks_by_request and (fresh := without(keys, access.used)):
            access.age = access.age or self._new_age(access, _Order.LAST_FIRST_GROUPS_IN_ORDER)
            self._renew(access.age, fresh)
        access.used |= keys

    def finish(self, access: Access) -> None:
        age = self._new_age(access, _Order.LAST_FIRST)
        self._renew(age, access.used)
        if access.age:
            del self._ages[access.age]
        if not age.lines:
            del self._ages[age]
        access.age, access.used, access.inserted = None, 0, 0

    def _new_age(self, access: Access, order: _Order) -> _Age:
        age = _Age(access, next(self._ranks), order)
        self._ages[age] = None
        return age

    def _renew(self, age: _Age, keys: int) -> None:
        """Those of the keys that the host has are from now on no older than `age`."""
        for line, on_line in age.access.lines.items():
            if not (renewed := keys & on_line & line.held):
                continue
            for other, theirs in list(line.by_age.items()):
                if shared := theirs & renewed:
                    if other.rank < age.rank:
                        self._take_from(other, line, shared)
                    else:
                        renewed ^= shared
            if renewed:
                _give_to(age, line, renewed)

    def _take_from(self, age: _Age, line: _LineChunks, keys: int) -> None:
        if rest := line.by_age[age] ^ keys:
            line.by_age[age] = rest
            return
        del line.by_age[age]
        age.lines -= 1
        if not age.lines and age is not age.access.age:
            del self._ages[age]

    def _oldest(self, short: int, access: Access, spared: int) -> tuple[list[tuple[_Age, _LineChunks, int]], int]:
        """So many chunks that may be evicted, and how many there are too few."""
        found: list[tuple[_Age, _LineChunks, int]] = []
        for age in self._ages:
            if not age.lines:
                continue
            for line in age.access.lines if age.order is _Order.FIRST_FIRST else reversed(age.access.lines):
                if not (keys := line.by_age.get(age, 0)):
                    continue
                keys = without(keys, line.being_stored | line.being_loaded | (spared & access.lines.get(line, 0)))
                if (chunks := keys.bit_count()) >= short:
                    return [*found, (age, line, self._first_evicted(keys, short, age.order))], 0
                if chunks:
                    found.append((age, line, keys))
                    short -= chunks
        return found, short

    def _first_evicted(self, keys: int, chunks: int, order: _Order) -> int:
        if order is _Order.FIRST_FIRST:
            return lowest(keys, chunks)
        evicted = highest(keys, chunks)
        if order is _Order.LAST_FIRST or self._groups == 1:
            return evicted
        end = self.first_end(evicted)
        at_end = keys & self.between(end - self._unit, end)
        return without(evicted, at_end) | lowest(at_end, (evicted & at_end).bit_count())


def _give_to(age: _Age, line: _LineChunks, keys: int) -> None:
    before = line.by_age.get(age, 0)
    age.lines += not before
    line.by_age[age] = before | keys
