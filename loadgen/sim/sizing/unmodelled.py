"""Flags and variables that a simulation does not follow. Every other one is modelled, or changes no figure."""

from collections.abc import Iterator
from typing import NoReturn

from loadgen.core.errors import InputError, suggest
from loadgen.core.vllm.flags import Flags, foreign_flags
from loadgen.core.vllm.releases.release import Release
from loadgen.core.vllm.server_settings import speculative_config
from loadgen.core.warnings import Caveat, Kind
from loadgen.sim.sizing.cache_layout import groups_drafter_apart
from loadgen.sim.sizing.drafter import Drafter
from loadgen.sim.sizing.memory import pipeline_stages
from loadgen.sim.sizing.model import Model

# Those that change memory or scheduling. Each does nothing at its release's default.
_REFUSED = """ec-transfer-config ec-manager-config diffusion-config scheduler-cls mm-encoder-only enable-lora
    lora-modules default-mm-loras kv-cache-dtype-skip-layers quantization-config hf-config-path model-class-overrides
    engram-config kv-sharing-fast-prefill max-num-queued-reqs max-num-queued-tokens enable-eplb enable-elastic-ep
    enable-dbo enable-batch-sharded-sampling aux-output-config enable-return-routed-experts pooler-config
    cpu-offload-gb offload-group-size mm-ipc-gpu-memory-gb ubatch-size decode-context-parallel-size
    prefill-context-parallel-size scheduling-policy model-impl runner convert worker-cls monokernel encoder-cache-size
    pp-microbatch-min-tokens enable-prefill-hold mamba-prefill-backend"""
_ALSO_INERT = {"model-impl": "vllm", "runner": "generate", "convert": "none", "pp-microbatch-min-tokens": "0"}
_REFUSED_WITH_REPLAYSSM = ("mamba-backend", "enable-mamba-cache-stochastic-rounding")
_REFUSED_DRAFT_KEYS = (
    "use_heterogeneous_vocab",
    "dspark_draft_topk",
    "enable_adaptive_verification",
    "disable_padded_drafter_batch",
    "quantization",
    "kv_cache_dtype",
    "max_model_len",
    "draft_lm_head_quantization",
    "speculator_options",
    "prefill_context_kv_only",
    "prefill_skip_draft_verification",
)
_REFUSED_ATTENTION_KEYS = ("hisparse_config", "use_non_causal", "indexer_kv_dtype", "backend_per_kind")
_REFUSED_VARIABLES = {  # each with the value at which it does nothing
    "VLLM_USE_V2_MODEL_RUNNER": "1",
    "VLLM_BATCH_INVARIANT": "0",
    "VLLM_MLA_DISABLE": "0",
    "VLLM_REPLICATE_EMBED": "0",
    "VLLM_USE_SIMPLE_KV_OFFLOAD": "0",
    "VLLM_MXFP4_EMULATION_DEQUANT_AT_LOAD": "0",
    "VLLM_MXFP8_EMULATION_DEQUANT_AT_LOAD": "0",
    "VLLM_FP8_MOE_REQUANT": "none",
    "VLLM_USE_LOCALITY_DOMAINS": "0",
    "VLLM_DP_SIZE": "1",
    "VLLM_KV_CACHE_LAYOUT": "",
    "VLLM_HUMMING_ONLINE_QUANT_CONFIG": "",
    "VLLM_MODEL_REDIRECT_PATH": "",
}
# These swap one kernel or link for another, and leave memory and scheduling as they are.
_KERNEL_FLAGS = """mamba-backend moe-backend linear-backend kernel-config
    all2all-backend gdn-prefill-backend kda-decode-backend disable-custom-all-reduce enable-hc-sp nnodes
    logits-processors"""
_KERNEL_VARIABLES = "DEEP_GEMM FLASHINFER MARLIN ALLREDUCE DEEPEP KERNEL TRITON_AWQ TUNED_CONFIG BREAKABLE_CUDAGRAPH"


def refuse_unmodelled(flags: Flags, release: Release) -> None:
    for _, sentence in foreign_flags(flags, release):
        raise InputError(sentence)
    for name in (name for name in flags.values if not release.takes(name)):
        hint = suggest(f"--{name}", (f"--{known}" for known in release.table.flags))
        hint = hint if hint.startswith("Did") else "Leave it out."
        outcome = f"stands for {release.stands_for} here" if release.stands_for else "would not start with it"
        raise InputError(f"--{name} is not a flag of {release}, which {outcome}. {hint}")
    for name in flags.values:
        _check_choice(f"--{name}", flags.text(name), release.table.flags[name].choices, release)
    draft = speculative_config(flags) or {}
    for key in ("rejection_sample_method", "draft_sample_method"):
        _check_choice(key, draft.get(key), release.table.keys[f"speculative-config.{key}"], release)
    for key in flags.json("attention-config") or {}:
        if not release.takes(f"attention-config.{key}"):
            known = (name.partition(".")[2] for name in release.table.keys if name.startswith("attention-config."))
            raise InputError(f"--attention-config has no key {key}. {suggest(key, known)}")
    for setting in _unmodelled(flags, release):
        _refuse(setting)


def refuse_for_model(model: Model, drafter: Drafter, flags: Flags) -> None:
    """What is modelled for other models, or with other flags."""
    settings, rules = model.settings, model.release.sizing
    in_lockstep = model.parallelism.data > 1 and any(layer.experts for layer in model.layer_counts)
    if in_lockstep and settings.prefill_schedule_interval > 1:
        _refuse("--prefill-schedule-interval for an expert model with --data-parallel-size")
    if settings.mamba_ssm_cache_dtype in ("int8", "fp8"):
        _refuse(f"--mamba-ssm-cache-dtype {settings.mamba_ssm_cache_dtype}")
    for setting in _unmodelled_drafting(model, drafter, flags):
        _refuse(setting)
    if not any(layer.recurrence for layer in model.layer_counts):
        return
    if settings.enable_prefix_caching and not (settings.enable_chunked_prefill or rules.hybrid_needs_chunked_prefill):
        _refuse("--no-enable-chunked-prefill with a hybrid model's prefix cache")
    own_bytes = max(layer.attention.token_bytes for layer in model.layer_counts if layer.attention)
    if groups_drafter_apart(model, drafter) and drafter.token_bytes > own_bytes:
        _refuse("A draft head whose KV is wider than Kimi's own, at this --tensor-parallel-size,")
    stages = pipeline_stages(model, drafter)
    bare = any(not any(layer.attention for layer in stage.layers) for stage in stages)
    if bare and settings.enable_prefix_caching and not rules.shared_mamba_block_size:
        _refuse("A --pipeline-parallel-size that leaves a stage without attention layers")
    if not settings.use_replayssm:
        return
    if model.keys.linear_attn_config:
        _refuse("--use-replayssm for Kimi's layers")
    for name in (name for name in _REFUSED_WITH_REPLAYSSM if _is_set(flags, name, model.release)):
        _refuse(f"--{name} with --use-replayssm")


def flag_warnings(flags: Flags) -> Iterator[Caveat]:
    named = [
        f"--{name}"
        for name in _KERNEL_FLAGS.split()
        if flags.values.get(name) is True or flags.text(name) not in (None, "auto", "1")
    ]
    named += [name for name in flags.environment if any(part in name for part in _KERNEL_VARIABLES.split())]
    if named:
        yield Caveat(
            Kind.NOT_MODELLED,
            f"Step times are those of vLLM's default kernels on one machine, whatever is set by {', '.join(named)}.",
        )


def _refuse(setting: str) -> NoReturn:
    raise InputError(
        f"{setting} is not modelled, and would change the result. Leave it out, or measure it with `loadgen run`."
    )


def _check_choice(name: str, value: object, choices: tuple[str, ...], release: Release) -> None:
    """Some of vLLM's flags take any case, and dashes for underscores. A comma separates several choices."""
    words = {word.lower().replace("-", "_") for word in str(value).split(",")}
    if value is not None and choices and words - {choice.lower().replace("-", "_") for choice in choices}:
        raise InputError(f"{name} cannot be {value} in {release}. {suggest(str(value), choices)}")


def _unmodelled(flags: Flags, release: Release) -> Iterator[str]:
    yield from (f"--{name}" for name in _REFUSED.split() if _is_set(flags, name, release))
    draft = speculative_config(flags) or {}
    for key in filter(draft.get, _REFUSED_DRAFT_KEYS):
        yield f"{key} in --speculative-config"
    if draft.get("rejection_sample_method") == "fly":
        yield "rejection_sample_method fly in --speculative-config"
    attention = flags.json("attention-config") or {}
    for key in (key for key in _REFUSED_ATTENTION_KEYS if attention.get(key) and attention[key] != "auto"):
        yield f"{key} in --attention-config"
    for name, value in flags.environment.items():
        if value != _REFUSED_VARIABLES.get(name, value):
            yield f"{name}={value}"


def _unmodelled_drafting(model: Model, drafter: Drafter, flags: Flags) -> Iterator[str]:
    draft, settings, longest = speculative_config(flags) or {}, model.settings, drafter.weights.longest_context
    if draft.get("parallel_drafting") and not drafter.kind.drafts_at_once:
        yield "parallel_drafting in --speculative-config"
    if drafter.budget_tokens and settings.max_num_scheduled_tokens:
        yield f"--max-num-scheduled-tokens with the method {drafter.method}"
    width = str(draft.get("draft_tensor_parallel_size") or settings.tensor_parallel_size)
    if drafter.kind.loads == "model" and width != str(settings.tensor_parallel_size):
        yield "A draft_tensor_parallel_size other than the model's"
    if drafter.kind.loads == "model" and settings.pipeline_parallel_size > 1:
        yield "A draft model with --pipeline-parallel-size"
    windowed = any(layer.attention and layer.attention.kind == "window" for layer in drafter.stack)
    if windowed and drafter.kind.keeps_only_tails and settings.kv_connector:
        yield f"In {model.release}, KV offload with a {drafter.kind.label} head that has a sliding window"
    context = settings.max_model_len if (settings.max_model_len or 0) > 0 else model.default_context
    if longest and longest < (context or 0) and not model.release.drafting.draft_model_limits_context:
        yield f"In {model.release}, a --max-model-len above the draft model's {longest:,}"


def _is_set(flags: Flags, name: str, release: Release) -> bool:
    """To anything but the release's default."""
    if name not in flags:
        return False
    default, text = release.table.flags[name].default, flags.text(name)
    if isinstance(switch := flags.values[name], bool):
        return switch != bool(default)
    if text is None or text in ("{}", _ALSO_INERT.get(name)):
        return False
    return text.lower().removesuffix(".0") != str(default).lower().removesuffix(".0")
