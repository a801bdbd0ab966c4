"""The load to put on a server, real or simulated."""

from dataclasses import dataclass
from pathlib import Path

from loadgen.core.errors import InputError, require_range
from loadgen.workload.arrivals import HOUR_S, arrivals_before, poisson_arrival_s
from loadgen.workload.suite.families import DEFAULT_SUITE

DEFAULT_AGENTS = 4
MAX_AGENTS = 100_000
MAX_ARRIVALS = 2_000_000
MAX_PLAIN_TOKENS = 10_000_000


@dataclass(frozen=True, kw_only=True)
class Load:
    """Each field is the command-line flag of the same name."""

    tasks: str = DEFAULT_SUITE
    trace: Path | None = None
    scripted: bool = False
    plain: bool = False
    prompt_tokens: int = 64
    output_tokens: int = 200
    agents: int | None = None  # None: 4, or where tasks arrive by the clock, enough that none waits for an agent
    rate: float | None = None
    limit: int | None = None
    duration: float | None = None
    tool_delay: float = 0.0
    max_steps: int = 20
    seed: int = 0
    time_scale: float = 1.0
    natural: bool = False
    tokenizer: Path | str | None = None
    trace_format: str | None = None

    def __post_init__(self) -> None:
        require_range("--agents", self.agents, 1, MAX_AGENTS)
        require_range("--rate", self.rate, 0.001)
        require_range("--limit", self.limit, 1)
        require_range("--duration", self.duration, 0.001)
        require_range("--tool-delay", self.tool_delay, 0)
        require_range("--time-scale", self.time_scale, 0)
        require_range("--max-steps", self.max_steps, 1)
        require_range("--prompt-tokens", self.prompt_tokens, 1, MAX_PLAIN_TOKENS)
        require_range("--output-tokens", self.output_tokens, 1, MAX_PLAIN_TOKENS)
        if self.rate and not self.limit and self.rate * (self.duration or 0) / HOUR_S > MAX_ARRIVALS:
            raise InputError(f"--rate and --duration give more than {MAX_ARRIVALS:,} tasks. Lower one of them.")
        if self.plain + (self.trace is not None) + (self.tasks != DEFAULT_SUITE) > 1:
            raise InputError("--tasks, --trace and --plain each name a workload. Give one of them.")
        if self.trace is None and (self.natural or self.trace_format):
            raise InputError("--natural and --trace-format say how to replay a trace. Add --trace, or leave them out.")
        if self.plain and self.scripted:
            raise InputError("--plain has no conversation to script. Leave out --scripted or --plain.")
        if not self.plain and (self.prompt_tokens, self.output_tokens) != (Load.prompt_tokens, Load.output_tokens):
            raise InputError("--prompt-tokens and --output-tokens size plain requests. Add --plain, or leave them out.")

    def task_count(self, default: int) -> int | None:
        """`limit`, or as many as the duration allows (without a rate, None), or else the workload's own count."""
        if self.limit or not self.duration:
            return self.limit or default
        return arrivals_before(self.duration, self.rate, self.seed) if self.rate else None

    def arrival_s(self, number: int) -> float | None:
        """When `rate` makes a task due."""
        return poisson_arrival_s(number, self.rate, self.seed) if self.rate else None
