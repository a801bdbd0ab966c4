"""Azure's and BurstGPT's CSV files: a request a row, with its arrival and its lengths."""

from collections.abc import Iterable, Iterator

from msgspec import Struct, field

from loadgen.workload.traces.calls import Call, CallUsage
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.records import Record, Time, Tokens


class _AzureRow(Struct):
    timestamp: float | str = field(name="Timestamp")
    prompt_tokens: Tokens = field(name="ContextTokens")
    output_tokens: Tokens = field(name="GeneratedTokens")


class _BurstRow(Struct):
    timestamp: Time = field(name="Timestamp")
    prompt_tokens: Tokens = field(name="Request tokens")
    output_tokens: Tokens = field(name="Response tokens")
    elapsed_s: Time | None = field(name="Elapsed time", default=None)
    model: str | None = field(name="Model", default=None)
    session: str | int | None = field(name="Session ID", default=None)  # only conversations have one, not API calls


COLUMNS = (*_AzureRow.__struct_encode_fields__, *_BurstRow.__struct_encode_fields__)


def read_azure(records: Iterable[Record], notes: Notes) -> Iterator[Call]:
    notes.add("Azure's traces hold only lengths, so each request is a task of one step that shares nothing.")
    for record in records:
        row = record.read(_AzureRow)
        usage = CallUsage(row.prompt_tokens, row.output_tokens)
        yield Call(where=record.where, usage=usage, start_s=record.seconds(row.timestamp, "TIMESTAMP"))


def read_burstgpt(records: Iterable[Record], notes: Notes) -> Iterator[Call]:
    for record in records:
        row = record.read(_BurstRow)
        yield Call(
            where=record.where,
            usage=CallUsage(row.prompt_tokens, row.output_tokens),
            failed=not row.output_tokens,
            start_s=row.timestamp,
            end_s=None if row.elapsed_s is None else row.timestamp + row.elapsed_s,
            model=row.model,
            conversation=record.name("Session ID"),
        )
