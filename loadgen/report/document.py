"""What a result has to say, once, for the terminal, Markdown and the page to print.

Every string is plain text, which each renderer escapes. In sentences, `a command` in backticks is set as code.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from loadgen.report.units import whole

if TYPE_CHECKING:
    from loadgen.report.html.canvas import Plot

Form = Literal["terminal", "markdown", "page"]
Tone = Literal["plain", "quiet", "good", "bad"]

EVERYWHERE: tuple[Form, ...] = ("terminal", "markdown", "page")
TERMINAL: tuple[Form, ...] = ("terminal",)
FILES: tuple[Form, ...] = ("markdown", "page")
MARKDOWN: tuple[Form, ...] = ("markdown",)
PAGE: tuple[Form, ...] = ("page",)

# Control characters but tab and newline, those that reorder their neighbours, and what UTF-8 cannot encode.
_HIDDEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class Block:
    """One that is empty, such as a table without rows, is false and is left out."""

    shown_in: Collection[Form] = field(default=EVERYWHERE, kw_only=True)


@dataclass(frozen=True)
class Document:
    title: str  # names the file or the browser's tab
    verdict: str  # one sentence that stands alone
    blocks: Sequence[Block] = ()
    _: KW_ONLY
    lead: Sequence[Block] = ()  # goes with the verdict
    gates: Sequence[Block] = ()  # what decides the exit status: last in the terminal, and printed with JSON too
    subtitle: str = ""  # what the figures are of
    source: str | None = None  # labels the page; "simulated" labels each of its tables and charts too
    warnings: Sequence[str] = ()
    verdict_last: bool = False  # in the terminal, where the blocks are the result that it judges


@dataclass(frozen=True)
class Section(Block):
    title: str
    blocks: Sequence[Block]
    folded: bool = False  # on the page, until it is clicked


@dataclass(frozen=True)
class Deferred(Block):
    """Blocks that are slow to make, and so are made only for a form that shows them."""

    make: Callable[[], Iterable[Block]]


@dataclass(frozen=True)
class Paragraph(Block):
    text: str
    tone: Tone = "plain"

    def __bool__(self) -> bool:
        return bool(self.text)


@dataclass(frozen=True)
class Bullets(Block):
    title: str
    items: Sequence[str]

    def __bool__(self) -> bool:
        return bool(self.items)


@dataclass(frozen=True)
class Facts(Block):
    """Labels, each with its text. One that begins with a space is indented under the one before."""

    rows: Sequence[tuple[str, str]]
    title: str = ""  # on the page

    def __bool__(self) -> bool:
        return bool(self.rows)


@dataclass(frozen=True)
class Code(Block):
    """Something to copy, which is never broken into lines."""

    label: str
    text: str

    def __bool__(self) -> bool:
        return bool(self.text)


@dataclass(frozen=True)
class Divergence(Block):
    """Texts that begin alike, each with its own ending."""

    caption: str
    shared: str
    endings: Mapping[str, str]


@dataclass(frozen=True)
class Shaded:
    """A cell of a heat map."""

    text: str
    shade: float  # from -1, the strongest red, to 1, the strongest green
    detail: str = ""  # on the page, under the pointer

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Table(Block):
    """A row whose first cell begins with a space is indented. With `Shaded` cells, this is a heat map."""

    title: str  # on the page; elsewhere the header has to say enough
    header: Sequence[str]
    rows: Sequence[Sequence[str | Shaded]]
    note: str = ""
    words: Collection[int] = (0,)  # the columns that hold no figures
    chosen: int | None = None  # the row that stands out

    def __bool__(self) -> bool:
        return bool(self.rows)


class Tile(NamedTuple):
    title: str
    value: str
    note: str


@dataclass(frozen=True)
class Tiles(Block):
    """A few figures in large type."""

    tiles: Sequence[Tile]
    shown_in: Collection[Form] = field(default=PAGE, kw_only=True)


@dataclass(frozen=True)
class Chart(Block):
    """Only the page shows charts, two abreast where they follow each other."""

    title: str
    _: KW_ONLY
    note: str = ""
    legend: Mapping[str, str] = field(default_factory=dict)  # each name's colour
    if_empty: str = "Not known."
    shown_in: Collection[Form] = PAGE


class Span(NamedTuple):
    start: float
    end: float
    colour: str
    text: str = ""  # stands inside the span


@dataclass(frozen=True)
class Bar:
    label: str
    spans: Sequence[Span]
    text: str  # stands after the bar
    note: str = ""  # follows the text, more quietly
    minor: bool = False

    @classmethod
    def of(
        cls, label: str, value: float | None, text: str, colour: str, *, note: str = "", minor: bool = False
    ) -> "Bar":
        """An unknown value has its text and no bar."""
        return cls(label, [] if value is None else [Span(0, value, colour)], text, note, minor)

    @property
    def end(self) -> float:
        return max((max(span.start, span.end) for span in self.spans), default=0)


@dataclass(frozen=True)
class BarChart(Chart):
    """Horizontal bars: plain, stacked or floating."""

    bars: Sequence[Bar]
    joints: Sequence[float] = ()  # the values at which a thin line leads from each bar to the next, as in a waterfall
    reading: str = ""  # stands below


@dataclass(frozen=True)
class LineChart(Chart):
    """A series has the colour of its place, so charts with the same labels in the same order agree."""

    series: Mapping[str, Sequence[tuple[float, float | None]]]  # in order of x; an unknown y leaves a gap
    x_title: str
    y_text: Callable[[float], str] = whole
    limit: float | None = None  # a dashed line
    evenly: bool = False  # spaces the values of x evenly, as suits 1, 2, 4, 8
    x_text: Callable[[float], str] = whole


class Panel(NamedTuple):
    label: str
    plots: Sequence[tuple["Plot | None", int]]  # one above the other, each with its height in pixels
    note: str = ""


@dataclass(frozen=True)
class Drawing(Chart):
    """Plots that are already drawn. That is slow, so make it within a `Deferred`."""

    panels: Sequence[Panel]
    layout: Literal["single", "grid", "strips"] = "single"


def shown(blocks: Iterable[Block], form: Form) -> Iterator[Block]:
    """What this form prints, in each section too."""
    for block in blocks:
        if not block or form not in block.shown_in:
            continue
        if isinstance(block, Deferred):
            yield from shown(block.make(), form)
        elif not isinstance(block, Section):
            yield block
        elif inside := list(shown(block.blocks, form)):
            yield Section(block.title, inside, block.folded)


def visible(text: str) -> str:
    return _HIDDEN.sub("\N{REPLACEMENT CHARACTER}", text.replace("\r\n", "\n"))


def split_at_commands(text: str) -> list[str]:
    """Prose and `commands` in turn, the latter without their backticks."""
    return re.split(r"""(?<!\S)`((?:\w|--)[\w .,=/'"{}:\[\]+@*-]*)`(?!`)""", text)
