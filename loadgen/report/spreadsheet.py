"""CSV that a spreadsheet opens as data."""

import csv
import re
from collections.abc import Mapping, Sequence
from io import StringIO

from loadgen.report.safe_text import visible

Cell = str | float | None

_FORMULA_START = re.compile(r"""(?:^|(?<=[;\t\n]))(?=[\s"]*[-=+@])""")


def csv_text(rows: Sequence[Mapping[str, Cell]]) -> str:
    """The first row's keys are the header. It starts with a byte order mark, by which Excel knows UTF-8."""
    text = StringIO()
    writer = csv.DictWriter(text, list(rows[0]) if rows else [])
    writer.writeheader()
    writer.writerows({column: _inert(cell) for column, cell in row.items()} for row in rows)
    return "\ufeff" + text.getvalue()


def _inert(cell: Cell) -> Cell:
    """An apostrophe keeps text from being read as a formula, also where semicolons or tabs part the cells."""
    return _FORMULA_START.sub("'", visible(cell)) if isinstance(cell, str) else cell
