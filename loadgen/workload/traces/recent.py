"""What keeps the search for shared prefixes within a fixed memory, however long the trace."""

from collections import OrderedDict
from typing import TypeVar

from loadgen.workload.traces.notes import Notes

V = TypeVar("V")

MOST_PREFIXES = 200_000  # many times what a server's cache holds
_FORGOT = (
    "The trace has more distinct prefixes than are remembered at a time, which is many times what a server holds. "
    "One that returns after so many others counts as new, so the best possible reuse may be a little higher."
)


class RecentPrefixes(OrderedDict[int, V]):
    """Forgets the one that has gone unused longest."""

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
