"""`loadgen simulate`: from names and flags to a run folder."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import count, islice
from pathlib import Path

from loadgen.analysis.run.steady_window import PRECISION
from loadgen.analysis.run.summarize import summarize
from loadgen.analysis.run.summary import Summary
from loadgen.core.errors import require_range
from loadgen.core.records import Run, SolveRate
from loadgen.core.run_folder import check_unused, new_folder, write_run
from loadgen.core.shape import TaskShape
from loadgen.core.vllm.flags import Flags
from loadgen.sim.acceptance.from_text import rates_from_text
from loadgen.sim.acceptance.given import Length, Shares, given_rates, read_acceptance
from loadgen.sim.acceptance.rates import DraftRates
from loadgen.sim.fleet.routing import ONE_SERVER, Deployment, SimulatedRouting
from loadgen.sim.recorded_run import RecordedRun, open_recorded_run
from loadgen.sim.resolve import resolve_setup
from loadgen.sim.setup import Setup
from loadgen.sim.simulation import SimulatedWindow, Simulation, typical_run
from loadgen.workload.conversation import Workload
from loadgen.workload.load import Load
from loadgen.workload.replay import ReplayWorkload
from loadgen.workload.sources import agent_count, is_steady, make_workload, sessions_of
from loadgen.workload.suite.workload import SuiteWorkload

MAX_SEEDS = 100
STEPS_FOR_LATENCIES = (500, 4000)


def simulate(
    model: Path | str | None = None,
    load: Load | None = None,
    *,
    card: Path | str | None = None,
    profile: Path | str | None = None,
    like: Path | str | None = None,
    vllm_flags: str | Sequence[str] = (),
    vllm_version: str | None = None,
    replicas: int | None = None,
    routing: SimulatedRouting | None = None,
    acceptance: Shares = (),
    acceptance_length: Length = None,
    solve_rate: float | None = None,
    seeds: int | None = None,
    out: Path | str | None = None,
) -> Summary:
    """Simulate agents on a vLLM server or its replicas, write a run folder, and return its summary.

    `like` is a run folder that gives the tasks, and whatever is left out of `model`, `load`, `card`, `vllm_flags`
    and `vllm_version`. `acceptance` and `acceptance_length` also take vLLM's SpecDecoding log lines. Of several
    `seeds`, the most typical run is kept. A server that vLLM would not start raises `InputError`, or gets a warning
    where the estimate of its memory leaves that in doubt.
    """
    recorded = None if like is None else open_recorded_run(Path(like), several_engines=True)
    theirs = _deployment_of(recorded) if recorded else ONE_SERVER
    deployment = Deployment(theirs.replicas if replicas is None else replicas, routing or theirs.routing)
    setup = resolve_setup(model, card, profile, vllm_flags, recorded, vllm_version)
    drafts = given_rates(read_acceptance(acceptance, acceptance_length), setup.draft())
    if recorded and not drafts:
        drafts = recorded.acceptance(setup.draft(), Flags.parse(vllm_flags))
    return simulate_setup(
        setup,
        load or Load(),
        drafts,
        deployment=deployment,
        like=recorded,
        solve_rate=solve_rate,
        seeds=seeds,
        out=out,
        allow_doubt=True,
    )


def simulate_setup(
    setup: Setup,
    load: Load,
    acceptance: DraftRates | None,
    *,
    deployment: Deployment = ONE_SERVER,
    like: RecordedRun | None = None,
    solve_rate: float | None = None,
    seeds: int | None = None,
    out: Path | str | None = None,
    allow_doubt: bool = False,
    suite: SuiteWorkload | None = None,
) -> Summary:
    """`suite` holds the load's tasks, where several simulations share them."""
    require_range("--seeds", seeds, 1, MAX_SEEDS)
    require_range("--solve-rate", solve_rate, 0, 1)
    check_unused(folder := None if out is None else Path(out))
    server = setup.start(allow_doubt=allow_doubt)
    load = like.filled_in(load) if like else load
    workload = like.workload(load) if like else suite or make_workload(load)
    if isinstance(workload, SuiteWorkload):
        workload.require_context(server.engine.max_model_len)
    simulation = Simulation(
        server=server,
        hardware=setup.hardware,
        agents=agent_count(load, workload),
        acceptance=acceptance or rates_from_text(server, workload.text_sample),
        duration_s=load.duration,
        deployment=deployment,
    )
    if is_steady(workload):
        sessions = sessions_of(load, workload)
        windows = (simulation.window(sessions, load.seed + offset) for offset in range(seeds or 1))
        run = typical_run([_measured(window, load.duration) for window in windows])
        run.info.warnings += sessions.warnings
    else:
        if isinstance(workload, ReplayWorkload):
            workload.fit(server.engine.max_model_len)
        run = simulation.run_seeds(shapes_of(workload), load.seed, seeds)
        run.info.warnings += workload.warnings
        run.info.waits_cut = workload.waits_cut if isinstance(workload, ReplayWorkload) else 0

    info = run.info
    info.workload = (like and like.run.info.workload) or workload.kind
    info.settings |= asdict(load) | {"like": like and like.folder}
    if solve_rate is not None:
        info.solve_rate = SolveRate(value=solve_rate, basis="assumed")
    elif like:
        info.solve_rate = like.solve_rate
    folder = new_folder(folder, "simulated")
    write_run(folder, run)
    return summarize(run, folder)


def _measured(window: SimulatedWindow, duration_s: float | None) -> Run:
    """Its latencies need more requests than its rate."""
    least, most = STEPS_FOR_LATENCIES
    window.advance(None, duration_s, min(max(least, window.steps_to_time_tasks), most), whole_tasks=False)
    if not duration_s:
        window.advance(PRECISION, None, None, whole_tasks=False)
    return window.run


def _deployment_of(recorded: RecordedRun) -> Deployment:
    routing = recorded.run.info.settings.get("routing") if recorded.replicas > 1 else None
    return Deployment(recorded.replicas, routing or ONE_SERVER.routing)


def shapes_of(workload: Workload) -> Iterator[TaskShape]:
    """Endless, where only a duration ends the run."""
    return map(workload.shape, islice(count(), workload.count))
