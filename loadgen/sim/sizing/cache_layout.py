"""How vLLM deals a model's layers into cache groups, and what one block of the pool then takes."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import ceil, lcm
from typing import NamedTuple

from loadgen.core.bracket import Bracket
from loadgen.core.vllm.kv_pool import KvPool
from loadgen.sim.engine.groups import CacheGroup, ChunkedGroup, DraftWindowGroup, FullGroup, StateGroup, WindowGroup
from loadgen.sim.sizing.attention_kernel import AttentionKernel, kernel_block_size
from loadgen.sim.sizing.cards import Generation
from loadgen.sim.sizing.drafter import Drafter
from loadgen.sim.sizing.layers import Attention, Layer
from loadgen.sim.sizing.model import Model
from loadgen.sim.sizing.state_cache import checkpoint_alignment, state_group, state_page_bytes

_PACKED_ALIGNMENT = 576  # bytes, of DeepSeek V4's pages
_LONGEST_CONTEXT = 2**31


@dataclass(frozen=True)
class CacheLayout:
    """All groups draw on one pool, and a block serves one group."""

    groups: tuple[CacheGroup, ...]
    block_bytes: int  # on one GPU
    in_flight_tokens: int

    @property
    def state_groups(self) -> int:
        return sum(isinstance(group, StateGroup) for group in self.groups)

    def blocks_for(self, context: int) -> int:
        return sum(group.most_blocks(context, self.in_flight_tokens) for group in self.groups)

    def pool(self, blocks: int, context: int) -> KvPool:
        size = next((group for group in self.groups if isinstance(group, FullGroup)), self.groups[0]).block_size
        return KvPool(blocks, size, context, self.blocks_for(context), has_states=self.state_groups > 0)

    def longest_context(self, blocks: int) -> int:
        """One block of the pool is the null block, which no request gets."""
        return Bracket(1, _LONGEST_CONTEXT - 1).find(lambda context: self.blocks_for(context) < blocks) or 0


class _Page(NamedTuple):
    """One layer's part of a block."""

    group: CacheGroup  # the kind that it needs
    size: int  # in bytes
    layer: int  # the drafter's are numbered on from the model's
    heads: tuple[int, int] = (0, 0)  # their number and size


def lay_out_cache(
    model: Model,
    drafter: Drafter,
    kernel: AttentionKernel,
    generation: Generation,
    in_flight_tokens: int,
    stages: Sequence[range],
) -> list[CacheLayout]:
    """A layout for each pipeline stage. They differ only in a block's bytes."""
    layers = (*model.layers, *drafter.stack)
    block_size = _block_size(model, drafter, kernel, generation)
    pages = [
        page
        for index, layer in enumerate(layers)
        for page in _pages(model, drafter, generation, layer, index, block_size)
    ]
    all_full = keeps_whole_context(model, drafter) or _latent_pages_do_not_fit(model, pages)
    if all_full and any(isinstance(page.group, FullGroup) for page in pages):
        pages = [page if isinstance(page.group, StateGroup) else _as_full(page, block_size) for page in pages]
    if len({page.group for page in pages}) == 1:
        dealt = [pages]
    else:
        dealt = _pack(pages) if model.keys.compress_ratios else _deal(pages, model, drafter)
    marked = _draft_pages(model, drafter, dealt) if drafter.drops_block and len(dealt) > 1 else []
    groups = tuple(replace(group[0].group, holds_drafter=any(page in marked for page in group)) for group in dealt)
    held = [range(stage.start, stage.stop if stage is not stages[-1] else len(layers)) for stage in stages]
    sizes = (max(sum(page.size for page in group if page.layer in stage) for group in dealt) for stage in held)
    return [CacheLayout(groups, size, in_flight_tokens) for size in sizes]


def keeps_whole_context(model: Model, drafter: Drafter) -> bool:
    """Whether vLLM's hybrid KV cache manager is off, so that windows and chunks save no memory."""
    settings = model.settings
    takes_drafter = model.release.sizing.chunked_attention_with_eagle or drafter.kind.loads in ("nothing", "model")
    allowed = settings.environment.allow_chunked_local_attn_with_hybrid_kv_cache and takes_drafter
    return bool(settings.disable_hybrid_kv_cache_manager or (model.keys.attention_chunk_size and not allowed))


def _latent_pages_do_not_fit(model: Model, pages: Sequence[_Page]) -> bool:
    """vLLM cannot pad them, or an index's, to the size of a windowed drafter's. It then gives up the windows."""
    if not model.keys.kv_lora_rank or any(isinstance(page.group, StateGroup) for page in pages):
        return False
    return bool(model.keys.index_topk or max(page.size for page in pages) % pages[0].size)


def groups_drafter_apart(model: Model, drafter: Drafter) -> bool:
    plain_head = any(layer.attention and not layer.attention.latent_size for layer in drafter.stack)
    return plain_head and model.keys.linear_attn_config is not None and model.release.sizing.gqa_draft_grouping


def _draft_pages(model: Model, drafter: Drafter, dealt: Sequence[Sequence[_Page]]) -> list[_Page]:
    """Those that vLLM knows to be the drafter's."""
    pages = [page for group in dealt for page in group]
    if model.release.sizing.marks_draft_layers:
        return [page for page in pages if page.layer >= len(model.layers)]
    return [max(pages, key=lambda page: page.layer)] if drafter.kind.loads in ("mtp layer", "assistant") else []


def _block_size(model: Model, drafter: Drafter, kernel: AttentionKernel, generation: Generation) -> int:
    """A hybrid's block grows until one layer's KV takes as much as one layer's state."""
    settings = model.settings
    attention = [layer.attention for layer in model.layer_counts if layer.attention]
    least = kernel_block_size(kernel, model, generation)
    size = settings.block_size or max(least, model.release.table.default_block_size)
    states = [layer.recurrence for layer in model.layer_counts if layer.recurrence]
    if not states:
        return size
    unit = max(size, least, 128 if attention[0].latent_size else 0)
    unit = lcm(unit, checkpoint_alignment(model, states[0], generation) or 1)
    token_bytes, fits_draft = attention[0].token_bytes, model.release.sizing.block_fits_draft_page
    if fits_draft and drafter.token_bytes > token_bytes and not attention[0].latent_size:
        token_bytes = lcm(token_bytes, drafter.token_bytes)
    return unit * ceil(max(state_page_bytes(model, state, drafter.tokens) for state in states) / (unit * token_bytes))


def _pages(
    model: Model, drafter: Drafter, generation: Generation, layer: Layer, index: int, block_size: int
) -> Iterator[_Page]:
    attention = layer.attention
    if layer.recurrence:
        state = state_group(model, layer.recurrence, drafter.tokens, generation, block_size)
        yield _Page(state, state_page_bytes(model, layer.recurrence, drafter.tokens), index)
    elif attention and attention.kind == "window" and attention.latent_size:
        for group, size in _compressed_caches(attention, block_size):
            yield _Page(group, _PACKED_ALIGNMENT * ceil(size / _PACKED_ALIGNMENT), index)
    elif attention and not attention.borrows_cache:
        kinds: dict[str, CacheGroup] = {
            "full": FullGroup(block_size=block_size),
            "window": WindowGroup(block_size=block_size, window=attention.span),
            "chunked": ChunkedGroup(block_size=block_size, chunk=attention.span),
        }
        if index >= len(model.layers) and drafter.kind.keeps_only_tails:
            kinds["window"] = DraftWindowGroup(
                block_size=block_size,
                window=attention.span,
                draft_tokens=drafter.tokens,
                lookahead_tokens=drafter.lookahead_tokens,
                steps_in_flight=model.settings.steps_in_flight(drafter.kind),
            )
        token_bytes = attention.token_bytes + (attention.indexer.entry_bytes if attention.indexer else 0)
        yield _Page(kinds[attention.kind], block_size * token_bytes, index, (attention.kv_heads, attention.key_size))


def _compressed_caches(attention: Attention, block_size: int) -> Iterator[tuple[CacheGroup, int]]:
    """DeepSeek V4 keeps a window, the compressed entries and their index, and each compressor's float32 inputs."""
    yield WindowGroup(block_size=64, window=attention.span), 64 * attention.token_bytes
    if not (ratio := attention.compression):
        return
    overlap, rows = (2, 4) if ratio == 4 else (1, 8)
    index = [(attention.indexer.entry_bytes, attention.indexer.key_size)] if attention.indexer else []
    for entry_bytes, width in (*index, (attention.token_bytes, attention.key_size)):
        yield FullGroup(block_size=block_size), block_size // ratio * entry_bytes
        yield WindowGroup(block_size=rows, window=overlap * ratio), rows * 2 * overlap * width * 4


def _as_full(page: _Page, block_size: int) -> _Page:
    return page._replace(group=FullGroup(block_size=block_size), size=page.size * block_size // page.group.block_size)


def _deal(pages: Sequence[_Page], model: Model, drafter: Drafter) -> list[list[_Page]]:
    """Make all pages as large as the largest, and all groups as large as the rarest kind of layer, or nearly."""
    largest, rules = max(page.size for page in pages), model.release.sizing
    own_groups = groups_drafter_apart(model, drafter)

    def enlarged(page: _Page) -> _Page:
        grows = largest % page.size == 0 and not isinstance(page.group, StateGroup)
        block_size = page.group.block_size * (largest // page.size if grows else 1)
        return page._replace(group=replace(page.group, block_size=block_size), size=largest)

    def is_apart(page: _Page) -> bool:
        """A draft head's layer that has no say in the groups' size."""
        windowed = rules.windowed_drafts_follow and isinstance(page.group, WindowGroup)
        return page.layer >= len(model.layers) and (windowed or own_groups)

    def kind_of(page: _Page) -> Hashable:
        return page.group, rules.groups_by_heads and page.heads, own_groups and is_apart(page)

    kinds = _sorted_by(map(enlarged, pages), kind_of)
    counts = [len(kind) for kind in kinds if not is_apart(kind[0])]
    fewest, most = min(counts), max(counts)
    group_size = most if most < 1.5 * fewest else fewest
    return [kind[start::count] for kind in kinds for count in [ceil(len(kind) / group_size)] for start in range(count)]


def _pack(pages: Sequence[_Page]) -> list[list[_Page]]:
    """Pages keep their sizes. A kind with as many pages of each size is split, to be about as long as the others."""
    kinds = [_sorted_by(kind, lambda page: page.size) for kind in _sorted_by(pages, lambda page: page.group)]
    even = [kind for kind in kinds if len(set(map(len, kind))) == 1]
    counts = [len(kind[0]) for kind in even]
    least = max((len(kind[0]) for kind in even if len(kind) > 1), default=max(counts))
    repeats = min(range(max(counts), least - 1, -1), key=lambda size: sum(-count % size for count in counts))
    groups = []
    for kind in kinds:
        count = ceil(len(kind[0]) / repeats) if kind in even else 1
        groups += [[page for same_size in kind for page in same_size[start::count]] for start in range(count)]
    return groups


def _sorted_by(pages: Iterable[_Page], key: Callable[[_Page], Hashable]) -> list[list[_Page]]:
    """In the order in which each kind first appears."""
    kinds = defaultdict(list)
    for page in pages:
        kinds[key(page)].append(page)
    return list(kinds.values())
