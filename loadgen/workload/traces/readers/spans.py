"""What tracers have in common: a tree of spans, in which an agent below another one is its sub-agent."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from loadgen.core.errors import InputError
from loadgen.workload.traces.calls import Call, CallText
from loadgen.workload.traces.chat_format import Turn
from loadgen.workload.traces.dialects.bodies import options_of
from loadgen.workload.traces.notes import Notes

MOST_DEPTH = 200
NO_SPAN = "Records that are no spans {} were skipped."


class Span(NamedTuple):
    id: str
    parent: str | None
    is_agent: bool  # or a tool, which may run one
    call: Call | None


def calls_among(batches: Iterable[Sequence[Span]]) -> Iterator[Call]:
    """Two instrumentations may wrap one call, and then the inner counts. Parents are filled in at the end."""
    parents: dict[str, str | None] = {}
    agents: set[str] = set()
    wrappers: set[str | None] = set()
    calls: dict[str, Call] = {}
    for spans in batches:
        wrappers.update(span.parent for span in spans if span.call and span.call.usage.prompt_tokens)
        for span in spans:
            parents[span.id] = span.parent
            agents.update([span.id] * span.is_agent)
            if span.call and span.id not in wrappers and span.id not in calls:
                yield calls.setdefault(span.id, span.call)
    lines = {name: [above for above in _ancestors(name, parents) if above in agents] for name in calls}
    calling = {line[0] for line in lines.values() if line}
    for name, call in calls.items():
        call.agent = next(iter(lines[name]), f"top of {call.session}")
        call.parent = next((above for above in lines[name][1:] if above in calling), None)
        call.session = call.agent if call.parent else call.session


def add_text(
    call: Call, text: Callable[[], CallText | None], reply: Callable[[], Turn | None], options: object, notes: Notes
) -> None:
    """A tracer logs whatever a program gave it. Where that is no conversation, the call's counts still serve."""
    try:
        call.request, call.reply = text(), reply()
    except InputError:
        if not call.usage.prompt_tokens:
            raise
        notes.add("Calls whose messages are in no known form {} are read by their token counts alone.", call.where)
    if options:
        stated = {name: value for name, value in options_of(options).items() if value}
        call.request = replace(call.request or CallText(()), **stated)


def _ancestors(name: str, parents: dict[str, str | None]) -> Iterator[str]:
    for _ in range(MOST_DEPTH):
        if (parent := parents.get(name)) is None:
            return
        yield (name := parent)
