"""The simulator against an H100 host of which only the tasks an hour are known.

Usage: python -m benchmarks.faster_host

Host D's profile is used, with the host's own times scaled by the one factor that matches the first run. The other runs
are held out. Exits with 1 if a target is missed.
"""

import subprocess
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory, mkdtemp
from typing import NamedTuple

import msgspec
from scipy.optimize import brentq

from benchmarks.accuracy import MEDIAN_RATE, MODEL, RECORDINGS, WORST_RATE
from loadgen import Load, calibrate, simulate
from loadgen.core.run_folder import read_run
from loadgen.report.terminal import print_table
from loadgen.sim.profile import Profile

HOST = RECORDINGS / "host-d"
HOST_TERMS = ("launch_s", "schedule_s", "request_s")


class Measured(NamedTuple):
    server: str  # host D's server with the same flags, but for the blocks
    blocks: int
    workload: str
    tasks: int
    agents: int
    tasks_per_hour: float


RUNS = (
    Measured("plain-245", 245, "suite", 32, 4, 1721),
    Measured("plain-245", 245, "suite", 36, 12, 2702),
    Measured("plain-245", 245, "long", 6, 2, 400),
    Measured("plain-245", 104, "suite", 20, 4, 1536),
    Measured("plain-245", 56, "suite", 20, 4, 977),
    Measured("mtp1-200", 200, "suite", 4, 1, 840),
    Measured("mtp1-200", 200, "suite", 32, 4, 1901),
    Measured("mtp1-200", 200, "short", 40, 8, 5238),
    Measured("mtp1-200", 200, "long", 6, 3, 666),
    Measured("mtp1-200", 59, "suite", 20, 4, 975),
    Measured("ngram3-92", 92, "suite", 12, 3, 1170),
)


def error(run: Measured, profile: Profile, factor: float, scratch: str) -> float:
    folder = Path(mkdtemp(dir=scratch))
    scaled = msgspec.to_builtins(profile)
    for name in HOST_TERMS:
        scaled["terms"][name] *= factor
    (folder / "profile.json").write_bytes(msgspec.json.encode(scaled))
    if run.workload == "suite":
        load = Load(scripted=True, limit=run.tasks, agents=run.agents)
    else:
        command = [sys.executable, Path(__file__).parent / "rig/random_workload.py", run.workload, str(run.tasks)]
        (folder / "workload.jsonl").write_bytes(subprocess.check_output(command))
        load = Load(trace=folder / "workload.jsonl", agents=run.agents)
    recorded = read_run(min((HOST / run.server).iterdir()))
    flags = [*recorded.info.server.args, "--num-gpu-blocks-override", str(run.blocks)]
    summary = simulate(MODEL, profile=folder / "profile.json", load=load, vllm_flags=flags, out=folder / "run")
    return summary.tasks_per_hour / run.tasks_per_hour - 1


def main() -> int:
    profile, (fitted, *held_out) = calibrate([HOST], MODEL), RUNS
    with TemporaryDirectory() as scratch:
        factor = brentq(lambda factor: error(fitted, profile, factor, scratch), 0.25, 2, xtol=0.005)
        errors = {run: error(run, profile, factor, scratch) for run in held_out}
    print_table(
        ("Speculation", "Blocks", "Workload", "Tasks", "Agents", "Real tasks/h", "Error"),
        ((run.server.split("-")[0], *map(str, run[1:]), f"{miss:+.1%}") for run, miss in errors.items()),
    )
    worst, typical = max(map(abs, errors.values())), median(map(abs, errors.values()))
    print(f"The host takes {factor:.2f} of host D's time.")
    print(f"worst: {worst:.1%} against {WORST_RATE:.0%}; median: {typical:.1%} against {MEDIAN_RATE:.0%}")
    return worst > WORST_RATE or typical > MEDIAN_RATE


if __name__ == "__main__":
    sys.exit(main())
