"""How long do the installed loadgen's plans take on two cores, search, map and page included?

Usage: python benchmarks/plan_speed.py

It also times one `loadgen simulate` of the suite's 192 tasks, since a ratio to that holds on a loaded machine too.
"""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from time import monotonic

SIMULATE = "simulate --model qwen3.5-27b-int4 --card h100-sxm -- --max-num-seqs 256"
MOST_SECONDS = {
    "plan --model qwen3.5-27b-int4 --card rtx-5090 --agents 4 --workers 2": 60,
    "plan --model qwen3.5-27b-int4 --card rtx-4090 --card h100-sxm --demand 5000 --workers 2": 60,
    "plan --model qwen3.5-35b-a3b-fp8 --card h100-sxm --tasks coding --workers 2": 120,
}


def timed(line: str) -> tuple[float, float]:
    """The seconds, and the CPU seconds of all its processes."""

    def cpu_s() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    with tempfile.TemporaryDirectory() as folder:
        command, *arguments = line.split()
        words = [sys.executable, "-P", "-m", "loadgen", command, "--out", str(Path(folder, "out")), *arguments]
        start_s, start_cpu_s = monotonic(), cpu_s()
        if (ended := subprocess.run(words, capture_output=True, text=True, check=False)).returncode:
            sys.exit(ended.stderr)
        return monotonic() - start_s, cpu_s() - start_cpu_s


def main() -> None:
    (_, one_cpu_s), missed = timed(SIMULATE), False
    for line, most_s in MOST_SECONDS.items():
        wall_s, cpu_s = timed(line)
        missed |= wall_s > most_s
        print(f"{line}\n  {wall_s:.0f} s against {most_s}; the CPU of {cpu_s / one_cpu_s:.0f} simulations", flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main()
