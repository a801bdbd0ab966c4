"""Streaming JSON objects out of a file, whether it holds lines of them, an array of them or just one."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from itertools import groupby
from pathlib import Path
from sys import intern
from typing import Annotated, Any, NamedTuple, TextIO, TypeVar

import msgspec
from msgspec import Meta

from loadgen.core.errors import InputError
from loadgen.core.files import MAX_RECORD_CHARS, open_text

T = TypeVar("T")

MAX_DEPTH = 128
MAX_TOKENS = 10_000_000
MAX_TIME = 1e19
LEAST_EPOCH_MS = 1e11  # the year 1973 in milliseconds, and 5138 in seconds
CHUNK_CHARS = 2**20

Tokens = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]
Time = Annotated[float, Meta(ge=0, le=MAX_TIME)]

_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")  # joined files keep their byte-order marks
_LONGEST_ATOM = len(r"\ud83d\ude00")
_decode = json.JSONDecoder().raw_decode
_decode_line = msgspec.json.Decoder(dict[str, Any]).decode


class Record(NamedTuple):
    fields: dict[str, Any]
    where: str
    chars: int = 0
    first: bool = False  # of its file, or of its array

    def read(self, kind: type[T], value: object = None) -> T:
        """The record, or a `value` out of it, as the type that its format promises."""
        try:
            return msgspec.convert(self.fields if value is None else value, kind, strict=False)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise self.fault(f"{error}. Mend or remove that record.") from error

    def seconds(self, stamp: object, name: str = "timestamp") -> float | None:
        """A number of seconds, a Unix time in any unit, or ISO 8601, which without a zone is taken for UTC."""
        if stamp is None:
            return None
        with suppress(ValueError, TypeError, OverflowError):
            if 0 <= (number := float(stamp)) <= MAX_TIME:  # type: ignore[arg-type]
                while number >= LEAST_EPOCH_MS:
                    number /= 1000
                return number
        try:
            moment = datetime.fromisoformat(str(stamp).strip().removesuffix(" UTC"))
        except ValueError as error:
            raise self.fault(
                f"`{name}` must be a number of seconds, or a time like 2026-01-31T12:00:00.5Z, not {stamp!r:.40}."
            ) from error
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()

    def name(self, *paths: str) -> str | None:
        """An id. Many calls have the same one, so it is held once."""
        return None if (value := found(self.fields, *paths)) is None else intern(str(value))

    def fault(self, cause: str) -> InputError:
        return InputError(f"{self.where}: {cause}")


def read_records(path: Path) -> Iterator[Record]:
    with open_text(path) as file:
        yield from records_in(file, path)


def lists_in(records: Iterable[Record]) -> Iterator[Iterator[Record]]:
    """The records of each file, or of each array."""
    lists = [0]

    def number(record: Record) -> int:
        lists[0] += record.first
        return lists[0]

    return (listed for _, listed in groupby(records, number))


def records_in(file: TextIO, path: Path, start: str = "") -> Iterator[Record]:
    """`start` was read from the file already."""
    cursor = _Cursor(file, path, start)
    item, first = None, True  # `item` counts the records of an array, which may all stand on one line
    while char := cursor.next_char():
        if item is None and char == "{":
            for record in cursor.whole_lines(first):
                first = False
                yield record
            if not (char := cursor.next_char()):
                break
        if char == ("[" if item is None else "]"):
            item, first = 0 if item is None else None, True
            cursor.move(1)
            continue
        item = None if item is None else item + 1
        yield cursor.record(cursor.where if item is None else f"{cursor.where}, item {item}", first)
        first = False
    if item is not None:
        raise InputError(f"{cursor.where}: the file ends inside an array, so it was cut short. Copy it again.")


class _Cursor:
    """A place in a file, with only the text near it in memory."""

    def __init__(self, file: TextIO, path: Path, start: str) -> None:
        self._file = file
        self._path = path
        self._text = start
        self._at = 0
        self._line = 1
        self._slow_line = 0

    @property
    def where(self) -> str:
        return f"{self._path}, line {self._line}"

    def move(self, chars: int) -> None:
        self._line += self._text.count("\n", self._at, self._at + chars)
        self._at += chars

    def next_char(self) -> str:
        """The first character of whatever comes next, or nothing at the end of the file."""
        while gap := _BETWEEN_RECORDS.match(self._text, self._at):
            self.move(gap.end() - self._at)
            if self._at < len(self._text) or not self._read_more():
                break
        return self._text[self._at : self._at + 1]

    def whole_lines(self, first: bool) -> Iterator[Record]:
        """The quick way, for as long as each line is one plain record. Whatever else comes is left to `record`."""
        text, path = self._text, str(self._path)
        while self._line > self._slow_line and (end := text.find("\n", self._at)) >= 0:
            line = text[self._at : end]
            try:
                fields = _decode_line(line)
            except (ValueError, RecursionError):
                break
            if len(line) > MAX_RECORD_CHARS or (
                line.count("{") + line.count("[") > MAX_DEPTH and _deeper_than(MAX_DEPTH, fields)
            ):
                break
            record = Record(fields, f"{path}, line {self._line}", len(line), first)
            self._at, self._line, first = end + 1, self._line + 1, False
            yield record
        self._slow_line = self._line

    def record(self, where: str, first: bool) -> Record:
        if self._text[self._at] != "{":
            raise InputError(f"{where}: a record must be a JSON object, in braces. Save the file as JSON Lines.")
        fields, chars = self._parse(where)
        if chars > MAX_RECORD_CHARS:
            raise _too_long(where)
        if _deeper_than(MAX_DEPTH, fields):
            raise _too_deep(where)
        self.move(chars)
        return Record(fields, where, chars, first)

    def _parse(self, where: str) -> tuple[dict[str, Any], int]:
        while True:
            try:
                fields, end = _decode(self._text, self._at)
                return fields, end - self._at
            except json.JSONDecodeError as error:
                ran_out = error.msg.startswith("Unterminated") or error.pos >= len(self._text) - _LONGEST_ATOM
                if ran_out and len(self._text) - self._at > MAX_RECORD_CHARS:
                    raise _too_long(where) from error
                if not (ran_out and self._read_more()):
                    raise self._not_json(where, error) from error
            except RecursionError as error:
                raise _too_deep(where) from error
            except ValueError as error:
                raise InputError(f"{where}: a number has too many digits. Mend or remove that record.") from error

    def _read_more(self) -> bool:
        """Doubles what is held of a long record, so that parsing it again and again takes linear time."""
        held = len(self._text) - self._at
        if more := self._file.read(max(CHUNK_CHARS, min(held, MAX_RECORD_CHARS - held))):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _not_json(self, where: str, error: json.JSONDecodeError) -> InputError:
        line = self._line + self._text.count("\n", self._at, error.pos)
        cause = f"{error.msg.removesuffix(' at').removesuffix(' starting')} on line {line}"
        return InputError(f"{where}: the record is cut short or is not JSON ({cause}). Mend or remove it.")


def parsed(text: str) -> object:
    """JSON that a record holds as text, or None where it is not JSON within the limits."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return None if _deeper_than(MAX_DEPTH, [value]) else value


def unquoted(value: Any) -> Any:
    """Loggers often keep an object or a list as its JSON text."""
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        return value if (inner := parsed(value)) is None else inner
    return value


def found(value: object, *paths: str) -> Any:
    """What stands at the first of these dotted paths that leads anywhere."""
    for path in paths:
        inner = value
        for key in path.split("."):
            if not isinstance(inner, dict):
                break
            inner = unquoted(inner.get(key))
        else:
            if inner not in (None, "", {}, []):
                return inner
    return None


def _deeper_than(limit: int, value: object) -> bool:
    level: list[Any] = [value]
    for _ in range(limit):
        inner = (outer.values() if isinstance(outer, dict) else outer for outer in level)
        if not (level := [item for items in inner for item in items if type(item) in (dict, list)]):
            return False
    return True


def _too_long(where: str) -> InputError:
    return InputError(f"{where}: one record may hold at most {MAX_RECORD_CHARS:,} characters. Split or remove it.")


def _too_deep(where: str) -> InputError:
    return InputError(f"{where}: a record may be nested at most {MAX_DEPTH} levels deep. Remove that one.")
