"""`loadgen plan --url`: the capacity of a running server, found in a few runs."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from math import ceil
from pathlib import Path
from typing import Any

from loadgen.analysis.run.steady_window import while_busy
from loadgen.analysis.run.summary import Summary
from loadgen.analysis.run.warnings import distortions
from loadgen.core.errors import InputError, Interrupted, ServerError
from loadgen.core.files import pretty_json, write_atomically
from loadgen.core.run_folder import new_folder, read_run
from loadgen.core.vllm.flags import Flags
from loadgen.core.warnings import Kind, of_kind
from loadgen.live.fleet.parallel_jobs import open_runner
from loadgen.live.run import run
from loadgen.live.settings import Endpoint
from loadgen.planning.candidate import Candidate
from loadgen.planning.capacity import Capacities, Point, best_of, ladder, walk
from loadgen.planning.check import live_load
from loadgen.planning.memory import Memory, Progress
from loadgen.planning.options import Goals, Sweep
from loadgen.planning.question import Traffic, longest_context
from loadgen.planning.results import AS_SERVED, PLAN_FILE, Advice, Choice, Plan, Row
from loadgen.sim.recorded_run import RecordedRun, open_recorded_run
from loadgen.sim.setup import Setup
from loadgen.workload.load import Load
from loadgen.workload.long_shapes import LONG_SHAPES
from loadgen.workload.sessions import Sessions

MOST_RUNS = 9
MOST_AGENTS = 512
WINDOW_S = 120  # for sessions
LEAST_TASKS, TASKS_AN_AGENT = 12, 6  # for the suite, whose tasks play once
GUESS_WITHOUT_A_MODEL = 4
CLOSE_ENOUGH = 1.2  # the ratio of two agent counts whose runs differ by little more than their noise

Resolve = Callable[[RecordedRun], Setup]


def measure_plan(
    url: Endpoint | str,
    traffic: Traffic,
    sweep: Sweep,
    goals: Goals,
    vllm_flags: str | Sequence[str],
    resolve: Resolve,
    out: Path | None,
    progress: Progress,
) -> Plan:
    """Each run has a cache salt of its own, so that none finds what an earlier one left in the cache."""
    _refuse_what_cannot_be_measured(traffic.load, sweep, goals)
    sessions, folder, rows = traffic.sessions(), new_folder(out, "plan"), dict[int, Row]()
    load = live_load(traffic, sessions, folder / "tasks.jsonl")
    plan = Plan(
        source="measured",
        status="interrupted",
        folder=str(folder),
        model="the server",
        workload=traffic.name,
        longest_context=longest_context(traffic.load, sessions),
        rate=None,
        goals=goals,
        advice=[],
        rows=[],
        warnings=[*sessions.warnings],
    )

    def measure(agents: int) -> Point:
        progress(f"Measuring {agents:,} at once", len(rows), max(MOST_RUNS, len(rows) + 1))
        if load.trace or load.tasks in LONG_SHAPES:
            length: dict[str, Any] = {"duration": WINDOW_S, "limit": traffic.load.limit}
        else:
            length = {"limit": traffic.load.limit or max(LEAST_TASKS, TASKS_AN_AGENT * agents)}
        summary = run(
            url, replace(load, agents=agents, **length), vllm_flags=vllm_flags, out=folder / f"agents-{agents}"
        )
        point = Point(load=agents, summary=summary, strain=goals.strain(summary))
        rows[agents] = _row(point, plan.longest_context)
        plan.vllm_version, plan.model = summary.vllm_version, summary.model or plan.model
        plan.warnings = list(dict.fromkeys([*plan.warnings, *summary.warnings]))
        return point

    try:
        points = [measure(agents) for agents in sorted(set(sweep.agents)) or [1]]
        if not sweep.agents and points[0].within:
            points.append(measure(_guess(points[0].summary, resolve, sessions, goals)))
            further = walk(points, measure, ladder(MOST_AGENTS), CLOSE_ENOUGH)
            points += islice(further, MOST_RUNS - len(points))
        plan.status, plan.advice = "finished", [_advice(rows[best_of(points).load], list(rows.values()), goals)]
    except KeyboardInterrupt:
        raise Interrupted(folder) from None
    finally:
        plan.rows = [rows[agents] for agents in sorted(rows)]
        write_atomically(folder / PLAN_FILE, pretty_json(plan.as_json()))
    return plan


def _refuse_what_cannot_be_measured(load: Load, sweep: Sweep, goals: Goals) -> None:
    if goals.users or load.rate:
        raise InputError("--url measures agents that never pause. Leave out --users and --rate, or simulate them.")
    if goals.card_price or goals.kwh_price is not None or goals.api_price:
        raise InputError("--url cannot tell how many cards a server has. Leave out the prices.")
    if sweep != Sweep(agents=sweep.agents, search=sweep.search, map=sweep.map):
        raise InputError("A running server's settings cannot be varied. With --url, only --agents can be swept.")


def _row(point: Point, longest: int) -> Row:
    summary, records = point.summary, read_run(Path(str(point.summary.folder)))
    if summary.too_long:
        raise InputError(f"Some tasks outgrow the server's context. Start it with a --max-model-len over {longest}.")
    failures = of_kind(summary.warnings, Kind.PARTIAL, Kind.FAILED_TASKS) if summary.partial or summary.errored else []
    if faults := failures or distortions(records, summary):
        raise ServerError(f"The run in {summary.folder} cannot be used. {faults[0]}")
    busy = None if records.info.window else while_busy(records)
    return Row(
        card=summary.card or "the server",
        speculation=AS_SERVED,
        kv_cache_dtype=records.info.server.cache_config.get("cache_dtype", "auto"),
        tensor_parallel_size=1,
        agents=point.load,
        fits=True,
        max_model_len=records.info.server.max_model_len,
        capacity_per_hour=point.rate,
        capacity_interval=busy[1].interval if busy else summary.rate.interval,
        within_limits=point.within,
        summary=summary,
    )


def _guess(first: Summary, resolve: Resolve, sessions: Sessions, goals: Goals) -> int:
    """The simulated capacity of the server as its first run showed it."""
    with suppress(InputError), open_runner(1) as runner:  # a server may call its model anything
        setup = resolve(like := open_recorded_run(Path(str(first.folder))))
        rates = like.acceptance(server := setup.draft(), Flags())
        candidate = Candidate(setup=setup, acceptance={str(server.drafter.method): rates} if rates else {})
        if found := Capacities(sessions, goals, Memory(runner), ladder(MOST_AGENTS)).capacity(candidate, 2, "quick"):
            return max(2, found.load)
    return GUESS_WITHOUT_A_MODEL


def _advice(best: Row, rows: Sequence[Row], goals: Goals) -> Advice:
    rate = best.capacity_per_hour or 0
    low, high = best.capacity_interval or (rate, rate)
    advice = Advice(
        **{name: getattr(best, name) for name in Choice.__struct_fields__},
        capacity_per_hour=rate,
        capacity_range=(low, high),
        calibration=None,
        agents_within_limits=max((row.agents for row in rows if row.within_limits), default=None),
        meets_limits=best.within_limits,
        still_rising=best.agents == max(row.agents for row in rows),
        summary=best.summary,
    )
    if goals.demand and low and (best.within_limits or not goals.has_limits):
        count, fewest, most = (ceil(goals.demand / (each * (1 - goals.headroom))) for each in (rate, high, low))
        advice.replicas_needed, advice.replicas_range = count, (fewest, most)
    return advice
