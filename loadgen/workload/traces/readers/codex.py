"""Codex's rollout files. They leave out the tools and encrypt the reasoning, so only their counts are used."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from loadgen.workload.traces.calls import Call, CallUsage
from loadgen.workload.traces.dialects import usage_of
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.records import Record, found, lists_in

COPYING_GAP_S = 0.1

_NO_ORIGINAL = "Calls that a fork copied from a session that is not in the log {} were skipped."
_PARENTS = ("payload.parent_thread_id", "payload.source.subagent.thread_spawn.parent_thread_id")


class _Happening(NamedTuple):
    stamp_s: float
    kind: Literal["asked", "answered", "counted", "compacted"]
    total: CallUsage = CallUsage()  # of the session so far
    usage: CallUsage = CallUsage()
    model: str | None = None


class _Rollout(Struct):
    happenings: list[_Happening]
    name: str | None = None
    parent: str | None = None
    begun_s: float = 0.0
    ancestors: set[str] = set()  # those whose history it may begin with


def tells(fields: dict[str, Any]) -> bool:
    return fields.get("type") in ("session_meta", "response_item", "event_msg") and "payload" in fields


def read(records: Iterable[Record], notes: Notes) -> Iterator[Call]:
    """Within a family of forks, a running total that was seen before is a copy."""
    rollouts = [rollout for lines in lists_in(records) for rollout in _rollouts(lines)]
    totals_of_family: dict[str, set[CallUsage]] = {}
    for number, rollout in enumerate(sorted(rollouts, key=lambda rollout: rollout.begun_s)):
        family = [rollout.name or str(number), *sorted(rollout.ancestors)]
        opening = list({h.total: h.stamp_s for h in rollout.happenings if h.kind == "counted"}.items())[:2]
        mark = str([total for total, _ in opening])  # tells a copy that names no original
        is_copy = len(opening) == 2 and opening[1][1] - opening[0][1] < COPYING_GAP_S
        seen = next(filter(None, map(totals_of_family.get, [*family, *[mark] * is_copy])), set[CallUsage]())
        totals_of_family |= dict.fromkeys([*family, mark], seen)
        copied = _written_at_once(rollout) - seen
        notes.add(_NO_ORIGINAL, times=len(copied))
        seen |= copied
        calls = list(_calls(rollout, family[0], seen))
        notes.add("Codex sessions without a `token_count` event {} were skipped.", times=not (calls or seen))
        yield from calls


def _rollouts(lines: Iterable[Record]) -> list[_Rollout]:
    """Files may have been joined. A fork begins with a copy of its original, with the headings of all its ancestors."""
    rollouts, model = [_Rollout([])], None
    for record in lines:
        if "type" not in record.fields:
            raise record.fault("each line of a Codex session has a `type`. Mend or remove that one.")
        if record.fields["type"] != "session_meta":
            model = record.name("payload.model") if record.fields["type"] == "turn_context" else model
            rollouts[-1].happenings += filter(None, [_happening(record, model)])
            continue
        name, last = record.name("payload.id"), rollouts[-1]
        stamp_s = record.time() or 0.0
        is_copy = name in (last.name, *last.ancestors) or (name == last.parent and stamp_s >= last.begun_s)
        if not is_copy:
            earlier = [] if last.name else rollouts.pop().happenings
            rollouts.append(_Rollout(earlier, name, record.name(*_PARENTS), stamp_s))
        rollouts[-1].ancestors.update(filter(None, [record.name("payload.forked_from_id"), name if is_copy else None]))
    return rollouts


def _written_at_once(rollout: _Rollout) -> set[CallUsage]:
    """The totals of a fork's copy. Its lines are stamped as they are copied, so their own times are lost."""
    totals, last_s = set(), rollout.begun_s
    for happening in rollout.happenings if rollout.ancestors and last_s else ():
        if not 0 <= happening.stamp_s - last_s < COPYING_GAP_S:
            break
        totals.add(happening.total)
        last_s = happening.stamp_s
    return totals - {CallUsage()}


def _happening(record: Record, model: str | None) -> _Happening | None:
    fields, stamp_s = record.fields, record.time() or 0.0
    item = str(found(fields, "payload.type"))
    if fields["type"] == "compacted":
        return _Happening(stamp_s, "compacted")
    if fields["type"] == "response_item":
        answered = found(fields, "payload.role") == "assistant" or item == "reasoning" or item.endswith("_call")
        return _Happening(stamp_s, "answered" if answered else "asked") if item != "ghost_snapshot" else None
    if total := found(fields, "payload.info.total_token_usage", "payload.thread_token_usage"):
        usage = found(fields, "payload.info.last_token_usage", "payload.usage")
        return _Happening(stamp_s, "counted", usage_of(total, record), usage_of(usage, record), model)
    return None


def _calls(rollout: _Rollout, name: str, seen: set[CallUsage]) -> Iterator[Call]:
    """A call shows as a change in the totals: before its items, after them or after its tools' results, by version."""
    asked_s = start_s = end_s = None
    total, counted_early, compacted = CallUsage(), False, False
    for stamp_s, kind, now, usage, model in sorted(rollout.happenings, key=lambda happening: happening.stamp_s):
        if kind == "asked":
            asked_s, counted_early = stamp_s, False
        elif kind == "compacted":
            compacted = True
        elif kind == "answered" and not counted_early:
            start_s, end_s = asked_s if end_s is None else start_s, stamp_s
        elif kind == "counted" and now != total:
            usage, total, counted_early = usage if usage.prompt_tokens else now.since(total), now, end_s is None
            start_s = asked_s if counted_early else start_s
            end_s = stamp_s if asked_s == start_s else end_s
            if usage.prompt_tokens and now not in seen:
                seen.add(now)
                call = Call(model=model, usage=usage, conversation=name, parent=rollout.parent, compacted=compacted)
                call.start_s, call.end_s = start_s, end_s
                yield call
            end_s, compacted = None, False
