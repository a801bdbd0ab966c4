"""The formats by their --trace-format names, each with its reader."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from loadgen.core.shape import TaskShape
from loadgen.workload.traces.calls import Call
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.readers import (
    conversations,
    kv_cache_tester,
    mlperf,
    mooncake,
    request_log,
    workload_lines,
)
from loadgen.workload.traces.records import Record

CallReader = Callable[[Iterable[Record], Notes], Iterable[Call]]


class Batches(NamedTuple):
    """Calls in groups, of which none continues another's tasks. Only one group is in memory at a time."""

    read: Callable[[Iterable[Record], Notes], Iterable[Iterable[Call]]]


class Shapes(NamedTuple):
    """Tasks that need no joining, up to a limit."""

    read: Callable[[Iterable[Record], int | None, Notes], Iterable[TaskShape]]


class Format(NamedTuple):
    reader: Batches | Shapes
    family: str | None = None  # of its tasks; by default the format's name


def _by_record(read: CallReader) -> Batches:
    return Batches(lambda records, notes: (read([record], notes) for record in records))


def _as_a_whole(read: CallReader) -> Batches:
    return Batches(lambda records, notes: [read(records, notes)])


FORMATS = {
    "conversations": Format(_by_record(conversations.read)),
    "requests": Format(_as_a_whole(request_log.read)),
    "tau-bench": Format(_by_record(conversations.read_tau_bench)),
    "mlperf": Format(_as_a_whole(mlperf.read)),
    "mooncake": Format(Shapes(mooncake.read)),
    "kv-cache-tester": Format(Batches(kv_cache_tester.read), "agent"),
    "workload": Format(Shapes(workload_lines.read)),
}
