"""How much CPU time do whole plans take, search, maps, check and page included?

Usage: python benchmarks/plan_speed.py RELEASE_SOURCE LOG [THINK_TIME]

RELEASE_SOURCE is a checkout of release 0.2.0, whose plan on `coding` should take four times as long as today's.
LOG is a public trace, on which a plan for 1,000 people should take under a minute of two cores.
"""

import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
SERVER = "--model qwen3.5-35b-a3b-fp8 --card h100-sxm --workers 2"
LEAST_RATIO, MOST_CPU_S = 4, 2 * 60


def cpu_s(source: Path, *arguments: str) -> float:
    """Of all the plan's processes."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    with tempfile.TemporaryDirectory() as folder:
        words = [sys.executable, "-P", "-m", "loadgen", "plan", "--out", f"{folder}/out", *SERVER.split(), *arguments]
        environment = os.environ | {"PYTHONPATH": str(source)}
        if (ended := subprocess.run(words, capture_output=True, text=True, env=environment, check=False)).returncode:
            sys.exit(ended.stderr)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def main(release: str, log: str, think_time: str = "120") -> None:
    now_s = cpu_s(ROOT, "--tasks", "coding", "--vllm-version", "0.32")
    then_s = cpu_s(Path(release), "--tasks", "coding")
    print(
        f"coding: {now_s:.0f} s of CPU against the release's {then_s:.0f}, {then_s / now_s:.1f} times less", flush=True
    )
    people_s = cpu_s(ROOT, "--trace", log, "--users", "1000", "--think-time", think_time)
    print(f"1,000 people: {people_s:.0f} s of CPU, against {MOST_CPU_S}")
    sys.exit(then_s < LEAST_RATIO * now_s or people_s > MOST_CPU_S)


if __name__ == "__main__":
    main(*sys.argv[1:])
