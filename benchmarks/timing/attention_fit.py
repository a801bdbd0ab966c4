"""The model of FlashAttention 2's and Triton's thread blocks, against the times of attention_kernels.py.

Usage: python -m benchmarks.timing.attention_fit

It fits the cycles in loadgen/sim/timing/thread_blocks.py to two of the four head shapes, and prints them. It then
scores the shipped cycles on every shape, beside the same calls priced by the card's bandwidth and arithmetic alone.
"""

import csv
from collections.abc import Sequence
from math import inf
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from scipy.optimize import least_squares

from benchmarks.timing.scores import error_cells
from loadgen.report.terminal import print_table
from loadgen.sim.sizing.attention_kernel import FLASH_ATTN, TRITON_ATTN, AttentionKernel
from loadgen.sim.sizing.cards import CARDS
from loadgen.sim.sizing.layers import Attention, Layer
from loadgen.sim.timing import thread_blocks
from loadgen.sim.timing.defaults import default_terms
from loadgen.sim.timing.operators import Kernels
from loadgen.sim.timing.thread_blocks import Cycles, Queries, Walker

CARD = CARDS["h100-sxm"]
KERNELS = {
    "fa2": AttentionKernel(FLASH_ATTN, 2),
    "fa3": AttentionKernel(FLASH_ATTN, 3),
    "triton": AttentionKernel(TRITON_ATTN),
}
FITTED_HEADS = (24, 32)
NAMES = ("FA2", "TRITON", "TRITON_SPLIT")


class Call(NamedTuple):
    kernel: str
    layer: Attention
    step: Queries
    seconds: float
    floor_s: float
    spread_s: float  # as a kernel would take that uses the whole GPU

    def modelled_s(self) -> float:
        kernel = KERNELS[self.kernel]
        walk_s = (
            Walker(kernel, True, CARD, self.layer, 1).seconds(self.step)
            if thread_blocks.walks_from(kernel) < inf
            else 0
        )
        return self.floor_s + max(self.spread_s, walk_s)


def read_calls() -> list[Call]:
    with Path(__file__).with_name("attention_kernels.csv").open(newline="") as file:
        return [
            _call(row.pop("kernel"), {key: float(value) for key, value in row.items()}) for row in csv.DictReader(file)
        ]


def _call(kernel: str, row: dict[str, float]) -> Call:
    heads, kv_heads, size, requests = (int(row[key]) for key in ("heads", "kv_heads", "head_size", "requests"))
    layer = Attention(heads=heads, kv_heads=kv_heads, key_size=size, value_size=size, token_bytes=4 * kv_heads * size)
    chunk, context = row["chunk"], requests * row["context"]
    pairs = chunk * row["chunk_context"] - chunk * (chunk - 1) / 2
    step = Queries(
        requests, row["queries"], context, row["context"], int(chunk > 0), chunk, row["chunk_context"], pairs
    )
    stack = Kernels(CARD, default_terms(CARD).kernels).stack([Layer(matrices=(), attention=layer)])
    (reach,) = stack.reaches
    read_s, decode_s = (
        reach.read_s * (context + row["chunk_context"]),
        (reach.tile_s + reach.decode_s * step.each) * context,
    )
    return Call(
        kernel, layer, step, row["microseconds"] * 1e-6, stack.floors_s, max(read_s, decode_s) + reach.prefill_s * pairs
    )


def fit(calls: Sequence[Call]) -> dict[str, Cycles]:
    def named(values: np.ndarray) -> dict[str, Cycles]:
        return {name: Cycles(*three) for name, three in zip(NAMES, np.abs(values).reshape(-1, 3).tolist(), strict=True)}

    def misses(values: np.ndarray) -> list[float]:
        with patch.multiple(thread_blocks, **named(values)):
            return [np.log(call.modelled_s() / call.seconds) for call in calls]

    return named(least_squares(misses, [60.0, 60, 10] * 3, loss="soft_l1", f_scale=0.1).x)


def main() -> None:
    calls = read_calls()
    for name, cycles in fit([call for call in calls if call.layer.heads in FITTED_HEADS]).items():
        rounded = Cycles(*map(round, cycles))
        is_shipped = rounded == getattr(thread_blocks, name)
        print(f"{name} = {rounded}  # {'as shipped' if is_shipped else 'put this into thread_blocks.py'}")
    rows = []
    for kernel in KERNELS:
        for name, fitted in (("fitted shapes", True), ("other shapes", False)):
            own = [call for call in calls if call.kernel == kernel and (call.layer.heads in FITTED_HEADS) == fitted]
            rows.append(error_cells(f"{kernel}, {name}", [call.modelled_s() / call.seconds - 1 for call in own]))
        rows.append(error_cells("  without the model", [(c.floor_s + c.spread_s) / c.seconds - 1 for c in own]))
    print_table(("Kernel", "Calls", "Median", "p90", "Worst", "Signed"), rows)


if __name__ == "__main__":
    main()
