"""From a model, a card and flags to the server that vLLM would start, or the reason why it would not."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from loadgen.core.errors import InputError
from loadgen.core.records import MemoryUse, ServerInfo
from loadgen.core.secrets import mask_arguments
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.kv_pool import KvPool
from loadgen.core.vllm.releases.release import Release
from loadgen.core.vllm.server_settings import FIT_TO_MEMORY, read_settings, with_config_file
from loadgen.core.warnings import Caveat, Kind
from loadgen.sim.engine.config import EngineConfig
from loadgen.sim.sizing.attention_kernel import AttentionKernel, choose_kernel
from loadgen.sim.sizing.budget import Overhead, is_extensible, utilization
from loadgen.sim.sizing.cache_labels import cache_labels
from loadgen.sim.sizing.cache_layout import CacheLayout, lay_out_cache
from loadgen.sim.sizing.cards import Card
from loadgen.sim.sizing.drafter import Drafter, make_drafter
from loadgen.sim.sizing.engine_config import configure_engine
from loadgen.sim.sizing.families import family_of
from loadgen.sim.sizing.flag_rules import broken_rules
from loadgen.sim.sizing.graphs import Graphs, plan_graphs
from loadgen.sim.sizing.memory import GIB, pipeline_stages
from loadgen.sim.sizing.model import Model, shape_model
from loadgen.sim.sizing.model_config import ModelConfig
from loadgen.sim.sizing.offload import offload_warnings, with_connector_limits
from loadgen.sim.sizing.shortage import doubtful_shortfall, fitting_context, memory_fault, nearest_cure
from loadgen.sim.sizing.unmodelled import flag_warnings, refuse_for_model, refuse_unmodelled

Shortage = Literal["memory", "context limit", "flags"]

_UNIFIED_UTILIZATION = 0.85  # that vLLM's recipes give a DGX Spark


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
        return cache_labels(self.model, self.flags, self.engine, self.pool)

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


def size_server(
    config: ModelConfig,
    card: Card,
    flags: Flags,
    release: Release,
    *,
    extra_bytes: float | None = None,
    allow_doubt: bool = False,
) -> Server:
    """Raises `WouldNotStartError` where vLLM would not start, and `InputError` for what is not modelled.

    `extra_bytes` corrects the estimate of the free memory, where a measured server showed how far off it is.
    With `allow_doubt`, a server that is short by less than that estimate may be off gets the least cache with which it
    starts, and a warning.
    """
    server = replace(draft_server(config, card, flags, release, extra_bytes or 0), extra_bytes=extra_bytes)
    model, wanted = server.model, server.engine.max_model_len
    if wanted > model.longest_context and not model.settings.environment.allow_long_max_model_len:
        raise WouldNotStartError(
            f"vLLM would not start on any card: --max-model-len is {wanted:,}, and may be at most the model's own "
            f"{model.longest_context:,}. Set --max-model-len {model.longest_context}, or raise the model's "
            "max_position_embeddings with --hf-overrides.",
            model.longest_context,
            "context limit",
        )
    rules = broken_rules(model, server.drafter, server.engine, server.max_num_seqs, card)
    if broken := [*rules, *filter(None, [server.kernel.fault])]:
        raise WouldNotStartError(f"vLLM would not start: {'; '.join(broken)}.", short="flags")
    doubts = []
    if fault := memory_fault(server):
        cure = nearest_cure(
            server, lambda more: draft_server(config, card, server.flags.override(more), release, extra_bytes or 0)
        )
        lacking = doubtful_shortfall(server) if allow_doubt else None
        if not lacking or memory_fault(least := draft_server(config, card, flags, release, lacking)):
            raise WouldNotStartError(f"vLLM would not start on {card.name}: {fault} {cure}", fitting_context(server))
        server = replace(least, overhead_bytes=least.overhead_bytes - lacking, extra_bytes=None)
        doubts.append(
            Caveat(
                Kind.MAY_NOT_START,
                f"vLLM will probably not start on {card.name}: {fault} The estimate may be off by the "
                f"{lacking / GIB:.2f} GiB that are missing, so these figures are for the least cache with which it "
                "would.",
                cure,
            )
        )
    warnings = *doubts, *flag_warnings(server.flags), *offload_warnings(server.flags), *_assumptions(server)
    return replace(server, warnings=warnings)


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
    layouts = lay_out_cache(model, drafter, card.generation, in_flight_tokens, [stage.span for stage in stages])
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

    engine = configure_engine(model, drafter, card, flags, layout, blocks, context, max_num_seqs, token_budget)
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


def _assumptions(server: Server) -> Iterator[Caveat]:
    model, pool_gib = server.model, server.pool_bytes / GIB
    unclaimed_gib = server.card.memory_gib * (1 - server.utilization)
    if server.pool_is_stated and pool_gib > server.free_bytes / GIB + unclaimed_gib:
        yield Caveat(
            Kind.MAY_NOT_START,
            f"A KV cache of {pool_gib:.1f} GiB leaves less than the estimated overhead: vLLM may run out of memory.",
        )
    is_estimated = not server.pool_is_stated and server.extra_bytes is None
    if is_estimated and server.card.unified and server.utilization > _UNIFIED_UTILIZATION:
        outcome = "the cache is smaller" if server.sized_after_warm_up else "vLLM may not start"
        yield (
            Caveat(
                Kind.MAY_NOT_START,
                f"The host shares the memory of {server.card.name}, and is taken to run nothing else. If it does, "
                f"{outcome}.",
                f"--gpu-memory-utilization {_UNIFIED_UTILIZATION} leaves it room.",
            )
        )
    if model.settings.cache_aware_admission_window and not server.engine.prefix_caching:
        yield Caveat(Kind.UNUSED_SETTING, "--cache-aware-admission-window does nothing without prefix caching.")
    microbatch = "pp-microbatch-min-tokens"
    if model.parallelism.pipeline > 1 and model.release.takes(microbatch) and server.flags.text(microbatch) != "0":
        yield Caveat(
            Kind.NOT_MODELLED,
            f"{model.release} cuts prefills to fill a pipeline's stages. It is simulated as with --{microbatch} 0.",
        )
    method = server.drafter.kind
    if shape := server.drafter.weights.assumed:
        yield (
            Caveat(
                Kind.ASSUMED,
                f"The {method.label} head's config was not found, so its shape is assumed: {shape}.",
                "Give --speculative-config its folder or Hugging Face id as model.",
            )
        )
    if not method.fills_up:
        yield (
            Caveat(
                Kind.NOT_MODELLED,
                f"In {model.release}, {method.label} verifies only the drafts that it finds. It is simulated with all "
                f"{server.drafter.tokens} in every step, which understates its gain in large batches.",
            )
        )
    if family_of(model.keys.model_type) is None:
        yield Caveat(
            Kind.ASSUMED, f"The model type {model.keys.model_type or '(none)'} is not known, and is sized as Llama is."
        )
