"""`loadgen capture` before the mock server: its folder, its summary, and each way of ending."""

import asyncio
import json
import resource
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import loadgen
from loadgen.core.vllm import counters
from tests.live.capture.capturing import capturing
from tests.mock_vllm import Say, for_ever, refusal

SIMULATED = ("--model", "qwen3.5-27b-int4", "--card", "h100-sxm")


def ask(name, step, clock=""):
    messages = [{"role": "system", "content": f"{clock} You keep the marmalade. " + "Be brief. " * 60}]
    for turn in range(step + 1):
        messages += [{"role": "assistant", "content": "done"}] * bool(turn)
        messages.append({"role": "user", "content": f"{name} asks about marmalade, part {turn}. " * 9})
    return {"model": "mock", "messages": messages, "stream": True, "stream_options": {"include_usage": True}}


def converse(capture, steps=3):
    for step in range(steps):
        for name in ("Ann", "Bo"):
            assert capture.post(ask(name, step))[0] == 200


def test_the_folder_matches_the_server_holds_no_text_and_serves_the_other_commands(server, command, tmp_path):
    flags = ("--json", "--", "--max-num-seqs", "8", "--api-key", "sk-marmalade")
    with capturing(server.url, tmp_path / "run", *flags) as capture:
        sent = [ask(name, step, f"It is 14:0{step}.") for step in range(3) for name in ("Ann", "Bo")]
        for body in sent:
            capture.post(body, "/v1/chat/completions?key=marmalade", Authorization="Bearer sk-marmalade")
        server.script = lambda body: refusal(500, "No marmalade for sk-marmalade")
        assert capture.post(ask("Cy", 0)) == (500, b'{"error": {"message": "No marmalade for sk-marmalade"}}')
        summary = json.loads(capture.stop(signal.SIGTERM))
    assert capture.process.returncode == 0
    assert server.steps[:6] == sent
    assert (summary["status"], summary["tasks"], summary["steps"], summary["errored"]) == ("finished", 2, 6, 1)
    assert summary["prompt_tokens"] == server.counters[counters.PROMPT_TOKENS]
    assert summary["cached_tokens"] == server.counters[counters.CACHE_HITS]
    assert summary["prefix_cache_hit_rate"] == pytest.approx(summary["cached_fraction"])
    assert summary["misses"][0]["cause"] == "system_changed"
    assert [summary[rate] for rate in ("tasks_per_hour", "output_tokens_per_s", "overloaded")] == [None] * 3
    assert not any(flag in capture.said for flag in ("--agents", "--rate", "--limit"))
    assert "marmalade" not in capture.saved() + capture.said + json.dumps(summary)
    assert json.loads((capture.folder / "run.json").read_text())["server"]["args"][:2] == ["--max-num-seqs", "8"]

    assert command("report", capture.folder, "--json").json.items() <= summary.items()
    assert command("report", capture.folder).out.startswith("Captured 6 steps in 2 tasks")
    assert command("inspect", capture.folder, "--json").json["misses"] == summary["misses"]
    replay = command("simulate", "--like", capture.folder, *SIMULATED, "--json").json
    assert (replay["captured"], replay["prompt_tokens"]) == (False, summary["prompt_tokens"])


def test_a_stream_without_usage_is_left_so_and_its_counts_are_not_made_up(server, command, tmp_path):
    body = {key: value for key, value in ask("Ann", 0).items() if key != "stream_options"}
    with capturing(server.url, tmp_path / "run") as capture:
        assert b"usage" not in capture.post(body)[1]
        capture.wait_for("--enable-force-include-usage")
        assert "Captured 1 step in 1 task\n" in capture.stop()
    assert server.steps == [body]
    assert f"the server counted {server.counters[counters.PROMPT_TOKENS]} in" in capture.said
    assert loadgen.read_summary(capture.folder).prompt_tokens is None
    assert command("inspect", capture.folder, "--json").json["token_counts"] == "estimated"


def test_the_agents_own_key_is_enough(server, tmp_path):
    server.api_key = "sk-marmalade"
    with capturing(server.url, tmp_path / "run", "--json") as capture:
        assert capture.post(ask("Ann", 0))[0] == 401
        assert capture.post(ask("Ann", 0), Authorization="Bearer sk-marmalade")[0] == 200
        summary = json.loads(capture.stop())
    assert (summary["model"], summary["steps"], summary["block_size"]) == ("mock", 1, 16)


def test_after_a_kill_of_the_proxy_the_recorder_completes_the_folder(server, tmp_path):
    with capturing(server.url, tmp_path / "run") as capture:
        capture.recorder.suspend()
        converse(capture)
        capture.process.kill()
        capture.recorder.resume()
        capture.stop(signal.SIGKILL)
    summary = loadgen.read_summary(capture.folder)
    assert (summary.status, summary.tasks, summary.steps) == ("interrupted", 2, 6)
    assert summary.prefix_cache_hit_rate == pytest.approx(summary.cached_fraction)


def test_after_a_kill_of_both_processes_the_open_conversations_can_be_replayed(server, command, tmp_path):
    with capturing(server.url, tmp_path / "run") as capture:
        converse(capture)
        deadline, open_tasks = time.monotonic() + 60, capture.folder / "open_tasks.jsonl"
        while not (open_tasks.exists() and open_tasks.read_text().count("output_tokens") == 6):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        capture.recorder.kill()
        capture.stop(signal.SIGKILL)
    summary = loadgen.read_summary(capture.folder)
    assert (summary.status, summary.tasks, summary.steps) == ("incomplete", 2, 6)
    assert command("inspect", capture.folder, "--json").json["prompt_tokens"] == summary.prompt_tokens
    assert command("simulate", "--like", capture.folder, *SIMULATED, "--json").json["steps"] == 6


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="limits another process's files as Linux does")
def test_a_full_disk_ends_the_recording_and_no_request(server, tmp_path):
    with capturing(server.url, tmp_path / "run", "--json") as capture:
        capture.recorder.rlimit(resource.RLIMIT_FSIZE, (500, 500))
        converse(capture)
        capture.wait_for("Requests are still forwarded")
        converse(capture)
        summary = json.loads(capture.stop())
    assert capture.process.returncode == 1
    assert summary["partial"] and 0 < summary["steps"] < 6
    assert "Make room" in summary["warnings"][0]


def test_ctrl_c_lets_a_reply_end_and_a_second_one_cuts_off_the_rest(server, tmp_path):
    async def script(body):
        while "Waiting up to" not in capture.said:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        return Say() if "Ann" in str(body) else await for_ever()

    server.script = script
    with capturing(server.url, tmp_path / "run", "--json") as capture, ThreadPoolExecutor() as pool:
        quick, endless = (pool.submit(capture.post, ask(name, 0)) for name in ("Ann", "Bo"))
        while server.running < 2:
            time.sleep(0.01)
        capture.process.send_signal(signal.SIGINT)
        capture.wait_for("Waiting up to")
        assert quick.result()[1].endswith(b"[DONE]\n\n")
        summary = json.loads(capture.stop())
        assert endless.exception()
    assert (summary["status"], summary["steps"], summary["errors"]) == ("finished", 1, {"stopped": 1})


def test_what_cannot_work_is_refused_before_a_folder_is_made(server, command, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        mistakes = {
            "Give another --port": ("--url", server.url, "--port", taken.getsockname()[1]),
            "--port must be": ("--url", server.url, "--port", 70000),
            "no user or query": ("--url", f"{server.url}?key=marmalade"),
        }
        for message, flags in mistakes.items():
            ended = command("capture", "--out", tmp_path / "run", *flags)
            assert ended.status == 2 and message in ended.err and "marmalade" not in ended.err
    assert not (tmp_path / "run").exists()
