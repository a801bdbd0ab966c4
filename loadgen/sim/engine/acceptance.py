"""How many draft tokens pass. Rates are vLLM's `synthetic_acceptance_rates`: the chance that drafts 0 to i all do."""

from collections.abc import Callable, Sequence
from random import Random
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

DRAWS_AT_ONCE = 2**14


class Verifier(Protocol):
    """The fate of one request's drafts."""

    def verify(self, drafts: int) -> int:
        """How many of the next step's drafts pass."""

    def foresee(self, steps: int) -> NDArray[np.int64]:
        """The tokens that it will have gained after 0 to `steps` more steps, each with every draft."""

    def skip(self, steps: int) -> bytes:
        """Verifies so many of those steps, and gives the drafts that pass in each."""


Acceptance = Callable[[int], Verifier]  # makes the verifier of a request with so many output tokens


class RandomAcceptance:
    """Draws all of a request's luck when it arrives, so that it does not depend on how the engine is stepped."""

    def __init__(self, rates: Sequence[float], seed: int) -> None:
        self._at_most = [1 - rate for rate in rates]
        self._passes, self._totals, self._used = b"", np.zeros(1, np.int64), 0
        if rates:  # numpy draws what Python's generator would, many at a time
            state = Random(f"acceptance/{seed}").getstate()[1]
            self._rng = np.random.RandomState(0)
            self._rng.set_state(("MT19937", np.array(state[:-1], np.uint32), state[-1], 0, 0.0))

    def __call__(self, output_tokens: int) -> Verifier:
        if self._used + output_tokens > len(self._passes):
            draws = max(output_tokens, DRAWS_AT_ONCE)
            luck = self._rng.random_sample(draws) if self._at_most else np.zeros(draws)
            passes = np.zeros(len(luck), np.uint8)
            for at_most in self._at_most:
                passes += luck >= at_most
            self._passes, self._used = self._passes[self._used :] + passes.tobytes(), 0
            gains = np.frombuffer(b"\0" + self._passes, np.uint8)
            self._totals = np.cumsum(gains, dtype=np.int64) + np.arange(len(gains))
        verifier = _Drawn(self._passes, self._totals, self._used)
        if self._at_most:  # without rates no draft passes, and all requests can share their luck
            self._used += output_tokens
        return verifier


class _Drawn:
    def __init__(self, passes: bytes, totals: NDArray[np.int64], step: int) -> None:
        self._passes = passes
        self._totals = totals  # the tokens of all steps before each
        self._step = step

    def verify(self, drafts: int) -> int:
        self._step += 1
        passes = self._passes[self._step - 1]
        return passes if passes < drafts else drafts

    def foresee(self, steps: int) -> NDArray[np.int64]:
        totals = self._totals[self._step : self._step + steps + 1]
        gained: NDArray[np.int64] = totals - totals[0]
        return gained

    def skip(self, steps: int) -> bytes:
        self._step += steps
        return self._passes[self._step - steps : self._step]
