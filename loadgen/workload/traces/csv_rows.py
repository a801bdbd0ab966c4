"""A table's rows as records, however a spreadsheet saved it."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from loadgen.core.errors import InputError
from loadgen.core.files import MAX_RECORD_CHARS
from loadgen.workload.traces.readers.tables import COLUMNS
from loadgen.workload.traces.records import Record

MOST_TITLE_LINES = 20


class Header(NamedTuple):
    line: int  # from 0
    delimiter: str
    columns: list[str]


def header_in(start: str, is_known: Callable[[dict[str, Any]], bool]) -> Header | None:
    """The first line that names the columns of a known format."""
    for (line, text), delimiter in product(enumerate(start.split("\n")[:MOST_TITLE_LINES]), ",;\t|"):
        columns = [cell.strip(' "\r\ufeff') for cell in text.split(delimiter)]
        respelt = [_SPELLINGS.get(_letters(column), column) for column in columns]
        columns = respelt if is_known({name: "" for name in respelt if name in COLUMNS}) else columns
        if len(columns) > 2 and is_known(dict.fromkeys(columns, "GENERATION")):
            return Header(line, delimiter, columns)
    return None


def read_rows(lines: Iterable[str], header: Header, path: Path) -> Iterator[Record]:
    csv.field_size_limit(MAX_RECORD_CHARS)
    rows = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True)
    try:
        for row in rows:
            cells, where = [cell.strip() for cell in row], f"{path}, line {rows.line_num}"
            if rows.line_num > header.line + 1 and any(cells) and not _repeats(header, cells):
                if any(cells[len(header.columns) :]):
                    raise InputError(f"{where}: the row has more cells than the header. Mend or remove it.")
                yield Record({name: cell for name, cell in zip(header.columns, cells, strict=False) if cell}, where)
    except csv.Error as error:
        raise InputError(f"{path}, line {rows.line_num}: {error}. Mend or remove that row.") from error


def _repeats(header: Header, cells: Sequence[str]) -> bool:
    """Joined files keep their headers."""
    return not cells[0][:1].isdigit() and list(map(_letters, cells)) == list(map(_letters, header.columns))


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


_SPELLINGS = {_letters(name): name for name in COLUMNS}
