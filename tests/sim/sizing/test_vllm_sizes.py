"""KV cache sizes beside those of vLLM itself. benchmarks/sizing_exact.py tries many more."""

from statistics import fmean

import pytest

from benchmarks import kv_sizes, sizing_recorded
from loadgen.core.run_folder import read_run
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.kv_pool import KvPool
from loadgen.core.vllm.releases.release import RELEASES
from loadgen.sim.recorded_run import open_recorded_run
from loadgen.sim.sizing.cards import CARDS
from loadgen.sim.sizing.memory import GIB
from loadgen.sim.sizing.model_config import load_model
from loadgen.sim.sizing.start_up import size_server
from loadgen.sim.timing.profile import Hardware
from tests.places import SHARED

MTP = "--spec-method mtp --spec-tokens 2"
needs_shared = pytest.mark.skipif(not (SHARED / "models").is_dir(), reason="others' configs are not at hand")


def start(preset, flags, version="0.32", card="h200-sxm"):
    common = "--max-model-len 131072 --max-num-batched-tokens 8192 --max-num-seqs 64"
    return size_server(load_model(preset), CARDS[card], Flags.parse(f"{common} {flags}"), RELEASES[version])


@pytest.mark.parametrize(
    ("preset", "gib", "flags", "block_size", "tokens"),
    [
        ("gemma-2-9b", 32, "--max-model-len 8192 --max-num-batched-tokens 2048", 16, 99_766),
        ("gemma-3-27b", 19, "", 16, 138_530),
        ("gemma-4-26b-a4b", 20, "", 16, 450_159),
        ("gemma-4-26b-a4b", 48, "--kv-cache-dtype fp8", 64, 2_157_338),
        ("gpt-oss-20b", 5, "--max-num-batched-tokens 2048", 16, 211_602),
        ("llama-4-scout", 16, "-tp 4", 16, 894_781),
        ("deepseek-r1", 32, "-tp 8", 16, 488_944),
        ("deepseek-v3.2", 32, "-tp 8", 64, 438_656),
        ("deepseek-v3.2", 32, "-tp 8 --kv-cache-dtype fp8", 64, 714_752),
        ("deepseek-v4-flash", 24, "-tp 4", 4, 468_463),
        ("kimi-k2.5", 32, "-tp 8", 16, 488_944),
        ("kimi-k3", 24, "-tp 16", 384, 906_301),
        ("nemotron-3-nano", 12, "", 2096, 1_747_626),
        ("qwen3.5-27b", 32, "-tp 2 --spec-method mtp --spec-tokens 2", 800, 918_248),
    ],
)
def test_a_preset_has_the_cache_that_vllm_gives_the_published_config(preset, gib, flags, block_size, tokens):
    server = start(preset, f"--kv-cache-memory-bytes {gib}G {flags}")
    assert (server.engine.block_size, server.pool.tokens) == (block_size, tokens)
    assert KvPool.reported_by(server.info()) == server.pool


@pytest.mark.parametrize(
    ("preset", "flags", "block_size", "tokens"),
    [
        ("qwen3.6-27b", MTP, 832, 336_392),
        ("qwen3.6-35b-a3b", "", 1088, 1_165_532),
        ("qwen3-coder-30b-a3b", "", 64, 262_144),
        ("qwen3-coder-480b-a35b", "-tp 8", 64, 811_776),
        ("qwen3-coder-next", "-tp 2", 576, 2_013_088),
        ("glm-4.7", f"-tp 8 {MTP}", 64, 541_184),
        ("glm-4.7-flash", "", 64, 475_904),
        ("glm-4.7-flash", f"--kv-cache-dtype fp8 {MTP}", 64, 932_032),
    ],
)
def test_so_have_the_presets_for_agents_on_0_36(preset, flags, block_size, tokens):
    """As benchmarks/rig/sizing_oracle.py gave them."""
    server = start(preset, f"--kv-cache-memory-bytes 24G {flags}", "0.36")
    assert (server.engine.block_size, server.pool.tokens) == (block_size, tokens)


@pytest.mark.parametrize("preset", ["gemma-3-12b", "gemma-4-26b-a4b"])
def test_blocks_follow_the_backend_that_vllm_picks_for_images_on_a_b200(preset):
    server = start(preset, "", card="b200")
    assert (server.kernel.backend, server.engine.block_size) == ("TRITON_FLASHINFER", 64)


@pytest.mark.parametrize(("preset", "unit"), [("gemma-4-26b-a4b", "32"), ("deepseek-v4-flash", "256")])
def test_prefixes_match_at_the_blocks_that_all_groups_share(preset, unit):
    assert start(preset, "-tp 2").info().cache_config["cache_hit_alignment_tokens"] == unit


@pytest.mark.parametrize(
    ("preset", "flags", "gib"),
    [("llama-3.1-8b", "", 14.99), ("llama-3.1-8b", "-tp 4", 3.77), ("llama-3.1-8b", "-pp 4", 4.26)],
)
def test_weights_are_split_as_in_public_logs(preset, flags, gib):
    assert start(preset, flags).weight_bytes / GIB == pytest.approx(gib, abs=0.02)


@needs_shared
@pytest.mark.parametrize("release", kv_sizes.EXACT_TABLES)
def test_published_configs_have_vllms_sizes(release):
    for case in kv_sizes.exact_cases(SHARED, release):
        server = case.server()
        assert (server.engine.block_size, server.pool.tokens) == (case.block_size, case.kv_tokens), case
        assert not case.weights_gib or server.weight_bytes / GIB == pytest.approx(case.weights_gib, rel=0.01), case


@needs_shared
def test_the_estimate_stays_near_the_logs_that_its_terms_were_set_on():
    for case in kv_sizes.logged_cases(SHARED):
        assert case.server().pool.tokens == pytest.approx(case.kv_tokens, rel=kv_sizes.TOLERANCE), case


@pytest.mark.parametrize("folder", sizing_recorded.SERVERS, ids=lambda folder: folder.name)
def test_a_recorded_server_has_its_real_size_and_labels(folder):
    real, sized = sizing_recorded.real_and_sized(folder)
    assert (sized.pool.tokens, sized.cache_labels) == (real.kv_cache_tokens, real.cache_config)


FITTED = [folder for folder in sizing_recorded.SELF_SIZED if folder.parent.name.endswith("fit")]


@pytest.mark.parametrize("folder", FITTED, ids=lambda folder: folder.name)
def test_an_extensible_cache_and_its_graphs_are_as_in_the_logs_that_its_terms_were_set_on(folder):
    tokens, estimated = sizing_recorded.logged_and_estimated(folder)
    assert estimated.pool.tokens == pytest.approx(tokens, rel=0.015)
    assert f"'cudagraph_capture_sizes': {list(estimated.graphs.sizes)}" in (folder / "startup.log").read_text()


@pytest.mark.parametrize(
    "run", [run for each in FITTED for run in each.glob("suite-*")], ids=lambda run: run.parent.name
)
def test_a_server_with_the_logged_memory_has_the_real_labels(run):
    real, (_, estimated) = read_run(run).info.server, sizing_recorded.logged_and_estimated(run.parent)
    extra = (real.blocks + 0.5) * estimated.layout.block_bytes - estimated.free_bytes
    sized = size_server(load_model(run.parent), estimated.card, estimated.flags, estimated.release, extra_bytes=extra)
    assert sized.cache_labels == real.cache_config


@pytest.mark.parametrize("run", sizing_recorded.WINDOWED_RUNS, ids=lambda run: run.name)
def test_a_sliding_window_model_that_evicts_reuses_as_much_as_on_an_h100(run):
    measured, simulated = sizing_recorded.cached_fractions(run, seeds=8)
    assert fmean(simulated) == pytest.approx(measured, abs=0.03)


def test_a_run_of_another_version_is_replayed_by_the_rules_that_it_names():
    recorded = open_recorded_run(sizing_recorded.WINDOWED_RUNS[0])
    recorded.run.info.server.version = "0.11.0"
    recorded.run.info.server.args += ["--swap-space", "4"]
    server = recorded.setup(load_model("gemma-3-12b"), Hardware(CARDS["h100-sxm"])).start()
    assert server.pool.tokens == 23_768
    assert "vLLM 0.11 is simulated as 0.32" in server.warnings[0] and "--swap-space" in server.warnings[1]
