"""A plan's document: the decision, and for each card the line to copy, its steps, and what would change the answer."""

import shlex
from collections.abc import Callable, Iterator
from itertools import pairwise

from loadgen.analysis.run.summary import LATENCIES, p95_of
from loadgen.core.accuracy import STATUS_WORDS
from loadgen.planning.levers import OFFLOAD, OTHER_ANSWERS
from loadgen.planning.results import Advice, Gain, LoadPoint, Plan
from loadgen.planning.serve_command import CHECKPOINT
from loadgen.report.document import (
    EVERYWHERE,
    FILES,
    TERMINAL,
    Block,
    Bullets,
    Code,
    Document,
    Facts,
    LineChart,
    Paragraph,
    Section,
    Tile,
    Tiles,
)
from loadgen.report.plan.decision import decision, headline, lead, ranked
from loadgen.report.plan.phrases import (
    about,
    capitalised,
    judged,
    load_phrase,
    money,
    setting_label,
    short,
    signed,
    span,
    typed,
)
from loadgen.report.plan.speculation import speculation_blocks, what_acceptance_would_change
from loadgen.report.plan.tables import cards_table, grid, measured_rows, table_of, variants_table
from loadgen.report.units import UNKNOWN, counted, joined, number, percent, seconds, vllm, whole

NEXT_TO_NOTHING = 0.05  # a lever that changes less needs no reason


def plan_document(plan: Plan) -> Document:
    source = next((row.summary.source for row in plan.rows if row.summary), plan.source)  # `serve` is a simulation
    workload = "the task suite" if plan.workload == "default" else plan.workload
    contexts = f"contexts up to {whole(plan.longest_context)} tokens"
    arrivals = f"arrivals of {number(plan.rate)} an hour" if plan.rate else None
    return Document(
        f"Plan for {plan.model}",
        headline(plan),
        [measured_rows(plan)] if plan.source == "measured" else list(_simulated(plan)),
        lead=[*map(Paragraph, lead(plan)), *(Tiles(list(_tiles(plan, advice))) for advice in ranked(plan)[:1])],
        subtitle=" · ".join(filter(None, (source, vllm(plan.vllm_version), plan.model, workload, contexts, arrivals))),
        source=source,
        warnings=plan.warnings,
    )


def _tiles(plan: Plan, advice: Advice) -> Iterator[Tile]:
    if advice.replicas_needed and advice.cards_needed:
        cards = advice.replicas_needed * (advice.cards_per_replica or 1)
        yield Tile("Cards", whole(cards), f"{advice.card}; {span(advice.cards_needed)} within the error")
    if advice.cost_per_month is not None:
        api = advice.api_cost_per_month
        yield Tile("Cost a month", about(advice.cost_per_month), "" if api is None else f"the API: {about(api)}")
    each = f"with {load_phrase(plan, advice.agents)}; {span(advice.capacity_range)} within the error"
    yield Tile("Tasks an hour", about(advice.capacity_per_hour), each)
    if advice.gains and advice.start and advice.start.within_limits == advice.meets_limits:
        yield Tile("Against your flags", signed(advice.change), f"in {counted(len(advice.gains), 'step')}")


def _simulated(plan: Plan) -> Iterator[Block]:
    yield cards_table(plan)
    for place, advice in enumerate(ranked(plan)):
        blocks = list(_card(plan, advice))
        yield from (
            [Section(advice.card, [Paragraph(decision(plan, advice)), *blocks], folded=True)] if place else blocks
        )
    for card in plan.cards:
        if card not in (advice.card for advice in plan.advice):
            yield Section(card, [grid(plan, card), _refusals(plan, card)])
    goals = plan.goals
    unasked = {
        "`--users` or `--demand` counts the cards": not (goals.users or goals.demand or plan.rate),
        "`--card-price` gives the cost": not goals.card_price,
        "`--api-price` sets it against an API": not goals.api_price,
    }
    if plan.advice and (hints := [hint for hint in unasked if unasked[hint]]):
        yield Paragraph(f"To ask more: {'; '.join(hints)}.", "quiet", shown_in=TERMINAL)


def _card(plan: Plan, advice: Advice) -> Iterator[Block]:
    yield Code("The line to serve", advice.command or "")
    yield Paragraph(" ".join(_command_notes(plan, advice)), "quiet")
    yield Section(
        "The steps from your flags" if advice.start else "What each flag is worth beside the others",
        [Facts(list(_steps(plan, advice)))],
    )
    smaller = [_priced(plan, advice, gain) for gain in advice.worth_measuring]
    yield Section("Worth measuring, but within the simulator's error", [Facts(smaller)])
    levers = [_priced(plan, advice, gain) for gain in advice.gains_not_taken]
    yield Section(
        "What would change the answer",
        [
            Facts(levers),
            Paragraph(" ".join(_consents(advice)), "quiet"),
            Paragraph(what_acceptance_would_change(advice)),
        ],
    )
    yield Section("What would not help", [Facts([_priced(plan, advice, gain) for gain in advice.no_gains])])
    yield Section("More and fewer " + ("people" if advice.people else "agents"), list(_loads(plan, advice)))
    yield Section("Speculation", list(speculation_blocks(plan, advice)))
    yield variants_table(plan, advice)
    rows = [grid(plan, advice.card), _refusals(plan, advice.card)]
    yield Section("Your flags alone", rows, folded=True, shown_in=FILES if plan.searched else EVERYWHERE)
    yield Facts(
        [(label, " ".join(sentences)) for label, said in _basis(plan, advice).items() if (sentences := list(said))]
    )
    if advice.scenario:
        model = f" --model {CHECKPOINT}" if CHECKPOINT in (advice.command or "") else ""
        time = f", in about {counted(round(advice.check_minutes), 'minute')}" if advice.check_minutes else ""
        yield Code(f"Check it on the card{time}", f"loadgen study {shlex.quote(advice.scenario)}{model}")


def _command_notes(plan: Plan, advice: Advice) -> Iterator[str]:
    if chosen := [f"`{flag} {value}`" for flag, value in advice.chosen_flags.items()]:
        yield f"The plan chose {joined(chosen)} to suit the workload and the card."
    if advice.start and advice.start.flags:
        yield f"It starts from {typed(advice.start)}."
    if CHECKPOINT in (advice.command or ""):
        yield f"Set MODEL to your checkpoint of {plan.model}."


def _consents(advice: Advice) -> Iterator[str]:
    if any(gain.needs == OTHER_ANSWERS for gain in advice.gains_not_taken):
        yield "`--allow-lossy` lets the plan advise what may change the answers, and `loadgen lossless` checks them."
    if any(f"--{OFFLOAD}" in gain.flags for gain in advice.gains_not_taken):
        yield "`--host-memory` lets it advise offload."


def _steps(plan: Plan, advice: Advice) -> Iterator[tuple[str, str]]:
    if advice.start and advice.gains:
        missed = " That misses the limits." * (advice.start.within_limits is False)
        yield "Your flags", f"{capitalised(_outcome(plan, advice.start))}.{missed}"
    yield from (_priced(plan, advice, gain) for gain in advice.gains)


def _priced(plan: Plan, advice: Advice, gain: Gain) -> tuple[str, str]:
    what = capitalised(", ".join(filter(None, (gain.needs, typed(gain)))))
    if gain.change is None:
        return UNKNOWN, f"{what}: {gain.why}."
    outcome = _outcome(plan, gain) if gain not in advice.no_gains else ""
    why = f"since {gain.why}" if abs(gain.change) > NEXT_TO_NOTHING or gain not in advice.no_gains else ""
    said = ", ".join(filter(None, (outcome, why)))
    return judged(gain.change, gain.verdict), f"{what}{': ' if outcome else ', ' * bool(why)}{said}."


def _outcome(plan: Plan, gain: Gain) -> str:
    parts = []
    if gain.agents and gain.agents != plan.goals.users and plan.goals.users:
        parts.append(f"{load_phrase(plan, gain.agents)} a server")
    elif gain.agents:
        parts.append(f"{about(gain.capacity_per_hour)} tasks an hour with {load_phrase(plan, gain.agents)}")
    return ", ".join([*parts, *([f"{counted(gain.cards, 'card')} in all"] if gain.cards else [])])


def _loads(plan: Plan, advice: Advice) -> Iterator[Block]:
    points, limits, who = advice.by_agents, plan.goals.limits, "People" if advice.people else "Agents"
    bought = {
        new.agents: (new.capacity_per_hour - old.capacity_per_hour) / (new.agents - old.agents)
        for old, new in pairwise(points)
    }

    def p95(name: str) -> Callable[[LoadPoint], str]:
        return lambda point: seconds(point.p95_s.get(name))

    def notes(point: LoadPoint) -> str:
        found = {"advised": point.agents == advice.agents, "over the limit": not point.within_limits}
        return ", ".join(note for note, holds in (found | {"the cache thrashes": point.thrashes}).items() if holds)

    first_token = "ttft_s" if "ttft_s" in limits else "later_ttft_s"
    columns: dict[str, Callable[[LoadPoint], str]] = {
        who: lambda point: whole(point.agents),
        "Tasks/h": lambda point: about(point.capacity_per_hour),
        "Each more adds": lambda point: about(bought.get(point.agents)).replace("-", "−"),
        "First token": p95(first_token),
        "Each token": p95("tpot_s"),
        **({"A task": p95("task_s")} if "task_s" in limits else {}),
        "": notes,
    }
    chosen = next((place for place, point in enumerate(points) if point.agents == advice.agents), None)
    note = "Times are at p95" + ", and first tokens are those of later steps" * (first_token == "later_ttft_s") + "."
    if points[1:]:
        yield table_of("The advised line", columns, points, chosen=chosen, words=(0, len(columns) - 1), note=note)
        for name, limit in limits.items():
            series = {"": [(point.agents, point.p95_s.get(name)) for point in points]}
            yield LineChart(f"{capitalised(LATENCIES[name])}, at p95", series, who, y_text=seconds, limit=limit)
    if (sweep := advice.kv_sweep) and sweep.points[1:]:
        series = {"": [(point.kv_cache_tokens, point.tasks_per_hour) for point in sweep.points]}
        note = f"With {load_phrase(plan, sweep.agents)}. This card has {short(sweep.kv_cache_tokens)}."
        yield LineChart("Tasks an hour against the KV size", series, "KV tokens", evenly=True, x_text=short, note=note)


def _refusals(plan: Plan, card: str) -> Bullets:
    refused: dict[str, dict[str, None]] = {}
    for row in plan.rows:
        if row.card == card and row.reason:
            refused.setdefault(row.reason, {})[setting_label(plan, row)] = None
    return Bullets("", [f"With {joined(list(labels), 'or')}: {reason}" for reason, labels in refused.items()])


def _basis(plan: Plan, advice: Advice) -> dict[str, Iterator[str]]:
    return {
        "KV cache": _cache(plan, advice),
        "Arrivals": _arrivals(plan, advice),
        "Cost": _cost(plan, advice),
        "Accuracy": _accuracy(advice),
    }


def _cache(plan: Plan, advice: Advice) -> Iterator[str]:
    if summary := plan.summary_of(advice):
        estimated = summary.memory and summary.memory.kv_cache_basis == "estimated"
        yield f"It holds {'an estimated ' if estimated else ''}{whole(summary.kv_cache_tokens)} tokens."
    if sweep := advice.kv_sweep:
        load, size = load_phrase(plan, sweep.agents), sweep.stops_thrashing_at
        if size and size == sweep.points[0].kv_cache_tokens:
            yield f"With {load} it does not thrash, even at {about(size)}."
        else:
            yield f"With {load} it " + (f"stops thrashing at about {about(size)}." if size else "thrashes at any size.")
    if advice.people and (kept := advice.people.reuse_after_pause) is not None:
        yield f"After a person's pause, {percent(1 - kept)} of their history has to be computed again."


def _arrivals(plan: Plan, advice: Advice) -> Iterator[str]:
    summary, rate = plan.summary_of(advice), f"{number(plan.rate)} tasks an hour"
    if advice.keeps_up and summary and summary.wait_s:
        yield (
            f"One server keeps up with {rate}, at {percent((plan.rate or 0) / advice.capacity_per_hour)} of its "
            f"capacity. At p95 a task ends {seconds(p95_of(summary, 'task_s'))} after it arrives, and waits "
            f"{seconds(summary.wait_s.p95)} for an agent."
        )
        if (plan.rate or 0) > advice.capacity_range[0]:
            yield "The margin is within the simulator's error, so a real server may be overloaded."
    elif advice.keeps_up is False:
        near = (plan.rate or 0) < advice.capacity_per_hour
        cause = "it is too near the capacity" if near else "the queue grows without end"
        yield f"Overloaded: one server cannot keep up with {rate}, as {cause}."


def _cost(plan: Plan, advice: Advice) -> Iterator[str]:
    text = f"At full load, 1,000 tasks take {money(advice.kwh_per_1000_tasks)} kWh at the GPU"
    if advice.cost_per_1000_tasks is not None:
        parts = {"the card's time": advice.card in plan.goals.card_price, "power": plan.goals.kwh_price is not None}
        text += f", and cost {money(advice.cost_per_1000_tasks)} for {joined([p for p in parts if parts[p]])}"
    yield f"{text}."
    if advice.cost_per_1000_at_demand:
        ends = " to ".join(dict.fromkeys(map(money, advice.cost_per_1000_at_demand)))
        yield f"At your demand, with every hour of the cards paid for, they cost {ends}."


def _accuracy(advice: Advice) -> Iterator[str]:
    if calibration := advice.calibration:
        basis = STATUS_WORDS[calibration.status] + (f" ({calibration.profile})" if calibration.profile else "")
        low, high = (signed(end / advice.capacity_per_hour - 1) for end in advice.capacity_range)
        yield f"Times are simulated, {basis}. Expect a real server's speed to differ by {low} to {high}."
        if calibration.ratio_error and advice.start:
            error = percent(calibration.ratio_error)
            yield f"A flag is advised only if its gain exceeds the error of such a gain, which is {error} or more."
