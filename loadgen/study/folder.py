"""A study's folder: where each launch goes, which ones can be kept, and study.json."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from msgspec import Struct

from loadgen.core.errors import InputError
from loadgen.core.files import decode_json, pretty_json, read_stored, read_text, write_atomically, writing
from loadgen.core.records import RunInfo
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.releases.release import UNSTATED
from loadgen.core.warnings import Caveat
from loadgen.study.results import FORMAT, Study, ranked

STUDY_FILE = "study.json"
AGENTS = "agents"
LOSSLESS, LOSSLESS_FLOOR = "lossless", "lossless-floor"
SERVER_LOG = "server.log"

LAUNCH_FORMAT = 2

_LAUNCH_FILE = "launch.json"
_EARLIER = "earlier"


class LaunchRecord(Struct, kw_only=True):
    """launch.json, which is written last."""

    format: int = 1
    settings: dict[str, Any] = {}
    written: list[str] = []  # by name, the files in its start command that the launch changed
    command: str | None = None
    failure: str | None = None
    incomplete: bool = False  # it has a result, but a part of it is missing
    warnings: list[Caveat] = []


def launch_folder(study: Path, arm: str, launch: int) -> Path:
    return study / arm / f"launch-{launch}"


def launches_of(study: Path, arm: str) -> list[Path]:
    return sorted((study / arm).glob("launch-*"))


def plain_folder(launch: Path, streams: int) -> Path:
    return launch / f"plain-{streams}"


@contextmanager
def claimed(folder: Path, *, simulated: bool) -> Iterator[None]:
    """A new folder or an earlier study's, which no other study is using."""
    if is_study(folder):
        if simulated and _holds_real_launches(folder):
            raise InputError(f"{folder} holds a measured study, which this would displace. Give --out another name.")
    elif folder.exists() and (not folder.is_dir() or any(path.name != ".lock" for path in folder.iterdir())):
        raise InputError(f"{folder} is neither empty nor a study's folder. Give --out a new name.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("w")
    except OSError as error:
        raise InputError(f"Cannot write {error.filename}: {error.strerror}. Give --out another folder.") from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another study is writing to {folder}. Wait for it, or give --out a new name.") from None
        yield


def _holds_real_launches(folder: Path) -> bool:
    """study.json tells only of the last attempt, which may have ended before it came to any arm."""
    runs = (decode_json(read_text(path), RunInfo, str(path)) for path in folder.rglob("run.json"))
    measured = any(info.source == "measured" or "url" in info.settings for info in runs)
    return measured or any(folder.rglob(SERVER_LOG)) or read_study(folder).source == "measured"


def read_launch(launch: Path) -> LaunchRecord | None:
    path = launch / _LAUNCH_FILE
    return decode_json(read_text(path), LaunchRecord, str(path)) if path.exists() else None


def save_launch(launch: Path, record: LaunchRecord) -> None:
    write_atomically(launch / _LAUNCH_FILE, pretty_json(record))


def make_room(launch: Path) -> None:
    if launch.exists():
        shelve(launch)
    with writing(launch):
        launch.mkdir(parents=True)


def shelve(launch: Path) -> None:
    """Nothing is overwritten: what an earlier attempt left moves to earlier/ARM/launch-N.K."""
    shelf = launch.parent.parent / _EARLIER / launch.parent.name
    shelf.mkdir(parents=True, exist_ok=True)
    places = (shelf / f"{launch.name}.{attempt}" for attempt in count(1))
    launch.rename(next(place for place in places if not place.exists()))


def is_study(folder: Path) -> bool:
    return (folder / STUDY_FILE).is_file()


def save_study(study: Study) -> None:
    write_atomically(Path(study.folder) / STUDY_FILE, pretty_json(study))


def read_study(folder: Path | str) -> Study:
    """Open the folder that `run_study` wrote, wherever it has been moved to."""
    study = read_stored(Path(folder, STUDY_FILE), Study, FORMAT, "the study.json of a loadgen study")
    study.folder = str(folder)
    if study.source == "simulated" and not any(arm.vllm_version for arm in study.details.values()):
        study.vllm_version = study.vllm_version or UNSTATED
        for name, report in study.details.items():
            report.vllm_version = study.arms.get(name, report).vllm_version = study.vllm_version
    return study if study.ranking else ranked(_with_flags_from_commands(study))


def _with_flags_from_commands(study: Study) -> Study:
    """Release 0.1.0 stored no ranking, and an arm's flags only within its command."""
    for report in study.details.values():
        with suppress(InputError):
            if report.command and report.baseline and (other := study.details[report.baseline].command):
                ours, theirs = Flags.parse(report.command).values, Flags.parse(other).values
                report.flags = Flags({name: ours[name] for name in ours if ours[name] != theirs.get(name)}).arguments()
    return study
