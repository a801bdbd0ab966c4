"""What a plan found. The fields are the JSON keys, but for `Row.summary`, whose own keys stand in the row."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from loadgen.analysis.estimate import Verdict
from loadgen.analysis.run.summary import Summary
from loadgen.core.accuracy import Calibration, RatesBasis
from loadgen.core.errors import InputError
from loadgen.core.files import read_stored
from loadgen.core.records import Source
from loadgen.core.result import Result
from loadgen.core.vllm.releases.release import UNSTATED
from loadgen.core.warnings import Caveat, read_warning
from loadgen.planning.options import Goals

FORMAT = 1
PLAN_FILE = "plan.json"
AS_SERVED = "as-served"  # in the place of a speculation, for a running server
Bottleneck = Literal["kv_memory", "prefill", "decode"]


class Choice(Struct, kw_only=True):
    """A server under one load."""

    card: str
    speculation: str  # none, mtp-1, ngram-3 and so on
    kv_cache_dtype: str
    tensor_parallel_size: int
    agents: int


class Row(Choice, kw_only=True):
    fits: bool
    reason: str | None = None  # why it does not
    max_model_len: int | None = None
    capacity_per_hour: float | None = None  # while all agents of a fixed pool are busy, whatever --rate
    capacity_interval: tuple[float, float] | None = None  # at 95%, from the luck of its window
    thrashes: bool | None = None
    within_limits: bool | None = None
    change: float | None = None  # in capacity, against no speculation at as many agents
    verdict: Verdict | None = None
    summary: Summary | None = None


class Rival(Choice, kw_only=True):
    """A line at its best load, against a plainer one at its own."""

    flags: list[str] = []  # that the plainer line lacks
    capacity_per_hour: float | None = None
    change: float | None  # in the work of each GPU; None where they do not meet the same needs
    verdict: Verdict | None
    need: Literal["context", "limits", "rate"] | None  # the one that only one of them meets
    better: bool
    why: str | None = None
    acceptance: list[float] | None
    acceptance_basis: RatesBasis | None
    acceptance_known_to: int | None = None  # the depth at which it was given or counted
    acceptance_known_length: float | None = None  # in tokens a step, at that depth
    published_lengths: tuple[float, float] | None = None  # the least and the most, of its method at its depth
    break_even_length: float | None = None  # the tokens a step with which it would tie with no speculation
    acceptance_can_turn: bool | None = None  # False: it would tie at no length; None: not simulated


class Cell(Struct, kw_only=True):
    """MTP against no speculation, on the card with another amount of memory. MTP pays for itself out of the same."""

    kv_cache_tokens: int  # without speculation
    blocks: int
    mtp_kv_cache_tokens: int
    mtp_blocks: int
    baseline_per_hour: float
    mtp_per_hour: float
    change: float
    verdict: Verdict


class Strip(Struct, kw_only=True):
    """The map at one agent count. KV sizes are those without speculation."""

    agents: int
    cells: list[Cell]  # by size. They end where more memory changes nothing
    break_even_kv_tokens: int | None  # from here up, MTP is ahead
    wins_from_kv_tokens: int | None  # and from here up, by more than the simulator's error


class ContextCell(Struct, kw_only=True):
    """MTP against no speculation, on the card's own memory, while each agent holds a context of its own."""

    context: int
    baseline_per_hour: float  # turns, of the workload's mean size
    mtp_per_hour: float
    change: float
    verdict: Verdict
    all_fit: bool  # with MTP, the KV cache holds every agent's context at once


class ContextStrip(Struct, kw_only=True):
    agents: int
    cells: list[ContextCell]  # by context. They end where a server cannot hold one
    break_even_context: int | None  # where MTP first falls behind, having been ahead


class MtpMap(Struct, kw_only=True):
    speculation: str
    max_model_len: int
    kv_cache_tokens: int  # what the card itself has
    sizes: list[int]
    strips: list[Strip]
    by_context: list[ContextStrip] = []


class Gain(Struct, kw_only=True):
    """What a change is worth, with each of the two lines at its own best load."""

    flags: list[str]
    change: float | None  # in each GPU's tasks an hour, or its people with --users. None: it was not simulated
    why: str
    change_range: tuple[float, float] | None = None  # within the simulator's error
    verdict: Verdict | None = None
    needs: str | None = None  # the user's consent or hardware
    drops: list[str] = []  # flags that go
    agents: int | None = None  # these four are with it
    capacity_per_hour: float | None = None
    within_limits: bool | None = None
    cards: int | None = None  # for the demand or the people


class LoadPoint(Struct, kw_only=True):
    """The advised line under one load."""

    agents: int
    capacity_per_hour: float
    p95_s: dict[str, float]  # by a summary's key
    within_limits: bool
    thrashes: bool


class KvPoint(Struct, kw_only=True):
    kv_cache_tokens: int
    tasks_per_hour: float
    cached_fraction: float | None
    thrashes: bool


class KvSweep(Struct, kw_only=True):
    """One line under one load, on a card with more and less memory."""

    agents: int
    kv_cache_tokens: int  # what the card itself has
    points: list[KvPoint]  # by size. They end where more memory changes nothing
    stops_thrashing_at: int | None  # the least size that was tried from which on it does not thrash


class FleetOption(Choice, kw_only=True):
    """One way to serve the people. `agents` is how many of them a replica has."""

    replicas: int
    cards: int
    cost_per_month: float | None


class PeopleAnswer(Struct, kw_only=True):
    bottleneck: Bottleneck | None  # None: one replica serves them all, and no limit was reached
    reuse_after_pause: float | None  # the share of a person's history that is still cached after a long pause
    fleet: Summary  # of all the replicas, simulated together
    options: list[FleetOption]  # the card's others, each by one replica's simulation


class Advice(Choice, kw_only=True):
    capacity_per_hour: float
    capacity_range: tuple[float, float]  # what a real server may reach
    calibration: Calibration | None  # None where it was measured
    too_long_share: float = 0  # of the tasks, which no summary of their history fits into its context
    agents_before_thrashing: int | None = None  # None: the fewest already thrash
    thrashes_at: int | None = None
    agents_within_limits: int | None
    meets_limits: bool | None
    keeps_up: bool | None = None  # with --rate
    still_rising: bool  # more agents than the sweep had may finish more
    speculations: list[Rival] = []  # against none
    variants: list[Rival] = []  # other KV types and GPU counts that were named, against the first that fits
    replicas_needed: int | None = None  # for --users or --demand
    replicas_range: tuple[int, int] | None = None  # within the simulator's error
    cards_needed: tuple[int, int] | None = None  # the same range, in cards
    cards_per_replica: int | None = None
    cost_per_month: float | None = None
    people: PeopleAnswer | None = None
    kwh_per_1000_tasks: float | None = None
    cost_per_1000_tasks: float | None = None  # at full load
    cost_per_1000_at_demand: tuple[float, float] | None = None  # paying for every hour of the cards needed
    tasks_per_month: float | None = None  # that the costs of a month are for
    api_cost_per_month: float | None = None
    break_even_tasks_per_month: float | None = None  # with more, these cards cost less than the API
    people_per_replica: int | None = None  # where the log holds people's pauses
    paused_people: int | None = None  # behind the demand, where their pauses and not the GPU set the count
    serves_more_people: bool = False  # no limit was reached with that many
    summary: Summary | None = None  # of the advised line, which is no row where the search has changed a flag
    command: str | None = None
    flags: list[str] = []  # the command's
    best_flags: list[str] = []  # the same, with those that are only worth measuring
    change: float | None = None  # against the user's own flags at their best load
    start: Gain | None = None  # those flags, where the gains begin
    gains: list[Gain] = []  # each on top of those before
    worth_measuring: list[Gain] = []  # from there on to `best_flags`
    gains_not_taken: list[Gain] = []  # each on top of the advised line, largest first
    no_gains: list[Gain] = []  # the other large levers
    chosen_flags: dict[str, str] = {}  # those that the user left unsaid
    by_agents: list[LoadPoint] = []
    scenario: str | None = None
    check_minutes: float | None = None
    kv_sweep: KvSweep | None = None
    mtp_map: MtpMap | None = None


class Plan(Result, kw_only=True):
    format: int = FORMAT
    source: Source = "simulated"
    status: Literal["finished", "interrupted"]
    folder: str
    vllm_version: str | None = None  # None: a running server did not say
    model: str
    workload: str
    longest_context: int  # of the workload's tasks
    rate: float | None
    replicas: int = 1  # that each row has
    routing: str = "sticky"
    searched: bool = False
    flag_taken_off: str | None = None  # it fixed the KV cache of the --like run, and no line here has it
    goals: Goals
    advice: list[Advice]  # for each card on which something fits
    rows: list[Row]
    warnings: list[Caveat]

    @property
    def cards(self) -> list[str]:
        return list(dict.fromkeys(row.card for row in self.rows))

    def rows_of(self, choice: Choice, speculation: str | None = None) -> list[Row]:
        """Those of one setting, by agents."""
        wanted = (choice.card, speculation or choice.speculation, choice.kv_cache_dtype, choice.tensor_parallel_size)
        return [r for r in self.rows if (r.card, r.speculation, r.kv_cache_dtype, r.tensor_parallel_size) == wanted]

    def summary_of(self, advice: Advice) -> Summary | None:
        rows = (row for row in self.rows_of(advice) if row.agents == advice.agents)
        return advice.summary or next((row.summary for row in rows), None)

    def as_json(self) -> dict[str, Any]:
        content = super().as_json()
        content["rows"] = [_flat(row) for row in content["rows"]]
        return content

    def table(self) -> list[Mapping[str, object]]:
        rows = ((row, row.summary) for row in self.rows if row.summary)
        return [
            {name: getattr(row, name) for name in Choice.__struct_fields__} | its.main_figures() for row, its in rows
        ]


def read_plan(folder: Path | str) -> Plan:
    """Open the folder that `plan` wrote, wherever it has been moved to."""
    path, what = Path(folder, PLAN_FILE), "the plan.json of a loadgen plan"
    content = read_stored(path, dict[str, Any], FORMAT, what)
    try:
        if content.get("source") != "measured":
            content.setdefault("vllm_version", UNSTATED)
        rows = [row | {"summary": row if row["fits"] else None} for row in content["rows"]]
        return msgspec.convert(content | {"rows": rows, "folder": str(folder)}, Plan, dec_hook=read_warning)
    except (msgspec.ValidationError, LookupError, TypeError) as error:
        raise InputError(f"{path} is not {what}: {error}.") from error


def _flat(row: dict[str, Any]) -> dict[str, Any]:
    figures = row.pop("summary") or dict.fromkeys(Summary.__struct_fields__)
    return row | {key: value for key, value in figures.items() if key not in row}
