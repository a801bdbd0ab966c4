"""A study's order of work: the arms, then their controls, then further launches in alternating order."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from loadgen.analysis.run.summarize import read_summary
from loadgen.core.observer import Observer
from loadgen.core.secrets import mask_arguments, mask_values
from loadgen.study.arm import Arm, Bench, Job
from loadgen.study.controls import plan_controls
from loadgen.study.findings import Findings
from loadgen.study.folder import (
    AGENTS,
    LaunchRecord,
    launch_folder,
    launches_of,
    read_launch,
    save_launch,
    save_study,
    shelve,
)
from loadgen.study.scenario.scenario import Scenario
from loadgen.workload.load import Load


class Rounds:
    def __init__(self, scenario: Scenario, bench: Bench, folder: Path, observer: Observer) -> None:
        self.findings = Findings(scenario, folder)
        self._scenario = scenario
        self._bench = bench
        self._folder = folder
        self._observer = observer
        self._digest = cache(_digest)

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

    def kept(self, arm: Arm, number: int) -> LaunchRecord | None:
        """An earlier launch with the same settings, which finished without an error."""
        folder = launch_folder(self._folder, arm.name, number)
        record = read_launch(folder)
        if record is None or record.failure or record.settings != self._settings(arm) or not (folder / AGENTS).exists():
            return None
        return None if record.incomplete or read_summary(folder / AGENTS).errored else record

    def _round(self, arms: Sequence[Arm], number: int) -> None:
        jobs = []
        for arm in arms:
            job = Job(arm, number, launch_folder(self._folder, arm.name, number))
            if record := self.kept(arm, number):
                self._enter(job, record, " (kept from an earlier run)")
            else:
                jobs.append(job)
        settings = {job.arm.name: self._settings(job.arm) for job in jobs}
        self._observer.stage(", ".join(job.arm.name for job in jobs))
        for job, record in self._bench.measure(jobs):
            record.settings = settings[job.arm.name]
            save_launch(job.folder, record)
            self._shelve_other_settings(job.arm, record)
            self._enter(job, record)
            if not self._scenario.simulated:  # so that a killed study still opens
                save_study(self.findings.study("interrupted"))

    def _shelve_other_settings(self, arm: Arm, newest: LaunchRecord) -> None:
        """`loadgen compare` takes every launch in an arm's folder for one configuration."""
        for folder in launches_of(self._folder, arm.name):
            if (record := read_launch(folder)) is None or record.settings != newest.settings:
                shelve(folder)

    def _enter(self, job: Job, record: LaunchRecord, remark: str = "") -> None:
        summary = self.findings.add(job, record)
        name = job.arm.name + (f", launch {job.number}" if job.number > 1 else "")
        if not self._scenario.simulated:
            result = f"{summary.tasks_per_hour or 0:,.0f} tasks an hour" if summary else record.failure
            self._observer.note(f"{name}: {result}{remark}")

    def _settings(self, arm: Arm) -> dict[str, Any]:
        """As JSON gives them back, with a digest of each file that they name, since an edit changes the result too."""
        settings = self._bench.settings(arm) | {
            "flags": mask_arguments(arm.flags.arguments()) if arm.flags else None,
            "model_of_arm": arm.flags and arm.flags.model,
            "workload": _changed(arm.load),
            "plain": [_changed(load) for load in self._scenario.plain_loads().values()],
        }
        settings = mask_values(msgspec.json.decode(msgspec.json.encode(settings, enc_hook=str)))
        return dict(settings, digests={name: self._digest(name) for name in sorted(_paths_in(settings))})


def _changed(load: Load) -> dict[str, Any]:
    """Only what differs from the defaults, so that a later version's new setting does not void a finished arm."""
    defaults = asdict(Load())
    return {name: value for name, value in asdict(load).items() if value != defaults[name]}


def _paths_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield from (part for part in {value, *value.split(",")} if part.startswith("/"))
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _paths_in(item)


def _digest(name: str) -> str:
    """Of a file, or of a folder's code and model config. Of a long file only the size and the first 64 MiB count."""
    digest, path = hashlib.sha256(), Path(name)
    with suppress(OSError):
        for file in sorted([*path.glob("*.py"), *path.glob("config.json")]) or [path] * path.is_file():
            with file.open("rb") as content:
                digest.update(b"%d:%b" % (file.stat().st_size, content.read(2**26)))
    return digest.hexdigest()[:16]
