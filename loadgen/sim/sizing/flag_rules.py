"""vLLM's rules for which flags go together, and with which model and card."""

from collections.abc import Iterator
from math import lcm

from loadgen.sim.engine.config import EngineConfig
from loadgen.sim.engine.groups import WindowGroup
from loadgen.sim.sizing.attention_kernel import least_block_size
from loadgen.sim.sizing.budget import is_extensible
from loadgen.sim.sizing.cards import Card
from loadgen.sim.sizing.drafter import Drafter
from loadgen.sim.sizing.memory import pipeline_stages
from loadgen.sim.sizing.model import Model
from loadgen.sim.sizing.quantization import MXFP4
from loadgen.sim.sizing.state_cache import replayssm_rules

_NEVER_IN_FLOAT16 = ("gemma2", "gemma3", "glm4")


def broken_rules(model: Model, drafter: Drafter, engine: EngineConfig, max_num_seqs: int, card: Card) -> Iterator[str]:
    settings = model.settings
    budget = settings.max_num_batched_tokens or engine.token_budget
    if not engine.max_num_seqs <= max_num_seqs <= budget:
        yield "--max-num-seqs must lie between --max-num-active-seqs and --max-num-batched-tokens"
    if not engine.chunked_prefill and budget < engine.max_model_len:
        yield "--no-enable-chunked-prefill needs --max-num-batched-tokens of at least --max-model-len"
    if engine.long_prefill_threshold > engine.max_model_len:
        yield "--long-prefill-token-threshold may be at most --max-model-len"
    yield from _drafter_rules(model, drafter, budget)
    if model.keys.index_topk and card.generation in ("ampere", "ada"):
        yield f"sparse attention needs a Hopper or Blackwell card, which {card.name} is not"
    mxfp4 = any(layer.experts and layer.experts.matrices[0].precision == MXFP4 for layer in model.layer_counts)
    mxfp4 &= not model.keys.expert_dtype  # DeepSeek V4 declares them as FP8
    if settings.dtype in ("half", "float16") and (
        mxfp4 or model.keys.model_type.removesuffix("_text") in _NEVER_IN_FLOAT16
    ):
        yield f"{model.name} does not run with --dtype {settings.dtype}"
    delta = model.keys.linear_attn_config
    if delta and settings.mamba_ssm_cache_dtype not in ("float32", delta.use_full_rank_gate and "bfloat16"):
        yield f"this model's states cannot have --mamba-ssm-cache-dtype {settings.mamba_ssm_cache_dtype}"
    backend = (settings.attention_backend or "auto").upper()
    needs = {"MLA": bool(model.keys.kv_lora_rank), "SPARSE": bool(model.keys.index_topk)}
    if backend != "AUTO" and not model.keys.compress_ratios and any((word in backend) != needs[word] for word in needs):
        yield f"--attention-backend {backend} is not for this model's kind of attention"
    if settings.enable_extensible_kv_cache and not is_extensible(model):
        yield "--enable-extensible-kv-cache does not go with a stated size of the cache, nor with LMCache's server"
    if settings.gpu_memory_utilization == 1 and not is_extensible(model):
        yield "--gpu-memory-utilization must be below 1 unless the cache is extensible, as CUDA takes some memory first"
    if settings.use_replayssm:
        yield from replayssm_rules(model, drafter.tokens)
    yield from _parallel_rules(model, drafter)
    yield from _cache_rules(model, drafter, engine)


def _drafter_rules(model: Model, drafter: Drafter, budget: int) -> Iterator[str]:
    if model.settings.async_scheduling and drafter.kind.on_host:
        yield f"in {model.release}, --async-scheduling does not work with {drafter.method}, which drafts on the host"
    plain = any(layer.attention and not layer.attention.latent_size for layer in drafter.stack)
    if plain and model.settings.kv_cache_dtype == "fp8_ds_mla":
        yield "this model's FP8 cache is for latent attention, which the drafter lacks"
    if budget <= drafter.lookahead_tokens:
        yield f"--max-num-batched-tokens must be more than the drafter's {drafter.lookahead_tokens} queries"


def _parallel_rules(model: Model, drafter: Drafter) -> Iterator[str]:
    keys, gpus = model.keys, model.parallelism.tensor
    kinds = {layer.recurrence.kind for layer in model.layer_counts if layer.recurrence}
    heads = [keys.num_attention_heads, max(keys.kv_heads, gpus) if gpus % keys.kv_heads == 0 else keys.kv_heads]
    heads += [keys.linear_num_key_heads] * ("gated-delta" in kinds) + [keys.mamba_num_heads] * ("mamba2" in kinds)
    if any(count % gpus for count in heads):
        yield f"--tensor-parallel-size must divide the model's {heads[0]} attention heads, and its KV and state heads"
    owners = model.layers[: -keys.num_kv_shared_layers]  # the last of each kind lends its cache
    lenders = {layer.attention.kind: index for index, layer in enumerate(owners) if layer.attention}
    if any(index < pipeline_stages(model, drafter)[-1].span.start for index in lenders.values()):
        yield "--pipeline-parallel-size cannot split layers that share a KV cache"
    elif model.parallelism.pipeline > 1 and keys.model_type.startswith("gemma3n"):
        yield "Gemma 3n does not run with --pipeline-parallel-size"
    if model.parallelism.whole_experts and not any(layer.experts for layer in model.layer_counts):
        yield "--enable-expert-parallel is for models with experts"


def _cache_rules(model: Model, drafter: Drafter, engine: EngineConfig) -> Iterator[str]:
    settings, hybrid = model.settings, bool(engine.state_groups)
    attention = [layer.attention for layer in model.layer_counts if layer.attention]
    multiple = least_block_size(model)
    if (settings.block_size or multiple) % multiple:
        yield f"--block-size must be a multiple of {multiple} for this model's attention kernels"
    if (hybrid or model.keys.compress_ratios) and settings.disable_hybrid_kv_cache_manager:
        yield "a model with recurrent or compressed layers cannot run with --disable-hybrid-kv-cache-manager"
    widest = drafter.token_bytes
    if hybrid and model.keys.kv_lora_rank and widest > attention[0].token_bytes and widest % attention[0].token_bytes:
        yield "the draft head's KV needs a larger --tensor-parallel-size to fit into this model's blocks"
    if settings.mamba_block_size not in (None, engine.max_model_len) and not engine.prefix_caching:
        yield "--mamba-block-size needs --enable-prefix-caching"
    if engine.prefix_caching:
        yield from _prefix_cache_rules(model, engine)
    yield from _retention_rules(model, engine)


def _prefix_cache_rules(model: Model, engine: EngineConfig) -> Iterator[str]:
    settings, rules, sizes = model.settings, model.release.scheduler, [group.block_size for group in engine.groups]
    if engine.state_groups and not engine.chunked_prefill:
        yield "a hybrid model's prefix cache needs --enable-chunked-prefill"
    only_offloads = settings.kv_connector and not engine.state_groups  # the unit then serves the connector
    if (unit := engine.prefix_match_unit) and len(sizes) == 1 and unit != sizes[0]:
        yield f"--prefix-match-unit must be the block size, {sizes[0]}, for a model with one kind of layer"
    elif unit and any(size % unit for size in sizes):
        yield f"--prefix-match-unit must divide the block size, {min(sizes)}"
    elif unit and unit != engine.match_unit and not (rules.takes_idle_match_unit or only_offloads):
        yield f"in {model.release}, --prefix-match-unit must be {engine.match_unit}, where this model's hits land"


def _retention_rules(model: Model, engine: EngineConfig) -> Iterator[str]:
    if not (interval := model.settings.prefix_cache_retention_interval):
        return
    hybrid = bool(engine.state_groups)
    uncached_states = [engine.max_model_len] * (hybrid and not engine.prefix_caching)  # one block for the whole context
    size = lcm(*(group.block_size for group in engine.groups), *uncached_states)
    if hybrid and not model.release.scheduler.retains_states_at_intervals:
        yield f"in {model.release}, a hybrid model's --prefix-cache-retention-interval must be 0 or None"
    elif not (hybrid or any(isinstance(group, WindowGroup) for group in engine.groups)):
        yield "--prefix-cache-retention-interval is for models with recurrent or sliding-window layers"
    elif interval % size:
        yield f"--prefix-cache-retention-interval must be a multiple of the block size, {size}"
