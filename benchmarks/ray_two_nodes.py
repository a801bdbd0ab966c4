"""`run --ray` on a cluster of two nodes, both on this machine's loopback: python -m benchmarks.ray_two_nodes

Each node has one CPU and each worker reserves one, so two workers cannot share a node. The server is the tests' mock.
"""

import asyncio
import sys
import tempfile
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import loadgen
from loadgen.core.run_folder import read_run
from tests.local_ray import two_local_nodes  # before anything imports Ray, which it keeps on loopback
from tests.mock_vllm import MockVllm, Say

LOAD = loadgen.Load(scripted=True, agents=8, limit=48)
TOTALS = ("tasks", "steps", "prompt_tokens", "output_tokens")
STEPS_BEFORE_THE_LOSS = 100


def totals(summary):
    return {name: getattr(summary, name) for name in TOTALS}


def main():
    with tempfile.TemporaryDirectory() as folder, MockVllm() as server, two_local_nodes() as (address, kill_a_node):

        def run(name, **fleet):
            server.steps.clear()
            return loadgen.run(server.url, LOAD, warm_up=False, out=Path(folder, name), **fleet)

        def answer_and_kill(_body):
            if len(server.steps) == STEPS_BEFORE_THE_LOSS:
                kill_a_node()
            return asyncio.sleep(0.2, Say())

        alone, spread = run("alone"), run("spread", workers=2, ray=address)
        clock_error_s = read_run(Path(spread.folder)).info.settings["clock_error_s"]
        print(f"One process: {totals(alone)}\nTwo nodes:   {totals(spread)}")
        print(f"The workers' clocks were set to within {clock_error_s * 1000:.1f} ms.")
        server.script = answer_and_kill
        with redirect_stdout(StringIO()) as printed:  # with --json, standard output is the summary's alone
            lost = run("lost", workers=2, ray=address)
        print(f"With one node killed: {lost.status}, {lost.tasks} completed, {lost.unfinished} unfinished.")
        print(lost.warnings[0])
    all_accounted_for = lost.tasks + lost.unfinished == LOAD.limit and 0 < lost.unfinished <= LOAD.agents // 2
    return totals(alone) == totals(spread) and lost.status == "failed" and all_accounted_for and not printed.getvalue()


if __name__ == "__main__":
    sys.exit(not main())
