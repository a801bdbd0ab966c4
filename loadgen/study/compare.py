"""`loadgen compare`, a study of runs that already exist, and what a study adds to a verdict: rules and break-evens."""

from collections.abc import Callable, Sequence
from dataclasses import replace as replace_fields
from functools import cache, partial
from pathlib import Path
from typing import cast

from msgspec.structs import replace

from loadgen.analysis.comparison.compare import check_max_loss, compare_runs, gate, read_launches
from loadgen.analysis.comparison.launches import ComparedArm, median_summary
from loadgen.analysis.comparison.results import Comparison
from loadgen.analysis.requirements import Rule, Rules, judge, read_rules
from loadgen.analysis.run.server_counters import acceptance_by_position
from loadgen.analysis.run.steady_window import task_rate
from loadgen.analysis.run.summary import Summary
from loadgen.core.errors import InputError
from loadgen.core.records import Run
from loadgen.core.run_folder import read_run
from loadgen.core.vllm.draft_rates import length_of, rates_for
from loadgen.core.vllm.flags import Flags
from loadgen.core.warnings import Caveat, Kind
from loadgen.sim.acceptance.break_even import find_break_even
from loadgen.sim.acceptance.rates import DraftRates, published_for
from loadgen.sim.fleet.routing import Deployment, SimulatedRouting
from loadgen.sim.recorded_run import RecordedRun, open_recorded_run
from loadgen.sim.resolve import resolve_hardware, resolve_model, resolve_setup
from loadgen.sim.setup import Setup
from loadgen.sim.simulation import Simulation
from loadgen.study.results import ArmReport, Role, Study
from loadgen.workload.load import Load
from loadgen.workload.sources import sessions_of

Name = Path | str | None

MOST_TASKS = 192
TASKS_AN_AGENT = 3  # where that is more
WINDOW_STEPS, STEPS_AN_AGENT = 600, 20


def compare_as_study(
    baseline: Path | str,
    candidate: Path | str,
    control: Name = None,
    *,
    max_loss: float | None = None,
    require: Rules = None,
    compare_loads: bool = False,
    model: Name = None,
    card: Name = None,
    profile: Name = None,
) -> Study:
    """`loadgen.compare`, in the form that every view takes. Its arms are named for their roles, and are not ranked."""
    check_max_loss(max_loss)
    rules = read_rules(require)
    if model:  # they may not be needed, and a slip in one should not pass for that
        resolve_model(model, Flags(), None, ())
    if card or profile:
        resolve_hardware(card, profile)
    folders: dict[Role, Name] = {"baseline": baseline, "candidate": candidate, "control": control}
    launches = {role: read_launches(Path(folder)) for role, folder in folders.items() if folder is not None}
    runs = {role: list(found.values()) for role, found in launches.items()}
    comparison = compare_runs(
        runs["baseline"], runs["candidate"], control=runs.get("control", ()), compare_loads=compare_loads
    )
    comparison.gate = gate(comparison, max_loss)
    resolve = partial(resolve_setup, model, card, profile, ())
    comparison = add_break_even(comparison, min(launches["baseline"]), min(launches["candidate"]), resolve)
    labels = (*_labels(Path(baseline), Path(candidate)), "control")
    details: dict[str, ArmReport] = {
        role: ArmReport(role=role, label=label, runs=[str(path) for path in found])
        for (role, found), label in zip(launches.items(), labels, strict=False)
    }
    details["candidate"].baseline, details["candidate"].control = "baseline", "control" if control else None
    study = Study(
        name=f"{labels[1]} against {labels[0]}",
        source=comparison.source,
        status="finished",
        folder=".",
        arms={role: median_summary(found) for role, found in launches.items()},
        comparisons={"candidate": comparison},
        details=details,
        warnings=[warning for warning in comparison.warnings if warning.kind is not Kind.NO_INTERVAL],
    )
    add_requirements(study, rules)
    return study


def _labels(baseline: Path, candidate: Path) -> tuple[str, str]:
    """The last two parts in which the paths differ."""
    pairs = zip(reversed(baseline.resolve().parts), reversed(candidate.resolve().parts), strict=False)
    unlike = [pair for pair in pairs if pair[0] != pair[1]][:2] or [("baseline", "candidate")]
    ours, theirs = ("/".join(reversed(parts)) for parts in zip(*unlike, strict=True))
    return ours, theirs


def rules_for_a_study(texts: Rules, *, has_candidates: bool) -> list[Rule]:
    why = "this study compares no arm with one. Give a plain number, or add an arm."
    return read_rules(texts, why_no_baseline="" if has_candidates else why)


def add_requirements(study: Study, rules: Sequence[Rule]) -> None:
    """An arm that only serves as a baseline is not judged, since the candidate may be the cure for its fault."""

    @cache
    def launches(name: str | None) -> list[Summary]:
        if name not in study.arms:
            return []
        if len(folders := study.details[name].runs) < 2:
            return [study.arms[name]]
        runs = [read_run(Path(study.folder, folder)) for folder in folders]
        return [launch.summary for launch in ComparedArm(name, runs).launches]

    baselines = {arm.baseline for arm in study.details.values()}
    study.requirements = []
    for name in study.own_arms:
        baseline, comparison = study.details[name].baseline, study.comparisons.get(name)
        own = rules if baseline else [rule for rule in rules if not rule.relative and name not in baselines]
        why_unlike = comparison.why_no_interval if comparison and not comparison.comparable else None
        found = [replace(judge(rule, launches(name), launches(baseline), why_unlike), arm=name) for rule in own]
        study.requirements += found
        if comparison:
            comparison.requirements = found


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
        return task_rate(run_of(replace_fields(simulation, acceptance=rates))).value / (task_rate(own).value or 1)

    share = drafts.decode_share if drafts else 1
    return find_break_even(ratio, length, simulation.server.drafter.tokens, share, speed_with)
