"""A study in words and as a table, and the terminal's view of them."""

from collections.abc import Iterator
from math import ceil
from textwrap import fill
from typing import TYPE_CHECKING

from loadgen.analysis.comparison.results import Metric
from loadgen.analysis.run.summary import Summary
from loadgen.report.run.text import provenance
from loadgen.report.study.comparison import OF_LAUNCHES, comparison_table, verdict_sentences
from loadgen.report.terminal import console, print_table, printable
from loadgen.report.units import counted
from loadgen.study.results import Study

if TYPE_CHECKING:
    from loadgen.study.dry_run import DryRun

WIDEST_TEXT = 100

_BY_TRUST = ("calibrated", "extrapolated", "data_sheet")
_CONTROL_ROWS = {"control": "  control, same KV size", "reverse_control": "  with the baseline's KV size"}


def study_table(study: Study) -> tuple[list[str], list[list[str]]]:
    """Each control is indented under the first candidate that it serves."""
    labels = {name: _CONTROL_ROWS.get(report.role, report.label) for name, report in study.details.items()}
    means = [mean_rate(study, name) if len(study.details[name].runs) > 1 else None for name in study.arms]
    return comparison_table(((labels[name], arm) for name, arm in study.arms.items()), study_metric(study), means)


def table_note(study: Study) -> str:
    return OF_LAUNCHES if any(len(report.runs) > 1 for report in study.details.values()) else ""


def study_metric(study: Study) -> Metric:
    graded = all(summary.solved is not None for summary in study.arms.values() if summary.tasks)
    agreed = all(comparison.metric == "solved_per_hour" for comparison in study.comparisons.values())
    return "solved_per_hour" if graded and agreed else "tasks_per_hour"


def mean_rate(study: Study, name: str) -> float | None:
    """Over the arm's launches, as a verdict has it. An arm that no verdict uses gives its median launch."""
    metric = study_metric(study)
    for candidate, comparison in study.comparisons.items():
        report = study.details[candidate]
        rates = {
            report.control: comparison.control,
            report.reverse_control: comparison.reverse_control,
            report.baseline: comparison.baseline,
            candidate: comparison.candidate,
        }
        if comparison.metric == metric and (rate := rates.get(name)):
            return rate
    summary = study.arms[name]
    return summary.solved_per_hour if metric == "solved_per_hour" else summary.tasks_per_hour


def study_subtitle(study: Study) -> str:
    arms = study.arms.values()
    least_trusted = {arm.source: provenance(arm) for arm in sorted(arms, key=_doubt)}
    sources = " and ".join(least_trusted.values()) or study.source
    facts = (
        (arm.model, arm.card, counted(arm.agents, "agent"), counted(arm.tasks + arm.errored + arm.too_long, "task"))
        for arm in arms
    )
    shared = (values[0] for values in zip(*facts, strict=True) if len(set(values)) == 1)
    partial = "PARTIAL" if study.status != "finished" else None
    return " · ".join(filter(None, [sources, partial, *shared]))


def _doubt(arm: Summary) -> int:
    return _BY_TRUST.index(arm.calibration.status) if arm.calibration else 0


def study_verdicts(study: Study) -> dict[str, list[str]]:
    """For each candidate, its verdict and then the reasons."""
    verdicts = {}
    for name, comparison in study.comparisons.items():
        report = study.details[name]
        verdicts[name] = verdict_sentences(
            comparison,
            candidate=report.label,
            baseline=study.arms[str(report.baseline)],
            candidate_summary=study.arms[name],
            control=study.arms.get(report.control or ""),
        )
    return verdicts


def study_failures(study: Study) -> Iterator[str]:
    for name, report in study.details.items():
        if report.failure:
            orphans = [other for other, its in study.details.items() if its.baseline == name and other in study.arms]
            loss = f" Without it there is no verdict on {', '.join(orphans)}." if orphans else ""
            yield f"{name} has no result. {report.failure.rstrip('.')}.{loss}"


def print_study(study: Study) -> None:
    out = console()
    out.print(printable(study.description or study.name), style="bold")
    out.print(printable(study_subtitle(study)), style="dim", end="\n\n")
    if study.arms:
        print_table(*study_table(study))
    if note := table_note(study):
        out.print(note, style="dim")
    width = min(out.width, WIDEST_TEXT)
    for headline, *reasons in study_verdicts(study).values():
        out.print("\n" + fill(printable(headline), width), style="bold")
        if reasons:
            out.print(fill(printable(" ".join(reasons)), width, break_on_hyphens=False))
    for failure in study_failures(study):
        out.print("\n" + printable(failure), style="red")


def print_dry_run(plan: "DryRun") -> None:
    """As a shell script, so that a command can be copied."""
    out = console()
    for name, arm in plan.arms.items():
        times = f"{arm.launches} launches of " if arm.launches > 1 else ""
        work = f"{times}{_about(arm.seconds)}" if arm.launches else "finished, and kept"
        out.print(printable(f"# {name}: {work}"), style="bold")
        for line in filter(None, (arm.command, arm.stop, arm.url and f"# already up at {arm.url}")):
            out.print(printable(line))
        out.print()
    basis = ", from simulated loads and an assumed 3 minutes for each start" if plan.seconds else ""
    out.print(printable(f"# In all {_about(plan.seconds)}{basis}. Results go to {plan.folder}."))


def _about(seconds: float | None) -> str:
    if seconds is None:
        return "an unknown time"
    return f"about {seconds / 3600:.1f} hours" if seconds > 5400 else f"about {counted(ceil(seconds / 60), 'minute')}"
