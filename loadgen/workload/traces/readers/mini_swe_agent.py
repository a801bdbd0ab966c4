"""mini-swe-agent's trajectories: chat messages, each stamped when it was made, and each reply with its response."""

from collections.abc import Iterable, Iterator
from typing import Any

from loadgen.workload.traces.calls import Call
from loadgen.workload.traces.dialects.frameworks import loose_turns
from loadgen.workload.traces.dialects.usage import usage_of
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.readers.transcript import NO_REPLY, Transcript
from loadgen.workload.traces.records import Record, found


def tells(fields: dict[str, Any]) -> bool:
    return str(fields.get("trajectory_format")).startswith("mini-swe") or bool(found(fields, "info.mini_version"))


def read(records: Iterable[Record], notes: Notes) -> Iterator[Call]:
    for record in records:
        transcript, asked_s = Transcript(None, record, notes), None
        for message in record.read(list[dict[str, Any]], record.fields.get("messages") or []):
            if message.get("role") == "exit":
                continue
            made_s = record.seconds(found(message, "extra.timestamp", "timestamp"))
            usage = usage_of(found(message, "extra.response.usage", "usage"), record)
            items = message["output"] if message.get("object") == "response" and "output" in message else [message]
            for turn in loose_turns(items, record):
                yield from transcript.add(turn, record, usage=usage, start_s=asked_s, end_s=made_s)
            asked_s = made_s
        notes.add(NO_REPLY, record.where, times=not transcript.replies)
