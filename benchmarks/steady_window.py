"""The window's rate against a full replay of the same sessions, both simulated.

The replay plays whole rounds of the sessions from their start, and its rate is the agents over a task's mean time, so
it owes nothing to the window's weights. Each window is taken under several seeds, and the worst is shown. The measure's
constants were set on the H100, with all these sessions. "Whole tasks" counts those that ended in ten minutes.

    python benchmarks/steady_window.py FOLDER_OF_PUBLIC_TRACES
"""

import sys
from math import ceil
from pathlib import Path
from random import Random
from statistics import fmean, median

from msgspec.structs import replace

from loadgen import Load
from loadgen.sim.resolve import resolve_setup
from loadgen.sim.simulation import Simulation
from loadgen.workload.sessions import Sessions
from loadgen.workload.sources import sessions_of

SEEDS = range(3)
REPLAYED_STEPS = 6000
ABOUT_FULL = 6  # times those steps, where the cache thrashes in spells
TRACES = {
    "weka": "weka_trace_0002.json",
    "mlperf": "mlperf_agentic_coding_5.jsonl",
    "tau-bench": "taubench_gpt4o_airline_50.json",
}
H100 = ("llama-3.1-8b", "h100-sxm", "")
L40S = ("qwen3-8b", "l40s", "")  # its context of 40,960 tokens makes weka and coding compact
HYBRID = ("qwen3.5-27b-int4", "rtx-5090", "--max-model-len 131072 --max-num-seqs 16 -sc.method mtp --spec-tokens 2")
CASES = [
    ("weka", L40S, 4),
    ("weka", L40S, 24),
    ("mlperf", L40S, 8),
    ("mlperf", L40S, 32),
    ("tau-bench", L40S, 32),
    ("mlperf", HYBRID, 4),
    ("coding", H100, 4),
    ("coding", H100, 24),
    ("coding", H100, 13),
]


def full_replay(simulation: Simulation, sessions: Sessions) -> tuple[float, float]:
    """Tasks an hour and the cached share, without the rounds of the start and the tail. Agents join at random."""
    agents, size, rng = simulation.agents, len(sessions.shapes), Random(0)
    plays = sessions.plays(0, simulation.server.engine.max_model_len, seed=99)
    steps = REPLAYED_STEPS * (ABOUT_FULL if plays_about_full(simulation, sessions) else 1)
    edge = size * ceil(2 * agents / size)
    timed = range(edge, edge + size * ceil(steps / sum(len(shape.all_steps) for shape in sessions.shapes)))
    shapes = list(map(plays.shape, range(timed.stop + 3 * agents)))
    task_s = fmean(task.end_s - task.arrival_s for task in simulation.run(shapes[:agents]).tasks)
    joining = sorted(rng.uniform(0, task_s) for _ in range(agents))
    shapes[:agents] = (replace(shape, arrival_s=time_s) for shape, time_s in zip(shapes, joining, strict=False))
    run = simulation.run(shapes)
    sent = [step for step in run.steps if step.task in timed]
    rate = 3600 * agents / fmean(task.end_s - task.arrival_s for task in run.tasks if task.task in timed)
    return rate, sum(step.cached_tokens for step in sent) / sum(step.prompt_tokens for step in sent)


def plays_about_full(simulation: Simulation, sessions: Sessions) -> bool:
    server = simulation.server
    return bool(sessions.plays(simulation.agents, server.engine.max_model_len, 0).window(server.pool.tokens, 1).spells)


def worst(rates: list[float], truth: float) -> str:
    return f"{max((rate / truth - 1 for rate in rates), key=abs):+.1%}"


def main(traces: Path) -> None:
    print(
        "| Sessions | Card | Agents | Cached | Replay | Window | Steps | Ten minutes | In its interval | Whole tasks |"
    )
    for name, (model, card, flags), agents in CASES:
        sessions = sessions_of(Load(trace=traces / TRACES[name]) if name in TRACES else Load(tasks=name))
        setup = resolve_setup(model, card, None, flags, None, "0.36")
        simulation = Simulation(server=setup.start(), hardware=setup.hardware, agents=agents, sampled=False)
        truth, cached = full_replay(simulation, sessions)
        settled, short, counted = [simulation.window(sessions, seed).measure() for seed in SEEDS], [], []
        for window in (simulation.window(sessions, seed) for seed in SEEDS):
            short.append(summary := window.measure(duration_s=600))
            counted.append(6 * sum(0 < task.end_s - summary.warm_up_s <= 600 for task in window.run.tasks))
        held = sum(low <= truth <= high for low, high in (summary.rate.interval or (0, 0) for summary in short))
        cells = [
            name,
            card,
            agents,
            f"{cached:.0%}",
            f"{truth:,.1f}",
            worst([s.tasks_per_hour for s in settled], truth),
        ]
        cells += [f"{median(s.steps for s in settled):,}", worst([s.tasks_per_hour for s in short], truth)]
        print("|", " | ".join(map(str, [*cells, f"{held} of {len(short)}", worst(counted, truth)])), "|", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
