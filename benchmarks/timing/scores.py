"""Errors of simulated runs against measured ones, and the error bars that follow from them."""

import csv
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from math import expm1, isnan, log1p, sqrt
from pathlib import Path
from typing import Self

import numpy as np

from benchmarks.timing.evidence import Evidence
from loadgen.analysis.run.steady_window import task_rate
from loadgen.report.terminal import print_table
from loadgen.sim.calibration.frozen_steps import Timing
from loadgen.sim.timing.defaults import Errors
from loadgen.sim.timing.error_bars import default_widths, gpus_of, kinds_of
from loadgen.sim.timing.terms import Terms

ERRORS = Path(__file__).with_name("left_out.csv")
HELD = 0.9  # the share of runs that an error bar is to hold
SIGMAS = 1.64  # that share of a normal spread


@dataclass(frozen=True)
class Score:
    """Simulated over measured, less 1, and NaN for what was not measured."""

    run: Evidence
    rate: float
    ttft: float  # at the median
    token: float  # the mean time for each token after the first
    joules: float
    step_time: dict[str, float]

    @classmethod
    def of(cls, run: Evidence, terms: Terms) -> Self:
        case = run.case
        simulated = case.simulation.run(case.tasks, terms=terms)
        wall_s, watts = case.measured[:2]
        token_s = Timing.of(simulated.steps, wall_s, None).token_s
        return cls(
            run,
            rate=task_rate(simulated).value / _rate(run) - 1,
            ttft=float(np.median([step.ttft_s for step in simulated.steps])) / run.median_ttft_s - 1,
            token=token_s.mean() / run.mean_token_s - 1 if len(token_s) else np.nan,
            joules=simulated.info.joules / (wall_s * watts) - 1,
            step_time=simulated.info.step_time,
        )

    @property
    def width(self) -> float:
        return default_widths(self.run.case.simulation.server, self.step_time)[0]


def _rate(run: Evidence) -> float:
    """As measured, in tasks an hour."""
    return float(3600 * len(run.case.tasks) / run.case.measured[0])


def measure_errors(scores: Sequence[Score], on_new_cards: Sequence[float], hosts: Sequence[float]) -> Errors:
    """`hosts` are the logarithms of our hosts' speeds. Rows of an unknown vLLM version are scored, but set no bar."""
    counted, by_kind, ratios = [score for score in scores if score.run.counts and score.run.pinned], {}, {}
    host = round(SIGMAS * float(np.sqrt(np.mean(np.square(hosts)))), 3)
    for score in counted:  # a range adds the host's part itself
        beyond_host = sqrt(max(0, log1p(score.rate) ** 2 - (host * score.step_time["host"]) ** 2))
        by_kind.setdefault(kinds_of(score.run.case.simulation.server)[-1], []).append(beyond_host)
    for first, second in pairs(counted):
        gpus = max(gpus_of(score.run.case.simulation.server) for score in (first, second))
        ratios.setdefault(gpus, []).append(log1p(first.rate) - log1p(second.rate))
    return Errors(
        by_kind={kind: _bound(misses) for kind, misses in sorted(by_kind.items())},
        new_card=_bound([log1p(error) for error in on_new_cards]),
        host=host,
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
        writer.writerow(("run", "quality", "left_out_with", "rate_error", "ttft_error", "tpot_error", "joules_error"))
        for score in scores:
            errors = (
                "" if isnan(error) else f"{error:.3f}" for error in (score.rate, score.ttft, score.token, score.joules)
            )
            writer.writerow((score.run.name, score.run.quality, score.run.group, *errors))


def print_scores(title: str, scores: Sequence[Score], more: Mapping[str, Sequence[float]]) -> None:
    good, noisy = ([score for score in scores if score.run.quality == quality] for quality in ("good", "noisy"))
    agents = [score for score in scores if score.run.counts and score.run.quality == "own"]
    compiled = [score for score in agents if score.run.case.simulation.server.graphs.fused]
    counted, releases = [*good, *agents], sorted({score.run.release for score in agents})
    rows = {
        "public rows marked good": [score.rate for score in good],
        "  of a known vLLM version": [score.rate for score in good if score.run.pinned],
        "public rows marked noisy": [score.rate for score in noisy],
        "our agent runs": [score.rate for score in agents],
        **{f"  on vLLM {name}": [score.rate for score in agents if score.run.release == name] for name in releases},
        "  without --enforce-eager": [score.rate for score in compiled],
        "  TTFT at p50": [score.ttft for score in agents],
        "  joules a task": [score.joules for score in agents],
        "ratio of two settings": [(1 + first.rate) / (1 + second.rate) - 1 for first, second in pairs(counted)],
        "  if settings changed nothing": [_rate(second.run) / _rate(first.run) - 1 for first, second in pairs(counted)],
        **more,
    }
    for group in dict.fromkeys(score.run.group for score in counted):
        rows[group] = [score.rate for score in counted if score.run.group == group]
    print_table(
        (title, "Runs", "Median", "p90", "Worst", "Signed"), (error_cells(*row) for row in rows.items() if row[1])
    )
    for name, part in (("good rows", good), ("agent runs", agents)):
        if part:
            held = np.mean([abs(log1p(score.rate)) <= score.width for score in part])
            low, high = (expm1(sign * np.median([score.width for score in part])) for sign in (-1, 1))
            print(f"The range holds {held:.0%} of the {name}, and is {low:+.0%} to {high:+.0%} at the median.")


def error_cells(name: str, errors: Sequence[float]) -> tuple[str, ...]:
    errors = [error for error in errors if not isnan(error)]
    sizes = np.quantile(np.abs(errors), [0.5, 0.9, 1])
    return name, str(len(errors)), *(f"{size:.1%}" for size in sizes), f"{np.median(errors):+.1%}"
