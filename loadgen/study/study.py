"""`loadgen study`: the arms, then their controls, then further launches in alternating order, and a recommendation."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from loadgen.core.errors import InputError, Interrupted
from loadgen.core.observer import Observer
from loadgen.live.telemetry.exporter import Exporter
from loadgen.study.arm import Arm, Bench, Job
from loadgen.study.controls import plan_controls
from loadgen.study.findings import Findings
from loadgen.study.folder import LaunchRecord, claimed, launch_folder, launches_of, save_launch, save_study, shelve
from loadgen.study.real_bench import RealBench
from loadgen.study.requirements import add_requirements
from loadgen.study.results import Study
from loadgen.study.resume import Resume
from loadgen.study.scenario.scenario import Overrides, Scenario, load_scenario
from loadgen.study.simulated_bench import SimulatedBench
from loadgen.workload.sources import make_workload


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
