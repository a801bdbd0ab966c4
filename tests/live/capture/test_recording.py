"""From the bytes that passed to the folder's records."""

import asyncio
import gzip
import json
import pickle
import socket
import zlib
from pathlib import Path

import pytest
import uvloop

from loadgen.core.records import RunInfo, ServerInfo
from loadgen.core.run_folder import RunWriter, read_run
from loadgen.live.agent import Clock
from loadgen.live.capture.feed import SIZE, Feed
from loadgen.live.capture.ledger import QUIET_S, Ledger
from loadgen.live.capture.transcript import Copy, Transcript
from loadgen.workload.traces.misses.diagnosis import Diagnosis
from tests.mock_vllm import DONE, event

HELLO = [{"role": "user", "content": "Hello, marmalade."}]
USAGE = {"prompt_tokens": 50, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 32}}
CHAT = [event({"role": "assistant", "content": ""}), event({"content": "Hi"}), event({}, "stop"), event(usage=USAGE)]


def typed(kind, **fields):
    return f"event: {kind}\r\ndata: {json.dumps({'type': kind, **fields})}\r\n\r\n".encode()


MESSAGES = [
    typed("message_start", message={"role": "assistant", "content": [], "usage": {"input_tokens": 50}})
    + typed("content_block_start", content_block={"type": "text", "text": ""})
    + typed("content_block_delta", delta={"type": "text_delta", "text": ""}),
    typed("content_block_delta", delta={"type": "text_delta", "text": "Hi"}),
    typed(
        "message_delta",
        delta={"stop_reason": "end_turn"},
        usage={"input_tokens": 18, "cache_read_input_tokens": 32, "output_tokens": 2},
    ),
    typed("message_stop"),
]
RESPONSES = [
    typed("response.created", response={"id": "r", "status": "in_progress", "output": []}),
    typed("response.output_text.delta", delta="Hi"),
    typed("response.output_item.done", item={"role": "assistant", "content": "Hi", "status": "completed"}),
    typed(
        "response.completed",
        response={
            "status": "completed",
            "usage": {"input_tokens": 50, "output_tokens": 2, "input_tokens_details": {"cached_tokens": 32}},
        },
    ),
]
DIALECTS = {
    "chat": (b"/v1/chat/completions", {"messages": HELLO}, CHAT),
    "messages": (b"/v1/messages", {"messages": HELLO}, MESSAGES),
    "responses": (b"/v1/responses", {"input": HELLO}, RESPONSES),
}


def transcript(path=b"/v1/chat/completions", request=None, reads=CHAT, at=10.0, **fields):
    """The reply's reads come a second apart."""
    body = request if isinstance(request, bytes) else json.dumps(request or {"messages": HELLO}).encode()
    reply = Copy(reads=[(at + second, data) for second, data in enumerate(reads, 1)])
    fields = {"status": 200, "streamed": True, "started_at": at, "ended_at": at + 9} | fields
    return Transcript(path, Copy(size=len(body), reads=[(at, body)]), reply, **fields)


@pytest.fixture
def ledger(tmp_path):
    info = RunInfo(source="measured", status="running", agents=1, server=ServerInfo(block_size=16))
    with RunWriter(tmp_path, info) as writer:
        yield Ledger(writer, info, Clock(origin=0), "ours", print)


@pytest.fixture
def record(ledger, tmp_path):
    def record(*transcripts):
        for each in transcripts:
            ledger.add(each)
        ledger.close()
        assert not any("marmalade" in file.read_text() for file in tmp_path.iterdir())
        return read_run(tmp_path)

    return record


@pytest.mark.parametrize("ending", ["whole", "hung_up"])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_stream_gives_its_counts_and_times_even_if_the_client_leaves_at_its_last_event(record, dialect, ending):
    (step,) = record(transcript(*DIALECTS[dialect], ending=ending)).steps
    assert (step.prompt_tokens, step.cached_tokens, step.output_tokens) == (50, 32, 2)
    assert (step.start_s, step.ttft_s, step.latency_s, step.chunks, step.finish_reason) == (10, 2, 4, 1, "stop")


@pytest.mark.parametrize(("ending", "kind"), [("whole", "cut_stream"), ("hung_up", "hung_up")])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_stream_that_ends_early_is_no_step_of_the_workload(record, dialect, ending, kind):
    path, request, reads = DIALECTS[dialect]
    run = record(transcript(path, request, [*reads[:2], reads[2][:20]], ending=ending))
    assert ([step.error_kind for step in run.steps], run.workload) == ([kind], [])


@pytest.mark.parametrize("dialect", DIALECTS)
def test_real_vllms_stream_of_three_tokens_is_timed_from_the_first(record, dialect):
    path, request, _ = DIALECTS[dialect]
    stream = Path(__file__).with_name("vllm-0.32").joinpath(f"{dialect}.sse").read_bytes()
    (step,) = record(transcript(path, request, [bytes([byte]) for byte in stream])).steps
    assert (step.prompt_tokens, step.cached_tokens, step.output_tokens, step.chunks) == (13, 0, 3, 3)
    assert (step.finish_reason, step.ttft_s) == ("length", stream.index(b"\n\n", stream.index(b'"A"')) + 2)


def test_failures_keep_their_kind_and_none_of_the_servers_words(record):
    too_long = b'{"error": {"message": "marmalade is over the maximum context length"}}'
    run = record(
        transcript(reads=[too_long], status=400, streamed=False),
        transcript(reads=[CHAT[1], event(error={"message": "marmalade"}), DONE]),
        transcript(reads=[event({"content": "Hi"}, "abort"), DONE]),
        transcript(reads=[], status=None, streamed=False, ending="connection"),
        transcript(reads=[event({"content": "Hi"}, "marmalade"), DONE]),
    )
    assert [step.error_kind for step in run.steps] == ["too_long", "stream_error", "stream_error", "connection", None]
    assert [task.outcome for task in run.tasks] == ["too_long", "errored", "errored", "errored", "completed"]


def test_compressed_bodies_are_read(record):
    packer = zlib.compressobj(wbits=31)
    reads = [packer.compress(data) + packer.flush(zlib.Z_SYNC_FLUSH) for data in CHAT]
    packed = transcript(request=gzip.compress(json.dumps({"messages": HELLO}).encode()), reads=reads)
    packed.request.encoding = packed.reply.encoding = b"gzip"
    run = record(packed)
    assert (run.steps[0].prompt_tokens, run.steps[0].ttft_s, run.info.warnings) == (50, 2, [])


def test_a_whole_reply_has_no_first_token_and_its_tool_calls_are_checked(record):
    calls = [{"id": "a", "function": {"name": "f", "arguments": text}} for text in ("{}", '{"marmalade')]
    body = {"choices": [{"message": {"role": "assistant", "tool_calls": calls}}], "usage": USAGE}
    (step,) = record(transcript(reads=[json.dumps(body).encode()], streamed=False)).steps
    assert (step.ttft_s, step.latency_s, step.tool_calls, step.bad_tool_calls) == (None, 9, 2, 1)


@pytest.mark.parametrize("body", [b"marmalade", b"[" * 100_000, b'{"messages": 3}', b"\xff\x00", b"[]"], ids=len)
def test_an_unreadable_request_keeps_its_counts_and_an_unreadable_reply_is_counted(record, body):
    run = record(transcript(reads=[body], streamed=False), transcript(request=body))
    assert [step.prompt_tokens for step in run.steps] == [50]
    assert ["could not be read (1)" in warning for warning in run.info.warnings] == [True, True]


def test_only_the_named_model_is_recorded(record):
    run = record(*(transcript(request={"model": model, "messages": HELLO}) for model in ("ours", "theirs")))
    assert len(run.steps) == 1 and "another model" in run.info.warnings[0]


def test_a_billing_header_that_vllm_drops_is_no_cause_of_misses(record, tmp_path):
    def request(step):
        system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: {step}", "Be good. " * 9)]
        return {"system": system, "messages": [*HELLO, *[{"role": "assistant", "content": "Hi"}, *HELLO] * step]}

    run = record(*(transcript(b"/v1/messages", request(step), MESSAGES, at=10.0 * step) for step in range(3)))
    assert [(step.task, step.step) for step in run.steps] == [(0, 0), (0, 1), (0, 2)]
    assert Diagnosis.saved_in(tmp_path).misses == []


def test_a_retry_goes_on_with_its_conversation_and_a_quiet_one_is_let_go(ledger, tmp_path):
    later = {"messages": [*HELLO, {"role": "assistant", "content": "Hi"}, *HELLO]}
    for each in (transcript(), transcript(request=later, at=20, status=503), transcript(request=later, at=30)):
        ledger.add(each)
    ledger.add(transcript(at=40 + QUIET_S))
    assert [(shape.task, [step.delay_s for step in shape.steps]) for shape in read_run(tmp_path).workload] == [
        (0, [0, 16])
    ]
    ledger.checkpoint()
    assert [task.outcome for task in read_run(tmp_path).tasks] == ["completed", "errored", "completed"]


def test_a_recorder_that_does_not_read_costs_bounded_memory_and_each_loss_is_counted(monkeypatch):
    monkeypatch.setattr("loadgen.live.capture.feed.MAX_BACKLOG_BYTES", 10**6)

    async def flood():
        (_, ours), (theirs, _unused) = [await asyncio.open_connection(sock=end) for end in socket.socketpair()]
        feed = Feed(ours)
        for _ in range(300):
            feed.add(transcript(request=b" " * 10**5))
        assert ours.transport.get_write_buffer_size() < 1.2 * 10**6
        return (await asyncio.gather(theirs.read(), feed.close()))[0]

    wire, messages = uvloop.run(flood()), []
    while wire:
        end = SIZE.size + SIZE.unpack_from(wire)[0]
        messages.append(pickle.loads(wire[SIZE.size : end]))
        wire = wire[end:]
    *kept, (omitted, _) = messages
    assert len(kept) + omitted["backlog"] == 300
