"""`loadgen study`: from a scenario to a ranking of its arms, and a recommendation."""

from pathlib import Path
from typing import Any

from loadgen.core.errors import InputError, Interrupted
from loadgen.core.observer import Observer
from loadgen.live.telemetry.exporter import Exporter
from loadgen.study.arm import Bench
from loadgen.study.folder import claimed, save_study
from loadgen.study.real_bench import RealBench
from loadgen.study.results import Study
from loadgen.study.rounds import Rounds
from loadgen.study.scenario.scenario import Overrides, Scenario, load_scenario
from loadgen.study.simulated_bench import SimulatedBench
from loadgen.workload.sources import make_workload


def run_study(
    scenario: Path | str,
    *,
    simulate: bool = False,
    out: Path | str | None = None,
    metrics_port: int | None = None,
    metrics_host: str | None = None,
    observer: Observer | None = None,
    **overrides: Any,
) -> Study:
    """Run a scenario's arms and their controls, write the study's folder, and return what it found.

    `scenario` is a file or a shipped scenario's name. `overrides` are the options of `loadgen study`, such as `model`,
    `card` and `agents`, and win over it. Finished arms in `out` are kept. An arm that fails is reported in `details`.
    With `max_loss`, `failed` is also true where a candidate is slower by more than that share. Ctrl-C raises
    `Interrupted`, which names the folder.
    """
    if simulate and metrics_port is not None:
        raise InputError("A simulation has nothing to watch. Leave out --metrics-port, or try it on `loadgen serve`.")
    loaded, observer = load_scenario(scenario, simulate, Overrides(**overrides), out), observer or Observer()
    make_workload(loaded.arms[0].load)
    with Exporter(metrics_port, metrics_host) as exporter:
        bench = SimulatedBench(loaded) if simulate else RealBench(loaded, observer, exporter.observer)
        bench.check(loaded.arms)
        return _conduct(loaded, bench, loaded.folder, observer)


def _conduct(scenario: Scenario, bench: Bench, folder: Path, observer: Observer) -> Study:
    with claimed(folder, simulated=scenario.simulated):
        rounds = Rounds(scenario, bench, folder, observer)
        save_study(rounds.findings.study("interrupted"))
        try:
            rounds.run()
            observer.stage("Comparing")
            study = rounds.findings.study("finished")
        except BaseException as error:
            save_study(rounds.findings.study("interrupted"))
            if isinstance(error, KeyboardInterrupt):
                raise Interrupted(folder) from None
            raise
        save_study(study)
        return study
