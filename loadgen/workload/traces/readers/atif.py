"""Harbor's Agent Trajectory Interchange Format. An agent's step holds a reply, its tool calls and their results."""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct

from loadgen.workload.traces.calls import Call, Turn, result_turn
from loadgen.workload.traces.dialects import loose_turns, usage_of
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.readers.conversations import NO_REPLY, Transcript
from loadgen.workload.traces.records import Record, found


class _Observed(Struct):
    source_call_id: str | None = None
    content: Any = None
    subagent_trajectory_ref: list[dict[str, Any]] | None = None


class _Observation(Struct):
    results: list[_Observed] = []


class _AtifStep(Struct):
    source: str
    timestamp: Any = None
    message: Any = None
    reasoning_content: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    observation: _Observation | None = None
    metrics: dict[str, Any] | None = None
    is_copied_context: bool | None = None
    llm_call_count: int | None = None
    extra: Any = None


class _AtifTrajectory(Struct):
    steps: list[_AtifStep]


def tells(fields: dict[str, Any]) -> bool:
    return str(fields.get("schema_version")).startswith("ATIF")


def read(records: Iterable[Record], notes: Notes) -> Iterator[Call]:
    """A sub-agent may be in another file, so parents are filled in at the end."""
    parents: dict[str | None, str] = {}
    named: list[tuple[str | None, Call]] = []
    for record in records:
        for name, call in _calls(record, parents, notes):
            named.append((name, call))
            yield call
    for name, call in named:
        call.parent = parents.get(name) if name and parents.get(name) != call.conversation else None


def _calls(record: Record, parents: dict[str | None, str], notes: Notes) -> Iterator[tuple[str | None, Call]]:
    trajectory, name = record.read(_AtifTrajectory), _id_of(record.fields)
    transcript = Transcript(record.get("agent.tool_definitions"), record, notes)
    embedded = record.each(record.fields.get("subagent_trajectories"))
    parents |= {_id_of(child.fields): transcript.name for child in embedded}
    asked_s = None
    for step in trajectory.steps:
        stamp_s, results = record.seconds(step.timestamp), step.observation.results if step.observation else []
        if found(step.extra, "context_management.boundary") == "replace":
            transcript.restart()
        message = {"role": step.source, "content": step.message, "tool_calls": step.tool_calls}
        for turn in loose_turns([message | {"reasoning": step.reasoning_content}], record):
            if step.is_copied_context or step.llm_call_count == 0:
                transcript.add_context(turn)
            else:
                facts = {"usage": usage_of(step.metrics, record), "start_s": asked_s, "end_s": stamp_s}
                yield from ((name, call) for call in transcript.add(turn, record, **facts))
        asked_s = stamp_s if step.source == "user" else None  # nothing stamps when a tool's result came
        for result in results:
            if result.content is not None:
                transcript.add_context(_observed(result, record))
            started = set(map(_id_of, result.subagent_trajectory_ref or ()))
            parents |= dict.fromkeys(started, transcript.name)
            for child in [child for child in embedded if _id_of(child.fields) in started]:
                embedded.remove(child)
                yield from _calls(child, parents, notes)
    notes.add(NO_REPLY, record.where, times=not transcript.replies)
    for child in embedded:
        yield from _calls(child, parents, notes)


def _observed(result: _Observed, record: Record) -> Turn:
    turn = result_turn(result.source_call_id, result.content, record)
    return turn if result.source_call_id else Turn("user", turn.text, media=turn.media)


def _id_of(fields: dict[str, Any]) -> str | None:
    return None if (name := found(fields, "trajectory_id", "session_id")) is None else str(name)
