"""Whether vLLM would start a server; if not, why, and the least change with which it would."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from loadgen.core.errors import InputError
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.releases.release import Release
from loadgen.core.warnings import Caveat, Kind
from loadgen.sim.sizing.cards import Card
from loadgen.sim.sizing.families import family_of
from loadgen.sim.sizing.flag_rules import broken_rules
from loadgen.sim.sizing.memory import GIB
from loadgen.sim.sizing.model_config import ModelConfig
from loadgen.sim.sizing.offload import offload_warnings
from loadgen.sim.sizing.server import Server, WouldNotStartError, draft_server
from loadgen.sim.sizing.unmodelled import flag_warnings

_USUAL_SEQUENCES = 16
_HIGHEST_UTILIZATION = 0.95  # that leaves room for the driver and for what vLLM's own measurement misses
# How much more memory than estimated a real server may have (assumed). The compiler's part differs from start to start.
_DOUBT_BYTES, _DOUBT_WITH_COMPILER_BYTES = GIB, 3 * GIB
_SPLITS = [(2, 1), (4, 1), (8, 1), (16, 1), (8, 2), (8, 4)]  # tensor and pipeline parallelism
_UNIFIED_UTILIZATION = 0.85  # that vLLM's recipes give a DGX Spark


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
    if fault := _memory_fault(server):
        cure = _nearest_cure(
            server, lambda more: draft_server(config, card, server.flags.override(more), release, extra_bytes or 0)
        )
        lacking = _doubtful_shortfall(server) if allow_doubt else None
        if not lacking or _memory_fault(least := draft_server(config, card, flags, release, lacking)):
            raise WouldNotStartError(f"vLLM would not start on {card.name}: {fault} {cure}", _fitting_context(server))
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
        yield Caveat(
            Kind.MAY_NOT_START,
            f"The host shares the memory of {server.card.name}, and is taken to run nothing else. If it does, "
            f"{outcome}.",
            f"--gpu-memory-utilization {_UNIFIED_UTILIZATION} leaves it room.",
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
        yield Caveat(
            Kind.ASSUMED,
            f"The {method.label} head's config was not found, so its shape is assumed: {shape}.",
            "Give --speculative-config its folder or Hugging Face id as model.",
        )
    if not method.fills_up:
        yield Caveat(
            Kind.NOT_MODELLED,
            f"In {model.release}, {method.label} verifies only the drafts that it finds. It is simulated with all "
            f"{server.drafter.tokens} in every step, which understates its gain in large batches.",
        )
    if family_of(model.keys.model_type) is None:
        yield Caveat(
            Kind.ASSUMED, f"The model type {model.keys.model_type or '(none)'} is not known, and is sized as Llama is."
        )


def _memory_fault(server: Server) -> str | None:
    card, engine, settings = server.card, server.engine, server.model.settings
    weights, cache = server.weight_bytes / GIB, server.pool_bytes / GIB
    room = card.memory_gib + max(0, server.extra_bytes or 0) / GIB - weights
    about = "" if server.pool_is_stated else "an estimated "
    if room <= 0 or (server.free_bytes <= 0 and not server.pool_is_stated):
        return (
            f"memory is short. Of each card's {card.memory_gib:g} GiB, vLLM may use "
            f"{card.memory_gib * server.utilization:.1f}. The weights of {server.model.name} take "
            f"{weights:.1f} and the overhead about {server.overhead_bytes / GIB:.1f}, which leaves no KV cache."
        )
    if server.pool_is_stated and cache > room:
        flag = "--num-gpu-blocks-override" if settings.num_gpu_blocks_override else "--kv-cache-memory-bytes"
        return (
            f"memory is short. {flag} asks for a KV cache of {cache:,.1f} GiB, and the card's {card.memory_gib:g} GiB "
            f"have only {room:.1f} left beside the weights."
        )
    if (needed := server.layout.blocks_for(engine.max_model_len)) >= engine.blocks:
        return (
            f"memory is short. One request of {engine.max_model_len:,} tokens needs {needed:,} blocks "
            f"({needed * server.layout.block_bytes / GIB:.2f} GiB), and the KV cache ({about}{cache:.2f} GiB) has "
            f"{max(0, engine.blocks - 1):,} to give."
        )
    if _has_too_many_sequences(server):
        return (
            f"memory is short. A hybrid model's CUDA graphs need a block for each of {server.max_num_seqs} sequences, "
            f"and the KV cache has {server.capture_blocks}."
        )
    return None


def _doubtful_shortfall(server: Server) -> float | None:
    """The bytes that the server lacks to start, if the estimate of its overhead may be off by so much."""
    if server.pool_is_stated or server.extra_bytes is not None:
        return None
    block_bytes = server.layout.block_bytes
    for_context = (server.layout.blocks_for(server.engine.max_model_len) + 1.5) * block_bytes - server.free_bytes
    for_graphs = (server.max_num_seqs - server.capture_blocks) * block_bytes * _has_too_many_sequences(server)
    lacking = max(for_context, for_graphs)
    doubt = _DOUBT_WITH_COMPILER_BYTES if server.release.sizing.compiler_in_peak else _DOUBT_BYTES
    return lacking if lacking <= min(doubt, server.overhead_bytes) else None


def _fitting_context(server: Server) -> int | None:
    """The longest that the cache holds, if that is less than --max-model-len."""
    longest = server.layout.longest_context(server.engine.blocks)
    return longest if 0 < longest < server.engine.max_model_len else None


def _nearest_cure(server: Server, with_flags: Callable[[str], Server]) -> str:
    """Each cure is tried before it is named."""
    for flags in _changes(server):
        try:
            changed = with_flags(flags)
            more = list(_fitting_flags(changed, with_flags, flags))
            flags = " ".join([flags, *more]).strip()
            changed = with_flags(flags)
        except InputError:
            continue
        rules = broken_rules(changed.model, changed.drafter, changed.engine, changed.max_num_seqs, changed.card)
        if not (_memory_fault(changed) or any(rules)):
            cards = f", on {changed.model.gpus} cards" if changed.model.gpus != server.model.gpus else ""
            return f"It starts with {flags}{cards}."
    return "Use a quantised model or a larger card." if not server.pool_is_stated else "Leave the cache's size to vLLM."


def _changes(server: Server) -> Iterator[str]:
    """From the least to the most."""
    yield ""
    settings, free = server.model.settings, int(server.free_bytes)
    if server.pool_is_stated and free > 0:
        blocks = free // server.layout.block_bytes
        stated_in_blocks = settings.num_gpu_blocks_override
        yield f"--num-gpu-blocks-override {blocks}" if stated_in_blocks else f"--kv-cache-memory-bytes {free}"
    highest = 1 if server.sized_after_warm_up else _HIGHEST_UTILIZATION
    if not server.pool_is_stated and server.utilization < highest:
        yield f"--gpu-memory-utilization {highest}"
    if server.sized_after_warm_up and server.max_num_seqs > _USUAL_SEQUENCES:  # its graphs and buffers shrink
        yield f"--max-num-seqs {_USUAL_SEQUENCES}"
    if server.model.takes_images:
        yield "--language-model-only"
    for tensor, pipeline in _SPLITS:
        if tensor * pipeline > server.model.gpus:
            yield f"--tensor-parallel-size {tensor}" + f" --pipeline-parallel-size {pipeline}" * (pipeline > 1)


def _fitting_flags(server: Server, with_flags: Callable[[str], Server], flags: str) -> Iterator[str]:
    """Fewer sequences come first, as that frees memory."""
    if _has_too_many_sequences(server):
        yield (fewer := f"--max-num-seqs {min(_USUAL_SEQUENCES, server.capture_blocks)}")
        server = with_flags(f"{flags} {fewer}")
    if longest := _fitting_context(server):
        yield f"--max-model-len {longest}"


def _has_too_many_sequences(server: Server) -> bool:
    hybrid_graphs = server.layout.state_groups > 0 and server.graphs.whole_decodes
    return hybrid_graphs and 0 < server.capture_blocks < server.max_num_seqs
