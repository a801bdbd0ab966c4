"""MLPerf's agentic conversations: a message a line, with all the results of parallel calls on one."""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from loadgen.workload.traces.chat_format import RecordedMessage, Tools, turn_of
from loadgen.workload.traces.records import Record, Time
from loadgen.workload.traces.transcripts import Dialogue, TextTask, Transcripts


class _Result(Struct):
    tool_call_id: str | None = None
    content: Any = None


class _MessageLine(RecordedMessage, kw_only=True):
    conversation_id: str | int
    turn: int  # counts messages, not steps
    system: Any = None
    tools: Tools = None
    tool_results: list[_Result] | None = None
    delay_seconds: Time | None = None


def read(records: Iterable[Record], limit: int | None, transcripts: Transcripts) -> list[TextTask]:
    dialogues: dict[str | int, Dialogue] = {}
    last_turns: dict[str | int, int] = {}
    for record in records:
        line = record.read(_MessageLine)
        name = line.conversation_id
        if name not in dialogues:
            if len(dialogues) == limit:
                continue  # a later line may still belong to an earlier conversation
            dialogues[name] = _begin(line, record, transcripts)
        elif line.turn <= last_turns[name]:
            raise record.fault(f"turn {line.turn} follows turn {last_turns[name]}. Give each once, and in order.")
        last_turns[name] = line.turn
        dialogues[name].delay_s += line.delay_seconds or 0.0
        results = [RecordedMessage("tool", r.content, tool_call_id=r.tool_call_id) for r in line.tool_results or ()]
        for message in results or [line]:
            dialogues[name].add(turn_of(message, record), record)
    return [task for dialogue in dialogues.values() for task in dialogue.as_task()]


def _begin(line: _MessageLine, record: Record, transcripts: Transcripts) -> Dialogue:
    dialogue = Dialogue(transcripts, line.tools, record)
    if line.system:
        dialogue.add(turn_of(RecordedMessage("system", line.system), record), record)
    return dialogue
