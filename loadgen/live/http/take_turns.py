"""Taking the costly moments of many streams one at a time.

The event loop runs all that is ready before it looks at its sockets again. When 64 replies end together, decoding them
and sending 64 new requests would keep it from timing any token for tens of milliseconds.
"""

import asyncio
from collections import deque
from collections.abc import Callable


class Turns:
    """One job for every second pass of the loop, which leaves a pass for whatever the job wakes."""

    def __init__(self) -> None:
        self._senders = deque[asyncio.Future[None]]()
        self._readers = deque[Callable[[], None]]()
        self._busy = False

    async def to_send(self) -> None:
        """Senders go first: a reply that waits has its time already, but a request that waits idles the server."""
        turn = asyncio.get_running_loop().create_future()
        self._senders.append(turn)
        self._begin()
        await turn

    def to_read(self, job: Callable[[], None]) -> None:
        self._readers.append(job)
        self._begin()

    def _begin(self) -> None:
        if not self._busy:
            self._busy = True
            asyncio.get_running_loop().call_soon(self._next)

    def _next(self) -> None:
        if not self._senders and not self._readers:
            self._busy = False
            return
        loop = asyncio.get_running_loop()
        loop.call_soon(loop.call_soon, self._next)
        if not self._senders:
            self._readers.popleft()()
        elif not (turn := self._senders.popleft()).cancelled():
            turn.set_result(None)
