"""From one server's capacity to the replicas that a demand or a number of people need."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import ceil

from loadgen.core.bracket import Bracket
from loadgen.core.records import Run
from loadgen.core.routings import ROUTINGS, SimulatedRouting
from loadgen.planning.capacity import AMPLE, Capacities, Trial, ladder
from loadgen.planning.costs import cost_per_month
from loadgen.planning.question import LONG_PAUSE_S, Question, usual_pause_s
from loadgen.planning.results import Advice, Bottleneck, FleetOption, PeopleAnswer
from loadgen.planning.rows import choice_of
from loadgen.sim.fleet.routing import MAX_REPLICAS, Deployment

SAMPLE_REPLICAS = 4  # as many show what a balancer does to the cache
SAMPLE_LOAD = 400  # but no more than two, where they would hold more than this
MOST_PEOPLE = 2048  # on one server, where nobody asked for them
CLOSE_ENOUGH = 0.03  # of the count; the luck of one simulation moves it by more


def other_routings(question: Question, capacities: Capacities, advised: Trial) -> Iterator[tuple[Trial, Trial, str]]:
    """A few replicas behind another balancer, the same behind the user's, and what that takes."""
    replicas, own = question.replicas_for(advised) or question.sweep.replicas, question.sweep.routing
    if replicas == 1 or not question.sweep.search:
        return
    routings: list[SimulatedRouting] = [own, "least-loaded", "cache-aware"] if own == "sticky" else [own, "sticky"]
    yours, *others = capacities.each(
        "Trying other balancers", lambda routing: _behind(routing, replicas, capacities, advised), routings
    )
    for routing, trial in zip(routings[1:], others, strict=True):
        if trial and yours:
            yield trial, yours, f"with a balancer that {ROUTINGS[routing]}, which is `--routing {routing}`"


def _behind(routing: SimulatedRouting, replicas: int, capacities: Capacities, advised: Trial) -> Trial | None:
    each = advised.load // advised.candidate.deployment.replicas or 1
    count = min(replicas, SAMPLE_REPLICAS, max(2, SAMPLE_LOAD // each))
    few = replace(advised.candidate, deployment=Deployment(count, routing))
    loads = ladder(2 * count * each, count) if advised.counts_people or not capacities.loads else [count * each]
    return replace(capacities, loads=loads).capacity(few, count * each, "quick")


def add_fleet(
    advice: Advice, question: Question, capacities: Capacities, advised: Trial, others: Sequence[Trial]
) -> None:
    """`others` are the same line with another KV type or number of GPUs."""
    decisive = advised
    if question.goals.users:
        replicas = _add_people(advice, question, capacities, advised, others)
    else:
        decisive = _with_real_pauses(advice, question, capacities, advised) or advised
        if advised.within or not question.goals.has_limits:
            replicas = _with_routing(question, capacities, advised, question.replicas_for(decisive))
        else:
            replicas = None
    if not replicas:
        return
    alone = question.replicas_for(decisive) or 1
    most, fewest = (question.replicas_for(decisive, speed) or 1 for speed in advised.calibration.rate_factors or (1, 1))
    advice.replicas_needed = replicas
    advice.replicas_range = min(replicas, ceil(fewest * replicas / alone)), ceil(most * replicas / alone)
    advice.cards_needed = (
        advice.replicas_range[0] * advised.candidate.cards,
        advice.replicas_range[1] * advised.candidate.cards,
    )


def _with_routing(question: Question, capacities: Capacities, advised: Trial, replicas: int | None) -> int | None:
    """One server does not show what a balancer loses that moves conversations."""
    routing = question.sweep.routing
    if not replicas or replicas == 1 or routing == "sticky" or question.sweep.replicas > 1:
        return replicas
    few = _behind(routing, replicas, capacities, advised)
    return max(replicas, (few and question.replicas_for(few)) or 0)


def _with_real_pauses(advice: Advice, question: Question, capacities: Capacities, advised: Trial) -> Trial | None:
    """Says how many people a server takes. Returns that trial if their idle contexts, not the GPU, set its rate."""
    if not question.sessions.waits_cut or not (pause_s := usual_pause_s(question.traffic.sessions(0))):
        return None
    sessions = question.traffic.sessions(pause_s)
    people = replace(capacities, sessions=sessions, loads=ladder(MOST_PEOPLE))
    task_s = people.wait_a_task_s + 3600 * advised.load / advised.rate
    one = replace(advised.candidate, deployment=Deployment())
    per_hour = advised.rate / advised.candidate.deployment.replicas
    if (served := people.capacity(one, per_hour * task_s / 3600, "quick")) is None or not served.within:
        return None
    advice.people_per_replica, advice.serves_more_people = served.load, served.load == MOST_PEOPLE
    if advice.serves_more_people or (question.replicas_for(served) or 0) <= (question.replicas_for(advised) or 0):
        return None
    advice.paused_people = ceil((question.demand or 0) / served.rate * served.load)
    levers = (*advice.gains, *advice.worth_measuring, *advice.gains_not_taken, *advice.no_gains)
    for gain in filter(None, (advice.start, *levers)):
        gain.cards = None  # which were counted without the pauses
    return served


def _add_people(
    advice: Advice, question: Question, capacities: Capacities, advised: Trial, others: Sequence[Trial]
) -> int | None:
    """One replica's result misses how unevenly a router loads them, so the whole fleet decides."""
    users, guess = question.goals.users or 0, question.replicas_for(advised) or 1

    def whole(replicas: int) -> Trial | None:
        deployment = Deployment(replicas, question.sweep.routing)
        return capacities.trial(replace(advised.candidate, deployment=deployment), users, "sure")

    bracket = Bracket(1, min(users, MAX_REPLICAS), guess, stride=CLOSE_ENOUGH, close_enough=CLOSE_ENOUGH)
    bracket.find(lambda replicas: not ((trial := whole(replicas)) and trial.within))
    if not ((replicas := bracket.beyond) and (fleet := whole(replicas))):
        advice.meets_limits = False
        return None
    options = [
        FleetOption(
            **choice_of(trial.candidate, advice.card, ceil(users / count)),
            replicas=count,
            cards=count * trial.cards,
            cost_per_month=cost_per_month(question.goals, advice.card, count * trial.cards, fleet.rate, trial.summary),
        )
        for trial in others
        if trial.within and trial.candidate != advised.candidate and (count := question.replicas_for(trial))
    ]
    advice.still_rising, advice.people_per_replica = False, ceil(users / replicas)
    advice.people = PeopleAnswer(
        bottleneck=_bottleneck(capacities, advised) if advised.counts_people else None,
        reuse_after_pause=_reuse_after_pause(capacities.run(advised.candidate, ceil(users / replicas), "quick")),
        fleet=fleet.summary,
        options=options,
    )
    return replicas


def _bottleneck(capacities: Capacities, advised: Trial) -> Bottleneck | None:
    """At the lightest load that misses a limit: would more memory meet it? If not, where does the time go?"""
    candidate = advised.candidate
    missed = [trial for trial in capacities.around(candidate, advised.load) if not trial.within]
    load = min((trial.load for trial in missed), default=None)
    if not (load and (roomy := capacities.trial(candidate.with_pool_bytes(AMPLE * candidate.server.pool_bytes), load))):
        return None
    if roomy.within:
        return "kv_memory"
    summary, limit = roomy.summary, capacities.goals.max_ttft
    late = summary.ttft_s and limit and summary.ttft_s.p95 > limit
    mostly_waits = summary.ttft_s and summary.step_s and summary.ttft_s.p50 > summary.step_s.p50 / 2
    return "prefill" if late or mostly_waits else "decode"


def _reuse_after_pause(run: Run) -> float | None:
    """Only history counts: what an ample cache would hold of a prompt, beyond what it holds of every one."""
    steps = [
        (step, step.work.prompt_tokens - step.work.new_tokens) for step in run.steps if step.work and not step.subagent
    ]
    common = min((known for _, known in steps), default=0)
    ended_s: dict[int | None, float] = {}
    history = found = 0
    for step, known in sorted(steps, key=lambda pair: pair[0].start_s):
        if step.start_s - ended_s.get(step.agent, step.start_s) >= LONG_PAUSE_S:
            history += known - common
            found += min(known - common, max(0, (step.cached_tokens or 0) - common))
        ended_s[step.agent] = step.end_s
    return found / history if history else None
