"""Horizontal bars, a row each: plain, stacked or floating."""

from collections.abc import Sequence
from dataclasses import dataclass

from markupsafe import Markup
from matplotlib.patches import Polygon

from loadgen.report.document import Bar, Span
from loadgen.report.html.canvas import Axis, canvas

_HALF_THICKNESS = 0.29  # of a row


@dataclass(frozen=True)
class Bars:
    rows: Sequence[Bar]
    axis: Axis
    svg: Markup

    @property
    def longest_text(self) -> int:
        """In characters, of those that may reach past the axis."""
        return max((len(row.text + row.note) for row in self.rows if row.spans), default=0)


def bars(rows: Sequence[Bar], *, high: float | None = None, joints: Sequence[float] = ()) -> Bars:
    """`joints` are the values at which a thin line leads from each row to the next, as in a waterfall."""
    axis = Axis(0, high or max((row.end for row in rows), default=0) or 1)
    with canvas(axis, Axis(max(len(rows), 1) - 0.5, -0.5)) as drawing:
        for index, row in enumerate(rows):
            for span in row.spans:
                drawing.axes.add_artist(Polygon(_corners(span, index), facecolor=span.colour, linewidth=0))
        for index, value in enumerate(joints):
            ends = (index - _HALF_THICKNESS, index + 1 + _HALF_THICKNESS)
            drawing.axes.plot((value, value), ends, color="#8892a2", linewidth=1, solid_capstyle="butt")
    return Bars(rows, axis, drawing.svg)


def _corners(span: Span, row: int) -> list[tuple[float, float]]:
    top, bottom = row - _HALF_THICKNESS, row + _HALF_THICKNESS
    return [(span.start, top), (span.end, top), (span.end, bottom), (span.start, bottom)]
