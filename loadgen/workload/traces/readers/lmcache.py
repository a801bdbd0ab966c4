"""LMCache's agentic traces: a call a line, with its whole history, the wait before it and the length of its reply."""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct

from loadgen.workload.traces.calls import Call, CallUsage
from loadgen.workload.traces.dialects import logged_reply, logged_text
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.records import Record, Time, Tokens


class _CallLine(Struct):
    session_id: str | int
    input: list[Any] | str
    output: Any = None
    output_length: Tokens | None = None
    pre_gap: Time | None = None
    timestamp: Any = None


def tells(fields: dict[str, Any]) -> bool:
    return {"session_id", "input"} <= fields.keys() and (
        "pre_gap" in fields or "output_length" in fields or isinstance(fields.get("output"), str)
    )


def read(records: Iterable[Record], notes: Notes) -> Iterator[Call]:
    for record in records:
        line = record.read(_CallLine)
        yield Call(
            where=record.where,
            request=logged_text(record.fields, record),
            reply=logged_reply(line.output, record),
            usage=CallUsage(output_tokens=line.output_length),
            start_s=record.seconds(line.timestamp),
            wait_s=line.pre_gap,
            conversation=record.name("session_id"),
        )
