"""Recorded runs with and without KV offload, and those of a sliding-window model, beside `simulate --like` of each.

Usage: python -m benchmarks.offload

No profile is given. The cached and host fractions should be within 3 points, and tasks an hour within 10%.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
RUNS = (
    "timing/runs/h100/llama-8b-small-cache/suite-16-agents",
    "timing/runs/h100/llama-8b-offload/suite-16-agents",
    "recordings/h100-mtp/27b-small-cache/suite-4-agents",
    "recordings/h100-mtp/27b-small-cache-offload/suite-4-agents",
    "recordings/h100-mtp/27b-small-cache-mtp-1/suite-4-agents",
    "recordings/h100-mtp/27b-small-cache-mtp-1-offload/suite-4-agents",
    "recordings/h100-mtp/gemma3-12b-small-cache/suite-12-agents",
    "recordings/h100-mtp/gemma3-12b-small-cache/medium-6-agents",
)
SEEDS = 7  # a thrashing cache takes another path with each, and `simulate` gives the most typical


def loadgen(*words: object) -> dict[str, Any]:
    command = [sys.executable, "-m", "loadgen", *map(str, words), "--json"]
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    return sys.exit(ended.stderr + ended.stdout) if ended.returncode else json.loads(ended.stdout)


def both(run: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        server = ("--model", run.parent / "config.json", "--card", "h100-sxm")
        simulated = loadgen("simulate", "--like", run, *server, "--seeds", SEEDS, "--out", Path(folder, "run"))
    return loadgen("report", run), simulated


def main() -> int:
    print("| Run | Cached: measured | simulated | From the host: measured | simulated | Tasks an hour | simulated |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    rates, missed = {}, False
    for name in RUNS:
        pair, cells = both(run := HERE / name), []
        for key in ("cached_fraction", "host_cached_fraction"):
            measured, simulated = (summary[key] or 0 for summary in pair)
            missed |= (miss := abs(simulated - measured) > 0.03)
            cells += [f"{measured:.1%}", f"{simulated:.1%}{' MISSED' * miss}"]
        rates[run.parent.name] = measured, simulated = [summary["tasks_per_hour"] for summary in pair]
        missed |= (miss := abs(simulated / measured - 1) > 0.1)
        cells += [f"{measured:,.0f}", f"{simulated:,.0f} ({simulated / measured - 1:+.0%}){' MISSED' * miss}"]
        print(f"| {run.parent.name}, {run.name} | {' | '.join(cells)} |", flush=True)
    for suffix, words in (("", "without"), ("-offload", "with")):
        arms = zip(rates[f"27b-small-cache{suffix}"], rates[f"27b-small-cache-mtp-1{suffix}"], strict=True)
        measured, simulated = (mtp / plain - 1 for plain, mtp in arms)
        print(f"MTP 1 {words} offload changes tasks an hour by {measured:+.0%} measured, {simulated:+.0%} simulated.")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
