"""What the advice costs, and what an API would charge for the same tokens."""

from collections.abc import Sequence

from loadgen.analysis.run.summary import Summary
from loadgen.core.shape import TaskShape
from loadgen.planning.options import HOURS_A_MONTH, Goals
from loadgen.planning.question import Question
from loadgen.planning.results import Advice

JOULES_PER_KWH = 3.6e6


def add_costs(advice: Advice, question: Question) -> None:
    """Without a demand, a month is that of the simulated servers at full load."""
    goals, summary, cards_each = question.goals, advice.summary, advice.cards_per_replica or 1
    assert summary
    price, power = goals.card_price.get(advice.card), _power_per_task(goals, summary)
    simulated_cards = cards_each * question.sweep.replicas
    advice.kwh_per_1000_tasks = summary.joules_per_task and 1000 * summary.joules_per_task / JOULES_PER_KWH
    if _is_priced(goals, advice.card):
        advice.cost_per_1000_tasks = 1000 * ((price or 0) * simulated_cards / advice.capacity_per_hour + power)
    if advice.replicas_needed:
        cards = advice.replicas_needed * cards_each
        per_hour = advice.people.fleet.rate.value if advice.people else question.demand or 0
    elif goals.api_price and not (question.demand or goals.users):
        cards, per_hour = simulated_cards, advice.capacity_per_hour
    else:
        return
    advice.tasks_per_month = tasks = per_hour * goals.busy_hours
    advice.cost_per_month = cost_per_month(goals, advice.card, cards, per_hour, summary)
    if price is not None and advice.cards_needed:
        fewest, most = (1000 * (HOURS_A_MONTH * price * count / tasks + power) for count in advice.cards_needed)
        advice.cost_per_1000_at_demand = fewest, most
    if goals.api_price:
        tokens = billed_tokens(question.sessions.shapes)
        per_task = sum(count * each for count, each in zip(tokens, goals.api_price, strict=True)) / 10**6
        advice.api_cost_per_month = tasks * per_task
        if price is not None and per_task > power:
            advice.break_even_tasks_per_month = HOURS_A_MONTH * price * cards / (per_task - power)


def cost_per_month(goals: Goals, card: str, cards: int, tasks_per_hour: float, summary: Summary) -> float | None:
    """Every hour of the cards is paid for, and the power while they are busy."""
    power = goals.busy_hours * tasks_per_hour * _power_per_task(goals, summary)
    return HOURS_A_MONTH * cards * goals.card_price.get(card, 0) + power if _is_priced(goals, card) else None


def billed_tokens(shapes: Sequence[TaskShape]) -> tuple[float, float, float]:
    """The fresh, cached and output tokens of a mean task, for an API that keeps every prompt that it has read."""
    read: dict[int, int] = {}  # for a text in its place: how much of it
    prompts = cached = output = 0
    for step in (step for shape in shapes for step in shape.all_steps):
        place = 0
        for name, tokens in step.prompt:
            known = read.get(place := hash((place, name)), 0)
            read[place] = max(known, tokens)
            place = hash((place, tokens))
            prompts, cached = prompts + tokens, cached + min(known, tokens)
        output += step.output.tokens
    return (prompts - cached) / len(shapes), cached / len(shapes), output / len(shapes)


def _power_per_task(goals: Goals, summary: Summary) -> float:
    return (summary.joules_per_task or 0) / JOULES_PER_KWH * (goals.kwh_price or 0)


def _is_priced(goals: Goals, card: str) -> bool:
    """Power alone counts only where no card has a price, so that all stand on one footing."""
    return card in goals.card_price or (goals.kwh_price is not None and not goals.card_price)
