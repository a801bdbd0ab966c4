"""SWE-agent's trajectories, which time each action and count tokens only in total; and mini-swe-agent's."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

from msgspec import Struct

from loadgen.workload.tokens import TokenCounter
from loadgen.workload.traces.calls import Call, CallText, CallUsage
from loadgen.workload.traces.dialects import loose_turns, usage_of
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.readers.conversations import NO_REPLY, Transcript
from loadgen.workload.traces.records import Record, Time, found

_SHARED_OUT = "SWE-agent records only a task's total tokens. They are shared out among its steps by the text of each."

_counter = TokenCounter()


class _Action(Struct):
    execution_time: Time | None = None
    query: list[dict[str, Any]] | None = None  # the messages as they were sent, after the history processors


class _Totals(Struct):
    tokens_sent: int = 0
    tokens_received: int = 0


class _Attempt(Struct):
    history: list[dict[str, Any]]
    trajectory: list[_Action] = []


def tells(fields: dict[str, Any]) -> bool:
    return {"history", "trajectory"} <= fields.keys() or (isinstance(fields.get("attempts"), list) and "info" in fields)


def read(record: Record, notes: Notes) -> Iterator[Call]:
    for attempt in record.each(record.fields.get("attempts") or [record.fields]):
        yield from _calls(attempt, notes)


def _calls(record: Record, notes: Notes) -> list[Call]:
    attempt, transcript = record.read(_Attempt), Transcript(None, record, notes)
    calls: list[Call] = []
    for message in attempt.history:
        for turn in loose_turns([message], record):
            if message.get("is_demo"):
                transcript.add_context(turn)
            else:
                calls += transcript.add(turn, record)
    notes.add(NO_REPLY, record.where, times=not calls)
    for call, action in zip(calls[1:], attempt.trajectory, strict=False):
        call.wait_s = action.execution_time or 0.0
    queries = [action.query for action in attempt.trajectory[: len(calls)] if action.query and any(action.query)]
    for call, query in zip(calls, queries, strict=False) if len(queries) == len(calls) else ():
        call.request = CallText(loose_turns(query, record))
    totals = record.read(_Totals, record.get("info.model_stats") or {})
    if calls and totals.tokens_sent > 0:
        notes.add(_SHARED_OUT)
        _share_out(totals, calls)
    return calls


def _share_out(totals: _Totals, calls: Sequence[Call]) -> None:
    """What the text leaves unexplained is taken for the tools' definitions, which are the same in every prompt."""
    prompts, replies, context = [], [], 0
    for call in calls:
        if call.request and call.reply:
            added = sum(_counter.message(turn.as_sent()) for turn in call.request.turns)
            context = context + added if call.request.follows else added
            prompts.append(context)
            replies.append(_counter.reply(call.reply.as_sent()))
            context += _counter.message(call.reply.as_sent())
    unlogged = max(0, totals.tokens_sent - sum(prompts)) / len(calls)
    sent = _parts(totals.tokens_sent, [n + unlogged for n in prompts])
    received = _parts(totals.tokens_received, replies)
    for call, prompt_tokens, output_tokens in zip(calls, sent, received, strict=True):
        call.usage = CallUsage(prompt_tokens or None, output_tokens if totals.tokens_received > 0 else None)


def _parts(total: int, weights: Sequence[float]) -> list[int]:
    whole = sum(weights)
    return [b - a for a, b in pairwise(round(total * end / whole) for end in accumulate(weights, initial=0))]


def tells_mini(fields: dict[str, Any]) -> bool:
    return str(fields.get("trajectory_format")).startswith("mini-swe") or bool(found(fields, "info.mini_version"))


def read_mini(record: Record, notes: Notes) -> Iterator[Call]:
    """Chat messages, each stamped when it was made, and each reply with its response."""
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
