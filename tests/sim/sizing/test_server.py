import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.rtx4090.published import COMMON_FLAGS, FITTED, HELD_OUT
from loadgen.core.errors import InputError
from loadgen.core.vllm.flag_names import KNOWN
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.server_settings import ServerSettings
from loadgen.sim.engine.groups import FullGroup, StateGroup
from loadgen.sim.sizing import unmodelled
from loadgen.sim.sizing.cache_layout import CacheLayout
from loadgen.sim.sizing.cards import CARDS, load_card
from loadgen.sim.sizing.memory import GIB
from loadgen.sim.sizing.model_config import ModelConfig, load_model
from loadgen.sim.sizing.presets import MODELS
from loadgen.sim.sizing.server import WouldNotStartError, draft_server, size_server

CONFIG = Path(__file__).with_name("qwen3.5-27b-int4.json")
STUDY = Flags.parse(COMMON_FLAGS)
MTP = "--spec-method mtp --spec-tokens 1"


def hybrid(flags="", card="rtx-4090", model="qwen3.5-27b-int4"):
    return size_server(load_model(model), load_card(card), STUDY.override(flags))


def custom(preset, flags="", **changes):
    return draft_server(ModelConfig("custom", MODELS[preset] | changes), CARDS["h200-sxm"], Flags.parse(flags))


@pytest.mark.parametrize("setup", FITTED | HELD_OUT, ids=lambda setup: setup.name)
def test_the_published_sizes(setup):
    assert setup.server().pool.tokens == setup.kv_tokens
    if not setup.name.startswith("cut"):
        assert setup.server(given_blocks=False).pool.tokens == pytest.approx(setup.kv_tokens, rel=0.1)


@pytest.mark.parametrize(("flags", "block_size", "blocks", "gib"), [("", 400, 114, 16.73), (MTP, 416, 103, 17.52)])
def test_what_vllm_logged_on_an_h100(flags, block_size, blocks, gib):
    server = hybrid(f"{flags} --kv-cache-memory-bytes 3g", card="NVIDIA H100 80GB HBM3", model=CONFIG)
    assert (server.engine.block_size, server.engine.blocks) == (block_size, blocks)
    assert server.weight_bytes / GIB == pytest.approx(gib, rel=0.02)
    assert server.engine == hybrid(f"{flags} --kv-cache-memory-bytes 3g", card="h100-sxm").engine


@pytest.mark.parametrize(
    ("flags", "block_size"),
    [
        ("--mamba-ssm-cache-dtype auto", 784),
        (f"--mamba-ssm-cache-dtype auto {MTP}", 800),
        ("--mamba-ssm-cache-dtype auto --kv-cache-dtype fp8", 1568),
        ("--block-size 128", 512),
        ("-tp 2", 400),
        ("-tp 8", 208),  # four KV heads are not split eight ways, but the state is
    ],
)
def test_a_block_holds_one_state(flags, block_size):
    assert hybrid(flags, card="h100-sxm").engine.block_size == block_size


def test_the_controls_of_the_study():
    assert [hybrid().pool.most_blocks_within(tokens) for tokens in (19_727, 27_405, 19_521, 19_520)] == [56, 78, 56, 55]


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 10**7), st.integers(1, 10**5), st.sampled_from([16, 400]), st.integers(0, 15))
def test_a_control_is_the_largest_that_fits(tokens, context, block_size, state_blocks):
    states = StateGroup(block_size=block_size, scratch_blocks=state_blocks)
    layout = CacheLayout((states, FullGroup(block_size=block_size)), 1, 2048)
    blocks = layout.pool(1, context).most_blocks_within(tokens)
    assert layout.pool(blocks, context).tokens <= tokens < layout.pool(blocks + 1, context).tokens


def test_a_refusal_names_the_longest_context_that_starts():
    flags = "--spec-method mtp --spec-tokens 3 --num-gpu-blocks-override 51"
    with pytest.raises(WouldNotStartError, match="--max-model-len 14560") as refusal:
        hybrid(flags)
    longest = refusal.value.longest_context
    assert hybrid(f"{flags} --max-model-len {longest}").engine == hybrid(f"{flags} --max-model-len auto").engine
    with pytest.raises(WouldNotStartError):
        hybrid(f"{flags} --max-model-len {longest + 1}")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max-num-seqs 256", "set --max-num-seqs to"),
        ("--gpu-memory-utilization 0.5", "leaves no KV cache"),
        ("--max-model-len 300000", "at most the model's own 262,144"),
        ("-tp 3", "must divide"),
        ("--max-num-batched-tokens 8", "--max-num-seqs must lie between"),
        ("--no-enable-chunked-prefill", "needs --enable-chunked-prefill"),
        ("--prefix-match-unit 64", "must divide the block size, 400"),
        ("--prefix-cache-retention-interval 500", "multiple of the block size"),
        ("--spec-method ngram --spec-tokens 2 --async-scheduling", "does not work with ngram"),
    ],
)
def test_what_vllm_would_refuse(flags, message):
    with pytest.raises(WouldNotStartError, match=message):
        hybrid(flags)


def test_without_whole_graphs_a_hybrid_may_have_more_sequences_than_blocks():
    assert hybrid("--max-num-seqs 256 --enforce-eager").engine.blocks < 256


@pytest.mark.parametrize(
    "flags",
    ["--pipeline-parallel-size 2", "--cpu-offload-gb 4", "--kv-cache-dtype nvfp4", "--spec-method suffix"],
)
def test_what_is_not_modelled_is_refused_by_name(flags):
    with pytest.raises(InputError, match=rf"({flags.split()[0]}|suffix).* is not modelled"):
        hybrid(flags)


def test_flags_are_accepted_in_silence_unless_they_matter():
    harmless = "--num-gpu-blocks-override 99 --port 1 --api-key s3cret -pp 1 --tool-call-parser x --no-enable-lora"
    assert hybrid(harmless).warnings == ()
    assert "s3cret" not in hybrid(harmless).info().args
    named = [re.match(r"\S+", text)[0] for text in hybrid(f"{harmless} --enable-lora --enforce-egaer").warnings]
    assert named == ["--enforce-egaer", "--enable-lora"]


def test_every_flag_that_is_named_exists():
    ignored = " ".join(unmodelled._IGNORED.values()).split()
    assert {*ServerSettings.__struct_encode_fields__, *unmodelled._REFUSED, *ignored} <= KNOWN


def test_speculation_reaches_the_engine():
    def features(flags):
        engine = hybrid(flags).engine
        return engine.draft_tokens, engine.lookahead_tokens, engine.block_drop, engine.async_scheduling

    assert features(MTP) == features("-sc.method qwen3_next_mtp") == (1, 1, True, True)
    assert features(f"{MTP} -sc.disable_eagle_block_drop true") == (1, 1, False, True)
    assert features("--spec-method ngram --spec-tokens 3") == (3, 0, False, False)
    assert hybrid("-sc.method mtp -sc.synthetic_acceptance_length 1.75").drafter.synthetic_rates == (0.75,)
    with pytest.raises(InputError, match="has no MTP layer"):
        hybrid(MTP, model="qwen3-8b")


def test_batch_defaults_follow_the_card():
    limits = [
        (engine.max_num_seqs, engine.token_budget)
        for card in ("l40s", "a100-sxm", "h100-sxm", "b200")
        for engine in [size_server(load_model("qwen3-8b"), CARDS[card], Flags()).engine]
    ]
    assert limits == [(256, 2048), (256, 2048), (1024, 8192), (1024, 16384)]


def test_a_dense_cache_is_so_many_bytes_a_token():
    def tokens(flags):
        return custom("llama-3.1-8b", f"--kv-cache-memory-bytes 16G {flags}").pool.tokens

    assert tokens("") == 16 * GIB // (2 * 8 * 128 * 2 * 32) == 131_072
    assert tokens("--kv-cache-dtype fp8") == tokens("-tp 2") == 2 * 131_072
    assert tokens("-tp 16") == tokens("-tp 8")


@pytest.mark.parametrize(
    ("preset", "billions"),
    [("llama-3.1-8b", 8.03), ("llama-3.3-70b", 70.6), ("qwen3-8b", 8.19), ("qwen3-32b", 32.8), ("qwen3-30b-a3b", 30.5)],
)
def test_presets_have_their_known_parameter_counts(preset, billions):
    assert custom(preset).model.weight_bytes / 2e9 == pytest.approx(billions, rel=0.003)


def test_latent_attention_and_shared_experts():
    deepseek_v3 = json.loads("""{"model_type": "deepseek_v3", "num_hidden_layers": 61, "hidden_size": 7168,
        "num_attention_heads": 128, "num_key_value_heads": 128, "intermediate_size": 18432, "vocab_size": 129280,
        "moe_intermediate_size": 2048, "n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8,
        "first_k_dense_replace": 3, "kv_lora_rank": 512, "q_lora_rank": 1536, "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128, "v_head_dim": 128}""")
    model = custom("llama-3.1-8b", "-tp 8", **deepseek_v3).model
    assert 8 * model.weight_bytes / 2e9 == pytest.approx(671, rel=0.003)
    assert model.kv_bytes == 576 * 2


@pytest.mark.parametrize(
    ("config", "bits"),
    [
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 4 + 20 / 128),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, 8),
        ({"quant_method": "fp8"}, 8),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, 4.5),
        ({"quant_method": "fp8", "modules_to_not_convert": ["self_attn", "model.language_model.layers.*.mlp"]}, 16),
        ({"quant_method": "gptq", "dynamic": {"-:.*attn.*": {}, "-:.*mlp.*": {}}}, 16),
    ],
)
def test_bits_a_weight(config, bits):
    body = custom("llama-3.1-8b", quantization_config=config).model.body
    assert 8 * body.bytes / body.active_parameters == pytest.approx(bits)


def test_a_multimodal_config_is_read_through_its_text_config():
    tower = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304}
    config = ModelConfig("vl", {"text_config": MODELS["qwen3.5-9b"], "vision_config": tower})
    whole, text = (size_server(config, CARDS["h200-sxm"], STUDY.override(f)) for f in ("", "--language-model-only"))
    assert text.model.weight_bytes == custom("qwen3.5-9b").model.weight_bytes
    assert (whole.model.weight_bytes - text.model.weight_bytes) / 2e9 == pytest.approx(0.41, abs=0.01)
    assert any("vision" in warning for warning in whole.warnings)


def test_tied_embeddings_are_held_once():
    saved = custom("qwen3-8b").model.weight_bytes - custom("qwen3-8b", tie_word_embeddings=True).model.weight_bytes
    assert saved == 151936 * 4096 * 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mamba_d_state": 16}, "Mamba layers"),
        ({"compress_ratios": [0, 4, 128]}, "compressed attention"),
        ({"moe_num_experts": 64, "moe_k": 6}, "has experts"),
        ({"layer_types": ["conv", "full_attention"]}, "layers of type conv"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes is not modelled"),
        ({"quantization_config": {"quant_method": "compressed-tensors"}}, "cannot be read"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
    ],
)
def test_a_model_that_cannot_be_sized_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        custom("qwen3-8b", **changes)


@pytest.mark.parametrize(
    ("key", "name"), [("sliding_window", "Sliding"), ("attention_chunk_size", "Sliding"), ("index_topk", "Sparse")]
)
def test_attention_that_skips_tokens_is_named(key, name):
    config = ModelConfig("windowed", MODELS["qwen3-8b"] | {key: 4096})
    assert any(name in text for text in size_server(config, CARDS["l40s"], Flags()).warnings)


GEMMA_3_12B = """{"model_type": "gemma3_text", "hidden_size": 3840, "intermediate_size": 15360, "num_hidden_layers": 48,
    "num_attention_heads": 16, "num_key_value_heads": 8, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}"""
GEMMA_4_26B = """{"model_type": "gemma4_text", "hidden_size": 2816, "intermediate_size": 2112, "num_hidden_layers": 30,
    "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 256, "vocab_size": 262144, "num_experts": 128,
    "top_k_experts": 8, "moe_intermediate_size": 704, "max_position_embeddings": 131072}"""
MAVERICK = """{"model_type": "llama4_text", "hidden_size": 5120, "intermediate_size": 8192, "num_hidden_layers": 48,
    "intermediate_size_mlp": 16384, "num_attention_heads": 40, "num_key_value_heads": 8, "vocab_size": 202048,
    "num_local_experts": 128, "interleave_moe_layer_step": 2, "max_position_embeddings": 131072}"""


@pytest.mark.parametrize(
    ("text", "total", "active"), [(GEMMA_3_12B, 11.8, 11.8), (GEMMA_4_26B, 25.2, 3.8), (MAVERICK, 400, 16.2)]
)
def test_families_whose_configs_leave_things_unsaid(text, total, active):
    server = draft_server(ModelConfig("custom", {"text_config": json.loads(text)}), CARDS["b200"], Flags())
    model = server.model
    assert model.weight_bytes / 2e9 == pytest.approx(total, rel=0.01)
    assert (model.body.active_parameters + model.head.active_parameters) / 1e9 == pytest.approx(active, rel=0.03)
    assert server.engine.max_model_len == 131_072


@pytest.mark.parametrize(
    ("changes", "flags", "default", "longest"),
    [
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "", 81_920, 81_920),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 32768}}, "", 40960, 40960),
        ({"rope_scaling": {"type": "longrope"}, "original_max_position_embeddings": 4096}, "", 4096, 40_960),
        ({"sliding_window": 4096}, "--disable-sliding-window", 4096, 4096),
    ],
)
def test_the_context_that_vllm_derives(changes, flags, default, longest):
    server = custom("qwen3-8b", flags, **changes)
    assert (server.engine.max_model_len, server.model.longest_context) == (default, longest)


@pytest.mark.parametrize(
    "config",
    [
        {"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_quant_algo": "FP8"},
        MODELS["qwen3-8b-int4"]["quantization_config"] | {"kv_cache_scheme": {"num_bits": 8, "type": "float"}},
    ],
)
def test_a_checkpoint_may_ask_for_an_fp8_cache(config):
    flags = ("", "--kv-cache-dtype bfloat16")
    assert [custom("qwen3-8b", each, quantization_config=config).model.kv_bytes for each in flags] == [2048, 4096]


def test_models_and_cards_by_name_or_file(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_bytes(b"\xef\xbb\xbf" + CONFIG.read_bytes())
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda repository, name: tmp_path / name)
    assert load_model(tmp_path).content == load_model("org/model").content == load_model(CONFIG).content
    with pytest.raises(InputError, match=r"Did you mean qwen3\.5-27b-int4"):
        load_model("qwen35-27b-int4")

    (tmp_path / "card.yaml").write_text("name: mine\nmemory_gib: 48\nbandwidth_gb_s: 900\ntflops: 150\nwatts: 300\n")
    assert hybrid(card=tmp_path / "card.yaml").engine.blocks > 5 * hybrid().engine.blocks
    assert [load_card(name).name for name in ("NVIDIA GeForce RTX 4090", "RTX 4090", "NVIDIA L4", "NVIDIA L40S")] == [
        "rtx-4090",
        "rtx-4090",
        "l4",
        "l40s",
    ]
    with pytest.raises(InputError, match="not known"):
        load_card("NVIDIA GeForce RTX 4090 Laptop GPU")
