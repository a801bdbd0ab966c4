"""From the folder that a user names to the launches of one configuration."""

from pathlib import Path

from loadgen.analysis.comparison.differences import server_differences
from loadgen.analysis.comparison.same_work import asked_differently
from loadgen.core.errors import InputError
from loadgen.core.records import Run
from loadgen.core.run_folder import read_run


def read_launches(folder: Path) -> dict[Path, Run]:
    """Their KV sizes may differ, since vLLM measures free memory anew each time, and so may their seeds."""
    runs = {path: read_run(path) for path in _launch_folders(folder)}
    (first, model), *others = runs.items()
    for path, run in others:
        if unlike := [*server_differences(model.info, run.info), *asked_differently(model, run)]:
            raise InputError(
                f"{first} and {path} differ in {', '.join(each.name for each in unlike)}, so {folder} does not hold "
                "launches of one configuration. Name one run folder, or move the others out."
            )
    return runs


def _launch_folders(folder: Path) -> list[Path]:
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
