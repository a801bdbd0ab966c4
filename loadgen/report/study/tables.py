"""A study's tables and commands."""

import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from loadgen.analysis.comparison.results import Comparison, Difference
from loadgen.analysis.run.summary import Percentiles, Summary
from loadgen.core.files import decode_json, read_text
from loadgen.core.records import RunInfo
from loadgen.report.conclusion import interval_meaning, interval_text
from loadgen.report.document import Block, Paragraph, Table
from loadgen.report.run.document import load_command
from loadgen.report.units import joined, joined_labels, number, percent, seconds, signed_percent, whole
from loadgen.study.results import ArmReport, Rank, Study

Columns = Mapping[str, Callable[[str, Summary], str]]  # each cell, from an arm's name and its summary

_CONTROL_ROWS = {"control": "  control, same KV size", "reverse_control": "  with the baseline's KV size"}
_VERDICTS = {
    "inconclusive": "no clear difference",
    "no_verdict": "no verdict",
    "changes_answers": "changes the answers",
}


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


def latency_table(study: Study) -> Table:
    """A study that release 0.1.0 stored has one time to the first token, over all steps."""
    apart = any(summary.first_ttft_s for summary in study.arms.values())
    first_tokens = (
        {"TTFT, first step": "first_ttft_s", "TTFT, later steps": "later_ttft_s"} if apart else {"TTFT": "ttft_s"}
    )
    figures = first_tokens | {"TPOT": "tpot_s", "Task time": "task_s"}
    columns = {title: _median_and_tail(figure) for title, figure in figures.items()}
    note = "TTFT is the time to the first token, and TPOT the time for each later one."
    return _by_arm(study, "Latency", columns, note, corner="Median (p95)")


def counts_table(study: Study) -> Table:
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


def ranking_table(study: Study) -> Table:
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


def commands(study: Study) -> list[tuple[str, str]]:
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
