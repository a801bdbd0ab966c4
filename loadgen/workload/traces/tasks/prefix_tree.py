"""Finding what prompts share, from the pieces that they are made of: hashed blocks, or stretches of text.

A *strand* is a row of pieces that grows at its end. A prompt follows strands from a root, and starts a new one where
it first differs from all before it. Each strand becomes a segment, so even a long conversation has only a few, and
their names are serial numbers, which give nothing away.
"""

from array import array
from collections.abc import Iterable, Sequence
from itertools import compress, count
from operator import ne

from msgspec import Struct

from loadgen.core.shape import Prompt, Segment
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.recent import RecentPrefixes

MOST_NEW_PIECES = 4_000_000  # between two clear-outs: about a gigabyte of distinct text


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
        self._strands = self._new_pieces = 0

    def new_root(self) -> Position:
        """Prompts from different roots share nothing."""
        return Position(self._new_strand(None), 0)

    def follow(self, start: Position, pieces: Sequence[int]) -> tuple[Position, int]:
        """How far earlier prompts went the same way: the place, and the number of pieces up to it."""
        strand, at, done = start.strand, start.pieces, 0
        pieces = array("q", pieces)
        while done < len(pieces):
            alike = _alike(strand.hashes[at : at + len(pieces) - done], pieces[done:])
            at, done = at + alike, done + alike
            if done == len(pieces) or at == len(strand.hashes):
                break
            if (branch := self._branches.get(fork := hash((strand.number, at, pieces[done])))) is None:
                break
            strand, at = self._branches.keep(fork, branch), 0
        return Position(strand, at), done

    def grow(self, start: Position, pieces: Sequence[int], ends: Iterable[int]) -> Position:
        """Add the pieces at which `follow` stopped. `ends` are in tokens from `start`."""
        if not pieces:
            return start
        strand = start.strand
        if start.pieces < len(strand.hashes):
            strand = self._branches.keep(hash((strand.number, start.pieces, pieces[0])), self._new_strand(start))
        before = strand.ends[-1] if strand.ends else 0
        strand.hashes.extend(pieces)
        strand.ends.extend(map(before.__add__, ends))
        self._new_pieces += len(pieces)
        if self._new_pieces > MOST_NEW_PIECES:
            self._branches.forget_older_half()
            self._new_pieces = 0
        return Position(strand, len(strand.hashes))

    def _new_strand(self, stem: Position | None) -> _Strand:
        self._strands += 1
        return _Strand(self._strands, stem, array("q"), array("I"))


def _alike(ours: "array[int]", theirs: "array[int]") -> int:
    """How many pieces agree from the start. `theirs` is at least as long."""
    if ours == theirs[: len(ours)]:
        return len(ours)
    return next(compress(count(), map(ne, ours, theirs)))
