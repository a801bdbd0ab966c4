"""`run` through the Messages and Responses APIs: against the stand-in, and against a mock for bytes and times."""

import asyncio
import json

import pytest
from aiohttp import web

import loadgen
from loadgen.core.errors import InputError, ServerError
from loadgen.core.run_folder import read_run
from loadgen.core.warnings import Kind, of_kind
from loadgen.workload.apis import APIS
from loadgen.workload.conversation import Reply
from tests.live.api_logs import AGENTS, write_log
from tests.mock_vllm import refusal
from tests.sim.stand_in.test_stand_in import serving

OTHERS = ("messages", "responses")
PAUSE_S = 0.3


@pytest.fixture(scope="module")
def url():
    with serving() as url:
        yield url


def run(url, out, api=None, **load):
    load = loadgen.Load(**{"agents": 1, "limit": 2} | load)
    return loadgen.run(url, load, sampling=loadgen.Sampling(api=api), warm_up=False, out=out)


@pytest.mark.parametrize("scripted", [False, True])
def test_the_suite_does_the_same_work_through_each_api(url, tmp_path, scripted):
    def work(api):
        summary = run(url, tmp_path / api, api, scripted=scripted)
        assert (summary.api, summary.tasks, summary.solved) == (api, 2, None if scripted else 2)
        steps = read_run(tmp_path / api).steps
        return [(s.prompt_tokens, s.cached_tokens, s.output_tokens, s.tool_calls, s.finish_reason) for s in steps]

    assert work("messages") == work("chat") == work("responses")


def test_runs_through_two_apis_are_not_compared(url, tmp_path, command):
    for api in OTHERS:
        run(url, tmp_path / api, api, plain=True, output_tokens=5)
    assert "--api: messages against responses" in " ".join(command("compare", *OTHERS).out.split())
    assert "responses API" in " ".join(command("report", "responses").out.split())


@pytest.mark.parametrize("api", OTHERS)
def test_a_log_goes_through_its_own_api_unless_another_is_named(url, tmp_path, api):
    trace = write_log(tmp_path, api, extras=True)
    own, other = (run(url, tmp_path / str(asked), asked, trace=trace, limit=1) for asked in (None, "chat"))
    assert [(each.api, each.steps, each.output_tokens, each.reuse.full) for each in (own, other)] == [
        (api, 2, 10, 1),
        ("chat", 2, 10, 1),
    ]


@pytest.mark.parametrize("api", OTHERS)
def test_sessions_that_are_repeated_for_a_window_keep_their_api_and_their_cache(url, tmp_path, api):
    summary = run(url, tmp_path / "run", trace=write_log(tmp_path, api), limit=None, duration=1)
    assert (summary.api, summary.errors, summary.reuse.full) == (api, {}, 1)


def test_a_url_that_ends_in_a_route_names_its_api(url, tmp_path):
    assert run(f"{url}/v1/messages", tmp_path / "run", plain=True, output_tokens=5).api == "messages"


def test_token_ids_go_to_completions_and_to_no_other_api(url, tmp_path):
    (trace := tmp_path / "own.jsonl").write_text(
        '{"steps": [{"segments": [["a", 30]], "output_tokens": 4}], "family": 0}'
    )
    assert run(url, tmp_path / "ids", trace=trace).api == "completions"
    with pytest.raises(InputError, match="only lengths"):
        run(url, tmp_path / "text", "messages", trace=trace)


def test_a_release_that_cannot_force_a_length_is_refused_with_the_cure(tmp_path):
    trace = write_log(tmp_path, "messages")
    with serving("--vllm-version", "0.33") as url:
        with pytest.raises(ServerError, match=r"0\.34 or later, or give --api chat, or add --natural"):
            run(url, tmp_path / "forced", trace=trace)
        assert run(url, tmp_path / "natural", trace=trace, natural=True).steps == 2
        assert run(url, tmp_path / "window", trace=trace, natural=True, limit=None, duration=0.5).errors == {}
        assert run(url, tmp_path / "responses", "responses", trace=trace).output_tokens == 10


def test_a_server_without_the_logs_api_gets_chat_unless_the_api_was_named(server, tmp_path):
    trace = write_log(tmp_path, "responses")
    summary = run(server.url, tmp_path / "own", trace=trace, limit=1)
    assert (summary.api, summary.steps) == ("chat", 2)
    assert any("/v1/responses" in warning for warning in of_kind(summary.warnings, Kind.MENDED_INPUT))
    with pytest.raises(ServerError, match="no /v1/responses"):
        run(server.url, tmp_path / "named", "responses", trace=trace)


def answer_through(server, api, *, cached=lambda body: 0, pause_s=0.0, blank=False):
    """What precedes the output comes at once, the first token after a pause, and the connection ends after another."""
    server.seen = []

    async def gate(request, body):
        if request.path == "/version":
            return web.json_response({"version": "0.36.0"})
        if request.path != f"/v1/{api}":
            return None
        server.seen.append(body)
        tokens, writer = body.get("max_tokens") or body["max_output_tokens"], APIS[api].writer("mock")
        counts = {"prompt_tokens": 100, "output_tokens": tokens, "cached_tokens": cached(body)}
        opening = [*writer.opening(), *writer.events(Reply(**counts))]
        pieces = (Reply(text="" if blank else "a", finish_reason=reason, **counts) for reason in (None, None, "length"))
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        pause = pause_s * (tokens == 6 or tokens == 5)
        for events, wait_s in zip(
            [opening, *map(writer.events, pieces)], (pause, 0.002, 0.002, 3 * pause), strict=True
        ):
            await response.write(b"".join(map(writer.framed, events)))
            await asyncio.sleep(wait_s)
        return response

    server.gate = gate


@pytest.mark.parametrize("api", OTHERS)
def test_the_logs_own_prompt_is_sent_less_what_vllm_would_refuse(server, tmp_path, api):
    answer_through(server, api)
    run(server.url, tmp_path / "run", trace=write_log(tmp_path, api, extras=True), limit=1)
    for number, sent in enumerate(server.seen[-2:]):
        prompt = {name: value for name, value in AGENTS[api](number).items() if not name.startswith(("model", "max_"))}
        assert {name: sent[name] for name in prompt} == prompt
        assert sent["model"] == "mock" and sent["cache_salt"] and sent["min_tokens"] == 5


@pytest.mark.parametrize(("api", "field"), [("messages", "messages"), ("responses", "input")])
def test_in_a_window_each_turn_of_a_session_has_its_own_tag_and_the_logs_form(server, tmp_path, api, field):
    answer_through(server, api)
    run(server.url, tmp_path / "run", trace=write_log(tmp_path, api), limit=None, duration=0.5)
    logged, tags = AGENTS[api](1)[field], set()
    for opening, *later in (body[field] for body in server.seen if len(body[field]) == len(logged)):
        tag, *parts = opening["content"]
        assert (tag["type"], parts, later) == (parts[0]["type"], logged[0]["content"], logged[1:])
        tags.add(tag["text"])
    assert len(tags) > 1


@pytest.mark.parametrize("api", OTHERS)
def test_times_run_to_the_first_output_and_to_the_last_event(server, tmp_path, api):
    answer_through(server, api, pause_s=PAUSE_S)
    run(server.url, tmp_path / "run", trace=write_log(tmp_path, api), limit=1, natural=True)
    for step in read_run(tmp_path / "run").steps:
        assert PAUSE_S <= step.ttft_s < step.latency_s < 4 * PAUSE_S
        assert (step.chunks, step.finish_reason) == (3, "length")


def test_on_vllm_a_forced_reply_without_text_has_its_first_token_where_the_message_starts(server, tmp_path):
    answer_through(server, "messages", pause_s=PAUSE_S, blank=True)
    run(server.url, tmp_path / "run", trace=write_log(tmp_path, "messages"), limit=1)
    assert all(step.ttft_s <= step.latency_s - PAUSE_S / 2 for step in read_run(tmp_path / "run").steps)


def test_a_gateway_that_rejects_min_tokens_leaves_messages_no_way_to_force_a_length(server, tmp_path):
    answer_through(server, "messages")
    answer = server.gate
    server.gate = lambda request, body: (
        refusal(400, "min_tokens: no such field") if "min_tokens" in body else answer(request, body)
    )
    with pytest.raises(ServerError, match="forced output length"):
        run(server.url, tmp_path / "run", trace=write_log(tmp_path, "messages"), limit=1)


@pytest.mark.parametrize("moves", [False, True])
def test_a_server_that_moves_later_system_messages_to_the_start_is_named(server, tmp_path, moves):
    def cached(body):
        moved = moves and any(message["role"] == "system" for message in body["messages"])
        key = json.dumps([body["cache_salt"], body["messages"][0], moved])
        hit, _ = key in known, known.add(key)
        return 64 * hit

    known = set()
    answer_through(server, "messages", cached=cached)
    summary = run(server.url, tmp_path / "run", trace=write_log(tmp_path, "messages", reminder=True), limit=1)
    assert any("mid-conversation" in warning for warning in summary.warnings) == moves
