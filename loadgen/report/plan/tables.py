"""A plan's tables, as text and as CSV."""

from collections.abc import Callable, Iterator
from itertools import groupby

from msgspec.structs import asdict

from loadgen.core.accuracy import STATUS_WORDS
from loadgen.planning.results import Advice, Plan, Row
from loadgen.report.plan import people_text
from loadgen.report.plan.phrases import Table, advised_label, amount, money, setting_label, signed
from loadgen.report.spreadsheet import Cell, csv_text
from loadgen.report.units import UNKNOWN, number, percent, seconds, whole

_MARKS: dict[str, tuple[str, Callable[[Row], object]]] = {
    "*": ("the cache thrashes", lambda row: row.thrashes),
    "!": ("over a limit", lambda row: row.within_limits is False),
    "^": ("overloaded", lambda row: row.summary and row.summary.overloaded),
    "~": (
        "extrapolated",
        lambda row: row.summary and row.summary.calibration and row.summary.calibration.status == "extrapolated",
    ),
    "<": ("some tasks too long", lambda row: row.summary and row.summary.too_long),
}
_SUMMARY_COLUMNS = """
    calibration.status calibration.error calibration.acceptance kv_cache_tokens block_size tasks too_long
    tasks_per_hour solved_per_hour output_tokens_per_s ttft_s.p50 ttft_s.p95 ttft_s.p99 task_s.p50 task_s.p95 task_s.p99
    offered_per_hour wait_s.p95 overloaded cached_fraction reuse.full reuse.one_block_short reuse.partial reuse.none
    preemptions acceptance_rate joules_per_task joules_per_solved_task mean_watts tpot_s.p95
"""


def trust(row: Row) -> str:
    calibration = row.summary.calibration if row.summary else None
    if calibration is None:
        return UNKNOWN
    return STATUS_WORDS[calibration.status] + ("" if calibration.error is None else f", ±{calibration.error:.0%}")


def by_setting(plan: Plan, card: str) -> dict[str, list[Row]]:
    rows = (row for row in plan.rows if row.card == card)
    return {label: list(group) for label, group in groupby(rows, lambda row: setting_label(plan, row))}


def overview(plan: Plan) -> Table:
    """Each card's advice. A column that no card has a figure for is left out."""
    if plan.goals.users and plan.advice:
        return people_text.table(plan)
    columns: dict[str, Callable[[Advice], str]] = {
        "Card": lambda advice: advice.card,
        "Setting": lambda advice: advised_label(plan, advice),
        "Agents": lambda advice: whole(advice.agents),
        "Tasks/h": lambda advice: number(advice.capacity_per_hour),
        "Within the error": lambda advice: " to ".join(map(number, advice.capacity_range)),
        "Cards": lambda advice: " to ".join(dict.fromkeys(map(whole, advice.cards_needed or [None]))),
        "kWh/1,000 tasks": lambda advice: money(advice.kwh_per_1000_tasks),
        "Cost/1,000 tasks": lambda advice: money(advice.cost_per_1000_tasks),
        "Cost a month": lambda advice: amount(advice.cost_per_month),
    }
    known = {title: cell for title, cell in columns.items() if any(cell(each) != UNKNOWN for each in plan.advice)}
    return list(known), [[cell(advice) for cell in known.values()] for advice in plan.advice]


def grid(plan: Plan, card: str) -> tuple[Table, str]:
    """Tasks an hour by setting and agents, and what its marks mean."""
    settings = by_setting(plan, card)
    counts = [row.agents for row in next(iter(settings.values()))]
    marks = {id(row): _marks(row) for rows in settings.values() for row in rows}
    width = max(map(len, marks.values()))
    body = [
        [
            label,
            whole(rows[0].summary.kv_cache_tokens) if rows[0].summary else "does not fit",
            *(number(row.capacity_per_hour) + marks[id(row)].ljust(width) for row in rows),
        ]
        for label, rows in settings.items()
    ]
    legend = [f"{mark} {meaning}" for mark, (meaning, _) in _MARKS.items() if mark in "".join(marks.values())]
    header = ["Tasks/h, by agents", "KV tokens", *(f"{count}{' ' * width}" for count in counts)]
    return (header, body), "   ".join(legend)


def _marks(row: Row) -> str:
    return "".join(mark for mark, (_, applies) in _MARKS.items() if applies(row))


def details(plan: Plan, card: str) -> Table:
    """Every row that fits."""
    header = [
        "Setting",
        "People" if plan.goals.users else "Agents",
        "Tasks/h",
        "Change",
        "Task p95",
        "First token p95",
        "Cached",
        "J/task",
    ]
    header += [*(["Wait p95"] if plan.rate else []), "Times", "Notes"]
    body = []
    for row in plan.rows:
        if row.card == card and (summary := row.summary):
            notes = [meaning for mark, (meaning, applies) in _MARKS.items() if mark != "~" and applies(row)]
            body.append(
                [
                    setting_label(plan, row),
                    whole(row.agents),
                    number(row.capacity_per_hour),
                    f"({signed(row.change)})" if row.verdict == "inconclusive" else signed(row.change),
                    *(seconds(times.p95 if times else None) for times in (summary.task_s, summary.ttft_s)),
                    percent(summary.cached_fraction),
                    number(summary.joules_per_task),
                    *([seconds(summary.wait_s.p95 if summary.wait_s else None)] if plan.rate else []),
                    trust(row),
                    ", ".join(notes),
                ]
            )
    return header, body


def plan_csv(plan: Plan) -> str:
    return csv_text([dict(_cells(plan, row)) for row in plan.rows])


def _cells(plan: Plan, row: Row) -> Iterator[tuple[str, Cell]]:
    yield "source", plan.source
    yield from ((name, value) for name, value in asdict(row).items() if name != "summary")
    yield "advised", any(row in plan.rows_of(advice) and row.agents == advice.agents for advice in plan.advice)
    for column in _SUMMARY_COLUMNS.split():
        name, _, part = column.partition(".")
        value = getattr(row.summary, name) if row.summary else None
        yield column.replace(".", "_"), getattr(value, part) if part and value else value
