"""Whether an earlier launch still stands: it does while its settings and the contents of its files are the same."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec

from loadgen.analysis.run.summarize import summarize
from loadgen.core.records import Run
from loadgen.core.run_folder import read_run
from loadgen.core.secrets import mask_arguments, mask_values
from loadgen.study.arm import Arm, Bench
from loadgen.study.folder import AGENTS, LAUNCH_FORMAT, LaunchRecord, read_launch
from loadgen.study.input_files import digest, may_be_an_output, read_by_load
from loadgen.study.scenario.scenario import Scenario
from loadgen.workload.load import Load
from loadgen.workload.sources import is_steady, make_workload

Settings = dict[str, Any]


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
            others = filter(may_be_an_output, self._bench.files(arm))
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
