"""Where a hybrid model's recurrent state is saved.

Attention can resume after any cached block, but a recurrent layer only from a state, and a state exists only where
a step ended. So vLLM cuts a prefill at the places that it wants to cache, and caches nothing elsewhere.
"""

from loadgen.sim.engine.config import EngineConfig
from loadgen.sim.engine.request import EngineRequest


def match_unit(config: EngineConfig) -> int:
    """The grain of cache hits, in tokens."""
    return (config.state_groups and config.prefix_match_unit) or config.block_size


def last_checkpoint(config: EngineConfig, tokens: int, unit: int) -> int:
    """The last multiple of `unit` at which a later request with these tokens could resume."""
    if config.block_drop:
        return max(tokens // unit - 1, 0) * unit
    return (tokens - 1) // unit * unit


def chunk_end(config: EngineConfig, request: EngineRequest, start: int, end: int) -> int:
    """Where a chunk that could reach `end` really ends. It is left empty if that is not beyond `start`."""
    prefill_end = max(request.prompt_tokens, request.tokens - 1)
    if start >= prefill_end:
        return end
    if end < prefill_end:
        end = _on_a_boundary(config, start, end)
    return min((cut for cut in _cuts(config, request, start) if start < cut < end), default=end)


def _on_a_boundary(config: EngineConfig, start: int, end: int) -> int:
    """A chunk that does not finish the prefill ends with a block, unless no step could ever hold a block."""
    aligned = end // config.block_size * config.block_size
    widest = min(config.token_budget, config.long_prefill_threshold or config.token_budget)
    return aligned if aligned > start or config.block_size <= widest else end


def _cuts(config: EngineConfig, request: EngineRequest, start: int) -> list[int]:
    size = config.block_size
    last_block = last_checkpoint(config, request.tokens, size)
    cuts = [last_block, _junction_cut(config, request, start)]
    if start % size:
        cuts.append(start - start % size + size)
    if (prompt_tail := last_checkpoint(config, request.prompt_tokens, match_unit(config))) > last_block:
        cuts.append(prompt_tail)
    return cuts


def _junction_cut(config: EngineConfig, request: EngineRequest, start: int) -> int:
    """Others share the prompt up to the junction, so a state there will serve the next of them."""
    if _exact_junctions(config) and request.junction <= request.prompt_tokens:
        return request.junction
    return request.junction - (request.junction - start) % config.block_size


def _exact_junctions(config: EngineConfig) -> bool:
    return config.shared_prefix_checkpoint and config.block_drop and match_unit(config) < config.block_size


def keeps_state(config: EngineConfig, request: EngineRequest, blocks: int) -> bool:
    """Whether the state after so many whole blocks is cached, if there is one."""
    size, interval, prompt = config.block_size, config.retention_interval, request.prompt_tokens
    if interval is None or (interval and blocks * size % interval == 0):
        return True
    resent, extended = (prompt - 1) // size, prompt // size
    wanted = (resent - 1, extended - 1) if config.block_drop else (resent,)
    return blocks in wanted or blocks == request.junction // size


def is_prompt_checkpoint(config: EngineConfig, request: EngineRequest, tokens: int) -> bool:
    """Whether the state after so many tokens is cached even in mid-block."""
    if tokens == last_checkpoint(config, request.prompt_tokens, match_unit(config)):
        return True
    return (
        tokens == request.junction and request.computed < tokens <= request.prompt_tokens and _exact_junctions(config)
    )
