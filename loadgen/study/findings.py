"""From the launches in a study's folder to its summaries, comparisons and warnings."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Literal

from loadgen.analysis.comparison.compare import compare_runs
from loadgen.analysis.comparison.results import Comparison
from loadgen.analysis.comparison.same_work import apart
from loadgen.analysis.run.summarize import read_summary, summarize
from loadgen.analysis.run.summary import Summary
from loadgen.core.records import Run
from loadgen.core.run_folder import read_run
from loadgen.core.secrets import mask_text
from loadgen.live.fleet.parallel_jobs import open_runner
from loadgen.lossless.check.compare import compare_lossless
from loadgen.lossless.results import LosslessComparison
from loadgen.sim.resolve import resolve_setup
from loadgen.sim.sizing.cards import find_card
from loadgen.sim.timing.profile import load_profile
from loadgen.study.arm import Arm, Job
from loadgen.study.break_even import add_break_even
from loadgen.study.controls import Controls
from loadgen.study.folder import AGENTS, LOSSLESS, LOSSLESS_FLOOR, LaunchRecord, launch_folder, plain_folder
from loadgen.study.results import ArmReport, Study
from loadgen.study.scenario.scenario import Scenario

STEADY_HOST = 0.1  # how far one stream's speed may differ between two launches of the same server

# A run's warnings name flags that `loadgen study` does not have.
_KEYS_FOR_FLAGS = {
    "--acceptance, or --like a run that measured it": "the arm a simulation.acceptance",
    "--duration": "workload.duration",
    "--dcgm-url": "energy.dcgm_url",
    "--metrics-url": "connection.metrics_url",
    "--stall-timeout": "connection.stall_timeout",
    "--timeout": "connection.timeout",
}


@dataclass
class Findings:
    """What the study has learnt so far."""

    scenario: Scenario
    folder: Path
    controls: Controls = field(default_factory=Controls)
    records: dict[str, list[LaunchRecord]] = field(default_factory=lambda: defaultdict(list))
    runs: dict[str, dict[Path, Run]] = field(default_factory=lambda: defaultdict(dict))  # of the launches that worked

    def add(self, job: Job, record: LaunchRecord) -> Summary | None:
        self.records[job.arm.name].append(record)
        if record.failure:
            return None
        run = self.runs[job.arm.name][job.folder / AGENTS] = read_run(job.folder / AGENTS)
        return summarize(run)

    def arms_in_order(self) -> list[Arm]:
        """Each control follows the first candidate that it serves."""
        by_name = {arm.name: arm for arm in self.controls.arms}
        ordered = []
        for arm in self.scenario.arms:
            ordered.append(arm)
            served = (name for (candidate, _), name in self.controls.names.items() if candidate == arm.name)
            ordered += [by_name.pop(name) for name in served if name in by_name]
        return ordered

    def study(self, status: Literal["finished", "interrupted"]) -> Study:
        scenario, arms = self.scenario, self.arms_in_order()
        summaries = {arm.name: _median(self.runs[arm.name]) for arm in arms if self.runs[arm.name]}
        details = {arm.name: self._report(arm) for arm in arms}
        candidates = [arm for arm in arms if arm.name in summaries and arm.baseline in summaries]
        lossless = {arm.name: check for arm in candidates if (check := self._check_answers(arm))}
        comparisons = {arm.name: self._compare(arm, details, lossless.get(arm.name)) for arm in candidates}
        if status == "finished":
            comparisons = self._with_break_evens(comparisons, summaries)
        simulated = scenario.simulated or any(summary.source == "simulated" for summary in summaries.values())
        return Study(
            name=scenario.name,
            description=scenario.keys.description,
            source="simulated" if simulated else "measured",
            status=status,
            folder=str(self.folder),
            arms=summaries,
            comparisons=comparisons,
            details=details,
            lossless=lossless,
            warnings=list(self._warnings(status, summaries, comparisons)),
        )

    def _report(self, arm: Arm) -> ArmReport:
        records, folders = self.records[arm.name], self.runs[arm.name]
        return ArmReport(
            role=arm.role,
            label=arm.label,
            command=records[0].command if records else None,
            url=arm.url and mask_text(arm.url),
            baseline=arm.baseline,
            control=self.controls.names.get((arm.name, "control")),
            reverse_control=self.controls.names.get((arm.name, "reverse_control")),
            runs=[str(folder.relative_to(self.folder)) for folder in folders],
            plain_tokens_per_s={
                streams: _tokens_per_s([plain_folder(folder.parent, streams) for folder in folders])
                for streams in (self.scenario.plain_loads() if folders else ())
            },
            failure=None
            if folders
            else _for_a_study(str(records[0].failure if records else "It has not been run yet.")),
        )

    def _check_answers(self, arm: Arm) -> LosslessComparison | None:
        ours, theirs = (launch_folder(self.folder, name, 1) for name in (str(arm.baseline), arm.name))
        if not self.scenario.lossless or not (ours / LOSSLESS).exists() or not (theirs / LOSSLESS).exists():
            return None
        floor = ours / LOSSLESS_FLOOR
        return compare_lossless(ours / LOSSLESS, theirs / LOSSLESS, floor if floor.exists() else None)

    def _compare(self, arm: Arm, details: dict[str, ArmReport], answers: LosslessComparison | None) -> Comparison:
        def runs(name: str | None) -> list[Run]:
            return list(self.runs[name].values()) if name else []

        report = details[arm.name]
        comparison = compare_runs(
            runs(arm.baseline),
            runs(arm.name),
            control=runs(report.control),
            reverse_control=runs(report.reverse_control),
        )
        if streams := max(report.plain_tokens_per_s, default=None):
            ours, theirs = details[str(arm.baseline)].plain_tokens_per_s[streams], report.plain_tokens_per_s[streams]
            comparison.plain_change = theirs / ours - 1 if ours and theirs else None
        if report.control and comparison.source == "measured":
            comparison.warnings += unsteady_host(details[str(arm.baseline)], details[report.control])
        if self.scenario.lossless and not self.scenario.simulated:
            comparison.answers = answers.verdict if answers else "inconclusive"
        if comparison.answers == "not_equivalent" and comparison.verdict == "faster":
            comparison.verdict = "inconclusive"
        return comparison

    def _with_break_evens(
        self, comparisons: dict[str, Comparison], summaries: dict[str, Summary]
    ) -> dict[str, Comparison]:
        drafting = [name for name in comparisons if comparisons[name].adds_speculation]
        jobs = [partial(_with_break_even, self.scenario, comparisons[name], summaries[name]) for name in drafting]
        with open_runner() as run:
            return comparisons | {drafting[index]: comparison for index, comparison in run(jobs)}

    def _warnings(
        self, status: str, summaries: dict[str, Summary], comparisons: dict[str, Comparison]
    ) -> Iterator[str]:
        """A warning that several arms share stands once, and names them."""
        if status == "interrupted":
            yield "This study is partial. Run the same command again: it keeps the finished arms and does the rest."
        yield from (*self.scenario.warnings, *self.controls.warnings)
        arms_of: dict[str, dict[str, None]] = defaultdict(dict)
        for name in (arm.name for arm in self.arms_in_order()):
            records = self.records[name]
            texts = [text for record in records for text in record.warnings]
            if name in summaries:
                texts += [f"A launch failed, and is left out. {record.failure}" for record in records if record.failure]
                texts += map(_for_a_study, summaries[name].warnings)
                texts += comparisons[name].warnings if name in comparisons else []
            for text in texts:
                arms_of[text][name] = None
        for text, names in arms_of.items():
            shared_by_all = len(names) > 1 and names.keys() >= summaries.keys()
            yield text if shared_by_all else f"{', '.join(names)}: {text}"


def unsteady_host(baseline: ArmReport, control: ArmReport) -> Iterator[str]:
    """One short stream needs next to no KV cache, so on it the control repeats the baseline."""
    ours, theirs = baseline.plain_tokens_per_s.get(1), control.plain_tokens_per_s.get(1)
    if ours and theirs and apart(ours, theirs, STEADY_HOST):
        yield (
            f"At one stream the baseline made {ours:,.1f} tokens a second and its control {theirs:,.1f}, though they "
            "should be alike. The host's speed varied, so the change may be its doing. More --launches even that out."
        )


def _for_a_study(warning: str) -> str:
    for flags, keys in _KEYS_FOR_FLAGS.items():
        warning = warning.replace(flags, keys)
    return warning


def _with_break_even(scenario: Scenario, comparison: Comparison, candidate: Summary) -> Comparison:
    card, profile = scenario.card, scenario.profile
    if not scenario.simulated and (metered := find_card(candidate.card or "")):
        card, profile = None, profile if profile and load_profile(profile).card == metered else None
    return add_break_even(
        comparison, Path(str(candidate.folder)), partial(resolve_setup, scenario.simulated_model, card, profile, ())
    )


def _median(runs: dict[Path, Run]) -> Summary:
    summaries = sorted((summarize(run, folder) for folder, run in runs.items()), key=lambda s: s.tasks_per_hour or 0)
    return summaries[(len(summaries) - 1) // 2]


def _tokens_per_s(folders: Sequence[Path]) -> float | None:
    summaries = map(read_summary, folders)
    rates = [
        summary.output_tokens_per_s for summary in summaries if summary.output_tokens_per_s and not summary.errored
    ]
    return fmean(rates) if rates else None
