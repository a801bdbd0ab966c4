"""`loadgen study`: the arms, then their controls, then further launches in alternating order; and its dry run."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from msgspec import Struct

from loadgen.analysis.run.steady_window import LONGEST_WINDOW_S
from loadgen.core.errors import InputError, Interrupted
from loadgen.core.observer import Observer
from loadgen.core.result import Result
from loadgen.core.run_folder import read_info
from loadgen.core.secrets import mask_text
from loadgen.core.vllm.flags import Flags
from loadgen.core.warnings import Caveat, Kind
from loadgen.live.launcher import START_AND_STOP_S
from loadgen.live.telemetry.exporter import Exporter
from loadgen.study.arms import Arm, Bench, Job
from loadgen.study.benches import RealBench, SimulatedBench
from loadgen.study.checks import flag_warnings, version_started, why_not_on, why_unservable
from loadgen.study.compare import add_requirements
from loadgen.study.controls import BLOCKS_FLAG, SEQUENCES_FLAG, plan_controls
from loadgen.study.findings import Findings
from loadgen.study.folder import (
    AGENTS,
    LaunchRecord,
    claimed,
    launch_folder,
    launches_of,
    plain_folder,
    save_launch,
    save_study,
    shelve,
)
from loadgen.study.results import Study
from loadgen.study.resume import Resume
from loadgen.study.scenario import Overrides, Scenario, load_scenario
from loadgen.workload.sources import make_workload

_SIZING = (BLOCKS_FLAG, SEQUENCES_FLAG, "max-model-len")


def run_study(
    scenario: Path | str,
    *,
    simulate: bool = False,
    out: Path | str | None = None,
    metrics_port: int | None = None,
    metrics_host: str | None = None,
    observer: Observer | None = None,
    **overrides: Any,
) -> Study:
    """Run a scenario's arms and their controls, write the study's folder, and return what it found.

    `scenario` is a file or a shipped scenario's name. `overrides` are the options of `loadgen study`, such as `model`,
    `card` and `agents`, and win over it. Finished arms in `out` are kept. An arm that fails is reported in `details`.
    With `max_loss`, `failed` is also true where a candidate is slower by more than that share, and with
    `require` where it misses a rule. Ctrl-C raises `Interrupted`, which names the folder.
    """
    if simulate and metrics_port is not None:
        raise InputError("A simulation has nothing to watch. Leave out --metrics-port, or try it on `loadgen serve`.")
    loaded, observer = load_scenario(scenario, simulate, Overrides(**overrides), out), observer or Observer()
    make_workload(loaded.arms[0].load)
    with Exporter(metrics_port, metrics_host) as exporter:
        bench = SimulatedBench(loaded) if simulate else RealBench(loaded, observer, exporter.observer)
        bench.check(loaded.arms)
        return _conduct(loaded, bench, loaded.folder, observer)


def _conduct(scenario: Scenario, bench: Bench, folder: Path, observer: Observer) -> Study:
    with claimed(folder, simulated=scenario.simulated):
        rounds = Rounds(scenario, bench, folder, observer)
        save_study(rounds.findings.study("interrupted"))
        try:
            rounds.run()
            observer.stage("Comparing")
            study = rounds.findings.study("finished")
            add_requirements(study, scenario.rules)
        except BaseException as error:
            save_study(rounds.findings.study("interrupted"))
            if isinstance(error, KeyboardInterrupt):
                raise Interrupted(folder) from None
            raise
        save_study(study)
        return study


class Rounds:
    def __init__(self, scenario: Scenario, bench: Bench, folder: Path, observer: Observer) -> None:
        self.findings = Findings(scenario, folder)
        self._scenario = scenario
        self._bench = bench
        self._folder = folder
        self._observer = observer
        self._resume = Resume(scenario, bench)

    def run(self) -> None:
        scenario, findings = self._scenario, self.findings
        self._round(scenario.arms, 1)
        servers = {name: next(iter(runs.values())).info.server for name, runs in findings.runs.items() if runs}
        keys = scenario.keys
        findings.controls = plan_controls(scenario.arms, servers, cut=keys.controls, reverse=keys.reverse_controls)
        self._round(findings.controls.arms, 1)
        working = [arm for arm in (*scenario.arms, *findings.controls.arms) if findings.runs[arm.name]]
        for number in range(2, 1 + (1 if scenario.simulated else keys.launches)):
            self._round(working if number % 2 else working[::-1], number)  # so that a drift favours no arm

    def _round(self, arms: Sequence[Arm], number: int) -> None:
        self._observer.stage("Looking for finished arms")
        jobs = []
        for arm in arms:
            job = Job(arm, number, launch_folder(self._folder, arm.name, number))
            if record := self._resume.kept(arm, job.folder):
                self._enter(job, record, " (kept from an earlier run)")
            else:
                jobs.append(job)
        for together in [jobs] if self._scenario.simulated else [[job] for job in jobs]:
            self._measure(together)

    def _measure(self, jobs: Sequence[Job]) -> None:
        names = [job.arm.name for job in jobs]
        self._observer.stage(", ".join(names))
        settings = {job.arm.name: self._resume.settings(job.arm) for job in jobs}
        self.findings.begun.update(names)
        if not self._scenario.simulated:  # so that a killed study still opens, and says where it was
            save_study(self.findings.study("interrupted"))
        for job, record in self._bench.measure(jobs):
            self._resume.sign(record, job.arm, settings[job.arm.name])
            save_launch(job.folder, record)
            self._shelve_stale_launches(job)
            self._enter(job, record)

    def _shelve_stale_launches(self, newest: Job) -> None:
        """`loadgen compare` takes every launch in an arm's folder for one configuration."""
        in_use = (newest.folder, *(run.parent for run in self.findings.runs[newest.arm.name]))
        for folder in launches_of(self._folder, newest.arm.name):
            if folder not in in_use and not self._resume.kept(newest.arm, folder):
                shelve(folder)

    def _enter(self, job: Job, record: LaunchRecord, remark: str = "") -> None:
        summary = self.findings.add(job, record)
        name = job.arm.name + (f", launch {job.number}" if job.number > 1 else "")
        if not self._scenario.simulated:
            rate = summary and summary.tasks_per_hour
            result = f"{rate:,.0f} tasks an hour" if rate else record.failure or "done, but its rate is unknown"
            self._observer.note(f"{name}: {result}{remark}")


class PlannedArm(Struct, kw_only=True):
    command: str | None
    stop: str | None
    url: str | None
    launches: int  # those still to make
    seconds: float | None  # of each: simulated load, and an assumed start


class DryRun(Result, kw_only=True):
    folder: str
    arms: dict[str, PlannedArm]
    seconds: float | None
    warnings: list[Caveat]


def dry_run(name: Path | str, overrides: Overrides, out: Path | None) -> DryRun:
    scenario = load_scenario(name, False, overrides, out)
    make_workload(scenario.arms[0].load)
    folder = scenario.folder
    refusals = filter(None, (why_unservable(scenario, arm) for arm in scenario.arms))
    warnings = [
        *(Caveat(Kind.MAY_NOT_START, f"The study would not start. {refusal}") for refusal in refusals),
        *scenario.warnings,
    ]
    warnings += flag_warnings(scenario)
    doubts = {arm.written_for: problem for arm in scenario.arms if (problem := why_not_on(arm.release, scenario, arm))}
    if doubts and not any(arm.stated_version or version_started(scenario, arm) for arm in scenario.arms):
        overrides = replace(overrides, vllm_version=min(doubts))
        warnings.append(Caveat(Kind.OTHER_RELEASE, f"This is worked out for vLLM {min(doubts)}. {doubts[min(doubts)]}"))
    arms, load_s = list(scenario.arms), dict[str, float]()
    with TemporaryDirectory() as scratch:
        try:
            rehearsal = _rehearse(load_scenario(name, True, overrides, scratch), Path(scratch))
        except InputError as error:
            warnings.append(
                Caveat(
                    Kind.UNKNOWN_FIGURE,
                    f"The time and the controls are unknown, since the study cannot be simulated. {error}",
                )
            )
        else:
            load_s = {arm: _load_s(rehearsal, arm) for arm, runs in rehearsal.runs.items() if runs}
            arms += [_for_real(control, rehearsal, scenario) for control in rehearsal.controls.arms]
            failures = ((arm, records[0].failure) for arm, records in rehearsal.records.items() if records)
            warnings += [
                Caveat(Kind.MAY_NOT_START, f"{arm}, by simulation: {failure}") for arm, failure in failures if failure
            ]
    if len(arms) > len(scenario.arms):
        warnings.append(
            Caveat(
                Kind.ASSUMED,
                "The controls are those that the simulator expects. The servers' own KV sizes will decide.",
            )
        )
    if scenario.lossless:
        warnings.append(Caveat(Kind.LEFT_OUT, "The time leaves out the lossless recordings."))
    resume = Resume(scenario, RealBench(scenario, Observer()))
    planned = {arm.name: _planned(arm, scenario, resume, folder, load_s.get(arm.name)) for arm in arms}
    total_s = sum(arm.launches * (arm.seconds or START_AND_STOP_S) for arm in planned.values()) if load_s else None
    return DryRun(folder=str(folder), arms=planned, seconds=total_s, warnings=list(dict.fromkeys(warnings)))


def _rehearse(scenario: Scenario, scratch: Path) -> Findings:
    one_seed = scenario.keys.simulation.model_copy(update={"seeds": 1})
    scenario = replace(scenario, keys=scenario.keys.model_copy(update={"simulation": one_seed}))
    bench = SimulatedBench(scenario)
    bench.check(scenario.arms)
    rounds = Rounds(scenario, bench, scratch, Observer())
    rounds.run()
    return rounds.findings


def _load_s(rehearsal: Findings, arm: str) -> float:
    launch = next(iter(rehearsal.runs[arm])).parent
    folders = [launch / AGENTS, *(plain_folder(launch, streams) for streams in rehearsal.scenario.plain_loads())]
    return sum(map(_real_s, folders))


def _real_s(folder: Path) -> float:
    """A simulated window may be longer than a real one, which stops at ten minutes."""
    info = read_info(folder)
    if not info.window:
        return info.wall_s or 0
    return (info.window.start_s or 0) + (info.settings.get("duration") or min(info.wall_s or 0, LONGEST_WINDOW_S))


def _for_real(control: Arm, rehearsal: Findings, scenario: Scenario) -> Arm:
    """The simulated control's size and context, on the real arm's flags and load."""
    arms = {arm.name: arm for arm in scenario.arms}
    candidate = next(arms[name] for (name, _), its in rehearsal.controls.names.items() if its == control.name)
    model = arms[str(candidate.baseline)] if control.role == "control" else candidate
    sizing = {name: value for name, value in (control.flags or Flags()).values.items() if name in _SIZING}
    return replace(control, flags=(model.flags or Flags()).override(Flags(sizing).arguments()), load=model.load)


def _planned(arm: Arm, scenario: Scenario, resume: Resume, folder: Path, load_s: float | None) -> PlannedArm:
    flags, commands = arm.flags or Flags(), scenario.commands_of(arm)
    launches = (launch_folder(folder, arm.name, number + 1) for number in range(scenario.keys.launches))
    stop = None if arm.url else commands.launch(flags).stop
    return PlannedArm(
        command=None if arm.url else commands.shown(flags),
        stop=stop and mask_text(stop),
        url=arm.url and mask_text(arm.url),
        launches=sum(resume.kept(arm, launch) is None for launch in launches),
        seconds=load_s and load_s + (0 if arm.url else START_AND_STOP_S),
    )
