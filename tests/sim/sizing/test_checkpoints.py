"""Reading checkpoints. Parameter counts and sizes are those that the models' makers publish."""

import json
from pathlib import Path

import pytest

from loadgen.core.errors import InputError
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.releases.release import RELEASES
from loadgen.sim.sizing.cards import CARDS, load_card
from loadgen.sim.sizing.memory import GIB
from loadgen.sim.sizing.model_config import ModelConfig, load_model
from loadgen.sim.sizing.presets import MODELS
from loadgen.sim.sizing.server import draft_server
from loadgen.sim.sizing.start_up import size_server

CONFIG = Path(__file__).with_name("qwen3.5-27b-int4.json")
MODELOPT = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head", "*.self_attn*"]}


def custom(preset, flags="", **changes):
    return draft_server(
        ModelConfig("custom", MODELS[preset] | changes), CARDS["h200-sxm"], Flags.parse(flags), RELEASES["0.32"]
    )


def from_folder(folder, flags=""):
    return draft_server(load_model(folder), CARDS["h200-sxm"], Flags.parse(flags), RELEASES["0.32"])


def bits(layer):
    return {matrix.name: matrix.precision.bits for matrix in layer.matrices + getattr(layer.experts, "matrices", ())}


def parameters(model):
    """Without the vision tower."""
    own = sum(matrix.parameters for layer in model.layers for matrix in layer.matrices)
    experts = [layer.experts for layer in model.layers if layer.experts]
    routed = sum(each.count * matrix.parameters for each in experts for matrix in each.matrices)
    return own + routed + model.lm_head.parameters * (1 if model.keys.tie_word_embeddings else 2)


@pytest.mark.parametrize(
    ("preset", "billions"),
    {
        "llama-3.1-8b": 8.03,
        "llama-3.3-70b": 70.6,
        "qwen3-8b": 8.19,
        "qwen3-32b": 32.8,
        "qwen3-30b-a3b": 30.5,
        "qwen3-235b-a22b": 235,
        "qwen3-coder-30b-a3b": 30.5,
        "qwen3-coder-480b-a35b": 480,
        "qwen3-coder-next": 79.7,
        "glm-4.7-flash": 29.94,
        "gemma-2-9b": 9.24,
        "gemma-3-12b": 11.77,
        "gemma-4-26b-a4b": 25.2,
        "gemma-4-31b": 30.7,
        "gpt-oss-20b": 20.9,
        "gpt-oss-120b": 116.8,
        "nemotron-3-nano": 31.6,
        "deepseek-r1": 671,
        "deepseek-v4-flash": 284,
        "glm-5": 744,
        "minimax-m2.5": 229,
    }.items(),
)
def test_presets_have_their_known_parameter_counts(preset, billions):
    assert parameters(custom(preset).model) / 1e9 == pytest.approx(billions, rel=0.004)


def test_llama_4_maverick_has_experts_in_every_second_layer():
    model = custom("llama-4-scout", num_experts=128, interleave_moe_layer_step=2).model
    assert parameters(model) / 1e9 == pytest.approx(400, rel=0.01)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 4 + 20 / 128),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, 8),
        ({"quant_method": "fp8"}, 8),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, 4.5),
        ({"quant_method": "fp8", "modules_to_not_convert": ["self_attn", "model.language_model.layers.*.mlp"]}, 16),
        ({"quant_method": "gptq", "dynamic": {"-:.*attn.*": {}, "-:.*mlp.*": {}}}, 16),
    ],
)
def test_bits_a_weight(config, expected):
    assert set(bits(custom("llama-3.1-8b", quantization_config=config).model.layers[0]).values()) == {expected}


def test_mixed_precision_follows_each_modules_own_entry():
    algorithms = {"layers.0.mlp.experts": "W4A16_NVFP4", "layers.0.linear_attn.out_proj": "FP8"}
    layers = {f"model.language_model.{name}": {"quant_algo": each} for name, each in algorithms.items()}
    config = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
    config["quantized_layers"] = layers | {"lm_head": {"quant_algo": "NVFP4"}}
    model = custom("qwen3.5-35b-a3b", quantization_config=config).model
    quantised = {name: each for name, each in bits(model.layers[0]).items() if each != 16}
    assert quantised == {"linear_attn.out_proj": 8, "mlp.experts.0.up_proj": 4.5, "mlp.experts.0.down_proj": 4.5}
    assert (set(bits(model.layers[1]).values()), model.lm_head.precision.bits) == ({16}, 4.5)


def test_gemma_4s_experts_are_not_part_of_the_mlp_that_its_checkpoint_skips():
    config = MODELOPT | {"exclude_modules": ["model.language_model.layers.*.mlp*", "*.self_attn*"]}
    assert custom("gemma-4-26b-a4b", quantization_config=config).weight_bytes / GIB == pytest.approx(17.5, abs=0.5)


def test_hf_quant_config_counts_only_where_the_config_says_nothing(tmp_path):
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": MODELOPT}))
    (tmp_path / "config.json").write_text(json.dumps(MODELS["qwen3-8b"]))
    layer = from_folder(tmp_path, "--quantization modelopt").model.layers[0]
    assert (layer.attention.token_bytes, bits(layer)["mlp.up_proj"], bits(layer)["self_attn.q_proj"]) == (2048, 4.5, 16)
    assert from_folder(tmp_path, "--kv-cache-dtype bfloat16").model.layers[0].attention.token_bytes == 4096
    (tmp_path / "config.json").write_text(json.dumps(MODELS["qwen3-8b-fp8"]))
    assert from_folder(tmp_path).model.layers[0].attention.token_bytes == 4096


@pytest.mark.parametrize("headers", [True, False])
def test_stored_sizes_outrank_the_config(tmp_path, headers):
    embedding = 151936 * 4096 * 2
    tensors = {"model.embed_tokens.weight": embedding, "lm_head.weight": embedding, "model.layers.0.w": 10 * GIB}
    (tmp_path / "config.json").write_text(json.dumps(MODELS["qwen3-8b"]))
    index = {"metadata": {"total_size": sum(tensors.values())}, "weight_map": dict.fromkeys(tensors, "a.safetensors")}
    if headers:
        index["metadata"] = {}
        header = json.dumps(
            {name: {"dtype": "F32", "data_offsets": [0, 2 * size]} for name, size in tensors.items()}
        ).encode()
        (tmp_path / "a.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    else:
        (tmp_path / "a.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    for flags, layers in (("", 10 * GIB), ("--quantization fp8", 5 * GIB)):
        assert from_folder(tmp_path, flags).weight_bytes == pytest.approx(layers + 2 * embedding, rel=0.002)


def test_an_index_with_the_total_of_the_unquantised_original_is_not_believed(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MODELS["deepseek-r1"]))
    (tmp_path / "model.safetensors.index.json").write_text('{"metadata": {"total_size": 1369062772000}}')
    assert from_folder(tmp_path).weight_bytes == custom("deepseek-r1").weight_bytes


def test_a_vision_tower_takes_weights_and_room_to_encode_until_it_is_turned_off():
    tower = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304}
    whole, text = (
        custom("qwen3.5-9b", f"--max-num-seqs 8 {f}", vision_config=tower) for f in ("", "--language-model-only")
    )
    assert text.free_bytes == custom("qwen3.5-9b", "--max-num-seqs 8").free_bytes
    assert (whole.weight_bytes - text.weight_bytes) / 2e9 == pytest.approx(0.456, abs=0.01)
    assert whole.overhead_bytes > text.overhead_bytes


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "jamba", "mamba_d_state": 16}, "mamba_d_state"),
        ({"model_type": "ernie4_5_moe", "moe_num_experts": 64}, "moe_num_experts"),
        ({"model_type": "new", "sliding_window": 64}, "sliding_window"),
        ({"layer_types": ["conv"] * 36}, "layer_types has a layer of the kind 'conv'"),
        ({"layer_types": ["full_attention"]}, "layer_types needs an entry for each of its 36 layers"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes is not modelled"),
        ({"quantization_config": {"quant_method": "compressed-tensors"}}, "config_groups"),
        ({"quantization_config": "fp8"}, "quantization_config"),
        ({"hidden_size": None}, "hidden_size"),
        ({"intermediate_size": None}, "intermediate_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"n_routed_experts": "many"}, "n_routed_experts"),
    ],
)
def test_a_config_that_cannot_be_sized_is_refused_with_its_key(changes, message):
    with pytest.raises(InputError, match=message):
        custom("qwen3-8b", **changes)


def test_an_unknown_family_with_llamas_keys_is_sized_as_llama_and_says_so():
    server = size_server(
        ModelConfig("new", MODELS["qwen3-8b"] | {"model_type": "new"}), CARDS["h200-sxm"], Flags(), RELEASES["0.32"]
    )
    assert server.pool == custom("qwen3-8b").pool
    assert "is not known" in server.warnings[-1]


@pytest.mark.parametrize(
    ("changes", "flags", "default", "longest"),
    [
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "", 81_920, 81_920),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 32768}}, "", 40960, 40960),
        ({"rope_scaling": {"type": "longrope"}, "original_max_position_embeddings": 4096}, "", 4096, 40_960),
        ({"sliding_window": 4096, "use_sliding_window": True}, "--disable-sliding-window", 4096, 4096),
    ],
)
def test_the_context_that_vllm_derives(changes, flags, default, longest):
    server = custom("qwen3-8b", flags, **changes)
    assert (server.engine.max_model_len, server.model.longest_context) == (default, longest)


def test_a_checkpoints_folder_wins_over_the_preset_of_its_name_and_another_folder_does_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "qwen3.6-27b-int4").mkdir()
    assert load_model(folder.name).name == folder.name
    (folder / "config.json").write_bytes(CONFIG.read_bytes())
    assert load_model(folder.name) == load_model(folder) != load_model("qwen3.6-27b-fp8")
    assert load_model(folder.name).content == load_model(CONFIG).content


def test_models_and_cards_by_name_or_file(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda _, name, revision: asked.append(name) or tmp_path / name
    )
    (tmp_path / "config.json").write_bytes(b"\xef\xbb\xbf" + CONFIG.read_bytes())
    assert load_model(tmp_path).content == load_model("org/model").content == load_model(CONFIG).content
    assert asked == ["config.json", "hf_quant_config.json", "model.safetensors.index.json"]
    (tmp_path / "config.json").write_text('{"limit": [0.0, Infinity], "name": "to Infinity and on"}')
    assert load_model(tmp_path).content == {"limit": [0.0, None], "name": "to Infinity and on"}
    with pytest.raises(InputError, match=r"Did you mean qwen3\.5-27b-int4"):
        load_model("qwen35-27b-int4")

    (tmp_path / "card.yaml").write_text("name: mine\nmemory_gib: 48\nbandwidth_gb_s: 900\ntflops: 150\nwatts: 300\n")
    assert load_card(tmp_path / "card.yaml").memory_gib == 48
    assert [load_card(name).name for name in ("NVIDIA GeForce RTX 4090", "RTX 4090", "NVIDIA L4", "NVIDIA L40S")] == [
        "rtx-4090",
        "rtx-4090",
        "l4",
        "l40s",
    ]
    with pytest.raises(InputError, match="not known"):
        load_card("NVIDIA GeForce RTX 4090 Laptop GPU")


def test_a_searched_nemotron_caches_only_the_layers_that_kept_their_attention():
    kept = {"attention": {"n_heads_in_group": 8}, "ffn": {"ffn_mult": 1.3125}}
    blocks = [kept, {"attention": {"no_op": True}, "ffn": {"no_op": True}}] * 16
    server = custom("llama-3.1-8b", model_type="nemotron-nas", block_configs=blocks, intermediate_size=None)
    assert server.layout.block_bytes == 16 * 16 * 2 * 4 * 128 * 2
    assert [matrix.inputs for matrix in server.model.layers[0].matrices] == [4096, 4096, 4096, 3584]
