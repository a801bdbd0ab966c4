"""The outcome of --require, in a line for the log of a CI job."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from loadgen.analysis.requirements import Rule
from loadgen.analysis.run.summary import Requirement
from loadgen.report.document import Paragraph
from loadgen.report.units import joined


def requirement_lines(
    requirements: Sequence[Requirement], source: str, labels: Mapping[str, str]
) -> Iterator[Paragraph]:
    """The arms with the same outcome share a line, and the misses come last."""
    outcomes = defaultdict(list)
    for each in sorted(requirements, key=lambda each: not each.passed):
        outcomes[each.rule, each.passed, each.reason].append(each)
    for (rule, passed, reason), arms in outcomes.items():
        found = joined([_finding(each, labels.get(each.arm or "", "")) for each in arms])
        lead = f"{'Passed' if passed else 'Failed'} --require '{rule}'{' (simulated)' * (source == 'simulated')}"
        text = f"{lead}{f' for {found}' * bool(found)}. {reason}" if reason else f"{lead}: {found}."
        yield Paragraph(text, "good" if passed else "bad")


def _finding(found: Requirement, label: str) -> str:
    if found.reason or found.figure is None:
        return label
    subject = f"{label} has" if label else "it is"
    if found.baseline is None:
        return f"{subject} {_judged_value(found, found.figure)}"
    both = f"{_rounded(found.figure)} against {_rounded(found.baseline)}"
    return f"{subject} {both}" if found.value is None else f"{subject} {_judged_value(found, found.value)}x ({both})"


def _judged_value(found: Requirement, value: float) -> str:
    """With the digits that it takes to show on which side of the limit it lies."""
    rule = Rule.parse(found.rule)
    enough = (digits for digits in range(3, 17) if rule.allows(float(f"{value:.{digits}g}")) == found.passed)
    return _rounded(value, next(enough, 17))


def _rounded(value: float, digits: int = 3) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:,.{max(digits, len(f'{abs(value):.0f}'))}g}"
