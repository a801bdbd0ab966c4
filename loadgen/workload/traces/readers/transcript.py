"""For the formats that record a conversation and not its requests: each of the assistant's messages was a call."""

from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

from loadgen.workload.traces.calls import Call, CallText, Tools, Turn, tool_schemas
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.records import Record

NO_REPLY = "Conversations without a reply {} have no step, and were skipped."

_names = map("transcript {}".format, count())


class Transcript:
    def __init__(self, tools: Tools, record: Record, notes: Notes) -> None:
        self.name = next(_names)
        self.replies = 0
        self._latest: str | None = None  # the id of its last reply
        self._tools = tool_schemas(tools, record)
        self._notes = notes
        self._system: list[Turn] = []
        self._unanswered: list[Turn] = []

    def add_context(self, turn: Turn) -> None:
        """A message that no call made, such as a reply in a demonstration."""
        self._unanswered.append(turn)
        if turn.role == "system" and not self.replies:
            self._system.append(turn)

    def restart(self) -> None:
        """The history is dropped, but for the system prompt."""
        self._unanswered, self._latest = list(self._system), None

    def add(self, turn: Turn, record: Record, **facts: Any) -> Iterator[Call]:
        """The call, if this is a reply. `facts` are its times and usage."""
        if turn.role != "assistant" or not (self._latest or self._unanswered):
            self._notes.add(
                "Replies with no message before them {} are not steps.", record.where, turn.role == "assistant"
            )
            self.add_context(turn)
            return
        request = CallText(self._unanswered, self._tools, follows=self._latest)
        self._unanswered, self._latest, self.replies = [], next(_names), self.replies + 1
        if all(facts.get(time) is None for time in ("start_s", "end_s", "wait_s")):
            facts["wait_s"] = 0.0
        yield Call(
            where=record.where, request=request, reply=turn, reply_id=self._latest, conversation=self.name, **facts
        )


def calls_in(turns: Iterable[Turn], tools: Tools, record: Record, notes: Notes) -> Iterator[Call]:
    """Of a conversation without times or usage."""
    transcript = Transcript(tools, record, notes)
    for turn in turns:
        yield from transcript.add(turn, record)
    notes.add(NO_REPLY, record.where, times=not transcript.replies)
