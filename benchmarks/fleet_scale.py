"""What a simulated fleet costs as it grows, in CPU time for each step and in memory.

Usage: python benchmarks/fleet_scale.py      (about a minute)

Every replica has the same load, so a cost for each step that stays level means that cost grows with the work alone.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

FLEETS = ((4, "sticky"), (16, "sticky"), (64, "sticky"), (64, "cache-aware"))
AGENTS_OF_64 = 1000
TASKS_PER_AGENT = 3
MOST_GROWTH = 1.5


def simulate(replicas: int, routing: str, out: Path) -> tuple[int, int, float, float]:
    agents = AGENTS_OF_64 * replicas // 64
    options = (
        f"--replicas {replicas} --routing {routing} --agents {agents} --limit {TASKS_PER_AGENT * agents} --seeds 1"
    )
    command = f"-m loadgen simulate --model qwen3-8b --card h100-sxm --scripted {options} --json --out"
    process = subprocess.Popen(
        [sys.executable, *command.split(), out], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )
    steps = json.load(process.stdout)["steps"]
    _, _, usage = os.wait4(process.pid, 0)
    return agents, steps, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    costs = []
    print("Replicas  Routing      Agents  CPU s  ms a step   MB")
    with tempfile.TemporaryDirectory() as scratch:
        for replicas, routing in FLEETS:
            agents, steps, cpu_s, megabytes = simulate(replicas, routing, Path(scratch, f"{replicas}-{routing}"))
            costs.append(1000 * cpu_s / steps)
            print(
                f"{replicas:8}  {routing:11}  {agents:6,}  {cpu_s:5.1f}  {costs[-1]:9.2f}  {megabytes:3.0f}", flush=True
            )
    sys.exit(max(costs[2:]) > MOST_GROWTH * costs[1])


if __name__ == "__main__":
    main()
