"""AIPerf's traces: Mooncake's lines with sessions, delays or text. Times are in milliseconds."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from random import Random
from typing import Any

from msgspec import Struct

from loadgen.core.shape import Segment
from loadgen.workload.plain import WORDS
from loadgen.workload.traces.calls import Call, CallUsage, reply_turn
from loadgen.workload.traces.dialects import call_of
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.readers.block_hashes import BlockIds, BlockScope, fitting_scope
from loadgen.workload.traces.records import Record, Time, Tokens, found

_WHOLE = "Sessions whose `hash_ids` repeat the turn before {} are read as whole prompts, and not as new tokens."
_FILLED = "Replies that AIPerf would put into the next prompt {} are random words of their length."


class _Turn(Struct, gc=False):
    input_length: Tokens | None = None
    output_length: Tokens | None = None
    hash_ids: BlockIds | None = None
    timestamp: Time | None = None
    delay: Time | None = None
    context_mode: str = ""
    assistant_responses: str = ""


_Session = list[tuple[_Turn, Call]]


def tells(fields: dict[str, Any]) -> bool:
    keys = {key for key, value in fields.items() if value is not None}
    if keys & {"parent_chat_id", "response", "usage"}:
        return False
    if "input_length" in keys:
        return "session_id" in keys or not keys >= {"timestamp", "output_length"}
    has_text = keys & {"messages", "payload", "text"} and keys & {"output_length", "delay", "assistant_responses"}
    turns = fields.get("turns")
    return bool(has_text or "text_input" in keys or (isinstance(turns, list) and turns and found(turns[0], "text")))


def read(records: Iterable[Record], notes: Notes) -> Iterator[Call]:
    scope, records = fitting_scope(records, notes)
    sessions = defaultdict[str, _Session](list)
    for place, line in enumerate(records):
        name = f"session {session}" if (session := line.name("session_id")) else f"line {place}"
        for record in line.each(line.fields.get("turns") or [line.fields]):
            turn, earlier = record.read(_Turn), sessions[name]
            call = Call(where=line.where, conversation=name, usage=CallUsage(turn.input_length, turn.output_length))
            call.start_s, call.wait_s = (None if ms is None else ms / 1000 for ms in (turn.timestamp, turn.delay))
            if turn.timestamp is None:
                call.wait_s = call.wait_s or 0.0
            if earlier and (earlier[0][0].input_length is None) != (turn.input_length is None):
                raise record.fault("a session must give either `input_length` or text on all its lines.")
            if turn.input_length is None:
                _add_text(call, turn, earlier, record, notes)
            else:
                _add_lengths(call, turn, earlier, record, scope, f"a{place}.{len(earlier)}", notes)
            earlier.append((turn, call))
    for turns in sorted(sessions.values(), key=lambda turns: turns[0][0].timestamp or 0):
        yield from (call for _, call in turns)


def _add_lengths(
    call: Call, turn: _Turn, earlier: _Session, record: Record, scope: BlockScope, name: str, notes: Notes
) -> None:
    """A later turn holds only its new tokens, and AIPerf sends the earlier turns and replies before them."""
    tokens, ids = turn.input_length or 0, turn.hash_ids
    if len(earlier) == 1 and not turn.context_mode and ids and (first := (earlier[0][0].hash_ids or [])[:-1]):
        turn.context_mode = "message_array" if ids[: len(first)] == first else ""
        notes.add(_WHOLE, record.where, times=bool(turn.context_mode))
    if not earlier or "message_array" in (earlier[1][0] if len(earlier) > 1 else turn).context_mode:
        call.hashed = scope.prompt(ids, tokens, name, record) if ids else None
        return
    opening, (before, previous) = earlier[0][1], earlier[-1]
    if before.output_length is None:
        raise record.fault("the turn before has no `output_length`, so this prompt's length is unknown. Add it.")
    tokens += (previous.usage.prompt_tokens or 0) + before.output_length
    call.usage = CallUsage(record.read(Tokens, tokens), turn.output_length)
    if opening.hashed:
        name = previous.hashed[-1].id if len(earlier) > 1 and previous.hashed else name
        call.hashed = (*opening.hashed, Segment(name, tokens - (opening.usage.prompt_tokens or 0)))


def _add_text(call: Call, turn: _Turn, earlier: _Session, record: Record, notes: Notes) -> None:
    """`messages` and a `payload` are whole requests, and plain text is added to the conversation."""
    fields = record.fields
    text = next(filter(None, (fields.get("text_input"), fields.get("text"), record.get("payload.prompt"))), None)
    body = {"messages": [{"role": "user", "content": text}]} if text else fields.get("payload") or fields
    if not (request := call_of(body, None, record).request):
        raise record.fault("a line needs `input_length`, `text_input`, `messages` or `payload`. Mend or remove it.")
    call.request, call.reply_id = request, f"{call.conversation} {len(earlier)}"
    request.body = request.body if "payload" in fields else None
    call.usage = CallUsage(None, turn.output_length or request.max_tokens)
    is_added = turn.assistant_responses == "live" or (text and "payload" not in fields)
    if earlier and is_added and "message_array" not in turn.context_mode:
        previous = earlier[-1][1]
        reply = " ".join(Random(call.reply_id).choices(WORDS, k=previous.usage.output_tokens or 1))
        request.turns, request.follows = [reply_turn(reply), *request.turns], previous.reply_id
        request.tools = request.tools or (previous.request.tools if previous.request else ())
        notes.add(_FILLED)
