"""The bar charts of a study and of a run."""

from collections.abc import Callable, Iterable
from itertools import accumulate

from msgspec.structs import astuple

from loadgen.analysis.comparison.results import Comparison
from loadgen.analysis.run.summary import Summary
from loadgen.report.document import Bar, Span
from loadgen.report.html import palette
from loadgen.report.html.bars import Bars, bars
from loadgen.report.study.tables import results
from loadgen.report.units import UNKNOWN, number, percent, signed_percent, whole
from loadgen.study.results import ArmReport, Study

_ROLES = {
    "baseline": palette.SLATE,
    "candidate": palette.BLUE,
    "control": palette.PALE_SLATE,
    "reverse_control": palette.PALE_BLUE,
}


def arm_bars(study: Study, value_of: Callable[[str], float | None], *, controls: bool = False) -> Bars | None:
    """A bar an arm, with each candidate's change from its baseline. None if no arm has the figure."""
    values = {name: value_of(name) for name in study.arms}
    rows = []
    for name, arm, summary in results(study):
        value, before = values[name], values.get(arm.baseline or "")
        change = signed_percent(value / before - 1) if arm.role == "candidate" and before and value is not None else ""
        if controls or not arm.is_control:
            label = _label(study, arm, summary)
            rows.append(Bar.of(label, value, number(value), _colour(study, name), note=change, minor=arm.is_control))
    return bars(rows) if any(row.spans for row in rows) else None


def waterfall(comparison: Comparison, *, baseline: str, candidate: str) -> Bars | None:
    """From the baseline through the control to the candidate. None where no control splits a loss."""
    old, cut, new = comparison.baseline, comparison.control, comparison.candidate
    if old is None or cut is None or new is None or comparison.memory_share is None:
        return None
    rows = [
        Bar.of(baseline, old, number(old), palette.SLATE),
        _move("less KV cache", old, cut, palette.ORANGE),
        Bar.of("control", cut, number(cut), palette.PALE_SLATE),
        _move("other causes", cut, new, palette.RED),
    ]
    rows.append(Bar.of(candidate, new, number(new), palette.BLUE))
    if (roomy := comparison.reverse_control) is not None:
        rows.append(Bar.of("with the baseline's KV", roomy, number(roomy), palette.PALE_BLUE, minor=True))
    return bars(rows, joints=[old, cut, cut, new])


def study_reuse(study: Study) -> Bars | None:
    return reuse_bars((_label(study, arm, summary), summary, arm.is_control) for _, arm, summary in results(study))


def reuse_bars(runs: Iterable[tuple[str, Summary, bool]]) -> Bars | None:
    """A stack for each label and summary; a minor one is indented."""
    rows = []
    for label, summary, minor in runs:
        shares = astuple(summary.reuse) if summary.reuse else ()
        stack = zip(shares, accumulate(shares), palette.REUSE.values(), strict=False)
        spans = [Span(end - share, end, colour, percent(share)) for share, end, colour in stack if share]
        rows.append(Bar(label, spans, "" if spans else UNKNOWN, minor=minor))
    return bars(rows, high=1) if any(row.spans for row in rows) else None


def _move(label: str, start: float, end: float, loss_colour: str) -> Bar:
    # Between the figures as they are printed, so that the column adds up.
    size = whole(abs(round(end) - round(start))) if max(start, end) >= 100 else number(abs(end - start))
    text = size if size == "0" else f"{'−' if end < start else '+'}{size}"
    return Bar(label, [Span(start, end, loss_colour if end < start else palette.TEAL)], text, minor=True)


def _colour(study: Study, name: str) -> str:
    comparison = study.comparisons.get(name)
    return palette.RED if comparison and comparison.answers == "not_equivalent" else _ROLES[study.details[name].role]


def _label(study: Study, arm: ArmReport, summary: Summary) -> str:
    marks = ["partial"] * summary.partial + [summary.source] * (summary.source != study.source)
    return "".join(f"({mark}) " for mark in marks) + arm.label.strip()
