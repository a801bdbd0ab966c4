"""Where only one of two arms drafts: the acceptance length at which they would tie."""

from collections.abc import Callable
from dataclasses import replace as replace_fields
from pathlib import Path
from typing import cast

from msgspec.structs import replace

from loadgen.analysis.comparison.results import Comparison
from loadgen.analysis.run.server_counters import acceptance_by_position
from loadgen.core.errors import InputError
from loadgen.core.records import Run
from loadgen.core.vllm.draft_rates import length_of, rates_for
from loadgen.core.warnings import Caveat, Kind
from loadgen.sim.acceptance.break_even import find_break_even
from loadgen.sim.acceptance.rates import DraftRates, published_for
from loadgen.sim.fleet.routing import Deployment, SimulatedRouting
from loadgen.sim.recorded_run import RecordedRun, open_recorded_run
from loadgen.sim.setup import Setup
from loadgen.sim.simulation import Simulation, tasks_per_hour
from loadgen.workload.load import Load
from loadgen.workload.sources import sessions_of

MOST_TASKS = 192
TASKS_AN_AGENT = 3  # where that is more
WINDOW_STEPS, STEPS_AN_AGENT = 600, 20


def add_break_even(
    comparison: Comparison, baseline: Path, candidate: Path, resolve: Callable[[RecordedRun], Setup]
) -> Comparison:
    """Only the effect of acceptance is simulated: the tie is sought from the drafting arm's own result."""
    change, adds = comparison.change, comparison.adds_speculation
    if comparison.interval is None or change is None or change <= -1 or not (adds or comparison.drops_speculation):
        return comparison
    try:
        recording = open_recorded_run(candidate if adds else baseline, several_engines=True)
        if not (rates := acceptance_by_position(recording.run.info)):
            return comparison
        simulation = _simulation(recording, resolve(recording), DraftRates(tuple(rates), "measured"))
        tie = _tie(recording, simulation, 1 + change if adds else 1 / (1 + change), length_of(rates))
    except InputError as error:
        warning = Caveat(
            Kind.UNKNOWN_FIGURE,
            f"The draft acceptance at which speculation would break even could not be simulated. {error}",
        )
        return replace(comparison, warnings=[*comparison.warnings, warning])
    drafter, published = simulation.server.drafter, published_for(simulation.server)
    return replace(
        comparison,
        speculation=f"{drafter.method}-{drafter.tokens}",
        break_even_length=tie,
        published_lengths=(published.lowest, published.highest),
        turning_acceptance=tie and round(rates_for(tie, drafter.tokens)[0], 2),
        acceptance_can_turn=tie is not None,
    )


def _simulation(recording: RecordedRun, setup: Setup, rates: DraftRates) -> Simulation:
    info = recording.run.info
    routing = (recording.replicas > 1 and info.settings.get("routing")) or "sticky"
    return Simulation(
        server=setup.start(),
        hardware=setup.hardware,
        agents=info.agents,
        acceptance=rates,
        deployment=Deployment(recording.replicas, cast(SimulatedRouting, routing)),
        sampled=False,
    )


def _tie(recording: RecordedRun, simulation: Simulation, ratio: float, length: float) -> float | None:
    run, seed = recording.run, recording.run.info.seed or 0
    tasks = recording.tasks[: max(MOST_TASKS, TASKS_AN_AGENT * simulation.agents)]
    load = recording.filled_in(Load())
    sessions = sessions_of(load, recording.workload(load)) if run.info.window else None

    def run_of(simulation: Simulation) -> Run:
        if sessions is None:
            return simulation.run(tasks, seed)
        window = simulation.window(sessions, seed)
        window.measure(steps=max(WINDOW_STEPS, STEPS_AN_AGENT * simulation.agents))
        return window.run

    was_simulated = run.info.source == "simulated" and "url" not in run.info.settings
    own = run if was_simulated and not sessions and len(tasks) == len(run.tasks) else run_of(simulation)
    drafts = own.info.calibration.drafts if own.info.calibration else None

    def speed_with(rates: DraftRates) -> float:
        return tasks_per_hour(run_of(replace_fields(simulation, acceptance=rates))) / (tasks_per_hour(own) or 1)

    share = drafts.decode_share if drafts else 1
    return find_break_even(ratio, length, simulation.server.drafter.tokens, share, speed_with)
