"""The ways in which a client comes to report wrong numbers, each against a server on a real socket."""

import asyncio
import resource
import ssl
import time
from itertools import count
from pathlib import Path

import pytest
import trustme
import uvloop
from aiohttp import web

from loadgen import Endpoint, InputError
from loadgen.core.observer import Observer
from loadgen.core.records import StepRecord
from loadgen.core.run_folder import read_run
from loadgen.live.http import client
from loadgen.live.http.read_timing import Turns
from loadgen.live.telemetry.lag import noticeable_wait
from tests.mock_vllm import DONE, MockVllm, Raw, Say, event, for_ever
from tests.warehouse import solver

ROLE, WORD = event({"role": "assistant", "content": ""}), event({"content": " word"})
BODY = {"model": "mock", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 500}


def ending(tokens):
    return [event({}, "stop"), event(usage={"prompt_tokens": 5, "completion_tokens": tokens}), DONE]


def apart(*pieces):
    """So that each is a read of its own, and those after the first token are held back."""
    return Raw([part for piece in pieces for part in (piece, 0.002)])


def exchanges(endpoint, times=1, pause_s=0.0):
    async def send():
        async with client.Client(Endpoint(endpoint) if isinstance(endpoint, str) else endpoint) as http:
            return [await asyncio.sleep(pause_s * bool(index)) or await http.stream(BODY) for index in range(times)]

    return uvloop.run(send())


def steps_of(summary):
    return read_run(Path(summary.folder)).steps


def all_at_once(agents):
    barrier = asyncio.Barrier(agents)

    async def script(body):
        await asyncio.wait_for(barrier.wait(), 60)
        return Say()

    return script


def test_150_agents_all_reach_the_server_at_once(server, measure):
    server.script = all_at_once(150)
    assert measure(plain=True, agents=150, limit=150).tasks == server.peak_running == 150


def test_a_low_limit_on_open_files_is_raised(server, measure):
    server.script = all_at_once(300)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        summary = measure(plain=True, agents=300, limit=300)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert (summary.tasks, summary.errored) == (300, 0)


def test_a_limit_that_cannot_be_raised_stops_the_run_before_any_request(server, measure, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (256, 256))
    with pytest.raises(InputError, match=r"300 agents .* may have 256.*ulimit"):
        measure(plain=True, agents=300)
    assert not server.requests


def test_an_idle_socket_is_retired_before_vllm_would_drop_it_and_the_reconnect_counted(server, measure, monkeypatch):
    assert client.IDLE_SOCKET_S < 5 / 2
    server.script = solver
    monkeypatch.setattr(client, "IDLE_SOCKET_S", 0.01)
    summary = measure(tool_delay=0.1)
    assert (summary.solved, summary.reconnects) == (1, 1)


def test_a_connection_is_used_again_until_the_server_drops_it(server):
    answers = iter([apart(WORD, WORD, *ending(2)), Raw([WORD, *ending(1), None]), Say()])
    server.script = lambda body: next(answers)
    sent = exchanges(Endpoint(server.url), times=3)
    assert [(each.failure, each.new_connection) for each in sent] == [(None, True), (None, False), (None, True)]


def test_scrapes_of_the_metrics_cause_no_reconnect(server, measure, monkeypatch):
    monkeypatch.setattr("loadgen.live.telemetry.monitor.SAMPLE_INTERVAL_S", 0.005)
    monkeypatch.setattr(client, "IDLE_SOCKET_S", 60)
    server.script = lambda body: asyncio.sleep(0.02, Say())
    assert measure(plain=True, limit=6).reconnects == 0


def test_a_timeout_is_the_users_own_and_is_reported(server, measure):
    assert Endpoint(server.url).timeout > 400
    answers = iter([apart(WORD, WORD, 3600.0), Say()])
    server.script = lambda body: next(answers)
    summary = measure(Endpoint(server.url, timeout=1), limit=2)
    assert (summary.tasks, summary.errors) == (1, {"timeout": 1})
    assert any("within --timeout 1 s" in warning for warning in summary.warnings)
    assert steps_of(summary)[0].latency_s >= 0.99


def test_a_proxy_is_used_only_when_asked_for(server, measure, monkeypatch):
    with MockVllm() as proxy:
        for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, proxy.url)
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        assert (measure().tasks, len(server.steps), proxy.requests) == (1, 1, [])
        assert (measure(Endpoint(server.url, proxy=proxy.url)).tasks, len(server.steps), len(proxy.steps)) == (1, 1, 1)


@pytest.mark.parametrize("form", ["http://{}/", "http://{}/v1", "{}/v1/", "http://{}/v1/chat/completions", " {} "])
def test_every_form_of_the_url_finds_the_api_and_the_metrics(server, measure, form):
    summary = measure(form.format(server.url.removeprefix("http://")), plain=True)
    assert (summary.tasks, summary.kv_cache_tokens) == (1, 16_000)


def test_a_stalled_event_loop_is_measured_and_gives_no_token_times(server, measure):
    class Hog(Observer):
        def add(self, record):
            if isinstance(record, StepRecord):
                time.sleep(0.3)

    server.script = lambda body: Raw([WORD, 0.1, *ending(1)])
    summary = measure(observer=Hog(), limit=2)
    assert summary.loop_lag_s >= 0.24
    assert summary.ttft_s is summary.first_ttft_s is None
    assert any("ms late" in warning and "--workers" in warning for warning in summary.warnings)


def test_agents_that_queue_for_the_client_give_no_rate(measure, monkeypatch):
    """All ask to send at once, so they wait 400 ms on average, however the server's replies fall."""
    take_turn = Turns.to_send

    async def costly_turn(turns):
        await take_turn(turns)
        time.sleep(0.02)  # noqa: ASYNC251

    monkeypatch.setattr(Turns, "to_send", costly_turn)
    summary = measure(plain=True, agents=40, limit=40)
    assert (summary.tasks, summary.tasks_per_hour, summary.output_tokens_per_s) == (40, None, None)
    assert any("waiting for the client" in warning for warning in summary.warnings)
    assert noticeable_wait(waited_s=3, served_s=200, steps=100) is None
    assert noticeable_wait(waited_s=0.1, served_s=0.1, steps=100) is None


def test_the_loop_looks_at_its_sockets_between_any_two_turns():
    async def passes_of_jobs():
        turns, passes, seen = Turns(), count(), []

        async def send():
            await turns.to_send()
            seen.append(("send", now))

        for _ in range(3):
            turns.to_read(lambda: seen.append(("read", now)))
        senders = asyncio.gather(send(), send())
        while len(seen) < 5:
            now = next(passes)
            await asyncio.sleep(0)
        await senders
        return seen

    kinds, passes = zip(*uvloop.run(passes_of_jobs()), strict=True)
    assert kinds == ("read", "send", "send", "read", "read")
    assert len(set(passes)) == 5


def test_an_event_and_a_request_of_megabytes_pass_whole(server, monkeypatch):
    text = "é" * 2**20
    server.max_model_len = 2**30
    server.prefix_caching = False
    monkeypatch.setitem(BODY, "padding", "x" * 2**23)
    server.script = lambda body: apart(WORD, event({"content": text}), *ending(2))
    assert [each.reply.text for each in exchanges(server.url, times=2)] == [f" word{text}"] * 2


@pytest.mark.parametrize("secure", [False, True])
def test_a_long_stream_loses_nothing_that_was_held_back(bare_machine, tmp_path, secure):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    words = [f" {number}" for number in range(300)]
    events = [event({"content": word}) for word in words]
    events[100:101] = [events[100][:20], events[100][20:], b": ping\n\n"]
    pieces = [part for piece in (*events, *ending(300)) for part in (piece, 0.0005)]
    with MockVllm(script=lambda body: Raw(pieces), tls=tls if secure else None) as server:
        for exchange in exchanges(Endpoint(server.url, ca_file=tmp_path / "ca.pem"), times=2):
            assert (exchange.reply.text, exchange.reply.chunks) == ("".join(words), 300)


@pytest.mark.parametrize(
    "delta",
    [{"content": "a"}, {"reasoning": "a"}, {"reasoning_content": "a"}, {"tool_calls": [{"index": 0, "id": "a"}]}],
    ids=lambda delta: next(iter(delta)),
)
def test_the_first_token_is_the_first_output_of_any_kind(server, delta):
    """The server goes on only when the client has read what it sent, so each time has a known place."""
    times = {}

    async def stream():
        async with client.Client(Endpoint(server.url)) as http:

            async def gate(request, body):
                response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
                await response.prepare(request)
                for name, data in {"role": ROLE + b": ping\n\n", "first": event(delta), "text": WORD}.items():
                    http.pulse.beat, times[name] = False, time.perf_counter()
                    await response.write(data)
                    while not http.pulse.beat:  # noqa: ASYNC110
                        await asyncio.sleep(0.001)
                times["end"] = time.perf_counter()
                await response.write(b"".join(ending(2)))
                await for_ever()

            server.gate = gate
            return await http.stream(BODY)

    exchange = uvloop.run(stream())
    assert exchange.sent_at < times["role"] < times["first"] < exchange.first_token_at < times["text"]
    assert times["end"] < exchange.ended_at < time.perf_counter() - client.END_OF_BODY_S + 0.002


def test_tokens_are_counted_from_usage_and_chunks_as_chunks(server, measure):
    server.script = lambda body: apart(ROLE, *[event({"content": " a b c"})] * 4, *ending(12))
    [step] = steps_of(summary := measure())
    assert (summary.output_tokens, step.chunks) == (12, 4)
    assert summary.decode_tokens_per_s == pytest.approx(11 / (step.latency_s - step.ttft_s))


def test_a_tool_call_in_one_late_chunk_has_a_latency_and_no_decode_rate(server, measure):
    call = {"index": 0, "id": "a", "function": {"name": "count_stock", "arguments": '{"item": "nuts"}'}}
    server.script = lambda body: apart(ROLE, 0.1, event({"tool_calls": [call]}), *ending(80))
    summary = measure(max_steps=1)
    assert summary.decode_tokens_per_s is None
    assert summary.step_s.p50 >= summary.ttft_s.p50 >= 0.1


def test_without_usage_token_counts_are_unknown(server, measure):
    server.script = lambda body: Raw([WORD, event({}, "length"), DONE])
    summary = measure(plain=True, output_tokens=500)
    assert server.steps[0]["stream_options"] == {"include_usage": True}
    assert (summary.tasks, summary.output_tokens, summary.output_tokens_per_s) == (1, None, None)
    assert any("without usage" in warning for warning in summary.warnings)


@pytest.mark.parametrize(
    ("rest", "kind", "message"),
    [
        ([event(error={"message": "CUDA out of memory"}), DONE], "stream_error", "CUDA out of memory"),
        ([event(error={"message": "CUDA out of memory"}), None], "stream_error", "CUDA out of memory"),
        ([WORD, None], "cut_stream", "closed in the middle"),
        ([WORD], "cut_stream", "without a finish reason"),
        ([WORD, DONE], "cut_stream", "without a finish reason"),
    ],
)
def test_a_stream_that_fails_after_its_200_is_no_finished_task(server, measure, rest, kind, message):
    server.script = lambda body: apart(WORD, 0.02, WORD, *rest)
    summary = measure()
    assert (summary.tasks, summary.errored, summary.tasks_per_hour, summary.errors) == (0, 1, 0, {kind: 1})
    assert message in steps_of(summary)[0].error
    assert len(server.steps) == 1
