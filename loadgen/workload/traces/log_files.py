"""From a file or a folder to its format and its records."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from io import StringIO
from itertools import chain, islice
from pathlib import Path

from loadgen.core.errors import InputError, suggest
from loadgen.core.files import open_text
from loadgen.workload.traces.csv_rows import header_in, read_rows
from loadgen.workload.traces.formats import FORMATS, Format, format_of
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.recognise import SAMPLE_RECORDS, recognise
from loadgen.workload.traces.records import Record, records_in

START_CHARS = 2**14

_JSON = (".json", ".jsonl", ".ndjson")
_SUFFIXES = (*_JSON, ".traj", ".csv")
_COLUMNS_NEEDED = (
    "Azure's are TIMESTAMP, ContextTokens and GeneratedTokens. "
    "BurstGPT's are Timestamp, Request tokens and Response tokens."
)


def open_log(path: Path, name: str | None, notes: Notes) -> tuple[str, Iterator[Record]]:
    """A run folder stands for its workload, and any other folder for its files, in the order of their names."""
    if name is not None and name not in FORMATS:
        raise InputError(f"--trace-format {name} is unknown. {suggest(name, FORMATS)}")
    if (path / "run.json").exists():
        path /= "workload.jsonl"
    if path.is_dir():
        return _open_folder(path, name, notes)
    name, records = _recognised([path], name, notes)
    if name == "claude-code":
        records = chain(records, _records_of(_files(path.with_suffix("") / "subagents", (".jsonl",))))
    return name, records


def _open_folder(folder: Path, name: str | None, notes: Notes) -> tuple[str, Iterator[Record]]:
    if not (files := _files(folder, _SUFFIXES)):
        raise InputError(f"{folder} holds no {', '.join(_SUFFIXES)} file. Name the trace itself.")
    on_top = [file for file in files if file.parent == folder and _ends(file, _JSON)]
    try:
        name, records = _recognised(on_top or files, name, notes)
    except InputError:
        if (name := next(filter(None, map(_scattered_format, files)), None)) is None:
            raise
    if not (known := FORMATS[name]).scattered:
        return name, records
    return name, chain.from_iterable(_if_own(file, known, notes) for file in files if _ends(file, known.scattered))


def _recognised(files: list[Path], name: str | None, notes: Notes) -> tuple[str, Iterator[Record]]:
    records = _records_of(files)
    if name is None:
        name, records = recognise(records, notes)
    if name is None:
        raise InputError(f"{files[0]} holds no tasks: it is empty.")
    return name, records


def _scattered_format(file: Path) -> str | None:
    with suppress(InputError):
        if (name := _recognised([file], None, Notes())[0]) and FORMATS[name].scattered:
            return name
    return None


def _if_own(file: Path, known: Format, notes: Notes) -> Iterator[Record]:
    records, start = _records_of([file]), []
    for record in islice(records, SAMPLE_RECORDS):
        start.append(record)
        if known.tells(record.fields):
            return chain(start, records)
    notes.add("Files of the folder that hold no calls in its format {} were skipped.", str(file))
    return iter(())


def _files(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """At any depth, but for what is hidden."""
    named = (file for file in folder.rglob("*") if _ends(file, suffixes) and not file.is_dir())
    return sorted(file for file in named if not any(part.startswith(".") for part in file.relative_to(folder).parts))


def _ends(file: Path, suffixes: tuple[str, ...]) -> bool:
    return file.name.lower().removesuffix(".gz").endswith(suffixes)


def _records_of(files: Iterable[Path]) -> Iterator[Record]:
    for path in files:
        with open_text(path) as file:
            start = file.read(START_CHARS)
            is_json = start.lstrip()[:1] in ("{", "[")
            if not is_json and (header := header_in(start, lambda fields: bool(format_of(fields)))):
                yield from read_rows(chain(StringIO(start + file.readline()), file), header, path)
            elif not is_json and _ends(path, (".csv",)) and start.strip():
                raise InputError(f"{path}: no line at its top names the columns of a trace. {_COLUMNS_NEEDED}")
            else:
                for record in records_in(file, path, start):
                    yield from _unwrapped(record) if "data" in record.fields else (record,)


def _unwrapped(record: Record) -> Iterable[Record]:
    """A page of an API's answer, as LiteLLM's and Langfuse's give it, holds its records under `data`."""
    if not isinstance(page := record.fields.get("data"), list) or format_of(record.fields):
        return [record]
    rows = record.read(list[dict[str, object]], page)
    return [
        Record(row, f"{record.where}, entry {place}", record.chars // len(rows)) for place, row in enumerate(rows, 1)
    ]
