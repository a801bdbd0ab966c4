"""From a model, a card and flags to the server that they describe, with all that its scheduler is told."""

from dataclasses import dataclass, replace
from math import ceil
from typing import Literal

from loadgen.core.errors import InputError
from loadgen.core.records import MemoryUse, ServerInfo
from loadgen.core.secrets import mask_arguments
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.kv_pool import KvPool
from loadgen.core.vllm.releases.release import Release
from loadgen.core.vllm.server_settings import FIT_TO_MEMORY, read_settings, with_config_file
from loadgen.core.warnings import Caveat
from loadgen.sim.engine.config import EngineConfig
from loadgen.sim.engine.groups import FullGroup, StateGroup
from loadgen.sim.sizing.attention_kernel import AttentionKernel, choose_kernel
from loadgen.sim.sizing.budget import Overhead, is_extensible, utilization
from loadgen.sim.sizing.cache_layout import CacheLayout, lay_out_cache
from loadgen.sim.sizing.cards import Card
from loadgen.sim.sizing.drafter import Drafter, make_drafter
from loadgen.sim.sizing.graphs import Graphs, plan_graphs
from loadgen.sim.sizing.memory import GIB, pipeline_stages
from loadgen.sim.sizing.model import Model, shape_model
from loadgen.sim.sizing.model_config import ModelConfig
from loadgen.sim.sizing.offload import host_tier, with_connector_limits
from loadgen.sim.sizing.unmodelled import refuse_for_model, refuse_unmodelled

Shortage = Literal["memory", "context limit", "flags"]


class WouldNotStartError(InputError):
    """The flags are well formed, and vLLM would refuse them for this model and card."""

    def __init__(self, message: str, longest_context: int | None = None, short: Shortage = "memory") -> None:
        super().__init__(message)
        self.longest_context = longest_context  # where a shorter --max-model-len is the cure
        self.short = short  # no card helps with the model's context limit, or with flags that contradict each other


@dataclass(frozen=True, kw_only=True)
class Server:
    """One engine. Bytes are those of one GPU, of the pipeline stage that has room for the fewest blocks."""

    model: Model
    card: Card
    flags: Flags
    drafter: Drafter
    kernel: AttentionKernel
    graphs: Graphs
    layout: CacheLayout
    engine: EngineConfig
    max_num_seqs: int
    weight_bytes: float
    overhead_bytes: float
    free_bytes: float  # for the KV cache, whatever the flags then give to it
    capture_blocks: int  # that the pool has while graphs are captured, before warm-up trims an extensible one
    extra_bytes: float | None = None  # by which a measured server had more free than estimated
    warnings: tuple[Caveat, ...] = ()

    @property
    def release(self) -> Release:
        return self.model.release

    @property
    def engines(self) -> int:
        return self.model.parallelism.data

    @property
    def pool(self) -> KvPool:
        return self.layout.pool(self.engine.blocks, self.engine.max_model_len)

    @property
    def pool_bytes(self) -> int:
        return self.engine.blocks * self.layout.block_bytes

    @property
    def pool_is_stated(self) -> bool:
        """Whether the flags fix the pool's size, so that nothing about it is estimated."""
        return bool(self.model.settings.num_gpu_blocks_override or self.model.settings.kv_cache_memory_bytes)

    @property
    def sized_after_warm_up(self) -> bool:
        return is_extensible(self.model)

    @property
    def utilization(self) -> float:
        """--gpu-memory-utilization, or what vLLM takes for it."""
        return utilization(self.model)

    @property
    def memory(self) -> MemoryUse:
        """A stated cache may leave less than the estimated overhead, which then has what is left."""
        weights, cache = self.weight_bytes / GIB, self.pool_bytes / GIB
        left = max(0.0, self.card.memory_gib - weights - cache)
        overhead = min(left, max(0.0, self.overhead_bytes - (self.extra_bytes or 0)) / GIB)
        return MemoryUse(
            card_gib=self.card.memory_gib,
            unclaimed_gib=round(left - overhead, 3),
            weights_gib=round(weights, 3),
            overhead_gib=round(overhead, 3),
            kv_cache_gib=round(cache, 3),
            kv_cache_basis="stated" if self.pool_is_stated else "estimated" if self.extra_bytes is None else "measured",
        )

    @property
    def cache_labels(self) -> dict[str, str]:
        return _cache_labels(self.model, self.flags, self.engine, self.pool)

    def info(self) -> ServerInfo:
        """Of one engine."""
        return ServerInfo(
            model=self.model.name,
            version=self.release.table.version,
            args=mask_arguments(self.flags.arguments()),
            block_size=self.engine.block_size,
            blocks=self.engine.blocks,
            kv_cache_tokens=self.pool.tokens,
            max_model_len=self.engine.max_model_len,
            cache_config=self.cache_labels | {"cache_hit_alignment_tokens": str(self.engine.match_unit)},
            memory=self.memory,
            attention_backend=self.kernel.backend,
            flash_attn_version=self.kernel.flash_version,
            cuda_graphs=self.graphs.mode,
        )


def draft_server(config: ModelConfig, card: Card, flags: Flags, release: Release, extra_bytes: float = 0) -> Server:
    """The server as the flags describe it, not yet checked for whether it would start."""
    flags = with_config_file(flags)
    refuse_unmodelled(flags, release)
    model = shape_model(config, read_settings(with_connector_limits(flags)), card.generation, release)
    settings, drafter = model.settings, make_drafter(model.settings.speculative_config, model)
    refuse_for_model(model, drafter, flags)

    fit_context = settings.max_model_len == FIT_TO_MEMORY
    context = model.default_context if fit_context else settings.max_model_len or model.default_context
    context = min(context, drafter.weights.longest_context or context)
    max_num_seqs, token_budget = _batch_limits(model, card, context)
    kernel = choose_kernel(model, card)
    graphs = plan_graphs(model, drafter, kernel, card.generation, max_num_seqs, token_budget)
    in_flight_tokens = token_budget * model.settings.steps_in_flight(drafter.kind)

    stages = pipeline_stages(model, drafter)
    layouts = lay_out_cache(model, drafter, kernel, card.generation, in_flight_tokens, [stage.span for stage in stages])
    by_stage = []
    for stage, layout in zip(stages, layouts, strict=True):
        budget = Overhead(stage, card, graphs, max_num_seqs, token_budget, layout).budget()
        room = (settings.kv_cache_memory_bytes or max(0, budget.free + extra_bytes)) // max(1, layout.block_bytes)
        by_stage.append((int(room), budget, layout))
    room, budget, layout = min(by_stage, key=lambda each: (each[0], each[1].free))  # the tightest sets the pool
    blocks = settings.num_gpu_blocks_override or room
    first_blocks = int(max(0, budget.free + extra_bytes + budget.given_up) // max(1, layout.block_bytes))
    if fit_context:
        context = min(context, layout.longest_context(blocks)) or context

    engine = _configure_engine(model, drafter, card, flags, layout, blocks, context, max_num_seqs, token_budget)
    return Server(
        model=model,
        card=card,
        flags=flags,
        drafter=drafter,
        kernel=kernel,
        graphs=graphs,
        layout=layout,
        engine=engine,
        max_num_seqs=max_num_seqs,
        weight_bytes=budget.weights,
        overhead_bytes=budget.overhead,
        free_bytes=budget.free + extra_bytes,
        capture_blocks=first_blocks if is_extensible(model) else blocks,
        extra_bytes=extra_bytes or None,
    )


def _batch_limits(model: Model, card: Card, context: int) -> tuple[int, int]:
    """--max-num-seqs and --max-num-batched-tokens, whose defaults vLLM picks by the card."""
    settings, seqs, tokens = model.settings, 256, 2048
    # A DGX Spark is small by name from 0.33 on, and before that because NVML does not tell its memory.
    small = card.unified or any(name in card.name.lower() for name in ("a100", "dgx-spark", "gb10"))
    if card.memory_gib >= 160:
        seqs, tokens = 1024, 16384
    elif card.memory_gib >= 70 and not small:
        seqs, tokens = 1024, 8192
    if settings.performance_mode == "throughput":
        seqs, tokens = 2 * seqs, 2 * tokens
    if not settings.enable_chunked_prefill:
        tokens = max(tokens, context)
    if model.keys.use_bidirectional_attention == "vision" and model.takes_images:  # a step must hold a whole video
        tokens = max(tokens, model.family.largest_image)
    tokens = settings.max_num_batched_tokens or min(tokens, (settings.max_num_seqs or seqs) * context)
    return settings.max_num_seqs or min(seqs, tokens), tokens


def _configure_engine(
    model: Model,
    drafter: Drafter,
    card: Card,
    flags: Flags,
    layout: CacheLayout,
    blocks: int,
    context: int,
    max_num_seqs: int,
    token_budget: int,
) -> EngineConfig:
    settings, rules = model.settings, model.release.scheduler
    has_eagle_group = drafter.drops_block or drafter.hash_lookahead > 0
    has_threshold = settings.enable_chunked_prefill or not rules.threshold_needs_chunked_prefill
    groups = layout.groups
    if len(groups) == 1 and has_eagle_group and model.release.sizing.marks_draft_layers:
        groups = (replace(groups[0], holds_drafter=True),)  # which only the offloading connector tells from none
    engine = EngineConfig(
        rules=rules,
        groups=groups,
        blocks=blocks,
        prefix_caching=settings.enable_prefix_caching,
        prefix_match_unit=settings.prefix_match_unit,
        retention_interval=settings.prefix_cache_retention_interval,
        shared_prefix_checkpoint=settings.enable_mamba_shared_prefix_checkpoint
        and (has_eagle_group or not rules.shared_prefix_checkpoint_needs_eagle),
        max_model_len=context,
        max_num_seqs=_most_running(model, drafter, max_num_seqs, token_budget),
        token_budget=min(token_budget, settings.max_num_scheduled_tokens or token_budget),
        in_flight_tokens=layout.in_flight_tokens,
        chunked_prefill=settings.enable_chunked_prefill,
        long_prefill_threshold=settings.long_prefill_token_threshold if has_threshold else 0,
        adaptive_long_prefill=settings.long_prefill_token_threshold_adaptive,
        watermark=settings.watermark,
        reserve_full_prompt=settings.scheduler_reserve_full_isl,
        async_scheduling=model.settings.is_async(drafter.kind),
        async_scheduling_depth=settings.async_scheduling_depth,
        prefill_interval=settings.prefill_schedule_interval if rules.prefill_interval else 1,
        cache_aware_window=settings.cache_aware_admission_window if settings.enable_prefix_caching else 0,
        cache_aware_threshold=settings.cache_aware_admission_threshold,
        max_loads=settings.max_num_inflight_kv_loads,
        max_loads_per_step=settings.max_async_kv_loads_per_step,
        draft_tokens=drafter.tokens,
        drafts_by_batch=tuple(map(drafter.depth_at, range(max_num_seqs + 1))) if drafter.depths else (),
        draft_slots=drafter.budget_tokens,
        lookahead_tokens=drafter.lookahead_tokens,
        block_drop=drafter.drops_block,
        hash_lookahead=drafter.hash_lookahead,
    )
    latent = model.parallelism.pipeline == 1 and all(
        each.attention and each.attention.latent_size for each in model.layer_counts
    )
    cached_layers = sum(bool(each.attention or each.recurrence) for each in model.layers)
    cached_layers += sum(bool(each.attention and not each.attention.borrows_cache) for each in drafter.stack)
    host = host_tier(
        flags,
        engine,
        block_bytes=layout.block_bytes,
        gpus=model.gpus,
        shared_by_gpus=latent,
        link_gb_s=card.host_link_gb_s,
        layers=ceil(cached_layers / model.parallelism.pipeline),
    )
    return replace(engine, host=host)


def _most_running(model: Model, drafter: Drafter, max_num_seqs: int, token_budget: int) -> int:
    """A pass that makes all drafts at once has to fit into the token budget."""
    stated = model.settings.max_num_active_seqs or max_num_seqs
    limited = drafter.kind.drafts_at_once and not drafter.kind.takes_budget
    return min(stated, token_budget // drafter.lookahead_tokens) if limited else stated


def _cache_labels(model: Model, flags: Flags, engine: EngineConfig, pool: KvPool) -> dict[str, str]:
    """Those of `vllm:cache_config_info`, as the release gives them."""
    settings = model.settings
    full = next((group.block_size for group in engine.groups if isinstance(group, FullGroup)), None)
    state = next((group.block_size for group in engine.groups if isinstance(group, StateGroup)), None)
    offload_gib = flags.text("kv-offloading-size")
    defaults = model.release.table.cache_labels
    labels = {
        "_extensible_kv_cache_resolved": True,
        "block_size": engine.block_size,
        "cache_dtype": settings.kv_cache_dtype,
        "effective_attention_block_size": full,
        "enable_extensible_kv_cache": is_extensible(model),
        "enable_mamba_shared_prefix_checkpoint": engine.shared_prefix_checkpoint,
        "enable_prefix_caching": engine.prefix_caching,
        "gpu_memory_utilization": settings.gpu_memory_utilization or defaults["gpu_memory_utilization"],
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
        "replayssm_buffer_len": settings.replayssm_buffer_len,
        "sliding_window": model.common_window,
        "use_replayssm": settings.use_replayssm,
        "user_specified_block_size": settings.block_size is not None,
    }
    return {name: str(labels.get(name, default)) for name, default in defaults.items()}
