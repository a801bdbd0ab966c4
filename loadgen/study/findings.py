"""From the launches in a study's folder to its summaries, comparisons and the warnings that bear on its decision."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import partial
from math import log
from pathlib import Path
from statistics import fmean
from typing import Literal

from loadgen.analysis.comparison.comparability import apart
from loadgen.analysis.comparison.compare import compare_runs, gate
from loadgen.analysis.comparison.differences import SIZING_FLAGS, flag_settings
from loadgen.analysis.comparison.interval import UNSEEN_LAUNCHES
from loadgen.analysis.comparison.launches import median_summary
from loadgen.analysis.comparison.results import Comparison, Difference
from loadgen.analysis.run.summarize import read_summary, summarize
from loadgen.analysis.run.summary import Summary, p95_of
from loadgen.core.errors import InputError
from loadgen.core.records import Run
from loadgen.core.run_folder import read_run
from loadgen.core.secrets import mask_arguments, mask_text
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.releases.flag_table import SPELLINGS
from loadgen.core.vllm.server_settings import with_config_file
from loadgen.core.warnings import Caveat, Kind
from loadgen.live.fleet.parallel_jobs import open_runner
from loadgen.lossless.compare import compare_lossless
from loadgen.lossless.results import LosslessComparison
from loadgen.study.arms import Arm, Job, distinct_flags, other_choices
from loadgen.study.compare import add_break_even
from loadgen.study.controls import Controls
from loadgen.study.folder import AGENTS, LOSSLESS, LOSSLESS_FLOOR, LaunchRecord, launch_folder, plain_folder
from loadgen.study.results import ArmReport, PlanCheck, Study, ranked
from loadgen.study.scenario import Overrides, Scenario
from loadgen.study.scenario_file import KEYS_BY_FLAG, PredictionKeys

STEADY_HOST = 0.1  # how far one stream's speed may differ between two launches of the same server

_UNKNOWN_START = (
    "It has its own start command, of which the simulator can tell nothing. If that starts another release, give the "
    "arm a vllm_version. Otherwise run this study on real servers."
)

MAY_FALL_SHORT = 0.10  # of the baseline's rate: ten points of the gain

_SAID_BY_A_COMPARISON = (Kind.ASSUMED_ACCEPTANCE, Kind.ACCEPTANCE_FROM_TEXT, Kind.FORCED_ACCEPTANCE)
_CURES_IN_A_SCENARIO = {Kind.ASSUMED_ACCEPTANCE: "Give the arm a simulation.acceptance_length."}
# Those of vLLM, and those that `loadgen study` has too.
_STILL_FLAGS = {*SPELLINGS, *("--" + field.name.replace("_", "-") for field in fields(Overrides))}
_FLAG = re.compile(r"--[a-z][a-z-]*")
_FIGURE = re.compile(r"\d[\d,.]*")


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
        comparisons = {arm.name: _judge(scenario, arm, runs, details, lossless.get(arm.name)) for arm in candidates}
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
            study.plan_check = _check_prediction(study, scenario.keys.prediction, runs)
        study.warnings = list(
            _study_warnings(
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
            failure=None if folders else _with_keys_for_flags(str(failure)),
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


def _judge(
    scenario: Scenario,
    arm: Arm,
    runs: Mapping[str | None, Sequence[Run]],
    details: Mapping[str, ArmReport],
    answers: LosslessComparison | None,
) -> Comparison:
    baseline = next(other for other in scenario.arms if other.name == arm.baseline)
    ours, theirs = details[baseline.name], details[arm.name]
    programs = [] if arm.url or baseline.url else [scenario.commands_of(each).program() for each in (baseline, arm)]
    other_program = bool(programs) and programs[0] != programs[1]
    launched_once = len(ours.runs) == 1 or len(theirs.runs) == 1
    drift = host_drift(ours, details[theirs.control]) if theirs.control and launched_once else None
    never_relaunched = bool(arm.url or baseline.url) and not launched_once
    comparison = compare_runs(
        runs[baseline.name],
        runs[arm.name],
        control=runs.get(theirs.control, ()),
        reverse_control=runs.get(theirs.reverse_control, ()),
        compare_loads=arm.load != baseline.load,
        unseen_noise=abs(log(drift[0] / drift[1])) if drift else UNSEEN_LAUNCHES * never_relaunched,
        why_not=_UNKNOWN_START if scenario.simulated and other_program and arm.release == baseline.release else None,
    )
    comparison.differences = [each for each in comparison.differences if _was_chosen(each, baseline, arm)]
    if other_program:
        comparison.differences += _start_difference(comparison, *programs)
    comparison.gate = gate(comparison, scenario.max_loss)
    if drift:
        comparison.memory_share = None
        comparison.warnings.append(
            Caveat(
                Kind.NOT_STEADY,
                f"The host's speed varied: on one stream the baseline made {drift[0]:,.1f} tokens a second and its "
                f"control {drift[1]:,.1f}. The interval allows for that, and the cause of a loss is left open.",
                "Use --launches 3.",
            )
        )
    if streams := max(theirs.plain_tokens_per_s, default=None):
        before, after = ours.plain_tokens_per_s[streams], theirs.plain_tokens_per_s[streams]
        comparison.plain_change = after / before - 1 if before and after else None
    if scenario.lossless and not scenario.simulated:
        comparison.answers = answers.verdict if answers else "inconclusive"
    if comparison.answers == "not_equivalent" and comparison.verdict == "faster":
        comparison.verdict = "inconclusive"
    return comparison


def host_drift(baseline: ArmReport, control: ArmReport) -> tuple[float, float] | None:
    """One short stream needs next to no KV cache, so on it the control should repeat the baseline."""
    ours, theirs = baseline.plain_tokens_per_s.get(1), control.plain_tokens_per_s.get(1)
    return (ours, theirs) if ours and theirs and apart(ours, theirs, STEADY_HOST) else None


def _was_chosen(difference: Difference, baseline: Arm, candidate: Arm) -> bool:
    """A KV size under `simulation` stands for what a real server gets by itself. A model that moved is the same."""
    ours, theirs = baseline.real_flags, candidate.real_flags
    if baseline.url or candidate.url:
        return True
    if (
        difference.name in SIZING_FLAGS
        and difference.kind == "flag"
        and "config" not in ours
        and "config" not in theirs
    ):
        return flag_settings(ours).get(difference.name) != flag_settings(theirs).get(difference.name)
    return difference.name != "model" or ours.model != theirs.model or baseline.start != candidate.start


def _start_difference(comparison: Comparison, ours: Sequence[str], theirs: Sequence[str]) -> Iterator[Difference]:
    """One other word, such as an image's tag, together with another version, is one difference."""
    only_ours, only_theirs = (
        [word for word in one if word not in other] for one, other in ((ours, theirs), (theirs, ours))
    )
    other_version = any(each.kind == "version" for each in comparison.differences)
    if not (other_version and len(only_ours) <= 1 and len(only_theirs) <= 1):
        yield Difference("start", "start command", " ".join(ours), " ".join(theirs))


def _check_prediction(study: Study, predicted: PredictionKeys, runs: Mapping[str | None, Sequence[Run]]) -> PlanCheck:
    """In finished tasks, as a plan counts them. A server that does better than predicted does not break it."""
    arm = predicted.arm
    rate, before = (_mean_rate(runs.get(name, ())) for name in (arm, study.details[arm].baseline))
    change = rate / before - 1 if rate and before else None
    times = {name: p95_of(study.arms[arm], name) for name in predicted.limits} if rate else {}
    missed: dict[str, float] = {
        name: p95 for name, p95 in times.items() if p95 is not None and p95 > predicted.limits[name]
    }
    gain_held = None if predicted.change is None or change is None else change >= predicted.change - MAY_FALL_SHORT
    rate_held = None if rate is None else rate >= predicted.tasks_per_hour_range[0]
    is_known = rate is not None and (predicted.change is None or change is not None)
    return PlanCheck(
        arm=arm,
        held=gain_held is not False and bool(rate_held) and not missed if is_known else None,
        predicted_change=predicted.change,
        change=change,
        gain_held=gain_held,
        predicted_per_hour=predicted.tasks_per_hour,
        tasks_per_hour=rate,
        rate_held=rate_held,
        missed_limits=missed,
    )


def _mean_rate(runs: Sequence[Run]) -> float | None:
    rates = [
        summary.tasks_per_hour for summary in map(summarize, runs) if summary.tasks_per_hour and not summary.partial
    ]
    return fmean(rates) if rates else None


def _study_warnings(
    study: Study, general: Sequence[Caveat], records: Mapping[str, Sequence[LaunchRecord]]
) -> Iterator[Caveat]:
    """One that several arms share stands once, and names them."""
    if study.status == "interrupted":
        cure = "Run the same command again: it keeps the finished arms, and goes on."
        yield Caveat(Kind.PARTIAL, "This study was interrupted.", cure)
    yield from general
    arms_of: dict[Caveat, dict[str, None]] = defaultdict(dict)
    for name, warning in (*_of_launches(study, records), *_of_runs(study), *_of_comparisons(study)):
        arms_of[for_a_scenario(warning)][name] = None
    for warning, names in arms_of.items():
        of_all = len(names) > 1 and names.keys() >= study.comparisons.keys()
        yield warning if of_all else warning.about(", ".join(names))


def for_a_scenario(warning: Caveat) -> Caveat:
    cure = _CURES_IN_A_SCENARIO.get(warning.kind, warning.cure)
    return Caveat(warning.kind, _with_keys_for_flags(warning.cause), _with_keys_for_flags(cure))


def _with_keys_for_flags(message: str) -> str:
    """Most flags of `loadgen run` are keys of a scenario, and `loadgen study` does not take them."""
    return _FLAG.sub(lambda flag: flag[0] if flag[0] in _STILL_FLAGS else KEYS_BY_FLAG.get(flag[0], flag[0]), message)


def _of_launches(study: Study, records: Mapping[str, Sequence[LaunchRecord]]) -> Iterator[tuple[str, Caveat]]:
    for name in study.details:
        for record in records[name]:
            yield from ((name, warning) for warning in record.warnings)
            if record.failure and name in study.arms:
                yield name, Caveat(Kind.SERVER_FAULT, f"A launch failed, and is left out. {record.failure}")


def _of_runs(study: Study) -> Iterator[tuple[str, Caveat]]:
    """Those that every run has, and those of the runs that the decision rests on."""
    runs = {rank.arm: study.arms[rank.arm].warnings for rank in study.ranking}
    decisive = [study.recommendation.arm] if study.recommendation and len(runs) > 2 else list(runs)[:2]
    first: dict[str, Caveat] = {}  # of those that differ only in their figures
    for name, warnings in runs.items():
        for warning in warnings:
            matters = name in decisive or all(warning in others for others in runs.values())
            is_repeat = study.comparisons and warning.kind in _SAID_BY_A_COMPARISON
            if matters and not is_repeat and first.setdefault(_FIGURE.sub("", warning), warning) == warning:
                yield name, warning


def _of_comparisons(study: Study) -> Iterator[tuple[str, Caveat]]:
    for name, comparison in study.comparisons.items():
        needless = {
            Kind.ACCEPTANCE_DECIDES: comparison.acceptance_can_turn is False,
            Kind.NO_INTERVAL: len(study.own_arms) == 2,  # the verdict says why
        }
        yield from ((name, warning) for warning in comparison.warnings if not needless.get(warning.kind))
