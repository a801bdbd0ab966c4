"""The stream parser, and the joining of HTTP chunks, on bytes alone."""

import json
from itertools import pairwise
from pathlib import Path
from random import Random

import pytest

from loadgen.live.http.failure import RequestFailure, reply_failure
from loadgen.live.http.read_timing import as_one_chunk
from loadgen.workload.apis import APIS, replies
from tests.mock_vllm import DONE, event

CUT_SHORT = (Path(__file__).parent / "tool-call-cut-short.sse").read_bytes()  # from vLLM 0.32.0
USAGE = {"prompt_tokens": 9, "completion_tokens": 12, "prompt_tokens_details": {"cached_tokens": 4}}
WORDS = ["café", " ", " data: ", "日本\n\n", "[DONE]\n", "\u2028🙂"]
PLAIN = b"".join(
    [
        event({"role": "assistant", "content": ""}),
        *(
            f"data: {json.dumps({'choices': [{'delta': {'content': word}}]}, ensure_ascii=False)}\n\n".encode()
            for word in WORDS
        ),
        event({}, "stop"),
        event(usage=USAGE),
        DONE,
    ]
)
FRAMINGS = {
    "plain": PLAIN,
    "CRLF": PLAIN.replace(b"\n", b"\r\n"),
    "no space": PLAIN.replace(b"data: {", b"data:{"),
    "comments": b": ping\n\n" + PLAIN.replace(b"\n\n", b"\n\n: ping\n\n"),
    "other fields": PLAIN.replace(b"\n\n", b"\nid: 7\nevent: message\n\n"),
    "data on two lines": PLAIN.replace(b'{"choices":', b'{"choices":\ndata: '),
    "empty events": PLAIN.replace(b"\n\n", b"\n\ndata: \n\ndata:{}\n\n\n"),
}


def parse(*reads, api="chat"):
    reader = APIS[api].reader()
    try:
        for data in reads:
            reader.feed(data)
    except replies.Unreadable as error:
        raise RequestFailure("bad_stream", str(error)) from error
    if failure := reply_failure(reader):
        raise failure
    return reader.reply()


def failure_of(*reads, api="chat"):
    with pytest.raises(RequestFailure) as raised:
        parse(*reads, api=api)
    return raised.value


@pytest.mark.parametrize("data", FRAMINGS.values(), ids=FRAMINGS)
def test_any_framing_split_at_any_byte_gives_the_same_reply(data):
    whole = parse(data)
    assert (whole.text, whole.chunks, whole.finish_reason) == ("".join(WORDS), len(WORDS), "stop")
    assert (whole.prompt_tokens, whole.output_tokens, whole.cached_tokens) == (9, 12, 4)
    assert all(parse(data[:cut], data[cut:]) == whole for cut in range(len(data)))
    assert parse(*(bytes([byte]) for byte in data)) == whole


def test_a_real_tool_call_cut_short_is_a_reply_with_broken_arguments():
    reply = parse(CUT_SHORT)
    [call] = reply.calls
    assert (reply.finish_reason, reply.prompt_tokens, reply.output_tokens, reply.cached_tokens) == ("length", 37, 40, 0)
    assert call.name == "weather"
    assert call.arguments.endswith("Paris is a city")
    rng = Random(0)
    for _ in range(50):
        cuts = [0, *sorted(rng.sample(range(len(CUT_SHORT)), 6)), None]
        assert parse(*(CUT_SHORT[start:end] for start, end in pairwise(cuts))) == reply


def test_the_real_stream_cut_anywhere_before_its_finish_reason_is_a_failure():
    finished_at = CUT_SHORT.index(b"\n\n", CUT_SHORT.index(b'"length"'))
    assert {failure_of(CUT_SHORT[:cut]).kind for cut in (*range(0, finished_at, 97), finished_at + 1)} == {"cut_stream"}


@pytest.mark.parametrize("api", ["messages", "responses"])
def test_a_real_stream_of_another_api_split_anywhere_gives_its_reply_and_cut_short_a_failure(api):
    data = (Path(__file__).parent / f"{api}-tool-call.sse").read_bytes()  # from vLLM 0.32.0
    reply = parse(data, api=api)
    assert [(call.name, json.loads(call.arguments)) for call in reply.calls] == [("weather", {"city": "Paris"})]
    assert (reply.finish_reason, reply.prompt_tokens, reply.output_tokens, reply.cached_tokens) == ("length", 90, 40, 0)
    assert all(parse(data[:cut], data[cut:], api=api) == reply for cut in range(0, len(data), 7))
    assert parse(data.replace(b"\n", b"\r\n"), api=api) == reply
    assert APIS[api].reader.last_event.search(data).start() == data.rindex(b"event: ")
    assert failure_of(data[: len(data) // 2], api=api).kind == "cut_stream"


@pytest.mark.parametrize(
    ("api", "last"),
    [
        ("messages", {"type": "error", "error": {"type": "api_error", "message": "Out of memory"}}),
        ("responses", {"type": "error", "message": "Out of memory"}),
        ("responses", {"error": {"message": "Out of memory"}}),
        (
            "responses",
            {"type": "response.failed", "response": {"status": "failed", "error": {"message": "Out of memory"}}},
        ),
    ],
)
def test_a_late_error_of_another_api_is_a_failure_in_the_servers_words(api, last):
    failure = failure_of(f"data: {json.dumps(last)}\n\n".encode(), api=api)
    assert (failure.kind, failure.message) == ("stream_error", "Out of memory")


def test_parallel_calls_are_kept_apart_with_or_without_an_index():
    parts = [{"id": "a", "function": {"name": "f", "arguments": "{"}}, {"function": {"arguments": "}"}}]
    parts += [{"id": "b", "function": {"name": "g", "arguments": "[]"}}]
    indexed = [parts[0] | {"index": 0}, parts[2] | {"index": 1}, parts[1] | {"index": 0}]
    for deltas in (parts, indexed):
        reply = parse(*(event({"tool_calls": [part]}) for part in deltas), event({}, "tool_calls"))
        assert reply.calls == [("a", "f", "{}"), ("b", "g", "[]")]


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (b"data: <html>\n\n", "bad_stream"),
        (b'data: {"choices": [{"delta": {"content": "\xff"}}]}\n\n', "bad_stream"),
        (event(usage={"completion_tokens": -1}), "bad_stream"),
        (b'data: {"error": ' + b"[" * 100_000 + b"\n\n", "bad_stream"),
        (event({}, "abort"), "stream_error"),
        (event(error="This model's maximum context length is 8 tokens"), "too_long"),
    ],
    ids=["html", "not UTF-8", "negative count", "nested", "aborted", "overflow"],
)
def test_what_is_no_reply_fails_by_kind(data, kind):
    assert failure_of(event({"content": "so far"}) + data + DONE).kind == kind


def test_a_line_without_end_is_refused(monkeypatch):
    monkeypatch.setattr(replies, "MAX_EVENT_BYTES", 100)
    assert "longer than 100 bytes" in failure_of(b"data: " + b"x" * 60, b"x" * 60).message


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def unchunked(data):
    body = b""
    while size := int((line := data.partition(b"\r\n"))[0].partition(b";")[0], 16):
        body, data = body + line[2][:size], line[2][size + 2 :]
    assert data == b"0\r\n\r\n"
    return body


def test_joining_chunks_never_changes_the_body():
    assert as_one_chunk(chunk(b"ab") + chunk(b"c") + chunk(b"")) == chunk(b"abc") + chunk(b"")
    rng = Random(0)
    for _ in range(300):
        pieces = [
            b"".join(rng.choices([b"a", b"1", b"0", b"\r\n", b"\n", b"\r"], k=rng.randint(1, 4))) for _ in range(3)
        ]
        data = b"".join(map(chunk, [*pieces, b""]))
        for cut in range(len(data) + 1):
            assert unchunked(as_one_chunk(data[:cut]) + data[cut:]) == b"".join(pieces)
