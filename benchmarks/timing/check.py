"""Our own agent runs against the simulator: with the shipped defaults, and with a profile from each host's probes.

Usage: python -m benchmarks.timing.check      One minute of CPU. Needs nothing outside the project.

The defaults were fitted to these runs, so for errors on runs that a fit left out, see fit_defaults.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from benchmarks.timing.evidence import Evidence, own_runs
from benchmarks.timing.scores import Score, error_cells, print_scores
from loadgen.report.terminal import print_table
from loadgen.sim.calibration.fit import correct


def with_profiles(runs: Sequence[Evidence]) -> Iterator[tuple[bool, Score]]:
    """Each agent run under each profile of its host, and whether that profile is of its own model.

    A profile is made from one model's plain runs alone.
    """
    probes = defaultdict(list)
    for run in runs:
        if not run.counts:
            probes[run.host, run.group].append(run.case)
    for (host, group), cases in probes.items():
        terms = correct(cases).terms
        yield from ((run.group == group, Score.of(run, terms)) for run in runs if run.counts and run.host == host)


def main() -> None:
    runs = list(own_runs())
    shipped = [Score.of(run, run.case.simulation.hardware.terms) for run in runs if run.counts]
    print_scores("The shipped defaults", shipped, {})
    scores = list(with_profiles(runs))
    rows = (
        error_cells(f"{name}: {figure}", [getattr(score, figure) for same, score in scores if same == wanted])
        for wanted, name in ((True, "the same model"), (False, "another model"))
        for figure in ("rate", "ttft", "joules")
    )
    print_table(("A profile from plain runs of", "Runs", "Median", "p90", "Worst", "Signed"), rows)


if __name__ == "__main__":
    main()
