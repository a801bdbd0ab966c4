"""What keeps the search for shared prefixes within a fixed memory, however long the trace."""

from collections import OrderedDict
from typing import Generic, TypeVar

from loadgen.workload.traces.notes import Notes

V = TypeVar("V")

MOST_PREFIXES = 200_000  # many times what a server's cache holds
_FORGOT = (
    "The trace has more distinct prefixes than are remembered at a time, which is many times what a server holds. "
    "One that returns after so many others counts as new, so the best possible reuse may be a little higher."
)


class RecentPrefixes(Generic[V]):
    """Forgets the one that has gone unused longest."""

    def __init__(self, notes: Notes) -> None:
        self._values = OrderedDict[int, V]()
        self._notes = notes

    def get(self, key: int) -> V | None:
        return self._values.get(key)

    def keep(self, key: int, value: V) -> V:
        self._values[key] = value
        self._values.move_to_end(key)
        if len(self._values) > MOST_PREFIXES:
            self._values.popitem(last=False)
            self._notes.add(_FORGOT)
        return value

    def forget_older_half(self) -> None:
        for _ in range(len(self._values) // 2):
            self._values.popitem(last=False)
            self._notes.add(_FORGOT)
