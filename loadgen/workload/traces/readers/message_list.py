"""A bare list of messages. Each array, or else each file, is one conversation."""

from collections.abc import Iterable, Iterator
from typing import Any

from loadgen.workload.traces.calls import Call
from loadgen.workload.traces.dialects.frameworks import loose_turns
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.readers.transcript import calls_in
from loadgen.workload.traces.records import Record, lists_in


def tells(fields: dict[str, Any]) -> bool:
    return "role" in fields and "content" in fields and "messages" not in fields


def read(records: Iterable[Record], notes: Notes) -> Iterator[Iterator[Call]]:
    for messages in lists_in(records):
        first = next(messages)
        said = [record.fields for record in (first, *messages) if record.fields.get("role") != "exit"]
        yield calls_in(loose_turns(said, first), None, first, notes)
