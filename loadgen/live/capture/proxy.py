"""The proxy. Each client connection gets a connection of its own to the server, and bytes pass as they come.

A whole HTTP server and client would cost several times as much a token, and would add headers of their own.
"""

import asyncio
import json
import re
import socket
from collections import deque
from contextlib import suppress
from http import HTTPStatus
from ssl import SSLContext
from time import perf_counter
from typing import NamedTuple, cast
from urllib.parse import quote, urlsplit

from httptools import HttpRequestParser, HttpResponseParser

from loadgen.live.capture.framing import FramingError, Head, Splitter
from loadgen.live.capture.transcript import Copy, Ending, Listener, Transcript

CONNECT_TIMEOUT_S = 30.0
BACKLOG = 4096
OPENING_READS = 4  # of a reply. Its first token is among them

_ORIGIN = re.compile(rb"^https?://[^/?]*", re.IGNORECASE)
_RECORDED_ROUTE = re.compile(rb"(?:/chat/completions|/messages|/responses)/?$")
_IDLE_ROUTE = re.compile(rb"/(?:count_tokens|input_tokens|tokenize|detokenize|cancel)$")  # the model does no work


class Proxy:
    def __init__(self, root_url: str, trust: SSLContext | None, listener: Listener) -> None:
        """A request's path is put after that of `root_url`."""
        root = urlsplit(root_url)
        self.address = root.hostname or "", root.port or (443 if root.scheme == "https" else 80)
        self.host = root.netloc.encode("idna")
        self.prefix = quote(root.path.rstrip("/"), safe="/%:@!$&'()*+,;=").encode()
        self.tls = (trust or True) if root.scheme == "https" else None
        self.listener = listener
        self.relays: set[_Relay] = set()

    async def listen(self, bound: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        self._server = await loop.create_server(lambda: _Relay(self), sock=bound, backlog=BACKLOG)

    @property
    def under_way(self) -> int:
        return sum(relay.busy for relay in self.relays)

    async def stop(self, patience_s: float) -> None:
        """Let the replies under way end, for a while."""
        self._server.close()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(patience_s):
                    while self.relays:
                        for relay in [relay for relay in self.relays if not relay.busy]:
                            relay.close("stopped")
                        await asyncio.sleep(0.01)
        finally:
            for relay in list(self.relays):
                relay.close("stopped")


class _Asked(NamedTuple):
    method: bytes
    transcript: Transcript | None


class _Relay(asyncio.Protocol):
    """A client's connection, and the requests on it that wait for their replies."""

    def __init__(self, proxy: Proxy) -> None:
        self._proxy, self._loop = proxy, asyncio.get_running_loop()
        self._requests = Splitter(HttpRequestParser, self._request_head, self._request_content, lambda: None)
        self._replies = Splitter(HttpResponseParser, self._reply_head, self._reply_content, self._reply_end)
        self._asked = deque[_Asked]()
        self._sending: Transcript | None = None
        self._interim = self._refused = False
        self._reads, self._unsent, self._heads_asked = 0, b"", 0
        self._server: asyncio.Transport | None = None

    @property
    def busy(self) -> bool:
        return bool(self._asked or self.client.get_write_buffer_size())

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.client = cast(asyncio.Transport, transport)
        self._proxy.relays.add(self)

    def data_received(self, data: bytes) -> None:
        if self._refused:
            return
        try:
            passed = self._requests.feed(data)
        except FramingError as error:
            self._refuse(HTTPStatus.BAD_REQUEST, f"loadgen capture cannot forward this request: {error}.")
            return
        if self._server is None and passed:
            self.client.pause_reading()
            self._connecting = asyncio.create_task(self._connect(passed))
        elif self._server and not self._server.is_closing():
            self._server.write(passed)

    def pause_writing(self) -> None:
        if self._server and not self._server.is_closing():
            self._server.pause_reading()

    def resume_writing(self) -> None:
        if self._server and not self._server.is_closing():
            self._server.resume_reading()

    def connection_lost(self, _: Exception | None) -> None:
        self._proxy.relays.discard(self)
        self.close("hung_up")

    def server_sent(self, data: bytes) -> None:
        self._unsent += data
        self._reads += 1
        if self._reads > OPENING_READS:  # an engine step's tokens come at once, and its first tokens go on first
            self._loop.call_soon(self._send)
        else:
            self._send()

    def _send(self) -> None:
        """A reply that ends here is sent to the recorder before the client sees its end, in case of a kill."""
        data, self._unsent = self._unsent, b""
        try:
            passed = self._feed_by_line(data) if self._heads_asked else self._replies.feed(data)
        except FramingError as error:
            self._refuse(HTTPStatus.BAD_GATEWAY, f"loadgen capture cannot forward the server's reply: {error}.")
            return
        if passed and not self.client.is_closing():
            self.client.write(passed)

    def _feed_by_line(self, data: bytes) -> bytes:
        """So as to stop where a reply to HEAD ends."""
        passed = []
        for line in data.splitlines(keepends=True):
            passed.append(self._replies.feed(line))
            if self._replies.head and self._asked and self._asked[0].method == b"HEAD":
                self._replies.skip_body()
        return b"".join(passed)

    def server_left(self) -> None:
        self._send()
        if self._refused:
            return
        if self._replies.ends_by_closing:
            self._reply_end()
        self.close("cut_stream" if self._replies.head else "connection")

    def close(self, ending: Ending) -> None:
        """The server takes a closed connection as the order to stop generating."""
        self._send()
        self._drop_server(ending)
        self.client.close()

    async def _connect(self, first_bytes: bytes) -> None:
        proxy, loop = self._proxy, self._loop
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                self._server, _ = await loop.create_connection(lambda: _ServerSide(self), *proxy.address, ssl=proxy.tls)
        except OSError as error:
            cause = error.strerror or "it did not answer"
            self._refuse(HTTPStatus.BAD_GATEWAY, f"loadgen capture cannot reach {proxy.host.decode()}: {cause}.")
        if self.client.is_closing():
            self.close("hung_up")
            return
        self.client.resume_reading()
        if self._server and not self._server.is_closing():
            self._server.write(first_bytes)

    def _refuse(self, status: HTTPStatus, message: str) -> None:
        """What the client still sends is read and dropped, since closing on it would lose our answer."""
        if self._replies.head or self.client.is_closing():
            self.close("cut_stream")
            return
        self._refused = True
        self._drop_server("connection")
        body = json.dumps({"error": {"message": message, "type": "proxy_error", "code": status.value}})
        fields = f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\nConnection: close"
        self.client.write(f"HTTP/1.1 {status.value} {status.phrase}\r\n{fields}\r\n\r\n{body}".encode())
        self.client.write_eof()

    def _drop_server(self, ending: Ending) -> None:
        while self._asked:
            self._hand_over(ending)
        if self._server:
            self._server.abort()

    def _request_head(self, head: Head) -> Head:
        method, target, version = head.first_line
        if method == b"CONNECT" or not version.startswith(b"HTTP/1."):
            raise FramingError("it is not HTTP/1.1 for a path on the server")
        if target != b"*":
            target = self._proxy.prefix + b"/" + _ORIGIN.sub(b"", target).removeprefix(b"/")
        path, self._sending = target.partition(b"?")[0], None
        if method == b"POST" and _RECORDED_ROUTE.search(path):
            self._sending = Transcript(path, Copy(head.value(b"content-encoding")))
        elif method == b"POST" and not _IDLE_ROUTE.search(path):
            self._proxy.listener.omit("other_route")
        self._asked.append(_Asked(method, self._sending))
        self._heads_asked += method == b"HEAD"
        others = (field for field in head.fields if field[0].lower() != b"host")
        return Head((method, target, version), [(b"Host", self._proxy.host), *others])

    def _request_content(self, content: bytes) -> None:
        if self._sending:
            self._sending.request.add(content)

    def _reply_head(self, head: Head) -> Head:
        status, transcript = int(head.first_line[1]), self._asked[0].transcript if self._asked else None
        self._interim = status < HTTPStatus.OK
        if status == HTTPStatus.SWITCHING_PROTOCOLS:
            self._proxy.listener.omit("other_route")
            self._requests.tunnel = self._replies.tunnel = True
        if transcript and not self._interim:
            transcript.status, transcript.reply.encoding = status, head.value(b"content-encoding")
            transcript.streamed = head.value(b"content-type").startswith(b"text/event-stream")
        return head

    def _reply_content(self, content: bytes) -> None:
        if self._asked and (transcript := self._asked[0].transcript):
            transcript.reply.add(content)

    def _reply_end(self) -> None:
        self._reads = 0
        if self._asked and not self._interim:
            self._hand_over("whole")

    def _hand_over(self, ending: Ending) -> None:
        method, transcript = self._asked.popleft()
        self._heads_asked -= method == b"HEAD"
        if transcript:
            transcript.ending, transcript.ended_at = ending, perf_counter()
            self._proxy.listener.add(transcript)
        if not self._asked:
            self._sending = None  # an idle connection holds no text


class _ServerSide(asyncio.Protocol):
    def __init__(self, relay: _Relay) -> None:
        self._relay = relay

    def data_received(self, data: bytes) -> None:
        self._relay.server_sent(data)

    def pause_writing(self) -> None:
        if not self._relay.client.is_closing():
            self._relay.client.pause_reading()

    def resume_writing(self) -> None:
        if not self._relay.client.is_closing():
            self._relay.client.resume_reading()

    def connection_lost(self, _: Exception | None) -> None:
        self._relay.server_left()
