"""Where a scenario is, shipped or not, and the paths in it, which count from its own folder."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path

from loadgen.core.errors import InputError, suggest
from loadgen.core.files import read_text
from loadgen.core.vllm.flags import mask_pasted
from loadgen.sim.sizing.cards import find_card
from loadgen.sim.sizing.presets import MODELS
from loadgen.workload.long_shapes import LONG_SHAPES
from loadgen.workload.suite.families import BUILT_IN, DEFAULT_SUITE

SHIPPED = Path(str(files("loadgen.scenarios")))


def shipped_scenarios() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.yaml"))


def find_scenario(name: Path | str) -> Path:
    if (path := Path(name).expanduser()).is_file() or path.suffix in (".yaml", ".yml"):
        return path
    if str(name) not in shipped_scenarios():
        raise InputError(f"{name} is neither a file nor a shipped scenario. {suggest(str(name), shipped_scenarios())}")
    return SHIPPED / f"{name}.yaml"


def scenario_text(name: Path | str) -> str:
    """A shipped scenario's own files are named in full, so that a copy finds them from anywhere."""
    path = find_scenario(name)
    text = mask_pasted(read_text(path))
    for file in SHIPPED.glob("*/*") if path.parent == SHIPPED else ():
        text = text.replace(f": {file.relative_to(SHIPPED)}\n", f": {file}\n")
    return text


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
