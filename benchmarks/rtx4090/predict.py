"""The fitted inputs against every row of the study. It also writes them to scenarios/rtx4090/.

Usage: python -m benchmarks.rtx4090.predict      Exits with 1 if a held-out row misses a target.
"""

import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from benchmarks.rtx4090.fit import read_fits
from benchmarks.rtx4090.model import Inputs, plain_tasks
from benchmarks.rtx4090.published import BASELINE, FITTED, HELD_OUT, MTP_1, NGRAM_3, PLAIN, SOLVE_RATE, Figures, Setup
from loadgen.analysis.run.reuse import reuse_by_step
from loadgen.core.files import pretty_json
from loadgen.core.workload_file import line_of
from loadgen.report.terminal import print_table
from loadgen.sim.calibration.frozen_steps import FrozenSteps
from loadgen.sim.timing.profile import Coverage, ModelIdentity, Profile, RunFit

SCENARIO_FOLDER = Path(__file__).parents[2] / "scenarios/rtx4090"
SEEDS = 3
WORST_RATE, WORST_BUCKET, WORST_ENERGY, DISTINCT = 0.15, 0.12, 0.20, 0.05


class Row(NamedTuple):
    setup: Setup
    published: Figures
    simulated: Figures

    @property
    def rate(self) -> float:
        return self.simulated.solved_per_hour / self.published.solved_per_hour - 1

    @property
    def energy(self) -> float | None:
        joules = self.published.joules_per_solved
        return joules and self.simulated.joules_per_solved / joules - 1

    @property
    def bucket(self) -> float | None:
        return self.published.buckets and np.abs(np.subtract(self.simulated.buckets, self.published.buckets)).max()

    def cells(self) -> Iterator[str]:
        yield self.setup.name + (" (fitted)" if self.setup in FITTED else "")
        yield from (" | ".join(pair) for pair in zip(_cells(self.published), _cells(self.simulated), strict=True))
        yield f"{self.rate:+.1%}"

    def as_fit(self) -> RunFit:
        fit = RunFit(run=self.setup.name, tasks_per_hour=self.published.solved_per_hour / SOLVE_RATE, error=self.rate)
        fit.energy_error = self.energy
        if self.setup in HELD_OUT:
            fit.held_out_error, fit.held_out_energy_error = self.rate, self.energy
        return fit


def _cells(figures: Figures) -> tuple[str, ...]:
    return (
        f"{figures.solved_per_hour:.0f}",
        "–" if figures.cached is None else f"{figures.cached:.0%}",
        "–" if figures.joules_per_solved is None else f"{figures.joules_per_solved:,.0f}",
        "–" if figures.buckets is None else "/".join(f"{100 * share:.0f}" for share in figures.buckets),
    )


def simulate_rows(inputs: Inputs, seeds: int) -> list[Row]:
    def mean_figures(setup: Setup) -> Figures:
        columns = zip(*(inputs.figures(setup, seed) for seed in range(seeds)), strict=True)
        return Figures(*(np.mean(column, axis=0).tolist() for column in columns))

    return [Row(setup, published, mean_figures(setup)) for setup, published in (FITTED | HELD_OUT).items()]


def missed_targets(rows: list[Row]) -> Iterator[str]:
    for row in rows:
        errors = {
            "solved tasks an hour": (row.rate, WORST_RATE),
            "a bucket": (row.bucket, WORST_BUCKET),
            "energy": (row.energy, WORST_ENERGY),
        }
        for name, (error, target) in errors.items():
            if row.setup in HELD_OUT and abs(error or 0) > target:
                yield f"{row.setup.name}: {name} by {abs(error):.1%}, against {target:.0%}"
    for faster, slower in permutations(rows, 2):
        distinct = faster.published.solved_per_hour > (1 + DISTINCT) * slower.published.solved_per_hour
        if distinct and faster.simulated.solved_per_hour <= slower.simulated.solved_per_hour:
            yield f"the order of {faster.setup.name} and {slower.setup.name}"


def workload_lines(inputs: Inputs) -> bytes:
    return msgspec.json.Encoder().encode_lines(map(line_of, inputs.suite.tasks()))


def make_profile(inputs: Inputs, rows: list[Row]) -> Profile:
    server = BASELINE.server()
    loads = [(inputs.simulation(setup), inputs.suite.tasks()) for setup in FITTED]
    loads += [(inputs.simulation(setup, streams), plain_tasks(streams)) for setup, streams in PLAIN]
    return Profile(
        basis="published",
        model=ModelIdentity.of(server.model),
        card=server.card.model_dump(),
        terms=inputs.terms,
        coverage=Coverage.joined(
            FrozenSteps.record(run, inputs.terms, tasks, seeds=1).coverage for run, tasks in loads
        ),
        energy_fitted=True,
        error=max(abs(row.rate) for row in rows if row.setup in HELD_OUT),
        runs=[row.as_fit() for row in rows],
    )


def print_plain(inputs: Inputs) -> None:
    def cells(setup: Setup, streams: int) -> tuple[str, ...]:
        published, simulated = PLAIN[setup, streams], inputs.plain_tokens_per_s(setup, streams)
        return setup.name, str(streams), f"{published:g} | {simulated:.1f}", f"{simulated / published - 1:+.1%}"

    print_table(("Published | simulated", "Streams", "Tokens/s", "Error"), (cells(*cell) for cell in PLAIN))


def print_mechanisms(inputs: Inputs) -> None:
    """What would explain the misses. None of it enters the inputs."""
    print("\nIf n-gram drafts passed more often on the agents' text than on short prompts:")
    for first in (0.15, 0.4, 0.6, 0.8):
        drafts = replace(inputs.drafts, ngram=first)
        figures = replace(inputs, drafts=drafts).figures(NGRAM_3)
        print(f"  {drafts.rates('ngram')}:", *_cells(figures))
    run = inputs.run(MTP_1, inputs.suite.tasks())
    steps = list(reuse_by_step(run.steps, block := run.info.server.block_size))
    only_block = sum(step.bucket == "none" and step.reusable_tokens == block for step in steps) / len(steps)
    print(f"With MTP 1, {only_block:.0%} of the steps reuse nothing because their only whole block is dropped.")


def main() -> int:
    best, *others = read_fits()
    rows = simulate_rows(best.inputs, SEEDS)
    (SCENARIO_FOLDER / "workload.jsonl").write_bytes(workload_lines(best.inputs))
    (SCENARIO_FOLDER / "profile.json").write_bytes(pretty_json(make_profile(best.inputs, rows)))

    print_plain(best.inputs)
    header = ("Published | simulated", "Solved/h", "Cached", "J/solved", "Full/one short/none", "Error")
    for fit in (best, *others):
        print(f"\nLoss {fit.loss:.1f}{', kept' if fit is best else ''}: {fit.inputs.suite}")
        print_table(header, (row.cells() for row in (rows if fit is best else simulate_rows(fit.inputs, seeds=1))))
    print_mechanisms(best.inputs)
    missed = list(missed_targets(rows))
    print("", *(f"MISSED {miss}" for miss in missed), sep="\n")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
