"""What attention takes on the kernels that do not spread a request's context over the whole GPU.

FlashAttention 2 and Triton give each thread block some rows of queries, and the block then walks the context from end
to end. With few blocks most multiprocessors idle, and the call takes as long as the longest walk, whatever the card's
bandwidth. The cycles here are fitted to an H100 by benchmarks/timing/attention_fit.py.
"""

from collections import Counter
from collections.abc import Iterable
from math import ceil, inf
from typing import NamedTuple

from msgspec import Struct

from loadgen.sim.sizing.attention_kernel import TRITON_ATTN, AttentionKernel
from loadgen.sim.sizing.cards import Card
from loadgen.sim.sizing.layers import Attention, Layer
from loadgen.sim.sizing.server import Server

TIMED_WIDTH = 512  # of a head's key and value together
SHARPNESS = 4  # of the corner between waiting for memory and multiplying

_CLOCK_GHZ = {"ampere": 1.41, "ada": 2.6, "hopper": 1.98, "blackwell": 1.97, "blackwell-rtx": 2.6}
_TRITON_SEGMENTS, _TRITON_LEAST_BLOCKS, _TRITON_MOST_QUERIES = 16, 128, 8


class Cycles(NamedTuple):
    """For each token that a block walks past."""

    alone: float  # for a head of the timed width, with the multiprocessor to itself
    among_others: float  # its share, where several blocks take turns there
    waiting: float  # more when it is alone, whatever the width


FA2 = Cycles(alone=64, among_others=55, waiting=1)
TRITON = Cycles(alone=80, among_others=66, waiting=69)
TRITON_SPLIT = Cycles(alone=29, among_others=106, waiting=142)


class Queries(Struct, frozen=True, gc=False):
    """A step's requests, as one layer sees them."""

    decodes: int
    each: float  # query tokens of a decode
    decode_context: float
    longest_decode: float
    prefills: int = 0
    prefill_tokens: float = 0
    prefill_context: float = 0
    pairs: float = 0


class Walker:
    """The calls of so many like layers."""

    def __init__(self, kernel: AttentionKernel, splits_drafts: bool, card: Card, layer: Attention, count: int) -> None:
        self.span = layer.span if layer.kind != "full" else 2**40
        self._triton, self._splits_drafts = kernel.backend == TRITON_ATTN, splits_drafts
        self._multiprocessors = card.multiprocessor_count
        group, width = layer.heads // layer.kv_heads, layer.key_size + layer.value_size
        rows = max(16, 1 << (group - 1).bit_length()) if self._triton else 64
        self._heads, self._block_queries = (layer.kv_heads, rows // group) if self._triton else (layer.heads, rows)
        multiply_s = 2 * rows * width / (card.flops() / self._multiprocessors)

        def seconds(cycles: Cycles) -> tuple[float, float]:
            scaled = cycles.waiting + cycles.alone * width / TIMED_WIDTH, cycles.among_others * width / TIMED_WIDTH
            waits_s = (each * 1e-9 / _CLOCK_GHZ[card.generation] for each in scaled)
            alone_s, turn_s = (
                count * (wait_s**SHARPNESS + multiply_s**SHARPNESS) ** (1 / SHARPNESS) for wait_s in waits_s
            )
            return alone_s, turn_s

        self._whole_s, self._split_s = seconds(TRITON if self._triton else FA2), seconds(TRITON_SPLIT)

    def seconds(self, step: Queries) -> float:
        """0 where FlashAttention 2 splits the context, and so follows the card's bandwidth."""
        only_decodes = not step.prefills
        if only_decodes and step.each <= 1 and not self._triton:
            return 0
        span, tiles = self.span, ceil(step.each / self._block_queries)
        blocks = self._heads * step.decodes * tiles
        walked = self._heads * tiles * min(step.decode_context, span * step.decodes)
        longest, segments, (alone_s, turn_s) = min(step.longest_decode, span), 1, self._whole_s
        if step.prefills:
            chunk_tiles = ceil(step.prefill_tokens / step.prefills / self._block_queries) * step.prefills
            blocks += self._heads * chunk_tiles
            walked += self._heads * chunk_tiles * min(step.pairs / step.prefill_tokens, span)
            longest = max(longest, min(step.prefill_context / step.prefills, span))
        elif self._triton and blocks <= _TRITON_LEAST_BLOCKS and self._splits(step.each):
            segments, (alone_s, turn_s) = _TRITON_SEGMENTS, self._split_s
        turns = ceil(blocks * segments / self._multiprocessors)
        return max(longest * alone_s, turns * walked / blocks * turn_s) / segments

    def _splits(self, queries: float) -> bool:
        return queries <= 1 or (self._splits_drafts and queries <= _TRITON_MOST_QUERIES)


def walkers(server: Server, layers: Iterable[Layer]) -> list[Walker]:
    """None for a kernel that always splits the context."""
    alike = Counter(layer.attention for layer in layers if layer.attention and walks_from(server.kernel) < inf)
    splits_drafts = server.release.sizing.triton_splits_drafts
    return [Walker(server.kernel, splits_drafts, server.card, layer, count) for layer, count in alike.items()]


def walks_from(kernel: AttentionKernel) -> float:
    """The fewest query tokens in a request at which the kernel's blocks walk."""
    return 1 if kernel.backend == TRITON_ATTN else 2 if kernel.flash_version == 2 else inf
