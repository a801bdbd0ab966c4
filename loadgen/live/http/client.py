"""The HTTP client: one timed, streamed request at a time for each agent, never retried."""

import asyncio
import json
import os
import resource
import ssl
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Self, cast

import aiohttp
import msgspec
from aiohttp.abc import AbstractStreamWriter
from aiohttp.http import StreamWriter
from msgspec import ValidationError

from loadgen.core.errors import InputError
from loadgen.live.http.failure import (
    BAD_STREAM,
    CONNECTION,
    CUT_STREAM,
    TIMEOUT,
    RequestFailure,
    UntrustedCertificate,
    http_failure,
    one_line,
    reply_failure,
)
from loadgen.live.http.read_timing import Pulse, ReadTimer, Turns
from loadgen.live.settings import Endpoint
from loadgen.workload.apis import APIS, CHAT, MESSAGES, Api
from loadgen.workload.apis.replies import Unreadable
from loadgen.workload.conversation import Reply

IDLE_SOCKET_S = 1.0  # vLLM drops idle connections after 5 s; retiring ours sooner means never writing to a dead one
CONNECT_TIMEOUT_S = 30.0
PAGE_TIMEOUT_S = 10.0
END_OF_BODY_S = 0.05
MAX_PAGE_BYTES = 64 * 2**20
MAX_SHOWN_CHARS = 500
SPARE_FILES = 128
FILES_FOR_SUBAGENTS = 10_240  # each has a connection of its own; macOS grants no more unasked

_ANTHROPIC_VERSION = {"anthropic-version": "2023-06-01"}  # vLLM needs none, but gateways do


@dataclass
class Exchange:
    """One request and what came of it: a reply or a failure. Times are `perf_counter` readings."""

    sent_at: float  # when its first byte was written, or else when it was begun
    first_token_at: float | None = None
    ended_at: float = 0.0
    new_connection: bool = False
    reply: Reply | None = None
    failure: RequestFailure | None = None


class _Body(aiohttp.Payload):
    """A request's body. Being written is the one moment at which it can see its connection, and the true time."""

    timer: ReadTimer | None = None

    def __init__(self, data: bytes, api: Api, exchange: Exchange, pulse: Pulse, turns: Turns) -> None:
        super().__init__(data, content_type="application/json")
        self._size = len(data)
        self.api = api
        self._exchange = exchange
        self._pulse = pulse
        self._turns = turns

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return str(self._value, encoding, errors)

    async def write(self, writer: AbstractStreamWriter) -> None:
        transport = cast(StreamWriter, writer).transport
        if transport and not transport.is_closing():
            protocol = transport.get_protocol()
            self.timer = protocol if isinstance(protocol, ReadTimer) else ReadTimer(transport, self._pulse, self._turns)
            self.timer.begin(self.api.reader.last_event, ends_like_any=not self.api.writer.closing)
            self._exchange.new_connection = self.timer is not protocol
        self._exchange.sent_at = perf_counter()
        await writer.write(self._value)


class Client:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.pulse = Pulse()
        self.in_flight = 0
        self.waited_s = 0.0  # by all requests to be sent, and by all replies to be read
        self._turns = Turns()
        self._urls = {name: endpoint.api(api.route) for name, api in APIS.items()}
        self._headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        self._headers |= endpoint.headers_for(endpoint.api(""))

    async def __aenter__(self) -> Self:
        self._streams = self._session()
        self._pages = self._session()  # apart, so that a scrape never takes the connection that an agent just left
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._streams.close()
        await self._pages.close()

    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_SOCKET_S, ssl=_trust(self.endpoint)),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_TIMEOUT_S),
            proxy=self.endpoint.proxy,
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def stream(self, body: Mapping[str, Any], api: Api = CHAT, *, begins_with_token: bool = False) -> Exchange:
        """`begins_with_token`: this server opens a reply only when it has the first token."""
        url, headers = self._urls[api.name], _ANTHROPIC_VERSION | self._headers if api is MESSAGES else self._headers
        asked_at = perf_counter()
        await self._turns.to_send()
        exchange = Exchange(perf_counter())
        self.waited_s += exchange.sent_at - asked_at
        data = _Body(_encoded(body), api, exchange, self.pulse, self._turns)
        self.in_flight += 1
        try:
            async with (
                asyncio.timeout(self.endpoint.timeout),
                self._streams.post(url, data=data, headers=headers, allow_redirects=False) as response,
            ):
                exchange.reply = await self._read(response, data, exchange, begins_with_token)
        except (RequestFailure, Unreadable, ValidationError, aiohttp.ClientError, OSError) as error:
            exchange.failure = self._failure(error, f"--timeout {self.endpoint.timeout:g} s")
            exchange.ended_at = perf_counter()
        finally:
            self.in_flight -= 1
        return exchange

    async def get(self, url: str, timeout_s: float = PAGE_TIMEOUT_S) -> str:
        """A page that is not timed. Raises `RequestFailure`."""
        headers = self.endpoint.headers_for(url)
        try:
            async with (
                asyncio.timeout(timeout_s),
                self._pages.get(url, headers=headers, allow_redirects=False) as response,
            ):
                await _require_ok(response)
                return await _text(response)
        except (RequestFailure, aiohttp.ClientError, OSError) as error:
            raise self._failure(error, f"{timeout_s:g} s") from error

    async def post(self, url: str, body: Mapping[str, Any]) -> str:
        """A JSON request that is neither streamed nor timed. Raises `RequestFailure`."""
        headers = {"Content-Type": "application/json", **self.endpoint.headers_for(url)}
        try:
            async with (
                asyncio.timeout(self.endpoint.timeout),
                self._pages.post(url, data=_encoded(body), headers=headers, allow_redirects=False) as reply,
            ):
                await _require_ok(reply)
                return await _text(reply)
        except (RequestFailure, aiohttp.ClientError, OSError) as error:
            raise self._failure(error, f"--timeout {self.endpoint.timeout:g} s") from error

    async def _read(
        self, response: aiohttp.ClientResponse, body: _Body, exchange: Exchange, begins_with_token: bool
    ) -> Reply:
        await _require_ok(response)
        if response.content_type in ("application/json", "text/html"):
            raise RequestFailure(BAD_STREAM, f"The reply is not an event stream: {await _text(response)}")
        chunked = "chunked" in response.headers.get("Transfer-Encoding", "")
        if body.timer is None:
            raise RequestFailure(BAD_STREAM, "The server replied before it had the request.")
        reader = body.api.reader()
        while not reader.done and (data := await response.content.readany()):
            exchange.ended_at = body.timer.read_at
            events = reader.events
            reader.feed(data)
            self.pulse.beat |= reader.events > events
            if exchange.first_token_at is None and (reader.chunks or (begins_with_token and reader.begun)):
                exchange.first_token_at = exchange.ended_at
            if chunked and reader.chunks and not reader.done and not response.content.is_eof():
                body.timer.hold()
        self.waited_s += perf_counter() - max(exchange.sent_at, body.timer.read_at)
        await _let_body_end(response)
        if failure := reply_failure(reader):
            raise failure
        return reader.reply()

    def _failure(self, error: Exception, time_limit: str) -> RequestFailure:
        if isinstance(error, RequestFailure):
            failure = error
        elif isinstance(error, Unreadable | ValidationError):
            failure = RequestFailure(BAD_STREAM, str(error))
        elif isinstance(error, aiohttp.ClientPayloadError):
            failure = RequestFailure(CUT_STREAM, "The connection closed in the middle of the reply.")
        elif type(error) is TimeoutError:
            failure = RequestFailure(TIMEOUT, f"No complete reply within {time_limit}.")
        elif isinstance(error, aiohttp.ClientConnectorCertificateError):
            failure = UntrustedCertificate(CONNECTION, str(error.certificate_error))
        elif isinstance(error, aiohttp.ClientConnectorError):
            failure = RequestFailure(CONNECTION, _why_not_connected(error))
        else:
            failure = RequestFailure(CONNECTION, str(error) or type(error).__name__)
        message = one_line(self.endpoint.mask(failure.message))[:MAX_SHOWN_CHARS]
        return type(failure)(failure.kind, message, failure.status, failure.retry_after_s)


def _encoded(body: Mapping[str, Any]) -> bytes:
    try:
        return msgspec.json.encode(body)
    except UnicodeEncodeError:  # a lone surrogate, as when a tool repeats an argument that the model escaped
        return json.dumps(body, ensure_ascii=False).encode(errors="replace")


def allow_open_files(agents: int, replicas: int = 1) -> None:
    """Raise the limit on file descriptors, whose want would look like the server failing."""
    needed = agents * replicas + SPARE_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(2 * needed, FILES_FOR_SUBAGENTS)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return
    if hard != resource.RLIM_INFINITY and hard < needed:
        raise InputError(
            f"{agents} agents in one process need {needed} open files, and it may have {hard}. "
            "Raise `ulimit -Hn`, or use fewer --agents or more --workers."
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard == resource.RLIM_INFINITY else min(hard, wanted), hard))


def _why_not_connected(error: aiohttp.ClientConnectorError) -> str:
    cause = error.os_error
    from_the_kernel = not isinstance(cause, ssl.SSLError) and cause.errno and cause.errno > 0
    return os.strerror(cause.errno or 0) if from_the_kernel else cause.strerror or str(cause) or type(cause).__name__


def _trust(endpoint: Endpoint) -> ssl.SSLContext | bool:
    try:
        return ssl.create_default_context(cafile=endpoint.ca_file) if endpoint.ca_file else True
    except OSError as error:
        raise InputError(f"--ca-file: {endpoint.ca_file} is not a readable PEM file ({error.strerror}).") from error


async def _require_ok(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        moved_to = response.headers.get("Location")
        body = f"moved to {moved_to}" if moved_to else await _text(response)
        raise http_failure(response.status, body, response.headers.get("Retry-After", ""))


async def _text(response: aiohttp.ClientResponse) -> str:
    page = bytearray()
    async for data in response.content.iter_any():
        page += data
        if len(page) > MAX_PAGE_BYTES:
            raise RequestFailure(BAD_STREAM, f"The reply is longer than {MAX_PAGE_BYTES:,} bytes.")
    return page.decode(errors="replace")


async def _let_body_end(response: aiohttp.ClientResponse) -> None:
    """The body's last bytes follow its last event. Without them the connection could not be used again."""
    if not response.content.is_eof():
        with suppress(TimeoutError, aiohttp.ClientError):
            async with asyncio.timeout(END_OF_BODY_S):
                await response.content.wait_eof()
