"""From a template and its values to a page."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from loadgen.report import units
from loadgen.report.document import BarChart, Document, Shaded, Table, shown
from loadgen.report.html.charts import draw_bars, draw_lines
from loadgen.report.safe_text import split_at_commands, visible

_WRAPPED_WORDS = 16  # the characters to which a column of words may be squeezed
_TEMPLATES = Environment(
    loader=PackageLoader("loadgen.report", ""),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_FILTERS = (units.whole, units.number, units.percent, units.seconds, units.counted, split_at_commands)
_TEMPLATES.filters |= {function.__name__: function for function in _FILTERS}


def as_page(document: Document) -> str:
    page = _TEMPLATES.get_template("html/document.jinja").render(
        document=document,
        lead=list(shown([*document.lead, *document.gates], "page")),
        blocks=list(shown(document.blocks, "page")),
        kind=lambda block: type(block).__name__,
        draw_bars=draw_bars,
        draw_lines=draw_lines,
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
