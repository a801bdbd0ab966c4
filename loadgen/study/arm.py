"""An arm, which is one server setting under one load, and what a study asks of whatever measures it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from loadgen.core.vllm.flags import Flags
from loadgen.study.folder import LaunchRecord
from loadgen.study.results import Role
from loadgen.workload.load import Load


@dataclass(frozen=True, kw_only=True)
class Arm:
    name: str
    label: str
    role: Role
    flags: Flags | None  # None: a server that is already up, of which nothing was said
    load: Load
    url: str | None = None
    baseline: str | None = None
    acceptance: tuple[float, ...] = ()  # for the simulator
    most_kv_tokens: int | None = None  # a control's KV size is the largest that does not exceed this


class Job(NamedTuple):
    """One launch of one arm."""

    arm: Arm
    number: int
    folder: Path


class Bench(Protocol):
    def check(self, arms: Sequence[Arm]) -> None:
        """Raise whatever would stop every arm, before any starts."""

    def settings(self, arm: Arm) -> dict[str, Any]:
        """What decides the arm's result, beside its flags and load."""

    def measure(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, LaunchRecord]]:
        """Fill each job's folder, and yield how it went."""
