"""From the launches in a study's folder to its summaries, comparisons and warnings."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Literal

from loadgen.analysis.comparison.launches import median_summary
from loadgen.analysis.comparison.results import Comparison
from loadgen.analysis.run.summarize import read_summary, summarize
from loadgen.analysis.run.summary import Summary
from loadgen.core.errors import InputError
from loadgen.core.records import Run
from loadgen.core.run_folder import read_run
from loadgen.core.secrets import mask_arguments, mask_text
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.server_settings import with_config_file
from loadgen.core.warnings import Caveat, Kind
from loadgen.live.fleet.parallel_jobs import open_runner
from loadgen.lossless.check.compare import compare_lossless
from loadgen.lossless.results import LosslessComparison
from loadgen.study.arm import Arm, Job
from loadgen.study.break_even import add_break_even
from loadgen.study.controls import Controls
from loadgen.study.folder import AGENTS, LOSSLESS, LOSSLESS_FLOOR, LaunchRecord, launch_folder, plain_folder
from loadgen.study.judging import judge
from loadgen.study.prediction import check_prediction
from loadgen.study.ranking import ranked
from loadgen.study.results import ArmReport, Study
from loadgen.study.scenario.arms import distinct_flags, other_choices
from loadgen.study.scenario.scenario import Scenario
from loadgen.study.warnings import study_warnings, with_keys_for_flags


@dataclass
class Findings:
    """What the study has learnt so far."""

    scenario: Scenario
    folder: Path
    controls: Controls = field(default_factory=Controls)
    records: dict[str, list[LaunchRecord]] = field(default_factory=lambda: defaultdict(list))
    runs: dict[str, dict[Path, Run]] = field(default_factory=lambda: defaultdict(dict))  # of the launches that worked
    begun: set[str] = field(default_factory=set)

    def add(self, job: Job, record: LaunchRecord) -> Summary | None:
        self.records[job.arm.name].append(record)
        if record.failure:
            return None
        run = self.runs[job.arm.name][job.folder / AGENTS] = read_run(job.folder / AGENTS)
        if (flags := self.scenario.flags_to_record(job.arm)) is not None:
            with suppress(InputError):  # a --config file may lie where only the server sees it
                flags = with_config_file(Flags.parse(flags)).with_environment()
            run.info.server.args = mask_arguments(flags)  # a run cannot tell no flags from unknown ones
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
        summaries = {arm.name: median_summary(self.runs[arm.name]) for arm in arms if self.runs[arm.name]}
        details = {arm.name: self._report(arm) for arm in arms}
        candidates = [arm for arm in arms if arm.name in summaries and arm.baseline in summaries]
        lossless = {arm.name: check for arm in candidates if (check := self._check_answers(arm))}
        runs: dict[str | None, list[Run]] = {name: list(self.runs[name].values()) for name in summaries}
        comparisons = {arm.name: judge(scenario, arm, runs, details, lossless.get(arm.name)) for arm in candidates}
        if status == "finished":
            comparisons |= self._with_break_evens(candidates, comparisons, summaries)
        simulated = scenario.simulated or any(summary.source == "simulated" for summary in summaries.values())
        study = Study(
            name=scenario.name,
            description=scenario.keys.description,
            source="simulated" if simulated else "measured",
            status=status,
            folder=str(self.folder),
            vllm_version=scenario.release.asked_for if scenario.simulated else None,
            arms=summaries,
            comparisons=comparisons,
            details=details,
            lossless=lossless,
        )
        study = ranked(study)
        if scenario.keys.prediction and status == "finished":
            study.plan_check = check_prediction(study, scenario.keys.prediction, runs)
        study.warnings = list(
            study_warnings(
                study, [*scenario.warnings, *self.controls.warnings, *self._other_releases(details)], self.records
            )
        )
        return study

    def _report(self, arm: Arm) -> ArmReport:
        records, folders, own_arms = self.records[arm.name], self.runs[arm.name], self.scenario.arms
        interrupted = arm.name in self.begun and not records
        failure = records[0].failure if records else "It was interrupted." if interrupted else "It has not run yet."
        own = arm in own_arms
        reported = next((run.info.server.vllm_version for run in folders.values()), None)
        return ArmReport(
            role=arm.role,
            label=arm.label,
            vllm_version=arm.release.version if self.scenario.simulated else reported,
            command=records[0].command if records else None,
            url=arm.url and mask_text(arm.url),
            flags=distinct_flags(arm, own_arms, self.scenario.shared_flags) if own else [],
            choices=list(other_choices(arm, own_arms)) if own else [],
            serve_command=self.scenario.commands_of(arm).shown(arm.real_flags) if own and not arm.url else None,
            baseline=arm.baseline,
            control=self.controls.names.get((arm.name, "control")),
            reverse_control=self.controls.names.get((arm.name, "reverse_control")),
            runs=[str(folder.relative_to(self.folder)) for folder in folders],
            plain_tokens_per_s={
                streams: _tokens_per_s([plain_folder(folder.parent, streams) for folder in folders])
                for streams in (self.scenario.plain_loads() if folders else ())
            },
            failure=None if folders else with_keys_for_flags(str(failure)),
            interrupted=interrupted,
        )

    def _other_releases(self, details: Mapping[str, ArmReport]) -> Iterator[Caveat]:
        pairs = ((arm.stated_version, details[arm.name].vllm_version) for arm in self.scenario.arms)
        for stated, found in () if self.scenario.simulated else dict.fromkeys(pairs):
            if stated and found and stated != found:
                yield Caveat(Kind.OTHER_RELEASE, f"The scenario is for vLLM {stated}, and was measured on {found}.")

    def _check_answers(self, arm: Arm) -> LosslessComparison | None:
        ours, theirs = (launch_folder(self.folder, name, 1) for name in (str(arm.baseline), arm.name))
        if not self.scenario.lossless or not (ours / LOSSLESS).exists() or not (theirs / LOSSLESS).exists():
            return None
        floor = ours / LOSSLESS_FLOOR
        return compare_lossless(ours / LOSSLESS, theirs / LOSSLESS, floor if floor.exists() else None)

    def _with_break_evens(
        self, candidates: Sequence[Arm], comparisons: dict[str, Comparison], summaries: dict[str, Summary]
    ) -> dict[str, Comparison]:
        drafting = [
            arm
            for arm in candidates
            if comparisons[arm.name].adds_speculation or comparisons[arm.name].drops_speculation
        ]
        jobs = [
            partial(
                add_break_even,
                comparisons[arm.name],
                Path(str(summaries[str(arm.baseline)].folder)),
                Path(str(summaries[arm.name].folder)),
                partial(self.scenario.simulated_server.setup_like, arm.flags.model if arm.flags else None),
            )
            for arm in drafting
        ]
        with open_runner() as run:
            return {drafting[index].name: comparison for index, comparison in run(jobs)}


def _tokens_per_s(folders: Sequence[Path]) -> float | None:
    summaries = map(read_summary, folders)
    rates = [
        summary.output_tokens_per_s for summary in summaries if summary.output_tokens_per_s and not summary.errored
    ]
    return fmean(rates) if rates else None
