"""Popular models, as the keys of their config.json that set their size."""

from typing import Any

Config = dict[str, Any]

_INT4 = {
    "quantization_config": {
        "quant_method": "compressed-tensors",
        "ignore": ["lm_head", "re:.*in_proj_[ab].*", "re:.*mtp.*"],
        "config_groups": {"group_0": {"weights": {"num_bits": 4, "symmetric": True, "group_size": 128}}},
    }
}
_FP8 = {"quantization_config": {"quant_method": "fp8"}}


def _decoder(kind: str, layers: int, hidden: int, heads: int, kv_heads: int, **others: object) -> Config:
    return {
        "model_type": kind,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        **others,
    }


_LLAMA_3 = {"vocab_size": 128256, "max_position_embeddings": 131072}
_QWEN_3 = {"vocab_size": 151936, "max_position_embeddings": 40960, "head_dim": 128}
_QWEN_3_5 = {
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "mamba_ssm_dtype": "float32",
    "mtp_num_hidden_layers": 1,
}

_UNQUANTISED = {
    "llama-3.1-8b": _decoder("llama", 32, 4096, 32, 8, intermediate_size=14336) | _LLAMA_3,
    "llama-3.3-70b": _decoder("llama", 80, 8192, 64, 8, intermediate_size=28672) | _LLAMA_3,
    "qwen3-8b": _decoder("qwen3", 36, 4096, 32, 8, intermediate_size=12288) | _QWEN_3,
    "qwen3-32b": _decoder("qwen3", 64, 5120, 64, 8, intermediate_size=25600) | _QWEN_3,
    "qwen3-30b-a3b": _decoder("qwen3_moe", 48, 2048, 32, 4)
    | _QWEN_3
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    "qwen3.5-9b": _decoder("qwen3_5_text", 32, 4096, 16, 4, intermediate_size=12288) | _QWEN_3_5,
    "qwen3.5-27b": _decoder("qwen3_5_text", 64, 5120, 24, 4, intermediate_size=17408)
    | _QWEN_3_5
    | {"linear_num_value_heads": 48},
    "qwen3.5-35b-a3b": _decoder("qwen3_5_moe_text", 40, 2048, 16, 2, shared_expert_intermediate_size=512)
    | _QWEN_3_5
    | {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512},
}

MODELS: dict[str, Config] = {
    name + suffix: config | quantisation
    for name, config in _UNQUANTISED.items()
    for suffix, quantisation in (("", {}), ("-fp8", _FP8), ("-int4", _INT4))
}
