"""The recorder and the two commands, over HTTP."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from typer.testing import CliRunner

from loadgen import Endpoint, InputError, ServerError, compare_lossless, record_lossless
from loadgen.cli.main import app
from loadgen.lossless.recording import Token, read_recording
from loadgen.lossless.script import Question, make_script, own_prompts
from tests.lossless.planted import PlantedServer, over_http, record_directly


def lossless(*arguments):
    return CliRunner().invoke(app, ["lossless", *map(str, arguments)])


def test_record_then_gate_a_deployment(tmp_path):
    for name, fault in (("base", None), ("broken", "nan_scores")):
        with over_http(PlantedServer(fault)) as url:
            result = lossless("record", "--url", url, "--out", tmp_path / name, "--limit", 4, "--json")
        assert (result.exit_code, json.loads(result.stdout)["status"]) == (0, "finished")
    base, broken = tmp_path / "base", tmp_path / "broken"
    result = lossless("compare", base, broken, "--json")
    assert result.exit_code == 1
    assert [finding["kind"] for finding in json.loads(result.stdout)["findings"]] == ["prompt_logprobs"]
    assert "Known way out: Start vLLM with --enforce-eager" in lossless("compare", base, broken).stdout
    result = lossless("compare", base, base)
    assert (result.exit_code, result.stdout.split(".")[0]) == (0, "Inconclusive")
    assert lossless("compare", base, base, "--strict").exit_code == 1


def test_probes_run_alone_and_then_beside_traffic_that_turns_over(tmp_path):
    server = PlantedServer()
    record_directly(server, tmp_path / "out", 40)
    questions = [(body, others) for body, others in server.log if body["max_tokens"] == 24 and not body["ignore_eos"]]
    alone, loaded = questions[:40], questions[40:]
    assert {others for _, others in alone} == {0}
    assert len(loaded) == 40
    assert min(others for _, others in loaded) >= 15
    assert alone[0][0]["cache_salt"] != loaded[0][0]["cache_salt"]
    background = [body for body, _ in server.log if body["ignore_eos"]]
    assert len(background) > 4 * 16
    assert len({body["max_tokens"] for body in background}) > 8
    openings = [body["messages"][0]["content"][:300] for body in background]
    assert 8 < max(map(openings.count, openings)) < len(openings) / 2


def test_the_limit_shrinks_every_part():
    def size(chains):
        return sum(probe.max_tokens for chain in chains for probe in chain)

    full, quick = make_script(None, 0, None), make_script(40, 0, None)
    assert full.parts[0][0].probes == 400
    assert all(size(few) <= size(many) / 8 for (_, few), (_, many) in zip(quick.parts, full.parts, strict=True))
    assert {256, 257, 512, 513} < set(quick.score_lengths) < set(full.score_lengths)


def test_ctrl_c_leaves_a_partial_recording_that_opens(tmp_path, baseline):
    out = tmp_path / "out"
    with over_http(PlantedServer(step_s=0.02)) as url:
        command = [sys.executable, "-m", "loadgen", "lossless", "record", "--url", url, "--out", out, "--limit", "40"]
        with subprocess.Popen([*command, "--json"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            while process.poll() is None and not any(path.stat().st_size for path in out.glob("replies.jsonl")):
                time.sleep(0.01)
            process.send_signal(signal.SIGINT)
            assert json.load(process.stdout)["status"] == "interrupted"
    assert process.returncode == 130
    with (out / "replies.jsonl").open("a") as file:
        file.write('{"part":"prompts_al')
    comparison = compare_lossless(baseline, out)
    assert comparison.verdict == "inconclusive"
    assert "partial" in comparison.sentence
    assert comparison.parts[0].compared > 0


def test_a_server_that_dies_ends_the_recording(tmp_path):
    server = PlantedServer()
    server.fails = lambda _: len(server.log) > 50
    info = read_recording(record_directly(server, tmp_path / "out", 40)).info
    assert info.status == "failed"
    assert "EngineCore" in info.stop_reason


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"refused_fields": ("logprobs",)}, "no top logprobs"),
        ({"refused_fields": ("return_token_ids", "return_tokens_as_token_ids")}, "no token ids"),
        ({"refused_fields": ("prompt_logprobs",)}, "4 of 4 prompt scores are missing"),
        ({"missing_routes": ("/tokenize",)}, "/tokenize"),
        ({"max_logprobs": 5}, None),
    ],
)
def test_a_server_that_gives_less_is_recorded_with_a_warning(tmp_path, settings, warning):
    with over_http(PlantedServer(**settings)) as url:
        recording = record_lossless(url, tmp_path / "out", limit=2)
    assert (recording.status, sum(part.failed for part in recording.parts)) == ("finished", 0)
    assert [warning in text for text in recording.warnings] == [True] * bool(warning)


def test_nothing_is_overwritten_and_nothing_is_made_for_a_server_that_cannot_answer(tmp_path, baseline):
    with over_http(PlantedServer(missing_routes=("/v1/chat/completions",))) as url:
        with pytest.raises(InputError, match="already exists"):
            record_lossless(url, baseline)
        with pytest.raises(ServerError, match="404"):
            record_lossless(url, tmp_path / "out", limit=1)
    assert not (tmp_path / "out").exists()


def test_a_key_is_not_saved(tmp_path):
    with over_http(PlantedServer(missing_routes=("/metrics",))) as url:
        record_lossless(Endpoint(url.replace("//", "//me:hunter2secret@")), tmp_path / "out", limit=1)
    assert not any("hunter2secret" in path.read_text() for path in (tmp_path / "out").iterdir())


def test_own_prompts(tmp_path, record):
    own = tmp_path / "own.jsonl"
    lines = (
        {"prompt": "What is 2 + 3?", "answer": 5},
        {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3},
    )
    own.write_text("\r\n\r\n".join(map(json.dumps, lines)), encoding="utf-8-sig")
    replies = read_recording(record(prompts=own, limit=4)).replies
    assert replies["prompts_loaded", 0].answer == "5"
    assert (replies["prompts_alone", 1].prompt, len(replies["prompts_alone", 1].tokens)) == ("Hi", 3)


def test_own_prompts_as_an_array_with_tools_and_parts(tmp_path):
    tools = [{"type": "function", "function": {"name": "look"}}]
    asked = {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}], "tools": tools}
    own = [asked | {"answer": 443.0, "max_tokens": None}, {"prompt": "Who?", "answer": "007"}]
    (tmp_path / "own.json").write_text(json.dumps(own, indent=2))
    first, second = own_prompts(tmp_path / "own.json", 9)
    assert first == Question(messages=[{"role": "user", "content": "Hi"}], tools=tools, max_tokens=512, answer="443")
    assert second.answer == "007"


def test_a_recording_of_format_1_always_opens():
    """The folder is never to be recorded again: users keep their baselines."""
    folder = Path(__file__).with_name("format_1")
    comparison = compare_lossless(folder, folder)
    assert [(found.kind, found.condition) for found in comparison.findings] == [("prompt_logprobs", "up to 512 tokens")]
    assert sum(part.identical for part in comparison.parts) == 38
    first = read_recording(folder).replies["prompts_alone", 0]
    assert (first.answer, first.tokens[0]) == ("2655075788675003", Token(50, "2", -0.01, [(50, -0.01), (94, -9.0)]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no prompts"),
        ("Hello\n", "line 1.*JSON object"),
        ('{"question": "?"}', "either"),
        ('{"messages":[{}]}', "role"),
        ('{"messages":[{"role": "User", "content": "Hi"}]}', "Did you mean user"),
        ('{"messages":[{"role": "assistant", "content": "Hi"}]}', "end on a reply"),
        ('{"messages":[{"role": "user", "content": [{"type": "image_url"}]}]}', "only text"),
    ],
)
def test_bad_prompts(tmp_path, text, message):
    (tmp_path / "own.jsonl").write_text(text)
    with pytest.raises(InputError, match=message):
        make_script(None, 0, tmp_path / "own.jsonl")


def test_folders_that_are_not_recordings(tmp_path):
    with pytest.raises(InputError, match=r"no recording\.json"):
        compare_lossless(tmp_path, tmp_path)
    (tmp_path / "recording.json").write_text('{"format": 2}')
    with pytest.raises(InputError, match="Upgrade loadgen"):
        compare_lossless(tmp_path, tmp_path)


def test_without_a_limit_all_of_a_users_prompts_are_asked(tmp_path):
    (tmp_path / "own.jsonl").write_text('{"prompt": "Hello"}\n' * 500)
    assert make_script(None, 0, tmp_path / "own.jsonl").parts[0][0].probes == 500


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        ('"logprob":-0.01', '"logprob":NaN', "nan"),
        ('"logprob":-0.01', '"logprob":null', "nan"),
        ('"logprob":-9.0', '"logprob":null', None),  # a rival's minus infinity
        ('"stop"', '"abort"', "bad_stream"),
        ('"choices"', '"other"', "bad_stream"),
    ],
)
def test_odd_replies(tmp_path, old, new, kind):
    class Odd(PlantedServer):
        async def handle(self, path, body):
            text = await super().handle(path, body)
            return text.replace(old, new) if "this number" in str(body) else text

    failure = read_recording(record_directly(Odd(), tmp_path / "out", 1)).replies["prompts_alone", 0].failure
    assert (failure and failure.kind) == kind
