"""What a setting's simulations at one agent count mean."""

from dataclasses import dataclass
from typing import Literal

from loadgen.analysis.comparison.compare import simulated_change
from loadgen.analysis.comparison.results import Verdict
from loadgen.analysis.run.summary import Summary
from loadgen.core.accuracy import Calibration
from loadgen.planning.goals import Goals
from loadgen.planning.points import Point
from loadgen.planning.setting import Setting

THRASHING_PREFILL = 1.25  # times the prefill that a cache without limit would leave
THRASHING_PREEMPTIONS = 0.05  # a step
Need = Literal["limits", "rate"]
NEEDS: tuple[Need, ...] = ("limits", "rate")  # the weightiest first


def capacity(summary: Summary) -> float:
    """Only too small a --limit leaves no steady window."""
    return summary.steady_tasks_per_hour or summary.tasks_per_hour or 0.0


@dataclass(frozen=True, kw_only=True)
class Trial:
    point: Point
    pool: Summary  # of a fixed pool of agents
    arrivals: Summary | None  # at --rate, with the agents as a cap
    roomy: Summary  # one agent with ample memory: what is not reused there, no memory would keep
    rate: float | None
    goals: Goals

    @property
    def setting(self) -> Setting:
        return self.point.setting

    @property
    def calibration(self) -> Calibration:
        assert self.pool.calibration
        return self.pool.calibration

    @property
    def cards(self) -> int:
        return self.setting.cards * self.point.deployment.replicas

    @property
    def agents(self) -> int:
        return self.pool.agents

    @property
    def capacity(self) -> float:
        return capacity(self.pool)

    @property
    def per_gpu(self) -> float:
        return self.capacity / self.cards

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
    def standing(self) -> tuple[bool, bool]:
        """How well it meets each of `NEEDS`. Speed counts only among equals."""
        return (self.strain or 0) <= 1, bool(self.keeps_up)

    @property
    def worth(self) -> tuple[tuple[bool, bool], float]:
        """Higher is better. Where the limits are missed, it is how near they are."""
        strain = self.strain or 0
        return self.standing, 1 / strain if strain > 1 else self.per_gpu

    def against(self, baseline: "Trial") -> tuple[float, Verdict]:
        change, _, verdict = simulated_change(baseline.per_gpu, self.per_gpu, baseline.calibration, self.calibration)
        return change, verdict


def _new_share(summary: Summary) -> float:
    """The share of the prefill that was not a task's own history, computed again."""
    prefill = (summary.prompt_tokens or 0) - (summary.cached_tokens or 0)
    again = (summary.reusable_tokens or 0) - (summary.reused_tokens or 0)
    return 1 - again / prefill if prefill else 1.0
