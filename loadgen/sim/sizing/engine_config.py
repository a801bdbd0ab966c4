"""What the scheduler is told of a server, once its cache is sized."""

from dataclasses import replace
from math import ceil

from loadgen.core.vllm.flags import Flags
from loadgen.sim.engine.config import EngineConfig
from loadgen.sim.sizing.cache_layout import CacheLayout
from loadgen.sim.sizing.cards import Card
from loadgen.sim.sizing.drafter import Drafter
from loadgen.sim.sizing.model import Model
from loadgen.sim.sizing.offload import host_tier


def configure_engine(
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
