"""A document as a page, with the marks of its bar charts and line charts."""

from collections.abc import Callable, Mapping, Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from loadgen.report.document import (
    BarChart,
    Document,
    LineChart,
    Shaded,
    Span,
    Table,
    shown,
    split_at_commands,
    visible,
)
from loadgen.report.html import palette
from loadgen.report.html.canvas import Axis, Plot, Tick, axis_to, canvas
from loadgen.report.units import counted

_WRAPPED_WORDS = 16  # the characters to which a column of words may be squeezed
_TEMPLATES = Environment(
    loader=PackageLoader("loadgen.report", ""),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {"counted": counted, "split_at_commands": split_at_commands}

_HALF_THICKNESS = 0.29  # of a row
_TALLEST = 3  # times a chart's limit; an overloaded server's latency would flatten all the others


def as_page(document: Document) -> str:
    page = _TEMPLATES.get_template("html/document.jinja").render(
        document=document,
        lead=list(shown([*document.lead, *document.gates], "page")),
        blocks=list(shown(document.blocks, "page")),
        kind=lambda block: type(block).__name__,
        draw_bars=_draw_bars,
        draw_lines=_draw_lines,
        room_after=_room_after,
        is_map=_is_map,
        least_width=_least_width,
    )
    return visible(page)


def _room_after(chart: BarChart) -> int:
    """In characters, for the texts that may reach past the longest bar."""
    longest = max(len(bar.text + bar.note) for bar in chart.bars if bar.spans)
    return longest and longest + 3


def _is_map(table: Table) -> bool:
    return any(isinstance(cell, Shaded) for row in table.rows for cell in row)


def _least_width(table: Table) -> int:
    """In pixels. With less room, each row is set as a card, so that no table is clipped or scrolls."""
    letter, gap = (6, 2) if _is_map(table) else (9, 16)
    width = 0
    for place, title in enumerate(table.header):
        longest = max(len(str(row[place])) for row in table.rows)
        unbroken = min(longest, _WRAPPED_WORDS) if place in table.words else longest
        width += gap + letter * max([unbroken, *(min(len(word), _WRAPPED_WORDS) for word in title.split())])
    return width


class Lines(NamedTuple):
    plot: Plot
    legend: Mapping[str, str]


def _draw_bars(chart: BarChart) -> Plot | None:
    if not any(bar.spans for bar in chart.bars):
        return None
    from matplotlib.patches import Polygon

    x, y = Axis(0, max(bar.end for bar in chart.bars) or 1), Axis(len(chart.bars) - 0.5, -0.5)
    with canvas(x, y) as drawing:
        for row, bar in enumerate(chart.bars):
            for span in bar.spans:
                drawing.axes.add_artist(Polygon(_corners(span, row), facecolor=span.colour, linewidth=0))
        for row, value in enumerate(chart.joints):
            ends = (row - _HALF_THICKNESS, row + 1 + _HALF_THICKNESS)
            drawing.axes.plot((value, value), ends, color=palette.GREY, linewidth=1, solid_capstyle="butt")
    return Plot(x, y, drawing.svg)


def _corners(span: Span, row: int) -> list[tuple[float, float]]:
    top, bottom = row - _HALF_THICKNESS, row + _HALF_THICKNESS
    return [(span.start, top), (span.end, top), (span.end, bottom), (span.start, bottom)]


def _draw_lines(chart: LineChart) -> Lines | None:
    colours = dict(zip(chart.series, cycle(palette.SERIES), strict=False))
    known = (label for label, points in chart.series.items() if any(y is not None for _, y in points))
    if not (series := {label: np.array(chart.series[label], dtype=float) for label in known}):
        return None
    xs, ys = np.concatenate(list(series.values())).T
    places = np.unique(xs)
    x = (
        _even_axis(places.tolist(), chart.x_text)
        if chart.evenly
        else axis_to(1.02 * xs.max(), chart.x_text, integer=True)
    )
    tallest = np.clip(np.nanmax(ys), chart.limit, _TALLEST * chart.limit) if chart.limit else np.nanmax(ys)
    y = axis_to(1.02 * tallest, lambda value: chart.y_text(value) if value else "0")
    with canvas(x, y) as drawing:
        if chart.limit:
            drawing.axes.axhline(chart.limit, color=palette.GREY, linewidth=2, linestyle=(0, (4, 3)))
        for label, points in series.items():
            along = np.searchsorted(places, points[:, 0]) if chart.evenly else points[:, 0]
            drawing.axes.plot(along, points[:, 1], color=colours[label], linewidth=2)
            # A marker would stretch with the plot, and the round end of a thick line does not.
            stubs = np.add.outer(along, (0, 1e-4 * x.high, np.nan)).ravel()
            drawing.axes.plot(stubs, points[:, 1].repeat(3), color=colours[label], linewidth=7, solid_capstyle="round")
    return Lines(Plot(x, y, drawing.svg), {label: colours[label] for label in series if label})


def _even_axis(values: Sequence[float], text: Callable[[float], str]) -> Axis:
    count = len(values)
    ticks = tuple(Tick((place + 0.5) / count, text(value)) for place, value in enumerate(values))
    return Axis(-0.5, count - 0.5, ticks[:: count // 11 + 1])
