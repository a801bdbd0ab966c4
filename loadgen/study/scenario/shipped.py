"""The scenarios that come with loadgen, and finding a scenario by name or by path."""

from importlib.resources import files
from pathlib import Path

from loadgen.core.errors import InputError, suggest
from loadgen.core.files import read_text
from loadgen.core.secrets import mask_text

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
    text = mask_text(read_text(path))
    for file in SHIPPED.glob("*/*") if path.parent == SHIPPED else ():
        text = text.replace(f": {file.relative_to(SHIPPED)}\n", f": {file}\n")
    return text
