"""How many draft tokens pass. Rates are vLLM's `synthetic_acceptance_rates`: the chance that drafts 0 to i all do."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import repeat, starmap
from random import Random
from typing import Protocol


class Verifier(Protocol):
    """The fate of one request's drafts."""

    def verify(self, drafts: int) -> int:
        """How many of the next step's drafts pass."""

    def foresee(self, steps: int) -> list[int]:
        """What `verify` would say of the next steps, each with every draft."""

    def skip(self, steps: int) -> None: ...


Acceptance = Callable[[int], Verifier]  # makes the verifier of a request with so many output tokens


class RandomAcceptance:
    """Draws all of a request's luck when it arrives, so that it does not depend on how the engine is stepped."""

    def __init__(self, rates: Sequence[float], seed: int) -> None:
        self._rng = Random(f"acceptance/{seed}")
        self._at_most = [1 - rate for rate in rates] + [1.0]

    def __call__(self, output_tokens: int) -> Verifier:
        if len(self._at_most) == 1:
            return CreditVerifier(())
        luck = starmap(self._rng.random, repeat((), output_tokens))  # `choices` takes twice as long
        return _Drawn(list(map(bisect_right, repeat(self._at_most), luck)))


class _Drawn:
    def __init__(self, passes: list[int]) -> None:
        self._passes = passes
        self._step = 0

    def verify(self, drafts: int) -> int:
        self._step += 1
        passes = self._passes[self._step - 1]
        return passes if passes < drafts else drafts

    def foresee(self, steps: int) -> list[int]:
        return self._passes[self._step : self._step + steps]

    def skip(self, steps: int) -> None:
        self._step += steps


class CreditVerifier:
    """No chance at all: each draft earns its rate, in thousandths, and every whole credit is a draft that passes."""

    def __init__(self, rates: Sequence[float]) -> None:
        self._earnings = [round(rate * 1000) for rate in rates]
        self._credit = 500

    def verify(self, drafts: int) -> int:
        passed, self._credit = divmod(self._credit + sum(self._earnings[:drafts]), 1000)
        return passed

    def foresee(self, steps: int) -> list[int]:
        earning = sum(self._earnings)
        return [((self._credit + step * earning) % 1000 + earning) // 1000 for step in range(steps)]

    def skip(self, steps: int) -> None:
        self._credit = (self._credit + steps * sum(self._earnings)) % 1000
