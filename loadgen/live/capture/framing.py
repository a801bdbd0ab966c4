"""HTTP/1.1 messages in a connection's bytes, read with llhttp and written again for the next hop."""

from collections.abc import Callable
from typing import NamedTuple

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser, HttpResponseParser

MAX_HEAD_BYTES = 2**20

_FOR_ONE_HOP = {b"connection", b"keep-alive", b"te", b"proxy-connection", b"proxy-authorization", b"proxy-authenticate"}
_BODY_FIELDS = (b"content-length", b"transfer-encoding")
# Each client connection has a server connection of its own, so what these say of one holds for both.
_FOR_BOTH_HOPS = {b"close", b"keep-alive", b"upgrade", *_BODY_FIELDS}

Field = tuple[bytes, bytes]


class FramingError(ValueError):
    """The bytes are not HTTP/1.1."""


class Head(NamedTuple):
    first_line: tuple[bytes, bytes, bytes]  # method, target and version; or version, status and reason
    fields: list[Field]

    def value(self, name: bytes) -> bytes:
        """In lower case, and empty where the field is absent."""
        return b",".join(value.strip() for field, value in self.fields if field.lower() == name).lower()

    def passed_on(self) -> bytes:
        """The fields in their order and spelling, less those that were meant for us."""
        options = [option.strip() for option in self.value(b"connection").split(b",")]
        dropped = _FOR_ONE_HOP | set(options) - _FOR_BOTH_HOPS
        fields = [field for field in self.fields if field[0].lower() not in dropped]
        if kept := [option for option in options if option in _FOR_BOTH_HOPS]:
            fields.append((b"Connection", b", ".join(kept)))
        return b" ".join(self.first_line) + b"\r\n" + _written(fields)


class Splitter:
    """One direction of a connection. `on_head` gives the head to pass on. The `on_` methods are llhttp's callbacks."""

    def __init__(
        self,
        kind: type[HttpRequestParser | HttpResponseParser],
        on_head: Callable[[Head], Head],
        on_content: Callable[[bytes], None],
        on_end: Callable[[], None],
    ) -> None:
        self.head: Head | None = None  # of the message under way
        self.tunnel = False  # the connection has switched to another protocol
        self._kind, self._parser = kind, kind(self)
        self._on_head, self._on_content, self._on_end = on_head, on_content, on_end
        self._target, self._fields = b"", list[Field]()
        self._passed: list[bytes] = []
        self._chunked = False
        self._held_bytes = 0

    @property
    def ends_by_closing(self) -> bool:
        return self.head is not None and not (self._chunked or self.head.value(b"content-length"))

    def feed(self, data: bytes) -> bytes:
        """The bytes to pass on. Only a head is ever held back, until it is whole."""
        if self.tunnel:
            return data
        self._held_bytes += len(data)
        rest = b""
        try:
            self._parser.feed_data(data)
        except HttpParserUpgrade as upgrade:
            rest = data[upgrade.args[0] :]
            self._read_on_after_upgrade()
        except HttpParserError as error:
            raise FramingError(str(error.__context__ or error).rstrip(".")) from error
        if self._held_bytes > MAX_HEAD_BYTES:
            raise FramingError(f"its headers are longer than {MAX_HEAD_BYTES:,} bytes")
        passed = b"".join(self._passed)
        self._passed.clear()
        return passed + self.feed(rest) if rest else passed

    def skip_body(self) -> None:
        """The reply to HEAD describes a body that does not follow, which llhttp cannot know."""
        self._parser, self.head = self._kind(self), None
        self._on_end()

    def on_url(self, part: bytes) -> None:
        self._target += part

    on_status = on_url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._fields.append((name, value))

    def on_headers_complete(self) -> None:
        parser, target, fields = self._parser, self._target, self._fields
        self._target, self._fields, self._held_bytes = b"", [], 0
        if self.head:
            return
        version = b"HTTP/" + parser.get_http_version().encode()
        if isinstance(parser, HttpRequestParser):
            self.head = Head((parser.get_method(), target, version), fields)
        else:
            self.head = Head((version, b"%d" % parser.get_status_code(), target), fields)
        self._chunked = self.head.value(b"transfer-encoding").endswith(b"chunked")
        self._passed.append(self._on_head(self.head).passed_on())

    def on_body(self, content: bytes) -> None:
        self._held_bytes = 0
        self._passed.append(b"%x\r\n%b\r\n" % (len(content), content) if self._chunked else content)
        self._on_content(content)

    def on_message_complete(self) -> None:
        if self._parser.should_upgrade():
            return
        if self._chunked and self.head and self.head.first_line[1] not in (b"204", b"304"):
            self._passed.append(b"0\r\n" + _written(self._fields))
        self.head, self._fields, self._held_bytes = None, [], 0
        self._on_end()

    def _read_on_after_upgrade(self) -> None:
        """llhttp stops after a head that offers another protocol, as Java's client does with every POST."""
        if self.head and not self.tunnel:
            framing = [field for field in self.head.fields if field[0].lower() in _BODY_FIELDS]
            self._parser = self._kind(self)
            self._parser.feed_data(b"POST / HTTP/1.1\r\n" + _written(framing))


def _written(fields: list[Field]) -> bytes:
    return b"".join([b"%b: %b\r\n" % field for field in fields]) + b"\r\n"
