"""Tables: CSV however a spreadsheet saved it, Parquet, and Azure's and BurstGPT's rows of arrivals and lengths."""

import csv
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from io import StringIO
from itertools import chain, islice, product
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import msgspec
from msgspec import Struct, field

from loadgen.core.errors import InputError
from loadgen.core.files import MAX_RECORD_CHARS
from loadgen.workload.traces.calls import Call, CallUsage
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.records import Record, Time, Tokens, too_long

MOST_TITLE_LINES = 20
PARQUET_BATCH_ROWS = 64


class _AzureRow(Struct):
    timestamp: float | str = field(name="Timestamp")
    prompt_tokens: Tokens = field(name="ContextTokens")
    output_tokens: Tokens = field(name="GeneratedTokens")


class _BurstRow(Struct):
    timestamp: Time = field(name="Timestamp")
    prompt_tokens: Tokens = field(name="Request tokens")
    output_tokens: Tokens = field(name="Response tokens")
    elapsed_s: Time | None = field(name="Elapsed time", default=None)
    model: str | None = field(name="Model", default=None)
    session: str | int | None = field(name="Session ID", default=None)  # only conversations have one, not API calls


COLUMNS = (*_AzureRow.__struct_encode_fields__, *_BurstRow.__struct_encode_fields__)


def read_azure(records: Iterable[Record], notes: Notes) -> Iterator[Call]:
    notes.add("Azure's traces hold only lengths, so each request is a task of one step that shares nothing.")
    for record in records:
        row = record.read(_AzureRow)
        usage = CallUsage(row.prompt_tokens, row.output_tokens)
        yield Call(where=record.where, usage=usage, start_s=record.seconds(row.timestamp, "TIMESTAMP"))


def read_burstgpt(records: Iterable[Record], notes: Notes) -> Iterator[Call]:
    for record in records:
        row = record.read(_BurstRow)
        yield Call(
            where=record.where,
            usage=CallUsage(row.prompt_tokens, row.output_tokens),
            failed=not row.output_tokens,
            start_s=row.timestamp,
            end_s=None if row.elapsed_s is None else row.timestamp + row.elapsed_s,
            model=row.model,
            conversation=record.name("Session ID"),
        )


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


def csv_rows(file: TextIO, start: str, header: Header, path: Path) -> Iterator[Record]:
    """`start` was read from the file already."""
    chars = 0  # of the row being read, which may have many lines

    def lines() -> Iterator[str]:
        nonlocal chars
        next_line = partial(file.readline, MAX_RECORD_CHARS + 1)
        whole, newline, rest = start.rpartition("\n")
        for line in chain(StringIO(whole + newline), [rest + next_line()], iter(next_line, "")):
            if (chars := chars + len(line)) > MAX_RECORD_CHARS:
                raise too_long(f"{path}, line {rows.line_num + 1}")
            yield line

    csv.field_size_limit(MAX_RECORD_CHARS)
    rows = csv.reader(lines(), delimiter=header.delimiter, skipinitialspace=True)
    width, name = len(header.columns), str(path)
    try:
        for row in rows:
            cells, where, size, chars = list(map(str.strip, row[:width])), f"{name}, line {rows.line_num}", chars, 0
            if rows.line_num > header.line + 1 and any(cells) and not _repeats(header, cells):
                if len(row) > width and any(map(str.strip, islice(row, width, None))):
                    raise InputError(f"{where}: the row has more cells than the header. Mend or remove it.")
                yield Record({key: cell for key, cell in zip(header.columns, cells, strict=False) if cell}, where, size)
    except csv.Error as error:
        raise InputError(f"{path}, line {rows.line_num}: {error}. Mend or remove that row.") from error


def is_parquet(path: Path) -> bool:
    """A pipe is never one, and cannot be read twice."""
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def parquet_rows(path: Path) -> Iterator[Record]:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise InputError(
            f"{path} is a Parquet file. To read those, run: pip install 'agent-loadgen[parquet]'"
        ) from error
    number = 0
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            for batch in file.iter_batches(PARQUET_BATCH_ROWS):
                for row in batch.to_pylist(maps_as_pydicts="lossy"):
                    number += 1
                    fields = _without_nulls(msgspec.to_builtins(row, enc_hook=str))
                    yield Record(fields, f"{path}, row {number}", batch.nbytes // len(batch), first=number == 1)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path}: the Parquet file is damaged or cut short. Copy it again.") from error


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object every key that any other has."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _repeats(header: Header, cells: Sequence[str]) -> bool:
    """Joined files keep their headers."""
    return not cells[0][:1].isdigit() and list(map(_letters, cells)) == list(map(_letters, header.columns))


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


_SPELLINGS = {_letters(name): name for name in COLUMNS}
