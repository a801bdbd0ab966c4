"""Finding the whole number up to which something holds, in few tries, since each may be a simulation or a real run."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil, floor


@dataclass
class Bracket:
    """From a guess it takes strides that grow until it has passed the limit, and then halves the gap.

    A caller that cannot wait for each answer asks `next_try` and calls `tell` itself. Any other uses `find`.
    """

    least: int
    most: int
    guess: int | None = None  # without one, it halves the whole range
    stride: float = 1.0  # the first, as a share of the guess: 1 doubles or halves it
    close_enough: float = 0.0  # the gap that may be left, as a share of the limit
    within: int | None = None  # the highest that is known to hold
    beyond: int | None = None  # the lowest that is known not to

    def find(self, holds: Callable[[int], bool]) -> int | None:
        """The highest value that was found to hold, or None where not even the least does."""
        while (value := self.next_try()) is not None:
            self.tell(value, holds(value))
        return self.within

    def next_try(self) -> int | None:
        low = self.least - 1 if self.within is None else self.within
        high = self.most + 1 if self.beyond is None else self.beyond
        has_both = self.within is not None and self.beyond is not None
        if high - low <= max(1, self.close_enough * high * has_both):
            return None
        if has_both or self.guess is None:
            return (low + high) // 2
        if self.within is not None:
            value = ceil(low * (1 + self.stride))
        elif self.beyond is not None:
            value = floor(high / (1 + self.stride))
        else:
            value = self.guess
        return min(max(value, low + 1), high - 1)

    def tell(self, value: int, holds: bool) -> None:
        """It may also be told what is known already, in any order."""
        if self.within is not None or self.beyond is not None:
            self.stride = max(self.stride, min(1.0, 2 * self.stride))
        if holds:
            self.within = value if self.within is None else max(self.within, value)
        else:
            self.beyond = value if self.beyond is None else min(self.beyond, value)
