"""Errors of simulated runs against measured ones, and the error bars that follow from them."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from math import expm1, isnan, log1p
from pathlib import Path
from typing import Self

import numpy as np

from benchmarks.timing.evidence import Evidence
from loadgen.report.terminal import print_table
from loadgen.sim.simulation import tasks_per_hour
from loadgen.sim.timing.defaults import Errors, fitted
from loadgen.sim.timing.error_bars import default_widths, gpus_of, kind_of
from loadgen.sim.timing.terms import Terms

ERRORS = Path(__file__).with_name("errors.csv")
HELD = 0.9  # the share of runs that an error bar is to hold
SIGMAS = 1.64  # that share of a normal spread


@dataclass(frozen=True)
class Score:
    """Simulated over measured, less 1, and NaN for what was not measured."""

    run: Evidence
    rate: float
    ttft: float  # at the median
    joules: float
    step_time: dict[str, float]

    @classmethod
    def of(cls, run: Evidence, terms: Terms) -> Self:
        case = run.case
        simulated = case.simulation.run(case.tasks, terms=terms)
        wall_s, watts = case.measured[:2]
        return cls(
            run,
            rate=tasks_per_hour(simulated) / (3600 * len(case.tasks) / wall_s) - 1,
            ttft=float(np.median([step.ttft_s for step in simulated.steps])) / run.median_ttft_s - 1,
            joules=simulated.info.joules / (wall_s * watts) - 1,
            step_time=simulated.info.step_time,
        )

    @property
    def counts(self) -> bool:
        """Our probes of a request or two are fitted to, but are too short to show an error."""
        return self.run.quality == "good" or (self.run.quality == "own" and self.run.case.has_agents)

    @property
    def width(self) -> float:
        return default_widths(self.run.case.simulation.server, self.step_time)[0]


def measure_errors(scores: Sequence[Score], on_new_cards: Sequence[Score], hosts: Sequence[float]) -> Errors:
    """`hosts` are the logarithms of our hosts' speeds."""
    counted, by_kind, ratios = [score for score in scores if score.counts], {}, {}
    for score in counted:
        by_kind.setdefault(kind_of(score.run.case.simulation.server), []).append(log1p(score.rate))
    for first, second in pairs(counted):
        gpus = max(gpus_of(score.run.case.simulation.server) for score in (first, second))
        ratios.setdefault(gpus, []).append(log1p(first.rate) - log1p(second.rate))
    return Errors(
        by_kind={kind: _bound(misses) for kind, misses in sorted(by_kind.items())},
        new_card=_bound([log1p(score.rate) for score in on_new_cards if score.counts]),
        host=round(SIGMAS * float(np.sqrt(np.mean(np.square(hosts)))), 3),
        ratio={gpus: _bound(misses) for gpus, misses in sorted(ratios.items())},
        cards=sorted({score.run.card for score in counted}),
    )


def pairs(scores: Sequence[Score]) -> Iterator[tuple[Score, Score]]:
    """Two settings of one model on one host, under the same load."""
    for first, second in combinations(scores, 2):
        if all(getattr(first.run, key) == getattr(second.run, key) for key in ("group", "host", "load")):
            yield first, second


def _bound(misses: Sequence[float]) -> float:
    """Of n misses, a new one exceeds the k-th smallest with a chance of 1 - k / (n + 1)."""
    return round(float(np.quantile(np.abs(misses), HELD, method="weibull")), 3)


def write_scores(scores: Iterable[Score]) -> None:
    with ERRORS.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(("run", "quality", "left_out_with", "rate_error", "ttft_error", "joules_error"))
        for score in scores:
            errors = ("" if isnan(error) else f"{error:.3f}" for error in (score.rate, score.ttft, score.joules))
            writer.writerow((score.run.name, score.run.quality, score.run.group, *errors))


def print_scores(scores: Sequence[Score], on_new_cards: Sequence[Score]) -> None:
    fitted.cache_clear()
    good, noisy = ([score for score in scores if score.run.quality == quality] for quality in ("good", "noisy"))
    agents = [score for score in scores if score.counts and score.run.quality == "own"]
    compiled = [score for score in agents if score.run.case.simulation.server.graphs.compiled]
    counted = [*good, *agents]
    rows = {
        "public rows marked good": [score.rate for score in good],
        "public rows marked noisy": [score.rate for score in noisy],
        "our agent runs": [score.rate for score in agents],
        "  with torch.compile": [score.rate for score in compiled],
        "  TTFT at p50": [score.ttft for score in agents],
        "  joules a task": [score.joules for score in agents],
        "good rows and agents, the whole card left out": [score.rate for score in on_new_cards if score.counts],
        "ratio of two settings": [(1 + first.rate) / (1 + second.rate) - 1 for first, second in pairs(counted)],
    }
    for group in dict.fromkeys(score.run.group for score in counted):
        rows[group] = [score.rate for score in counted if score.run.group == group]
    print_table(("Left out of the fit", "Runs", "Median", "p90", "Worst", "Signed"), map(error_cells, rows.items()))
    for name, part in (("good rows", good), ("agent runs", agents)):
        held = np.mean([abs(log1p(score.rate)) <= score.width for score in part])
        width = np.median([score.width for score in part])
        print(
            f"The range holds {held:.0%} of {name}, and is {expm1(-width):+.0%} to {expm1(width):+.0%} at the median."
        )


def error_cells(row: tuple[str, Sequence[float]]) -> tuple[str, ...]:
    name, errors = row[0], [error for error in row[1] if not isnan(error)]
    sizes = np.quantile(np.abs(errors), [0.5, 0.9, 1])
    return name, str(len(errors)), *(f"{size:.1%}" for size in sizes), f"{np.median(errors):+.1%}"
