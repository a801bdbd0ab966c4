"""A plot area without words, as SVG that stretches to whatever box the page gives it."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from io import StringIO
from typing import TYPE_CHECKING, NamedTuple

from markupsafe import Markup

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_WIDTH, _HEIGHT = 1000, 400  # in SVG units, 72 to matplotlib's inch
_PREAMBLE_AND_IDS = re.compile(r'\A.*?</defs>|</svg>\s*\Z| id="[^"]*"| clip-path="[^"]*"', re.DOTALL)


class Tick(NamedTuple):
    at: float  # as a share of the axis
    text: str


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: tuple[Tick, ...] = ()

    def share(self, value: float) -> float:
        return (value - self.low) / (self.high - self.low)


def axis_to(high: float, text: Callable[[float], str], *, steps: int = 4, integer: bool = False) -> Axis:
    """From zero to the first round number at or past `high`."""
    from matplotlib.ticker import MaxNLocator

    values = MaxNLocator(steps, steps=[1, 2, 5, 10], integer=integer).tick_values(0, high or 1)
    top = float(values[-1])
    return Axis(0, top, tuple(Tick(value / top, text(value)) for value in map(float, values)))


def time_axis(length_s: float, *, steps: int = 5) -> Axis:
    unit_s, unit = (3600, "h") if length_s > 4 * 3600 else (60, "min") if length_s > 240 else (1, "s")
    length_s = length_s or 1
    rounded = axis_to(length_s / unit_s, lambda value: f"{value:g} {unit}" if value else "0", steps=steps)
    stretch = rounded.high * unit_s / length_s
    return Axis(0, length_s, tuple(Tick(at * stretch, text) for at, text in rounded.ticks if at * stretch <= 1.001))


@dataclass(frozen=True)
class Plot:
    x: Axis
    y: Axis
    svg: Markup


@dataclass
class Canvas:
    axes: "Axes"
    svg: Markup = field(init=False)


@contextmanager
def canvas(x: Axis, y: Axis) -> Iterator[Canvas]:
    """Draw on `.axes` within the block, and read `.svg` after it.

    Use patches, lines and images. Markers and collections refer to ids, which would clash between a page's charts.
    """
    import matplotlib  # it takes a second, which a page without charts is spared
    from matplotlib.figure import Figure

    with matplotlib.rc_context():
        matplotlib.rcdefaults()  # the user's own settings could send images to separate files
        figure = Figure(figsize=(_WIDTH / 72, _HEIGHT / 72), dpi=72, frameon=False)
        drawing = Canvas(figure.add_axes((0, 0, 1, 1), xlim=(x.low, x.high), ylim=(y.low, y.high)))
        drawing.axes.set_axis_off()
        yield drawing
        document = StringIO()
        figure.savefig(document, format="svg")
    marks = " ".join(_PREAMBLE_AND_IDS.sub("", document.getvalue()).split())
    drawing.svg = Markup('<svg viewBox="0 0 {} {}" preserveAspectRatio="none" aria-hidden="true">{}</svg>').format(
        _WIDTH, _HEIGHT, Markup(marks)
    )
