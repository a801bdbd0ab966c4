"""The latency that the user limited, against the load, with the limit drawn."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from loadgen.planning.goals import Goals
from loadgen.planning.results import Row
from loadgen.report.html.canvas import axis_to, canvas
from loadgen.report.html.lines import Plot
from loadgen.report.units import seconds, whole

LIMIT_COLOUR = "#8a8f98"
TALLEST = 3  # times the limit; an overloaded server's latency would flatten all the others


class LatencyChart(NamedTuple):
    title: str
    limit: str
    plot: Plot


def latency_charts(goals: Goals, rows: Mapping[str, Sequence[Row]], colours: Mapping[str, str]) -> list[LatencyChart]:
    """One for each limit. `rows` and `colours` are by the settings' labels."""
    limits = (
        ("Time to the first token", "ttft_s", goals.max_ttft),
        ("Time for each token", "tpot_s", goals.max_tpot),
        ("Time for a task", "task_s", goals.max_task_time),
    )
    return [
        LatencyChart(f"{title} at p95", seconds(limit), _plot(rows, colours, figure, limit))
        for title, figure, limit in limits
        if limit and rows
    ]


def _plot(rows: Mapping[str, Sequence[Row]], colours: Mapping[str, str], figure: str, limit: float) -> Plot:
    series = {
        label: np.array([(row.agents, times.p95) for row in own if (times := getattr(row.summary, figure))])
        for label, own in rows.items()
    }
    series = {label: points for label, points in series.items() if len(points)}
    most, slowest = np.max([(1, limit), *(points.max(axis=0) for points in series.values())], axis=0)
    x = axis_to(1.02 * most, whole, integer=True)
    y = axis_to(1.02 * min(slowest, TALLEST * limit), lambda value: seconds(value) if value else "0")
    with canvas(x, y) as drawing:
        drawing.axes.axhline(limit, color=LIMIT_COLOUR, linewidth=2, linestyle=(0, (4, 3)))
        for label, points in series.items():
            loads, times = points.T
            drawing.axes.plot(loads, times, color=colours[label], linewidth=2)
            dots = np.add.outer(loads, (0, 1e-4 * most, np.nan)).ravel()
            drawing.axes.plot(dots, times.repeat(3), color=colours[label], linewidth=7, solid_capstyle="round")
    return Plot(x, y, drawing.svg)
