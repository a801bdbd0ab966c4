"""What a study found, as the page and the Markdown both show it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from loadgen.analysis.comparison.results import Comparison
from loadgen.analysis.run.summary import Summary
from loadgen.core.files import decode_json, read_text
from loadgen.core.records import RunInfo
from loadgen.report.run.commands import load_command
from loadgen.report.run.text import headline
from loadgen.report.study.text import study_table, study_verdicts
from loadgen.report.units import number, percent, seconds, whole
from loadgen.study.results import ArmReport, Study

Table = tuple[list[str], list[list[str]]]


@dataclass(frozen=True)
class ArmFinding:
    name: str
    arm: ArmReport
    comparison: Comparison
    sentences: list[str]

    @property
    def changes_answers(self) -> bool:
        return self.comparison.answers == "not_equivalent"

    @property
    def outcome(self) -> str:
        return "changing the answers" if self.changes_answers else self.comparison.verdict


def findings(study: Study) -> list[ArmFinding]:
    verdicts = study_verdicts(study).items()
    return [ArmFinding(name, study.details[name], study.comparisons[name], sentences) for name, sentences in verdicts]


def leading(found: Sequence[ArmFinding]) -> ArmFinding:
    """The fastest winner, or else the first candidate with a clear result."""
    if winners := [finding for finding in found if finding.outcome == "faster"]:
        return max(winners, key=lambda finding: finding.comparison.candidate or 0)
    return min(found, key=lambda finding: (finding.outcome == "inconclusive", not finding.comparison.interval))


def verdict(study: Study) -> list[str]:
    """The study's headline, and a few sentences to follow it."""
    found = findings(study)
    if not found:
        rates = (f"{arm.label}: {headline(summary)}." for _, arm, summary in results(study))
        return ["No verdict: no candidate could be compared with its baseline.", *rates]
    return found[0].sentences[:3] if len(found) == 1 else [*leading(found).sentences[:2], _tally(found)]


def results(study: Study) -> Iterator[tuple[str, ArmReport, Summary]]:
    return ((name, study.details[name], summary) for name, summary in study.arms.items())


def is_control(arm: ArmReport) -> bool:
    return arm.role in ("control", "reverse_control")


def details_table(study: Study) -> Table:
    streams = sorted({count for arm in study.details.values() for count in arm.plain_tokens_per_s})
    columns: dict[str, Callable[[Summary], str]] = {
        "Tasks": lambda s: whole(s.tasks),
        "Not completed": lambda s: whole(s.errored + s.too_long + s.unfinished),
        "First token p50": lambda s: seconds(s.ttft_s.p50 if s.ttft_s else None),
        "Task p50": lambda s: seconds(s.task_s.p50 if s.task_s else None),
        "Task p95": lambda s: seconds(s.task_s.p95 if s.task_s else None),
        "Preempted": lambda s: whole(s.preemptions),
        "Accepted": lambda s: percent(s.acceptance_rate),
    }
    header, rows = study_table(study)
    return [header[0], *columns, *(f"Tokens/s at {count}" for count in streams)], [
        [
            row[0],
            *(cell(summary) for cell in columns.values()),
            *(number(arm.plain_tokens_per_s.get(n)) for n in streams),
        ]
        for row, (_, arm, summary) in zip(rows, results(study), strict=True)
    ]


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


def _tally(found: Sequence[ArmFinding]) -> str:
    tally = Counter(finding.outcome for finding in found).most_common()
    if len(tally) == 1:
        return f"{'Both' if len(found) == 2 else f'All {len(found)}'} compared candidates are {found[0].outcome}."
    *others, last = (f"{count} {'is' if count == 1 else 'are'} {outcome}" for outcome, count in tally)
    return f"Of {len(found)} compared candidates, {', '.join(others)} and {last}."
