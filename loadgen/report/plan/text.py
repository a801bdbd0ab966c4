"""A plan's answers in sentences, for whichever view shows them."""

import shlex
from collections.abc import Iterator, Sequence

from loadgen.planning.results import Advice, Plan, Row
from loadgen.planning.serve_command import CHECKPOINT
from loadgen.report.plan.phrases import (
    TRUST,
    ending,
    gain,
    listed,
    money,
    setting_label,
    speculation_label,
    variant_label,
)
from loadgen.report.plan.speculation_text import speculation_answer
from loadgen.report.units import counted, number, percent, seconds, whole


def headline(plan: Plan) -> str:
    if not plan.advice and plan.status == "interrupted":
        return f"This plan was interrupted after {counted(len(plan.rows), 'row')}, and has no advice yet."
    if not plan.advice:
        starts = any(row.fits for row in plan.rows)
        return (
            "No setting finishes a task of this workload." if starts else f"{plan.model} fits on none of these cards."
        )
    best = _ranked(plan)[0]
    how = f"{counted(best.agents, 'agent')} and {setting_label(plan, best)}"
    text = f"{best.card} finishes a simulated {number(best.capacity_per_hour)} tasks an hour, with {how}"
    if best.meets_limits is False:
        return f"No setting stays within the limits. At the nearest, {text}."
    if best.too_long_share:
        return f"{text}, but {percent(best.too_long_share)} of the tasks are too long for it."
    return f"{text}."


def subtitle(plan: Plan) -> str:
    arrivals = f"arrivals of {number(plan.rate)} an hour" if plan.rate else None
    workload = "the task suite" if plan.workload == "default" else plan.workload
    parts = ("simulated", plan.model, workload, f"contexts up to {whole(plan.longest_context)} tokens", arrivals)
    return " · ".join(filter(None, parts))


def across_cards(plan: Plan) -> Iterator[str]:
    """Cards are set against each other by their whole ranges, since their errors have nothing in common."""
    ranked = _ranked(plan)
    if len(ranked) > 1:
        best, second = ranked[:2]
        if _ability(best) != _ability(second):
            fault = "holds fewer of the tasks" if second.too_long_share > best.too_long_share else "misses the limits"
            yield f"{second.card} {fault}."
        else:
            ratio = _worth(plan, best) / _worth(plan, second)
            measure = "for the money" if _all_priced(plan) else "an hour on each GPU"
            sure = ratio * best.capacity_range[0] / best.capacity_per_hour
            clear = sure > second.capacity_range[1] / second.capacity_per_hour
            yield (
                f"It finishes {number(ratio)} times as many tasks {measure} as {second.card}"
                f"{'' if clear else ', which is within the error of these figures'}."
            )
    if ranked and (unfit := [card for card in plan.cards if card not in (advice.card for advice in ranked)]):
        yield f"Nothing serves this workload on {listed(unfit, 'or')}."


def _ranked(plan: Plan) -> list[Advice]:
    return sorted(plan.advice, key=lambda advice: (_ability(advice), _worth(plan, advice)), reverse=True)


def _ability(advice: Advice) -> tuple[float, bool]:
    return -advice.too_long_share, advice.meets_limits is not False


def _all_priced(plan: Plan) -> bool:
    return all(advice.cost_per_1000_tasks and advice.card in plan.goals.card_price for advice in plan.advice)


def _worth(plan: Plan, advice: Advice) -> float:
    if _all_priced(plan) and advice.cost_per_1000_tasks:
        return 1 / advice.cost_per_1000_tasks
    return advice.capacity_per_hour / advice.tensor_parallel_size


def answers(plan: Plan, card: str) -> dict[str, str]:
    """By topic."""
    advice = next((advice for advice in plan.advice if advice.card == card), None)
    topics = {"What fits": _fit(plan, [row for row in plan.rows if row.card == card], advice)}
    if advice:
        topics |= {
            "Agents": _agents(plan, advice),
            "Arrivals": _arrivals(plan, advice),
            "Speculation": speculation_answer(plan, advice),
            "Other settings": _variants(plan, advice),
            "Cards": _cards(plan, advice),
            "Cost": _cost(plan, advice),
            "Trust": _trust(advice),
        }
    return {topic: text for topic, sentences in topics.items() if (text := " ".join(sentences))}


def _fit(plan: Plan, rows: Sequence[Row], advice: Advice | None) -> Iterator[str]:
    settings = {setting_label(plan, row): row for row in rows}
    refused: dict[str, list[str]] = {}
    for label, row in settings.items():
        if row.reason:
            refused.setdefault(row.reason, []).append(label)
    if sizes := sorted(row.summary.kv_cache_tokens or 0 for row in settings.values() if row.summary):
        span = whole(sizes[0]) + (f" to {whole(sizes[-1])}" if sizes[-1] > sizes[0] else "")
        count = f"Of {len(settings)} settings, {len(sizes)} would run" if refused else "Every setting fits"
        yield f"{count}, with {span} KV tokens."
    if len(refused) == 1 and not sizes:
        yield next(iter(refused))
    else:
        yield from (f"With {listed(labels, 'or')}: {reason}" for reason, labels in refused.items())
    for label, row in settings.items():
        if row.max_model_len and row.max_model_len < plan.longest_context:
            yield f"With {label} the context is {whole(row.max_model_len)} tokens, which some tasks outgrow."
    if advice and advice.too_long_share:
        yield f"{percent(advice.too_long_share)} of the tasks are too long, and the figures count only the others."
    if sizes and not advice:
        yield f"No task finishes: the longest needs a --max-model-len of {whole(plan.longest_context)}."


def _agents(plan: Plan, advice: Advice) -> Iterator[str]:
    rows, summary = plan.rows_of(advice), plan.row(advice).summary
    rate = f"{number(advice.capacity_per_hour)} tasks an hour"
    times = ""
    if summary and summary.task_s and summary.ttft_s and not plan.rate:
        times = (
            f", with a p95 of {seconds(summary.task_s.p95)} a task and {seconds(summary.ttft_s.p95)} to a first token"
        )
    yield f"Run {counted(advice.agents, 'agent')}: {rate}{times}."
    if advice.thrashes_at is None:
        yield f"The cache still keeps up at {rows[-1].agents}, the most that was tried."
    elif advice.agents_before_thrashing is None:
        yield f"The cache thrashes even at {advice.thrashes_at}, the fewest that was tried."
    else:
        yield f"The cache carries {advice.agents_before_thrashing}, and thrashes at {advice.thrashes_at}."
    if summary and summary.reuse is None:
        yield "These tasks have no history to lose, so only preemptions count as thrashing."
    if advice.still_rising and len(rows) > 1:
        yield "The rate was still rising there, so try more --agents."
    goals = plan.goals
    limits = {"a task": goals.max_task_time, "to a first token": goals.max_ttft}
    wanted = listed([f"{seconds(limit)} {what}" for what, limit in limits.items() if limit])
    if advice.agents_within_limits:
        tried = ", the most that was tried" if advice.agents_within_limits == rows[-1].agents else " at the most"
        yield f"The p95 stays within {wanted} with {counted(advice.agents_within_limits, 'agent')}{tried}."
    elif wanted:
        yield f"No setting keeps the p95 within {wanted}: this one comes nearest."


def _arrivals(plan: Plan, advice: Advice) -> Iterator[str]:
    summary, rate = plan.row(advice).summary, f"{number(plan.rate)} tasks an hour"
    if advice.keeps_up and summary and summary.task_s and summary.wait_s:
        yield (
            f"One server keeps up with {rate}, at {percent((plan.rate or 0) / advice.capacity_per_hour)} of its "
            f"capacity. At p95 a task ends {seconds(summary.task_s.p95)} after it arrives, and waits "
            f"{seconds(summary.wait_s.p95)} for an agent."
        )
        if (plan.rate or 0) > advice.capacity_range[0]:
            yield "The margin is within the simulator's error, so a real server may be overloaded."
    elif advice.keeps_up is False:
        near = (plan.rate or 0) < advice.capacity_per_hour
        cause = "it is too near the capacity" if near else "the queue grows without end"
        yield f"Overloaded: with this setting one server cannot keep up with {rate}, as {cause}."


def _variants(plan: Plan, advice: Advice) -> Iterator[str]:
    for rival in advice.variants:
        label = variant_label(plan, rival)
        each = " on each GPU" if rival.tensor_parallel_size > 1 else ""
        if rival.change is None:
            yield f"With {label}, it {ending(rival)}."
        else:
            doubt = ", which is within the simulator's error" if rival.verdict == "inconclusive" else ""
            drafts = f" with {speculation_label(rival.speculation)}" if rival.acceptance else ""
            speed = f"{gain(rival.change)} tasks an hour{each}"
            yield f"Against the plainest setting, {label}{drafts} gives {speed}{doubt}."
    if advice.kv_cache_dtype.startswith("fp8"):
        yield "An fp8 cache may change the answers, which a simulation cannot see."


def _cards(plan: Plan, advice: Advice) -> Iterator[str]:
    if advice.cards_needed:
        fewest, most = advice.cards_needed
        count = counted(most, "card") if fewest == most else f"{fewest:,} to {most:,} cards"
        yield (
            f"{number(plan.goals.demand or plan.rate)} tasks an hour need {count}, if {percent(plan.goals.headroom)} "
            "of each is kept spare, the load is spread evenly, and each task stays on one server."
        )
    elif advice.meets_limits is False:
        yield "No number of these cards meets the limits."
    elif plan.goals.demand or plan.rate:
        yield "No number of these cards meets the demand, since too many of its tasks are too long."


def _cost(plan: Plan, advice: Advice) -> Iterator[str]:
    text = f"At full load, 1,000 tasks take {money(advice.kwh_per_1000_tasks)} kWh at the GPU"
    if advice.cost_per_1000_tasks is not None:
        parts = {"the card's time": advice.card in plan.goals.card_price, "power": plan.goals.kwh_price is not None}
        text += f", and cost {money(advice.cost_per_1000_tasks)} for {listed([p for p in parts if parts[p]])}"
    yield f"{text}."
    if advice.cost_per_1000_at_demand:
        span = " to ".join(dict.fromkeys(map(money, advice.cost_per_1000_at_demand)))
        yield f"Paying for every hour of the cards that the demand needs, they cost {span}."


def _trust(advice: Advice) -> Iterator[str]:
    calibration = advice.calibration
    span = " to ".join(map(number, advice.capacity_range))
    if calibration.error is not None:
        yield f"Calibrated: on held-out runs, {calibration.profile} missed by at most {calibration.error:.1%}."
        yield f"Expect {span} tasks an hour on a host like that one."
    else:
        status = TRUST[calibration.status].capitalize()
        yield f"{status}, with no measured error. A real server is assumed to reach {span} tasks an hour."


def hints(plan: Plan) -> Iterator[str]:
    """The questions that the plan could not answer, and the flags that ask them."""
    goals = plan.goals
    unasked = {
        "--max-task-time or --max-ttft limits the p95": not (goals.max_task_time or goals.max_ttft),
        "--demand gives the cards needed": not (goals.demand or plan.rate),
        "--card-price and --kwh-price give the cost": not goals.card_price and goals.kwh_price is None,
    }
    if plan.advice and any(unasked.values()):
        yield "To ask more: " + "; ".join(hint for hint in unasked if unasked[hint]) + "."


def command_note(plan: Plan, advice: Advice) -> str:
    sentences = []
    if chosen := [f"{flag} {value}" for flag, value in advice.chosen_flags.items()]:
        sentences.append(f"The plan chose {listed(chosen)} to suit the workload and the card.")
    if CHECKPOINT in advice.command:
        sentences.append(f"Set MODEL to your checkpoint of {plan.model}.")
    return " ".join(sentences)


def check_command(advice: Advice) -> str:
    model = f" --model {CHECKPOINT}" if CHECKPOINT in advice.command else ""
    return f"loadgen study {shlex.quote(advice.scenario or '')}{model}"
