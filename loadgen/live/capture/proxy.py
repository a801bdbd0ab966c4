"""The proxy. Each client connection gets a connection of its own to the server, and bytes pass as they come.

An HTTP library on both sides would cost several times as much a token, and would write each message anew.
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

from loadgen.live.capture.framing import UNTIL_CLOSED, Body, FramingError, Head, Splitter
from loadgen.live.capture.transcript import Copy, Ending, Listener, Transcript

CONNECT_TIMEOUT_S = 30.0
BACKLOG = 4096
OPENING_READS = 4  # of a reply. Its first token is among them

_REQUEST_LINE = re.compile(rb"(?!CONNECT )(\S+) (?:(?i:https?)://[^/?\s]*|(?=[/*]))(\S*) (HTTP/1\.[01])")
_STATUS_LINE = re.compile(rb"HTTP/1\.[01] (\d{3})\b")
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
        self._requests = Splitter(self._request_head, self._request_content, lambda: None)
        self._replies = Splitter(self._reply_head, self._reply_content, self._reply_end)
        self._asked = deque[_Asked]()
        self._sending: Transcript | None = None
        self._interim = self._refused = False
        self._reads, self._unsent = 0, b""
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
            passed = self._replies.feed(data)
        except FramingError as error:
            self._refuse(HTTPStatus.BAD_GATEWAY, f"loadgen capture cannot forward the server's reply: {error}.")
            return
        if passed and not self.client.is_closing():
            self.client.write(passed)

    def server_left(self) -> None:
        self._send()
        if self._refused:
            return
        if (body := self._replies.body) and body.ends_by_closing:
            self._reply_end()
        self.close("cut_stream" if body else "connection")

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
        if self._replies.body or self.client.is_closing():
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

    def _request_head(self, head: Head) -> tuple[bytes, Body]:
        if not (line := _REQUEST_LINE.fullmatch(head.first_line)):
            raise FramingError("it is not HTTP/1.1 for a path on the server")
        method, target, version = line.groups()
        if target != b"*":
            target = self._proxy.prefix + b"/" + target.removeprefix(b"/")
        path, self._sending = target.partition(b"?")[0], None
        if method == b"POST" and _RECORDED_ROUTE.search(path):
            self._sending = Transcript(path, Copy(head.value(b"content-encoding")))
        elif method == b"POST" and not _IDLE_ROUTE.search(path):
            self._proxy.listener.omit("other_route")
        self._asked.append(_Asked(method, self._sending))
        return head.passed_on(b" ".join((method, target, version)), self._proxy.host), Body.after(head, 0)

    def _request_content(self, content: bytes) -> None:
        if self._sending:
            self._sending.request.add(content)

    def _reply_head(self, head: Head) -> tuple[bytes, Body]:
        if not (line := _STATUS_LINE.match(head.first_line)):
            raise FramingError("it is not HTTP/1.1")
        status, passed = int(line[1]), head.passed_on(head.first_line)
        method, transcript = self._asked[0] if self._asked else (b"", None)
        self._interim = status < HTTPStatus.OK
        if status == HTTPStatus.SWITCHING_PROTOCOLS:
            self._proxy.listener.omit("other_route")
            self._requests.body = Body(UNTIL_CLOSED)
            return passed, Body(UNTIL_CLOSED)
        if transcript and not self._interim:
            transcript.status, transcript.reply.encoding = status, head.value(b"content-encoding")
            transcript.streamed = head.value(b"content-type").startswith(b"text/event-stream")
        empty = self._interim or method == b"HEAD" or status in (HTTPStatus.NO_CONTENT, HTTPStatus.NOT_MODIFIED)
        return passed, Body(0) if empty else Body.after(head, UNTIL_CLOSED)

    def _reply_content(self, content: bytes) -> None:
        if self._asked and (transcript := self._asked[0].transcript):
            transcript.reply.add(content)

    def _reply_end(self) -> None:
        self._reads = 0
        if self._asked and not self._interim:
            self._hand_over("whole")

    def _hand_over(self, ending: Ending) -> None:
        if transcript := self._asked.popleft().transcript:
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
