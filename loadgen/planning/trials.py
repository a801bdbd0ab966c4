"""Simulating a setting at an agent count, and what the result means."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from loadgen.analysis.comparison.compare import simulated_change
from loadgen.analysis.comparison.results import Verdict
from loadgen.analysis.run.server_counters import moved
from loadgen.analysis.run.summarize import summarize
from loadgen.analysis.run.summary import Summary
from loadgen.core.shape import TaskShape
from loadgen.core.vllm import counters
from loadgen.planning.goals import Goals
from loadgen.planning.setting import Setting
from loadgen.sim.engine.engine import SchedulerStuck
from loadgen.sim.simulation import Simulation, typical_run
from loadgen.sim.sizing.server import Server, draft_server

T = TypeVar("T")

THRASHING_SEEDS = 3
THRASHING_PREFILL = 1.25  # times the prefill that a cache without limit would leave
THRASHING_PREEMPTIONS = 0.05  # a step
ROOMY_TASKS = 48
ROOMY_CONTEXTS = 16

Need = Literal["context", "limits", "rate"]
NEEDS: tuple[Need, ...] = ("context", "limits", "rate")  # the weightiest first


def simulate_once(
    setting: Setting, server: Server, agents: int, tasks: Sequence[TaskShape], kind: str, seed: int, seeds: int = 1
) -> Summary:
    """Further `seeds` are used only where the luck of a thrashing cache would outweigh a profile's own error."""
    hardware = setting.site.hardware
    simulation = Simulation(server=server, hardware=hardware, agents=agents, acceptance=setting.acceptance)
    runs = [simulation.run(tasks, seed)]
    if hardware.profile and moved(runs[0].info, counters.PREEMPTIONS):
        runs += [simulation.run(tasks, seed + offset) for offset in range(1, seeds)]
    run = typical_run(runs)
    run.info.workload, run.info.solve_rate = kind, setting.solve_rate
    return summarize(run)


def simulate_roomy(setting: Setting, server: Server, tasks: Sequence[TaskShape], kind: str, seed: int) -> Summary:
    """One agent, with a cache that evicts nothing that it needs: what is not reused here, no memory would keep."""
    context = server.engine.max_model_len
    blocks = ROOMY_CONTEXTS * server.layout.blocks_for(min(context, setting.longest_context))
    flags = server.flags.override(f"--num-gpu-blocks-override {blocks} --max-model-len {context}")
    return simulate_once(setting, draft_server(setting.model, server.card, flags), 1, tasks, kind, seed)


def unless_stuck(job: Callable[[], T]) -> T | str:
    """The job's result, or why its server starts and then hangs."""
    try:
        return job()
    except SchedulerStuck as error:
        return str(error)


def capacity(summary: Summary) -> float:
    """Only too small a --limit leaves no steady window."""
    return summary.steady_tasks_per_hour or summary.tasks_per_hour or 0.0


@dataclass(frozen=True, kw_only=True)
class Trial:
    setting: Setting
    server: Server
    pool: Summary  # of a fixed pool of agents
    arrivals: Summary | None  # at --rate, with the agents as a cap
    roomy: Summary
    rate: float | None
    goals: Goals
    too_long_share: float

    @property
    def agents(self) -> int:
        return self.pool.agents

    @property
    def capacity(self) -> float:
        return capacity(self.pool)

    @property
    def per_gpu(self) -> float:
        return self.capacity / self.setting.gpus

    @property
    def thrashes(self) -> bool:
        """The reuse buckets alone cannot tell, since MTP loses a block however large the cache is."""
        evicted = _new_share(self.roomy) > THRASHING_PREFILL * _new_share(self.pool)
        return evicted or (self.pool.preemptions or 0) > THRASHING_PREEMPTIONS * self.pool.steps

    @property
    def keeps_up(self) -> bool | None:
        if self.arrivals is None or self.rate is None:
            return None
        return not self.arrivals.overloaded and self.capacity > self.rate

    @property
    def strain(self) -> float | None:
        """A rate that one server cannot take would be spread over several, each with a full pool at the most."""
        return self.goals.strain(self.arrivals if self.arrivals and self.keeps_up else self.pool)

    @property
    def standing(self) -> tuple[float, bool, bool]:
        """How well it meets each of `NEEDS`. Speed counts only among equals."""
        return -self.too_long_share, (self.strain or 0) <= 1, bool(self.keeps_up)

    def against(self, baseline: "Trial") -> tuple[float, Verdict]:
        calibrations = baseline.pool.calibration, self.pool.calibration
        change, _, verdict = simulated_change(baseline.per_gpu, self.per_gpu, *calibrations)
        return change, verdict


def _new_share(summary: Summary) -> float:
    """The share of the prefill that was not a task's own history, computed again."""
    prefill = (summary.prompt_tokens or 0) - (summary.cached_tokens or 0)
    again = (summary.reusable_tokens or 0) - (summary.reused_tokens or 0)
    return 1 - again / prefill if prefill else 1.0
