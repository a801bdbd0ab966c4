"""The Messages and Responses APIs of real vLLM."""

import json
from urllib.request import ProxyHandler, Request, build_opener

import pytest

import loadgen
from loadgen.core.errors import ServerError
from tests.live.api_logs import AGENTS, write_log
from tests.live.test_run_on_real_vllm import run_and_count
from tests.real_vllm import SMALL_MODEL, cpu_vllm
from tests.warehouse import FAMILY

pytestmark = pytest.mark.vllm

ONCE = ("--limit", "1", "--no-warm-up")


@pytest.fixture(scope="module")
def url():
    with cpu_vllm() as url:
        yield url


def prompt_tokens(url, api, body):
    """Of the agent's own request, sent without loadgen."""
    body = body | {"model": SMALL_MODEL, "max_tokens": 1, "max_output_tokens": 1}
    request = Request(f"{url}/v1/{api}", json.dumps(body).encode(), {"Content-Type": "application/json"})
    with build_opener(ProxyHandler({})).open(request) as reply:
        usage = json.load(reply)["usage"]
    return usage["input_tokens"] + usage.get("cache_read_input_tokens", 0) + usage.get("cache_creation_input_tokens", 0)


@pytest.mark.parametrize(("api", "flags"), [("messages", ["--natural"]), ("responses", [])])
def test_a_log_gives_the_prompts_that_its_agent_would_have(url, tmp_path, api, flags):
    summary, steps = run_and_count(
        url, tmp_path / "run", "--trace", write_log(tmp_path, api, extras=True), *ONCE, *flags
    )
    assert (summary["api"], summary["reuse"]["full"]) == (api, 1)
    assert [step["prompt_tokens"] for step in steps] == [prompt_tokens(url, api, AGENTS[api](n)) for n in range(2)]
    assert steps[0]["cached_tokens"] == 0 and all(0 < step["ttft_s"] < step["latency_s"] for step in steps)


def test_forced_lengths_through_messages_are_refused(url, tmp_path):
    with pytest.raises(ServerError, match=r"0\.34 or later.*--natural"):
        loadgen.run(url, loadgen.Load(trace=write_log(tmp_path, "messages"), limit=1), out=tmp_path / "run")


def test_a_greedy_model_makes_the_same_calls_through_each_api(url, tmp_path):
    def work(api):
        calling = ["--extra-body", '{"tool_choice":"required"}', "--max-steps", "2", "--max-tokens", "24"]
        summary, steps = run_and_count(url, tmp_path / api, "--api", api, "--tasks", FAMILY, *ONCE, *calling)
        assert (summary["api"], summary["steps"], summary["tool_calls"], summary["reuse"]["full"]) == (api, 2, 2, 1)
        return [[step[name] for name in ("prompt_tokens", "cached_tokens", "output_tokens")] for step in steps]

    assert work("messages") == work("chat") == work("responses")
