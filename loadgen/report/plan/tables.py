"""A plan's tables of cards and of rows, and its CSV."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from msgspec.structs import asdict

from loadgen.analysis.run.summary import p95_of
from loadgen.planning.results import Advice, Plan, Row
from loadgen.report.document import Table
from loadgen.report.plan.decision import ranked
from loadgen.report.plan.phrases import about, judged, money, setting_label, span
from loadgen.report.spreadsheet import Cell, csv_text
from loadgen.report.units import UNKNOWN, number, percent, seconds, whole

T = TypeVar("T")

_MARKS: dict[str, tuple[str, Callable[[Row], object]]] = {
    "*": ("the cache thrashes", lambda row: row.thrashes),
    "!": ("over a limit", lambda row: row.within_limits is False),
    "^": ("overloaded", lambda row: row.summary and row.summary.overloaded),
}
_SUMMARY_COLUMNS = """
    calibration.status calibration.error calibration.acceptance kv_cache_tokens block_size tasks too_long
    tasks_per_hour solved_per_hour output_tokens_per_s ttft_s.p50 ttft_s.p95 ttft_s.p99 task_s.p50 task_s.p95 task_s.p99
    offered_per_hour wait_s.p95 overloaded cached_fraction reuse.full reuse.one_block_short reuse.partial reuse.none
    preemptions acceptance_rate joules_per_task joules_per_solved_task mean_watts tpot_s.p95
"""


def cards_table(plan: Plan) -> Table:
    columns: dict[str, Callable[[Advice], str]] = {
        "Card": lambda advice: advice.card,
        "People" if plan.goals.users else "Agents": lambda advice: whole(advice.agents),
        "Tasks/h": lambda advice: about(advice.capacity_per_hour),
        "Within the error": lambda advice: span(advice.capacity_range),
        "Cards": lambda advice: whole(
            advice.replicas_needed and advice.replicas_needed * (advice.cards_per_replica or 1)
        ),
        "Cost/1,000 tasks": lambda advice: money(advice.cost_per_1000_tasks),
        "Cost a month": lambda advice: about(advice.cost_per_month),
    }
    return table_of("Each card with its advised line", columns, ranked(plan) if plan.advice[1:] else [], chosen=0)


def grid(plan: Plan, card: str, **keywords: Any) -> Table:
    """Tasks an hour by setting and load. A setting may lack some loads."""
    settings: dict[str, dict[int, Row]] = {}
    for row in plan.rows:
        if row.card == card and row.summary:
            settings.setdefault(setting_label(plan, row), {})[row.agents] = row
    counts = sorted({count for rows in settings.values() for count in rows})
    marks = "".join(_marks(row) for rows in settings.values() for row in rows.values())

    def cell(row: Row | None) -> str:
        return _marks(row) + number(row.capacity_per_hour) if row else ""

    body = [
        [label, whole(getattr(rows[min(rows)].summary, "kv_cache_tokens", None)), *map(cell, map(rows.get, counts))]
        for label, rows in settings.items()
    ]
    legend = [f"{mark} {meaning}" for mark, (meaning, _) in _MARKS.items() if mark in marks]
    header = [f"Tasks/h, by {'people' if plan.goals.users else 'agents'}", "KV tokens", *map(whole, counts)]
    return Table("Your flags alone, with each setting", header, body, "; ".join(legend), **keywords)


def _marks(row: Row) -> str:
    return "".join(mark for mark, (_, applies) in _MARKS.items() if applies(row))


def measured_rows(plan: Plan) -> Table:
    def p95(name: str) -> Callable[[Row], str]:
        return lambda row: seconds(p95_of(row.summary, name) if row.summary else None)

    columns: dict[str, Callable[[Row], str]] = {
        "Agents": lambda row: "!" * (row.within_limits is False) + whole(row.agents),
        "Tasks/h": lambda row: number(row.capacity_per_hour),
        "95% interval": lambda row: span(row.capacity_interval) if row.capacity_interval else UNKNOWN,
        "First token p95": p95("ttft_s"),
        "Each token p95": p95("tpot_s"),
        "Task p95": p95("task_s"),
        "Cached": lambda row: percent(row.summary.cached_fraction if row.summary else None),
    }
    note = "! over a limit" if any(row.within_limits is False for row in plan.rows) else ""
    return table_of("Each run", columns, plan.rows, note=note, words=())


def variants_table(plan: Plan, advice: Advice) -> Table:
    options = advice.people.options if advice.people else []
    if options:
        rows = [
            [setting_label(plan, each), whole(each.agents), whole(each.cards), about(each.cost_per_month)]
            for each in options
        ]
        return Table("Other fleets", ["Other fleets", "People a replica", "Cards", "Cost a month"], rows)
    rows = [
        [setting_label(plan, rival), whole(rival.agents), judged(rival.change, rival.verdict), rival.why or ""]
        for rival in advice.variants
    ]
    return Table("The settings that you named", ["Setting", "Agents", "Change for each GPU", "Why"], rows, words=(0, 3))


def table_of(title: str, columns: Mapping[str, Callable[[T], str]], items: Sequence[T], **keywords: Any) -> Table:
    """A column that no item has a figure for is left out."""
    known = {name: cell for name, cell in columns.items() if any(cell(item) != UNKNOWN for item in items)}
    return Table(title, list(known), [[cell(item) for cell in known.values()] for item in items], **keywords)


def plan_csv(plan: Plan) -> str:
    return csv_text([dict(_cells(plan, row)) for row in plan.rows])


def _cells(plan: Plan, row: Row) -> Iterator[tuple[str, Cell]]:
    yield "source", row.summary.source if row.summary else plan.source
    yield from ((name, value) for name, value in asdict(row).items() if name not in ("summary", "capacity_interval"))
    yield from zip(("capacity_low", "capacity_high"), row.capacity_interval or (None, None), strict=True)
    yield "advised", any(row in plan.rows_of(advice) and row.agents == advice.agents for advice in plan.advice)
    for column in _SUMMARY_COLUMNS.split():
        name, _, part = column.partition(".")
        value = getattr(row.summary, name) if row.summary else None
        yield column.replace(".", "_"), getattr(value, part) if part and value else value
