"""The proxy between two bare sockets, so that every byte on both sides is the test's own."""

import asyncio
import gzip
import random
import socket
import ssl
from collections import Counter
from contextlib import asynccontextmanager
from functools import wraps
from types import SimpleNamespace

import pytest
import trustme
import uvloop
from httptools import HttpResponseParser

from loadgen.live.capture.framing import Splitter
from loadgen.live.capture.proxy import Proxy

CHAT = b"POST /v1/chat/completions HTTP/1.1\r\nHost: proxy\r\nContent-Length: 2\r\n\r\n{}"
STREAM = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
OK = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n{}"


def on_a_loop(test):
    @wraps(test)
    def run(*args, **kwargs):
        uvloop.run(asyncio.wait_for(test(*args, **kwargs), 60))

    return run


class Heard:
    def __init__(self):
        self.transcripts, self.omitted = [], Counter()

    def add(self, transcript):
        self.transcripts.append(transcript)

    def omit(self, why):
        self.omitted[why] += 1


class End:
    def __init__(self, reader, writer):
        self.reader, self.writer, self.send = reader, writer, writer.write

    async def expect(self, data):
        assert await self.reader.readexactly(len(data)) == data

    async def passes(self, data, to):
        self.send(data)
        await to.expect(data)

    async def head(self):
        return await self.reader.readuntil(b"\r\n\r\n")


@asynccontextmanager
async def rig(prefix="", server_tls=None, trust=None):
    accepted, heard = asyncio.Queue(), Heard()
    server = await asyncio.start_server(lambda *ends: accepted.put_nowait(End(*ends)), "127.0.0.1", 0, ssl=server_tls)
    host = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
    proxy = Proxy(f"{'https' if server_tls else 'http'}://{host}{prefix}/", trust, heard)
    await proxy.listen(bound := socket.create_server(("127.0.0.1", 0)))
    client = End(*await asyncio.open_connection(*bound.getsockname()))

    async def ask(request=CHAT):
        client.send(request)
        upstream = await accepted.get()
        await upstream.expect(request.replace(b"Host: proxy", b"Host: " + host.encode()))
        return upstream

    yield SimpleNamespace(
        client=client, accepted=accepted.get, ask=ask, host=host.encode(), heard=heard, proxy=proxy, server=server
    )
    await proxy.stop(0)
    server.close()


def content(copy):
    return b"".join(piece for _, piece in copy.reads)


@pytest.mark.parametrize("method", [b"GET", b"PUT", b"DELETE", b"PATCH", b"OPTIONS", b"PROPFIND"])
@on_a_loop
async def test_any_method_path_and_headers_pass_byte_for_byte_and_nothing_is_added(method):
    request = method + b" //a/../%2f%7E;x?b=%20+&b=&key=k HTTP/1.1\r\nHost: proxy\r\nx-A: 1\r\nX-a: \xff\r\n\r\n"
    reply = b"HTTP/1.1 307 Go On\r\nLocation: /b\r\nSet-Cookie: a=1\r\nset-cookie: b=2\r\ncontent-length: 0\r\n\r\n"
    async with rig() as r:
        server = await r.ask(request)
        await server.passes(reply, r.client)
        r.client.send(request)
        assert await server.head() == request.replace(b"proxy", r.host)
        assert not r.heard.transcripts


@on_a_loop
async def test_headers_for_one_hop_stop_at_the_proxy():
    hop = b"Connection: X-Mine, close\r\nX-Mine: 1\r\nKeep-Alive: timeout=5\r\nProxy-Authorization: Basic a\r\n"
    async with rig() as r:
        r.client.send(b"GET / HTTP/1.1\r\n" + hop + b"Authorization: Bearer k\r\n\r\n")
        server = await r.accepted()
        assert await server.head() == (
            b"GET / HTTP/1.1\r\nHost: %b\r\nAuthorization: Bearer k\r\nConnection: close\r\n\r\n" % r.host
        )
        server.send(b"HTTP/1.1 204 No Content\r\n" + hop + b"\r\n")
        assert await r.client.head() == b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n"


@on_a_loop
async def test_a_request_that_names_another_server_still_goes_to_the_url():
    async with rig() as other, rig("/team") as r:
        r.client.send(b"GET http://%b/v1/models?a HTTP/1.1\r\nHost: %b\r\n\r\n" % (other.host, other.host))
        assert await (await r.accepted()).head() == b"GET /team/v1/models?a HTTP/1.1\r\nHost: %b\r\n\r\n" % r.host


@pytest.mark.parametrize(
    "request_",
    [
        b"CONNECT %(host)b HTTP/1.1\r\n\r\n",
        b"hello\r\n\r\n",
        b"POST / HTTP/1.1\r\nContent-Length: -1\r\n\r\n",
        b"POST / HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\n",
        b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nxyz\r\n",
        b"GET / HTTP/1.1\r\nX: " + b"a" * 2**21,
    ],
    ids=lambda request: repr(request[:50]),
)
@on_a_loop
async def test_what_is_no_request_for_a_path_is_refused_with_the_reason(request_):
    async with rig() as r:
        r.client.send(request_ % {b"host": r.host})
        answer = await r.client.reader.read()
        assert answer.startswith(b"HTTP/1.1 400") and b"cannot forward this request" in answer


@on_a_loop
async def test_each_piece_of_a_stream_arrives_before_the_next_is_sent():
    async with rig() as r:
        server = await r.ask()
        sent = (STREAM, b"3\r\nab", b"c\r", b"\n1;x=y\r\nd\r\n", b"0\r\nTrailer: 1\r\n\r\n")
        arriving = (STREAM, b"2\r\nab\r\n", b"1\r\nc\r\n", b"1\r\nd\r\n", b"0\r\nTrailer: 1\r\n\r\n")
        for piece, framed_anew in zip(sent, arriving, strict=True):
            assert not r.heard.transcripts
            server.send(piece)
            await r.client.expect(framed_anew)
        (transcript,) = r.heard.transcripts
        assert (content(transcript.request), content(transcript.reply)) == (b"{}", b"abcd")
        assert (transcript.status, transcript.streamed, transcript.ending) == (200, True, "whole")


@on_a_loop
async def test_large_compressed_bodies_pass_whole_and_wait_for_a_side_that_does_not_read(monkeypatch):
    monkeypatch.setattr("loadgen.live.capture.transcript.MAX_BODY_BYTES", 1000)
    body = gzip.compress(random.Random(0).randbytes(2**20)) * 48
    head = b"POST /v1/messages HTTP/1.1\r\nHost: proxy\r\nContent-Encoding: gzip\r\nContent-Length: %d\r\n\r\n"
    async with rig() as r:
        server = await r.ask(head % len(body))
        r.client.send(body)
        await asyncio.sleep(0.3)
        assert r.client.writer.transport.get_write_buffer_size() > len(body) / 3
        await server.expect(body)
        server.send(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body))
        await asyncio.sleep(0.3)
        assert server.writer.transport.get_write_buffer_size() > len(body) / 3
        await r.client.head()
        await r.client.expect(body)
        assert len(content(r.heard.transcripts[0].request)) <= 1000


@on_a_loop
async def test_replies_without_a_body_keep_later_ones_in_step():
    async with rig() as r:
        server = await r.ask(b"HEAD /health HTTP/1.1\r\nHost: proxy\r\n\r\n" + CHAT + CHAT)
        replies = b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\nHTTP/1.1 100 Continue\r\n\r\n" + OK
        await server.passes(replies + b"HTTP/1.0 500 Oh\r\n\r\nuntil closed", r.client)
        server.writer.close()
        assert await r.client.reader.read() == b""
        seen = [(each.status, content(each.reply), each.ending) for each in r.heard.transcripts]
        assert seen == [(200, b"{}", "whole"), (500, b"until closed", "whole")]


@on_a_loop
async def test_a_websocket_passes_both_ways_and_is_counted_as_not_recorded():
    upgrade = b"Upgrade: websocket\r\nConnection: upgrade\r\n\r\n"
    async with rig() as r:
        server = await r.ask(b"GET /v1/responses HTTP/1.1\r\nHost: proxy\r\n" + upgrade)
        await server.passes(b"HTTP/1.1 101 Switching Protocols\r\n" + upgrade + b"\r\n\x81\x00", r.client)
        await r.client.passes(b"\r\n\x81\x80abcd", server)
        assert r.heard.omitted == {"other_route": 1}


@pytest.mark.parametrize("so_far", [b"", STREAM + b"1\r\na\r\n"])
@on_a_loop
async def test_a_client_that_hangs_up_ends_the_servers_connection(so_far):
    async with rig() as r:
        server = await r.ask()
        await server.passes(so_far, r.client)
        r.client.writer.close()
        assert await server.reader.read() == b""
        assert [each.ending for each in r.heard.transcripts] == ["hung_up"]


@on_a_loop
async def test_a_stream_that_the_server_cuts_is_cut_for_the_client():
    async with rig() as r:
        server = await r.ask()
        for piece in (STREAM, *[b"1\r\na\r\n"] * 9):
            await server.passes(piece, r.client)
        server.send(b"1\r\nz\r\n")
        server.writer.close()
        assert await r.client.reader.read() == b"1\r\nz\r\n"
        assert [each.ending for each in r.heard.transcripts] == ["cut_stream"]


@on_a_loop
async def test_a_server_that_is_gone_gives_502_even_during_an_upload():
    async with rig() as r:
        r.server.close()
        r.client.send(CHAT.replace(b": 2", b": 9000002") + b" " * 9_000_000)
        await r.client.writer.drain()
        answer = await r.client.reader.read()
        assert answer.startswith(b"HTTP/1.1 502") and b"cannot reach " + r.host in answer
        assert [each.ending for each in r.heard.transcripts] == ["connection"]


@pytest.mark.parametrize("trusted", [True, False])
@on_a_loop
async def test_a_servers_certificate_is_checked(trusted):
    authority, tls, trust = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context()
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    (authority if trusted else trustme.CA()).configure_trust(trust)
    async with rig(server_tls=tls, trust=trust) as r:
        if trusted:
            await (await r.ask()).passes(OK, r.client)
        else:
            r.client.send(CHAT)
            assert b"certificate verify failed" in await r.client.reader.read()


@pytest.mark.parametrize(("patience_s", "ending"), [(30, "whole"), (0, "stopped")])
@on_a_loop
async def test_stopping_lets_a_reply_end_for_a_while(patience_s, ending):
    async with rig() as r:
        server = await r.ask()
        stopping = asyncio.create_task(r.proxy.stop(patience_s))
        await asyncio.sleep(0.1)
        server.send(OK)
        await stopping
        await r.client.expect(OK if patience_s else b"")
        assert [each.ending for each in r.heard.transcripts] == [ending]


@on_a_loop
async def test_an_offer_of_http_2_that_the_server_ignores_leaves_the_request_whole():
    request = CHAT.replace(b"\r\n\r\n", b"\r\nUpgrade: h2c\r\nConnection: upgrade\r\n\r\n")
    async with rig() as r:
        server = await r.ask(request + CHAT)
        await server.passes(OK + OK, r.client)
        assert [content(each.request) for each in r.heard.transcripts] == [b"{}", b"{}"]


def test_messages_are_found_wherever_reads_end():
    def split(reads):
        seen = []
        splitter = Splitter(HttpResponseParser, lambda head: head, seen.append, lambda: seen.append(b"|"))
        return b"".join(map(splitter.feed, reads)), b"".join(seen)

    wire = STREAM + b"2\r\n\r\n\r\na\r\n0\r\n\r\n01234\r\n0\r\n\r\n" + OK
    contents = b"\r\n0\r\n\r\n01234|{}|"
    assert split([wire]) == (wire, contents)
    for size in range(1, len(wire)):
        passed, seen = split(wire[at : at + size] for at in range(0, len(wire), size))
        assert seen == split([passed])[1] == contents
