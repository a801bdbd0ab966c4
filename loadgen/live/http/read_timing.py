"""Timing each read as it arrives, and keeping the middle of a stream off the event loop's books.

After a reply's first token only its end needs a time. Parsing HTTP and waking a task for every chunk in between is
most of what a streaming client costs, so those reads are set aside and handed to aiohttp in one piece.
"""

import asyncio
import re
from collections import deque
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import NamedTuple, cast

# A chunked body cannot end with a read that ends like this. Any other read is passed on promptly, so a server that
# frames its events differently costs more to read, but is read no less correctly.
_ENDS_ON_AN_EVENT = b"}\n\n\r\n"
_MAX_HELD_READS = 256  # bounds the pause that decoding them all at once causes the other streams


class Turns:
    """Takes the costly moments of many streams one at a time: a job for every second pass of the loop.

    The loop runs all that is ready before it looks at its sockets again. When 64 replies end together, decoding them
    and sending 64 new requests would keep it from timing any token for tens of milliseconds.
    """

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


class Pulse:
    """Set by any output on any stream, and cleared by whoever watches for a stalled server."""

    beat = False


class _Piece(NamedTuple):
    arrived_at: float  # of its last read
    reads: list[bytes]


class ReadTimer(asyncio.Protocol):
    """Stands between a connection and aiohttp for as long as the connection lives.

    Until `hold`, each read is passed on in a turn of its own, so that the first token has the time of its own read.
    """

    def __init__(self, transport: asyncio.Transport, pulse: Pulse, turns: Turns) -> None:
        self.read_at = 0.0  # when what aiohttp was last given arrived
        self._pulse = pulse
        self._turns = turns
        self._holding = self._done = self._between_chunks = self._awaits_turn = False
        self._tell_loss: Callable[[], None] | None = None
        self._held: list[bytes] = []
        self._pieces = deque[_Piece]()
        self._reader = cast(asyncio.Protocol, transport.get_protocol())
        transport.set_protocol(self)

    def begin(self, last_event: re.Pattern[bytes], ends_like_any: bool) -> None:
        """A request is about to be sent. Chat's last event ends unlike the others, so its reads need no search."""
        self._holding = self._done = False
        self._last_event, self._searching = last_event.search, ends_like_any

    def hold(self) -> None:
        """Set reads aside until the stream may have ended."""
        self._holding = True

    def data_received(self, data: bytes) -> None:
        held = self._held
        held.append(data)
        if (
            self._holding
            and data.endswith(_ENDS_ON_AN_EVENT)
            and len(held) < _MAX_HELD_READS
            and not (self._searching and (self._done or self._last_event(data)))
        ):
            self._pulse.beat = True
        else:
            self._end_piece()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._held:
            self._end_piece()
        # Only after the pieces: aiohttp would drop what has not been read yet, and that may say what went wrong.
        self._tell_loss = partial(self._reader.connection_lost, exc)
        self._ask_for_turn()

    def _end_piece(self) -> None:
        self._pieces.append(_Piece(perf_counter(), self._held))
        self._held = []
        if self._done:
            self._pass_on()
        else:
            self._ask_for_turn()

    def _ask_for_turn(self) -> None:
        if not self._awaits_turn:
            self._awaits_turn = True
            self._turns.to_read(self._take_turn)

    def _take_turn(self) -> None:
        self._awaits_turn = False
        if self._pieces:
            self._pass_on()
            if self._pieces or self._tell_loss:
                self._ask_for_turn()
        elif self._tell_loss:
            self._tell_loss()

    def _pass_on(self) -> None:
        reads: list[bytes] = []
        while self._pieces and (self._holding or self._done or not reads):
            piece = self._pieces.popleft()
            reads += piece.reads
            if not self._done:
                self.read_at, self._done = piece.arrived_at, bool(self._last_event(piece.reads[-1]))
        if data := b"".join(reads):
            whole_chunks, self._between_chunks = self._between_chunks, data.endswith(_ENDS_ON_AN_EVENT)
            self._reader.data_received(as_one_chunk(data) if whole_chunks and len(reads) > 1 else data)

    def pause_writing(self) -> None:
        self._reader.pause_writing()

    def resume_writing(self) -> None:
        self._reader.resume_writing()


def as_one_chunk(data: bytes) -> bytes:
    """The same HTTP body in one chunk, since aiohttp's cost is by the chunk. Anything unusual stays as it is."""
    *lines, rest = data.split(b"\r\n")
    ending = b""
    if lines[-2:] == [b"0", b""]:
        del lines[-2:]
        ending = b"0\r\n\r\n"
    sizes, chunks = lines[::2], lines[1::2]
    if not chunks or not all(chunks) or sizes != [b"%x" % len(chunk) for chunk in chunks]:
        return data
    body = b"".join(chunks)
    return b"%x\r\n%s\r\n%s%s" % (len(body), body, ending, rest)
