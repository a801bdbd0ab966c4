"""The summary of a run. Its fields are the JSON keys; `None` is a figure that was not measured."""

from typing import Literal

from msgspec import Struct

from loadgen.analysis.estimate import Estimate
from loadgen.analysis.run.reuse import Reuse
from loadgen.core.accuracy import Calibration
from loadgen.core.records import MemoryUse, Source
from loadgen.core.result import Result
from loadgen.core.warnings import Caveat

Status = Literal["finished", "interrupted", "failed", "incomplete"]
LATENCIES = {  # those on which a plan sets limits, by a summary's key
    "later_ttft_s": "a later step's first token",
    "ttft_s": "the first token",
    "tpot_s": "each token",
    "task_s": "a task",
}


class Percentiles(Struct, frozen=True):
    p50: float
    p95: float
    p99: float


class Gauge(Struct, frozen=True):
    mean: float
    peak: float


class ReplicaLoad(Struct, frozen=True, kw_only=True):
    """One replica's part of a run."""

    url: str | None
    steps: int
    requests_at_once: float | None  # running or waiting, on average
    prompt_tokens: int | None
    output_tokens: int | None
    cached_fraction: float | None
    reuse: Reuse | None


class FamilyResult(Struct, frozen=True, kw_only=True):
    """One family's graded tasks."""

    family: str
    tasks: int  # that ended, in whatever way
    solved: int
    failures: dict[str, int]  # the others by cause, commonest first


class Requirement(Struct, kw_only=True):
    """The outcome of one --require."""

    rule: str
    value: bool | int | float | None  # what the limit was held against: the figure, or its ratio to the baseline's
    passed: bool
    figure: bool | int | float | None = None
    baseline: bool | int | float | None = None
    arm: str | None = None
    reason: str | None = None  # why it could not be judged


class Summary(Result, kw_only=True):
    source: Source
    status: Status
    partial: bool
    other_traffic: bool = False  # the server also worked for someone else
    captured: bool = False  # by `loadgen capture`: the traffic was the user's own
    folder: str | None = None
    workload: str | None
    api: str | None = None
    vllm_version: str | None = None
    model: str | None
    card: str | None
    agents: int
    people: bool = False  # the agents work for people, whose pauses are real
    replicas: int = 1
    routing: str | None = None
    calibration: Calibration | None

    tasks: int | float  # in a window: the work done, in tasks of the average size
    solved: int | None
    solved_basis: Literal["graded", "assumed", "carried_over"] | None
    errored: int
    too_long: int
    unfinished: int
    endings: dict[str, int]
    errors: dict[str, int]
    by_family: list[FamilyResult] = []

    steps: int
    subagents: int = 0
    compactions: int = 0
    waits_cut: int = 0  # of those in the log
    prompt_tokens: int | None
    output_tokens: int | None
    cached_tokens: int | None
    tool_calls: int
    bad_tool_calls: int
    reconnects: int

    wall_s: float | None
    warm_up_s: float | None = None  # before a window
    tasks_per_hour: float | None
    tasks_per_hour_interval: tuple[float, float] | None = None  # a window's, at 95%
    tasks_per_hour_range: tuple[float, float] | None = None  # simulated: what a real server may reach
    solved_per_hour: float | None
    steady_s: float | None
    steady_tasks_per_hour: float | None
    output_tokens_per_s: float | None
    decode_tokens_per_s: float | None
    ttft_s: Percentiles | None
    first_ttft_s: Percentiles | None = None  # of each conversation's first step, which has no history to find cached
    later_ttft_s: Percentiles | None = None
    tpot_s: Percentiles | None = None
    step_s: Percentiles | None
    task_s: Percentiles | None

    # Only where tasks arrive by the clock.
    offered_per_hour: float | None = None
    wait_s: Percentiles | None = None
    tasks_under_way: Gauge | None = None
    overloaded: bool | None = None

    cached_fraction: float | None
    host_cached_fraction: float | None = None  # the part of it that was loaded from host memory
    rewritten_fraction: float | None = None  # of the steps' history: the workload changed it, so no cache could help
    reuse: Reuse | None
    only_block_missed: float | None = None  # the part of `reuse.none` that had just one block to reuse
    reusable_tokens: int | None
    reused_tokens: int | None
    prefix_cache_hit_rate: float | None
    kv_cache_tokens: int | None
    block_size: int | None
    match_unit: int | None = None  # the tokens in which hits come, and so the "block" of `reuse`
    memory: MemoryUse | None = None
    attention_backend: str | None = None  # simulated, as --attention-backend names it
    flash_attn_version: int | None = None
    cuda_graphs: str | None = None  # the cudagraph_mode that the backend allows
    step_time: dict[str, float] | None = None
    kv_usage: Gauge | None
    running: Gauge | None
    waiting: Gauge | None
    preemptions: int | None

    by_replica: list[ReplicaLoad] = []
    replica_switch_fraction: float | None = None  # of later steps: they went to another replica than the step before

    acceptance_rate: float | None
    acceptance_by_position: list[float] | None
    mean_acceptance_length: float | None

    joules: float | None
    mean_watts: float | None
    joules_per_task: float | None
    joules_per_solved_task: float | None
    energy_source: str | None

    loop_lag_s: float | None
    requirements: list[Requirement] = []
    warnings: list[Caveat] = []

    @property
    def rate(self) -> Estimate:
        """Tasks an hour, with the luck of its window."""
        interval = self.tasks_per_hour_interval
        return Estimate(self.tasks_per_hour or 0, interval, "batch_means" if interval else None)

    def main_figures(self) -> dict[str, object]:
        """For a table that has a row for each run."""
        names = ("source", "kv_cache_tokens", "tasks_per_hour", "solved_per_hour", "cached_fraction", "joules_per_task")
        return {name: getattr(self, name) for name in names}


class Probe(Result, kw_only=True):
    folder: str
    runs: dict[str, Summary]
    warnings: list[Caveat]


def p95_of(summary: Summary, figure: str) -> float | None:
    """Requests that stand alone have no later step, so their only one counts as that."""
    times: Percentiles | None = getattr(summary, figure) or (summary.ttft_s if figure == "later_ttft_s" else None)
    return times.p95 if times else None
