"""Telling a trace's format from its first records."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, chain
from typing import Any

from loadgen.workload.traces.formats import FORMATS, format_of
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.readers.request_log import request_in
from loadgen.workload.traces.records import Record

SAMPLE_RECORDS = 1000
SAMPLE_CHARS = 4 * 2**20

_REQUEST_KEYS = {"model", "stream", "temperature", "max_tokens", "max_completion_tokens", "tool_choice", "timestamp"}
_KEYS_SHOWN = 8
_IN_DOUBT = "Each record was read as a whole conversation, though {why}. If each is one request, give {flag}."


def recognise(records: Iterator[Record], notes: Notes) -> tuple[str | None, Iterator[Record]]:
    """The format's name, or None for a file without records; and the records, none of them used up."""
    sample, chars = [], 0
    for record in records:
        sample.append(record)
        chars += record.chars
        if len(sample) == SAMPLE_RECORDS or (chars > SAMPLE_CHARS and len(sample) > 1):
            break
    return _format_of(sample, notes) if sample else None, chain(iter(sample), records)


def _format_of(sample: Sequence[Record], notes: Notes) -> str:
    for record in sample:
        if name := format_of(record.fields):
            return _chat_format(sample, notes) if name == "requests" else name
    keys_seen = ", ".join(key[:40] for key in list(sample[0].fields)[:_KEYS_SHOWN]) or "none"
    raise sample[0].fault(
        f"this is no trace that loadgen knows. Its keys are {keys_seen}. A logged request or a conversation needs "
        f"`messages`. The formats are: {', '.join(sorted(FORMATS))}."
    )


def _chat_format(sample: Sequence[Record], notes: Notes) -> str:
    """Both kinds hold `messages`. A conversation mostly ends on a reply; a request does not, and is extended."""
    chats = [record.fields for record in sample if request_in(record.fields)]
    if any("messages" not in chat or isinstance(chat.get("response"), dict) for chat in chats):
        return "requests"
    histories = [chat["messages"] for chat in chats if isinstance(chat["messages"], list) and chat["messages"]]
    ending_on_reply = sum(_is_reply(messages[-1]) for messages in histories)
    with_past_replies = sum(any(map(_is_reply, messages[:-1])) for messages in histories)
    extending = _count_extending(histories)
    why = None
    if 2 * ending_on_reply >= len(histories):
        why = "most extend an earlier one" if 2 * extending > with_past_replies else None
    elif extending or any(_REQUEST_KEYS & chat.keys() for chat in chats) or not (with_past_replies or ending_on_reply):
        return "requests"
    elif not ending_on_reply:
        why = "none ends on a reply"
    if why:
        notes.add(_IN_DOUBT.format(why=why, flag="--trace-format requests"))
    return "conversations"


def _is_reply(message: object) -> bool:
    return isinstance(message, dict) and message.get("role") == "assistant"


def _count_extending(histories: Sequence[list[Any]]) -> int:
    seen: set[int] = set()
    extending = 0
    for messages in histories:
        *prefixes, whole = accumulate(messages, lambda before, message: hash((before, repr(message))), initial=0)
        extending += not seen.isdisjoint(prefixes)
        seen.add(whole)
    return extending
