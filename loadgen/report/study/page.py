"""The page of a study."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from loadgen.core.errors import InputError
from loadgen.core.run_folder import read_run
from loadgen.report.html import figures, palette
from loadgen.report.html.bars import Bars
from loadgen.report.html.histories import RunHistory, draw_histories, history
from loadgen.report.html.page import render
from loadgen.report.study import conclusion, sentences, tables
from loadgen.study.results import Study

MOST_LANES = 12


def study_page(study: Study) -> str:
    streams, solved = _most_streams(study), study.metric == "solved_per_hour"
    histories, unread = _histories(study)
    energy = "joules_per_solved_task" if solved else "joules_per_task"
    return render(
        "study/page.jinja",
        title=study.name,
        simulated=study.source == "simulated",
        study=study,
        conclusion=conclusion,
        tables=tables,
        solved=solved,
        streams=streams,
        tokens=figures.arm_bars(study, lambda name: _tokens_per_s(study, name, streams)),
        tasks=figures.arm_bars(study, study.rate),
        waterfalls=list(_waterfalls(study)),
        reuse=figures.study_reuse(study),
        reuse_legend=palette.REUSE,
        energy=figures.arm_bars(study, lambda name: getattr(study.arms[name], energy), controls=True),
        colours=palette.GAUGES,
        histories=draw_histories(histories, ("kv_usage", "preemptions")),
        warnings=study.warnings + unread,
        notes=_notes_on_single_runs(study),
    )


def _waterfalls(study: Study) -> Iterator[tuple[str, Bars, str]]:
    """Each with its arm's label and a reading, the one that the conclusion explains first."""
    explained = conclusion.explained_arm(study)
    for name in sorted(study.comparisons, key=lambda name: name != explained):
        contest = sentences.Contest.of(study, name)
        if bars := figures.waterfall(contest.comparison, baseline=contest.baseline_label, candidate=contest.label):
            yield contest.label, bars, " ".join(sentences.reasons(contest))


def _notes_on_single_runs(study: Study) -> dict[str, list[str]]:
    """The labels of the arms that have each warning which the study does not repeat."""
    notes = defaultdict(list)
    for _, arm, summary in tables.results(study):
        for text in summary.warnings:
            if not any(warning.endswith(text) for warning in study.warnings):
                notes[text].append(arm.label)
    return notes


def _most_streams(study: Study) -> int | None:
    known = (count for arm in study.details.values() for count, rate in arm.plain_tokens_per_s.items() if rate)
    return max(known, default=None)


def _tokens_per_s(study: Study, name: str, streams: int | None) -> float | None:
    return study.details[name].plain_tokens_per_s.get(streams) if streams else study.arms[name].output_tokens_per_s


def _histories(study: Study) -> tuple[list[RunHistory], list[str]]:
    """Of each arm, the launch that the tables show. study.json alone still gives a page, with warnings."""
    histories, warnings = [], []
    for _, arm, summary in tables.results(study):
        label = arm.label
        shown = [run for run in arm.runs if (summary.folder or "").endswith(run)] or arm.runs
        try:
            histories += [history(label, read_run(Path(study.folder, run)), most_lanes=MOST_LANES) for run in shown[:1]]
        except InputError as error:
            warnings.append(f"{label} is left out of the charts over time. {error}")
    return histories, warnings
