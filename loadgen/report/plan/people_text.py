"""How many replicas a number of people need, in sentences and as a table."""

from collections.abc import Iterator

from msgspec.structs import asdict

from loadgen.planning.results import Advice, Choice, FleetOption, Plan
from loadgen.report.plan.phrases import Table, amount, limits_phrase, setting_label
from loadgen.report.units import UNKNOWN, counted, number, percent, seconds, whole

_ROUTINGS = {
    "sticky": "sticky routing, which keeps each conversation on one replica",
    "round-robin": "round-robin routing, which sends each step to the next replica",
    "in-turn": "a balancer that gives the replicas a request each in turn",
    "least-loaded": "routing to the replica with the fewest requests",
    "cache-aware": "cache-aware routing, as vllm-router does it by default",
}
_BOTTLENECKS = {
    "kv_memory": "KV memory sets the count: with a larger cache, each replica could take more people.",
    "prefill": "Prefill sets the count: with more people, prompts wait too long for the GPU, however large the cache.",
    "decode": "Decoding sets the count: with more people, tokens come too slowly, however large the cache.",
}


def options(plan: Plan) -> list[FleetOption]:
    """The best first: by cost where every card has a price, and otherwise by the number of cards."""
    found = [_own_option(advice) for advice in plan.advice]
    found += [option for advice in plan.advice if advice.people for option in advice.people.options]
    priced = all(option.card in plan.goals.card_price for option in found)
    ranked = sorted(found, key=lambda option: (option.cost_per_month or 0) if priced else option.cards)
    best = next(option for option in ranked if option in found[: len(plan.advice)])  # only those were confirmed
    return [best, *(option for option in ranked if option is not best)]


def best_advice(plan: Plan) -> Advice:
    return next(advice for advice in plan.advice if advice.card == options(plan)[0].card)


def headline(plan: Plan) -> str:
    text, span = _fleet(options(plan)[0]), best_advice(plan).replicas_range
    if span is None:
        return f"{text}; if the real servers are slower within the error, no number of them meets the limits."
    if span[0] == span[1]:
        return f"{text}; the count stays the same within the error."
    return f"{text}; {span[0]:,} to {span[1]:,} replicas within the error."


def lead(plan: Plan) -> Iterator[str]:
    advice, goals = best_advice(plan), plan.goals
    people = f"{goals.users:,} people who pause" if goals.users != 1 else "one person who pauses"
    yield f"That serves {people} for {seconds(goals.think_time)} between tasks, with a p95 of {limits_phrase(goals)}."
    if advice.replicas_needed != 1:
        yield f"It assumes {_ROUTINGS[plan.routing]}."
    for runner_up in options(plan)[1:2]:
        yield f"The runner-up is {_fleet(runner_up)}."
    if advice.people and advice.people.bottleneck:
        yield _BOTTLENECKS[advice.people.bottleneck]


def table(plan: Plan) -> Table:
    header = ["Card", "Setting", "People a replica", "Replicas", "Cards", "Cost a month"]
    rows = [
        [
            each.card,
            setting_label(plan, each),
            *map(whole, (each.agents, each.replicas, each.cards)),
            amount(each.cost_per_month),
        ]
        for each in options(plan)
    ]
    priced = any(row[-1] != UNKNOWN for row in rows)
    return (header, rows) if priced else (header[:-1], [row[:-1] for row in rows])


def fleet_answer(advice: Advice) -> Iterator[str]:
    if advice.people is None:
        return
    fleet = advice.people.fleet
    together = f"All {advice.replicas_needed:,} replicas, simulated together, finish"
    servers = together if advice.replicas_needed != 1 else "One replica finishes"
    yield f"{servers} {number(fleet.steady_tasks_per_hour)} tasks an hour."
    if fleet.ttft_s and fleet.task_s:
        yield f"At p95 the first token takes {seconds(fleet.ttft_s.p95)} and a task {seconds(fleet.task_s.p95)}."
    yield f"{percent(fleet.cached_fraction)} of the prompt tokens come from the cache."
    if (kept := advice.people.reuse_after_pause) is not None:
        yield f"After a person's pause, {percent(1 - kept)} of their history has aged out of it and is computed again."


def _own_option(advice: Advice) -> FleetOption:
    choice = {name: value for name, value in asdict(advice).items() if name in Choice.__struct_fields__}
    replicas = advice.replicas_needed or 0
    cards = replicas * (advice.cards_per_replica or 1)
    return FleetOption(**choice, replicas=replicas, cards=cards, cost_per_month=advice.cost_per_month)


def _fleet(option: FleetOption) -> str:
    each = option.cards // option.replicas
    text = f"{counted(option.replicas, 'replica')} of {each} × {option.card} ({counted(option.cards, 'card')})"
    return text if option.cost_per_month is None else f"{text}, about {amount(option.cost_per_month)} a month"
