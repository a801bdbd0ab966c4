"""Whether an earlier launch still stands: it does while its settings and the contents of its files are the same."""

import hashlib
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from importlib.resources import files
from os.path import expanduser, expandvars, isdir, isfile, normpath
from pathlib import Path
from typing import Any

import msgspec

from loadgen.analysis.run.summarize import summarize
from loadgen.core.records import Run
from loadgen.core.run_folder import read_run
from loadgen.core.secrets import mask_arguments, mask_values
from loadgen.study.arms import Arm, Bench
from loadgen.study.folder import AGENTS, LAUNCH_FORMAT, STUDY_FILE, LaunchRecord, read_launch
from loadgen.study.scenario import Scenario
from loadgen.workload.load import Load
from loadgen.workload.sources import is_steady, make_workload

Settings = dict[str, Any]

OWN_CODE = Path(str(files("loadgen")))
BUILT_IN_TASKS = Path(str(files("loadgen.tasks")))
SCRIPT_SUFFIXES = (".sh", ".bash", ".env", ".py", ".yaml", ".yml")
LONGEST_SCRIPT = 2**20

_WORD = re.compile(r"[\w.~/$@+{}-]+")
_HIDDEN = re.compile(r"(^|/)(\.|__pycache__/)")
_QUOTED = re.compile(r"""["']([^"'\n]+)["']""")
_AFTER_A_VARIABLE = re.compile(r"^(\$\w+|\$\{\w+\}|)/")  # "$DIR/env.sh" or "$(dirname "$0")/env.sh"
_IN_A_CHECKPOINT = ("config.json", "params.json", "adapter_config.json", "tokenizer.json")


class Resume:
    def __init__(self, scenario: Scenario, bench: Bench) -> None:
        self._scenario = scenario
        self._bench = bench

    def settings(self, arm: Arm) -> Settings:
        """As JSON gives them back, with a digest of each file or folder that the launch reads."""
        settings = self._bench.settings(arm) | {
            "flags": mask_arguments(arm.flags.with_environment()) if arm.flags else None,
            "model_of_arm": arm.flags and arm.flags.model,
            "workload": _changed(arm.load),
            "plain": [_changed(load) for load in self._scenario.plain_loads().values()],
        }
        read = (*self._bench.files(arm), *read_by_load(arm.load))
        digests = {str(path): digest(path) for path in read if path != self._scenario.path.absolute()}
        return {**mask_values(msgspec.json.decode(msgspec.json.encode(settings, enc_hook=str))), "digests": digests}

    def sign(self, record: LaunchRecord, arm: Arm, before: Settings) -> None:
        """A file that the start command names and that the launch changed, such as a log, is no input."""
        record.format, record.settings = LAUNCH_FORMAT, before
        if not self._scenario.simulated:
            others = filter(_may_be_an_output, self._bench.files(arm))
            record.written = [path.name for path in others if digest(path) != before["digests"].get(str(path))]

    def kept(self, arm: Arm, folder: Path) -> LaunchRecord | None:
        """The launch in `folder`, if it finished without an error and would be the same today."""
        record = read_launch(folder)
        if record is None or record.failure or record.incomplete or not (folder / AGENTS).exists():
            return None
        if record.format != LAUNCH_FORMAT:  # its digests covered only some of the files that it read
            return None
        run = read_run(folder / AGENTS)
        summary = summarize(run)
        if summary.errored or summary.other_traffic or _default_length_changed(arm.load, run):
            return None
        same = _placeless(record.settings, record.written) == _placeless(self.settings(arm), record.written)
        return record if same and self._bench.server_is_unchanged(arm, run.info) else None


def _changed(load: Load) -> Settings:
    """Only what differs from the defaults, so that a later version's new setting does not void a finished arm."""
    defaults = asdict(Load())
    return {name: value for name, value in asdict(load).items() if value != defaults[name]}


def _default_length_changed(load: Load, run: Run) -> bool:
    """A window is a length too: an arm that played its sessions once cannot be set against one."""
    if load.limit or run.info.window:
        return False
    workload = make_workload(load)
    return is_steady(workload) or (not (load.duration or load.trace) and workload.count != len(run.tasks))


def _placeless(settings: Settings, written: list[str]) -> tuple[str, list[str]]:
    """Each file stands for its content, wherever it lies."""
    digests = {path: content for path, content in settings["digests"].items() if Path(path).name not in written}
    text = msgspec.json.encode(settings | {"digests": None}, order="sorted").decode()
    places = digests | {str(Path(path).parent): "" for path in digests if path.endswith(".py")}  # a family's folder
    for path in sorted(places, key=len, reverse=True):
        text = text.replace(path, places[path])
    return text, list(digests.values())


def read_by_load(load: Load) -> list[Path]:
    named = [Path(name).expanduser() for name in (load.trace, load.tokenizer) if name]
    if load.trace or load.plain:
        return [path for path in named if path.is_absolute()]
    own = [Path(name) for name in load.tasks.split(",") if Path(name).is_absolute()]
    families = [file for path in own for file in (sorted(path.glob("*.py")) if path.is_dir() else [path])]
    built_in = [BUILT_IN_TASKS] if len(own) < len(load.tasks.split(",")) else []
    return [path for path in named if path.is_absolute()] + built_in + _with_what_they_name(families, [])


def read_by_command(command: str, directory: Path) -> list[Path]:
    """What the command names, what those scripts name in turn, and the list of the installed vLLM's files."""
    scripts = _with_what_they_name(
        [*_on_path(_WORD.findall(command)[:1]), *named_in(command, [directory])], [directory]
    )
    words = _WORD.findall("\n".join([command, *map(_script, scripts)]))
    found = list(dict.fromkeys([*scripts, *_on_path(word for word in words if word.startswith(("vllm", "python")))]))
    environments = dict.fromkeys(path.parents[1] for path in found if path.parent.name == "bin")
    installed = (env.glob("lib/python*/*-packages/vllm-*.dist-info/RECORD") for env in environments)
    return found + sorted(record for records in installed for record in records)


def named_in(text: str, folders: Sequence[Path], *, data_folders: bool = False) -> Iterator[Path]:
    """Each file, Python module or checkpoint that a word of `text` names. Any other folder may be a cache."""
    quoted = _QUOTED.findall(text)
    for word in dict.fromkeys([*quoted, *_WORD.findall(text)]):
        names = (expanduser(expandvars(word)), _AFTER_A_VARIABLE.sub("", word), f"{word.replace('.', '/')}.py")  # noqa: PTH111
        for path in dict.fromkeys(Path(normpath(folder / name)) for folder in folders for name in names):
            is_data = data_folders and word in quoted and folders[0] in path.parents and isdir(path)  # noqa: PTH112
            if is_data or any(isfile(path / name) for name in ("", *_IN_A_CHECKPOINT)):  # noqa: PTH113
                yield path
        if data_folders and re.fullmatch(r"[\w/-]*\*[\w-]*\.\w+", word) and not word.startswith("/"):
            yield from sorted(folders[0].glob(word))


def _may_be_an_output(path: Path) -> bool:
    """A start command names its logs as it names what it reads."""
    return path.is_file() and path.suffix != ".jinja" and path.name != "RECORD" and not _script(path)


def files_in(path: Path) -> list[Path]:
    """Without hidden files, and without any study that is being written there."""
    if not path.is_dir():
        return [path]
    studies = {file.parent for file in path.rglob(STUDY_FILE)} - {path}
    inner = (file for file in path.rglob("*") if file.is_file() and studies.isdisjoint(file.parents))
    return sorted(file for file in inner if not _HIDDEN.search(file.relative_to(path).as_posix()))


def digest(path: Path) -> str:
    """Of the whole of a file, or of a folder's files and their names within it."""
    inner = files_in(path)
    with ThreadPoolExecutor() as pool:  # a checkpoint is large
        digests = pool.map(_file_digest, inner)
        listed = [(str(file.relative_to(path)), each) for file, each in zip(inner, digests, strict=True)]
    family_name = path.stem if path.suffix == ".py" else ""  # it seeds the family's tasks
    return hashlib.sha256(repr((family_name, listed)).encode()).hexdigest()[:16]


def _with_what_they_name(paths: Iterable[Path], working: Sequence[Path]) -> list[Path]:
    found = list(dict.fromkeys(paths))
    for path in found:  # it grows meanwhile
        named = named_in(_script(path), [path.parent, *working], data_folders=not working)
        found += [other for other in dict.fromkeys(named) if other not in found]
    return found


def _on_path(words: Iterable[str]) -> list[Path]:
    return [Path(found) for word in words if "/" not in word and (found := shutil.which(word))]


def _script(path: Path) -> str:
    with suppress(OSError), path.open(encoding="utf-8", errors="replace") as file:
        text = file.read(LONGEST_SCRIPT)
        return text.partition("\n")[2] if text.startswith("#!") else text * (path.suffix in SCRIPT_SUFFIXES)
    return ""


def _file_digest(file: Path) -> str:
    with suppress(OSError):
        if file.is_file():
            status = file.stat()
            return _content_digest(file, status.st_size, status.st_ctime_ns)
    return "unreadable"


@cache
def _content_digest(file: Path, *_version: int) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
