"""What mending each cause of cache misses is worth: a log simulated as it is, and as if mended."""

from dataclasses import replace

from loadgen.analysis.run.summary import Summary
from loadgen.core.errors import InputError
from loadgen.core.warnings import Caveat, Kind
from loadgen.live.fleet.parallel_jobs import open_runner
from loadgen.planning.candidate import Candidate
from loadgen.planning.capacity import Capacities
from loadgen.planning.memory import Memory
from loadgen.planning.options import Goals
from loadgen.sim.setup import Setup
from loadgen.workload.load import Load
from loadgen.workload.sources import sessions_of
from loadgen.workload.traces.inspection import Cure, Inspection
from loadgen.workload.traces.misses.causes import MENDABLE

MOST_TASKS = 200  # unless --limit says otherwise


def add_cures(found: Inspection, load: Load, setup: Setup) -> None:
    """With the most of the inspected numbers of agents that the tasks can keep busy."""
    if not (causes := [miss.cause for miss in found.misses if miss.cause in MENDABLE]):
        return
    if found.format == "workload":  # a captured run, which can be mended only as a whole
        causes = ["all"]
    causes += ["all"] * (len(causes) > 1)
    tasks = min(found.tasks - found.subagents, load.limit or MOST_TASKS)
    agents = max((need.agents for need in found.kv_tokens if need.agents <= tasks), default=tasks)

    def simulated(cause: str | None) -> Summary:
        sessions, yours = sessions_of(replace(load, limit=tasks, mend=cause)), Candidate(setup=setup)
        capacities = Capacities(sessions, Goals(), memory)
        if (trial := capacities.trial(yours, agents, "sure")) is None:
            raise InputError(str(capacities.refusal(yours, [agents], "sure")))
        return trial.summary

    with open_runner() as run:
        memory = Memory(run)
        before, *mended = memory.each("Simulating the cures", simulated, [None, *causes])
    if before.too_long:
        cause = f"The simulated rates leave out {before.too_long:,} tasks that outgrow --max-model-len."
        found.warnings.append(Caveat(Kind.LEFT_OUT, cause))
    found.cures += (
        Cure(
            cause=cause, agents=agents, tasks_per_hour=before.tasks_per_hour, mended_tasks_per_hour=after.tasks_per_hour
        )
        for cause, after in zip(causes, mended, strict=True)
    )
