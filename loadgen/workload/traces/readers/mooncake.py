"""Mooncake's traces: a request a line, with its arrival and the hashes of its blocks. Nothing names a conversation."""

from collections.abc import Iterable, Iterator
from itertools import islice

from msgspec import Struct

from loadgen.core.shape import Segment, StepShape, TaskShape
from loadgen.workload.traces.blocks import BlockIds, BlockScope
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.records import Record, Time, Tokens
from loadgen.workload.traces.tasks.arrivals import by_arrival
from loadgen.workload.traces.tasks.prefix_tree import PrefixTree

BLOCK_SIZE = 512


class _Line(Struct):
    timestamp: Time  # in milliseconds
    input_length: Tokens
    output_length: Tokens
    hash_ids: BlockIds


def read(records: Iterable[Record], limit: int | None, notes: Notes) -> Iterator[TaskShape]:
    notes.add(
        "A Mooncake trace names no conversations, so each request is a task of one step, and `reuse` is unknown. "
        "Read the cached fraction."
    )
    scope = BlockScope(PrefixTree(notes), BLOCK_SIZE)
    first_ms = None
    for task, (timestamp, step) in enumerate(by_arrival(_steps(islice(records, limit), scope))):
        first_ms = timestamp if first_ms is None else first_ms
        yield TaskShape(task, "mooncake", (step,), arrival_s=(timestamp - first_ms) / 1000)


def _steps(records: Iterable[Record], scope: BlockScope) -> Iterator[tuple[float, str, StepShape]]:
    for place, record in enumerate(records):
        line = record.read(_Line)
        prompt = scope.prompt(line.hash_ids, line.input_length, f"{place}.0", record)
        yield line.timestamp, record.where, StepShape(prompt, Segment(f"{place}.0:out", line.output_length))
