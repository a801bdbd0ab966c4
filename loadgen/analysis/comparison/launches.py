"""One side of a comparison: the launches of one configuration."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from loadgen.analysis.comparison.differences import flag_settings, recorded_flags
from loadgen.analysis.comparison.results import SPECULATION, Metric
from loadgen.analysis.run.server_counters import moved
from loadgen.analysis.run.summarize import summarize
from loadgen.analysis.run.summary import Summary
from loadgen.core.records import Run
from loadgen.core.vllm import counters
from loadgen.core.vllm.flags import Flags


class Launch(NamedTuple):
    run: Run
    summary: Summary

    def rate(self, metric: Metric) -> float | None:
        return self.summary.solved_per_hour if metric == "solved_per_hour" else self.summary.tasks_per_hour

    @property
    def speculation(self) -> str:
        """Its --speculative-config, as far as the run recorded one."""
        return flag_settings(recorded_flags(self.run.info) or Flags()).get(SPECULATION, "")

    @property
    def speculates(self) -> bool:
        return bool(self.speculation or moved(self.run.info, counters.DRAFT_TOKENS))


class ComparedArm:
    def __init__(self, name: str, runs: Sequence[Run]) -> None:
        distinct = [run for place, run in enumerate(runs) if not any(is_copy(run, other) for other in runs[:place])]
        self.name = name
        self.launches = [Launch(run, summarize(run)) for run in distinct]
        self.copies = len(runs) - len(distinct)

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


def is_copy(run: Run, other: Run) -> bool:
    ours, theirs = ((each.info.started_at, each.info.status, each.tasks, each.steps) for each in (run, other))
    return ours == theirs


def median_summary(runs: Mapping[Path, Run]) -> Summary:
    summaries = sorted((summarize(run, folder) for folder, run in runs.items()), key=lambda s: s.tasks_per_hour or 0)
    return summaries[(len(summaries) - 1) // 2]
