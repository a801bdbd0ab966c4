"""Whole conversations, in which each reply was a call: chat's, tau-bench's, ShareGPT's, bare lists and MLPerf's."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

from msgspec import Struct, field

from loadgen.workload.apis.replies import ChatMessage
from loadgen.workload.messages import call_id
from loadgen.workload.traces.calls import Call, CallText, Tools, Turn, tool_schemas, turn_of
from loadgen.workload.traces.dialects import loose_turns, turns_of
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.records import Record, Time, found, lists_in, unquoted

NO_REPLY = "Conversations without a reply {} have no step, and were skipped."

_names = map("transcript {}".format, count())
_SHAREGPT_TURNS = ("conversations", "conversation", "items")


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


def _calls_in(turns: Iterable[Turn], tools: Tools, record: Record, notes: Notes) -> Iterator[Call]:
    """Of a conversation without times or usage."""
    transcript = Transcript(tools, record, notes)
    for turn in turns:
        yield from transcript.add(turn, record)
    notes.add(NO_REPLY, record.where, times=not transcript.replies)


class _Chat(Struct, kw_only=True):
    messages: list[ChatMessage]
    system: object = None  # where Anthropic's format keeps it
    tools: Tools = None
    functions: Tools = None  # the form before `tools`


class _TauTrajectory(_Chat, kw_only=True):
    """A `task_id` recurs in each trial, so it is unused."""

    messages: list[ChatMessage] = field(name="traj")


def read(record: Record, notes: Notes, kind: type[_Chat] = _Chat) -> Iterator[Call]:
    chat = record.read(kind)
    own_system = chat.system and not any(message.role == "system" for message in chat.messages[:1])
    messages = [ChatMessage("system", chat.system), *chat.messages] if own_system else chat.messages
    return _calls_in(turns_of(messages, record), chat.tools or chat.functions, record, notes)


def read_tau_bench(record: Record, notes: Notes) -> Iterator[Call]:
    return read(record, notes, _TauTrajectory)


def tells_sharegpt(fields: dict[str, Any]) -> bool:
    turns = found(fields, *_SHAREGPT_TURNS)
    return isinstance(turns, list) and bool(found(turns[0], "from", "role")) and "messages" not in fields


def read_sharegpt(record: Record, notes: Notes) -> Iterator[Call]:
    """With LLaMA-Factory's turns for tool calls."""
    turns = record.read(list[dict[str, Any]], record.get(*_SHAREGPT_TURNS) or [])
    messages = list(map(_sharegpt_message, turns))
    if (system := record.fields.get("system")) and not (messages and messages[0]["role"] == "system"):
        messages.insert(0, {"role": "system", "content": system})
    return _calls_in(loose_turns(messages, record), record.fields.get("tools"), record, notes)


def _sharegpt_message(turn: dict[str, Any]) -> dict[str, Any]:
    role, value = turn.get("from", turn.get("role")), turn.get("value", turn.get("content"))
    if role in ("observation", "tool"):
        return {"tool_call_id": call_id(0, 0)} | turn | {"role": "tool", "content": value}
    if role != "function_call":
        return turn | {"role": role, "content": value}
    if not isinstance(called := unquoted(value), dict | list):
        return {"role": "assistant", "content": value}
    return {"role": "assistant", "tool_calls": called if isinstance(called, list) else [called]}


def tells_list(fields: dict[str, Any]) -> bool:
    return "role" in fields and "content" in fields and "messages" not in fields


def read_lists(records: Iterable[Record], notes: Notes) -> Iterator[Iterator[Call]]:
    """Each array of messages, or else each file, is one conversation."""
    for messages in lists_in(records):
        first = next(messages)
        said = [record.fields for record in (first, *messages) if record.fields.get("role") != "exit"]
        yield _calls_in(loose_turns(said, first), None, first, notes)


class _Result(Struct):
    tool_call_id: str | None = None
    content: Any = None


class _MlperfLine(ChatMessage, kw_only=True):
    conversation_id: str | int
    turn: int  # counts messages, not steps
    system: Any = None
    tools: Tools = None
    tool_results: list[_Result] | None = None
    delay_seconds: Time | None = None


def read_mlperf(records: Iterable[Record], notes: Notes) -> Iterator[Call]:
    """A message a line, with all the results of parallel calls on one."""
    transcripts: dict[str | int, Transcript] = {}
    last_turns: dict[str | int, int] = {}
    waits_s = defaultdict[str | int, float](float)
    for record in records:
        line = record.read(_MlperfLine)
        name = line.conversation_id
        messages = [ChatMessage("tool", r.content, tool_call_id=r.tool_call_id) for r in line.tool_results or ()]
        messages = messages or [line]
        if name not in transcripts:
            transcripts[name] = Transcript(line.tools, record, notes)
            messages = [ChatMessage("system", line.system), *messages] if line.system else messages
        elif line.turn <= last_turns[name]:
            raise record.fault(f"turn {line.turn} follows turn {last_turns[name]}. Give each once, and in order.")
        last_turns[name] = line.turn
        waits_s[name] += line.delay_seconds or 0.0
        wait_s = waits_s.pop(name) if line.role == "assistant" else None
        for message in messages:
            yield from transcripts[name].add(turn_of(message, record), record, wait_s=wait_s)
    notes.add(NO_REPLY, times=sum(not transcript.replies for transcript in transcripts.values()))
