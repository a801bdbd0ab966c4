"""A plan's first sentences: what to do, on how many cards, and at what cost."""

from collections.abc import Iterator
from math import exp, hypot, log

from loadgen.analysis.run.summary import LATENCIES, p95_of
from loadgen.core.routings import ROUTINGS
from loadgen.planning.options import HOURS_A_MONTH
from loadgen.planning.results import Advice, Plan
from loadgen.report.plan.phrases import (
    about,
    capitalised,
    deeds,
    limits_phrase,
    load_phrase,
    people,
    signed,
    span,
    typed,
)
from loadgen.report.units import counted, joined, percent, seconds, whole

_BOTTLENECKS = {
    "kv_memory": "KV memory sets the count: with a larger cache, each replica could take more people.",
    "prefill": "Prefill sets the count: with more people, prompts wait too long for the GPU, however large the cache.",
    "decode": "Decoding sets the count: with more people, tokens come too slowly, however large the cache.",
}


def ranked(plan: Plan) -> list[Advice]:
    """The best first: by the cost of the work done, or where a card has no price, by the cards that it takes."""
    return sorted(
        plan.advice, key=lambda advice: (advice.meets_limits is not False, _worth(plan, advice)), reverse=True
    )


def headline(plan: Plan) -> str:
    if not plan.advice:
        return _why_no_advice(plan)
    best = ranked(plan)[0]
    if best.meets_limits is False:
        return _missed(plan, best)
    return " ".join(filter(None, (decision(plan, best), _fleet(plan, best))))


def decision(plan: Plan, advice: Advice) -> str:
    rate = f"about {about(advice.capacity_per_hour)} tasks an hour"
    if plan.source == "measured":
        return f"Run {counted(advice.agents, 'agent')} at once: this server then finishes {rate}."
    counts_people = advice.people and advice.agents != plan.goals.users
    work = f"serves about {load_phrase(plan, advice.agents)}" if advice.people else f"finishes {rate}"
    if advice.people and not counts_people:
        work = f"serves all {load_phrase(plan, advice.agents)}, who finish {rate}"
    if not (to_do := deeds(advice.gains)) and plan.flag_taken_off:
        return f"Take `{plan.flag_taken_off}` off your line: {_servers(plan, advice)} then {work}."
    if not to_do:
        return f"{'Keep your flags:' if plan.searched else 'With your flags,'} {_servers(plan, advice)} {work}."
    if advice.start and advice.start.within_limits is False and advice.meets_limits:
        against = ", within the limits that your flags miss"
    else:
        wider = advice.start and any("--tensor-parallel-size" in gain.flags for gain in advice.gains)
        against = f", {percent(advice.change)} more{' for each GPU' if wider else ''} than with your flags"
    first = f"First take `{plan.flag_taken_off}` off your line. " if plan.flag_taken_off else ""
    return f"{first}{capitalised(joined(to_do))}: {_servers(plan, advice)} then {work}{against}."


def lead(plan: Plan) -> Iterator[str]:
    if not plan.advice:
        return
    best, *others = ranked(plan)
    yield " ".join(_load(plan, best))
    yield " ".join(_count(plan, best))
    yield " ".join(_against_an_api(plan, best))
    if others:
        yield _against_the_second(plan, best, others[0])
    if unfit := [card for card in plan.cards if card not in (advice.card for advice in plan.advice)]:
        yield f"No setting serves this workload on {joined(unfit, 'or')}."
    if largest := next((gain for gain in best.gains_not_taken if gain.verdict == "faster"), None):
        flags = f", {'by ' * bool(largest.flags)}{typed(largest)}" if typed(largest) else ""
        yield f"The largest lever left is worth {signed(largest.change)} {largest.needs}{flags}."


def _why_no_advice(plan: Plan) -> str:
    if plan.status == "interrupted":
        return f"This plan was interrupted after {counted(len(plan.rows), 'row')}, and has no advice yet."
    if any(row.within_limits is False for row in plan.rows):
        return f"No number of replicas keeps {limits_phrase(plan.goals)}: even one person on each misses it."
    if any(row.fits for row in plan.rows):
        return "No setting finishes a task of this workload."
    context = f"the context of {whole(plan.longest_context)} tokens that the longest task needs"
    return f"No setting serves {plan.model} on {joined(plan.cards, 'or')} with {context}."


def _missed(plan: Plan, advice: Advice) -> str:
    where, limits = "this server" if plan.source == "measured" else advice.card, limits_phrase(plan.goals)
    if plan.goals.users:
        return f"No number of replicas on {where} keeps {limits} behind {plan.routing} routing."
    if advice.agents <= plan.replicas:
        return f"Not even one agent on {where} gets {limits}."
    return f"With {counted(advice.agents, 'agent')}, no setting on {where} keeps {limits}. Try fewer `--agents`."


def _servers(plan: Plan, advice: Advice) -> str:
    cards = advice.cards_per_replica or advice.tensor_parallel_size
    one = f"one {advice.card}" if cards == 1 else f"one server of {cards} × {advice.card}"
    return one if plan.replicas == 1 else f"a fleet of {plan.replicas * cards:,} × {advice.card}"


def _fleet(plan: Plan, advice: Advice) -> str | None:
    if not advice.replicas_needed:
        return None
    users, cards = plan.goals.users, advice.replicas_needed * (advice.cards_per_replica or 1)
    who = load_phrase(plan, users) if users else f"{about(plan.goals.demand or plan.rate)} tasks an hour"
    what = counted(advice.replicas_needed, "such server") if plan.source == "measured" else counted(cards, "card")
    cost = "" if advice.cost_per_month is None else f", at about {about(advice.cost_per_month)} a month"
    who = f"With the pauses that the log holds, {who}" if advice.paused_people else who
    return f"{who} need{'s' * (users == 1)} {what}{cost}."


def _load(plan: Plan, advice: Advice) -> Iterator[str]:
    goals, summary = plan.goals, advice.people.fleet if advice.people else plan.summary_of(advice)
    if advice.meets_limits is False:
        yield decision(plan, advice) + (f" {fleet}" if (fleet := _fleet(plan, advice)) else "")
    figures = {**goals.limits, **({"tpot_s": 0} if advice.people else {})}
    times = [(name, p95) for name in figures if summary and (p95 := p95_of(summary, name)) is not None]
    latency = joined([f"{LATENCIES[name]} takes {seconds(p95)}" for name, p95 in times])
    if advice.people:
        yield f"People pause for {seconds(goals.think_time)} between tasks, and at p95 {latency}."
    elif times:
        yield (
            f"Run {counted(advice.agents, 'agent')} at once; at p95 {latency}."
            if plan.source == "simulated"
            else f"At p95 {latency}."
        )
    if advice.meets_limits and times:
        limits = limits_phrase(goals).removesuffix(" at p95")
        yield f"The plan keeps {limits}{'' if goals.has_limits else ', unless you set a limit such as `--max-ttft`'}."


def _count(plan: Plan, advice: Advice) -> Iterator[str]:
    if advice.people_per_replica and not advice.people:
        bound = "at least" if advice.serves_more_people else "about"
        yield f"With the pauses that the log holds, one server takes {bound} {people(advice.people_per_replica)}."
    if advice.paused_people:
        yield f"These flags suit agents that never pause, and `--users {advice.paused_people}` finds those for people."
    if (ends := advice.cards_needed or advice.replicas_range) and ends[0] != ends[1]:
        yield f"Within the error, the count is {span(ends)}."
    if advice.replicas_needed and not advice.people:
        yield f"The count keeps {percent(plan.goals.headroom)} of each server spare."
    if (advice.replicas_needed or plan.replicas) > 1 and plan.source == "simulated":
        yield f"It assumes a balancer that {ROUTINGS[plan.routing]}."
    if advice.people and advice.people.bottleneck:
        yield _BOTTLENECKS[advice.people.bottleneck]


def _against_an_api(plan: Plan, advice: Advice) -> Iterator[str]:
    if advice.api_cost_per_month is None or advice.tasks_per_month is None:
        return
    tasks, api, own = about(advice.tasks_per_month), advice.api_cost_per_month, advice.cost_per_month
    if own is None or advice.card not in plan.goals.card_price:
        yield f"For {tasks} tasks a month the API charges {about(api)}. `--card-price` sets the cards against it."
        return
    choice = "The cards cost less than the API" if own < api else "The API costs less than the cards"
    yield f"{choice}: for {tasks} tasks a month, it charges {about(api)} and they cost {about(own)}."
    most = HOURS_A_MONTH * advice.capacity_per_hour * (advice.replicas_needed or plan.replicas) / plan.replicas
    if (tie := advice.break_even_tasks_per_month) is None:
        yield "Their power alone costs more than its tokens, at any volume."
    else:
        yield f"They tie at {about(tie)} tasks a month{', which is more than these cards can finish' * (tie > most)}."


def _against_the_second(plan: Plan, best: Advice, second: Advice) -> str:
    """The errors of two cards are taken to be independent."""
    if second.meets_limits is False:
        return f"{second.card} misses the limits{' too' * (best.meets_limits is False)}."
    if best.replicas_needed and second.replicas_needed:
        cards = counted(second.replicas_needed * (second.cards_per_replica or 1), "card")
        cost = "" if second.cost_per_month is None else f", at about {about(second.cost_per_month)} a month"
        return f"The runner-up is {second.card}, with {cards}{cost}."
    ratio, measure = _worth(plan, best) / _worth(plan, second), "for the money" if _all_priced(plan) else "on each GPU"
    (low, high), (their_low, their_high) = (_log_errors(advice) for advice in (best, second))
    ends = f"{ratio * exp(-hypot(low, their_high)):.1f} to {ratio * exp(hypot(high, their_low)):.1f}"
    return f"That is {ratio:.2f} times as many tasks {measure} as {second.card} ({ends})."


def _log_errors(advice: Advice) -> tuple[float, float]:
    low, high = advice.capacity_range
    return log(advice.capacity_per_hour / low), log(high / advice.capacity_per_hour)


def _all_priced(plan: Plan) -> bool:
    return all(advice.cost_per_1000_tasks and advice.card in plan.goals.card_price for advice in plan.advice)


def _worth(plan: Plan, advice: Advice) -> float:
    cards = advice.cards_per_replica or advice.tensor_parallel_size
    if all(each.replicas_needed for each in plan.advice):
        spent = advice.cost_per_month if _all_priced(plan) else (advice.replicas_needed or 1) * cards
        return 1 / (spent or 1) + 1e-15 * advice.capacity_per_hour  # of equals, the one with the most to spare
    return 1 / (advice.cost_per_1000_tasks or 1) if _all_priced(plan) else advice.capacity_per_hour / cards
