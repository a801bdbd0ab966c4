"""What a run leaves behind. The live agents and the simulator write the same records.

Times are seconds from the start of the load. `None` always means "not known".
"""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Protocol, TypeVar

from msgspec import Meta, Struct, field

from loadgen.core.accuracy import Calibration
from loadgen.core.shape import Role, TaskShape
from loadgen.core.vllm.releases.versions import is_version, release_name
from loadgen.core.warnings import Caveat, Parts

FORMAT = 1
HOUR_S = 3600

Amount = TypeVar("Amount", int, float)

Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(ge=0)]
Share = Annotated[float, Meta(ge=0, le=1)]

Source = Literal["measured", "simulated"]
Status = Literal["running", "finished", "interrupted", "failed"]
Outcome = Literal["completed", "errored", "too_long", "unfinished"]

FITTED = "fitted"  # the `workload` of a diagnosis, whose sessions are fitted to metrics, and of simulations of it
CAPTURED = "captured"  # the `workload` of a run that `loadgen capture` recorded
TOO_LONG = "too_long"  # the one `error_kind` that is no fault of the server or the network
UNPARSED_CALL = "unparsed_call"  # the `reason` of a task whose model wrote a tool call that the server did not parse


class Work(Struct, frozen=True, array_like=True, gc=False):
    """A step as the workload planned it, whatever the server made of it."""

    wait_s: float  # after it
    new_tokens: int  # of the prompt: those that an ample cache would not hold
    prompt_tokens: int
    output_tokens: int

    @property
    def amounts(self) -> tuple[float, ...]:
        """All that time may be proportional to: the wait, five amounts of the prefill, and two of the decoding."""
        new, prompt, output = self.new_tokens, self.prompt_tokens, self.output_tokens
        return self.wait_s, 1, new, new * prompt, prompt, prompt * prompt, output, output * prompt


NOMINAL_SECONDS = (1, 0.02, 1e-4, 0, 0, 0, 0.02, 0)  # for each of those amounts, on no server in particular


class Window(Struct, kw_only=True):
    """The measured part of a steady load. Its run's workload.jsonl holds the sessions that were drawn from."""

    start_s: Seconds | None = None  # None: the warm-up never ended
    end_s: Seconds | None = None
    mean_task: list[float]  # the `amounts` of its steps' work, summed
    too_long: Count = 0  # sessions left out, since no summary makes them fit the context
    compacted_for: Positive | None = None  # the context, where a session outgrew it
    follow_ups: Positive | None = None  # the context within which a person's next task continues the conversation
    spells: Share = 0  # the margin that spells of thrashing add to a short window, where the cache is about full
    counters: dict[str, float] | None = None  # how far they moved in the window


class StepRecord(Struct, kw_only=True, omit_defaults=True):
    """One request."""

    task: Count
    subagent: Count = 0  # 0 is the task's own conversation; see `conversations`
    step: Count  # within its conversation
    start_s: Seconds
    ttft_s: Seconds | None = None
    latency_s: Seconds
    prompt_tokens: Count | None = None
    output_tokens: Count | None = None
    cached_tokens: Count | None = None
    agent: Count | None = None
    replica: Count | None = None
    shared_tokens: Count | None = None  # with the previous prompt, where the workload cut or rewrote it
    forced_tokens: Count | None = None
    chunks: Count | None = None  # stream events that carried output
    tool_calls: Count = 0
    bad_tool_calls: Count = 0
    new_connection: bool = False
    finish_reason: str | None = None
    error: str | None = None
    error_kind: str | None = None
    role: Role | None = None
    work: Work | None = None  # in a steady load

    @property
    def end_s(self) -> float:
        return self.start_s + self.latency_s

    @property
    def failed(self) -> bool:
        return self.error is not None

    @property
    def place(self) -> tuple[int, int, int]:
        """No other step of a run has the same."""
        return self.task, self.subagent, self.step

    @property
    def overcounted(self) -> bool:
        """Its reply claimed more cached tokens than the prompt has, so that count means something else."""
        return self.prompt_tokens is not None and (self.cached_tokens or 0) > self.prompt_tokens

    @property
    def credible_cached_tokens(self) -> int | None:
        return None if self.overcounted else self.cached_tokens


class TaskRecord(Struct, kw_only=True, omit_defaults=True):
    task: Count
    family: str | int | None = None
    agent: Count | None = None
    arrival_s: Seconds  # when it was due; a fixed pool of agents starts each task at once
    end_s: Seconds
    outcome: Outcome
    solved: bool | None = None
    reason: str | None = None  # answered, step_limit, output_limit, unparsed_call, or an error's kind
    failure: str | None = None  # why an answer was graded wrong
    call_form: str | None = None  # of an unparsed call


class Transcript(Struct, frozen=True):
    """A failed conversation of the built-in suite, to be read. No other text is ever stored."""

    name: str
    text: str


class Sample(Struct, kw_only=True, omit_defaults=True):
    """The server's gauges and the card's power at one moment. `preemptions` and `joules` count from the start."""

    time_s: float
    kv_usage: float | None = None
    running: float | None = None
    waiting: float | None = None
    preemptions: float | None = None
    watts: float | None = None
    joules: float | None = None


class MemoryUse(Struct, kw_only=True):
    """Where one card's memory goes, in GiB. The other amounts add up to the first."""

    card_gib: float
    unclaimed_gib: float  # what --gpu-memory-utilization, or a stated cache size, leaves free
    weights_gib: float
    overhead_gib: float  # activations, CUDA graphs and workspaces
    kv_cache_gib: float
    kv_cache_basis: Literal["estimated", "stated", "measured"]


class ServerInfo(Struct, kw_only=True):
    model: str | None = None
    version: str | None = None
    owned_by: str | None = None  # as its model list says: vllm, sglang, or a gateway's word
    args: list[str] | None = None  # `vllm serve` flags, secrets masked
    block_size: Positive | None = None
    blocks: Count | None = None
    kv_cache_tokens: Count | None = None  # summed over engines
    max_model_len: Positive | None = None
    engines: Positive = 1
    cache_config: dict[str, str] = {}  # the labels of vllm:cache_config_info
    memory: MemoryUse | None = None  # these four are of a simulated server
    attention_backend: str | None = None
    flash_attn_version: int | None = None
    cuda_graphs: str | None = None

    @property
    def vllm_version(self) -> str | None:
        """Such as 0.36. Another kind of server may answer /version with a number of its own."""
        is_vllm = self.cache_config or self.owned_by in (None, "vllm")
        return release_name(self.version) if is_vllm and is_version(self.version) else None


class Replica(Struct, kw_only=True):
    url: str  # secrets masked
    server: ServerInfo


class SolveRate(Struct, kw_only=True):
    """The share of completed tasks taken to be solved, where no model answered them."""

    value: Share
    basis: Literal["assumed", "carried_over"]


class RunInfo(Struct, kw_only=True):
    """run.json."""

    format: int = FORMAT
    source: Source
    status: Status = "finished"
    stop_reason: str | None = None
    started_at: str | None = None
    agents: Positive
    seed: int | None = None
    workload: str | None = None  # graded, scripted, plain, trace or natural
    api: str | None = None  # through which a live run called: chat, messages, responses, or completions for token ids
    card: str | None = None
    wall_s: Seconds | None = None
    window: Window | None = None  # `wall_s` and `joules` are then those of the window
    waits_cut: Count = 0
    joules: Annotated[float, Meta(ge=0)] | None = None
    energy_source: str | None = None
    why_no_energy: str | None = None
    server: ServerInfo = field(default_factory=ServerInfo)
    replicas: list[Replica] = []  # where the run had several; `server` then holds their sums
    counters: dict[str, float] | None = None  # how far each moved, summed over engines; absent ones did not move
    missing_counters: list[str] = []  # those that the server does not export
    loop_lag_s: Seconds | None = None  # the client's own, at the 99th percentile
    median_loop_lag_s: Seconds | None = None
    client_wait_fraction: Share | None = None  # of the agents' time, where their waits for the client were noticeable
    calibration: Calibration | None = None
    step_time: dict[str, float] | None = None  # simulated: the share of the steps' time in each kind of work
    solve_rate: SolveRate | None = None
    settings: dict[str, Any] = {}
    warnings: list[Caveat] = []
    warning_parts: list[Parts] = []  # only in the file, where `warnings` holds their text alone

    @property
    def is_captured(self) -> bool:
        """A simulation that replays a capture has its workload, but no URL."""
        return self.workload == CAPTURED and "url" in self.settings

    @property
    def is_diagnosis(self) -> bool:
        return self.workload == FITTED and self.source == "measured"

    @property
    def has_people(self) -> bool:
        return bool(self.settings.get("users")) or self.settings.get("think_time") is not None


class Run(Struct, kw_only=True):
    """A whole run in memory. It is also a `RecordSink`."""

    info: RunInfo
    steps: list[StepRecord] = []
    tasks: list[TaskRecord] = []
    samples: list[Sample] = []
    workload: list[TaskShape] = []

    def add(self, record: "Record") -> None:
        match record:
            case StepRecord():
                self.steps.append(record)
            case TaskRecord():
                self.tasks.append(record)
            case Sample():
                self.samples.append(record)
            case TaskShape():
                self.workload.append(record)


Record = StepRecord | TaskRecord | Sample | TaskShape | Transcript


class RecordSink(Protocol):
    def add(self, record: Record) -> None: ...


def known_sum(amounts: Iterable[Amount | None]) -> Amount | None:
    """A sum with a hole in it is unknown, not smaller."""
    values = list(amounts)
    return None if not values or None in values else sum(filter(None, values))
