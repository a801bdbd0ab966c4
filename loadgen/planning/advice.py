"""From one card's trials to the setting and agent count to use, the cards that a demand needs, and their cost."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile
from math import ceil, exp

from loadgen.analysis.comparison.noise import simulator_margin
from loadgen.core.accuracy import Calibration
from loadgen.planning.goals import Goals
from loadgen.planning.results import Advice, Rival
from loadgen.planning.serve_command import serve_command
from loadgen.planning.setting import CHOSEN_FLAGS, NO_SPECULATION
from loadgen.planning.table import choice_of
from loadgen.planning.trials import NEEDS, Trial
from loadgen.sim.simulation import Simulation

NEARLY_BEST = 0.97  # more agents only make each task slower, where they add less than this leaves
STILL_RISING = 1.1
DATA_SHEET_WORST = 0.45  # assumed: a real host reaches at least this share of a rate from the data sheet
MOST_TOO_LONG = 0.05  # of the tasks; beyond it, no number of cards meets a demand
JOULES_PER_KWH = 3.6e6


@dataclass(frozen=True)
class Decision:
    """Each trial here is its setting's best."""

    advised: Trial
    sweep: Sequence[Trial]  # the advised setting, by agents
    speculations: Sequence[Trial]  # those that differ from it in nothing else, the plainest first
    variants: Sequence[Trial]

    @property
    def still_rising(self) -> bool:
        *fewer, most = self.sweep
        return self.advised is most and all(most.capacity > STILL_RISING * trial.capacity for trial in fewer)


def decide(settings: Sequence[Sequence[Trial]]) -> Decision:
    """`settings` holds each one's trials by agents, the plainest setting first."""
    bests = [_best_count(trials) for trials in settings]
    groups = [list(group) for _, group in groupby(bests, lambda trial: trial.setting.variant)]
    variants = [_winner(group) for group in groups]
    advised = _winner(variants)
    sweep = next(trials for trials in settings if trials[0].setting is advised.setting)
    speculations = next(group for group in groups if group[0].setting.variant == advised.setting.variant)
    return Decision(advised, sweep, speculations, variants)


def _best_count(trials: Sequence[Trial]) -> Trial:
    standing = max(trial.standing for trial in trials)
    able = [trial for trial in trials if trial.standing == standing]
    if (able[0].strain or 0) > 1:
        return min(able, key=lambda trial: trial.strain or 0)
    calm = [trial for trial in able if not trial.thrashes]
    if calm and not _beats(_fastest(able), _fastest(calm)):
        able = calm
    return next(trial for trial in able if trial.capacity >= NEARLY_BEST * _fastest(able).capacity)


def _winner(trials: Sequence[Trial]) -> Trial:
    """The plainest stands, unless another beats it."""
    better = [trial for trial in trials[1:] if _beats(trial, trials[0])]
    return max(better, key=lambda trial: (trial.standing, trial.per_gpu), default=trials[0])


def _beats(trial: Trial, other: Trial) -> bool:
    if trial.standing != other.standing:
        return trial.standing > other.standing
    return trial.against(other)[1] == "faster"


def _fastest(trials: Sequence[Trial]) -> Trial:
    return max(trials, key=lambda trial: trial.capacity)


def advise(decision: Decision) -> Advice:
    trial, sweep = decision.advised, decision.sweep
    setting, goals, calibration = trial.setting, trial.goals, trial.pool.calibration
    assert calibration
    span = _capacity_range(trial.capacity, calibration)
    calm = list(takewhile(lambda each: not each.thrashes, sweep))
    meets_limits = None if trial.strain is None else trial.strain <= 1
    serves = meets_limits is not False and trial.too_long_share <= MOST_TOO_LONG
    demand = goals.demand or trial.rate
    cards = _cards_needed(demand, span, setting.gpus, goals) if demand and serves else None
    kwh = 1000 * joules / JOULES_PER_KWH if (joules := trial.pool.joules_per_task) else None
    price = goals.card_price.get(setting.site.name)
    power_cost = (kwh or 0) * (goals.kwh_price or 0)
    at_demand = None
    if cards and demand and price is not None:
        at_demand = (1000 * price * cards[0] / demand + power_cost, 1000 * price * cards[1] / demand + power_cost)
    priced = price is not None or (goals.kwh_price is not None and not goals.card_price)  # all cards on one footing
    has_baseline = decision.speculations[0].setting.speculation == NO_SPECULATION
    return Advice(
        **choice_of(setting, trial.agents),
        capacity_per_hour=trial.capacity,
        capacity_range=span,
        calibration=calibration,
        too_long_share=trial.too_long_share,
        agents_before_thrashing=calm[-1].agents if calm else None,
        thrashes_at=sweep[len(calm)].agents if len(calm) < len(sweep) else None,
        agents_within_limits=max((each.agents for each in sweep if 0 < (each.strain or 0) <= 1), default=None),
        meets_limits=meets_limits,
        keeps_up=trial.keeps_up,
        still_rising=decision.still_rising,
        speculations=_rivals(decision.speculations) if has_baseline else [],
        variants=_rivals(decision.variants),
        cards_needed=cards,
        kwh_per_1000_tasks=kwh,
        cost_per_1000_tasks=1000 * (price or 0) / trial.per_gpu + power_cost if priced else None,
        cost_per_1000_at_demand=at_demand,
        command=serve_command(trial.server),
        chosen_flags={
            f"--{name}": str(trial.server.flags.text(name)) for name in CHOSEN_FLAGS if not setting.flags.text(name)
        },
    )


def _capacity_range(per_hour: float, calibration: Calibration) -> tuple[float, float]:
    factor = exp(simulator_margin(calibration))
    return per_hour * (DATA_SHEET_WORST if calibration.status == "data_sheet" else 1 / factor), per_hour * factor


def _cards_needed(demand: float, span: tuple[float, float], gpus: int, goals: Goals) -> tuple[int, int]:
    most, fewest = (gpus * ceil(demand / (per_hour * (1 - goals.headroom))) for per_hour in span)
    return fewest, most


def _rivals(trials: Sequence[Trial]) -> list[Rival]:
    return [_rival(trial, trials[0]) for trial in trials[1:]]


def _rival(trial: Trial, plainest: Trial) -> Rival:
    standings = zip(NEEDS, trial.standing, plainest.standing, strict=True)
    need = next((need for need, ours, theirs in standings if ours != theirs), None)
    change, verdict = (None, None) if need else trial.against(plainest)
    setting = trial.setting
    drafts = Simulation(
        server=trial.server, hardware=setting.site.hardware, agents=trial.agents, acceptance=setting.acceptance
    ).draft_rates
    return Rival(
        **choice_of(setting, trial.agents),
        change=change,
        verdict=verdict,
        need=need,
        better=_beats(trial, plainest),
        acceptance=list(drafts.rates) if drafts else None,
        acceptance_basis=drafts.basis if drafts else None,
    )
