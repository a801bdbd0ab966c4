"""`loadgen run` on real vLLM. The totals come from the replies, and must equal the server's own counters."""

import json
import subprocess
import sys

import pytest

from loadgen.core.vllm import counters
from tests.real_vllm import SMALL_MODEL, cpu_vllm

pytestmark = pytest.mark.vllm

OWN_CALLS = ["--strict-tools", "--extra-body", '{"tool_choice":"required"}', "--max-steps", "3", "--max-tokens", "96"]


@pytest.fixture(scope="module")
def url():
    with cpu_vllm() as url:
        yield url


def run_and_count(url, out, *flags):
    command = [sys.executable, "-m", "loadgen", "run", "--url", url, "--agents", "2", "--out", out, "--json", *flags]
    summary = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    moved = json.loads((out / "run.json").read_text())["counters"]
    assert (summary["status"], summary["model"], summary["errors"]) == ("finished", SMALL_MODEL, {})
    assert summary["prompt_tokens"] == moved[counters.PROMPT_TOKENS] == moved[counters.CACHE_QUERIES]
    assert summary["output_tokens"] == moved[counters.OUTPUT_TOKENS]
    assert summary["cached_tokens"] == moved[counters.CACHE_HITS] > 0
    assert summary["steps"] == sum(count for name, count in moved.items() if name.startswith(counters.REQUESTS))
    return summary, [json.loads(line) for line in (out / "steps.jsonl").read_text().splitlines()]


def run(url, out, *flags):
    summary, steps = run_and_count(url, out, *flags)
    assert summary["reuse"]["full"] == 1
    assert [step["cached_tokens"] for step in steps if step["step"] == 0] == [0] * summary["tasks"]  # a family each
    return summary, steps


def test_the_models_own_tool_calls_are_run_and_sent_back(url, tmp_path):
    summary, _ = run(url, tmp_path / "graded", "--limit", "2", *OWN_CALLS)
    assert (summary["tasks"], summary["solved_basis"]) == (2, "graded")
    assert summary["steps"] > summary["tasks"]
    assert summary["tool_calls"] > summary["bad_tool_calls"]


def test_scripted_replies_have_their_forced_lengths(url, tmp_path):
    summary, steps = run(url, tmp_path / "scripted", "--limit", "1", "--scripted", "--no-warm-up")
    assert (summary["tasks"], summary["solved"]) == (1, None)
    assert [step["output_tokens"] for step in steps] == [step["forced_tokens"] for step in steps]


def test_two_workers_on_two_replicas(url, tmp_path):
    with cpu_vllm() as other:
        fleet = ["--url", other, "--workers", "2", "--limit", "2", "--scripted"]
        sticky, steps = run(url, tmp_path / "sticky", *fleet)
        spread, _ = run_and_count(url, tmp_path / "spread", *fleet, "--routing", "round-robin")
    assert {step["replica"] for step in steps} == {0, 1}
    assert (spread["steps"], spread["output_tokens"]) == (sticky["steps"], sticky["output_tokens"])
    assert spread["cached_tokens"] < sticky["cached_tokens"]
    assert spread["reuse"]["full"] < 1


def test_a_parent_finds_its_history_after_its_subagents(url, tmp_path):
    def talk(name, **later):
        first = {"segments": [[name, 300]], "output_tokens": 4}
        return [first, {"keep_tokens": 304, "segments": [[f"{name}+", 50]], "output_tokens": 4, **later}]

    line = {"family": 0, "steps": talk("parent", subagents=[talk("a"), talk("b")])}
    (trace := tmp_path / "own.jsonl").write_text(json.dumps(line))
    summary, _ = run_and_count(url, tmp_path / "run", "--trace", trace, "--no-warm-up")
    assert (summary["tasks"], summary["subagents"], summary["steps"], summary["reuse"]["full"]) == (1, 2, 6, 1)


def test_tools_stay_in_the_prompt_of_a_server_that_would_leave_them_out(url, tmp_path):
    scripted = ("--limit", "1", "--scripted", "--no-warm-up")
    with cpu_vllm("--exclude-tools-when-tool-choice-none") as excluding:
        summary, _ = run(excluding, tmp_path / "excluding", *scripted)
    assert summary["prompt_tokens"] == run(url, tmp_path / "usual", *scripted)[0]["prompt_tokens"]
