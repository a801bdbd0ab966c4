"""Servers that take vLLM's requests differently. Their errors are worded as in their sources."""

import json

import pytest

import loadgen
from loadgen import InputError, ServerError
from loadgen.live.http.dialect import EXTENSIONS
from tests.mock_vllm import refusal


def rejecting(field, message):
    return lambda _, body: refusal(400, message(body)) if field in body else None


MISTRAL = rejecting("chat_template_kwargs", lambda _: "chat_template is not supported for Mistral tokenizers.")


@pytest.mark.parametrize(
    ("gate", "rejected"),
    [
        (MISTRAL, "chat_template_kwargs"),
        (rejecting("cache_salt", lambda _: "Bad request"), "cache_salt"),
        (rejecting("min_tokens", lambda body: f"Extra inputs are not permitted: {sorted(body)}"), "min_tokens"),
    ],
    ids=["names another field", "names none", "names all"],
)
def test_only_the_rejected_field_is_dropped(measure, server, gate, rejected):
    server.gate = gate
    summary = measure(scripted=True)
    assert set(EXTENSIONS) - server.steps[0].keys() == {rejected}
    assert summary.output_tokens == sum(body["max_tokens"] for body in server.steps)


def test_token_ids_are_replayed_without_asking_the_chat_route_anything(measure, server, tmp_path):
    server.gate = rejecting("messages", lambda _: "You must provide a chat template.")
    steps = [{"new_tokens": 64, "output_tokens": 5}] * 2
    (trace := tmp_path / "own.jsonl").write_text(json.dumps({"family": 0, "prefix_tokens": 0, "steps": steps}))
    summary = measure(trace=trace)
    assert summary.reuse.full == 1
    assert "--enable-prompt-tokens-details" not in " ".join(summary.warnings)


def test_a_gateway_that_drops_the_forced_length_is_refused_before_the_run(measure, server):
    server.gate = lambda _, body: [body.pop(name, None) for name in ("ignore_eos", "min_tokens")] and None
    with pytest.raises(ServerError, match="does not keep to a forced output length"):
        measure(scripted=True)
    assert not server.steps


def test_sglang_gets_the_prompt_that_vllm_gets_and_advice_in_its_own_flags(measure, server):
    on_vllm = measure(scripted=True).prompt_tokens

    def sglang(_request, body):
        if body.get("tool_choice") == "none":
            del body["tools"]

    server.owner, server.gate, server.cached_count, server.metrics = "sglang", sglang, "never", False
    summary = measure(scripted=True)
    assert summary.prompt_tokens == pytest.approx(on_vllm, abs=8)  # the tag that keeps the cache cold
    advice = " ".join(summary.warnings)
    assert "--enable-cache-report" in advice
    assert not [flag for flag in ("--enable-prompt-tokens-details", "--disable-log-stats") if flag in advice]


def test_flags_that_cannot_be_this_servers_are_refused(server):
    server.root = "/models/Qwen3-8B"
    load = loadgen.Load(plain=True, limit=1)
    with pytest.raises(InputError, match=r"start org/other, but this server runs /models/Qwen3-8B"):
        loadgen.run(server.url, load, vllm_flags="vllm serve org/other")
    with pytest.raises(InputError, match="Did you mean --num-gpu-blocks-override"):
        loadgen.run(server.url, load, vllm_flags="--num-gpu-block-override 30")
    assert loadgen.run(server.url, load, vllm_flags="vllm serve Qwen/Qwen3-8B", warm_up=False).tasks == 1
