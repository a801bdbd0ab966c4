"""Finding what prompts share, from the pieces that they are made of: hashed blocks, or stretches of text.

A *strand* is a row of pieces that grows at its end. A prompt follows strands from a root, and starts a new one where
it first differs from all before it. Each strand becomes a segment, so even a long conversation has only a few, and
their names are serial numbers, which give nothing away.
"""

from array import array
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from msgspec import Struct

from loadgen.core.shape import Prompt, Segment
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.recent import RecentPrefixes

P = TypeVar("P", bound=Hashable)


class _Strand(Struct, gc=False):
    number: int
    stem: "Position | None"
    hashes: "array[int]"
    ends: "array[int]"  # in tokens from the strand's start


class Position(Struct, gc=False):
    """The end of the first `pieces` pieces of a strand."""

    strand: _Strand
    pieces: int

    def prompt(self) -> Prompt:
        segments = []
        place: Position | None = self
        while place:
            if place.pieces and (tokens := place.strand.ends[place.pieces - 1]):
                segments.append(Segment(f"s{place.strand.number}", tokens))
            place = place.strand.stem
        return tuple(reversed(segments))


class PrefixTree:
    def __init__(self, notes: Notes) -> None:
        self._branches = RecentPrefixes[_Strand](notes)
        self._strands = 0

    def new_root(self) -> Position:
        """Prompts from different roots share nothing."""
        return Position(self._new_strand(None), 0)

    def follow(self, start: Position, pieces: Iterable[P], tokens_in: Callable[[P], int]) -> Position:
        """Where these pieces lead. Only those that are new at their place are sized."""
        strand, at = start.strand, start.pieces
        for piece in pieces:
            key = hash(piece)
            if at < len(strand.hashes) and strand.hashes[at] != key:
                strand, at = self._branch(Position(strand, at), key), 0
            if at == len(strand.hashes):
                strand.hashes.append(key)
                strand.ends.append(tokens_in(piece) + (strand.ends[-1] if at else 0))
            at += 1
        return Position(strand, at)

    def _branch(self, stem: Position, key: int) -> _Strand:
        fork = hash((stem.strand.number, stem.pieces, key))
        return self._branches.keep(fork, self._branches.get(fork) or self._new_strand(stem))

    def _new_strand(self, stem: Position | None) -> _Strand:
        self._strands += 1
        return _Strand(self._strands, stem, array("q"), array("I"))
