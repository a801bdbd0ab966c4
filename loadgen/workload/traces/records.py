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
_QUOTED_VALUE = re.compile(r""" (['"]).*\1""")  # in an error, which must show none of the log's text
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
            raise self.invalid(error) from error

    def get(self, *paths: str) -> Any:
        return found(self.fields, *paths)

    def each(self, objects: object) -> "list[Record]":
        """A list of objects out of it, as records of the same place."""
        return [Record(fields, self.where) for fields in self.read(list[dict[str, Any]], objects or [])]

    def time(self, *paths: str) -> float | None:
        """A negative number, which loggers write for a time that was never set, is none."""
        for path in paths or ("timestamp",):
            if (stamp := found(self.fields, path)) is not None:
                return None if isinstance(stamp, int | float) and stamp < 0 else self.seconds(stamp, path)
        return None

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
            raise self.fault(f"`{name}` must be a number of seconds, or a time like 2026-01-31T12:00:00.5Z.") from error
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()

    def name(self, *paths: str) -> str | None:
        """An id. Many calls have the same one, so it is held once."""
        return None if (value := self.get(*paths)) is None else intern(str(value))

    def invalid(self, error: Exception) -> InputError:
        return self.fault(f"{_QUOTED_VALUE.sub('', str(error))}. Mend or remove that record.")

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
    """`start` was read from the file already. Only the text near the current record is in memory."""
    text, at, line, first, name = start, 0, 1, True, str(path)
    item: int | None = None  # counts the records of an array, which may all stand on one line
    while True:
        if text.startswith("\n{", at):
            at, line = at + 1, line + 1
        elif gap := _BETWEEN_RECORDS.match(text, at):
            at, line = gap.end(), line + text.count("\n", at, gap.end())
        if at == len(text):
            at = 0
            if text := file.read(CHUNK_CHARS):
                continue
            break
        if text[at] == ("[" if item is None else "]"):
            item, first, at = 0 if item is None else None, True, at + 1
            continue
        item = None if item is None else item + 1
        where = f"{name}, line {line}" if item is None else f"{name}, line {line}, item {item}"
        # What is held of a long record doubles, so that parsing it again and again takes linear time.
        while not (whole := (item is None and _whole_line(text, at)) or _object_at(text, at, line, where)):
            held = len(text) - at
            if not (more := file.read(max(CHUNK_CHARS, min(held, MAX_RECORD_CHARS - held)))):
                raise InputError(f"{where}: the record is cut short or is not JSON. Mend or remove it.")
            text, at = text[at:] + more, 0
        fields, end = whole
        if end - at > MAX_DEPTH:
            _check_size(fields, text[at:end], where)
        yield Record(fields, where, end - at, first)
        at, line, first = end, line + text.count("\n", at, end), False
    if item is not None:
        raise InputError(f"{name}, line {line}: the file ends inside an array, so it was cut short. Copy it again.")


def _check_size(fields: dict[str, Any], text: str, where: str) -> None:
    if len(text) > MAX_RECORD_CHARS:
        raise too_long(where)
    if text.count("{") + text.count("[") > MAX_DEPTH and _deeper_than(MAX_DEPTH, fields):
        raise _too_deep(where)


def _whole_line(text: str, at: int) -> tuple[dict[str, Any], int] | None:
    """The quick way, for a record that has a line to itself."""
    if text[at - 1 : at] not in ("\n", "") or (end := text.find("\n", at)) < 0:
        return None
    try:
        return _decode_line(text[at:end]), end
    except (ValueError, RecursionError):
        return None


def _object_at(text: str, at: int, line: int, where: str) -> tuple[dict[str, Any], int] | None:
    """The object and its end, or None if the text ends first.

    Streaming parsers such as ijson refuse what Python's loggers write: NaN, hashes of 64 bits and half an emoji.
    """
    if text[at] != "{":
        raise InputError(f"{where}: a record must be a JSON object, in braces. Save the file as JSON Lines.")
    try:
        return _decode(text, at)
    except json.JSONDecodeError as error:
        if not (error.msg.startswith("Unterminated") or error.pos >= len(text) - _LONGEST_ATOM):
            cause, line = error.msg.removesuffix(" at"), line + text.count("\n", at, error.pos)
            raise InputError(f"{where}: the record is not JSON ({cause} on line {line}). Mend or remove it.") from error
        if len(text) - at > MAX_RECORD_CHARS:
            raise too_long(where) from error
        return None
    except RecursionError as error:
        raise _too_deep(where) from error
    except ValueError as error:
        raise InputError(f"{where}: a number has too many digits. Mend or remove that record.") from error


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
    if not isinstance(value, dict):
        return None
    for path in paths:
        key, _, rest = path.partition(".")
        if (inner := value.get(key)) is not None:
            inner = found(unquoted(inner), rest) if rest else unquoted(inner)
            if inner or isinstance(inner, int | float):
                return inner
    return None


def _deeper_than(limit: int, value: object) -> bool:
    level: list[Any] = [value]
    for _ in range(limit):
        inner = (outer.values() if isinstance(outer, dict) else outer for outer in level)
        if not (level := [item for items in inner for item in items if type(item) in (dict, list)]):
            return False
    return True


def too_long(where: str) -> InputError:
    return InputError(f"{where}: one record may hold at most {MAX_RECORD_CHARS:,} characters. Split or remove it.")


def _too_deep(where: str) -> InputError:
    return InputError(f"{where}: a record may be nested at most {MAX_DEPTH} levels deep. Remove that one.")
