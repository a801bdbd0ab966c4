"""Claude Code's session files. They leave out the system prompt and the tools, so only their counts are used."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct

from loadgen.workload.traces.calls import Call, CallUsage, Turn, reply_turn
from loadgen.workload.traces.dialects import logged_reply, usage_of
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.records import Record, found

OPENING_TOKENS = 64  # the most output that a stream has counted when it opens

_SESSION = ("sessionId", "session_id")  # the second is that of `--output-format stream-json`


class _Speaker(Struct, frozen=True, gc=False):
    session: str
    agent: str | None = None  # of a sub-agent
    line: str | None = None  # of a sub-agent that has no id, and is known only by its chain of lines


def tells(fields: dict[str, Any]) -> bool:
    is_a_message = fields.get("type") in ("user", "assistant") and isinstance(fields.get("message"), dict)
    return is_a_message and bool(found(fields, *_SESSION))


def read(records: Iterable[Record], notes: Notes) -> Iterator[Call]:
    log = _SessionLog()
    for record in records:
        log.add(record)
    return log.calls()


class _SessionLog:
    def __init__(self) -> None:
        self._replies: dict[str, tuple[_Speaker, Call]] = {}
        self._asked: list[tuple[_Speaker, float]] = []
        self._compacted: list[tuple[_Speaker, float]] = []
        self._before: dict[str, str] = {}  # a sub-agent's line before each, and a resumed session's original

    def add(self, record: Record) -> None:
        fields, kind = record.fields, record.fields.get("type")
        if kind is None:
            raise record.fault("each line of a Claude Code session has a `type`. Mend or remove that one.")
        speaker, stamp_s = self._speaker(record), record.time()
        if kind == "assistant":
            self._add_reply(record, speaker, stamp_s)
        elif stamp_s is not None and kind == "user":
            self._asked.append((speaker, stamp_s))
        if stamp_s is not None and (fields.get("subtype") == "compact_boundary" or fields.get("isCompactSummary")):
            self._compacted.append((speaker, stamp_s))

    def calls(self) -> Iterator[Call]:
        """A call began with the last message or tool result before its reply's first line."""
        asked, compacted = self._by_conversation(self._asked), self._by_conversation(self._compacted)
        summaries_seen = defaultdict[str, int](int)
        for speaker, call in sorted(self._replies.values(), key=lambda reply: reply[1].start_s or 0):
            name = call.conversation = self._conversation(speaker)
            call.parent = self._first(speaker.session) if speaker.agent or speaker.line else None
            if (answered_s := call.start_s) is not None:
                summaries = bisect_left(compacted[name], answered_s)
                call.compacted, summaries_seen[name] = summaries > summaries_seen[name], summaries
                if place := bisect_right(asked[name], answered_s):
                    call.start_s = asked[name][place - 1]
            yield call

    def _add_reply(self, record: Record, speaker: _Speaker, stamp_s: float | None) -> None:
        """A reply has a line for each of its blocks. All repeat its usage, and only the last has the whole output."""
        fields = record.fields
        usage = usage_of(record.get("message.usage"), record)
        failed = record.get("message.model") == "<synthetic>" or bool(fields.get("isApiErrorMessage"))
        new = Call(where=record.where, usage=usage, failed=failed, start_s=stamp_s, end_s=stamp_s)
        new.model = record.name("message.model")
        first, call = self._replies.setdefault(record.name("message.id", "requestId") or record.where, (speaker, new))
        if (ours := self._first(speaker.session)) != (theirs := self._first(first.session)):
            self._before[ours] = theirs  # a resumed session begins with a copy of the old one
        call.usage = max(call.usage, usage, key=_progress)
        if record.get("message.stop_reason"):
            call.reply = None
        elif speaker == first and (call.usage.output_tokens or 0) <= OPENING_TOKENS:
            call.reply = _with_block(call.reply, record)
        if stamp_s is not None:
            call.start_s, call.end_s = min(call.start_s or stamp_s, stamp_s), max(call.end_s or stamp_s, stamp_s)

    def _speaker(self, record: Record) -> _Speaker:
        session, agent = record.name(*_SESSION) or "session", record.name("agentId", "parent_tool_use_id")
        if not record.fields.get("isSidechain") or agent:
            return _Speaker(session, agent)
        line = record.name("uuid") or record.where
        if (parent := record.name("parentUuid", "logicalParentUuid")) and self._first(parent) != line:
            self._before.setdefault(line, parent)
        return _Speaker(session, None, line)

    def _conversation(self, speaker: _Speaker) -> str:
        if speaker.agent:
            return f"{speaker.session}/{speaker.agent}"
        return f"{speaker.session}/{self._first(speaker.line)}" if speaker.line else self._first(speaker.session)

    def _first(self, name: str) -> str:
        start = name
        while name in self._before:
            name = self._before[name]
        if name != start:
            self._before[start] = name
        return name

    def _by_conversation(self, stamps: Iterable[tuple[_Speaker, float]]) -> dict[str, list[float]]:
        times = defaultdict[str, list[float]](list)
        for speaker, stamp_s in sorted(stamps, key=lambda stamp: stamp[1]):
            times[self._conversation(speaker)].append(stamp_s)
        return times


def _with_block(reply: Turn | None, record: Record) -> Turn | None:
    """A line that was written as its stream opened has no true count, so the reply's text has to tell."""
    block = logged_reply(record.get("message"), record)
    if not (reply and block) or reply == block:
        return reply or block
    return reply_turn(reply.text + block.text, reply.calls + block.calls, reply.reasoning + block.reasoning)


def _progress(usage: CallUsage) -> tuple[int, int]:
    return usage.output_tokens or 0, usage.prompt_tokens or 0
