"""Codex's rollout files. They leave out the tools and encrypt the reasoning, so only their counts are used."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from loadgen.workload.traces.calls import Call, CallUsage
from loadgen.workload.traces.dialects.usage import usage_of
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.records import Record, found, lists_in

_PARENTS = ("payload.parent_thread_id", "payload.source.subagent.thread_spawn.parent_thread_id")


class _Happening(NamedTuple):
    stamp_s: float
    kind: Literal["asked", "answered", "counted", "compacted"]
    total: CallUsage = CallUsage()  # of the session so far
    usage: CallUsage = CallUsage()


class _Rollout(Struct):
    happenings: list[_Happening]
    name: str | None = None
    parent: str | None = None
    forked_from: str | None = None


def tells(fields: dict[str, Any]) -> bool:
    return fields.get("type") in ("session_meta", "response_item", "event_msg") and "payload" in fields


def read(records: Iterable[Record], notes: Notes) -> Iterator[Call]:
    rollouts = [rollout for lines in lists_in(records) for rollout in _rollouts(lines)]
    totals = {rollout.name: {happening.total for happening in rollout.happenings} for rollout in rollouts}
    for number, rollout in enumerate(rollouts):
        copied = totals.get(rollout.forked_from, set()) if rollout.forked_from else set()
        calls = list(_calls(rollout, rollout.name or str(number), copied))
        notes.add("Codex sessions without a `token_count` event {} were skipped.", times=not calls)
        yield from calls


def _rollouts(lines: Iterable[Record]) -> list[_Rollout]:
    """Files may have been joined. A fork begins with a copy of its original, heading and all."""
    rollouts = [_Rollout([])]
    for record in lines:
        if "type" not in record.fields:
            raise record.fault("each line of a Codex session has a `type`. Mend or remove that one.")
        if record.fields["type"] != "session_meta":
            rollouts[-1].happenings += filter(None, [_happening(record)])
        elif (name := record.name("payload.id")) not in (rollouts[-1].name, rollouts[-1].forked_from):
            earlier = [] if rollouts[-1].name else rollouts.pop().happenings
            rollouts.append(_Rollout(earlier, name, record.name(*_PARENTS), record.name("payload.forked_from_id")))
    return rollouts


def _happening(record: Record) -> _Happening | None:
    fields, stamp_s = record.fields, record.seconds(record.fields.get("timestamp")) or 0.0
    item = str(found(fields, "payload.type"))
    if fields["type"] == "compacted":
        return _Happening(stamp_s, "compacted")
    if fields["type"] == "response_item":
        answered = found(fields, "payload.role") == "assistant" or item == "reasoning" or item.endswith("_call")
        return _Happening(stamp_s, "answered" if answered else "asked") if item != "ghost_snapshot" else None
    if total := found(fields, "payload.info.total_token_usage", "payload.thread_token_usage"):
        usage = found(fields, "payload.info.last_token_usage", "payload.usage")
        return _Happening(stamp_s, "counted", usage_of(total, record), usage_of(usage, record))
    return None


def _calls(rollout: _Rollout, name: str, copied: set[CallUsage]) -> Iterator[Call]:
    """A call shows as a change in the totals: before its items, after them or after its tools' results, by version."""
    asked_s = start_s = end_s = None
    total, counted_early, compacted = CallUsage(), False, False
    for stamp_s, kind, now, usage in sorted(rollout.happenings, key=lambda happening: happening.stamp_s):
        if kind == "asked":
            asked_s, counted_early = stamp_s, False
        elif kind == "compacted":
            compacted = True
        elif kind == "answered" and not counted_early:
            start_s, end_s = asked_s if end_s is None else start_s, stamp_s
        elif kind == "counted" and now != total:
            usage, total, counted_early = usage if usage.prompt_tokens else _growth(total, now), now, end_s is None
            start_s = asked_s if counted_early else start_s
            end_s = stamp_s if asked_s == start_s else end_s
            if usage.prompt_tokens and now not in copied:
                yield Call(
                    usage=usage,
                    conversation=name,
                    parent=rollout.parent,
                    compacted=compacted,
                    start_s=start_s,
                    end_s=end_s,
                )
            end_s, compacted = None, False


def _growth(before: CallUsage, after: CallUsage) -> CallUsage:
    return CallUsage(
        max(0, (after.prompt_tokens or 0) - (before.prompt_tokens or 0)),
        max(0, (after.output_tokens or 0) - (before.output_tokens or 0)),
        after.cached_tokens and max(0, after.cached_tokens - (before.cached_tokens or 0)),
    )
