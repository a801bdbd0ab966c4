"""Runs simulations side by side, and remembers each one. An unfinished plan keeps them in its folder, to go on from."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from loadgen.analysis.run.summary import Summary
from loadgen.core.files import JsonLinesFile, numbered_lines
from loadgen.core.warnings import read_warning
from loadgen.live.fleet.parallel_jobs import Runner

T = TypeVar("T")
R = TypeVar("R")
Progress = Callable[[str, int, int], None]  # what is being done, how many parts are done, and of how many
Outcome = Summary | str  # or why its server starts and then hangs

_FILES = "simulations-*.jsonl"


def is_unfinished(folder: Path | None) -> bool:
    return folder is not None and any(folder.glob(_FILES))


class Memory:
    """An outcome is found again only by a key of everything that it depends on."""

    def __init__(self, run: Runner, progress: Progress = lambda *_: None, folder: Path | None = None) -> None:
        self._run, self._progress = run, progress
        self._paths = sorted(folder.glob(_FILES)) if folder else []
        lines = (line for path in self._paths for _, line in numbered_lines(path) if line.endswith("\n"))
        self.outcomes = dict(
            msgspec.json.decode(line, type=tuple[str, Outcome], dec_hook=read_warning) for line in lines
        )
        self._saved, self._file = len(self.outcomes), None
        if folder:
            self._paths.append(folder / _FILES.replace("*", str(len(self._paths) + 1)))
            self._file = JsonLinesFile(self._paths[-1])

    def __getstate__(self) -> dict[str, Any]:
        """A node of a cluster only simulates."""
        return {"outcomes": self.outcomes}

    def each(self, stage: str, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """`work` for each item, in parallel. It may simulate, but not call `each` itself."""
        jobs, results = [partial(self._learning, work, item) for item in items], {}
        if jobs:
            self._progress(stage, 0, len(jobs))
        for index, (result, learnt) in self._run(jobs):
            results[index] = result
            self.outcomes |= learnt
            self._save()
            self._progress(stage, len(results), len(jobs))
        return [results[index] for index in range(len(jobs))]

    def close(self, *, finished: bool) -> None:
        if self._file:
            self._save()
            self._file.close()
        for path in self._paths if finished else ():
            path.unlink()

    def _learning(self, work: Callable[[T], R], item: T) -> tuple[R, dict[str, Outcome]]:
        known = len(self.outcomes)
        return work(item), dict(islice(self.outcomes.items(), known, None))

    def _save(self) -> None:
        for entry in islice(self.outcomes.items(), self._saved, None):
            if self._file:
                self._file.add(entry)
        self._saved = len(self.outcomes)
