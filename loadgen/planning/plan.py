"""`loadgen plan`: from a model, cards and a workload to advice."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from loadgen.analysis.run.warnings import MIN_TASKS_PER_AGENT
from loadgen.core.errors import InputError, Interrupted, require_range, suggest
from loadgen.core.files import pretty_json, write_atomically
from loadgen.core.records import SolveRate
from loadgen.core.run_folder import check_unused, new_folder
from loadgen.core.vllm.flags import Flags
from loadgen.live.fleet.parallel_jobs import Runner, open_runner
from loadgen.planning.advice import Decision, advise, decide
from loadgen.planning.check_scenario import write_scenario
from loadgen.planning.goals import Goals
from loadgen.planning.mtp_map import map_jobs
from loadgen.planning.results import PLAN_FILE, Advice, MtpMap, Plan, Strip
from loadgen.planning.serve_command import command_warnings
from loadgen.planning.setting import POOL_FLAGS, Site
from loadgen.planning.sweep import Sweep, inherit, joined_flags, open_sites, settings_of
from loadgen.planning.table import Progress, Table, reported
from loadgen.planning.tasks import TaskSupply
from loadgen.planning.trials import unless_stuck
from loadgen.sim.recorded_run import open_recorded_run
from loadgen.sim.resolve import resolve_model
from loadgen.sim.sizing.cards import find_card
from loadgen.workload.load import Load

MOST_AGENTS_UNASKED = 256


def plan(
    model: Path | str | None = None,
    load: Load | None = None,
    *,
    cards: Sequence[Path | str] = (),
    profiles: Sequence[Path | str] = (),
    like: Path | str | None = None,
    vllm_flags: Sequence[str] = (),
    sweep: Sweep | None = None,
    goals: Goals | None = None,
    solve_rate: float | None = None,
    workers: int | None = None,
    ray: str | None = None,
    out: Path | str | None = None,
    progress: Progress = lambda stage, done, total: None,
) -> Plan:
    """Simulate a sweep of settings on each card, and write plan.json and a scenario that checks each card's advice.

    `like` is a run folder that gives the tasks, and whatever is left out of `model`, `cards` and `vllm_flags`.
    A setting that vLLM would not start keeps its rows, with the reason.
    """
    load, sweep = load or Load(), sweep or Sweep()
    if load.agents and not sweep.agents:
        sweep = replace(sweep, agents=[load.agents])
    require_range("--solve-rate", solve_rate, 0, 1)
    check_unused(folder := None if out is None else Path(out))
    recording = None if like is None else open_recorded_run(Path(like))
    sites = open_sites(cards, profiles, recording)
    goals = _priced_by_site(goals or Goals(), sites)
    config, doubts = resolve_model(model, Flags.parse(vllm_flags), recording, [site.hardware for site in sites])
    inherited, sites, warnings = inherit(recording, config, sites) if recording else (Flags(), sites, [])
    flags, supply = joined_flags(inherited, vllm_flags), TaskSupply(load, recording)
    solved = recording.solve_rate if recording else None
    if solve_rate is not None:
        solved = SolveRate(value=solve_rate, basis="assumed")
    table = Table(settings_of(sweep, sites, config, flags, supply, recording, solved), supply, goals)

    with open_runner(workers, ray) as run:
        folder = new_folder(folder, "plan")
        result = Plan(
            status="interrupted",
            folder=str(folder),
            model=config.name,
            workload=supply.name,
            longest_context=supply.contexts[-1],
            rate=load.rate,
            goals=goals,
            advice=[],
            rows=[],
            warnings=[*doubts, *warnings],
        )
        try:
            decisions = _decisions(table, [site.name for site in sites], sweep, run, progress)
            result.advice = [advise(decision) for decision in decisions]
            result.warnings += _warnings(decisions, supply, flags, sweep)
            for advice, decision in zip(result.advice, decisions, strict=True):
                advice.scenario = str(write_scenario(folder, decision, supply))
            if sweep.map:
                _draw_maps(result.advice, decisions, table, supply, run, progress)
            result.status = "finished"
        except KeyboardInterrupt:
            raise Interrupted(folder) from None
        finally:
            result.rows = list(table.rows())
            write_atomically(folder / PLAN_FILE, pretty_json(result.as_json()))
    return result


def _priced_by_site(goals: Goals, sites: Sequence[Site]) -> Goals:
    prices: dict[str, float] = {}
    for name, price in goals.card_price.items():
        card = find_card(name)
        named = [s.name for s in sites if name in (s.name, s.given, s.hardware.card.name) or s.hardware.card == card]
        if not name and len({site.hardware.card.name for site in sites}) == 1:
            named = [site.name for site in sites]
        if not named:
            cure = suggest(name, (site.name for site in sites))
            raise InputError(f"--card-price takes CARD=PRICE, with a card of this plan, not {name or price}. {cure}")
        prices |= dict.fromkeys(named, price)
    return replace(goals, card_price=prices)


def _decisions(table: Table, cards: Sequence[str], sweep: Sweep, run: Runner, progress: Progress) -> list[Decision]:
    """Where the user named no agent counts, they double for as long as that pays."""
    decisions: dict[str, Decision] = {}
    counts = sweep.agent_counts
    while cards:
        table.fill(cards, counts, run, progress)
        decisions |= {card: decide(trials) for card in cards if (trials := table.trials(card))}
        counts = [2 * counts[-1]]
        may_grow = not sweep.agents and counts[0] <= MOST_AGENTS_UNASKED
        cards = [card for card in cards if may_grow and card in decisions and decisions[card].still_rising]
    return list(decisions.values())


def _draw_maps(
    advice: Sequence[Advice],
    decisions: Sequence[Decision],
    table: Table,
    supply: TaskSupply,
    run: Runner,
    progress: Progress,
) -> None:
    jobs: list[tuple[MtpMap, Callable[[], Strip]]] = []
    maps = [map_jobs(decision, table.settings, supply) for decision in decisions]
    for mtp_map, strips in filter(None, maps):
        jobs += [(mtp_map, job) for job in strips]
    for index, strip in reported(
        "Mapping where MTP wins", [partial(unless_stuck, job) for _, job in jobs], run, progress
    ):
        if isinstance(strip, Strip):
            jobs[index][0].strips.append(strip)
    for each, drawn in zip(advice, maps, strict=True):
        if drawn:
            each.mtp_map = drawn[0]
            each.mtp_map.strips.sort(key=lambda strip: strip.agents)


def _warnings(decisions: Sequence[Decision], supply: TaskSupply, flags: Flags, sweep: Sweep) -> list[str]:
    texts = [*supply.warnings()]
    if decisions:
        most = max(decision.sweep[-1].agents for decision in decisions)
        if supply.count_for(most) < MIN_TASKS_PER_AGENT * most:
            texts.append(
                f"--limit {supply.load.limit} is under five tasks an agent at {most} agents, so those rows have little "
                "or no steady window, and their rates are unsure. Without --limit, each row gets enough tasks."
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
    name = trial.setting.site.name
    tight = trial.too_long_share or any(each.thrashes for each in decision.sweep)
    for text in trial.pool.warnings:
        if text.startswith(("Extrapolated", "The KV cache's")):
            if text.startswith("Extrapolated") or tight:
                yield f"{name}: {text}"
        elif text in trial.server.warnings or "data sheet" in text or text.startswith("The profile"):
            yield text
    compared = (*decision.speculations, *decision.variants)
    if any(each.pool.calibration and each.pool.calibration.acceptance == "assumed" for each in compared):
        yield "Draft acceptance is assumed. --acceptance and --ngram-acceptance set it, and --like takes a run's."
    yield from command_warnings(trial.server)
