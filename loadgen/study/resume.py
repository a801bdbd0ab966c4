"""Whether an earlier launch still stands: it does while its settings and the contents of its files are the same."""

import hashlib
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec

from loadgen.analysis.run.summarize import summarize
from loadgen.core.records import Run
from loadgen.core.run_folder import read_run
from loadgen.core.secrets import mask_arguments, mask_values
from loadgen.study.arm import Arm, Bench
from loadgen.study.folder import AGENTS, LAUNCH_FORMAT, LaunchRecord, read_launch
from loadgen.study.input_files import BUILT_IN_TASKS, digest, files_in, may_be_an_output, read_by_load
from loadgen.study.scenario.scenario import Scenario
from loadgen.workload.load import Load
from loadgen.workload.sources import make_workload

Settings = dict[str, Any]

_FORMAT_1_BYTES = 2**26  # how much of a file its digests covered


class Resume:
    def __init__(self, scenario: Scenario, bench: Bench) -> None:
        self._scenario = scenario
        self._bench = bench

    def settings(self, arm: Arm) -> Settings:
        """As JSON gives them back, with a digest of each file or folder that the launch reads."""
        return self._plain_settings(arm) | {"digests": {str(path): digest(path) for path in self._files(arm)}}

    def sign(self, record: LaunchRecord, arm: Arm, before: Settings) -> None:
        """A file that the start command names and that the launch changed, such as a log, is no input."""
        record.format, record.settings = LAUNCH_FORMAT, before
        if not self._scenario.simulated:
            others = filter(may_be_an_output, self._bench.files(arm))
            record.written = [path.name for path in others if digest(path) != before["digests"].get(str(path))]

    def kept(self, arm: Arm, folder: Path) -> LaunchRecord | None:
        """The launch in `folder`, if it finished without an error and would be the same today."""
        record = read_launch(folder)
        if record is None or record.failure or record.incomplete or not (folder / AGENTS).exists():
            return None
        run = read_run(folder / AGENTS)
        summary = summarize(run)
        if summary.errored or summary.other_traffic or _default_length_changed(arm.load, run):
            return None
        if record.format == LAUNCH_FORMAT:
            same = _placeless(record.settings, record.written) == _placeless(self.settings(arm), record.written)
        else:
            same = self._format_1_stands(arm, record.settings, run)
        return record if same and self._bench.server_is_unchanged(arm, run.info) else None

    def _files(self, arm: Arm) -> list[Path]:
        read = (*self._bench.files(arm), *read_by_load(arm.load))
        return [path for path in read if path != self._scenario.path.absolute()]

    def _plain_settings(self, arm: Arm) -> Settings:
        settings = self._bench.settings(arm) | {
            "flags": mask_arguments(arm.flags.with_environment()) if arm.flags else None,
            "model_of_arm": arm.flags and arm.flags.model,
            "workload": _changed(arm.load),
            "plain": [_changed(load) for load in self._scenario.plain_loads().values()],
        }
        return dict(mask_values(msgspec.json.decode(msgspec.json.encode(settings, enc_hook=str))))

    def _format_1_stands(self, arm: Arm, earlier: Settings, run: Run) -> bool:
        """Release 0.1.0 had digests of only some files. Any other must not have been touched since the run began."""
        if not run.info.started_at:
            return False
        began = datetime.fromisoformat(run.info.started_at).timestamp() + 1  # it is rounded down
        known = {
            path: each for path in self._files(arm) if (each := _format_1_digest(path)) in earlier["digests"].values()
        }
        logs = (path for path in self._bench.files(arm) if may_be_an_output(path) and path.suffix != ".json")
        exempt = {*known, *(path for path in logs if str(path) not in earlier["digests"]), BUILT_IN_TASKS}
        if any(_last_touched(path) >= began for path in self._files(arm) if path not in exempt):
            return False
        now = {key: value for key, value in self._plain_settings(arm).items() if key != "environment"}
        then = {key: earlier.get(key) for key in now}
        then["digests"] = {path: each for path, each in earlier["digests"].items() if each in known.values()}
        now["digests"] = {str(path): each for path, each in known.items()}
        return _placeless(then, [])[0] == _placeless(now, [])[0]


def _changed(load: Load) -> Settings:
    """Only what differs from the defaults, so that a later version's new setting does not void a finished arm."""
    defaults = asdict(Load())
    return {name: value for name, value in asdict(load).items() if value != defaults[name]}


def _default_length_changed(load: Load, run: Run) -> bool:
    return not (load.limit or load.duration or load.trace) and make_workload(load).count != len(run.tasks)


def _placeless(settings: Settings, written: list[str]) -> tuple[str, list[str]]:
    """Each file stands for its content, wherever it lies."""
    digests = {path: content for path, content in settings["digests"].items() if Path(path).name not in written}
    text = msgspec.json.encode(settings | {"digests": None}, order="sorted").decode()
    places = digests | {str(Path(path).parent): "" for path in digests if path.endswith(".py")}  # a family's folder
    for path in sorted(places, key=len, reverse=True):
        text = text.replace(path, places[path])
    return text, list(digests.values())


def _format_1_digest(path: Path) -> str:
    if not path.is_file() or (size := path.stat().st_size) > _FORMAT_1_BYTES:
        return ""
    return hashlib.sha256(b"%d:%b" % (size, path.read_bytes())).hexdigest()[:16]


def _last_touched(path: Path) -> float:
    """A folder's own time shows a file that was taken out."""
    inner = files_in(path)
    folders = {file.parent for file in inner} if path.is_dir() else set()
    return max((each.stat().st_ctime for each in (*inner, *folders) if each.exists()), default=float("inf"))
