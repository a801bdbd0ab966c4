"""The one place where files become text, text becomes JSON, and results reach the disk."""

import errno
import lzma
import re
import sys
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from io import TextIOWrapper
from pathlib import Path
from typing import Self, TextIO, TypeVar

import msgspec

from loadgen.core.errors import InputError, LoadgenError
from loadgen.core.warnings import as_parts, read_warning

T = TypeVar("T")

MAX_RECORD_CHARS = 64 * 2**20

_UNPACKERS = {
    "gzip": "gzip",
    "bzip2": "bz2",
    "xz": "lzma",
    "zstd": "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd",
}
_PACKAGING = {  # how each kind of file begins
    "gzip": rb"\x1f\x8b",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ",
    "zstd": rb"\x28\xb5\x2f\xfd|[P-_]\x2a\x4d\x18",
    "compressed with LZ4": rb"\x04\x22\x4d\x18",
    "a zip archive or an Excel workbook": rb"PK\x03\x04",
    "a 7z archive": rb"7z\xbc\xaf",
    "a tar archive": rb".{257}ustar(\x00|  \x00)",
    "a Parquet file": rb"PAR1",
    "an Arrow file": rb"ARROW1\x00|\xff{4}",
    "an SQLite database": rb"SQLite format 3\x00",
}


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open UTF-8 text, compressed or not. Whatever stops the reading becomes an `InputError`."""
    try:
        with _decoded(path, errors="strict") as file:
            yield file
    except UnicodeDecodeError as error:
        raise InputError(f"{_first_fault(path)} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return _within_limit(file.read(MAX_RECORD_CHARS + 1), str(path))


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Stream the lines that are not blank, each with its number and its line ending."""
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARS + 1), ""), 1):
            if not line.isspace():
                yield number, _within_limit(line, f"{path}, line {number}")


def decode_json(text: str, kind: type[T], where: str) -> T:
    try:
        return msgspec.json.decode(text, type=kind, dec_hook=read_warning)
    except msgspec.DecodeError as error:
        raise InputError(f"{where}: {_with_line(str(error), text)}.") from error
    except RecursionError as error:
        raise InputError(f"{where}: the JSON is nested too deeply.") from error


def read_stored(path: Path, kind: type[T], newest_format: int, what: str) -> T:
    """A JSON file that loadgen wrote. `what` says what it should be, such as "the run.json of a loadgen run"."""
    text, where = read_text(path), f"{path} is not {what}"
    version = decode_json(text, dict[str, object], where).get("format")
    if not isinstance(version, int) or version < 1:
        raise InputError(f'{where}: it lacks "format": {newest_format}.')
    if version > newest_format:
        raise InputError(f"{path} has format {version}, and this loadgen reads up to {newest_format}. Upgrade loadgen.")
    return decode_json(text, kind, where)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name the file that cannot be written. The operating system's own error for a full disk does not."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise LoadgenError(f"Cannot write {path}: {error.strerror}. Make room, or use another disk.") from error
        raise InputError(f"Cannot write {path}: {error.strerror or error}. Give another place.") from error


def write_atomically(path: Path, content: bytes) -> None:
    """Replace a file so that a reader, or a crash, finds either the old content or the new."""
    draft = path.with_name(f".{path.name}.part")
    with writing(path):
        try:
            draft.write_bytes(content)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


class JsonLinesFile:
    """A new file that hands each record to the operating system at once, so that a killed process loses none."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with writing(path):
            self._file = path.open("xb", buffering=0)

    def add(self, record: object) -> None:
        unwritten = msgspec.json.encode(record, enc_hook=as_parts) + b"\n"
        with writing(self._path):
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]

    def close(self) -> None:
        with writing(self._path):
            self._file.close()


class RecordFiles:
    """A `JsonLinesFile` for each type of record."""

    def __init__(self, folder: Path, names: Mapping[type, str]) -> None:
        self.folder = folder
        self._files = {kind: JsonLinesFile(folder / name) for kind, name in names.items()}

    def add(self, record: object) -> None:
        self._files[type(record)].add(record)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for file in self._files.values():
            file.close()


def pretty_json(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value, enc_hook=str), indent=2) + b"\n"


@contextmanager
def _decoded(path: Path, errors: str) -> Iterator[TextIO]:
    with path.open("rb") as raw:
        module = _UNPACKERS.get(_packaging(raw.peek()) or "")
        unpacker = import_module(module) if module else None
        try:
            with unpacker.open(raw) if unpacker else raw as unpacked:
                if kind := _packaging(unpacked.peek(512)):
                    raise InputError(f"{path} is {kind}, and no text. Unpack it, or export its records as JSON Lines.")
                with TextIOWrapper(unpacked, encoding="utf-8-sig", errors=errors) as file:
                    yield file
        except getattr(unpacker, "ZstdError", ()) as error:
            raise OSError(str(error)) from error


def _packaging(start: bytes) -> str | None:
    return next((kind for kind, magic in _PACKAGING.items() if re.match(magic, start, re.DOTALL)), None)


def _first_fault(path: Path) -> str:
    """Where a file stops being UTF-8. A pipe cannot be read again."""
    if path.is_file():
        with suppress(OSError, EOFError, zlib.error, lzma.LZMAError), _decoded(path, errors="surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARS), ""), 1):
                if re.search("[\udc80-\udcff]", line):
                    return f"{path}, line {number}"
    return str(path)


def _with_line(message: str, text: str) -> str:
    """msgspec gives a fault's byte, and an editor wants its line."""
    if "\n" not in text.rstrip() or not (byte := re.search(r"\(byte (\d+)\)$", message)):
        return message
    line = text.encode().count(b"\n", 0, int(byte[1])) + 1
    return message.replace(byte[0], f"(line {line})")


def _within_limit(text: str, where: str) -> str:
    if len(text) > MAX_RECORD_CHARS:
        raise InputError(f"{where}: one record may hold at most {MAX_RECORD_CHARS:,} characters.")
    return text
