"""How near does plan's search come to the best of an exhaustive grid? The target is 3%.

Usage: python benchmarks/plan_search.py [CASE NUMBER...]      (about twenty minutes for all)

The best of several hundred noisy runs is partly luck. So the grid's eight best lines and the advised one are all
simulated again, on other tasks, and those rates are compared.
"""

import sys
import tempfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

from loadgen.planning.tasks import TaskSupply

import loadgen
from loadgen.analysis.run.summarize import summarize
from loadgen.core.shape import TaskShape
from loadgen.sim.resolve import resolve_setup
from loadgen.sim.simulation import Simulation

TARGET = 0.03
FINALISTS = 8
HAVE_FLASHATTENTION_3 = ("h100-sxm", "h200-sxm")
GRID_TASKS = 144
FINAL_TASKS = 1152  # with a quarter as many, two lines of a thrashing server differ by 2% through luck alone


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
    Case("window, roomy", "gpt-oss-20b", "l40s", 16),
    Case("dense, tight", "llama-3.1-8b", "rtx-4090", 16),
    Case("hybrid, tight", "qwen3.5-9b", "rtx-4090", 6),
    Case("experts, tight", "qwen3-30b-a3b-fp8", "a100-40gb", 24),
    Case("window, tight", "gemma-3-12b", "rtx-5090", 8),
    Case("hybrid, roomy", "qwen3.5-9b", "l40s", 8),
    # The search was improved with the cases above in view, and never with these.
    Case("hybrid, roomy", "qwen3.5-27b-int4", "h100-sxm", 8),
    Case("experts, roomy", "qwen3-30b-a3b-fp8", "h200-sxm", 16),
    Case("dense, tight", "qwen3-8b", "rtx-5090", 32),
)


def grid(case: Case) -> Iterator[str]:
    hybrid, window = case.kind.startswith("hybrid"), case.kind.startswith("window")
    drafts = ["--spec-method suffix --spec-tokens 4", "--spec-method ngram --spec-tokens 3"]
    drafts += [f"--spec-method mtp --spec-tokens {depth}" for depth in range(1, 5)] * hybrid
    axes = (
        ["", *drafts],
        ["", *["--prefix-match-unit 64"] * hybrid],
        ["", *["--use-replayssm"] * hybrid, *["--prefix-cache-retention-interval None"] * window],
        ["", *["--attention-backend FLASHINFER"] * (case.card not in HAVE_FLASHATTENTION_3)],
        [f"--max-num-batched-tokens {tokens}" for tokens in (512, 1024, 2048, 8192)],
        [f"--max-num-seqs {sequences}" for sequences in (case.agents // 2, 3 * case.agents // 4, case.agents, 32, 256)],
    )
    return (" ".join(["--max-model-len 8192", *flags]) for flags in product(*axes))


def rate(case: Case, flags: str | list[str], tasks: list[TaskShape]) -> float:
    try:
        setup = resolve_setup(case.model, case.card, None, flags)
        simulation = Simulation(server=setup.start(), hardware=setup.hardware, agents=case.agents, sampled=False)
        return summarize(simulation.run(tasks)).steady_tasks_per_hour or 0
    except loadgen.InputError:
        return 0


def shortfall(case: Case, grid_tasks: list[TaskShape], final_tasks: list[TaskShape]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        sweep = loadgen.Sweep(agents=case.agents, map=False)
        (advice,) = loadgen.plan(case.model, cards=case.card, sweep=sweep, workers=1, out=Path(folder, "plan")).advice
    lines = sorted(grid(case), key=lambda flags: -rate(case, flags, grid_tasks))
    best, line = max((rate(case, flags, final_tasks), flags) for flags in lines[:FINALISTS])
    advised = rate(case, advice.flags, final_tasks)
    print(f"{case.kind}: {case.model} on {case.card}, {case.agents} agents: {advised / best - 1:+.1%}")
    print(f"  advised {advised:7,.0f}  {' '.join(word for gain in advice.gains for word in gain.flags) or 'defaults'}")
    print(f"  of {len(lines):4} {best:7,.0f}  {' '.join(line.split())}", flush=True)
    return 1 - advised / best


if __name__ == "__main__":
    tasks = TaskSupply(loadgen.Load(seed=1), None).take(GRID_TASKS + FINAL_TASKS)  # the plans have seed 0
    chosen = [CASES[int(number) - 1] for number in sys.argv[1:]] or CASES
    sys.exit(max(shortfall(case, tasks[:GRID_TASKS], tasks[GRID_TASKS:]) for case in chosen) > TARGET)
