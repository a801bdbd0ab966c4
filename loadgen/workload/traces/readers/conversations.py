"""Whole conversations as chat messages: under `messages`, under tau-bench's `traj`, or as a bare list."""

from collections.abc import Iterable, Iterator

from msgspec import Struct, field

from loadgen.workload.apis.replies import ChatMessage
from loadgen.workload.traces.calls import Call
from loadgen.workload.traces.chat_format import Tools
from loadgen.workload.traces.dialects.bodies import turns_of
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.readers.transcript import calls_in
from loadgen.workload.traces.records import Record


class _Chat(Struct, kw_only=True):
    messages: list[ChatMessage]
    system: object = None  # where Anthropic's format keeps it
    tools: Tools = None
    functions: Tools = None  # the form before `tools`


class _TauTrajectory(_Chat, kw_only=True):
    """A `task_id` recurs in each trial, so it is unused."""

    messages: list[ChatMessage] = field(name="traj")


def read(records: Iterable[Record], notes: Notes, kind: type[_Chat] = _Chat) -> Iterator[Call]:
    for record in records:
        chat = record.read(kind)
        own_system = chat.system and not any(message.role == "system" for message in chat.messages[:1])
        messages = [ChatMessage("system", chat.system), *chat.messages] if own_system else chat.messages
        yield from calls_in(turns_of(messages, record), chat.tools or chat.functions, record, notes)


def read_tau_bench(records: Iterable[Record], notes: Notes) -> Iterator[Call]:
    return read(records, notes, _TauTrajectory)
