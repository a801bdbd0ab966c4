"""Prompts that were recorded as the hashes of their blocks."""

from array import array
from collections.abc import Sequence

from loadgen.core.shape import Prompt, Segment, first_tokens
from loadgen.workload.traces.records import Record
from loadgen.workload.traces.tasks.prefix_tree import Position, PrefixTree

BlockIds = list[int | str]


class BlockScope:
    """Within one scope, prompts share the blocks for which their ids agree from the start."""

    def __init__(self, tree: PrefixTree, block_size: int) -> None:
        self._tree = tree
        self._root: Position = tree.new_root()
        self._block_size = block_size

    def prompt(self, ids: Sequence[int | str], tokens: int, name: str, record: Record) -> Prompt:
        """A last, partial block may have an id. If it has none it is the request's own, and is called `name`."""
        size = self._block_size
        if abs(tokens - len(ids) * size) >= size:
            raise record.fault(
                f"a prompt of {tokens:,} tokens cannot have {len(ids):,} `hash_ids` for blocks of {size} tokens. "
                "Mend or remove that record."
            )
        pieces, whole = array("q", map(hash, ids)), tokens // size
        place, count = self._tree.follow(self._root, pieces)
        if count < whole:
            place = self._tree.grow(place, pieces[count:whole], range(size, (whole - count + 1) * size, size))
        if not (rest := tokens - whole * size):
            return place.prompt()
        if count > whole:
            return first_tokens(place.prompt(), tokens)
        if whole < len(ids):
            return self._tree.set_aside(place, pieces[whole:], size, rest)
        return (*place.prompt(), Segment(name, rest))
