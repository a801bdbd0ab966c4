"""`loadgen plan`, and its maps by themselves: from a question to an answer for each card."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from loadgen.core.errors import InputError, Interrupted, listed, require_range, whole_number
from loadgen.core.files import pretty_json, write_atomically
from loadgen.core.records import SolveRate
from loadgen.core.run_folder import check_unused, new_folder
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.releases.release import UNSTATED, choose_release
from loadgen.live.fleet.parallel_jobs import open_runner
from loadgen.live.settings import Endpoint
from loadgen.planning.answer import Answer
from loadgen.planning.candidate import NO_SPECULATION
from loadgen.planning.check import write_check
from loadgen.planning.context_map import CONTEXTS, Turn, context_strip
from loadgen.planning.kv_maps import map_mtp, sweep_kv
from loadgen.planning.measured import measure_plan
from loadgen.planning.memory import Memory, Progress, is_unfinished
from loadgen.planning.options import Goals, Sweep
from loadgen.planning.question import Question, Traffic, ask
from loadgen.planning.results import PLAN_FILE, ContextStrip, KvSweep, Plan, read_plan
from loadgen.planning.speculations import with_speculation
from loadgen.sim.acceptance.given import Length
from loadgen.sim.recorded_run import open_recorded_run
from loadgen.sim.resolve import resolve_setup
from loadgen.workload.load import DEFAULT_AGENTS, Load

MOST_STRIPS = 6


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
    """Find the line to serve on each card, and write plan.json and a scenario that checks each card's advice.

    `like` is a run folder that gives the tasks, and whatever is left out of `model`, `cards`, `vllm_flags` and
    `vllm_version`. A setting that vLLM would not start keeps its rows, with the reason. An interrupted plan in `out`
    is resumed. With `url`, a running server is measured instead, and `model` and a card serve only for a first guess.
    """
    load, sweep, goals = load or Load(), sweep or Sweep(), goals or Goals()
    if load.agents and not sweep.agents:
        sweep = replace(sweep, agents=[load.agents])
    if load.users and not goals.users:
        goals = replace(goals, users=load.users, think_time=load.think_time)
    require_range("--solve-rate", solve_rate, 0, 1)
    folder = None if out is None else Path(out)
    if not (resumed := is_unfinished(folder) and url is None):
        check_unused(folder)
    traffic = Traffic(load, None if like is None else open_recorded_run(Path(like), several_engines=True))
    card_names: list[Path | str] = listed(cards)
    profile_files: list[Path | str] = listed(profiles)
    if url is not None:
        card, profile = next(iter(card_names), None), next(iter(profile_files), None)
        resolve = partial(resolve_setup, model, card, profile, vllm_flags, vllm_version=vllm_version)
        return measure_plan(url, traffic, sweep, goals, vllm_flags, resolve, folder, progress)
    begun_as = _begun_as(folder) if folder and resumed else None
    ran_on = traffic.recording.version if traffic.recording else None
    release = choose_release(vllm_version, Flags.parse(vllm_flags).version, ran_on, begun_as)
    question = ask(model, traffic, card_names, profile_files, vllm_flags, release, sweep, goals)
    solved = traffic.recording.solve_rate if traffic.recording else None
    if solve_rate is not None:
        solved = SolveRate(value=solve_rate, basis="assumed")
    with open_runner(workers, ray) as run:
        folder = folder if folder and resumed else new_folder(folder, "plan")
        return _answered(question, solved, folder, Memory(run, progress, folder))


def _begun_as(folder: Path) -> str | None:
    return read_plan(folder).vllm_version if (folder / PLAN_FILE).exists() else UNSTATED


def _answered(question: Question, solve_rate: SolveRate | None, folder: Path, memory: Memory) -> Plan:
    setup, answers = question.cards[0].setup, []
    result = Plan(
        status="interrupted",
        folder=str(folder),
        vllm_version=setup.release.version,
        model=setup.model.name,
        workload=question.traffic.name,
        longest_context=question.longest_context,
        rate=question.traffic.load.rate,
        replicas=question.sweep.replicas,
        routing=question.sweep.routing,
        searched=question.sweep.search,
        flag_taken_off=question.flag_taken_off,
        goals=question.goals,
        advice=[],
        rows=[],
        warnings=list(question.warnings),
    )
    write_atomically(folder / PLAN_FILE, pretty_json(result.as_json()))  # so that a killed plan knows its release
    capacities = replace(question.capacities(memory), solve_rate=solve_rate)
    try:
        for place in range(len(question.cards)):
            answers.append(answer := Answer(question, capacities, place))
            if answer.find():
                if question.sweep.map:
                    _add_maps(answer)
                write_check(folder, answer)
                result.advice.append(answer.advice)
                result.warnings = list(dict.fromkeys([*result.warnings, *answer.warnings()]))
        result.status = "finished"
    except KeyboardInterrupt:
        raise Interrupted(folder) from None
    finally:
        result.rows = [row for answer in answers for row in answer.rows]
        write_atomically(folder / PLAN_FILE, pretty_json(result.as_json()))
        memory.close(finished=result.status == "finished")
    return result


def _add_maps(answer: Answer) -> None:
    """MTP is mapped on the lines by which the advice judged it, so that the two cannot disagree."""
    question, capacities, advice, (advised, _, speculations) = (
        answer.question,
        answer.capacities,
        answer.advice,
        answer.found,
    )
    [advice.kv_sweep] = capacities.each("Trying other KV sizes", partial(sweep_kv, capacities), [advised])
    plain, mtps = speculations.get(NO_SPECULATION), [name for name in question.speculations if name.startswith("mtp")]
    if not (plain and mtps) or question.goals.users or question.sweep.replicas > 1:
        return
    fitting = [trial for name, trial in speculations.items() if name.startswith("mtp")]
    best = max(fitting, key=lambda trial: (trial is advised, trial.worth), default=None)
    mtp = best.candidate if best else with_speculation(plain.candidate, mtps[0])
    if not (best or plain.candidate.server.model.mtp_layers):
        return
    named = sorted(question.sweep.agents)
    loads = sorted({advised.load, *(named[:: 1 + len(named) // MOST_STRIPS] or (1, max(1, advised.load // 4)))})
    if mtp_map := map_mtp(capacities, plain.candidate, mtp, loads):
        turn = Turn.usual_in(question.sessions.shapes)
        strip = partial(context_strip, plain.candidate, mtp, turn, CONTEXTS)
        strips = capacities.each("Mapping MTP by context", strip, sorted({loads[0], advised.load}))
        mtp_map.by_context, advice.mtp_map = [strip for strip in strips if strip.cells], mtp_map


def map_by_context(
    model: Path | str,
    card: Path | str,
    speculation: str = "mtp-2",
    load: Load | None = None,
    *,
    contexts: Sequence[int] = CONTEXTS,
    agents: int | Sequence[int] = (1, 4, 16),
    vllm_flags: str | Sequence[str] = (),
    vllm_version: str | None = None,
    acceptance_length: Length = None,
) -> list[ContextStrip]:
    """Simulate a speculation against none at each context, and return one strip for each count of agents.

    `load` gives only the size of a turn. A context is left out where either server cannot hold it.
    """
    contexts = sorted(whole_number("contexts", context, 100) for context in contexts)
    if speculation == NO_SPECULATION:
        raise InputError("The map sets a speculation against none. Name one, such as mtp-2.")
    sweep = Sweep(agents=listed(agents), speculation=[speculation], search=False, acceptance_length=acceptance_length)
    question = _one_server(model, card, load, vllm_flags, vllm_version, sweep)
    [drafting], turn = question.yours, Turn.usual_in(question.sessions.shapes)
    plain = with_speculation(drafting, NO_SPECULATION)
    return [context_strip(plain, drafting, turn, contexts, count) for count in question.row_loads]


def map_by_kv_size(
    model: Path | str,
    card: Path | str,
    load: Load | None = None,
    *,
    vllm_flags: str | Sequence[str] = (),
    vllm_version: str | None = None,
    acceptance_length: Length = None,
) -> KvSweep:
    """Simulate `load` on the card with more and less memory, and return tasks an hour against the KV size."""
    agents = (load and load.agents) or DEFAULT_AGENTS
    sweep = Sweep(agents=[agents], search=False, acceptance_length=acceptance_length)
    question = _one_server(model, card, load, vllm_flags, vllm_version, sweep)
    with open_runner(1) as run:
        capacities, [yours] = question.capacities(Memory(run)), question.yours
        if (own := capacities.trial(yours, agents)) is None:
            raise InputError(str(capacities.refusal(yours, [agents])))
        return sweep_kv(capacities, own)


def _one_server(
    model: Path | str,
    card: Path | str,
    load: Load | None,
    flags: str | Sequence[str],
    version: str | None,
    sweep: Sweep,
) -> Question:
    release = choose_release(version, Flags.parse(flags).version)
    return ask(model, Traffic(load or Load(), None), [card], [], flags, release, sweep, Goals())
