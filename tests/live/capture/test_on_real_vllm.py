"""Real clients through the proxy to real vLLM. The clients get an environment of their own, or $SDK_PYTHON."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from loadgen import read_steps
from loadgen.core.vllm import counters
from tests.live.capture.capturing import capturing
from tests.real_vllm import SMALL_MODEL, cpu_vllm

pytestmark = pytest.mark.vllm


@pytest.fixture
def sdk_python(tmp_path):
    if given := os.environ.get("SDK_PYTHON"):
        return given
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "sdk"], check=True)
    subprocess.run([tmp_path / "sdk/bin/pip", "install", "-q", "openai", "anthropic", "openai-agents"], check=True)
    return tmp_path / "sdk/bin/python"


@pytest.fixture
def url():
    with cpu_vllm() as url:
        yield url


def test_the_totals_equal_the_servers_counters_and_what_the_clients_saw(sdk_python, url, tmp_path):
    with capturing(url, tmp_path / "run", "--json") as capture:
        command = [sdk_python, Path(__file__).with_name("sdk_agents.py"), capture.url, SMALL_MODEL]
        usages = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        summary = json.loads(capture.stop())
    counted, steps = json.loads((capture.folder / "run.json").read_text())["counters"], read_steps(capture.folder)
    assert [[step["prompt_tokens"], step["output_tokens"]] for step in steps] == usages
    assert summary["prompt_tokens"] == counted[counters.PROMPT_TOKENS]
    assert summary["output_tokens"] == counted[counters.OUTPUT_TOKENS]
    assert summary["cached_tokens"] == counted[counters.CACHE_HITS] > 0
    assert (summary["tasks"], summary["errored"], summary["misses"]) == (8, 0, [])
    assert summary["tool_calls"] >= 2
    assert sum(step["ttft_s"] is not None for step in steps) == 6
    assert "marmalade" not in capture.saved()
