"""What a model's layers ask of one GPU for each token, summed once by operator. Times follow the kernels' curves."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import inf, log, log1p, sqrt
from typing import NamedTuple

from loadgen.sim.sizing.cards import Card, Math
from loadgen.sim.sizing.layers import Attention, Experts, Layer, Matrix, Precision
from loadgen.sim.sizing.quantization import MXFP4
from loadgen.sim.timing.terms import Curve

SOFTMAX = 48  # a score's exponential and rescaling cost as much as this many more dimensions in a head
_MATH: dict[str, Math] = {"fp8": "fp8", "int8": "int8", "fp4": "fp4"}
_NEXT_BEST = {"8-bit-blocks": "8-bit", "8-bit": "8-bit-blocks", "mxfp4": "weight-only"}


class Reach(NamedTuple):
    """Attention over the last `span` tokens at most. Seconds are for each token that is attended to."""

    span: float
    read_s: float
    tile_s: float  # the padding, once for each decoding request
    decode_s: float  # for each new token
    prefill_s: float


@dataclass
class Stack:
    """Some layers that the same tokens pass."""

    layers: int = 0
    expert_layers: int = 0
    state_layers: int = 0
    floors_s: float = 0
    read_s: float = 0  # the matrices that every token passes
    tile_s: float = 0
    token_s: float = 0
    packed_token_s: float = 0  # those of them whose weights must be unpacked
    expert_read_s: float = 0  # if every expert is picked
    expert_tile_s: float = 0
    expert_token_s: float = 0
    picks_a_token: float = 0  # of each expert: e to the minus this is the chance that a token passes it by
    imbalance: float = 0  # how far the busiest GPU is ahead of the mean, in spreads of one expert's being picked
    state_s: float = 0  # to read or write one request's states
    scan_s: float = 0  # and one token's values in the recurrent layers
    token_flops_s: float = 0  # all products at the rated speed, for the energy
    reaches: tuple[Reach, ...] = ()


class Kernels:
    """A card's kernels."""

    def __init__(self, card: Card, curves: Mapping[str, Curve]) -> None:
        self._card, self._curves = card, curves
        self.bandwidth = card.bandwidth_gb_s * 1e9

    def stack(self, layers: Iterable[Layer]) -> Stack:
        stack, reaches = Stack(), dict[float, Reach]()
        for layer, count in Counter(layers).items():
            stack.layers += count
            for matrix in layer.matrices:
                self._add_matrix(stack, matrix, count)
            if layer.experts:
                self._add_experts(stack, layer.experts, count)
            if layer.recurrence:
                stack.state_layers += count
                stack.state_s += count * layer.recurrence.state_bytes() / self.bandwidth
                stack.scan_s += count * 2 * layer.recurrence.heads * layer.recurrence.value_size / self.bandwidth
            if layer.attention:
                curve = self._attention_curve(layer.attention)
                stack.floors_s += count * curve.floor_us * 1e-6
                for span, *seconds in self._reaches(layer.attention, curve):
                    _, *before = reaches.get(span, (span, 0, 0, 0, 0))
                    reaches[span] = Reach(span, *(was + count * new for was, new in zip(before, seconds, strict=True)))
        stack.reaches = tuple(reaches.values())
        return stack

    def head(self, matrix: Matrix | None) -> Stack:
        stack = Stack()
        if matrix:
            self._add_matrix(stack, matrix, 1)
        return stack

    def all_reduce(self, gpus: int) -> tuple[float, float]:
        """The seconds for one, and for each of its bytes. A ring sends nearly every byte twice."""
        if gpus == 1:
            return 0, 0
        curve = self._curves.get(f"all-reduce/{2 if gpus == 2 else 4 if gpus <= 4 else 8}", Curve())
        return curve.floor_us * 1e-6, 2 * (1 - 1 / gpus) / (self._card.link_gb_s * 1e9 * curve.bandwidth)

    def _add_matrix(self, stack: Stack, matrix: Matrix, count: int) -> None:
        name, flops = self._format(matrix.precision)
        curve = self._curve("matrix", name)
        rated_s = count * 2 * matrix.parameters / flops
        stack.floors_s += count * curve.floor_us * 1e-6
        stack.read_s += count * matrix.bytes / (self.bandwidth * curve.bandwidth)
        stack.tile_s += curve.tile * rated_s / curve.arithmetic
        stack.token_flops_s += rated_s
        if name in ("weight-only", "mxfp4"):
            stack.packed_token_s += rated_s / curve.arithmetic
        else:
            stack.token_s += rated_s / curve.arithmetic

    def _add_experts(self, stack: Stack, experts: Experts, count: int) -> None:
        name, flops = self._format(experts.matrices[0].precision)
        curve, share = self._curve("experts", name), min(experts.per_token / experts.count, 0.999)
        rated_s = count * 2 * experts.active_parameters / flops
        stack.expert_layers += count
        stack.floors_s += count * curve.floor_us * 1e-6
        stack.expert_read_s += count * experts.bytes / (self.bandwidth * curve.bandwidth)
        stack.expert_tile_s += curve.tile * rated_s / share / curve.arithmetic
        stack.expert_token_s += rated_s / curve.arithmetic
        stack.token_flops_s += rated_s
        stack.picks_a_token = -log1p(-share)
        # The largest of n normal draws lies about sqrt(log n) spreads above their mean, for the few GPUs of a server.
        stack.imbalance = sqrt(log(experts.count / experts.held) / experts.held)

    def _reaches(self, attention: Attention, curve: Curve) -> Iterable[Reach]:
        flops = self._card.flops() * curve.arithmetic

        def pair_s(width: float) -> float:
            """For one head, whose key and value are `width` together."""
            return 2 * (width + 2 * SOFTMAX) * 128 / (128 + SOFTMAX) / flops

        def reach(span: float, share: float = 1) -> Reach:
            read_s = attention.token_bytes / (self.bandwidth * curve.bandwidth)
            seconds = read_s, curve.tile * kv_heads * decode_s, attention.heads * decode_s, attention.heads * prefill_s
            return Reach(span, *(share * each for each in seconds))

        # Decoding works on the latent vector itself, and prefill first expands it to each head's key and value.
        prefill_s = pair_s(attention.key_size + attention.value_size)
        decode_s = pair_s(2 * attention.latent_size) if attention.latent_size else prefill_s
        kv_heads = 1 if attention.latent_size else attention.kv_heads
        indexer, entries = attention.indexer, 1 / (attention.compression or 1)
        if attention.kind != "full":  # on average a token stands halfway through its chunk
            yield reach(attention.span / 2 if attention.kind == "chunked" else attention.span)
        if attention.kind == "full" or attention.compression:
            prefill_s = decode_s if indexer else prefill_s
            yield reach(indexer.top_k / entries if indexer else inf, entries)
        if indexer and indexer.entry_bytes:
            score_s = entries * 2 * indexer.heads * indexer.key_size / (self._card.flops("fp8") * curve.arithmetic)
            yield Reach(inf, entries * indexer.entry_bytes / self.bandwidth, 0, score_s, score_s)

    def _attention_curve(self, attention: Attention) -> Curve:
        values = attention.latent_size or attention.kv_heads * (attention.key_size + attention.value_size)
        return self._curve("attention", "8-bit" if attention.token_bytes < 2 * values else "16-bit")

    def _format(self, precision: Precision) -> tuple[str, float]:
        """The kernels that this card multiplies such weights with, and their rated speed."""
        math = _MATH.get(precision.arithmetic)
        if math and self._card.multiplies_in(math):
            name = "4-bit" if math == "fp4" else "8-bit-blocks" if precision.block_scaled else "8-bit"
            return name, self._card.flops(math)
        name = "16-bit" if precision.arithmetic == "16-bit" else "mxfp4" if precision == MXFP4 else "weight-only"
        return name, self._card.flops()

    def _curve(self, operator: str, name: str) -> Curve:
        keys = (f"{operator}/{each}" for each in (name, _NEXT_BEST.get(name), "16-bit"))
        return next((self._curves[key] for key in keys if key in self._curves), Curve())
