"""Fit an efficiency curve to each of vLLM's kernels, from the tables that NVIDIA's aiconfigurator ships (Apache-2.0).

Usage: make timing-defaults      It runs this in an environment with aiconfigurator 0.12.0, which brings pandas.

Writes loadgen/sim/timing/kernels.json. `Curve` in terms.py beside it says what the four numbers mean.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

OUT = Path(__file__).parents[2] / "loadgen/sim/timing/kernels.json"
TABLES = Path(find_spec("aiconfigurator_core").origin).with_name("systems") / "data"

# Generation, then as in sim/sizing/cards.py: bytes a second (less an eighth under ECC), BF16 rate, and the link.
SYSTEMS = {
    "a100_sxm": ("ampere", 2039e9, 265e12, 300e9),
    "l40s": ("ada", 864e9 * 7 / 8, 269e12, 25e9),
    "h100_sxm": ("hopper", 3350e9, 790e12, 450e9),
    "h200_sxm": ("hopper", 4800e9, 790e12, 450e9),
    "b200_sxm": ("blackwell", 8000e9, 1696e12, 900e9),
    "rtx_pro_6000_server": ("blackwell-rtx", 1597e9, 418e12, 50e9),
}
# Hosts differ most over PCIe, and this L40S's is a poor one, so the two hosts together stand for PCIe 4.
LINK_FAMILIES = {"l40s": ["pcie-4"], "rtx_pro_6000_server": ["pcie-4", "pcie-5"]}
# Our name for each format, its bytes a weight, and its speed-up over BF16 on the data sheet.
FORMATS = {
    "bfloat16": ("16-bit", 2, 1),
    "fp8": ("8-bit", 1, 2),
    "fp8_block": ("8-bit-blocks", 1, 2),
    "nvfp4": ("4-bit", 4.5 / 8, 4),
    "int4_wo": ("weight-only", 4.25 / 8, 1),
    "w4a16_mxfp4": ("mxfp4", 4.25 / 8, 1),
}
SOFTMAX = 48  # as in sim/timing/operators.py
OVERLAP = 2
MOST_ROWS = 4000

# A kernel's measured milliseconds; and at the card's rated speeds, the seconds to read, to multiply, and to multiply
# one more row of each tile.
Rows = tuple[str, pd.Series, pd.Series, pd.Series, pd.Series]


def table(system: str, pattern: str) -> pd.DataFrame:
    """Of the newest vLLM."""
    return pd.read_parquet(max((TABLES / system).glob(pattern)))


def matrices(system: str, bandwidth: float, flops: float) -> Iterator[Rows]:
    """Sizes as layers have them. Products scaled in blocks are left out: their times hold the host's launching."""
    rows = table(system, "gemm/vllm/*/gemm*").query(
        "1024 <= k <= 16384 and 8e6 <= n * k < 5e8 and m <= 8192 and (m % 8 == 0 or m <= 4)"
        " and gemm_dtype != 'fp8_block'"
    )
    for dtype, part in rows.groupby("gemm_dtype"):
        name, size, speed_up = FORMATS[dtype]
        row_s = 2 * part.n * part.k / (flops * speed_up)
        yield f"matrix/{name}", part.latency, part.n * part.k * size / bandwidth, part.m * row_s, row_s


def experts(system: str, bandwidth: float, flops: float) -> Iterator[Rows]:
    """With tokens spread evenly, so that the experts read are known. The A100 has only a mildly uneven table."""
    rows = table(system, "moe/vllm/*/moe*").query(
        "num_experts >= 32 and num_tokens <= 8192 and moe_ep_size == 1 and moe_tp_size <= 8"
    )
    rows = rows[rows.distribution == rows.distribution.min()]
    if system.startswith("h"):  # these are four times as slow as the same weights scaled in blocks: a kernel not tuned
        rows = rows[rows.moe_dtype != "fp8"]
    if system == "b200_sxm":  # vLLM prefers 8-bit activations there; for gpt-oss, servers are set up to use them
        rows = rows[rows.moe_dtype != "w4a16_mxfp4"].replace({"moe_dtype": {"w4a8_mxfp4_mxfp8": "w4a16_mxfp4"}})
    for dtype, part in rows[rows.moe_dtype.isin(list(FORMATS))].groupby("moe_dtype"):
        part = part[part.kernel_source == part.kernel_source.mode()[0]]
        name, size, speed_up = FORMATS[dtype]
        weights, picks = 3 * part.hidden_size * part.inter_size / part.moe_tp_size, part.num_tokens * part.topk
        read, row_s = np.minimum(part.num_experts, picks), 2 * weights / (flops * speed_up)
        yield f"experts/{name}", part.latency, read * weights * size / bandwidth, picks * row_s, read * row_s


def attention(system: str, bandwidth: float, flops: float) -> Iterator[Rows]:
    decodes = table(system, "attention/vllm/*/generation*").query("step >= 255 and batch_size <= 256")
    prefills = table(system, "attention/vllm/*/context*").query("isl >= 2048 and batch_size <= 4 and num_heads >= 8")
    rows = pd.concat([decodes.assign(context=decodes.step, new=1), prefills.assign(context=prefills.isl)])
    rows = rows.assign(new=rows.new.fillna(rows.isl / 2), window_size=rows.get("window_size", 0)).query(
        "window_size == 0 and head_dim in (64, 128, 256) and 2 <= num_heads / num_key_value_heads <= 16"
    )
    for dtype, part in rows.groupby("kv_cache_dtype"):
        name, size, _ = FORMATS[dtype]
        entries = part.batch_size * part.context * part.num_key_value_heads
        row_s = entries * 4 * 128 * (part.head_dim + SOFTMAX) / (128 + SOFTMAX) / flops
        queries = part.new * part.num_heads / part.num_key_value_heads
        read_s = entries * 2 * part.head_dim * size / bandwidth
        kept = part.latency * 1e-3 > read_s  # the others were served from the L2 cache, as a real step's KV is not
        yield f"attention/{name}", part.latency[kept], read_s[kept], (queries * row_s)[kept], row_s[kept]


def all_reduces(system: str, link: float) -> Iterator[Rows]:
    rows = table(system, "comm/vllm/*/custom*").query("backend == 'vllm_graph' and 4096 <= message_size <= 2**26")
    for gpus, part in rows.groupby("num_gpus"):
        sent_s = 2 * (1 - 1 / gpus) * 2 * part.message_size / link
        yield f"all-reduce/{gpus}", part.latency, sent_s, 0 * sent_s, 0 * sent_s


def fit_curve(columns: np.ndarray) -> tuple[dict[str, float], float]:
    """The curve, and its median miss."""
    milliseconds, read_s, multiply_s, row_s = columns[:, :: 1 + columns.shape[1] // MOST_ROWS]

    def misses(values: np.ndarray) -> np.ndarray:
        floor_us, bandwidth, arithmetic, tile = values
        working_s = ((read_s / bandwidth) ** OVERLAP + ((multiply_s + tile * row_s) / arithmetic) ** OVERLAP) ** 0.5
        return np.log((floor_us * 1e-6 + working_s) / (milliseconds * 1e-3))

    bounds = ([1, 0.05, 0.05, 0], [200, 0.95, 1.1, 128])
    found = least_squares(misses, [10, 0.8, 0.8, 8], bounds=bounds, loss="soft_l1", f_scale=0.1, x_scale="jac")
    floor_us, bandwidth, arithmetic, tile = found.x.tolist()
    curve = {"floor_us": round(floor_us, 1), "bandwidth": round(bandwidth, 2)}
    if multiply_s.any():
        curve |= {"arithmetic": round(arithmetic, 2), "tile": round(tile)}
    return curve, float(np.median(abs(found.fun)))


def main() -> None:
    measured = defaultdict(list)
    for system, (generation, bandwidth, flops, link) in SYSTEMS.items():
        for operator in (matrices, experts, attention):
            for name, *columns in operator(system, bandwidth, flops):
                measured[generation, name].append(columns)
        for name, *columns in all_reduces(system, link):
            for family in LINK_FAMILIES.get(system, [generation]):
                measured[family, name].append(columns)
    lines = []
    for (family, name), parts in sorted(measured.items()):
        curve, miss = fit_curve(np.hstack(parts).astype(float))
        lines.append(f'  "{family} {name}": {json.dumps(curve)}')
        print(f"{lines[-1]:120} median miss {miss:.0%}")
    OUT.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
