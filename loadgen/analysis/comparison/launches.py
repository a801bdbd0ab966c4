"""One side of a comparison: the launches of one configuration."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from loadgen.analysis.comparison.results import Metric
from loadgen.analysis.run.server_counters import moved
from loadgen.analysis.run.summarize import summarize
from loadgen.analysis.run.summary import Summary
from loadgen.core.errors import InputError
from loadgen.core.records import Run, RunInfo
from loadgen.core.run_folder import read_run
from loadgen.core.vllm import counters
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.server_settings import ServerSettings, read_settings


class Launch(NamedTuple):
    run: Run
    summary: Summary

    def rate(self, metric: Metric) -> float | None:
        return self.summary.solved_per_hour if metric == "solved_per_hour" else self.summary.tasks_per_hour

    @property
    def settings(self) -> ServerSettings:
        return _settings(self.run.info)

    @property
    def context(self) -> int | None:
        tokens = self.run.info.server.max_model_len or self.settings.max_model_len
        return tokens if tokens and tokens > 0 else None

    @property
    def speculates(self) -> bool:
        return _speculates(self.run.info)


class ComparedArm:
    def __init__(self, name: str, runs: Sequence[Run]) -> None:
        self.name = name
        self.launches = [Launch(run, summarize(run)) for run in runs]

    @property
    def typical(self) -> Launch:
        """The median launch by speed."""
        ranked = sorted(self.launches, key=lambda launch: launch.summary.tasks_per_hour or 0)
        return ranked[(len(ranked) - 1) // 2]

    def rates(self, metric: Metric) -> list[float]:
        return [launch.rate(metric) or 0.0 for launch in self.launches]

    def rate(self, metric: Metric) -> float | None:
        known = all(launch.rate(metric) is not None for launch in self.launches if launch.summary.tasks)
        return fmean(self.rates(metric)) if known and any(launch.summary.tasks for launch in self.launches) else None


def launch_folders(folder: Path) -> list[Path]:
    """`folder` is a run folder, a folder of run folders, or a study's arm, which holds launch-N/agents."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give a run folder, or a folder that holds one for each launch.")
    for pattern in ("run.json", "agents/run.json", "*/agents/run.json", "*/run.json"):
        if found := [path.parent for path in folder.glob(pattern)]:
            return sorted(found, key=lambda path: (len(str(path)), path))  # launch-10 after launch-9
    if any(folder.glob("launch-*/launch.json")):
        raise InputError(f"{folder} is a study's arm without a result. `loadgen report {folder.parent}` says why.")
    arms = sorted(path.parents[2] for path in folder.glob("*/*/agents/run.json"))
    advice = f"Name one arm, such as {arms[0]}." if arms else "Give the --out folder of `loadgen run` or `simulate`."
    raise InputError(f"{folder} is not a run folder, and holds none: there is no run.json. {advice}")


def read_launches(folder: Path) -> list[Run]:
    found = launch_folders(folder)
    runs = [read_run(path) for path in found]
    setups = [_setup(run.info) for run in runs]
    for path, setup in zip(found, setups, strict=True):
        if unlike := [what for what, value in setup.items() if value != setups[0][what]]:
            raise InputError(
                f"{found[0]} and {path} differ in {' and '.join(unlike)}, so {folder} does not hold launches of "
                "one configuration. Name one run folder, or move the others out."
            )
    return runs


def _setup(info: RunInfo) -> dict[str, object]:
    """What launches of one arm share. The KV size is left out, since vLLM measures free memory anew each time."""
    return {
        "source": info.source,
        "model": info.server.model,
        "card": info.card,
        "agents": info.agents,
        "workload": info.workload,
        "server settings": (_settings(info), _speculates(info)),
    }


def _settings(info: RunInfo) -> ServerSettings:
    """vLLM's defaults, where the flags were not recorded or are of a version that we cannot read."""
    with suppress(InputError):
        return read_settings(Flags.parse(info.server.args or ()))
    return ServerSettings()


def _speculates(info: RunInfo) -> bool:
    return bool(moved(info, counters.DRAFT_TOKENS)) or _settings(info).speculative_config is not None
