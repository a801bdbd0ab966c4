"""--require on the arms of a study or of a comparison."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from loadgen.analysis.comparison.launches import ComparedArm
from loadgen.analysis.requirements import Rule, Rules, judge, read_rules
from loadgen.analysis.run.summary import Summary
from loadgen.core.run_folder import read_run
from loadgen.study.results import Study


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
