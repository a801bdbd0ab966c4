"""`loadgen plan`: from a model, cards and a workload to advice."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from loadgen.analysis.run.warnings import MIN_TASKS_PER_AGENT
from loadgen.core.errors import InputError, Interrupted, listed, require_range, suggest
from loadgen.core.files import pretty_json, write_atomically
from loadgen.core.records import SolveRate
from loadgen.core.run_folder import check_unused, new_folder
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.releases.release import UNSTATED, choose_release
from loadgen.core.warnings import Kind, of_kind
from loadgen.live.fleet.parallel_jobs import open_runner
from loadgen.live.settings import Endpoint
from loadgen.planning.advice import Decision
from loadgen.planning.break_even import add_break_evens
from loadgen.planning.check_scenario import write_scenario
from loadgen.planning.goals import Goals
from loadgen.planning.journal import Journal, is_unfinished
from loadgen.planning.lab import Lab, Progress
from loadgen.planning.measured import MeasuredPlan
from loadgen.planning.questions import draw_maps, find_capacity, size_for_people
from loadgen.planning.results import PLAN_FILE, Plan, read_plan
from loadgen.planning.serve_command import command_warnings
from loadgen.planning.setting import POOL_FLAGS, Site
from loadgen.planning.sweep import Sweep, open_sites, settings_of
from loadgen.planning.tasks import TaskSupply
from loadgen.sim.fleet.routing import ONE_SERVER
from loadgen.sim.recorded_run import open_recorded_run
from loadgen.sim.resolve import resolve_setup
from loadgen.sim.sizing.cards import find_card
from loadgen.workload.load import Load

USUAL_TTFT_S = 3.0


def plan(
    model: Path | str | None = None,
    load: Load | None = None,
    *,
    cards: Path | str | Sequence[Path | str] = (),
    profiles: Path | str | Sequence[Path | str] = (),
    like: Path | str | None = None,
    url: Endpoint | str | None = None,
    vllm_flags: str | Sequence[str] = (),
    vllm_version: str | None = None,
    sweep: Sweep | None = None,
    goals: Goals | None = None,
    solve_rate: float | None = None,
    workers: int | None = None,
    ray: str | None = None,
    out: Path | str | None = None,
    progress: Progress = lambda stage, done, total: None,
) -> Plan:
    """Simulate a sweep of settings on each card, and write plan.json and a scenario that checks each card's advice.

    `like` is a run folder that gives the tasks, and whatever is left out of `model`, `cards`, `vllm_flags` and
    `vllm_version`. A setting that vLLM would not start keeps its rows, with the reason. An interrupted plan in `out`
    is resumed. With `url`, a running server is measured instead, and `model` and a card serve only for a first guess.
    """
    load, sweep = load or Load(), sweep or Sweep()
    if load.agents and not sweep.agents:
        sweep = replace(sweep, agents=[load.agents])
    require_range("--solve-rate", solve_rate, 0, 1)
    folder = None if out is None else Path(out)
    if not (resumed := is_unfinished(folder) and url is None):
        check_unused(folder)
    recording = None if like is None else open_recorded_run(Path(like), several_engines=True)
    card_names: list[Path | str] = listed(cards)
    profile_files: list[Path | str] = listed(profiles)
    if url is not None:
        card, profile = next(iter(card_names), None), next(iter(profile_files), None)
        guess = partial(resolve_setup, model, card, profile, vllm_flags, vllm_version=vllm_version)
        server = MeasuredPlan(url, TaskSupply(load, recording), goals or Goals(), vllm_flags, progress)
        return server.find_limit(sweep, guess, folder)
    begun_as = _begun_as(folder) if folder and resumed else None
    ran_on = recording.version if recording else None
    release = choose_release(vllm_version, Flags.parse(vllm_flags).version, ran_on, begun_as)
    sites, warnings = open_sites(model, card_names, profile_files, vllm_flags, recording, release)
    supply = TaskSupply(load, recording)
    goals = _for_people(_priced_by_site(goals or Goals(), sites), sweep, supply, warnings)
    solved = recording.solve_rate if recording else None
    if solve_rate is not None:
        solved = SolveRate(value=solve_rate, basis="assumed")
    settings = settings_of(sweep, sites, supply, recording, Flags.parse(vllm_flags), goals.users)
    by_card = [[setting for setting in settings if setting.site is site] for site in sites]
    with open_runner(workers, ray) as run:
        folder = folder if folder and resumed else new_folder(folder, "plan")
        lab = Lab(supply, goals, solved, run, journal := Journal(folder), progress)
        result = Plan(
            status="interrupted",
            folder=str(folder),
            vllm_version=release.version,
            model=sites[0].setup.model.name,
            workload=supply.name,
            longest_context=supply.longest_context,
            rate=load.rate,
            replicas=sweep.replicas,
            routing=sweep.routing,
            goals=goals,
            advice=[],
            rows=[],
            warnings=warnings,
        )
        write_atomically(folder / PLAN_FILE, pretty_json(result.as_json()))  # so that a killed plan knows its release
        try:
            ask = size_for_people if goals.users else find_capacity
            answers = list(filter(None, lab.answer([ask(lab, own, sweep) for own in by_card])))
            decisions, result.advice = [decision for decision, _ in answers], [advice for _, advice in answers]
            result.warnings += _warnings(decisions, supply, sites[0].setup.flags, sweep)
            add_break_evens(answers, lab)
            if sweep.map and not goals.users and sweep.replicas == 1:
                draw_maps(answers, settings, lab)
            for decision, advice in answers:
                advice.scenario = str(write_scenario(folder, decision, supply))
            result.status = "finished"
        except KeyboardInterrupt:
            raise Interrupted(folder) from None
        finally:
            result.rows = list(lab.rows(settings, ONE_SERVER if goals.users else sweep.deployment))
            write_atomically(folder / PLAN_FILE, pretty_json(result.as_json()))
            journal.close(finished=result.status == "finished")
    return result


def _begun_as(folder: Path) -> str | None:
    return read_plan(folder).vllm_version if (folder / PLAN_FILE).exists() else UNSTATED


def _for_people(goals: Goals, sweep: Sweep, supply: TaskSupply, warnings: list[str]) -> Goals:
    """With the pause and the limit that a count of replicas cannot do without."""
    if not goals.users:
        return goals
    if sweep.agents or sweep.replicas > 1 or supply.load.rate:
        raise InputError("--users finds the load and the replicas itself. Leave out --agents, --replicas and --rate.")
    if (supply.load.limit or math.inf) < 3 * goals.users:
        raise InputError(f"{goals.users:,} people need a --limit of {3 * goals.users:,} tasks or more. Leave it out.")
    if goals.think_time is None:
        if (pause_s := supply.usual_pause_s) is None:
            raise InputError("These tasks hold no person's pauses. Give --think-time, the seconds between two tasks.")
        goals = replace(goals, think_time=pause_s)
        warnings.append(f"Between tasks, people pause as they do within them: {pause_s:,.0f} s. --think-time sets it.")
    if not goals.has_limits:
        goals = replace(goals, max_ttft=USUAL_TTFT_S)
        warnings.append(f"No limit was given, so --max-ttft {USUAL_TTFT_S:g} is assumed.")
    return goals


def _priced_by_site(goals: Goals, sites: Sequence[Site]) -> Goals:
    prices: dict[str, float] = {}
    for name, price in goals.card_price.items():
        card = find_card(name)
        named = [
            s.name
            for s in sites
            if name in (s.name, s.given, s.setup.hardware.card.name) or s.setup.hardware.card == card
        ]
        if not name and len({site.setup.hardware.card.name for site in sites}) == 1:
            named = [site.name for site in sites]
        if not named:
            cure = suggest(name, (site.name for site in sites))
            raise InputError(f"--card-price takes CARD=PRICE, with a card of this plan, not {name or price}. {cure}")
        prices |= dict.fromkeys(named, price)
    return replace(goals, card_price=prices)


def _warnings(decisions: Sequence[Decision], supply: TaskSupply, flags: Flags, sweep: Sweep) -> list[str]:
    texts = [*supply.warnings()]
    if decisions and not decisions[0].advised.goals.users:
        most = max(decision.sweep[-1].agents for decision in decisions)
        if supply.count_for(most) < MIN_TASKS_PER_AGENT * most:
            texts.append(
                f"--limit {supply.load.limit} is under five tasks an agent at {most} agents, so those rows have a "
                "short steady window, and their rates are unsure. Without --limit, each row gets enough tasks."
            )
    if (fixed := [name for name in POOL_FLAGS if flags.text(name)]) and len(sweep.speculation) != 1:
        texts.append(
            f"--{fixed[0]} gives every row the same KV cache, so the rows do not show the memory that speculation "
            "takes from it."
        )
    for decision in decisions:
        texts += _doubts(decision)
    return list(dict.fromkeys(texts))


def _doubts(decision: Decision) -> Iterator[str]:
    """Each row keeps all of its own warnings. These are the ones that bear on the advice."""
    trial = decision.advised
    yield from (each.about(trial.setting.site.name) for each in of_kind(trial.pool.warnings, Kind.EXTRAPOLATED))
    yield from trial.setting.server.warnings
    yield from command_warnings(trial.setting.server)
