"""What a run's main process and its workers say to each other, beside records and errors, which travel as they are.

Messages are pickled. They pass only through a socket pair that the worker inherits, or through Ray.
"""

import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path

from loadgen.live.agent import Assignment
from loadgen.live.http.dialect import Dialect
from loadgen.live.settings import Endpoint
from loadgen.live.telemetry.lag import Lag
from loadgen.workload.conversation import Workload
from loadgen.workload.load import Load

READ_BYTES = 2**18
_LENGTH_BYTES = 4
_TASKS_COMPARED = 4


@dataclass
class WorkerSetup:
    """Answered by `Ready`."""

    load: Load = field(repr=False)
    endpoints: Sequence[Endpoint] = field(repr=False)
    keys: Sequence[str | None] = field(repr=False)
    folder: Path  # against which the load's paths are relative
    agents: range
    host: str


@dataclass
class Ready:
    fingerprint: str


@dataclass
class Ping:
    """Answered by `Pong`."""


@dataclass
class Pong:
    perf_time: float


@dataclass
class Fit:
    """The arguments of `as_served`. Answered by `Ready`."""

    agents: int
    context: int | None
    scale: float


@dataclass
class Start:
    """Answered by `Done`, when the queue is empty and the last task has ended."""

    origin: float  # of the run, on the worker's own `perf_counter`
    dialects: Sequence[Dialect] = field(repr=False)
    round_robin: bool


@dataclass
class Close:
    """The window has closed."""


@dataclass
class Done:
    pass


@dataclass
class Want:
    """Answered by `Grant`."""

    agent: int


@dataclass
class Grant:
    agent: int
    assignment: Assignment | None


@dataclass
class News:
    """Sent several times a second, for the watchdogs. Each list has an entry for each replica."""

    in_flight: list[int]
    heard_output: list[bool]
    lag: Lag | None
    waited_s: float  # by its agents so far, for their turns and for the queue's answers


def fingerprint(workload: Workload) -> str:
    """Tells whether another machine made the same tasks from its own copy of loadgen and of the user's files."""
    last = (workload.count or _TASKS_COMPARED) - 1
    sampled = sorted({*range(min(_TASKS_COMPARED, last)), last})
    sizes = [[(s.prompt_tokens, s.output.tokens) for s in workload.shape(task).all_steps] for task in sampled]
    return sha256(repr((version("agent-loadgen"), workload.kind, workload.count, sizes)).encode()).hexdigest()


def encode(message: object) -> bytes:
    data = pickle.dumps(message, protocol=5)
    return len(data).to_bytes(_LENGTH_BYTES) + data


class Decoder:
    """Reads may end at any byte."""

    def __init__(self) -> None:
        self._unread = bytearray()

    def feed(self, data: bytes) -> Iterator[object]:
        unread = self._unread
        unread += data
        while len(unread) >= (end := _LENGTH_BYTES + int.from_bytes(unread[:_LENGTH_BYTES])):
            message = pickle.loads(unread[_LENGTH_BYTES:end])
            del unread[:end]
            yield message
