"""A scenario's paths count from its own folder."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from loadgen.core.errors import InputError
from loadgen.sim.sizing.cards import find_card
from loadgen.sim.sizing.presets import MODELS
from loadgen.workload.long_shapes import LONG_SHAPES
from loadgen.workload.suite.families import BUILT_IN, DEFAULT_SUITE


def beside(scenario: Path, name: Path | str) -> Path:
    return (scenario.parent / Path(name).expanduser()).absolute()


def model_in(folder: Path, name: str | None) -> str | None:
    return _file_or_name(folder, name, lambda word: word.lower() in MODELS)


def card_in(folder: Path, name: str | None) -> str | None:
    return _file_or_name(folder, name, find_card)


def families_in(folder: Path, names: str) -> str:
    built_in = {DEFAULT_SUITE, *BUILT_IN, *LONG_SHAPES}
    return ",".join(str(_file_or_name(folder, name.strip(), built_in.__contains__)) for name in names.split(","))


def _file_or_name(folder: Path, name: str | None, is_built_in: Callable[[str], object]) -> str | None:
    """A built-in name wins over a file or folder that is called the same. `./name` is always a path."""
    if name and not is_built_in(name) and (path := folder / Path(name).expanduser()).exists():
        return str(path.absolute())
    return name


@contextmanager
def at_key(path: Path, key: str = "") -> Iterator[None]:
    """Name the file and the key in any error."""
    try:
        yield
    except InputError as error:
        raise InputError(": ".join(filter(None, (str(path), key, str(error))))) from error
