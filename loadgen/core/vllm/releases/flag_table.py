"""Each release's flags, as benchmarks/port_release.py reads them out of its parser."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from loadgen.core.vllm.releases.versions import number_of


class Flag(Struct, frozen=True):
    takes: Literal["nothing", "one", "many"]
    default: bool | int | float | str | None = None
    choices: tuple[str, ...] = ()  # none where the parser takes any value
    also: tuple[str, ...] = ()  # its other spellings, with their dashes
    off: tuple[str, ...] = ()  # those that turn a switch off


class FlagTable(Struct, frozen=True):
    version: str  # of the wheel that it was read from
    default_block_size: int
    flags: dict[str, Flag]  # by their long names, without the dashes in front
    keys: dict[str, tuple[str, ...]]  # of the flags that take JSON, such as speculative-config.method, with its choices
    cache_labels: dict[str, str]  # of vllm:cache_config_info, with their defaults

    def spellings(self) -> Iterator[tuple[str, tuple[str, bool]]]:
        """Each with the flag's name, and whether it turns a switch on."""
        for name, flag in self.flags.items():
            yield from ((spelling, (name, True)) for spelling in (f"--{name}", *flag.also))
            yield from ((spelling, (name, False)) for spelling in flag.off)


TABLES = sorted(
    (msgspec.json.decode(path.read_bytes(), type=FlagTable) for path in Path(__file__).parent.glob("*.json")),
    key=lambda table: number_of(table.version),
)

# A line is read before its release is known, so it is read by the flags of them all.
KNOWN = {name: flag for table in TABLES for name, flag in table.flags.items()}
SPELLINGS = {spelling: meaning for table in TABLES for spelling, meaning in table.spellings()}
SPELLINGS["-O"] = SPELLINGS["--optimization-level"]  # vLLM rewrites this one before its parser sees it
SWITCHES, WITH_ONE_VALUE, WITH_MANY_VALUES = (
    frozenset(name for name, flag in KNOWN.items() if flag.takes == takes) for takes in ("nothing", "one", "many")
)


def long_name(spelling: str) -> tuple[str, bool]:
    """The flag's name, and False where a switch is turned off. Like vLLM, this takes an unambiguous beginning."""
    spelling = spelling.replace("_", "-")
    name = spelling.lstrip("-")
    if meaning := SPELLINGS.get(spelling) or SPELLINGS.get(f"--{name}"):
        return meaning
    if name.removeprefix("no-") in SWITCHES:
        return name.removeprefix("no-"), False
    for table in TABLES:  # the oldest first, since a later flag can make a beginning ambiguous
        if len(longer := [known for known in table.flags if known.startswith(name)]) == 1:
            return longer[0], True
    return name, True
