"""Simulate where MTP pays on three cards, and write the table of docs/when-speculation-pays.md.

Usage: python -m benchmarks.speculation_map      Under a minute.
"""

import re
from collections.abc import Iterator
from pathlib import Path

import loadgen
from loadgen.planning.results import ContextCell

PAGE = Path(__file__).parents[1] / "docs/when-speculation-pays.md"
MODEL, SPECULATION, VERSION, AGENTS = "qwen3.5-27b-int4", "mtp-2", "0.36", (1, 4)
FLAGS = "--use-replayssm --max-num-batched-tokens 2048"
CONTEXTS = (2_000, 16_000, 32_000, 100_000)
FLASHINFER = "--attention-backend FLASHINFER"
SERVERS = {
    "RTX 3090": ("rtx-3090", ""),
    "RTX 3090, FlashInfer": ("rtx-3090", FLASHINFER),
    "RTX 5090": ("rtx-5090", ""),
    "RTX 5090, FlashInfer": ("rtx-5090", FLASHINFER),
    "H100": ("h100-sxm", ""),
}


def cell_text(cell: ContextCell | None) -> str:
    if cell is None:
        return "no room"
    change = f"{cell.change:+.0%}".replace("-", "−")
    marked = {"faster": change, "slower": f"**{change}**"}.get(cell.verdict, f"({change})")
    return marked + " †" * (not cell.all_fit)


def rows() -> Iterator[list[str]]:
    load = loadgen.Load(tasks="coding")
    for name, (card, flags) in SERVERS.items():
        options = {"agents": AGENTS, "vllm_flags": f"{FLAGS} {flags}", "vllm_version": VERSION}
        for strip in loadgen.map_by_context(MODEL, card, SPECULATION, load, contexts=CONTEXTS, **options):
            cells = {cell.context: cell for cell in strip.cells}
            yield [name, str(strip.agents), *(cell_text(cells.get(context)) for context in CONTEXTS)]


def main() -> None:
    header = ["Card", "Agents", *(f"{context:,}" for context in CONTEXTS)]
    first, *others = (f"| {' | '.join(row)} |\n" for row in (header, *rows()))
    table = "".join((first, "|---|" + "--:|" * (len(header) - 1) + "\n", *others))
    print(table)
    page = re.sub(r"(?m)^\| Card \|.*\n(\|.*\n)*", table, PAGE.read_text(encoding="utf-8"))
    PAGE.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()
