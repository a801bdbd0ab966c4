"""The public functions that join a command's work to its reports."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import msgspec

from loadgen.analysis.comparison.results import Comparison
from loadgen.analysis.requirements import Rules, rules_for_a_run, with_requirements
from loadgen.analysis.run.summarize import read_summary
from loadgen.analysis.run.summary import Summary
from loadgen.core.errors import InputError, Interrupted
from loadgen.core.run_folder import read_run
from loadgen.diagnosis.diagnose import diagnose as diagnose_without_reports
from loadgen.diagnosis.results import DIAGNOSIS_FILE, Diagnosis, read_diagnosis
from loadgen.planning.plan import plan as plan_without_reports
from loadgen.planning.results import PLAN_FILE, Plan, read_plan
from loadgen.report import files
from loadgen.report.saving import destinations
from loadgen.study.compare import add_requirements, compare_as_study, rules_for_a_study
from loadgen.study.folder import is_study, read_study
from loadgen.study.results import Study
from loadgen.study.study import run_study as study_without_reports

P = ParamSpec("P")
R = TypeVar("R", Study, Plan, Diagnosis)


def _with_reports(work: Callable[P, R], reopen: Callable[[Path], R]) -> Callable[P, R]:
    """What was done before a Ctrl-C gets its reports too."""

    @wraps(work)
    def reported(*arguments: P.args, **keywords: P.kwargs) -> R:
        try:
            result = work(*arguments, **keywords)
        except Interrupted as interruption:
            if interruption.folder:
                files.write_usual_reports(reopen(interruption.folder))
            raise
        files.write_usual_reports(result)
        return result

    return reported


run_study = _with_reports(study_without_reports, read_study)
plan = _with_reports(plan_without_reports, read_plan)
diagnose = _with_reports(diagnose_without_reports, read_diagnosis)


def compare(
    baseline: Path | str,
    candidate: Path | str,
    control: Path | str | None = None,
    *,
    max_loss: float | None = None,
    require: Rules = None,
    compare_loads: bool = False,
    html: Path | str | None = None,
    markdown: Path | str | None = None,
    model: Path | str | None = None,
    card: Path | str | None = None,
    profile: Path | str | None = None,
) -> Comparison:
    """Say how many more tasks an hour the candidate finishes than the baseline, and whether that is beyond the noise.

    Each is a run folder, or a folder that holds one for each launch. `control` is the baseline with its KV cache cut to
    the candidate's size, and gives the share of a loss that is due to memory. `max_loss` fills `gate`, and
    `require` fills `requirements`. Runs of other work get no verdict without `compare_loads`. `model`, `card` and
    `profile` serve only to simulate the draft acceptance at which speculation would break even.
    """
    study = compare_as_study(
        baseline,
        candidate,
        control,
        max_loss=max_loss,
        require=require,
        compare_loads=compare_loads,
        model=model,
        card=card,
        profile=profile,
    )
    files.save_comparison(study, html, markdown)
    return study.comparisons["candidate"]


def write_report(
    folder: Path | str,
    html: Path | str | None = None,
    *,
    markdown: Path | str | None = None,
    csv: Path | str | None = None,
    require: Rules = None,
) -> files.Stored:
    """Open any result's folder, save it in the forms that are given a path, and return it.

    `require` fills its `requirements`, in place of those that a study stored.
    """
    folder = Path(folder)
    paths = destinations([folder], html=html, markdown=markdown, csv=csv)
    if inner := sorted([*folder.glob("agents/run.json"), *folder.glob("launch-*/agents/run.json")]):
        raise InputError(f"{folder} is part of a study. Give the study's folder, or a run such as {inner[0].parent}.")
    result = _read_result(folder)
    if require:
        _judge(result, require)
    files.export(result, paths)
    return result


def _read_result(folder: Path) -> files.Stored:
    if (folder / DIAGNOSIS_FILE).exists():
        return read_diagnosis(folder)
    if (folder / PLAN_FILE).exists():
        return read_plan(folder)
    return read_study(folder) if is_study(folder) else read_summary(folder)


def _judge(result: object, require: Rules) -> None:
    if isinstance(result, Summary):
        with_requirements(result, rules_for_a_run(require))
    elif isinstance(result, Study):
        has_candidates = any(arm.baseline for arm in result.details.values())
        add_requirements(result, rules_for_a_study(require, has_candidates=has_candidates))
    else:
        raise InputError("--require judges the summaries of a run or of a study, and this folder holds neither.")


def read_steps(folder: Path | str) -> list[dict[str, Any]]:
    """A run's requests, each a dict with every key of steps.jsonl, as `pandas.DataFrame` takes them."""
    return [msgspec.structs.asdict(step) for step in read_run(Path(folder)).steps]
