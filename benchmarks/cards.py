"""The presets' memory and power beside published figures. It rewrites the table of docs/evidence/cards.md, and prints
the errors that the rest of that page sums up.

Usage: python -m benchmarks.cards [FOLDER]

FOLDER, ../shared by default, holds others' model configs. A source is the name of a link at the end of that page.

The A10G's MiB are published for an A10, and its 300 W are as `nvidia-smi` lists them. A DGX Spark's 80 W are the
highest reading in its runs below, and its 0.09 J a gigabyte were set with them in view. Its servers ran vLLM 0.26 to
0.31 and are sized as 0.32, the three larger ones with a sibling's config. The idle RTX 3090 drove a display.
"""

import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.kv_sizes import Case
from loadgen import Load, simulate
from loadgen.sim.sizing.cards import CARDS
from loadgen.sim.timing.defaults import default_terms

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs/evidence/cards.md"


class Figure(NamedTuple):
    value: float
    source: str


class Published(NamedTuple):
    nvml_mib: Figure | None
    cuda_gib: Figure | None
    limit_watts: Figure | None


PUBLISHED = {
    "rtx-3090": Published(Figure(24_576, "lium"), Figure(23.69, "3090"), Figure(350, "3090")),
    "rtx-4090": Published(Figure(24_564, "lium"), Figure(23.6, "4090"), Figure(450, "4090-limit")),
    "rtx-5090": Published(Figure(32_607, "lium"), None, Figure(575, "5090")),
    "rtx-pro-6000": Published(Figure(97_887, "lium"), None, Figure(600, "l4-pro")),
    "l4": Published(Figure(23_034, "lium"), None, Figure(72, "l4-pro")),
    "l40s": Published(Figure(46_068, "lium"), None, Figure(350, "l40s")),
    "a10g": Published(Figure(23_028, "modal"), None, None),
    "a100-sxm": Published(Figure(81_920, "lium"), None, Figure(400, "a100-sxm")),
    "a100-pcie": Published(Figure(81_920, "lium"), None, Figure(300, "a100")),
    "a100-40gb": Published(Figure(40_960, "modal"), Figure(39.39, "a100-40gb"), Figure(400, "a100-sxm")),
    "a100-pcie-40gb": Published(Figure(40_960, "modal"), None, Figure(250, "a100")),
    "h100-sxm": Published(Figure(81_559, "lium"), Figure(79.18, "recorded"), Figure(700, "h100")),
    "h100-pcie": Published(Figure(81_559, "lium"), None, Figure(350, "h100-pcie")),
    "h100-nvl": Published(Figure(95_830, "lium"), None, Figure(400, "nvl")),
    "h200-sxm": Published(Figure(143_771, "lium"), None, Figure(700, "h200")),
    "h200-nvl": Published(Figure(143_771, "lium"), None, Figure(600, "nvl")),
    "b200": Published(Figure(183_359, "lium"), Figure(178.35, "b200-memory"), Figure(1000, "b200")),
    "dgx-spark": Published(None, Figure(121.69, "course"), None),
}
IDLE_WATTS = {  # before the clocks fall
    "rtx-3090": Figure(115, "3090-idle"),
    "rtx-5090": Figure(106, "5090-idle"),
    "a100-sxm": Figure(62, "energy"),
    "h100-sxm": Figure(145, "h100"),
    "b200": Figure(192, "b200"),
    "dgx-spark": Figure(11.2, "spark-idle"),
}


class Server(NamedTuple):
    name: str
    config: str  # under FOLDER
    flags: str
    card: str = "dgx-spark"


_MTP = "--max-model-len 262144 --spec-method mtp --spec-tokens"
FP8_27B = Server("27B FP8, MTP 3", "measured/configs/qwen3.6-27b-fp8", f"{_MTP} 3 --gpu-memory-utilization 0.44")
NVFP4_27B = Server(
    "27B NVFP4, MTP 3",
    "models/qwen3.6-27b-nvfp4",
    f"{_MTP} 3 --gpu-memory-utilization 0.82 --max-num-seqs 8 --kv-cache-dtype fp8",
)
FP8_35B = Server(
    "35B-A3B FP8, MTP 2",
    "models/qwen3.5-35b-a3b",
    f"{_MTP} 2 --gpu-memory-utilization 0.8 --max-num-seqs 24 --kv-cache-dtype fp8 --quantization fp8 "
    "--max-num-batched-tokens 32768 --attention-backend flashinfer --no-enable-prefix-caching",
)
_SMALL = Server("Qwen3-1.7B", "measured/configs/qwen3-1.7b", "--max-model-len 8192 --gpu-memory-utilization")
_DENSE = Server("Qwen2.5-7B, load assumed", "models/qwen2.5-7b-instruct", "--max-model-len 8192")

KV_TOKENS = {
    _SMALL._replace(flags=f"{_SMALL.flags} 0.08"): Figure(26_704, "course"),
    _SMALL._replace(flags=f"{_SMALL.flags} 0.12"): Figure(80_864, "course"),
    FP8_27B: Figure(271_315, "atlas"),
    NVFP4_27B: Figure(2_054_681, "27b-1"),
    FP8_35B: Figure(4_690_997, "35b-long"),
}


class Serving(NamedTuple):
    server: Server
    streams: int
    prompt_tokens: int
    output_tokens: int


SERVING_WATTS = {
    Serving(NVFP4_27B, 1, 235, 190): Figure(33.5, "27b-1"),
    Serving(NVFP4_27B, 16, 134, 120): Figure(40.2, "27b-16"),
    Serving(FP8_35B, 1, 234, 256): Figure(34.8, "35b-1"),
    Serving(FP8_35B, 8, 863, 256): Figure(42.5, "35b-8"),
    Serving(FP8_35B, 1, 40_291, 16): Figure(64.9, "35b-long"),
    Serving(_DENSE._replace(card="a100-sxm"), 8, 500, 100): Figure(338.6, "energy"),
    Serving(_DENSE._replace(card="rtx-3090"), 8, 500, 100): Figure(337.3, "energy"),
}


def idle_watts(card: str) -> float:
    return CARDS[card].watts * default_terms(CARDS[card]).idle_power


def kv_tokens(server: Server, shared: Path) -> int:
    return Case(shared / server.config, server.card, server.flags, None).server().pool.tokens


def serving_watts(serving: Serving, shared: Path) -> float:
    server, streams, prompt, output = serving
    load = Load(plain=True, agents=streams, prompt_tokens=prompt, output_tokens=output, limit=4 * streams)
    with TemporaryDirectory() as out:
        model = shared / server.config
        summary = simulate(model, load, card=server.card, vllm_flags=server.flags, vllm_version="0.32", out=out)
    return summary.mean_watts or 0


def presets_table() -> str:
    rows = (
        (f"`{name}`", _link(nvml), _link(cuda), f"{CARDS[name].memory_gib:g}", _link(limit, f"{CARDS[name].watts:,g}"))
        for name, (nvml, cuda, limit) in PUBLISHED.items()
    )
    return _table(("Preset", "NVML's MiB", "CUDA's GiB", "Preset's GiB", "Watts"), rows)


def _estimate_tables(shared: Path) -> Iterator[str]:
    yield _table(
        ("Server on a DGX Spark", "Utilization", "Published KV tokens", "Estimated", "Error"),
        (
            (each.name, re.findall(r"utilization (\S+)", each.flags)[0], *_beside(real, kv_tokens(each, shared)))
            for each, real in KV_TOKENS.items()
        ),
    )
    yield _table(
        ("Serving", "Streams × prompt × output", "Published W", "Simulated", "Error"),
        (
            (
                f"`{each.server.card}`: {each.server.name}",
                " × ".join(f"{count:,}" for count in each[1:]),
                *_beside(real, serving_watts(each, shared)),
            )
            for each, real in SERVING_WATTS.items()
        ),
    )
    yield _table(
        ("Idle", "Published W", "Simulated", "Error"),
        ((f"`{card}`", *_beside(real, idle_watts(card))) for card, real in IDLE_WATTS.items()),
    )


def _beside(real: Figure, ours: float) -> tuple[str, str, str]:
    return _link(real), f"{ours:,.0f}", f"{ours / real.value - 1:+.0%}".replace("-", "−")


def _link(figure: Figure | None, without_source: str = "–") -> str:
    return f"[{figure.value:,}][{figure.source}]" if figure else without_source


def _table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    first, *others = (f"| {' | '.join(row)} |\n" for row in (header, *rows))
    return "".join((first, "|---|" + "--:|" * (len(header) - 1) + "\n", *others))


def main(shared: Path) -> None:
    page = re.sub(r"(?m)^\| Preset \|.*\n(\|.*\n)*", presets_table(), PAGE.read_text(encoding="utf-8"))
    PAGE.write_text(page, encoding="utf-8")
    print(presets_table(), *_estimate_tables(shared), sep="\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else ROOT.parent / "shared")
