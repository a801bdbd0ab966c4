"""Where a hybrid model's recurrent state is saved.

Attention can resume after any cached block, but a recurrent layer only from a state, and a state exists only where
a step ended, or where a kernel saved one on its way. So vLLM cuts a prefill at the places that it wants to cache.
"""

from loadgen.sim.engine.config import EngineConfig
from loadgen.sim.engine.request import EngineRequest


def last_checkpoint(config: EngineConfig, tokens: int, unit: int) -> int:
    """The last multiple of `unit` at which a later request with these tokens could resume."""
    if config.block_drop:
        return max(tokens // unit - 1, 0) * unit
    return (tokens - 1) // unit * unit


def _prefill_end(request: EngineRequest) -> int:
    """After a preemption the output so far is computed again too."""
    return request.num_tokens - 1 if request.num_tokens > request.prompt_tokens else request.prompt_tokens


def is_prefill(config: EngineConfig, request: EngineRequest, start: int) -> bool:
    """A step that has one token left to compute is run as a decode."""
    if config.rules.exports_to_own_block:
        return start + 1 < request.num_tokens
    return start + 1 < _prefill_end(request)


def _can_export(config: EngineConfig, start: int, point: int, end: int) -> bool:
    """Whether a chunk can save the state at `point`. Without a block of its own, that takes a slot before its last."""
    size, unit, alignment, rules = config.block_size, config.hash_unit, config.export_alignment, config.rules
    if alignment is None or start % unit or not start + unit <= point < end or (point - start) % alignment:
        return False
    first_slot = start // size if rules.exports_into_resumed_slot else (start - 1) // size + 1
    return rules.exports_to_own_block or first_slot < (end - 1) // size


def export_point(config: EngineConfig, request: EngineRequest, start: int, end: int) -> int:
    """The position whose state a chunk saves on its way, or 0."""
    if start >= request.num_tokens:
        return 0
    if not config.rules.exports_to_own_block:
        point = last_checkpoint(config, end, config.match_unit)
        is_wanted = config.retention_interval != 0 or end >= _prefill_end(request)
        return point if is_wanted and _can_export(config, start, point, end) else 0
    if not is_prefill(config, request, start):
        return 0
    points = [last_checkpoint(config, request.prompt_tokens, config.match_unit)]
    if config.retention_interval is None:
        points.append(last_checkpoint(config, end, config.block_size))
    return max([point if _can_export(config, start, point, end) else 0 for point in points])


def block_aligned_split(config: EngineConfig, request: EngineRequest, start: int, end: int) -> int:
    """Where a chunk that could reach `end` really ends. It is left empty if that is not beyond `start`."""
    prefill_end = _prefill_end(request)
    if start >= prefill_end:
        return end
    if end < prefill_end:
        end = _on_a_boundary(config, start, end)
    cuts = [_junction_cut(config, request, start)] if request.shared_prefix_boundary < end else []
    may_export = end >= prefill_end and config.export_alignment is not None
    if not (may_export and _can_export(config, start, _wanted_export(config, request, start), end)):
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


def _wanted_export(config: EngineConfig, request: EngineRequest, start: int) -> int:
    """If a prefill's last chunk can save the state here, it need not be cut."""
    if not config.rules.exports_to_own_block:
        return last_checkpoint(config, _prefill_end(request), config.match_unit)
    point = last_checkpoint(config, request.prompt_tokens, config.match_unit)
    return point if point > start else last_checkpoint(config, request.num_tokens, config.block_size)


def _checkpoint_cuts(config: EngineConfig, request: EngineRequest, start: int) -> list[int]:
    size = config.block_size
    cuts = [last_block := last_checkpoint(config, request.num_tokens, size), start + -start % size]
    if config.hits_inside_blocks:
        prompt_tail = last_checkpoint(config, request.prompt_tokens, config.match_unit)
        cuts += [prompt_tail] * (prompt_tail > last_block)
    return cuts


def _junction_cut(config: EngineConfig, request: EngineRequest, start: int) -> int:
    """Others share the prompt up to the junction, so a state there will serve the next of them."""
    if _exact_junctions(config) and request.shared_prefix_boundary <= request.prompt_tokens:
        return request.shared_prefix_boundary
    origin = start if config.rules.junction_cut_from_chunk_start else 0
    return request.shared_prefix_boundary - (request.shared_prefix_boundary - origin) % config.block_size


def _exact_junctions(config: EngineConfig) -> bool:
    return config.shared_prefix_checkpoint and config.hits_inside_blocks


def is_exact_junction(config: EngineConfig, request: EngineRequest, tokens: int) -> bool:
    """Whether the state after so many tokens is cached, even in mid-block, because others share them."""
    return (
        tokens == request.shared_prefix_boundary
        and request.num_computed_tokens < tokens <= request.prompt_tokens
        and _exact_junctions(config)
    )
