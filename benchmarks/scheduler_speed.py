"""The CPU time of simulating a request on several servers, against that on a dense model without offload.

Usage: python -m benchmarks.scheduler_speed [CASE...] [--vllm-version 0.32] [--rounds N]

Each case is timed right after the dense one, several times, so that the ratios hold on a loaded machine. It fails if
a case misses its target.
"""

import argparse
import sys
import time
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

from loadgen.sim.engine import engine
from loadgen.sim.fleet.routing import Deployment
from loadgen.sim.resolve import resolve_setup
from loadgen.sim.simulate import shapes_of
from loadgen.sim.simulation import Simulation
from loadgen.workload.load import Load
from loadgen.workload.sources import make_workload

HYBRID, MTP = "qwen3.5-35b-a3b-fp8", "--max-num-seqs 128 --spec-method mtp --spec-tokens 3"


class Case(NamedTuple):
    """Of `coding` on H100s."""

    model: str = "llama-3.1-8b"
    flags: str = ""
    agents: int = 8
    tasks: int = 24
    replicas: int = 1
    most: float | None = None  # times the dense model's

    def timer(self, version: str | None) -> Callable[[], float]:
        setup = resolve_setup(self.model, "h100-sxm", None, self.flags, None, version)
        tasks = list(shapes_of(make_workload(Load(tasks="coding", limit=self.tasks))))
        simulation = Simulation(
            server=setup.start(),
            hardware=setup.hardware,
            agents=self.agents,
            deployment=Deployment(self.replicas, "sticky"),
            sampled=False,
        )

        def seconds_a_request() -> float:
            start_s = time.process_time()
            requests = len(simulation.run(tasks).steps)
            return (time.process_time() - start_s) / requests

        return seconds_a_request


CASES = {
    "offload-4": Case(flags="--kv-offloading-size 4", most=2),
    "offload-200": Case(flags="--kv-offloading-size 200", agents=16, tasks=32, most=2),
    "gemma-3": Case("gemma-3-12b", most=2),
    "gpt-oss": Case("gpt-oss-20b"),
    "thrashing": Case(agents=16, tasks=32),
    "hybrid-mtp": Case(HYBRID, MTP, agents=32, tasks=48),
    "hybrid-mtp-offload": Case(HYBRID, f"{MTP} --kv-offloading-size 200", agents=48, tasks=48),
    "replicas": Case(agents=64, tasks=64, replicas=8),
    "longer": Case(tasks=240, most=1.3),  # a request's time must not grow with those before it
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help=f"of {', '.join(CASES)}")
    parser.add_argument("--vllm-version")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"There is no case {unknown.pop()}.")
    dense, dense_s, missed = Case().timer(options.vllm_version), [], False
    for name in options.cases:
        case = CASES[name]
        timer = case.timer(options.vllm_version)
        pairs = [(dense(), timer()) for _ in range(options.rounds)]
        dense_s += [first for first, _ in pairs]
        ratio = median(second / first for first, second in pairs)
        missed |= ratio > (case.most or ratio)
        print(f"{name:20}{ratio:4.1f} times the dense model's" + f", against {case.most}" * bool(case.most), flush=True)
    build = "plain Python" if engine.__file__.endswith(".py") else "compiled"
    print(f"A request on the dense model takes {1000 * median(dense_s):.2f} ms, {build}.")
    sys.exit(missed)


if __name__ == "__main__":
    main()
