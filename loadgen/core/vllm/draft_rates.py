"""Draft acceptance as vLLM counts it: for each place, the chance that its draft and all before it pass."""

from collections.abc import Sequence
from itertools import pairwise

from loadgen.core.bracket import Bracket
from loadgen.core.errors import InputError

_CERTAIN = 2**30  # a chance is sought in so many parts


def check_rates(rates: Sequence[float], where: str) -> None:
    if not all(0 <= later <= earlier for earlier, later in pairwise([1, *rates])):
        raise InputError(
            f"{where} must be shares from 0 to 1 that never rise, not {list(rates)}: "
            "each is the chance that every draft up to its place passes."
        )


def extend_rates(rates: Sequence[float], tokens: int) -> tuple[float, ...]:
    """Cut the rates to `tokens`, or go on as if each deeper draft passed as often as the last one known."""
    known = [1.0, *rates]
    passing = known[-1] / known[-2] if known[-2] else 0.0
    deeper = (known[-1] * passing ** (depth + 1) for depth in range(tokens - len(rates)))
    return (*rates[:tokens], *deeper)


def length_of(rates: Sequence[float]) -> float:
    """The tokens that a step yields on average, with the model's own."""
    return 1 + sum(rates)


def rates_for(length: float, drafts: int) -> tuple[float, ...]:
    """The rates that yield this length where every draft passes as often as the one before it."""

    def rates(parts: int) -> list[float]:
        return [(parts / _CERTAIN) ** place for place in range(1, drafts + 1)]

    chance = Bracket(1, _CERTAIN - 1).find(lambda parts: length_of(rates(parts)) < length)
    return tuple(round(rate, 4) for rate in rates(chance or 0))
