"""The load to put on a server, real or simulated."""

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from random import Random

from loadgen.core.errors import MAX_SECONDS, InputError, listed, require_range
from loadgen.core.records import HOUR_S
from loadgen.core.settings import Settings, option
from loadgen.workload.suite.families import DEFAULT_SUITE, GROWING, GROWING_CONTEXTS

DEFAULT_AGENTS = 4
MAX_AGENTS = 100_000
MAX_TASKS = 2_000_000
MAX_DEFAULT_TASKS = 100_000
MAX_PLAIN_TOKENS = 10_000_000


@dataclass(frozen=True, kw_only=True)
class Load(Settings):
    tasks: str = option(
        DEFAULT_SUITE,
        "SUITE",
        "Task families, with commas: built-in names, .py files or folders of them. "
        "Or long tasks without text: coding, support.",
    )
    trace: Path | None = option(None, "FILE", "Replay your own traffic: a log, a folder of logs or a run.")
    scripted: bool = option(
        False, None, "Send each task's reference conversation, so that all servers do the same work."
    )
    plain: bool = option(False, None, "The usual benchmark: short, unrelated prompts.")
    prompt_tokens: int = option(64, "N", "The length of each --plain prompt.", within=(1, MAX_PLAIN_TOKENS))
    output_tokens: int = option(200, "N", "The length of each --plain reply.", within=(1, MAX_PLAIN_TOKENS))
    agents: int | None = option(
        None, "N", "How many agents work at once.", shown_default="4; with --rate, as needed", within=(1, MAX_AGENTS)
    )
    users: int | None = option(
        None, "N", "People in place of --agents: their recorded pauses are kept.", within=(1, MAX_AGENTS)
    )
    think_time: float | None = option(
        None, "SECONDS", "A person's mean pause between tasks.", shown_default="0", within=(0, 24 * HOUR_S)
    )
    rate: float | None = option(
        None, "PER_HOUR", "Tasks arrive at random (Poisson), however busy the server is.", within=(0.001, 10**9)
    )
    limit: int | None = option(
        None,
        "TASKS",
        "Play this many tasks, each once from its start.",
        shown_default="enough for the agents",
        within=(1, MAX_TASKS),
    )
    duration: float | None = option(
        None,
        "SECONDS",
        "How long to measure a steady load of sessions, or to start fresh tasks.",
        shown_default="until the rate is known within 3%",
        within=(0.001, MAX_SECONDS),
    )
    max_wait: float | None = option(
        None, "SECONDS", "Cut the waits that a log recorded to this.", shown_default="10", within=(0, MAX_SECONDS)
    )
    tool_delay: float = option(0.0, "SECONDS", "Time added between a task's steps.", within=(0, 24 * HOUR_S))
    max_steps: int = option(20, "N", "A graded task ends unsolved after this many steps.", within=(1, 100_000))
    seed: int = option(0, "N", "Another seed gives other tasks of the same kinds.", within=(-(2**63), 2**63 - 1))
    time_scale: float = option(
        1.0, "FACTOR", "Multiply a trace's waits and arrival times. 0 turns them off.", within=(0, 10_000)
    )
    natural: bool = option(False, None, "Let the model answer a trace at its own length, for real draft acceptance.")
    tokenizer: Path | str | None = option(
        None, "M", "Count text by a tokenizer.json, its folder or a Hugging Face id.", shown_default="an estimate"
    )
    trace_format: str | None = option(
        None, "NAME", "Such as conversations or requests.", shown_default="told by content"
    )
    trace_model: str | None = option(None, "NAME", "Replay only the log's calls to this model.")
    context: int | None = option(
        None,
        "TOKENS",
        "How long a `coding` task may grow, or a graded `codebase` task is made.",
        shown_default="100,000 for coding; about 4,000 for codebase",
        within=(2000, 2_000_000),
    )
    mend: str | None = option(
        None, "CAUSE", "Replay a trace as if these causes from `inspect` were mended, or `all` of them."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "tasks", ",".join(map(str, listed(self.tasks))))
        self._check_combination()

    @property
    def has_people(self) -> bool:
        return bool(self.users) or self.think_time is not None

    def _check_combination(self) -> None:
        if self.users and self.agents:
            raise InputError("--users and --agents each say how many work at once. Give one of them.")
        if self.has_people and (self.limit or self.rate):
            raise InputError("--users are measured in a steady window. Leave out --limit and --rate.")
        if self.rate and not self.limit and self.rate * (self.duration or 0) / HOUR_S > MAX_TASKS:
            raise InputError(f"--rate and --duration give more than {MAX_TASKS:,} tasks. Lower one of them.")
        if self.context and self.tasks != "coding":
            self._check_growing(self.context)
        if self.plain + (self.trace is not None) + (self.tasks != DEFAULT_SUITE) > 1:
            raise InputError("--tasks, --trace and --plain each name a workload. Give one of them.")
        if self.trace is None and (self.natural or self.trace_format or self.trace_model):
            raise InputError(
                "--natural, --trace-format and --trace-model say how to replay a trace. Add --trace, or leave them out."
            )
        if self.trace is None and self.mend:
            raise InputError("--mend takes the causes of cache misses out of a trace. Add --trace, or leave it out.")
        if self.plain and self.scripted:
            raise InputError("--plain has no conversation to script. Leave out --scripted or --plain.")
        if not self.plain and (self.prompt_tokens, self.output_tokens) != (Load.prompt_tokens, Load.output_tokens):
            raise InputError("--prompt-tokens and --output-tokens size plain requests. Add --plain, or leave them out.")

    def _check_growing(self, context: int) -> None:
        if self.plain or self.trace or {DEFAULT_SUITE, GROWING}.isdisjoint(map(str.strip, self.tasks.split(","))):
            raise InputError(
                f"--context says how long a task grows. Add --tasks coding or --tasks {GROWING}, or leave it out."
            )
        require_range(f"--context, for {GROWING},", context, *GROWING_CONTEXTS)

    def task_count(self, default: int) -> int | None:
        """`limit`, or as many as the duration allows (without a rate, None), or else enough for the agents.

        `default` is the workload's own count, for up to 4 agents.
        """
        if self.limit or not self.duration:
            return self.limit or max(default, self._tasks_for_agents())
        return _arrivals_before(self.duration, self.rate, self.seed) if self.rate else None

    def _tasks_for_agents(self) -> int:
        """So many that the start and the tail cost the rate about 2% at most (benchmarks/run_length.py).

        In the tail a busy server speeds up for the agents that are left. Waits do not.
        Plain requests are all of one length, and at a rate the agents are only a cap.
        """
        if self.plain or self.rate or not self.agents or self.agents <= DEFAULT_AGENTS:
            return 0
        count = (self.agents + DEFAULT_AGENTS) * (48 if self.tool_delay else 24)
        if count > MAX_DEFAULT_TASKS:
            raise InputError(
                f"{self.agents:,} agents need {count:,} tasks for a true rate, which would take very long. "
                f"Give --limit {min(count, MAX_TASKS)} to go ahead, or a --duration."
            )
        return count

    def arrival_s(self, number: int) -> float | None:
        """When `rate` makes a task due."""
        return _poisson_arrival_s(number, self.rate, self.seed) if self.rate else None


def _poisson_arrival_s(number: int, per_hour: float, seed: int) -> float:
    """The first task arrives at 0, since a run's rates count from its first request."""
    return round(_in_mean_gaps(seed, 2 ** number.bit_length())[number] * HOUR_S / per_hour, 6)


def _arrivals_before(time_s: float, per_hour: float, seed: int) -> int:
    gaps, count = time_s * per_hour / HOUR_S, 1
    while (times := _in_mean_gaps(seed, count))[-1] < gaps:
        count *= 2
    return bisect_left(times, gaps)


@lru_cache(maxsize=64)
def _in_mean_gaps(seed: int, count: int) -> Sequence[float]:
    """One seed gives one pattern, which a rate only stretches, so runs at two rates are comparable."""
    rng = Random(f"{seed}/arrivals")
    return array("d", accumulate((rng.expovariate(1) for _ in range(count - 1)), initial=0.0))
