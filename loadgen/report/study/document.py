"""The documents of a study, of a comparison, which is a study of runs that already exist, and of a dry run."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING

from loadgen.analysis.run.summary import Summary
from loadgen.core.errors import InputError
from loadgen.core.run_folder import read_run
from loadgen.report import conclusion
from loadgen.report.conclusion import Contest, plan_check_lines, reasons
from loadgen.report.document import (
    FILES,
    MARKDOWN,
    PAGE,
    TERMINAL,
    Bar,
    BarChart,
    Block,
    Bullets,
    Code,
    Deferred,
    Document,
    Paragraph,
    Section,
    Span,
)
from loadgen.report.html import palette
from loadgen.report.lossless import answers_section
from loadgen.report.run_text import requirement_lines
from loadgen.report.run_text import reuse_chart
from loadgen.report.study import tables
from loadgen.report.units import counted, number, signed_percent, whole
from loadgen.study.results import ArmReport, Study

if TYPE_CHECKING:
    from loadgen.study.study import DryRun

_ROLE_COLOURS = {
    "baseline": palette.SLATE,
    "candidate": palette.BLUE,
    "control": palette.PALE_SLATE,
    "reverse_control": palette.PALE_BLUE,
}


def study_document(study: Study, *, latency_in_terminal: bool = False) -> Document:
    verdict, *more = conclusion.conclusion(study)
    several, work = len(study.comparisons) > 1, tables.work_table(study)
    stories = Bullets("", conclusion.other_stories(study), shown_in=MARKDOWN)
    checks = [answers_section(study.details[name].label, check) for name, check in study.lossless.items()]
    figures = [replace(work, shown_in=PAGE), tables.latency_table(study), tables.counts_table(study)]
    blocks = [
        replace(work, shown_in=TERMINAL + MARKDOWN),
        replace(tables.latency_table(study), shown_in=TERMINAL if latency_in_terminal else ()),
        *([tables.ranking_table(study)] if several else tables.differences(study)),
        Deferred(lambda: _rates(study), shown_in=PAGE),
        Section("Where the difference comes from", [stories, Deferred(lambda: _causes(study), shown_in=PAGE)]),
        Section("Do the answers change?", checks, shown_in=FILES),
        Section("During the runs", [Deferred(lambda: _over_time(study))] if study.arms else [], shown_in=PAGE),
        Section("All figures", figures, shown_in=FILES),
        _notes_on_single_runs(study),
        Section("How it was run", [Deferred(lambda: _commands(study))], shown_in=FILES),
    ]
    labels = {name: arm.label for name, arm in study.details.items()}
    interrupted = "This study was interrupted. Run it again to do the rest." * (study.status == "interrupted")
    lead = [
        Paragraph(" ".join(more)),
        Paragraph(tables.verdict_note(study), "quiet"),
        Paragraph(interrupted, "bad", shown_in=FILES),
        *(Paragraph(failure, "bad") for failure in conclusion.failures(study)),
    ]
    return Document(
        study.name,
        verdict,
        blocks,
        lead=lead,
        gates=[
            *conclusion.max_loss_lines(study),
            *requirement_lines(study.requirements, study.source, labels),
            *plan_check_lines(study),
        ],
        subtitle="\n".join(filter(None, (study.description, conclusion.subtitle(study)))),
        source=study.source,
        warnings=study.warnings,
        verdict_last=True,
    )


def comparison_document(study: Study) -> Document:
    return study_document(study, latency_in_terminal=True)


def _rates(study: Study) -> Iterator[BarChart]:
    if not study.arms:
        return
    known = (count for arm in study.details.values() for count, rate in arm.plain_tokens_per_s.items() if rate)
    if streams := max(known, default=0):
        tokens = _arm_bars(study, lambda name: study.details[name].plain_tokens_per_s.get(streams))
        note = f"Output on short, unrelated prompts, {counted(streams, 'stream')}."
    else:
        tokens = _arm_bars(study, lambda name: study.arms[name].output_tokens_per_s)
        note = "Output under the agents' load."
    yield BarChart("Tokens a second", tokens, note=note)
    arms = study.arms.values()
    note = "Plain requests, each a task." if any(arm.workload == "plain" for arm in arms) else "Agents at work."
    if study.metric == "solved_per_hour" and any(arm.solved_basis in ("assumed", "carried_over") for arm in arms):
        note += " The share that is solved is assumed."
    yield BarChart(_rate_title(study), _arm_bars(study, study.rate), note=note)


def _causes(study: Study) -> Iterator[BarChart]:
    """The waterfall that the conclusion explains stands first, beside the reuse."""
    explained = conclusion.explained_arm(study)
    names = sorted(study.comparisons, key=lambda name: name != explained)
    waterfalls = [chart for name in names if (chart := _waterfall(study, Contest.of(study, name)))]
    arms = [(_label(study, arm, summary), summary, arm.is_control) for _, arm, summary in tables.results(study)]
    yield from (*waterfalls[:1], *([reuse_chart(arms)] if arms else []), *waterfalls[1:])


def _waterfall(study: Study, contest: Contest) -> BarChart | None:
    """From the baseline through the control to the candidate. None where no control splits a loss."""
    comparison = contest.comparison
    old, cut, new = comparison.baseline, comparison.control, comparison.candidate
    if old is None or cut is None or new is None or comparison.memory_share is None:
        return None
    bars = [
        Bar.of(contest.baseline_label, old, number(old), palette.SLATE),
        _move("less KV cache", old, cut, palette.ORANGE),
        Bar.of("control", cut, number(cut), palette.PALE_SLATE),
        _move("other causes", cut, new, palette.RED),
        Bar.of(contest.label, new, number(new), palette.BLUE),
    ]
    if (roomy := comparison.reverse_control) is not None:
        bars.append(Bar.of("with the baseline's KV", roomy, number(roomy), palette.PALE_BLUE, minor=True))
    note = f"{_rate_title(study)}. The control is the baseline, cut to this KV size."
    return BarChart(contest.label, bars, [old, cut, cut, new], " ".join(reasons(contest)), note=note)


def _move(label: str, start: float, end: float, loss_colour: str) -> Bar:
    # Between the figures as they are printed, so that the column adds up.
    size = whole(abs(round(end) - round(start))) if max(start, end) >= 100 else number(abs(end - start))
    text = size if size == "0" else f"{'−' if end < start else '+'}{size}"
    return Bar(label, [Span(start, end, loss_colour if end < start else palette.TEAL)], text, minor=True)


def _over_time(study: Study) -> Iterator[Block]:
    """Of each arm, the launch that the tables show. study.json alone still gives a page."""
    from loadgen.report.html.histories import History, study_charts  # matplotlib takes a second to import

    histories = []
    for _, arm, summary in tables.results(study):
        shown = [run for run in arm.runs if (summary.folder or "").endswith(run)] or arm.runs
        try:
            histories += [History.of(arm.label, read_run(Path(study.folder, run))) for run in shown[:1]]
        except InputError as error:
            yield Paragraph(f"{arm.label} is left out of the charts over time. {error}", "bad")
    yield from study_charts(histories)
    solved = study.metric == "solved_per_hour"
    figure = "joules_per_solved_task" if solved else "joules_per_task"
    yield BarChart(
        "Energy a solved task" if solved else "Energy a task",
        _arm_bars(study, lambda name: getattr(study.arms[name], figure), controls=True),
        note="The GPU's, in joules, idle draw included. Less is better.",
        if_empty="Not known: no energy was metered.",
    )


def _arm_bars(study: Study, value_of: Callable[[str], float | None], *, controls: bool = False) -> list[Bar]:
    """A bar an arm, with each candidate's change from its baseline."""
    values = {name: value_of(name) for name in study.arms}
    bars = []
    for name, arm, summary in tables.results(study):
        value, before = values[name], values.get(arm.baseline or "")
        change = signed_percent(value / before - 1) if arm.role == "candidate" and before and value is not None else ""
        comparison = study.comparisons.get(name)
        colour = palette.RED if comparison and comparison.answers == "not_equivalent" else _ROLE_COLOURS[arm.role]
        if controls or not arm.is_control:
            label = _label(study, arm, summary)
            bars.append(Bar.of(label, value, number(value), colour, note=change, minor=arm.is_control))
    return bars


def _label(study: Study, arm: ArmReport, summary: Summary) -> str:
    marks = ["partial"] * summary.partial + [summary.source] * (summary.source != study.source)
    return "".join(f"({mark}) " for mark in marks) + arm.label.strip()


def _rate_title(study: Study) -> str:
    return "Solved tasks an hour" if study.metric == "solved_per_hour" else "Tasks an hour"


def _notes_on_single_runs(study: Study) -> Section:
    """Each warning that the study does not repeat, with the arms that have it."""
    labels = defaultdict(list)
    for _, arm, summary in tables.results(study):
        for text in summary.warnings:
            if not any(text.cause in warning for warning in study.warnings):
                labels[text].append(arm.label)
    notes = [f"{'; '.join(arms)}: {text}" for text, arms in labels.items()]
    return Section(f"{counted(len(notes), 'note')} on single runs", [Bullets("", notes)], folded=True, shown_in=PAGE)


def _commands(study: Study) -> Iterator[Block]:
    if (commands := tables.commands(study)) and study.source == "simulated":
        yield Paragraph("For a simulated arm, these are the commands that would measure it.", "quiet")
    yield from (Code(*command) for command in commands)


def dry_run_document(plan: "DryRun") -> Document:
    """It prints as a shell script, so that a command can be copied."""
    arms = []
    for name, arm in plan.arms.items():
        times = f"{arm.launches} launches of " if arm.launches > 1 else ""
        work = f"{times}{_about(arm.seconds)}" if arm.launches else "finished, and kept"
        lines = (f"# {name}: {work}", arm.command, arm.stop, arm.url and f"# already up at {arm.url}")
        arms.append(Code("", "\n".join(filter(None, lines))))
    basis = ", from simulated loads and an assumed 3 minutes for each start" if plan.seconds else ""
    total = Code("", f"# In all {_about(plan.seconds)}{basis}. Results go to {plan.folder}.")
    return Document("dry run", "", [*arms, total], warnings=plan.warnings)


def _about(seconds: float | None) -> str:
    if seconds is None:
        return "an unknown time"
    return f"about {seconds / 3600:.1f} hours" if seconds > 5400 else f"about {counted(ceil(seconds / 60), 'minute')}"
