"""The flags that shape a server's memory, scheduling and speed, as typed values. `None` leaves the choice to vLLM."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from loadgen.core.errors import InputError, suggest
from loadgen.core.records import Count, Positive, Share
from loadgen.core.secrets import shown
from loadgen.core.vllm.draft_methods import DraftMethod
from loadgen.core.vllm.flags import Flags, expand_size
from loadgen.core.vllm.manifests import config_words
from loadgen.core.vllm.releases.flag_table import SWITCHES, TABLES, WITH_MANY_VALUES

FIT_TO_MEMORY = -1  # --max-model-len auto
NATIVE_CONNECTOR = "OffloadingConnector"
StateType = Literal["auto", "bfloat16", "float16", "float32"]
Modest = Annotated[int, Meta(ge=1, le=2**31)]
Gpus = Annotated[int, Meta(ge=1, le=1024)]


class Speculation(Struct, kw_only=True, frozen=True):
    """--speculative-config."""

    method: str | None = None
    model: str | None = None
    num_speculative_tokens: Annotated[int, Meta(ge=1, le=128)] | None = None
    num_speculative_tokens_per_batch_size: tuple[tuple[Modest, Modest, Count], ...] | None = None
    disable_eagle_block_drop: bool = False
    disable_lookahead_block_hashes: bool = False
    rejection_sample_method: str = "standard"
    synthetic_acceptance_rates: tuple[Share, ...] | None = None
    synthetic_acceptance_length: float | None = None
    prompt_lookup_min: Modest | None = None
    prompt_lookup_max: Modest | None = None
    suffix_decoding_max_tree_depth: Modest = 24
    suffix_decoding_max_cached_requests: Count = 10_000
    suffix_decoding_corpus_tokens: Count = 2**20


class Compilation(Struct, kw_only=True, frozen=True):
    """--compilation-config."""

    mode: int | str | None = None
    cudagraph_mode: int | str | None = None
    cudagraph_capture_sizes: tuple[Modest, ...] | None = None
    max_cudagraph_capture_size: Modest | None = None
    prefill_cudagraph_capture_token_sizes: tuple[Modest, ...] | None = None
    max_prefill_cudagraph_capture_tokens: Count | None = None
    decode_cudagraph_capture_request_sizes: tuple[Modest, ...] | None = None
    max_decode_cudagraph_capture_requests: Count | None = None
    max_decode_cudagraph_capture_tokens: Modest | None = None


class Environment(Struct, kw_only=True, frozen=True, rename=lambda name: f"VLLM_{name.upper()}"):
    """The variables in front of `vllm serve` that a simulation follows."""

    allow_long_max_model_len: bool = False
    allow_chunked_local_attn_with_hybrid_kv_cache: bool = True
    memory_profiler_estimate_cudagraphs: bool = True
    pp_layer_partition: str | None = None


class ServerSettings(Struct, kw_only=True, frozen=True, rename="kebab"):
    dtype: Literal["auto", "half", "float16", "bfloat16", "float", "float32"] = "auto"
    quantization: str | None = None
    hf_overrides: dict[str, Any] = {}
    language_model_only: bool = False
    limit_mm_per_prompt: dict[str, Any] = {}
    skip_mm_profiling: bool = False
    mm_encoder_tp_mode: Literal["weights", "data"] = "weights"
    revision: str | None = None
    tensor_parallel_size: Gpus = 1
    pipeline_parallel_size: Gpus = 1
    data_parallel_size: Gpus = 1
    enable_expert_parallel: bool = False

    gpu_memory_utilization: Annotated[float, Meta(gt=0, le=1)] | None = None
    enable_extensible_kv_cache: bool | None = None
    kv_cache_memory_bytes: Positive | None = None
    num_gpu_blocks_override: Modest | None = None
    block_size: Modest | None = None
    kv_cache_dtype: str = "auto"
    mamba_cache_dtype: StateType = "auto"
    mamba_ssm_cache_dtype: StateType | Literal["int8", "fp8"] = "auto"
    mamba_block_size: Modest | None = None
    use_replayssm: bool = False
    replayssm_buffer_len: Modest = 16
    attention_backend: str | None = None
    flash_attn_version: Annotated[int, Meta(ge=2, le=4)] | None = None  # of --attention-config
    gdn_prefill_backend: str | None = None
    kda_prefill_backend: str = "auto"
    disable_hybrid_kv_cache_manager: bool | None = None
    enable_prefix_caching: bool = True
    prefix_match_unit: Modest | None = None
    prefix_cache_retention_interval: Count | None = 0
    enable_mamba_shared_prefix_checkpoint: bool = False
    disable_sliding_window: bool = False
    kv_offloading_size: str | None = None
    kv_offloading_backend: str = "native"
    kv_transfer_config: dict[str, Any] = {}

    max_model_len: Annotated[int, Meta(ge=FIT_TO_MEMORY, le=2**31)] | None = None
    max_num_seqs: Modest | None = None
    max_num_active_seqs: Modest | None = None
    max_num_batched_tokens: Modest | None = None
    max_num_scheduled_tokens: Modest | None = None
    enable_chunked_prefill: bool = True
    long_prefill_token_threshold: Count = 0
    long_prefill_token_threshold_adaptive: bool = False
    scheduler_reserve_full_isl: bool = True
    watermark: Annotated[float, Meta(ge=0, lt=1)] = 0.0
    async_scheduling: bool | None = None
    async_scheduling_depth: Annotated[int, Meta(ge=2, le=64)] = 2
    max_num_inflight_kv_loads: Modest | None = None
    max_async_kv_loads_per_step: Modest | None = None
    prefill_schedule_interval: Modest = 1
    cache_aware_admission_window: Count = 0
    cache_aware_admission_threshold: Share = 0.5
    performance_mode: Literal["balanced", "interactivity", "throughput"] = "balanced"

    speculative_config: Speculation | None = None

    enforce_eager: bool = False
    optimization_level: Annotated[int, Meta(ge=0, le=3)] = 2
    compilation_config: Compilation = Compilation()
    cudagraph_capture_sizes: tuple[Modest, ...] | None = None
    max_cudagraph_capture_size: Modest | None = None

    environment: Environment = Environment()

    @property
    def kv_connector(self) -> str | None:
        """--kv-offloading-size wins over the connector of --kv-transfer-config."""
        if self.kv_offloading_size is None:
            return self.kv_transfer_config.get("kv_connector")
        return NATIVE_CONNECTOR if self.kv_offloading_backend == "native" else "LMCacheMPConnector"

    def is_async(self, method: DraftMethod | None) -> bool:
        return self.async_scheduling is not False and not (method and method.on_host)

    def steps_in_flight(self, method: DraftMethod | None) -> int:
        return self.pipeline_parallel_size + (self.async_scheduling_depth - 1) * self.is_async(method)


SPECULATION_KEYS = frozenset(
    key.partition(".")[2] for table in TABLES for key in table.keys if key.startswith("speculative-config.")
)

_JSON = {"hf-overrides", "limit-mm-per-prompt", "compilation-config", "kv-transfer-config"}
_SPECULATION_SHORTCUTS = {"spec-method": "method", "spec-model": "model", "spec-tokens": "num_speculative_tokens"}
SPECULATION_FLAGS = ("speculative-config", *_SPECULATION_SHORTCUTS)


def read_settings(flags: Flags) -> ServerSettings:
    names = [name for name in ServerSettings.__struct_encode_fields__ if name in flags]
    given = {name: _plain_value(flags, name) for name in names} | {"speculative-config": speculative_config(flags)}
    given["environment"] = _read_environment(flags)
    attention = flags.json("attention-config") or {}
    given.setdefault("attention-backend", attention.get("backend"))
    given["flash-attn-version"] = attention.get("flash_attn_version")
    given.setdefault("gdn-prefill-backend", (flags.json("additional-config") or {}).get("gdn_prefill_backend"))
    try:
        settings = msgspec.convert(given, ServerSettings, strict=False)
    except msgspec.ValidationError as error:
        reason, _, place = str(error).partition(" - at `$.")
        name = re.split(r"[.\[`]", place)[0]
        value = json.dumps(given[name]) if isinstance(given[name], dict) else given[name]
        key = place.rstrip("`").removeprefix(name).lstrip(".")
        raise InputError(f"--{name} cannot be {shown(value)}. {reason}{f' for {key}' if key else ''}.") from error
    if settings.max_model_len == 0:
        raise InputError("--max-model-len cannot be 0. Give a number of tokens, or auto.")
    return settings


def speculative_config(flags: Flags) -> dict[str, Any] | None:
    """--speculative-config, with --spec-method, --spec-model and --spec-tokens folded in."""
    config = {key.replace("-", "_"): value for key, value in (flags.json("speculative-config") or {}).items()}
    for name, key in _SPECULATION_SHORTCUTS.items():
        if (text := flags.text(name)) is not None:
            if key in config:
                raise InputError(f"--{name} and the key {key} of --speculative-config exclude each other. Give one.")
            config[key] = int(text) if name == "spec-tokens" and text.isdecimal() else text
    for key in sorted(config.keys() - SPECULATION_KEYS):
        raise InputError(f"--speculative-config has no key {key}. {suggest(key, SPECULATION_KEYS)}")
    return config or None


def with_config_file(flags: Flags) -> Flags:
    """Put the flags of vLLM's `--config FILE` in the file's place. Those on the command line win."""
    if (name := flags.text("config")) is None:
        return flags
    from loadgen.core.user_files import read_yaml

    words = list(config_words(read_yaml(Path(name))))
    merged = Flags.parse(words).override(flags.without("config").arguments())
    return replace(flags, values=merged.values, model=flags.model or merged.model)


def _read_environment(flags: Flags) -> Environment:
    try:
        return msgspec.convert(dict(flags.environment), Environment, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{str(error).partition('`$.')[2].rstrip('`')} must be 0 or 1.") from error


def _plain_value(flags: Flags, name: str) -> object:
    if name in SWITCHES or name in WITH_MANY_VALUES:
        return flags.values[name]
    if name in _JSON:
        return flags.json(name) or {}
    if (text := flags.text(name)) is None:
        return None
    if name == "max-model-len" and text.lower() == "auto":
        return FIT_TO_MEMORY
    return re.sub(r"^\.(?=\d)", "0.", expand_size(text))
