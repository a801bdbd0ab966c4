"""How much its start and tail lower the suite's rate, at the default number of tasks and at the default for 4 agents.

Simulated: Llama 3.1 8B on an H100. The truth is the same run's rate while all its agents worked.

    python benchmarks/run_length.py
"""

from dataclasses import replace
from tempfile import TemporaryDirectory

from loadgen import Load, simulate
from loadgen.workload.sources import make_workload

LOADS = [Load(agents=8), Load(agents=128), Load(agents=16, tool_delay=5)]


def rates(load: Load) -> tuple[int, float, float]:
    with TemporaryDirectory() as folder:
        summary = simulate("llama-3.1-8b", load, card="h100-sxm", vllm_version="0.32", out=folder)
    return summary.tasks, summary.tasks_per_hour, summary.steady_tasks_per_hour


def main() -> None:
    print("workload  delay  agents    tasks  error    tasks  error")
    for load in LOADS:
        tasks, rate, truth = rates(load)
        few, short_rate, _ = rates(replace(load, limit=make_workload(replace(load, agents=4)).count))
        print(
            f"{load.tasks:8} {load.tool_delay:6.0f} {load.agents:7} "
            f"{tasks:8} {rate / truth - 1:+6.1%} {few:8} {short_rate / truth - 1:+6.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
