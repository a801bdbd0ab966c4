"""Prompts that were recorded as the hashes of their blocks."""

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
        pieces = list(map(hash, ids))
        known, count = self._tree.follow(self._root, pieces)
        hashed = self._tree.grow(known, pieces[count:], range(size, (len(ids) - count + 1) * size, size)).prompt()
        return first_tokens((*hashed, Segment(name, size)), tokens)
