"""The documents of a study, of a comparison, which is a study of runs that already exist, and of a dry run."""

import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING

from loadgen.analysis.comparison.results import Comparison, Difference
from loadgen.analysis.run.summary import Percentiles, Summary
from loadgen.core.errors import InputError
from loadgen.core.files import decode_json, read_text
from loadgen.core.records import RunInfo
from loadgen.core.run_folder import read_run
from loadgen.report import conclusion
from loadgen.report.conclusion import Contest, interval_meaning, interval_text, plan_check_lines, reasons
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
    Table,
)
from loadgen.report.html import palette
from loadgen.report.lossless import answers_section
from loadgen.report.run import load_command
from loadgen.report.run_text import requirement_lines, reuse_chart
from loadgen.report.units import counted, joined, joined_labels, number, percent, seconds, signed_percent, whole
from loadgen.study.results import ArmReport, Rank, Study

if TYPE_CHECKING:
    from loadgen.study.study import DryRun

_ROLE_COLOURS = {
    "baseline": palette.SLATE,
    "candidate": palette.BLUE,
    "control": palette.PALE_SLATE,
    "reverse_control": palette.PALE_BLUE,
}

Columns = Mapping[str, Callable[[str, Summary], str]]  # each cell, from an arm's name and its summary

_CONTROL_ROWS = {"control": "  control, same KV size", "reverse_control": "  with the baseline's KV size"}
_VERDICTS = {
    "inconclusive": "no clear difference",
    "no_verdict": "no verdict",
    "changes_answers": "changes the answers",
}


def study_document(study: Study, *, latency_in_terminal: bool = False) -> Document:
    verdict, *more = conclusion.conclusion(study)
    several, work = len(study.comparisons) > 1, work_table(study)
    stories = Bullets("", conclusion.other_stories(study), shown_in=MARKDOWN)
    checks = [answers_section(study.details[name].label, check) for name, check in study.lossless.items()]
    figures = [replace(work, shown_in=PAGE), _latency_table(study), _counts_table(study)]
    blocks = [
        replace(work, shown_in=TERMINAL + MARKDOWN),
        replace(_latency_table(study), shown_in=TERMINAL if latency_in_terminal else ()),
        *([_ranking_table(study)] if several else differences(study)),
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
        Paragraph(verdict_note(study), "quiet"),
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
    arms = [(_label(study, arm, summary), summary, arm.is_control) for _, arm, summary in results(study)]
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
    for _, arm, summary in results(study):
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
    for name, arm, summary in results(study):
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
    for _, arm, summary in results(study):
        for text in summary.warnings:
            if not any(text.cause in warning for warning in study.warnings):
                labels[text].append(arm.label)
    notes = [f"{'; '.join(arms)}: {text}" for text, arms in labels.items()]
    return Section(f"{counted(len(notes), 'note')} on single runs", [Bullets("", notes)], folded=True, shown_in=PAGE)


def _commands(study: Study) -> Iterator[Block]:
    if (commands := study_commands(study)) and study.source == "simulated":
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


def results(study: Study) -> Iterator[tuple[str, ArmReport, Summary]]:
    return ((name, study.details[name], summary) for name, summary in study.arms.items())


def work_table(study: Study) -> Table:
    solved = study.metric == "solved_per_hour"
    estimated = {name for name, arm in study.arms.items() if arm.memory and arm.memory.kv_cache_basis == "estimated"}
    columns: Columns = {
        "KV tokens": lambda name, s: "about " * (name in estimated) + whole(s.kv_cache_tokens),
        "Solved/h" if solved else "Tasks/h": lambda name, _: number(study.rate(name)),
        "Cached": lambda _, s: percent(s.cached_fraction),
        "Full": lambda _, s: percent(s.reuse.full if s.reuse else None),
        "One short": lambda _, s: percent(s.reuse.one_block_short if s.reuse else None),
        "None": lambda _, s: percent(s.reuse.none if s.reuse else None),
        "J/solved" if solved else "J/task": lambda _, s: number(
            s.joules_per_solved_task if solved else s.joules_per_task
        ),
    }
    repeated = any(max(comparison.launches) > 1 for comparison in study.comparisons.values())
    note = "The rate is the mean over the launches. The other figures are the median launch's." * repeated
    return _by_arm(study, "Work and reuse", columns, note)


def _latency_table(study: Study) -> Table:
    """A study that release 0.1.0 stored has one time to the first token, over all steps."""
    apart = any(summary.first_ttft_s for summary in study.arms.values())
    first_tokens = (
        {"TTFT, first step": "first_ttft_s", "TTFT, later steps": "later_ttft_s"} if apart else {"TTFT": "ttft_s"}
    )
    figures = first_tokens | {"TPOT": "tpot_s", "Task time": "task_s"}
    columns = {title: _median_and_tail(figure) for title, figure in figures.items()}
    note = "TTFT is the time to the first token, and TPOT the time for each later one."
    return _by_arm(study, "Latency", columns, note, corner="Median (p95)")


def _counts_table(study: Study) -> Table:
    streams = sorted({count for arm in study.details.values() for count in arm.plain_tokens_per_s})
    columns: Columns = {
        "Tasks": lambda _, s: whole(s.tasks),
        "Not completed": lambda _, s: whole(s.errored + s.too_long + s.unfinished),
        "Preempted": lambda _, s: whole(s.preemptions),
        "Drafts accepted": lambda _, s: percent(s.acceptance_rate),
    }
    plain = {f"Tokens/s at {count}": _plain_rate(study, count) for count in streams}
    note = "Tokens a second are on short prompts, by the number of streams." * bool(plain)
    return _by_arm(study, "Tasks and tokens", {**columns, **plain}, note)


def _ranking_table(study: Study) -> Table:
    title = "Ranking (simulated)" if study.source == "simulated" else "Ranking"
    rate = "Solved/h" if study.metric == "solved_per_hour" else "Tasks/h"
    rows = [_ranking_row(study, place, rank) for place, rank in enumerate(study.ranking, 1)]
    best = study.recommendation and study.recommendation.arm
    chosen = next((place for place, rank in enumerate(study.ranking) if rank.arm == best), None)
    header = [title, rate, "Change", "Range", "Verdict", "Flags"]
    return Table("Ranking", header, rows, "Each change is against the arm's baseline.", (0, 4, 5), chosen)


def verdict_note(study: Study) -> str:
    """What the ranges mean, and the break-evens where there is more than the conclusion's one."""
    notes = dict.fromkeys(interval_meaning(each, study) for each in study.comparisons.values() if each.interval)
    return " ".join([*(_break_evens(study) if len(study.comparisons) > 1 else ()), *notes])


def _break_evens(study: Study) -> Iterator[str]:
    drafting = {study.details[name].label: each for name, each in study.comparisons.items() if each.speculation}
    if ties := [
        f"{each.break_even_length:.2f} for {name}" for name, each in drafting.items() if each.break_even_length
    ]:
        yield f"In simulation, the tokens a step at which drafts break even are {joined(ties)}."
    settled = {name: (each.change or 0) > 0 for name, each in drafting.items() if not each.break_even_length}
    for outcome, wins in (("win", True), ("lose", False)):
        if names := [name for name in settled if settled[name] == wins]:
            yield f"In simulation, {joined_labels(names)} would {outcome} at any acceptance."


def differences(study: Study) -> Iterator[Block]:
    for name, comparison in study.comparisons.items():
        report, note = study.details[name], _differences_note(comparison)
        found = [*comparison.differences, *comparison.load_differences]
        rows = [[_name_of(each), *(value or "not set" for value in (each.baseline, each.candidate))] for each in found]
        header = ["What differs", study.details[str(report.baseline)].label, report.label]
        yield Table("What differs", header, rows, note, range(3)) or Paragraph(note, "quiet")


def _differences_note(comparison: Comparison) -> str:
    if comparison.flags_recorded is False:
        return "Flags were not recorded for both runs, so more may differ. `loadgen run` records those given after --."
    nothing = comparison.flags_recorded and not (comparison.differences or comparison.load_differences)
    return "The two runs recorded the same flags, version and load." if nothing else ""


def study_commands(study: Study) -> list[tuple[str, str]]:
    """How each arm's server was started or where it was found, and then each different load."""
    servers = [
        (arm.label + ", already up" * (not arm.command), text)
        for arm in study.details.values()
        if (text := arm.command or arm.url)
    ]
    loads = defaultdict(list)
    for _, arm, _ in results(study):
        for path in (Path(study.folder, run, "run.json") for run in arm.runs[:1]):
            if path.exists() and (info := decode_json(read_text(path), RunInfo, str(path))).settings:
                loads[load_command(info)].append(arm.label)
    return servers + [
        ("The load" if len(labels) == len(study.arms) else f"The load on {'; '.join(labels)}", command)
        for command, labels in loads.items()
    ]


def _by_arm(study: Study, title: str, columns: Columns, note: str, *, corner: str = "") -> Table:
    """Each control is indented under the first candidate that it serves."""
    sources = {summary.source for summary in study.arms.values()}
    rows = []
    for name, arm, summary in results(study):
        label = _CONTROL_ROWS.get(arm.role, arm.label)
        if arm.role == "control" and all(each.control is None for each in study.comparisons.values()):
            label = "  control, left out"
        marks = {"simulated": summary.source == "simulated" and len(sources) > 1, "partial": summary.partial}
        label += "".join(f" ({mark})" for mark, applies in marks.items() if applies)
        rows.append([label, *(cell(name, summary) for cell in columns.values())])
    corner = corner or ("Server (simulated)" if sources == {"simulated"} else "Server")
    return Table(title, [corner, *columns], rows, note)


def _median_and_tail(figure: str) -> Callable[[str, Summary], str]:
    def cell(_: str, summary: Summary) -> str:
        times: Percentiles | None = getattr(summary, figure)
        return f"{seconds(times.p50)} ({seconds(times.p95)})" if times else seconds(None)

    return cell


def _plain_rate(study: Study, streams: int) -> Callable[[str, Summary], str]:
    return lambda name, _: number(study.details[name].plain_tokens_per_s.get(streams))


def _ranking_row(study: Study, place: int, rank: Rank) -> list[str]:
    arm = study.details[rank.arm]
    verdict = _VERDICTS.get(rank.verdict, rank.verdict)
    if arm.baseline and rank.interval and study.has_several_baselines:
        verdict += f" {'from' if rank.verdict == 'inconclusive' else 'than'} {study.details[arm.baseline].label}"
    change = "" if rank.change is None else signed_percent(rank.change)
    setting = "; ".join(filter(None, (*arm.choices, shlex.join(rank.flags))))
    return [f"{place}. {arm.label}", number(rank.rate), change, interval_text(rank.interval), verdict, setting]


def _name_of(difference: Difference) -> str:
    return difference.name + " (from the metrics)" * (difference.kind == "metrics")
