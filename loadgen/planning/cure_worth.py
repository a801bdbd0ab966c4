"""What mending each cause of cache misses is worth: a trace simulated as it is, and as if mended."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from loadgen.analysis.run.summary import Summary
from loadgen.core.warnings import Caveat, Kind
from loadgen.sim.setup import Setup
from loadgen.sim.simulate import simulate_setup
from loadgen.workload.load import Load
from loadgen.workload.traces.inspection import Cure, Inspection
from loadgen.workload.traces.misses.causes import MENDABLE

MOST_TASKS = 200  # unless --limit says otherwise


def add_cures(found: Inspection, load: Load, setup: Setup) -> None:
    """With the most of the inspected numbers of agents that the tasks can keep busy."""
    if not (causes := [miss.cause for miss in found.misses if miss.cause in MENDABLE]):
        return
    if found.format == "workload":  # a captured run, which can be mended only as a whole
        causes = ["all"]
    tasks = min(found.tasks - found.subagents, load.limit or MOST_TASKS)
    agents = max((need.agents for need in found.kv_tokens if need.agents <= tasks), default=tasks)
    load = replace(load, agents=agents, limit=tasks, time_scale=0.0 if found.last_arrival_s else 1.0)
    before = _simulated(setup, load)
    if before.too_long:
        found.warnings.append(
            Caveat(
                Kind.LEFT_OUT, f"The simulated rates leave out {before.too_long:,} tasks that outgrow --max-model-len."
            )
        )
    for cause in [*causes, "all"] if len(causes) > 1 else causes:
        rate = _simulated(setup, replace(load, mend=cause)).tasks_per_hour
        found.cures.append(
            Cure(cause=cause, agents=agents, tasks_per_hour=before.tasks_per_hour, mended_tasks_per_hour=rate)
        )


def _simulated(setup: Setup, load: Load) -> Summary:
    with TemporaryDirectory() as folder:
        return simulate_setup(setup, load, None, out=Path(folder))
