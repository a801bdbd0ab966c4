"""Run seeded random cases through vLLM's own scheduler and through the simulator's, and compare every request.

Usage: python -m benchmarks.scheduler_exact [KIND...] --vllm-python PYTHON [--offload] [--cases N] [--first SEED]

The release that is simulated is the one in that Python's environment.
"""

import argparse
import json
import math
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np

from benchmarks.scheduler_cases import KINDS, MODELS, OUTPUT, STEP_S, Case, random_case
from loadgen.core.shape import StepShape
from loadgen.core.vllm.releases.release import nearest_release
from loadgen.sim.engine.batch import Batch, Price
from loadgen.sim.engine.engine import Engine, SchedulerStuck


class Outcome(msgspec.Struct):
    # Each is its task and step, its cached tokens and those of them from the host, and its first and last iteration.
    requests: list[tuple[int, ...]] = []
    preemptions: int = 0
    stuck: bool = False

    @classmethod
    def of_oracle(cls, result: dict[str, Any]) -> Self:
        if result.get("stuck"):
            return cls(stuck=True)
        keys = ("task", "step", "cached_tokens", "host_tokens", "start_iteration", "end_iteration")
        return cls(sorted(tuple(request[key] for key in keys) for request in result["requests"]), result["preemptions"])


class Oracle:
    """vLLM's scheduler, in a process of its own."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process = process
        self.version: str = self._read("vLLM did not start.")
        self.release = nearest_release(self.version)

    def _read(self, failure: str) -> Any:
        assert self._process.stdout
        return json.loads(self._process.stdout.readline() or sys.exit(failure))

    def run(self, case: Case) -> dict[str, Any]:
        tokens = {OUTPUT: 0}

        def spelt(step: StepShape) -> object:
            return [(tokens.setdefault(name, len(tokens)), count) for name, count in step.prompt], step.output.tokens

        tasks = [[spelt(step) for step in task.steps] for task in case.tasks]
        message = {"model": MODELS[case.model], "flags": case.all_flags + case.offload, "tasks": tasks}
        message |= {"agents": case.agents, "groups": case.groups, "chunk_steps": case.chunk_steps}
        print(json.dumps(message), file=self._process.stdin, flush=True)
        return self._read(f"vLLM failed on {case.model} {case.flags}.")


@contextmanager
def start_oracle(python: Path) -> Iterator[Oracle]:
    if not python.exists():
        sys.exit(f"There is no {python}. Give --vllm-python the Python of an environment with vLLM.")
    command = [python, Path(__file__).parent / "rig/oracle_worker.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield Oracle(process)


class CreditVerifier:
    """No chance at all, as in the oracle: each draft earns its rate, in thousandths, and each whole credit passes."""

    def __init__(self, rates: Sequence[float]) -> None:
        self._earnings = [round(rate * 1000) for rate in rates]
        self._credit = 500

    def verify(self, drafts: int) -> int:
        passed, self._credit = divmod(self._credit + sum(self._earnings[:drafts]), 1000)
        return passed

    def foresee(self, steps: int) -> np.ndarray:
        return (self._credit + np.arange(steps + 1) * (1000 + sum(self._earnings))) // 1000

    def skip(self, steps: int) -> bytes:
        return bytes(self.verify(len(self._earnings)) for _ in range(steps))


class EvenSteps:
    idle_watts = 0.0
    holds_until = 0
    waits_for_longest_from = float("inf")

    def price(self, batch: Batch, backlog_s: float) -> Price:
        return STEP_S, 0.0, 0.0

    def frontend_s(self, prompt_tokens: int) -> float:
        return 0.0


def simulate(case: Case, *, jump: bool = True) -> Outcome:
    """Drive the engine by the oracle's clock: an agent's next request is there for the very next scheduler call."""
    rates = case.server().drafter.synthetic_rates or ()
    engine = Engine(case.engine(), EvenSteps(), lambda _: CreditVerifier(rates))
    queue, active, done = iter(case.tasks), {}, []

    def submit(agent: Iterator[tuple[int, int, StepShape]]) -> None:
        if upcoming := next(agent, None):
            task, index, step = upcoming
            active[engine.add(step.prompt, step.output)] = agent, task, index, engine.steps

    for _ in range(case.agents):
        submit((task.task, index, step) for task in queue for index, step in enumerate(task.steps))
    try:
        while active:
            for request in engine.step(math.inf if jump else 0.0):
                agent, task, index, start = active.pop(request)
                end = engine.steps - 1 - engine.config.steps_ahead
                done.append((task, index, request.cached_tokens, request.host_tokens, start, end))
                submit(agent)
    except SchedulerStuck:
        return Outcome(stuck=True)
    return Outcome(sorted(done), engine.scheduler.preemptions)


def compare(oracle: Oracle, kind: str, seeds: range, offload: bool, record: Path | None) -> Counter[str]:
    totals: Counter[str] = Counter()
    for seed in seeds:
        case = random_case(kind, seed, oracle.release, offload=offload)
        if (result := oracle.run(case)).get("crashed"):
            print(f"vLLM crashes on case {seed} of {kind}: {' '.join(case.flags + case.offload)}", flush=True)
            totals.update(left_out=1)
            continue
        expected = Outcome.of_oracle(result)
        if record:
            with record.open("ab") as file:
                file.write(msgspec.json.encode((f"{kind}{'-offload' * offload}-{seed}", case, expected)) + b"\n")
        same = simulate(case) == expected == simulate(case, jump=False)
        if not same:
            print(f"Case {seed} of {kind} differs: {case.model} {' '.join(case.all_flags + case.offload)}", flush=True)
        totals.update(cases=1, identical=same, with_speculation="--speculative-config" in case.flags)
        totals.update(with_preemptions=expected.preemptions > 0, stuck=expected.stuck, requests=len(expected.requests))
        totals.update(hits=sum(each[2] > 0 for each in expected.requests))
        totals.update(host_hits=sum(each[3] > 0 for each in expected.requests))
    return totals


def compare_schedulers(
    python: Path,
    cases: int,
    *,
    kinds: Sequence[str] = KINDS,
    offloads: Sequence[bool] = (False, True),
    first: int = 0,
    record: Path | None = None,
) -> Counter[str]:
    """So many cases of each kind, without offload and with. Prints what differs; `identical` should equal `cases`."""
    totals: Counter[str] = Counter()
    with start_oracle(python) as oracle:
        print(f"The scheduler of vLLM {oracle.version}, against the rules of {oracle.release.version}", flush=True)
        for offload, kind in product(offloads, kinds):
            counts = compare(oracle, kind, range(first, first + cases), offload, record)
            listed = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items())
            print(f"{kind}{' with offload' * offload}: {listed}", flush=True)
            totals.update(counts)
    return totals


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=KINDS, help=f"of {', '.join(KINDS)}")
    parser.add_argument("--offload", action="store_true", help="with a host tier, and vLLM's own connector")
    parser.add_argument("--cases", type=int, default=15, help="of each kind")
    parser.add_argument("--first", type=int, default=0, help="the first case's seed")
    parser.add_argument("--vllm-python", type=Path, required=True, help="that of an environment with an official wheel")
    parser.add_argument("--record", type=Path, help="append each case and vLLM's outcome, as the tests read them")
    options = parser.parse_args()
    if unknown := set(options.kinds) - set(KINDS):
        parser.error(f"There is no kind {unknown.pop()}.")
    totals = compare_schedulers(
        options.vllm_python,
        options.cases,
        kinds=options.kinds,
        offloads=[options.offload],
        first=options.first,
        record=options.record,
    )
    return int(totals["identical"] < totals["cases"])


if __name__ == "__main__":
    sys.exit(main())
