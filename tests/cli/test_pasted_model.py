"""A pasted line reaches the simulator whole, and its model is the one that is simulated."""

import json

import pytest

from loadgen.core.errors import InputError
from loadgen.core.vllm.flags import Flags
from loadgen.sim.resolve import require_same_model
from loadgen.sim.sizing.presets import MODELS
from tests.places import SHARED

SIMULATE = ("simulate", "--card", "h100-sxm", "--limit", 1, "--json", "--vllm-version", "0.32")


@pytest.fixture(autouse=True)
def folders_and_no_hub(bare_machine, monkeypatch, tmp_path):
    def unreachable(*_, **__):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", unreachable)
    for folder, preset in (("ours", "qwen3-8b"), ("copy", "qwen3-8b"), ("mislabelled/qwen3-8b", "qwen3-32b")):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "config.json").write_text(json.dumps(MODELS[preset] | {"_name_or_path": folder}))


@pytest.mark.parametrize(
    "words",
    [
        ["--model", "qwen3-8b", "--", "--num-gpu-blocks-override 3000"],
        ["--model", "qwen3-8b", "--", '["--num-gpu-blocks-override", "3000"]'],
        ["--", "$ vllm serve Qwen/Qwen3-8B \\\n --num-gpu-blocks-override 3000 > log 2>&1 &"],
        ["--", "non-default args: {'model_tag': 'ours', 'num_gpu_blocks_override': 3000}"],
        ["--", "docker", "run", "--rm", "vllm/vllm-openai-rocm", "ours", "--num-gpu-blocks-override", 3000],
    ],
)
def test_3000_blocks_of_16_hold_48000_tokens(command, words):
    assert command(*SIMULATE, *words).json["kv_cache_tokens"] == 48_000


@pytest.mark.parametrize(
    ("model", "line"),
    [
        ("qwen3-8b", "Qwen/Qwen3-8B"),
        ("llama-3.1-8b", "meta-llama/Meta-Llama-3.1-8B-Instruct"),
        ("llama-3.1-8b", "models/llama-8b"),
        ("llama-3.3-70b-fp8", "RedHatAI/Llama-3.3-70B-Instruct-FP8-dynamic"),
        ("qwen3.5-27b-int4", "Qwen/Qwen3.5-27B-GPTQ-Int4"),
        ("qwen3-32b-int4", "/hub/models--Qwen--Qwen3-32B-AWQ/snapshots/0499c3a"),
        ("qwen3-30b-a3b", "Qwen/Qwen3-30B-A3B-Instruct-2507"),
        ("qwen3-8b-fp8", "Qwen/Qwen3-8B --quantization fp8"),
        ("qwen3.5-27b-int4", "cyankiwi/Qwen3.5-27B-AWQ-4bit"),
        ("llama-3.3-70b-fp8", "nvidia/Llama-3_3-70B-Instruct-FP8"),
        ("llama-4-scout", "meta-llama/Llama-4-Scout-17B-16E-Instruct"),
        ("deepseek-r1", "deepseek-ai/DeepSeek-R1-0528"),
        ("qwen3-8b", "ours"),
        ("ours", "copy"),
        ("ours/config.json", "Qwen/Qwen3-8B"),
        ("qwen3-8b", "$MODEL"),
        ("qwen3-8b", "/mnt/models"),
        ("qwen3-8b", "acme/our-agent --model qwen3-8b"),
    ],
)
def test_two_names_of_one_model_pass(model, line):
    require_same_model(model, Flags.parse(f"vllm serve {line}"))


@pytest.mark.parametrize(
    ("model", "other"),
    [
        ("qwen3-8b", "Qwen/Qwen3-32B"),
        ("qwen3-8b", "Qwen/Qwen3-14B"),
        ("qwen3-8b", "Qwen/Qwen3-8B-FP8"),
        ("qwen3-8b", "Qwen/Qwen3-VL-8B-Instruct"),
        ("qwen3-8b", "llama-3.1-8b"),
        ("qwen3-8b", "mislabelled/qwen3-8b"),
        ("qwen3-8b", "acme/our-agent"),
        ("ours", "Qwen/Qwen3-32B"),
        ("deepseek-r1", "deepseek-ai/DeepSeek-R1-Distill-Qwen-7B"),
    ],
)
def test_another_model_is_refused_with_both_names(model, other):
    with pytest.raises(InputError, match=f"given as {model}, but the pasted line names {other}"):
        require_same_model(model, Flags.parse(f"vllm serve {other}"))


@pytest.mark.parametrize("name", ["simulate", "plan", "serve"])
def test_each_command_refuses_it(command, name):
    ended = command(name, "--model", "qwen3-8b", "--card", "h100-sxm", "--", "vllm serve Qwen/Qwen3-32B")
    assert (ended.status, "names Qwen/Qwen3-32B" in ended.err) == (2, True)


def test_a_secret_is_neither_saved_nor_printed(command, tmp_path):
    line = "HF_TOKEN=sesame VLLM_API_KEY=sesame vllm serve ours --api-key sesame"
    ended = command(*SIMULATE, "--out", "run", "--", line)
    saved = "".join(path.read_text() for path in (tmp_path / "run").iterdir())
    assert (ended.status, "sesame" in ended.out + ended.err + saved) == (0, False)


@pytest.mark.parametrize("log", sorted(SHARED.glob("measured/h100/*/startup.log")), ids=lambda log: log.parent.name)
def test_a_real_log_names_the_model_whose_config_is_beside_it(log):
    flags = Flags.parse(log.read_text())
    assert (flags.text("gpu-memory-utilization"), flags.misspelt("0.32")) == ("0.2", [])
    require_same_model(log.with_name("config.json"), flags)
