"""What each family's code in vLLM and transformers knows, and its config.json does not say. A new family goes here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import ceil

import msgspec

from loadgen.core.errors import InputError
from loadgen.sim.sizing.architecture import Architecture, Config, OwnHeads

_MIXERS = {
    "full_attention": "full",
    "attention": "full",
    "deepseek_sparse_attention": "full",
    "sliding_attention": "window",
    "chunked_attention": "chunked",
    "linear_attention": "gated-delta",
}
_NEMOTRON_LETTERS = {
    "mamba": "M",
    "linear_attention": "M",
    "attention": "*",
    "full_attention": "*",
    "moe": "E",
    "mlp": "-",
}
_NEMOTRON_LAYERS = {"M": ("mamba2", "none"), "*": ("full", "none"), "E": ("none", "experts"), "-": ("none", "dense")}


def _usual(keys: Architecture, index: int) -> Config:
    """Attention as `layer_types` or the window says, and experts where the config has them."""
    if keys.layer_types:
        mixer = _MIXERS[keys.layer_types[index]]
    elif keys.sliding_window_pattern:
        mixer = "window" if (index + 1) % keys.sliding_window_pattern else "full"
    else:
        mixer = "window" if keys.window and index >= keys.max_window_layers else "full"
    dense = (
        index < keys.first_k_dense_replace or index in keys.mlp_only_layers or (index + 1) % keys.decoder_sparse_step
    )
    sparse = keys.num_experts and (not dense if keys.moe_layers is None else index in keys.moe_layers)
    return {"mixer": mixer, "mlp": "experts" if sparse else "dense"}


def _qwen_hybrid(keys: Architecture, index: int) -> Config:
    recurrent = not keys.layer_types and (index + 1) % keys.full_attention_interval
    return _usual(keys, index) | ({"mixer": "gated-delta"} if recurrent else {})


def _gemma_3n(keys: Architecture, index: int) -> Config:
    borrows = index >= keys.num_hidden_layers - keys.num_kv_shared_layers
    width = keys.intermediate_size * (2 if borrows and keys.use_double_wide_mlp else 1)
    return _usual(keys, index) | {"borrows_cache": borrows, "intermediate_size": width}


def _gemma_4(keys: Architecture, index: int) -> Config:
    """The dense MLP runs beside the experts. Full attention has heads of its own size, and ends the model."""
    layer = _gemma_3n(keys, index) | {"shared_expert_intermediate_size": keys.intermediate_size}
    if layer["mixer"] == "window" and index < keys.num_hidden_layers - 1:
        return layer
    kv_heads = keys.num_global_key_value_heads if keys.attention_k_eq_v else None
    own = next(
        iter(keys.per_layer_config.values()), OwnHeads(head_dim=keys.global_head_dim, num_key_value_heads=kv_heads)
    )
    heads = {"head_dim": own.head_dim or keys.head_dim, "num_key_value_heads": own.num_key_value_heads or keys.kv_heads}
    return layer | heads | {"mixer": "full"}


def _llama_4(keys: Architecture, index: int) -> Config:
    has_rope = keys.no_rope_layers[index] if keys.no_rope_layers else (index + 1) % keys.no_rope_layer_interval
    return _usual(keys, index) | {
        "mixer": "chunked" if has_rope and keys.attention_chunk_size else "full",
        "intermediate_size": keys.intermediate_size_mlp,
        "moe_intermediate_size": keys.intermediate_size,
    }


def _deepseek_sparse(keys: Architecture, index: int) -> Config:
    """Some layers may reuse an earlier layer's choice of tokens, and so have no index of their own."""
    if keys.index_topk_pattern:
        reuses = list(keys.index_topk_pattern[index : index + 1]) == ["S"]
    else:
        reuses = max(index - keys.index_skip_topk_offset + 1, 0) % keys.index_topk_freq > 0
    return _usual(keys, index) | ({"index_n_heads": 0} if reuses else {})


def _deepseek_4(keys: Architecture, index: int) -> Config:
    return {"mixer": "window", "mlp": "experts", "compress_ratios": [keys.compress_ratios[index]]}


def _kimi_linear(keys: Architecture, index: int) -> Config:
    recurrent = keys.linear_attn_config and index + 1 in keys.linear_attn_config.kda_layers
    return _usual(keys, index) | {"mixer": "kimi-delta" if recurrent else "full"}


def _minimax_3(keys: Architecture, index: int) -> Config:
    sparse, experts = keys.sparse_attention_config, keys.moe_layer_freq
    indexed = sparse.sparse_attention_freq[index]
    return {
        "index_topk": sparse.sparse_topk_blocks * sparse.sparse_block_size if indexed else 0,
        "index_head_dim": sparse.sparse_index_dim,
        "mlp": "experts" if isinstance(experts, int) or experts[index] else "dense",
        "intermediate_size": keys.intermediate_size_mlp,
        "moe_intermediate_size": keys.intermediate_size,
    }


def _nemotron_nas(keys: Architecture, index: int) -> Config:
    attention, mlp = keys.block_configs[index]["attention"], keys.block_configs[index]["ffn"]
    width = 256 * ceil(int(2 * mlp.ffn_mult * keys.hidden_size / 3) / 256) if mlp.ffn_mult else mlp.intermediate_size
    return {
        "mixer": "none" if attention.no_op else "full",
        "mlp": "none" if mlp.no_op else "dense",
        "num_key_value_heads": keys.num_attention_heads // (attention.n_heads_in_group or 1),
        "intermediate_size": width or 0,
    }


def _nemotron_h(keys: Architecture, index: int) -> Config:
    letter = _NEMOTRON_LETTERS[keys.layer_types[index]] if keys.layer_types else keys.hybrid_override_pattern[index]
    return dict(zip(("mixer", "mlp"), _NEMOTRON_LAYERS[letter], strict=True))


@dataclass(frozen=True)
class Family:
    defaults: Config = field(default_factory=dict)  # of its config class, for the keys that checkpoints leave out
    layer: Callable[[Architecture, int], Config] = _usual  # the keys that differ in the layer with this index
    modules: Mapping[str, str] = field(default_factory=dict)  # its checkpoints' names, where they are not DeepSeek's
    mtp_module: str | None = None  # where the MTP layer is not numbered on from the model's own
    gated_mlp: bool = True
    largest_image: int = 0  # in tokens: vLLM encodes one as it starts, to measure the memory for that
    patches_per_token: int = 4


def _gemma(window: int, every: int, context: int, vocabulary: int) -> Config:
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "tie_word_embeddings": True}
    sizes = {"max_position_embeddings": context, "vocab_size": vocabulary}
    return heads | sizes | {"sliding_window": window, "sliding_window_pattern": every}


_PER_LAYER_INPUT = {"hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262_144}
_QWEN = {"use_sliding_window": False, "max_window_layers": 28, "max_position_embeddings": 32_768}
_QWEN_HYBRID = {"head_dim": 256, "attn_output_gate": True, "mtp_num_hidden_layers": 1}
_QWEN_NAMES = {"shared_experts": "shared_expert"}
_QWEN_NEXT_NAMES = _QWEN_NAMES | {"in_proj_qkv": "in_proj_qkvz", "in_proj_a": "in_proj_ba"}
_SPARSE_MOE_NAMES = {"mlp.experts": "block_sparse_moe.experts", "mlp.shared": "block_sparse_moe.shared"}
_SPARSE_MOE_NAMES |= {"0.up_proj": "0.w1", "0.down_proj": "0.w2"}
_AFTER_THREE = [0] * 3 + [1] * 57
_MINIMAX_3_LAYERS = {"moe_layer_freq": _AFTER_THREE, "sparse_attention_config": {"sparse_attention_freq": _AFTER_THREE}}
_LIKE_LLAMA = "llama mixtral ministral ministral3 phi3 granite olmo2 olmo3 smollm3 seed_oss glm glm4 glm4v"

_FAMILIES = {  # by `model_type`, without its ending _text
    _LIKE_LLAMA: Family(),
    "mistral": Family({"sliding_window": 4096, "num_key_value_heads": 8}),
    "qwen2 qwen2_moe qwen3_moe qwen2_vl qwen2_5_vl qwen3_vl_moe": Family(
        _QWEN, _usual, _QWEN_NAMES, largest_image=16_384
    ),
    "qwen3 qwen3_vl": Family(_QWEN | {"head_dim": 128}, largest_image=16_384),
    "qwen3_next": Family(_QWEN_HYBRID, _qwen_hybrid, _QWEN_NEXT_NAMES, "mtp.layers.0"),
    "qwen3_5 qwen3_5_moe": Family(_QWEN_HYBRID, _qwen_hybrid, _QWEN_NAMES, "mtp.layers.0", largest_image=16_384),
    "gemma": Family({"head_dim": 256, "tie_word_embeddings": True}),
    "gemma2": Family(_gemma(4096, 2, 8192, 256_000)),
    "gemma3": Family(_gemma(4096, 6, 131_072, 262_208), patches_per_token=16),
    "gemma3n": Family(
        _gemma(512, 5, 32_768, 262_400) | _PER_LAYER_INPUT | {"num_key_value_heads": 2, "num_kv_shared_layers": 15},
        _gemma_3n,
    ),
    "gemma4 gemma4_unified": Family(
        _gemma(512, 6, 131_072, 262_144) | _PER_LAYER_INPUT | {"global_head_dim": 512},
        _gemma_4,
        {"mlp.experts": "experts", "mlp.shared_experts": "mlp"},
        largest_image=2496,  # a video
        patches_per_token=9,
    ),
    "gpt_oss": Family({"sliding_window": 128, "sliding_window_pattern": 2, "head_dim": 64, "num_experts_per_tok": 4}),
    "llama4": Family(
        {"attention_chunk_size": 8192, "n_shared_experts": 1, "intermediate_size_mlp": 16_384, "head_dim": 128},
        _llama_4,
        {"mlp.": "feed_forward.", "shared_experts": "shared_expert"},
    ),
    "deepseek_v2 deepseek_v3 kimi_k2 glm4_moe glm4_moe_lite glm4v_moe": Family(largest_image=4096),
    "deepseek_v32 glm_moe_dsa": Family({"index_topk": 2048}, _deepseek_sparse),
    "deepseek_v4": Family(
        {"expert_dtype": "fp4", "sliding_window": 128}, _deepseek_4, {"self_attn": "attn", "mlp.": "ffn."}, "mtp.0"
    ),
    "kimi_linear": Family({"mamba_ssm_dtype": "float32"}, _kimi_linear, _SPARSE_MOE_NAMES, largest_image=4096),
    "minimax_m2": Family({"head_dim": 128}, modules=_SPARSE_MOE_NAMES),
    "minimax_m3": Family(
        {"head_dim": 128, "n_shared_experts": 1, "intermediate_size_mlp": 12_288} | _MINIMAX_3_LAYERS,
        _minimax_3,
        _SPARSE_MOE_NAMES,
    ),
    "nemotron-nas nemotron_nas": Family(layer=_nemotron_nas),
    "nemotron_h": Family(
        {"head_dim": 128, "num_key_value_heads": 8, "mamba_ssm_dtype": "float32"},
        _nemotron_h,
        {"self_attn": "mixer", "mlp.": "mixer."},
        "mtp.layers.0",
        gated_mlp=False,
    ),
}
FAMILIES = {name: family for names, family in _FAMILIES.items() for name in names.split()}


def family_of(model_type: str) -> Family | None:
    return FAMILIES.get(model_type.removesuffix("_text"))


def layer_keys(name: str, keys: Architecture) -> list[Architecture]:
    """The keys as they hold for each layer."""
    rule = (family_of(keys.model_type) or Family()).layer
    try:
        return [msgspec.structs.replace(keys, **rule(keys, index)) for index in range(keys.num_hidden_layers)]
    except LookupError as error:
        lists = ("layer_types", "hybrid_override_pattern", "no_rope_layers", "compress_ratios", "block_configs")
        key = next((key for key in lists if getattr(keys, key)), "the list of layers")
        fault = f"has a layer of the kind {error}, which is not modelled" if isinstance(error, KeyError) else ""
        fault = fault or f"needs an entry for each of its {keys.num_hidden_layers} layers"
        raise InputError(f"In the config of {name}, {key} {fault}.") from error
