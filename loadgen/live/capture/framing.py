"""Where HTTP/1.1 messages begin and end in a connection's bytes. Reads may end at any byte."""

import re
import sys
from collections.abc import Callable
from typing import Self

MAX_HEAD_BYTES = 2**20
UNTIL_CLOSED = sys.maxsize

_END_OF_HEAD = re.compile(rb"\n\r?\n")
_FOR_ONE_HOP = {b"connection", b"keep-alive", b"te", b"proxy-connection", b"proxy-authorization", b"proxy-authenticate"}
# Each client connection has a server connection of its own, so what these say of one holds for both.
_FOR_BOTH_HOPS = {b"close", b"keep-alive", b"upgrade", b"content-length", b"transfer-encoding"}


class FramingError(ValueError):
    """The bytes are not HTTP/1.1."""


class Head:
    def __init__(self, text: bytes) -> None:
        self.first_line, *lines = text.splitlines()
        self._fields = [(line.partition(b":")[0].lower(), line) for line in lines]

    def value(self, name: bytes) -> bytes:
        """In lower case, and empty where the field is absent."""
        return b",".join(line.partition(b":")[2].strip() for field, line in self._fields if field == name).lower()

    def passed_on(self, first_line: bytes, host: bytes | None = None) -> bytes:
        """The fields as they came, in their order and spelling, less those that were meant for us."""
        options = [option.strip() for option in self.value(b"connection").split(b",")]
        dropped = _FOR_ONE_HOP | set(options) - _FOR_BOTH_HOPS | ({b"host"} if host else set())
        lines = [first_line, *([b"Host: " + host] if host else [])]
        lines += (line for name, line in self._fields if name not in dropped)
        if kept := [option for option in options if option in _FOR_BOTH_HOPS]:
            lines.append(b"Connection: " + b", ".join(kept))
        return b"\r\n".join([*lines, b"", b""])


class Body:
    """Follows one body to its end."""

    def __init__(self, length: int, *, chunked: bool = False) -> None:
        self.ends_by_closing = length == UNTIL_CLOSED
        self.ended = not (length or chunked)
        self._left = length  # of the body, or of its present chunk
        self._chunked = chunked
        self._line = b""
        self._in_trailer = False

    @classmethod
    def after(cls, head: Head, otherwise: int) -> Self:
        if head.value(b"transfer-encoding").endswith(b"chunked"):
            return cls(0, chunked=True)
        return cls(_size(length, 10) if (length := head.value(b"content-length")) else otherwise)

    def read(self, data: bytes) -> tuple[int, bytes]:
        """How many of these bytes belong to the body, and its content in them."""
        at, content = 0, []
        while at < len(data) and not self.ended:
            if self._left:
                content.append(piece := data[at : at + self._left])
                at += len(piece)
                self._left -= len(piece)
                self.ended = not (self._left or self._chunked)
            elif end := data.find(b"\n", at) + 1:
                line, self._line, at = (self._line + data[at:end]).strip(), b"", end
                if self._in_trailer:
                    self.ended = not line
                elif line:
                    self._left = _size(line.partition(b";")[0].strip(), 16)
                    self._in_trailer = not self._left
            else:
                self._line, at = _within_limit(self._line + data[at:]), len(data)
        return at, b"".join(content)


class Splitter:
    """One direction of a connection. `on_head` gives the head to pass on, and the body that follows it."""

    def __init__(
        self,
        on_head: Callable[[Head], tuple[bytes, Body]],
        on_content: Callable[[bytes], None],
        on_end: Callable[[], None],
    ) -> None:
        self.body: Body | None = None
        self._unended_head = b""
        self._on_head, self._on_content, self._on_end = on_head, on_content, on_end

    def feed(self, data: bytes) -> bytes:
        """The bytes to pass on. Only a head is ever held back, until it is whole."""
        passed = []
        while data:
            if self.body is None:
                data, self._unended_head = (self._unended_head + data).lstrip(b"\r\n"), b""
                if not (end := _END_OF_HEAD.search(data)):
                    self._unended_head = _within_limit(data)
                    break
                head, self.body = self._on_head(Head(data[: end.start()]))
                passed.append(head)
                data = data[end.end() :]
            used, content = self.body.read(data)
            passed.append(data[:used])
            data = data[used:]
            if content:
                self._on_content(content)
            if self.body.ended:
                self.body = None
                self._on_end()
        return b"".join(passed)


def _size(digits: bytes, base: int) -> int:
    if not digits or len(digits) > 18 or digits.lower().strip(b"0123456789abcdef"[:base]):
        raise FramingError("a body's length is not a number")
    return int(digits, base)


def _within_limit(unended: bytes) -> bytes:
    if len(unended) > MAX_HEAD_BYTES:
        raise FramingError(f"its headers are longer than {MAX_HEAD_BYTES:,} bytes")
    return unended
