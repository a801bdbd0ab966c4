"""From a model, a card and flags to the server that vLLM would start, or the reason why it would not."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from loadgen.core.errors import InputError
from loadgen.core.records import ServerInfo
from loadgen.core.secrets import mask_arguments
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.kv_pool import KvPool
from loadgen.core.vllm.server_settings import FIT_TO_MEMORY, ServerSettings, read_settings, with_config_file
from loadgen.sim.engine.config import EngineConfig
from loadgen.sim.sizing.cards import Card
from loadgen.sim.sizing.drafter import Drafter, make_drafter
from loadgen.sim.sizing.graphs import Graphs, plan_graphs
from loadgen.sim.sizing.memory import GIB, CacheLayout, lay_out_cache, overhead_bytes, weight_bytes
from loadgen.sim.sizing.model import RECURRENT, Model, model_warnings, shape_model
from loadgen.sim.sizing.model_config import ModelConfig
from loadgen.sim.sizing.unmodelled import flag_warnings, refuse_unmodelled

VLLM_VERSION = "0.32.0"


class WouldNotStartError(InputError):
    """The flags are well formed, and vLLM would refuse them for this model and card."""

    def __init__(self, message: str, longest_context: int | None = None) -> None:
        super().__init__(message)
        self.longest_context = longest_context  # where a shorter --max-model-len is the cure


@dataclass(frozen=True, kw_only=True)
class Server:
    model: Model
    card: Card
    flags: Flags
    drafter: Drafter
    graphs: Graphs
    layout: CacheLayout
    engine: EngineConfig
    max_num_seqs: int
    free_bytes: float  # on each GPU, for the KV cache, whatever the flags then give to it
    warnings: tuple[str, ...] = ()

    @property
    def pool(self) -> KvPool:
        return self.layout.pool(self.engine.blocks, self.engine.max_model_len)

    @property
    def pool_is_stated(self) -> bool:
        """Whether the flags fix the pool's size, so that nothing about it is estimated."""
        return bool(self.model.settings.num_gpu_blocks_override or self.model.settings.kv_cache_memory_bytes)

    def info(self) -> ServerInfo:
        return ServerInfo(
            model=self.model.name,
            version=VLLM_VERSION,
            args=mask_arguments(self.flags.arguments()),
            block_size=self.engine.block_size,
            blocks=self.engine.blocks,
            kv_cache_tokens=self.pool.tokens,
            max_model_len=self.engine.max_model_len,
        )


def size_server(model: ModelConfig, card: Card, flags: Flags, *, extra_bytes: float | None = None) -> Server:
    """Raises `WouldNotStartError` where vLLM would not start, and `InputError` for what is not modelled.

    `extra_bytes` corrects the estimate of the free memory, where a measured server showed how far off it is.
    """
    server = draft_server(model, card, flags, extra_bytes or 0)
    if broken := list(_broken_rules(server)):
        raise WouldNotStartError(f"vLLM would not start: {'; '.join(broken)}.")
    _check_memory(server)
    warnings = (
        *flag_warnings(server.flags),
        *model_warnings(server.model, server.engine.max_model_len),
        *_sizing_warnings(server, measured=extra_bytes is not None),
    )
    return replace(server, warnings=warnings)


def draft_server(config: ModelConfig, card: Card, flags: Flags, extra_bytes: float = 0) -> Server:
    """The server as the flags describe it, not yet checked for whether it would start."""
    flags = with_config_file(flags)
    refuse_unmodelled(flags)
    settings = read_settings(flags)
    model = shape_model(config, settings)
    drafter = make_drafter(settings.speculative_config, model)
    layout = lay_out_cache(model, drafter)

    fit_context = settings.max_model_len == FIT_TO_MEMORY
    context = model.default_context if fit_context else settings.max_model_len or model.default_context
    max_num_seqs, token_budget = _batch_limits(settings, card, context)
    graphs = plan_graphs(settings, max_num_seqs, token_budget, drafter.tokens)

    taken = weight_bytes(model, drafter) + overhead_bytes(model, drafter, graphs, max_num_seqs, token_budget)
    free_bytes = card.memory_gib * GIB * settings.gpu_memory_utilization - taken + extra_bytes
    pool_bytes = settings.kv_cache_memory_bytes or max(0, free_bytes)
    blocks = settings.num_gpu_blocks_override or int(pool_bytes // layout.block_bytes)
    if fit_context:
        context = min(context, layout.longest_context(blocks)) or context

    engine = EngineConfig(
        block_size=layout.block_size,
        blocks=blocks,
        attention_groups=layout.attention_groups,
        state_groups=layout.state_groups,
        states_first=model.layer_kinds[0] == RECURRENT,
        prefix_caching=settings.enable_prefix_caching,
        prefix_match_unit=settings.prefix_match_unit,
        retention_interval=settings.prefix_cache_retention_interval,
        shared_prefix_checkpoint=settings.enable_mamba_shared_prefix_checkpoint,
        max_model_len=context,
        max_num_seqs=settings.max_num_active_seqs or max_num_seqs,
        token_budget=min(token_budget, settings.max_num_scheduled_tokens or token_budget),
        chunked_prefill=settings.enable_chunked_prefill,
        long_prefill_threshold=settings.long_prefill_token_threshold,
        adaptive_long_prefill=settings.long_prefill_token_threshold_adaptive,
        watermark=settings.watermark,
        reserve_full_prompt=settings.scheduler_reserve_full_isl,
        async_scheduling=settings.async_scheduling is not False and drafter.method != "ngram",
        draft_tokens=drafter.tokens,
        lookahead_tokens=drafter.tokens if drafter.layers else 0,
        block_drop=drafter.drops_block,
    )
    return Server(
        model=model,
        card=card,
        flags=flags,
        drafter=drafter,
        graphs=graphs,
        layout=layout,
        engine=engine,
        max_num_seqs=max_num_seqs,
        free_bytes=free_bytes,
    )


def _batch_limits(settings: ServerSettings, card: Card, context: int) -> tuple[int, int]:
    """--max-num-seqs and --max-num-batched-tokens, whose defaults vLLM picks by the card."""
    seqs, tokens = 256, 2048
    if card.memory_gib >= 160:
        seqs, tokens = 1024, 16384
    elif card.memory_gib >= 70 and "a100" not in card.name.lower():
        seqs, tokens = 1024, 8192
    if settings.performance_mode == "throughput":
        seqs, tokens = 2 * seqs, 2 * tokens
    if not settings.enable_chunked_prefill:
        tokens = max(tokens, context)
    tokens = settings.max_num_batched_tokens or min(tokens, (settings.max_num_seqs or seqs) * context)
    return settings.max_num_seqs or min(seqs, tokens), tokens


def _broken_rules(server: Server) -> Iterator[str]:
    model, engine, settings = server.model, server.engine, server.model.settings
    budget = settings.max_num_batched_tokens or engine.token_budget
    heads = (model.keys.num_attention_heads, model.keys.linear_num_key_heads, max(model.kv_heads, model.gpus))
    if engine.max_model_len > model.longest_context:
        yield (
            f"--max-model-len may be at most the model's own {model.longest_context:,}, unless --hf-overrides raises "
            "max_position_embeddings"
        )
    if any(count % model.gpus for count in heads):
        yield f"--tensor-parallel-size must divide the model's {heads[0]} attention heads, and its KV and state heads"
    if not engine.max_num_seqs <= server.max_num_seqs <= budget:
        yield "--max-num-seqs must lie between --max-num-active-seqs and --max-num-batched-tokens"
    if not engine.chunked_prefill and budget < engine.max_model_len:
        yield "--no-enable-chunked-prefill needs --max-num-batched-tokens of at least --max-model-len"
    if engine.long_prefill_threshold > engine.max_model_len:
        yield "--long-prefill-token-threshold may be at most --max-model-len"
    if settings.async_scheduling and not engine.async_scheduling:
        yield "--async-scheduling does not work with ngram, only with ngram_gpu"
    if engine.state_groups and engine.prefix_caching:
        yield from _broken_hybrid_rules(engine)
    elif engine.retention_interval and not engine.state_groups and not model.keys.sliding_window:
        yield "--prefix-cache-retention-interval is for models with recurrent or sliding-window layers"


def _broken_hybrid_rules(engine: EngineConfig) -> Iterator[str]:
    if not engine.chunked_prefill:
        yield "a hybrid model's prefix cache needs --enable-chunked-prefill"
    if engine.block_size % (engine.prefix_match_unit or 1):
        yield f"--prefix-match-unit must divide the block size, {engine.block_size}"
    if (engine.retention_interval or 0) % engine.block_size:
        yield f"--prefix-cache-retention-interval must be a multiple of the block size, {engine.block_size}"


def _check_memory(server: Server) -> None:
    engine, layout, card = server.engine, server.layout, server.card
    weights_gib = weight_bytes(server.model, server.drafter) / GIB
    if weights_gib >= card.memory_gib or (server.free_bytes <= 0 and not server.pool_is_stated):
        raise WouldNotStartError(
            f"vLLM would not start: {server.model.name} takes {weights_gib:.1f} GiB a GPU for weights, which leaves no "
            f"KV cache on {card.name} ({card.memory_gib:g} GiB). Use a quantised model, a larger card, "
            "--tensor-parallel-size or a higher --gpu-memory-utilization."
        )
    faults, longest = [], None
    if (needed := layout.blocks_for(engine.max_model_len)) > engine.blocks - 1:
        longest = layout.longest_context(engine.blocks) or None
        cure = f"A context of {longest:,} fits: set --max-model-len {longest}" if longest else "No context fits"
        faults.append(
            f"One request of {engine.max_model_len:,} tokens needs {needed:,} blocks, and the KV cache has "
            f"{max(0, engine.blocks - 1):,} to give. {cure}."
        )
    if engine.state_groups and server.graphs.whole_decodes and 0 < engine.blocks < server.max_num_seqs:
        faults.append(
            f"A hybrid model's CUDA graphs need a block for each of {server.max_num_seqs} sequences: "
            f"set --max-num-seqs to {engine.blocks} or less, such as {min(16, engine.blocks)}."
        )
    if faults:
        raise WouldNotStartError(" ".join([f"vLLM would not start on {card.name}.", *faults]), longest)


def _sizing_warnings(server: Server, measured: bool) -> Iterator[str]:
    pool_gib = server.engine.blocks * server.layout.block_bytes / GIB
    unclaimed_gib = server.card.memory_gib * (1 - server.model.settings.gpu_memory_utilization)
    if server.pool_is_stated and pool_gib > server.free_bytes / GIB + unclaimed_gib:
        yield f"A KV cache of {pool_gib:.1f} GiB is more than {server.card.name} has left: it would run out of memory."
    if not server.pool_is_stated and not measured:
        yield (
            f"The KV cache's {pool_gib:.1f} GiB is an estimate. To make it exact, pass the `Available KV cache memory` "
            "from vLLM's log as --kv-cache-memory-bytes."
        )
    if server.drafter.method in ("eagle", "eagle3"):
        yield "The EAGLE head is taken to be one unquantised layer of the model's own shape."
    if server.model.gpus > 1:
        yield "The time that tensor parallelism spends between GPUs is estimated, and was never checked on real cards."
