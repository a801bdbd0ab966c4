"""The question of a plan: the model, the cards, the traffic, the limits, the demand and the prices."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import ceil
from pathlib import Path
from statistics import median
from typing import NamedTuple

from loadgen.core.errors import InputError, suggest
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.releases.release import Release
from loadgen.core.vllm.server_settings import SPECULATION_FLAGS, read_settings, speculative_config, with_config_file
from loadgen.core.warnings import Caveat, Kind
from loadgen.planning.candidate import POOL_FLAGS, Candidate
from loadgen.planning.capacity import Capacities, Trial, ladder
from loadgen.planning.memory import Memory
from loadgen.planning.options import Goals, Sweep
from loadgen.planning.speculations import known_acceptance, real_speculation, speculation_names, with_speculation
from loadgen.sim.fleet.routing import Deployment
from loadgen.sim.logged_memory import with_logged_memory
from loadgen.sim.recorded_run import RecordedRun
from loadgen.sim.resolve import resolve_hardware, resolve_model
from loadgen.sim.setup import Setup
from loadgen.sim.sizing.cards import find_card
from loadgen.sim.sizing.model_config import ModelConfig
from loadgen.sim.timing.profile import Hardware
from loadgen.workload.load import Load
from loadgen.workload.long_shapes import coding_context
from loadgen.workload.replay import too_few_tasks
from loadgen.workload.sessions import Sessions
from loadgen.workload.sources import sessions_of

USUAL_AGENTS = (1, 2, 4, 8, 16, 32)
PEOPLE_AT_ONCE = 128  # that a server is ready for from the start
PEOPLES_TTFT_S = 3.0
LONG_PAUSE_S = 10.0  # a wait of this length is a person's, not a tool's
MAX_ROWS = 10_000
MOST_LEFT_OUT = 0.01  # of the tasks, as too long for the context even when summarised


class Card(NamedTuple):
    """A card or a profile of the plan."""

    name: str
    given: str  # as the user typed it
    setup: Setup


class Traffic(NamedTuple):
    load: Load
    recording: RecordedRun | None

    @property
    def name(self) -> str:
        load = self.load
        return str(self.recording.folder if self.recording else load.trace or ("plain" if load.plain else load.tasks))

    @property
    def is_recorded(self) -> bool:
        return bool(self.recording or self.load.trace)

    def sessions(self, think_s: float | None = None) -> Sessions:
        """For agents, or with `think_s` for people, whose pauses are kept whole."""
        if self.load.duration:
            raise InputError("A plan chooses how long to simulate. Leave out `duration`.")
        load = replace(self.load, rate=None, agents=None, users=None, think_time=None)
        like = self.recording.workload(load) if self.recording else None
        return sessions_of(load, like, people=think_s is not None, think_s=think_s or 0)


@dataclass(frozen=True, kw_only=True)
class Question:
    cards: Sequence[Card]
    yours: Sequence[Candidate]  # the user's flags, on each card
    speculations: Sequence[str]
    own_speculation_stays: bool  # it is in the flags that the user gave, which advice never changes
    traffic: Traffic
    sessions: Sessions
    longest_context: int  # with room for the max_tokens that the client sends
    sweep: Sweep
    goals: Goals
    warnings: Sequence[Caveat]

    @property
    def demand(self) -> float | None:
        return self.goals.demand or self.traffic.load.rate

    @property
    def flag_taken_off(self) -> str | None:
        theirs = self.traffic.recording.pool_flag if self.traffic.recording else None
        is_fixed = any(self.cards[0].setup.flags.text(name) for name in POOL_FLAGS)
        return f"--{theirs}" if theirs and not is_fixed else None

    @property
    def is_of_a_fleet(self) -> bool:
        return bool(self.demand or self.goals.users or self.sweep.replicas > 1)

    @property
    def row_loads(self) -> list[int]:
        return sorted(set(self.sweep.agents or (count * self.sweep.replicas for count in USUAL_AGENTS)))

    def capacities(self, memory: Memory) -> Capacities:
        users = self.goals.users
        loads = ladder(2 * users) if users else sorted(set(self.sweep.agents))
        return Capacities(self.sessions, self.goals, memory, loads, self.traffic.load, hurries=self.sweep.search)

    def replicas_for(self, trial: Trial, speed: float = 1.0) -> int | None:
        """For the people or the demand, if the real server is `speed` times as fast."""
        share = speed / trial.candidate.deployment.replicas
        if users := self.goals.users:
            return ceil(users / (share * trial.promised_load)) if trial.counts_people else 1
        return ceil(self.demand / (share * trial.rate * (1 - self.goals.headroom))) if self.demand else None

    def cards_for(self, trial: Trial) -> int | None:
        return (replicas := self.replicas_for(trial)) and replicas * trial.candidate.cards


def ask(
    model: Path | str | None,
    traffic: Traffic,
    cards: Sequence[Path | str],
    profiles: Sequence[Path | str],
    vllm_flags: str | Sequence[str],
    release: Release,
    sweep: Sweep,
    goals: Goals,
) -> Question:
    """Refuses all that can be refused before any work."""
    given = with_config_file(Flags.parse(vllm_flags))
    opened, warnings = _open_cards(model, cards, profiles, given, traffic.recording, release)
    goals = _priced_by_card(goals, opened)
    if goals.users:
        goals = _for_people(goals, sweep, traffic, warnings)
    sessions, first = traffic.sessions(goals.think_time), opened[0].setup
    own = first.draft()
    names = speculation_names(sweep, own)
    lists = (opened, sweep.tensor_parallel, sweep.kv_dtypes, names, sweep.agents or USUAL_AGENTS)
    if (rows := sum(1 for _ in product(*filter(None, lists)))) > MAX_ROWS:
        raise InputError(f"The sweep has {rows:,} rows, and a plan holds at most {MAX_ROWS:,}. Shorten its lists.")
    for dtype in sweep.kv_dtypes:
        first.with_flags(["--kv-cache-dtype", dtype]).draft()
    longest = longest_context(traffic.load, sessions)
    context = _served_context(first, longest, sessions)
    if traffic.recording and (left_out := traffic.recording.tasks_left_out):
        cause = f"{left_out} of the tasks in {traffic.name} did not complete there, and are left out."
        warnings.append(Caveat(Kind.LEFT_OUT, cause))
    flags = first.flags.without(*SPECULATION_FLAGS).override(real_speculation(own))
    draft_keys = speculative_config(flags) or {}
    as_given = Candidate(setup=first, draft_keys=draft_keys)
    template = Candidate(
        setup=first,
        draft_keys=draft_keys,
        deployment=Deployment(sweep.replicas, sweep.routing),
        acceptance=known_acceptance(sweep, names, as_given, traffic.recording, sessions),
        context=context,
        agents=max(sweep.agents or [0]) // sweep.replicas or min(goals.users or USUAL_AGENTS[-1], PEOPLE_AT_ONCE),
    )
    yours = [replace(template, setup=replace(card.setup, flags=flags)) for card in opened]
    only_keys = sweep.speculation and "num_speculative_tokens" not in (speculative_config(first.flags) or {})
    if only_keys or yours[0].speculation not in names:
        yours = [_as_own(with_speculation(each, names[0])) for each in yours]
    if (fixed := [name for name in POOL_FLAGS if flags.text(name)]) and len(names) > 1:
        cause = f"--{fixed[0]} gives every line the same KV cache, which hides the memory that speculation takes."
        warnings.append(Caveat(Kind.ASSUMED, cause))
    never_repeated = list(too_few_tasks(len(sessions.shapes), traffic.load))  # which a plan's windows do
    return Question(
        cards=opened,
        yours=yours,
        speculations=names,
        own_speculation_stays=bool(speculative_config(given)) and not sweep.speculation,
        traffic=traffic,
        sessions=sessions,
        longest_context=longest,
        sweep=sweep,
        goals=goals,
        warnings=[*warnings, *(each for each in sessions.warnings if each not in never_repeated)],
    )


def _as_own(candidate: Candidate) -> Candidate:
    return replace(candidate, setup=replace(candidate.setup, flags=candidate.flags), changes={})


def longest_context(load: Load, sessions: Sessions) -> int:
    """vLLM refuses a request whose prompt and max_tokens together exceed its context."""
    steps = (step for shape in sessions.shapes for step in shape.all_steps)
    needed = max(step.prompt_tokens + max(1, step.output.tokens, step.max_tokens or 0) for step in steps)
    return max(needed, coding_context(load)) if load.tasks == "coding" else needed


def left_out_at(context: int, sessions: Sessions) -> float:
    """The share of the tasks that do not fit, even where their agent summarises its history."""
    try:
        return sessions.plays(0, context, 0).window(None, 1).too_long / len(sessions.shapes)
    except InputError:
        return 1.0


def _served_context(setup: Setup, needed: int, sessions: Sessions) -> int:
    """Too little memory is a candidate's matter, since another card may do."""
    model = setup.draft().model
    stated = model.settings.max_model_len or 0
    limit, whose = (stated, "--max-model-len") if stated > 0 else (model.longest_context, f"the limit of {model.name}")
    if (share := left_out_at(min(limit, needed), sessions)) > MOST_LEFT_OUT:
        longer = "choose a model with a longer context, or extend it with --hf-overrides"
        raise InputError(
            f"The longest task needs a context of {needed:,} tokens, and {whose} is {limit:,}, which is too short for "
            f"{share:.0%} of the tasks even with their history summarised. To plan for them, "
            f"{f'set --max-model-len to {needed} or more' if needed <= model.longest_context else longer}."
        )
    return min(limit, needed)


def usual_pause_s(sessions: Sessions) -> float | None:
    """The median of the waits within tasks that are long enough to be a person's."""
    waits = [step.delay_s for shape in sessions.shapes for step in shape.steps if step.delay_s >= LONG_PAUSE_S]
    return median(waits) if waits else None


def _for_people(goals: Goals, sweep: Sweep, traffic: Traffic, warnings: list[Caveat]) -> Goals:
    """With the pause and the limit that a count of replicas cannot do without."""
    if sweep.agents or sweep.replicas > 1 or traffic.load.rate:
        raise InputError("--users finds the load and the replicas itself. Leave out --agents, --replicas and --rate.")
    if goals.think_time is None:
        if (pause_s := usual_pause_s(traffic.sessions(0))) is None:
            raise InputError("These tasks hold no person's pauses. Give --think-time, the seconds between two tasks.")
        goals = replace(goals, think_time=min(pause_s, 86_400))
        cause = f"Between tasks, people are taken to pause as they do within them, for {pause_s:,.0f} s."
        warnings.append(Caveat(Kind.ASSUMED, cause, "--think-time sets it."))
    return goals if goals.has_limits else replace(goals, max_ttft=PEOPLES_TTFT_S)


def _priced_by_card(goals: Goals, cards: Sequence[Card]) -> Goals:
    prices: dict[str, float] = {}
    for name, price in goals.card_price.items():
        kinds = [card.setup.hardware.card for card in cards]
        named = [
            card.name
            for card, kind in zip(cards, kinds, strict=True)
            if name in (card.name, card.given, kind.name) or kind == find_card(name)
        ]
        if not name and len({kind.name for kind in kinds}) == 1:
            named = [card.name for card in cards]
        if not named:
            cure = suggest(name, (card.name for card in cards))
            raise InputError(f"--card-price takes CARD=PRICE, with a card of this plan, not {name or price}. {cure}")
        prices |= dict.fromkeys(named, price)
    return replace(goals, card_price=prices)


def _open_cards(
    model: Path | str | None,
    cards: Sequence[Path | str],
    profiles: Sequence[Path | str],
    given: Flags,
    like: RecordedRun | None,
    release: Release,
) -> tuple[list[Card], list[Caveat]]:
    """A setup for each card, and what was assumed. Two of one card also go by their files."""
    found = [(resolve_hardware(card, None), str(card)) for card in cards]
    found += [(resolve_hardware(None, profile), str(profile)) for profile in profiles]
    if not found and like and like.card:
        found.append((Hardware(like.card), like.card.name))
    if not found:
        raise InputError("Name the GPUs: give --card, such as rtx-4090 or h100-sxm, or --profile, once for each.")
    distinct = [pair for index, pair in enumerate(found) if pair[0] not in (other for other, _ in found[:index])]
    config, warnings = resolve_model(model, given, like, [hardware for hardware, _ in distinct])
    inherited, extra_bytes = _inherited(like, config, distinct[0][0], release, warnings) if like else (Flags(), None)
    flags, uses = _joined(inherited, given), Counter(hardware.card.name for hardware, _ in distinct)
    read_settings(flags)
    opened = []
    for hardware, typed in distinct:
        name = hardware.card.name
        setup = Setup(config, hardware, flags, release, extra_bytes if like and like.card == hardware.card else None)
        opened.append(Card(name if uses[name] == 1 or typed == name else f"{name} ({typed})", typed, setup))
    return _with_logged_memory(opened), warnings


def _with_logged_memory(cards: list[Card]) -> list[Card]:
    """A log does not name its card, so of several it is taken to be from the one whose estimate is nearest."""
    logged = {}
    for card in cards:
        try:
            logged[card.name] = with_logged_memory(card.setup)
        except InputError:
            if card is cards[-1] and not logged:
                raise
    nearest = min(logged, key=lambda name: abs(logged[name].extra_bytes or 0))
    return [card._replace(setup=logged[nearest]) if card.name == nearest else card for card in cards]


def _inherited(
    like: RecordedRun, model: ModelConfig, fallback: Hardware, release: Release, warnings: list[Caveat]
) -> tuple[Flags, float | None]:
    """A run's flags, and how much more memory than estimated it showed its card to have."""
    setup = like.setup(model, Hardware(like.card) if like.card else fallback, (), release)
    flags = setup.flags
    warnings += like.if_fitted
    if fixed := [name for name in POOL_FLAGS if flags.text(name)]:
        flags = flags.without("gpu-memory-utilization")  # it sized nothing there, so it may be any value
        cause = f"{like.folder} fixed its KV cache by --{fixed[0]}, and the plan gives each card all of its memory."
        warnings.append(Caveat(Kind.ASSUMED, cause, "To keep the size, repeat it among the vLLM flags."))
    return flags.without(*POOL_FLAGS), setup.extra_bytes


def _joined(inherited: Flags, given: Flags) -> Flags:
    if any(name in given for name in SPECULATION_FLAGS):
        inherited = inherited.without(*SPECULATION_FLAGS)
    values, environment = {**inherited.values, **given.values}, {**inherited.environment, **given.environment}
    return replace(given, values=values, environment=environment, model=given.model or inherited.model)
