"""MLPerf's agentic conversations: a message a line, with all the results of parallel calls on one."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct

from loadgen.workload.apis.replies import ChatMessage
from loadgen.workload.traces.calls import Call
from loadgen.workload.traces.chat_format import Tools, turn_of
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.readers.transcript import NO_REPLY, Transcript
from loadgen.workload.traces.records import Record, Time


class _Result(Struct):
    tool_call_id: str | None = None
    content: Any = None


class _MessageLine(ChatMessage, kw_only=True):
    conversation_id: str | int
    turn: int  # counts messages, not steps
    system: Any = None
    tools: Tools = None
    tool_results: list[_Result] | None = None
    delay_seconds: Time | None = None


def read(records: Iterable[Record], notes: Notes) -> Iterator[Call]:
    transcripts: dict[str | int, Transcript] = {}
    last_turns: dict[str | int, int] = {}
    waits_s = defaultdict[str | int, float](float)
    for record in records:
        line = record.read(_MessageLine)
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
