"""How a recurrent layer's state is cached: the bytes of its page, and where a prefill can export it."""

from collections.abc import Iterator
from math import ceil, lcm

from loadgen.core.vllm.releases.release import RELEASES
from loadgen.core.vllm.releases.rules import SizingRules
from loadgen.sim.engine.groups import StateGroup
from loadgen.sim.sizing.cards import Generation
from loadgen.sim.sizing.layers import Recurrence
from loadgen.sim.sizing.model import Model

_KERNEL_CHUNK = 64  # tokens, of Triton's and FlashInfer's chunked prefills
_TRACKER_BYTES = 8  # where ReplaySSM's ring starts, and how many drafts last passed
_GDN_MOST_DRAFTS, _GDN_LONGEST_BUFFER = 7, 32


def state_group(model: Model, state: Recurrence, draft_tokens: int, generation: Generation, size: int) -> StateGroup:
    settings = model.settings
    alignment = checkpoint_alignment(model, state, generation)
    if alignment and _exports_on_grid(model, state, generation):
        alignment = lcm(settings.prefix_match_unit, alignment) if settings.prefix_match_unit else size
    return StateGroup(
        block_size=size,
        cached=settings.enable_prefix_caching,
        scratch_blocks=0 if settings.use_replayssm else draft_tokens,
        export_alignment=alignment,
    )


def state_page_bytes(model: Model, state: Recurrence, draft_tokens: int) -> int:
    """ReplaySSM adds a ring of the last tokens' values, keys and gates, from which it rebuilds the state."""
    settings, rules = model.settings, model.release.sizing
    if not settings.use_replayssm:
        return state.state_bytes(draft_tokens)
    value_bytes = model.value_bytes
    if state.kind == "gated-delta" and rules.gdn_ring_in_state_dtype:
        value_bytes = state.matrix_bytes // (state.heads * state.key_size * state.value_size)
    token_bytes = (state.heads * state.value_size + state.key_heads * state.key_size) * value_bytes + 4 * state.heads
    tokens = settings.replayssm_buffer_len + (draft_tokens and 1 + draft_tokens)
    return state.state_bytes(draft_tokens) + tokens * token_bytes + _TRACKER_BYTES * rules.ring_trackers_in_page


def checkpoint_alignment(model: Model, state: Recurrence, generation: Generation) -> int | None:
    """The prefill kernel can export a state at multiples of this many tokens from a chunk's start, or not at all."""
    rules = model.release.sizing
    if not model.settings.enable_prefix_caching:
        return None
    if state.kind == "mamba2":
        return 1
    backend = (_gdn_prefill_backend if state.kind == "gated-delta" else _kda_prefill_backend)(model, state, generation)
    if backend == "flashkda":
        return 16
    if backend == "flashinfer" and state.kind == "kimi-delta":
        return 32 if rules.triton_checkpoints else None
    exports = {"flashinfer": rules.flashinfer_gdn_checkpoints, "triton": rules.triton_checkpoints}
    return _KERNEL_CHUNK if exports.get(backend) else None


def export_buffer_bytes(model: Model, generation: Generation, block_size: int, sequences: int, tokens: int) -> int:
    """Where a prefill kernel puts the states that it exports: one a request, or FlashInfer's whole grid."""
    state = next((layer.recurrence for layer in model.layer_counts if layer.recurrence), None)
    if not state or not (alignment := state_group(model, state, 0, generation, block_size).export_alignment):
        return 0
    return state.matrix_bytes * (ceil(tokens / alignment) if _exports_on_grid(model, state, generation) else sequences)


def replayssm_rules(model: Model, draft_tokens: int) -> Iterator[str]:
    """Why vLLM would not start with --use-replayssm."""
    settings, gdn = model.settings, model.keys.model_type.startswith("qwen3_5")
    having = [each for each in RELEASES.values() if _has_replayssm(model, each.sizing, draft_tokens)]
    if not having:
        yield f"--use-replayssm is for Qwen3.5's and Nemotron's recurrent layers, not for {model.name}"
    elif model.release not in having:
        needs = f"this model{' with drafts' * bool(draft_tokens)} needs vLLM {having[0].version} or later"
        yield f"--use-replayssm for {needs}, so leave it out or give --vllm-version {having[0].version}"
    if draft_tokens >= settings.replayssm_buffer_len:
        yield f"--replayssm-buffer-len must be at least {1 + draft_tokens}, one more than the drafts"
    if draft_tokens and model.parallelism.pipeline > 1:
        yield "--use-replayssm with drafts does not work with --pipeline-parallel-size"
    if gdn and draft_tokens > _GDN_MOST_DRAFTS:
        yield f"--use-replayssm takes at most {_GDN_MOST_DRAFTS} drafts for this model"
    if gdn and settings.replayssm_buffer_len > _GDN_LONGEST_BUFFER:
        yield f"--replayssm-buffer-len may be at most {_GDN_LONGEST_BUFFER} for this model"
    if settings.kv_connector:
        yield "--use-replayssm does not work with KV offload or any other KV connector"


def _has_replayssm(model: Model, rules: SizingRules, draft_tokens: int) -> bool:
    if model.keys.model_type == "nemotron_h":
        return rules.mamba2_replayssm_drafts if draft_tokens else rules.mamba2_replayssm
    return model.keys.model_type.startswith("qwen3_5") and (
        rules.gdn_replayssm_drafts if draft_tokens else rules.gdn_replayssm
    )


def _exports_on_grid(model: Model, state: Recurrence, generation: Generation) -> bool:
    return state.kind == "gated-delta" and _gdn_prefill_backend(model, state, generation) == "flashinfer"


def _gdn_prefill_backend(model: Model, state: Recurrence, generation: Generation) -> str:
    wanted = (model.settings.gdn_prefill_backend or "auto").lower()
    if wanted in ("auto", "flashinfer") and generation not in ("ampere", "ada"):
        fits = state.key_size == state.value_size == 128
        if not model.release.sizing.flashinfer_gdn_checks_heads:
            fits = generation == "hopper" or state.key_size == 128
        return "flashinfer" if fits else "triton"
    return "cutedsl" if wanted == "cutedsl" and generation == "blackwell" and state.key_size == 128 else "triton"


def _kda_prefill_backend(model: Model, state: Recurrence, generation: Generation) -> str:
    """FlashKDA needs a bounded gate."""
    settings, delta = model.settings, model.keys.linear_attn_config
    if settings.kda_prefill_backend != "auto":
        return settings.kda_prefill_backend
    bounded = delta is not None and delta.gate_lower_bound is not None
    fits = bounded and state.key_size == 128 and settings.dtype in ("auto", "bfloat16")
    return "flashkda" if fits and generation not in ("ampere", "ada") else "triton"
