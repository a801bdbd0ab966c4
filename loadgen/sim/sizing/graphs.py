"""Which steps vLLM replays from a CUDA graph, and which the host launches kernel by kernel."""

from dataclasses import dataclass

from loadgen.core.errors import InputError, suggest
from loadgen.core.vllm.server_settings import ServerSettings

# Whether there are whole graphs for steps that only decode, and graphs of any kind for the other steps.
_MODES = {
    "NONE": (False, False),
    "PIECEWISE": (False, True),
    "FULL": (True, True),
    "FULL_DECODE_ONLY": (True, False),
    "FULL_AND_PIECEWISE": (True, True),
}


@dataclass(frozen=True)
class Graphs:
    sizes: tuple[int, ...] = ()  # in tokens; a step is padded to the next one, and a larger step has no graph
    whole_decodes: bool = False
    piecewise: bool = False
    compiled: bool = False  # torch.compile has fused the small kernels between the matrices


def plan_graphs(settings: ServerSettings, max_num_seqs: int, token_budget: int, draft_tokens: int, most: int) -> Graphs:
    """`most` is the largest graph that vLLM captures by default, for this card and model."""
    if settings.enforce_eager:
        return Graphs()
    config, level = settings.compilation_config, settings.optimization_level
    compiled = level > 0 if config.mode is None else str(config.mode).upper() not in ("0", "NONE")
    if config.cudagraph_mode is None:
        whole_decodes, piecewise = level >= 2, level >= 1 and compiled
    else:
        whole_decodes, piecewise = _named_mode(config.cudagraph_mode)
    if not whole_decodes and not piecewise:
        return Graphs(compiled=compiled)
    given = settings.max_cudagraph_capture_size or config.max_cudagraph_capture_size
    largest = given or min(2 * max_num_seqs * (1 + draft_tokens), most)
    usual = [*_ladder(largest), token_budget]
    if settings.performance_mode == "interactivity":
        usual += range(1, 33)
    if not given:  # so that a step which only decodes has a graph, up to a full batch
        batches = [*_ladder(max_num_seqs), max_num_seqs] if draft_tokens else [max_num_seqs]
        usual += (requests * (1 + draft_tokens) for requests in batches)
    named = settings.cudagraph_capture_sizes or config.cudagraph_capture_sizes
    sizes = named or [size for size in usual if size <= largest]
    return Graphs(tuple(sorted({size for size in sizes if size <= token_budget})), whole_decodes, piecewise, compiled)


def _ladder(top: int) -> list[int]:
    return [size for size in (1, 2, 4, *range(8, 256, 8), *range(256, top + 1, 16)) if size <= top]


def _named_mode(mode: int | str) -> tuple[bool, bool]:
    name = list(_MODES)[mode] if isinstance(mode, int) and 0 <= mode <= 2 else str(mode).upper()
    if name not in _MODES:
        raise InputError(f"--compilation-config has no cudagraph_mode {mode}. {suggest(name, _MODES)}")
    return _MODES[name]
