"""Popular models, as the keys of their config.json that set their size."""

from loadgen.sim.sizing.architecture import Config

_INT4 = {
    "quantization_config": {
        "quant_method": "compressed-tensors",
        "ignore": ["lm_head", "re:.*in_proj_[ab].*", "re:.*mtp.*"],
        "config_groups": {"group_0": {"weights": {"num_bits": 4, "symmetric": True, "group_size": 128}}},
    }
}
_FP8 = {"quantization_config": {"quant_method": "fp8"}}
_BLOCK_FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
_MXFP4 = {"quantization_config": {"quant_method": "mxfp4"}}


def _decoder(kind: str, layers: int, hidden: int, heads: int, kv_heads: int, **others: object) -> Config:
    return {
        "model_type": kind,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        **others,
    }


def _experts(count: int, per_token: int, width: int, shared: int = 0, dense_layers: int = 0) -> Config:
    sizes = {"num_experts": count, "num_experts_per_tok": per_token, "moe_intermediate_size": width}
    return sizes | {"n_shared_experts": shared, "first_k_dense_replace": dense_layers}


def _text(vocabulary: int, context: int) -> Config:
    return {"vocab_size": vocabulary, "max_position_embeddings": context}


def _tower(layers: int, width: int, inner: int) -> Config:
    return {"vision_config": {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner}}


def _only_experts(weights: Config) -> Config:
    groups = {"experts": {"targets": ["experts"], "weights": weights | {"num_bits": 4, "group_size": 32}}}
    return {"quantization_config": {"quant_method": "compressed-tensors", "config_groups": groups}}


_LLAMA_3 = _text(128256, 131072)
_QWEN_3 = _text(151936, 40960) | {"head_dim": 128}
_QWEN_CODER = _QWEN_3 | _text(151936, 262144)
_QWEN_3_5 = _text(248320, 262144) | {"mamba_ssm_dtype": "float32"}
_GEMMA_3 = _tower(27, 1152, 4304) | {"sliding_window": 1024}
_GEMMA_4 = _GEMMA_3 | _text(262144, 262144)
_GEMMA_4 |= {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
_GPT_OSS = _text(201088, 131072) | _MXFP4
_LATENT = {"kv_lora_rank": 512, "q_lora_rank": 1536, "intermediate_size": 18432}
_MTP = {"num_nextn_predict_layers": 1}
_DEEPSEEK_3 = _LATENT | _MTP | _experts(256, 8, 2048, 1, 3) | _text(129280, 163840) | _BLOCK_FP8

_IN_16_BITS = {
    "llama-3.1-8b": _decoder("llama", 32, 4096, 32, 8, intermediate_size=14336) | _LLAMA_3,
    "llama-3.3-70b": _decoder("llama", 80, 8192, 64, 8, intermediate_size=28672) | _LLAMA_3,
    "llama-4-scout": _decoder("llama4_text", 48, 5120, 40, 8, intermediate_size=8192, num_experts=16)
    | _text(202048, 10485760)
    | _tower(34, 1408, 5632),
    "qwen3-8b": _decoder("qwen3", 36, 4096, 32, 8, intermediate_size=12288) | _QWEN_3,
    "qwen3-32b": _decoder("qwen3", 64, 5120, 64, 8, intermediate_size=25600) | _QWEN_3,
    "qwen3-30b-a3b": _decoder("qwen3_moe", 48, 2048, 32, 4) | _QWEN_3 | _experts(128, 8, 768),
    "qwen3-235b-a22b": _decoder("qwen3_moe", 94, 4096, 64, 4) | _QWEN_3 | _experts(128, 8, 1536),
    "qwen3-coder-30b-a3b": _decoder("qwen3_moe", 48, 2048, 32, 4) | _QWEN_CODER | _experts(128, 8, 768),
    "qwen3-coder-480b-a35b": _decoder("qwen3_moe", 62, 6144, 96, 8) | _QWEN_CODER | _experts(160, 8, 2560),
    "qwen3-coder-next": _decoder("qwen3_next", 48, 2048, 16, 2, mtp_num_hidden_layers=0)
    | _text(151936, 262144)
    | _experts(512, 10, 512, 1),
    "qwen3.5-9b": _decoder("qwen3_5_text", 32, 4096, 16, 4, intermediate_size=12288) | _QWEN_3_5,
    "qwen3.5-27b": _decoder("qwen3_5_text", 64, 5120, 24, 4, intermediate_size=17408, linear_num_value_heads=48)
    | _QWEN_3_5,
    "qwen3.5-35b-a3b": _decoder("qwen3_5_moe_text", 40, 2048, 16, 2) | _QWEN_3_5 | _experts(256, 8, 512, 1),
    "gemma-2-9b": _decoder("gemma2", 42, 3584, 16, 8, intermediate_size=14336),
    "gemma-3-12b": _decoder("gemma3_text", 48, 3840, 16, 8, intermediate_size=15360) | _GEMMA_3,
    "gemma-3-27b": _decoder("gemma3_text", 62, 5376, 32, 16, intermediate_size=21504, head_dim=128) | _GEMMA_3,
    "gemma-4-26b-a4b": _decoder("gemma4_text", 30, 2816, 16, 8, intermediate_size=2112, num_global_key_value_heads=2)
    | _GEMMA_4
    | _experts(128, 8, 704),
    "gemma-4-31b": _decoder("gemma4_text", 60, 5376, 32, 16, intermediate_size=21504, num_global_key_value_heads=4)
    | _GEMMA_4,
    "glm-4.6": _decoder("glm4_moe", 92, 5120, 96, 8, intermediate_size=12288, head_dim=128)
    | _experts(160, 8, 1536, 1, 3)
    | _text(151552, 202752)
    | _MTP,
    "glm-4.7-flash": _decoder("glm4_moe_lite", 47, 2048, 20, 20, qk_nope_head_dim=192, v_head_dim=256)
    | {"kv_lora_rank": 512, "q_lora_rank": 768, "intermediate_size": 10240}
    | _experts(64, 4, 1536, 1, 1)
    | _text(154880, 202752)
    | _MTP,
    "glm-5": _decoder("glm_moe_dsa", 78, 6144, 64, 64, index_n_heads=32, qk_nope_head_dim=192, v_head_dim=256)
    | {"kv_lora_rank": 512, "q_lora_rank": 2048, "intermediate_size": 12288}
    | _experts(256, 8, 2048, 1, 3)
    | _text(154880, 202752)
    | _MTP,
    "nemotron-3-nano": _decoder("nemotron_h", 52, 2688, 32, 2, mamba_num_heads=64)
    | {"hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME"}
    | _experts(128, 6, 1856, 2)
    | _text(131072, 262144),
}
_RETRAINED = {"qwen3.6-27b": "qwen3.5-27b", "qwen3.6-35b-a3b": "qwen3.5-35b-a3b", "glm-4.7": "glm-4.6"}
_IN_16_BITS |= {name: _IN_16_BITS[same_shape] for name, same_shape in _RETRAINED.items()}
_AS_PUBLISHED = {  # these come quantised
    "gpt-oss-20b": _decoder("gpt_oss", 24, 2880, 64, 8) | _GPT_OSS | _experts(32, 4, 2880),
    "gpt-oss-120b": _decoder("gpt_oss", 36, 2880, 64, 8) | _GPT_OSS | _experts(128, 4, 2880),
    "deepseek-r1": _decoder("deepseek_v3", 61, 7168, 128, 128) | _DEEPSEEK_3,
    "deepseek-v3.2": _decoder("deepseek_v32", 61, 7168, 128, 128) | _DEEPSEEK_3,
    "deepseek-v4-flash": _decoder("deepseek_v4", 43, 4096, 64, 1, head_dim=512, q_lora_rank=1024, index_topk=512)
    | {"compress_ratios": [0, 0, *[4, 128] * 20, 4]}
    | _experts(256, 6, 2048, 1)
    | _text(129280, 1048576)
    | _MTP
    | _BLOCK_FP8,
    "kimi-k2.5": _decoder("kimi_k2", 61, 7168, 64, 64)
    | _LATENT
    | _experts(384, 8, 2048, 1, 1)
    | _text(163840, 262144)
    | _tower(27, 1152, 4304)
    | _only_experts({"type": "int"}),
    "kimi-k3": _decoder("kimi_linear", 93, 7168, 96, 96, moe_latent_size=3584, mla_use_output_gate=True)
    | _LATENT
    | {
        "intermediate_size": 33792,
        "linear_attn_config": {
            "kda_layers": [layer for layer in range(1, 93) if layer % 4],
            "num_heads": 96,
            "head_dim": 128,
            "use_full_rank_gate": True,
            "gate_lower_bound": -5,
        },
    }
    | _experts(896, 16, 3072, 2, 1)
    | _text(163840, 1048576)
    | _tower(27, 1024, 4096)
    | _only_experts({"type": "float"}),
    "minimax-m2.5": _decoder("minimax_m2", 62, 3072, 48, 8)
    | _experts(256, 8, 1536)
    | _text(200064, 196608)
    | _BLOCK_FP8,
}

MODELS: dict[str, Config] = _AS_PUBLISHED | {
    name + suffix: config | quantisation
    for name, config in _IN_16_BITS.items()
    for suffix, quantisation in (("", {}), ("-fp8", _FP8), ("-int4", _INT4))
}
