"""The one place where an option is spelt: a field of a settings class, with its help and its range.

The command line makes a flag of each field, and a scenario a key.
"""

from collections.abc import Callable, Sequence
from dataclasses import MISSING, Field, dataclass, field, fields
from typing import Any, NamedTuple, get_args, get_origin

from loadgen.core.errors import InputError, listed, require_range, whole_number


class Option(NamedTuple):
    metavar: str | None
    help: str
    shown_default: str | None
    within: tuple[float, float] | None
    flag: str | None
    read: Callable[[list[str]], object] | None


def option(
    default: Any,
    metavar: str | None,
    help: str,
    *,
    shown_default: str | None = None,
    within: tuple[float, float] | None = None,
    flag: str | None = None,
    read: Callable[[list[str]], object] | None = None,
    secret: bool = False,
) -> Any:
    """A field. `read` makes its value from the texts of a flag that may be repeated, and `flag` renames that flag."""
    metadata = {Option: Option(metavar, help, shown_default, within, flag, read)}
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=metadata, repr=not secret)
    return field(default=default, metadata=metadata, repr=not secret)


def option_of(setting: Field[Any]) -> Option | None:
    found: Option | None = setting.metadata.get(Option)
    return found


def flag_of(setting: Field[Any]) -> str:
    given = option_of(setting)
    return (given and given.flag) or f"--{setting.name.replace('_', '-')}"


def default_of(setting: Field[Any]) -> Any:
    return setting.default if setting.default_factory is MISSING else setting.default_factory()


@dataclass(frozen=True)
class Settings:
    """Checks each field's range, and turns numpy's numbers into Python's own. One item may stand for a sequence."""

    def __post_init__(self) -> None:
        for setting in fields(self):
            value, given = getattr(self, setting.name), option_of(setting)
            if get_origin(setting.type) is Sequence:
                value = tuple(_checked(setting, given, item) for item in listed(value))
            elif value is not None:
                value = _checked(setting, given, value)
            object.__setattr__(self, setting.name, value)


def _checked(setting: Field[Any], given: Option | None, value: Any) -> Any:
    if not given or not given.within:
        return value
    least, most = given.within
    if int in (setting.type, *get_args(setting.type)):
        return whole_number(flag_of(setting), value, int(least), int(most))
    require_range(flag_of(setting), value, least, most)
    return float(value)


def split_commas(texts: Sequence[str] | None) -> list[str]:
    return [part.strip() for text in texts or () for part in text.split(",") if part.strip()]


def whole_numbers(flag: str, texts: Sequence[str] | None) -> list[int]:
    words = split_commas(texts)
    try:
        return [int(word) for word in words]
    except ValueError as error:
        raise InputError(f"{flag} takes whole numbers with commas, such as 1,2,4, not {','.join(words)}.") from error
