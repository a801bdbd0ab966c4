"""How often `compare` calls two runs of one configuration different, and how small a true change it finds.

Usage: python benchmarks/false_alarms.py [--runs N] [--pairs N] [--seed N]

Each case simulates one configuration many times and treats the runs as measured. Between runs the front end's jitter,
the drafts' luck and the card's speed vary, and in some cases the tasks' order or the tasks themselves.
Exits with 1 if false alarms are more common than the target allows.
"""

import argparse
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from random import Random
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from loadgen.analysis.comparison.compare import compare_runs
from loadgen.core.records import Run
from loadgen.core.shape import TaskShape
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.releases.release import RELEASES
from loadgen.report.terminal import print_table
from loadgen.sim.simulation import Simulation
from loadgen.sim.sizing.cards import load_card
from loadgen.sim.sizing.model_config import load_model
from loadgen.sim.sizing.start_up import size_server
from loadgen.sim.timing.profile import Hardware
from loadgen.workload.load import Load
from loadgen.workload.sources import make_workload

AGENTS = 4
COMMON_FLAGS = "--max-model-len 16384 --max-num-seqs 16 --mamba-ssm-cache-dtype bfloat16 --num-gpu-blocks-override"
CACHES = {"ample": "104", "tight": "56", "thrashing": "59 --spec-method mtp --spec-tokens 1"}
LENGTHS = (24, 192)
ORDERS = ("same", "shuffled", "other tasks")

# Assumed, as spreads of the logarithm of the card's speed: one draw a launch, and a drift with a memory of 30 s.
LAUNCH_SPREAD, DRIFT_SPREAD, DRIFT_MEMORY_S = 0.005, 0.02, 30
SOLVE_RATE, LUCKY_SHARE = 0.6, 0.2  # the lucky tasks are solved or not afresh in each run; the others always alike

TARGET = 0.05
POWER = 0.8


class Case(NamedTuple):
    cache: str
    tasks: int
    order: str


class Score(NamedTuple):
    false_alarms: float
    smallest_gain: float  # that is called faster in `POWER` of the comparisons


def simulate_runs(case: Case, count: int, rng: Random) -> list[Run]:
    card = load_card("rtx-4090")
    server = size_server(
        load_model("qwen3.5-27b-int4"), card, Flags.parse(f"{COMMON_FLAGS} {CACHES[case.cache]}"), RELEASES["0.32"]
    )
    simulation = Simulation(server=server, hardware=Hardware(card), agents=AGENTS)
    workload = make_workload(Load(scripted=True, seed=rng.randrange(1000)))
    shapes = [workload.shape(number) for number in range(case.tasks * (4 if case.order == "other tasks" else 1))]
    runs = []
    for _ in range(count):
        tasks: Sequence[TaskShape] = shapes if case.order == "same" else rng.sample(shapes, case.tasks)
        run = simulation.run(tasks, rng.randrange(2**32))
        run.info = replace(run.info, source="measured", calibration=None)
        runs.append(on_a_drifting_card(run, rng))
    return runs


def on_a_drifting_card(run: Run, rng: Random) -> Run:
    seconds = np.arange(int(run.info.wall_s) + 2)
    kept = np.exp(-1 / DRIFT_MEMORY_S)
    drift = [rng.gauss(0, DRIFT_SPREAD)]
    for _ in seconds[2:]:
        drift.append(kept * drift[-1] + rng.gauss(0, DRIFT_SPREAD * np.sqrt(1 - kept**2)))
    real_seconds = np.cumsum([0, *np.exp(np.array(drift) + rng.gauss(0, LAUNCH_SPREAD))])

    def real(time_s: float) -> float:
        return float(np.interp(time_s, seconds, real_seconds))

    for step in run.steps:
        step.start_s, step.latency_s = real(step.start_s), real(step.end_s) - real(step.start_s)
    for task in run.tasks:
        task.arrival_s, task.end_s = real(task.arrival_s), real(task.end_s)
    run.info.wall_s = real(run.info.wall_s)
    return run


def graded(run: Run, suite: int, rng: Random) -> Run:
    def solved(number: int) -> bool:
        nature = Random(f"{suite}/{number}")
        return (rng if nature.random() < LUCKY_SHARE else nature).random() < SOLVE_RATE

    return replace(run, tasks=[replace(task, solved=solved(task.task)) for task in run.tasks])


def score(runs: Sequence[Run], *, grade: bool, launches: int, pairs: int, rng: Random) -> Score:
    """A candidate whose clock ran faster by some factor has its interval moved by just that factor.

    So the gain that a comparison would have found is the one that lifts the interval's lower end to zero.
    """
    alarms, gains = 0, []
    for suite in range(pairs):
        drawn = [graded(run, suite, rng) if grade else run for run in rng.sample(runs, 2 * launches)]
        comparison = compare_runs(drawn[:launches], drawn[launches:])
        alarms += comparison.verdict != "inconclusive"
        gains.append(1 / (1 + comparison.interval[0]) - 1)
    return Score(alarms / pairs, float(np.quantile(gains, POWER)))


def score_case(case: Case, count: int, pairs: int, seed: int) -> list[Score]:
    rng = Random(f"{seed}/{case}")
    runs = simulate_runs(case, count, rng)
    cells = product((False, True), (1, 3))
    return [score(runs, grade=grade, launches=launches, pairs=pairs, rng=rng) for grade, launches in cells]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=16, help="simulations of each case")
    parser.add_argument("--pairs", type=int, default=60, help="comparisons in each cell")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    cases = [Case(*values) for values in product(CACHES, LENGTHS, ORDERS)]
    with ProcessPoolExecutor() as pool:
        job = partial(score_case, count=arguments.runs, pairs=arguments.pairs, seed=arguments.seed)
        scores = dict(zip(cases, pool.map(job, cases), strict=True))

    columns = ("1 launch", "3 launches", "1, graded", "3, graded")
    print(f"In each cell: false alarms, then the smallest gain that is found {POWER:.0%} of the time.")
    print_table(
        ("Cache", "Tasks", "Order", *columns),
        (
            (*map(str, case), *(f"{cell.false_alarms:.0%}, {cell.smallest_gain:.1%}" for cell in cells))
            for case, cells in scores.items()
        ),
    )
    rates = np.mean([[cell.false_alarms for cell in cells] for cells in scores.values()], axis=0)
    comparisons = len(cases) * arguments.pairs
    allowed = TARGET + 3 * np.sqrt(TARGET * (1 - TARGET) / comparisons)
    for column, rate in zip(columns, rates, strict=True):
        missed = ", MISSED" if rate > allowed else ""
        print(f"{column}: {rate:.1%} false alarms in {comparisons:,} comparisons, against {TARGET:.0%}{missed}")
    return any(rates > allowed)


if __name__ == "__main__":
    sys.exit(main())
