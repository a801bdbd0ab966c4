"""How near do a plan's `best_flags` come to the best of an exhaustive grid? The target is 3%.

Usage: python benchmarks/plan_search.py [CASE NUMBER...]      (one to three minutes of CPU for each)

The best of several hundred short windows is partly luck. So the grid's ten best lines and the plan's are all simulated
again, for far longer and on other sessions, and those rates are compared.
"""

import sys
import tempfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

import loadgen
from loadgen.sim.resolve import resolve_setup
from loadgen.sim.simulation import Simulation
from loadgen.workload.sessions import Sessions
from loadgen.workload.sources import sessions_of

TARGET = 0.03
FINALISTS = 10
GRID_STEPS, FINAL_STEPS = 300, 4000
NO_LIMIT = loadgen.Goals(max_ttft=3600)  # the grid knows none either


class Case(NamedTuple):
    kind: str
    model: str
    card: str
    agents: int
    tasks: str = "default"
    version: str = "0.36"


CASES = (
    Case("hybrid", "qwen3.5-27b-int4", "rtx-4090", 4),
    Case("hybrid", "qwen3.5-27b-int4", "h100-sxm", 8),
    Case("dense", "llama-3.1-8b", "rtx-4090", 16),
    # The search was improved with the cases above in view, and never with these.
    Case("hybrid", "qwen3.5-9b", "l40s", 8, "coding", "0.32"),
    Case("experts", "qwen3-coder-30b-a3b-fp8", "h200-sxm", 16, "coding", "0.32"),
    Case("hybrid", "qwen3.5-9b", "rtx-5090", 12),
    Case("window", "gpt-oss-20b", "l4", 12),
)


def grid(case: Case) -> Iterator[str]:
    hybrid, is_new, is_long = case.kind == "hybrid", case.version != "0.32", case.tasks == "coding"
    drafts = ["--spec-method ngram --spec-tokens 3", *["--spec-method suffix --spec-tokens 4"] * is_new]
    drafts += [f"--spec-method mtp --spec-tokens {depth}" for depth in range(1, 5)] * hybrid
    keeping = "--use-replayssm" if hybrid and is_new else "--prefix-cache-retention-interval None"
    axes = (
        ["", *drafts],
        ["", *[f"--prefix-match-unit {64 if is_new else 16}"] * hybrid],
        ["", *[keeping] * (case.kind in ("hybrid", "window"))],
        ["", *["--attention-backend FLASHINFER"] * (not case.card.startswith("h"))],
        [f"--max-num-batched-tokens {tokens}" for tokens in ((2048, 8192, 16384) if is_long else (512, 2048, 8192))],
        [f"--max-num-seqs {sequences}" for sequences in (3 * case.agents // 4, case.agents, 64)],
    )
    return (" ".join([f"--max-model-len {131072 if is_long else 8192}", *flags]) for flags in product(*axes))


def rate(case: Case, flags: str | list[str], sessions: Sessions, steps: int, seed: int) -> float:
    try:
        setup = resolve_setup(case.model, case.card, None, flags, None, case.version)
        simulation = Simulation(server=setup.start(), hardware=setup.hardware, agents=case.agents, sampled=False)
        return simulation.window(sessions, seed).measure(steps=steps).rate.value
    except loadgen.InputError:
        return 0


def shortfall(case: Case) -> float:
    with tempfile.TemporaryDirectory() as folder:
        (advice,) = loadgen.plan(
            case.model,
            loadgen.Load(tasks=case.tasks),
            cards=case.card,
            vllm_version=case.version,
            sweep=loadgen.Sweep(agents=case.agents, map=False),
            goals=NO_LIMIT,
            workers=1,
            out=Path(folder, "plan"),
        ).advice
    sessions = sessions_of(loadgen.Load(tasks=case.tasks, seed=1))  # the plan has seed 0
    lines = sorted(grid(case), key=lambda flags: -rate(case, flags, sessions, GRID_STEPS, 1))
    best, line = max((rate(case, flags, sessions, FINAL_STEPS, 2), flags) for flags in lines[:FINALISTS])
    found = rate(case, advice.best_flags, sessions, FINAL_STEPS, 2)
    changes = " ".join(word for gain in (*advice.gains, *advice.worth_measuring) for word in gain.flags)
    print(f"{case.model} on {case.card}, {case.agents} agents, {case.tasks}, {case.version}: {found / best - 1:+.1%}")
    print(f"  the plan {found:7,.0f}  {changes or 'defaults'}")
    print(f"  of {len(lines):5} {best:7,.0f}  {' '.join(line.split())}", flush=True)
    return 1 - found / best


if __name__ == "__main__":
    chosen = [CASES[int(number) - 1] for number in sys.argv[1:]] or CASES
    sys.exit(max(map(shortfall, chosen)) > TARGET)
