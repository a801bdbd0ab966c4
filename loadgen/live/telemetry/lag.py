"""The client's own delays: measuring them, and keeping the interpreter's short."""

import asyncio
import gc
import sys
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from time import perf_counter
from typing import NamedTuple

LAG_INTERVAL_S = 0.05
TOOL_TURN_S = 0.0002
NOTICEABLE_WAIT_S = 0.02
NOTICEABLE_SHARE = 0.05


class Lag(NamedTuple):
    median_s: float
    p99_s: float


class LoopLag:
    """How late the event loop wakes a sleeper, which is how late it may stamp a token."""

    def __init__(self) -> None:
        self._milliseconds = Counter[int]()

    async def keep_measuring(self) -> None:
        while True:
            due = perf_counter() + LAG_INTERVAL_S
            await asyncio.sleep(LAG_INTERVAL_S)
            late = max(0, round((perf_counter() - due) * 1000))
            self._milliseconds.update(range(late, -1, -round(LAG_INTERVAL_S * 1000)))  # and each probe that it missed

    def so_far(self) -> Lag | None:
        return Lag(self._percentile_s(0.5), self._percentile_s(0.99)) if self._milliseconds else None

    def _percentile_s(self, share: float) -> float:
        lags = sorted(self._milliseconds)
        ranks = list(accumulate(self._milliseconds[lag] for lag in lags))
        return lags[bisect_left(ranks, share * ranks[-1])] / 1000


def worst(lags: Iterable[Lag | None]) -> Lag | None:
    """Of several processes."""
    known = list(filter(None, lags))
    return Lag(*map(max, zip(*known, strict=True))) if known else None


def noticeable_wait(waited_s: float, served_s: float, steps: int) -> float | None:
    """The share of their time for which agents waited for the client.

    A loop that is never late can still be too busy: then replies queue for it, and the server waits for requests.
    """
    share = waited_s / (waited_s + served_s) if steps and waited_s > NOTICEABLE_WAIT_S * steps else 0
    return round(share, 4) if share > NOTICEABLE_SHARE else None


@contextmanager
def short_pauses() -> Iterator[None]:
    """Else a full collection walks every module and a whole trace, and a tool's thread keeps the GIL 5 ms at a time."""
    usual_turn_s = sys.getswitchinterval()
    sys.setswitchinterval(TOOL_TURN_S)
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
        sys.setswitchinterval(usual_turn_s)
