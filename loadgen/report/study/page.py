"""The page of a study."""

from pathlib import Path

from loadgen.core.errors import InputError
from loadgen.core.run_folder import read_run
from loadgen.report.html import figures, palette
from loadgen.report.html.histories import RunHistory, draw_histories, history
from loadgen.report.html.page import render
from loadgen.report.study import findings as study_findings
from loadgen.report.study.comparison import signed_percent
from loadgen.report.study.text import mean_rate, study_failures, study_metric, study_subtitle, study_table, table_note
from loadgen.study.results import Study

MOST_LANES = 12


def study_page(study: Study) -> str:
    findings, metric = study_findings.findings(study), study_metric(study)
    streams = _most_streams(study)
    histories, unread = _histories(study)
    energy = "joules_per_solved_task" if metric == "solved_per_hour" else "joules_per_task"
    return render(
        "study/page.jinja",
        title=study.name,
        simulated=study.source == "simulated",
        study=study,
        text=study_findings,
        signed_percent=signed_percent,
        subtitle=study_subtitle(study),
        table=study_table(study),
        table_note=table_note(study),
        failures=list(study_failures(study)),
        commands=study_findings.commands(study),
        findings=findings,
        solved=metric == "solved_per_hour",
        streams=streams,
        tokens=figures.arm_bars(study, lambda name: _tokens_per_s(study, name, streams)),
        tasks=figures.arm_bars(study, lambda name: mean_rate(study, name)),
        waterfalls={
            finding.name: figures.waterfall(
                finding.comparison,
                baseline=study.details[finding.arm.baseline or ""].label,
                candidate=finding.arm.label,
            )
            for finding in findings
        },
        reuse=figures.study_reuse(study),
        reuse_legend=palette.REUSE,
        energy=figures.arm_bars(study, lambda name: getattr(study.arms[name], energy), controls=True),
        colours=palette.GAUGES,
        histories=draw_histories(histories, ("kv_usage", "preemptions")),
        warnings=study.warnings + unread,
    )


def _most_streams(study: Study) -> int | None:
    known = (count for arm in study.details.values() for count, rate in arm.plain_tokens_per_s.items() if rate)
    return max(known, default=None)


def _tokens_per_s(study: Study, name: str, streams: int | None) -> float | None:
    return study.details[name].plain_tokens_per_s.get(streams) if streams else study.arms[name].output_tokens_per_s


def _histories(study: Study) -> tuple[list[RunHistory], list[str]]:
    """Of each arm, the launch that the tables show. study.json alone still gives a page, with warnings."""
    histories, warnings = [], []
    for _, arm, summary in study_findings.results(study):
        label = arm.label
        shown = [run for run in arm.runs if (summary.folder or "").endswith(run)] or arm.runs
        try:
            histories += [history(label, read_run(Path(study.folder, run)), most_lanes=MOST_LANES) for run in shown[:1]]
        except InputError as error:
            warnings.append(f"{label} is left out of the charts over time. {error}")
    return histories, warnings
