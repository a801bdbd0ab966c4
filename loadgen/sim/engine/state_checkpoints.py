"""Where a hybrid model's recurrent state is saved.

Attention can resume after any cached block, but a recurrent layer only from a state, and a state exists only where
a step ended, or where a kernel saved one on its way. So vLLM cuts a prefill at the places that it wants to cache.
"""

from typing import TYPE_CHECKING

from loadgen.sim.engine.config import EngineConfig

if TYPE_CHECKING:
    from loadgen.sim.engine.request import EngineRequest


def last_checkpoint(config: EngineConfig, tokens: int, unit: int) -> int:
    """The last multiple of `unit` at which a later request with these tokens could resume."""
    if config.block_drop:
        return max(tokens // unit - 1, 0) * unit
    return (tokens - 1) // unit * unit


def can_export(config: EngineConfig, alignment: int, start: int, point: int, end: int) -> bool:
    """Whether a chunk can save the state at `point`. That takes a slot between those of its two ends."""
    size, unit = config.block_size, config.hash_unit
    has_slot = (end - 1) // size - (start - 1) // size > 1
    return has_slot and start % unit == 0 and start + unit <= point < end and (point - start) % alignment == 0


def chunk_end(config: EngineConfig, request: "EngineRequest", start: int, end: int) -> int:
    """Where a chunk that could reach `end` really ends. It is left empty if that is not beyond `start`."""
    prefill_end = max(request.prompt_tokens, request.tokens - 1)
    if start >= prefill_end:
        return end
    if end < prefill_end:
        end = _on_a_boundary(config, start, end)
    cuts = [_junction_cut(config, request, start)] if request.junction < end else []
    if end < prefill_end or not _exports(config, start, prefill_end, end):
        cuts += _checkpoint_cuts(config, request, start)
    for cut in cuts:
        if start < cut < end:
            end = cut
    return end


def _on_a_boundary(config: EngineConfig, start: int, end: int) -> int:
    """A chunk that does not finish the prefill ends with a block, unless no step could ever hold a block."""
    aligned = end // config.block_size * config.block_size
    widest = min(config.token_budget, config.long_prefill_threshold or config.token_budget)
    return aligned if aligned > start or config.block_size <= widest else end


def _exports(config: EngineConfig, start: int, prefill_end: int, end: int) -> bool:
    if (alignment := config.export_alignment) is None:
        return False
    return can_export(config, alignment, start, last_checkpoint(config, prefill_end, config.match_unit), end)


def _checkpoint_cuts(config: EngineConfig, request: "EngineRequest", start: int) -> list[int]:
    size = config.block_size
    cuts = [last_block := last_checkpoint(config, request.tokens, size), start + -start % size]
    if config.hits_inside_blocks:
        prompt_tail = last_checkpoint(config, request.prompt_tokens, config.match_unit)
        cuts += [prompt_tail] * (prompt_tail > last_block)
    return cuts


def _junction_cut(config: EngineConfig, request: "EngineRequest", start: int) -> int:
    """Others share the prompt up to the junction, so a state there will serve the next of them."""
    if _exact_junctions(config) and request.junction <= request.prompt_tokens:
        return request.junction
    return request.junction - (request.junction - start) % config.block_size


def _exact_junctions(config: EngineConfig) -> bool:
    return config.shared_prefix_checkpoint and config.block_drop and config.hits_inside_blocks


def is_exact_junction(config: EngineConfig, request: "EngineRequest", tokens: int) -> bool:
    """Whether the state after so many tokens is cached, even in mid-block, because others share them."""
    return (
        tokens == request.junction and request.computed < tokens <= request.prompt_tokens and _exact_junctions(config)
    )
