"""Plots with two axes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from loadgen.report.html.canvas import Axis, Tick, axis_to, canvas
from loadgen.report.html.canvas import Plot as Plot
from loadgen.report.units import whole


class Line(NamedTuple):
    values: Sequence[float | None]  # one for each category; an unknown one leaves a gap
    colour: str


def lines(
    categories: Sequence[str],
    series: Sequence[Line],
    *,
    high: float | None = None,
    text: Callable[[float], str] = whole,
) -> Plot:
    """Dots joined by lines, over evenly spaced categories. Give several plots one `high` to share their scale."""
    count = len(categories)
    ticks = tuple(Tick((index + 0.5) / count, name) for index, name in enumerate(categories))
    x = Axis(-0.5, count - 0.5, ticks[:: count // 11 + 1])
    y = axis_to(high or max((value or 0 for line in series for value in line.values), default=0), text)
    with canvas(x, y) as drawing:
        for line in series:
            values = np.array(line.values, dtype=float)
            drawing.axes.plot(values, color=line.colour, linewidth=2)
            # A marker would stretch with the plot, and the round end of a thick line does not.
            stubs = np.add.outer(np.arange(count), (0, 1e-4, np.nan)).ravel()
            drawing.axes.plot(stubs, values.repeat(3), color=line.colour, linewidth=7, solid_capstyle="round")
    return Plot(x, y, drawing.svg)
