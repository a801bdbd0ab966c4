"""Finding what prompts share, from the pieces that they are made of: hashed blocks, or stretches of text.

A *strand* is a row of pieces that grows at its end. A prompt follows strands from a root, and starts a new one where
it first differs from all before it. Each strand becomes a segment, so even a long conversation has only a few, and
their names are serial numbers, which give nothing away.
"""

from array import array
from collections import OrderedDict
from collections.abc import Iterable
from itertools import compress, count
from operator import ne
from typing import TypeVar

from msgspec import Struct

from loadgen.core.shape import Prompt, Segment
from loadgen.workload.traces.notes import Notes

V = TypeVar("V")

MOST_PREFIXES = 200_000  # many times what a server's cache holds
_FORGOT = (
    "The trace has more distinct prefixes than are remembered at a time, which is many times what a server holds. "
    "One that returns after so many others counts as new, so the best possible reuse may be a little higher."
)
MOST_NEW_PIECES = 4_000_000  # between two clear-outs: about a gigabyte of distinct text


class RecentPrefixes(OrderedDict[int, V]):
    """Keeps the search for shared prefixes within a fixed memory, by forgetting the one unused longest."""

    def __init__(self, notes: Notes) -> None:
        super().__init__()
        self._notes = notes

    def keep(self, key: int, value: V) -> None:
        self[key] = value
        self.move_to_end(key)
        if len(self) > MOST_PREFIXES:
            self.popitem(last=False)
            self._notes.add(_FORGOT)

    def forget_older_half(self) -> None:
        for _ in range(len(self) // 2):
            self.popitem(last=False)
            self._notes.add(_FORGOT)


class _Strand(Struct, gc=False):
    name: str
    stem: Prompt  # all that comes before it
    hashes: "array[int]"
    ends: "array[int]"  # in tokens from the strand's start


class Position(Struct, gc=False):
    """The end of the first `pieces` pieces of a strand."""

    strand: _Strand
    pieces: int

    def prompt(self) -> Prompt:
        strand = self.strand
        tokens = strand.ends[self.pieces - 1] if self.pieces else 0
        return (*strand.stem, Segment(strand.name, tokens)) if tokens else strand.stem


class PrefixTree:
    def __init__(self, notes: Notes) -> None:
        self._branches = RecentPrefixes[_Strand](notes)
        self._strands = self._new_pieces = 0

    def new_root(self) -> Position:
        """Prompts from different roots share nothing."""
        self._strands += 1
        return Position(_Strand(f"s{self._strands}", (), array("q"), array("I")), 0)

    def follow(self, start: Position, pieces: "array[int]") -> tuple[Position, int]:
        """How far earlier prompts went the same way: the place, and the number of pieces up to it."""
        strand, at, done, total = start.strand, start.pieces, 0, len(pieces)
        while True:
            ours = strand.hashes[at : at + total - done]
            theirs = pieces[done : done + len(ours)]
            alike = len(ours) if ours == theirs else next(compress(count(), map(ne, ours, theirs)))
            at, done = at + alike, done + alike
            if done == total or (branch := self._branches.get(fork := hash((strand.name, at, pieces[done])))) is None:
                return Position(strand, at), done
            self._branches.move_to_end(fork)
            strand, at = branch, 0

    def grow(self, start: Position, pieces: "array[int]", ends: Iterable[int], name: str | None = None) -> Position:
        """Add the pieces at which `follow` stopped. `ends` are in tokens from `start`. A `name` starts a strand."""
        if not pieces:
            return start
        self._new_pieces += len(pieces)
        if self._new_pieces > MOST_NEW_PIECES:
            self._branches.forget_older_half()
            self._new_pieces = 0
        strand = start.strand
        if name or start.pieces < len(strand.hashes):
            return Position(self._branch(start, pieces, list(ends), name), len(pieces))
        strand.ends.extend(map((strand.ends[-1] if strand.ends else 0).__add__, ends))
        strand.hashes.extend(pieces)
        return Position(strand, len(strand.hashes))

    def set_aside(self, start: Position, piece: "array[int]", size: int, used: int) -> Prompt:
        """A prompt that ends within a piece. That gets a strand of its own, and leaves this one free to grow."""
        strand = self._branch(start, piece, [size])
        return (*strand.stem, Segment(strand.name, used))

    def _branch(self, start: Position, pieces: "array[int]", ends: list[int], name: str | None = None) -> _Strand:
        self._strands += 1
        strand = _Strand(name or f"s{self._strands}", start.prompt(), pieces, array("I", ends))
        self._branches.keep(hash((start.strand.name, start.pieces, pieces[0])), strand)
        return strand
