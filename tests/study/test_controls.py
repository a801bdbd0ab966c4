import pytest

from loadgen import Load
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.releases.release import RELEASES
from loadgen.sim.sizing.cards import CARDS
from loadgen.sim.sizing.model_config import load_model
from loadgen.sim.sizing.start_up import size_server
from loadgen.study.arms import Arm
from loadgen.study.controls import plan_controls, resized

COMMON = Flags.parse(
    "--max-model-len 32768 --max-num-batched-tokens 1024 --max-num-seqs 16 -tp 8 --kv-cache-memory-bytes 8G"
)


def report(model, arm):
    return size_server(load_model(model), CARDS["h200-sxm"], arm.flags, arm.release).info()


def controls_for(model, flags, release=RELEASES["0.32"], later=None):
    baseline = Arm(name="a", label="a", role="baseline", flags=COMMON, release=release, load=Load())
    candidate = Arm(
        name="b",
        label="b",
        role="candidate",
        flags=COMMON.override(flags),
        release=later or release,
        load=Load(),
        baseline="a",
    )
    servers = {arm.name: report(model, arm) for arm in (baseline, candidate)}
    return plan_controls([baseline, candidate], servers, cut=True, reverse=False), servers["b"]


@pytest.mark.parametrize("flags", ["--kv-cache-memory-bytes 5G", "--kv-cache-memory-bytes 3G --max-model-len 8192"])
@pytest.mark.parametrize(
    "model",
    ["gpt-oss-20b", "gemma-4-26b-a4b", "llama-4-scout", "nemotron-3-nano", "deepseek-v4-flash", "deepseek-v3.2"],
)
@pytest.mark.parametrize("version", ["0.32", "0.36"])
def test_a_control_gets_the_candidates_kv_size_in_every_family(model, flags, version):
    controls, candidate = controls_for(model, flags, RELEASES[version])
    [control] = controls.arms
    control = resized(control, report(model, control)) or control
    assert 0.995 * candidate.kv_cache_tokens < report(model, control).kv_cache_tokens <= candidate.kv_cache_tokens


def test_more_tokens_in_flight_are_not_taken_for_a_smaller_cache():
    controls, _ = controls_for("gpt-oss-20b", "--max-num-batched-tokens 16384")
    assert controls.arms == []
    assert "--max-num-batched-tokens" in controls.warnings[0]


@pytest.mark.parametrize(("model", "count"), [("qwen3-8b", 1), ("nemotron-3-nano", 0)])
def test_across_releases_only_a_cache_of_one_group_has_a_control(model, count):
    assert len(controls_for(model, "--kv-cache-memory-bytes 5G", later=RELEASES["0.36"])[0].arms) == count
