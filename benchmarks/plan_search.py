"""How near does plan's search come to the best of an exhaustive grid? The target is 3%.

Usage: python benchmarks/plan_search.py [CASE NUMBER...]      (about ten minutes of CPU for all six)

The best of several hundred noisy runs is partly luck. So the grid's five best lines and the advised one are all
simulated again, on other tasks, and those rates are compared.
"""

import sys
import tempfile
from collections.abc import Iterator
from itertools import count, product
from pathlib import Path
from typing import NamedTuple

import loadgen

TARGET = 0.03
FINALISTS = 5
GRID_TASKS, FINAL_TASKS = 48, 288


class Case(NamedTuple):
    kind: str
    model: str
    card: str
    agents: int


CASES = (
    Case("hybrid, tight", "qwen3.5-27b-int4", "rtx-4090", 4),
    Case("hybrid, roomy", "qwen3.5-27b-int4", "rtx-5090", 4),
    Case("dense, tight", "qwen3-8b", "l4", 12),
    Case("dense, roomy", "llama-3.1-8b", "h100-sxm", 12),
    Case("experts", "qwen3-30b-a3b-fp8", "l40s", 12),
    Case("window, tight", "gemma-3-27b-int4", "rtx-5090", 8),
)


def grid(case: Case) -> Iterator[str]:
    hybrid, window = case.kind.startswith("hybrid"), case.kind.startswith("window")
    drafts = ["--spec-method ngram --spec-tokens 1", "--spec-method ngram --spec-tokens 3"]
    drafts += [f"--spec-method mtp --spec-tokens {depth}" for depth in range(1, 5)] * hybrid
    axes = (
        ["", *drafts],
        ["", *["--prefix-match-unit 16"] * hybrid],
        ["", *["--prefix-cache-retention-interval None"] * (hybrid or window)],
        [f"--max-num-batched-tokens {tokens}" for tokens in (512, 1024, 2048, 8192)],
        [f"--max-num-seqs {sequences}" for sequences in (case.agents // 2, 3 * case.agents // 4, case.agents, 32)],
    )
    return (" ".join(["--max-model-len 8192", *flags]) for flags in product(*axes))


def shortfall(case: Case, folders: Iterator[Path]) -> float:
    def rate(flags: str | list[str], tasks: int, seed: int) -> float:
        load = loadgen.Load(agents=case.agents, limit=tasks, seed=seed)
        try:
            summary = loadgen.simulate(case.model, load, card=case.card, vllm_flags=flags, seeds=1, out=next(folders))
        except loadgen.InputError:
            return 0
        return summary.steady_tasks_per_hour or 0

    sweep = loadgen.Sweep(agents=case.agents, map=False)
    (advice,) = loadgen.plan(case.model, cards=case.card, sweep=sweep, workers=1, out=next(folders)).advice
    lines = sorted(grid(case), key=lambda flags: -rate(flags, GRID_TASKS, 1))
    best, line = max((rate(flags, FINAL_TASKS, 2), flags) for flags in lines[:FINALISTS])
    advised = rate(advice.flags, FINAL_TASKS, 2)
    print(f"{case.kind}: {case.model} on {case.card}, {case.agents} agents: {advised / best - 1:+.1%}")
    print(f"  advised {advised:7,.0f}  {' '.join(word for gain in advice.gains for word in gain.flags) or 'defaults'}")
    print(f"  of {len(lines):4} {best:7,.0f}  {' '.join(line.split())}", flush=True)
    return 1 - advised / best


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folders = (Path(scratch, str(number)) for number in count())
        chosen = [CASES[int(number) - 1] for number in sys.argv[1:]] or CASES
        sys.exit(max(shortfall(case, folders) for case in chosen) > TARGET)
