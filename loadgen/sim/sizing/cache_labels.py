"""The labels of `vllm:cache_config_info`, as vLLM 0.32 gives them for a server."""

from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.kv_pool import KvPool
from loadgen.sim.engine.config import EngineConfig
from loadgen.sim.engine.groups import FullGroup, StateGroup
from loadgen.sim.sizing.model import Model

_UNSET = "cache_hit_alignment_tokens hash_block_size kv_cache_layout mamba_page_size_padded num_cpu_blocks"
_FIXED = dict.fromkeys([*_UNSET.split(), "skip_page_size_padded"]) | {
    "_block_size_resolved": True,
    "is_attention_free": False,
    "kv_cache_dtype_skip_layers": "[]",
    "kv_sharing_fast_prefill": False,
    "replayssm_buffer_len": 16,
    "swa_bounded_replay": True,
    "use_kda_recoverssm": False,
    "use_replayssm": False,
}


def cache_labels(model: Model, flags: Flags, engine: EngineConfig, pool: KvPool) -> dict[str, str]:
    settings = model.settings
    full = next((group.block_size for group in engine.groups if isinstance(group, FullGroup)), None)
    state = next((group.block_size for group in engine.groups if isinstance(group, StateGroup)), None)
    offload_gib = flags.text("kv-offloading-size")
    labels = _FIXED | {
        "block_size": engine.block_size,
        "cache_dtype": settings.kv_cache_dtype,
        "effective_attention_block_size": full,
        "enable_mamba_shared_prefix_checkpoint": engine.shared_prefix_checkpoint,
        "enable_prefix_caching": engine.prefix_caching,
        "gpu_memory_utilization": settings.gpu_memory_utilization,
        "kv_cache_max_concurrency": pool.blocks / pool.blocks_per_request,
        "kv_cache_memory_bytes": settings.kv_cache_memory_bytes,
        "kv_cache_size_tokens": pool.tokens,
        "kv_offloading_backend": flags.text("kv-offloading-backend") or "native",
        "kv_offloading_size": offload_gib and float(offload_gib),
        "mamba_block_size": state if engine.prefix_caching or not state else engine.max_model_len,
        "mamba_cache_dtype": settings.mamba_cache_dtype,
        "mamba_cache_mode": "align" if state and engine.prefix_caching else "none",
        "mamba_ssm_cache_dtype": settings.mamba_ssm_cache_dtype,
        "num_gpu_blocks": engine.blocks,
        "num_gpu_blocks_override": settings.num_gpu_blocks_override,
        "prefix_cache_retention_interval": engine.retention_interval,
        "prefix_caching_hash_algo": flags.text("prefix-caching-hash-algo") or "sha256",
        "prefix_match_unit": engine.prefix_match_unit,
        "sliding_window": model.common_window,
        "user_specified_block_size": settings.block_size is not None,
    }
    return {name: str(value) for name, value in sorted(labels.items())}
