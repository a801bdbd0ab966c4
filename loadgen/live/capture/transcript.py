"""What the proxy hands to the recorder: the bytes of one call to the model. They never reach the disk."""

from time import perf_counter
from typing import Literal, Protocol

from msgspec import Struct, field

MAX_BODY_BYTES = 64 * 2**20

Ending = Literal["whole", "hung_up", "cut_stream", "connection", "stopped"]
Omission = Literal["other_route", "other_model", "too_large", "backlog", "unreadable"]


class Copy(Struct):
    """A body, as far as it has passed, with the `perf_counter` time of each read."""

    encoding: bytes = b""
    size: int = 0
    reads: list[tuple[float, bytes]] = []

    def add(self, content: bytes) -> None:
        self.size += len(content)
        if self.size <= MAX_BODY_BYTES:
            self.reads.append((perf_counter(), content))


class Transcript(Struct):
    path: bytes
    request: Copy
    reply: Copy = field(default_factory=Copy)
    status: int | None = None
    streamed: bool = False
    started_at: float = field(default_factory=perf_counter)
    ended_at: float = 0.0
    ending: Ending = "whole"


class Listener(Protocol):
    """Neither method may wait or fail."""

    def add(self, transcript: Transcript) -> None: ...

    def omit(self, why: Omission) -> None: ...
