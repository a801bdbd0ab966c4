"""The client's own delays: measuring them, and keeping the interpreter's short."""

import asyncio
import gc
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from time import perf_counter

LAG_INTERVAL_S = 0.05
TOOL_TURN_S = 0.0002
NOTICEABLE_WAIT_S = 0.02
NOTICEABLE_SHARE = 0.05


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

    @property
    def p99_s(self) -> float | None:
        lags = sorted(self._milliseconds)
        ranks = accumulate(self._milliseconds[lag] for lag in lags)
        needed = 0.99 * self._milliseconds.total()
        return next((lag / 1000 for lag, rank in zip(lags, ranks, strict=True) if rank >= needed), None)


def overload_warnings(waited_s: float, served_s: float, steps: int) -> Iterator[str]:
    """A loop that is never late can still be too busy: then replies queue for it, and the server waits for requests."""
    if (
        steps
        and waited_s > NOTICEABLE_WAIT_S * steps
        and (share := waited_s / (waited_s + served_s)) > NOTICEABLE_SHARE
    ):
        yield (
            f"Agents spent {share:.0%} of their time waiting for the client, so the client, not only the server, "
            "shaped these rates. Split the agents over more processes with --workers, each with a core of its own."
        )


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
