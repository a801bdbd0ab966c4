"""Which drafter the flags ask for, and what it loads, keeps and runs."""

import json

import pytest

from benchmarks.scheduler_cases import DRAFTER_FOLDERS, MODELS
from loadgen.core.errors import InputError
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.releases.release import RELEASES
from loadgen.sim.engine.batch import Batch
from loadgen.sim.sizing.cards import CARDS
from loadgen.sim.sizing.model_config import ModelConfig, load_model
from loadgen.sim.sizing.start_up import size_server
from loadgen.sim.timing.cost import StepCost
from loadgen.sim.timing.defaults import default_terms

BY_BATCH = "num_speculative_tokens_per_batch_size"


def start(target="dense", version="0.36", flags="", *, folder=None, card="h100-sxm", **speculation):
    config = ModelConfig(target, MODELS[target]) if target in MODELS else load_model(target)
    keys = {"num_speculative_tokens": 3} | ({"model": str(DRAFTER_FOLDERS / folder)} if folder else {}) | speculation
    line = Flags.parse("--max-model-len 8192 --max-num-seqs 16").override(flags).override(["-sc", json.dumps(keys)])
    return size_server(config, CARDS[card], line, RELEASES[version])


def demand(server, batch):
    return StepCost(server, default_terms(server.card)).times(batch)


def changed(folder, tmp_path, **keys):
    content = json.loads((DRAFTER_FOLDERS / folder / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(content | keys))
    return str(tmp_path)


@pytest.mark.parametrize(
    ("target", "folder", "method"),
    [
        ("dense", "dflash2", "dflash"),
        ("dense", "dspark", "dspark"),
        ("dense", "small", "draft_model"),
        ("gemma", "assistant", "mtp"),
    ],
)
def test_the_checkpoint_names_the_method(target, folder, method):
    server = start(target, folder=folder)
    assert server.drafter.method == method
    assert not any("assumed" in warning for warning in server.warnings)


def test_the_checkpoint_overrules_the_method_only_in_early_releases():
    assert start("gemma", "0.33", folder="assistant", method="draft_model").drafter.kind.family == "gemma_mtp"
    with pytest.raises(InputError, match="is a checkpoint for mtp"):
        start("gemma", "0.34", folder="assistant", method="draft_model")


@pytest.mark.parametrize(
    ("target", "name", "gigabytes"),
    [("qwen3.5-27b-fp8", "/nowhere/dspark-27b", 3.7), ("gemma-4-31b-int4", "/nowhere/gemma-4-31B-it-assistant", 0.94)],
)
def test_a_head_that_is_not_found_has_the_usual_shape_and_says_so(target, name, gigabytes):
    server = start(target, model=name)
    assert server.drafter.weight_bytes / 1e9 == pytest.approx(gigabytes, rel=0.04)
    assert any("shape is assumed" in warning for warning in server.warnings)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"model": "/nowhere/small"}, "config of the draft model /nowhere/small was not found"),
        ({"target": "qwen3-8b", "folder": "small"}, "vocabulary of 151,936"),
        ({"target": "qwen3.5-27b", "model": "qwen3.5-9b"}, "recurrent"),
        ({"folder": "assistant"}, "only for Gemma 4"),
        ({"target": "gemma", "method": "mtp"}, "assistant checkpoint"),
        ({"method": "dspark"}, "own checkpoint is not modelled"),
        ({"folder": "small", "flags": "-pp 2"}, "pipeline-parallel-size is not modelled"),
        ({"folder": "dflash2", "flags": "--kv-offloading-size 8"}, "sliding window is not modelled"),
        ({"method": "suffix", "version": "0.33", "flags": "--async-scheduling"}, "drafts on the host"),
        ({"method": "ngram", BY_BATCH: [[2, 8, 3]]}, "start at 1"),
        ({"method": "ngram", BY_BATCH: [[1, 8, 3], [8, 9, 0]]}, "do not overlap"),
        ({"method": "ngram", BY_BATCH: [[1, 8]]}, BY_BATCH),
    ],
)
def test_a_refusal_names_its_cause(arguments, cause):
    with pytest.raises(InputError, match=cause):
        start(**arguments)


def test_a_draft_models_shorter_context_becomes_the_servers(tmp_path):
    short = changed("small", tmp_path, max_position_embeddings=6000)
    assert start(model=short).engine.max_model_len == 6000
    with pytest.raises(InputError, match="above the draft model's 6,000"):
        start(version="0.32", model=short)


def test_suffix_decoding_on_the_host_says_what_is_assumed():
    early, late = (start(version=version, method="suffix") for version in ("0.33", "0.34"))
    assert (early.engine.async_scheduling, late.engine.async_scheduling) == (False, True)
    assert [any("only the drafts" in each for each in server.warnings) for server in (early, late)] == [True, False]


def test_the_depth_holds_through_gaps_and_never_exceeds_the_deepest():
    ranges = {"method": "ngram", BY_BATCH: [[5, 6, 0], [1, 2, 9]]}
    assert start(**ranges).engine.drafts_by_batch[1:9] == (3, 3, 3, 3, 0, 0, 0, 0)
    assert start(flags="-dp 2", **ranges).engine.drafts_by_batch == ()


def test_a_large_batch_is_spared_the_passes_that_its_depth_leaves_out():
    fixed = start("qwen3.5-27b-fp8", method="mtp")
    by_batch = start("qwen3.5-27b-fp8", method="mtp", **{BY_BATCH: [[1, 2, 3], [3, 16, 0]]})
    small, large = Batch(2, 8, 2000), Batch(8, 8, 8000)
    assert demand(by_batch, small) == demand(fixed, small)
    assert demand(by_batch, large).weights_s < 0.85 * demand(fixed, large).weights_s


def test_deeper_drafts_cost_dflash_one_pass_and_a_draft_model_one_each():
    def growth(folder):
        shallow, deep = (start(folder=folder, num_speculative_tokens=depth) for depth in (1, 7))
        return demand(deep, Batch(1, 8, 100)).gpu_s / demand(shallow, Batch(1, 2, 100)).gpu_s

    assert growth("dflash") < 1.05 < 2 < growth("small")


def test_a_prompt_passes_a_draft_models_layers_and_only_dflashs_projection():
    prompt = Batch(0, 0, 0, 1, 8000, 8000, 8000**2 // 2)
    plain = demand(start(method="ngram"), prompt).weights_s
    dflash, whole = (demand(start(folder=folder), prompt).weights_s - plain for folder in ("dflash", "small"))
    assert 0 < dflash < whole / 2


def test_a_draft_model_without_graphs_keeps_the_host_busy():
    early, late = (demand(start(version=version, folder="small"), Batch(1, 4, 100)) for version in ("0.33", "0.34"))
    assert early.host_s > 2 * late.host_s


@pytest.mark.parametrize(
    ("preset", "folder", "flags", "tokens", "groups"),
    [
        ("qwen3-8b", "dflash2", "", 52_130, 2),
        ("qwen3.5-27b", "dflash2", "", 45_933, 5),
        ("qwen3.5-27b", "dspark", "", 43_253, 4),
        ("gemma-4-26b-a4b", "assistant", "", 37_985, 6),
        ("deepseek-v3.2", "dflash2", "-tp 8", 107_520, 1),
        ("kimi-k2.5", "dflash2", "-tp 8", 109_360, 2),
    ],
)
def test_the_cache_is_the_one_that_vllm_0_36_lays_out(preset, folder, flags, tokens, groups):
    common = "--kv-cache-memory-bytes 8G --max-model-len 16384 --max-num-batched-tokens 8192 --language-model-only"
    server = start(preset, flags=f"{common} {flags}", folder=folder, num_speculative_tokens=7, card="h200-sxm")
    assert (server.pool.tokens, len(server.engine.groups)) == (tokens, groups)
