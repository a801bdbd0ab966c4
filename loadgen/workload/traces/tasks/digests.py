"""Calls without their text: each distinct message as hashes and sizes, worked out once."""

import json
import re
from array import array
from collections.abc import Iterable, Sequence
from math import inf
from operator import attrgetter

from msgspec import Raw, Struct
from msgspec.structs import replace

from loadgen.workload.apis import APIS
from loadgen.workload.messages import Message
from loadgen.workload.tokens import Markup, Piece, TokenCounter, message_pieces, tool_pieces
from loadgen.workload.traces.calls import Call, CallText, Settings, Turn
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.records import unquoted

SYSTEM_ROLES = ("system", "developer")
ENDING_CHARS = 128
REMEMBERED_PIECES = 2**17
REMEMBERED_MESSAGES = 2**16
UNLOGGED_TOKENS = 1000  # of a prompt; fewer may be the template's own
MOST_MISCOUNT = 6  # our estimate of a text over a tokenizer's count, in any language

_WITHHELD = "redact|mask|hidden|omit|remov|scrub|filter|censor"
_PLACEHOLDER = re.compile(rf"(?i)redacted\S*|[*#█•]{{3,80}}|[\[<(*_].{{0,40}}({_WITHHELD}).{{0,40}}[\]>)*_]")
_UNDERCOUNTED = (
    "Replies that are far longer than their recorded output tokens {}, as when a stream's opening count was logged, "
    "are counted from their text."
)
_SUMMARY = re.compile(r"summary|summari[sz]ed|compacted|condensed", re.IGNORECASE)
_NO_PREVIOUS = (
    "Requests that go on from a stored response or conversation which is not in the log {} lack their earlier text."
)


class Digest(Struct, gc=False):
    """A message, or a request's tools."""

    key: int
    role: str
    pieces: "array[int]"
    tokens: "array[int]"  # in each piece
    gist: int  # the same without reasoning, and however its JSON is ordered and spaced
    calls: int = 0  # of a message's tool calls, or of the tools' names
    reasoning: int = 0
    marks: Sequence[int] = ()  # of each tool; or of a system prompt's stretches, from its end backwards
    media: int = 0  # how many of its pieces, before the last, stand for images and the like
    speaks_of_a_summary: bool = False
    is_placeholder: bool = False  # such as [REDACTED]
    json: bytes | None = None  # as it is sent, where text is kept

    @property
    def reply_tokens(self) -> int:
        """What a model generates to say it: no header, and of the ending only the end-of-turn token."""
        return sum(self.tokens[1:-1]) + 1


_Messages = tuple[Digest, ...]


class DigestedCall(Struct, gc=False):
    call: Call  # without its request and reply
    order: int
    output_tokens: int | None
    tools: Digest | None = None
    messages: tuple[Digest, ...] = ()  # none where the log has no text
    stored: tuple[Digest, ...] = ()  # the very messages of the call that it follows, which spares comparing them
    salt: str | None = None
    reply_gist: int | None = None
    reply_calls: int = 0
    reply_json: bytes | None = None  # where text is kept
    max_tokens: int | None = None
    own_prompt: dict[str, Raw | list[Raw]] | None = None  # in the fields of its own API, where all text is kept
    choices: int = 1
    settings: Settings = ()
    hides_text: bool = False  # its messages do not tell one prompt from another
    traffic: int = 0  # the tokens that the server had computed for the whole log, once it had this call

    @property
    def prompt_tokens(self) -> int:
        """As recorded, or 0."""
        return self.call.usage.prompt_tokens or 0

    @property
    def cached_tokens(self) -> int:
        return self.call.usage.cached_tokens or 0

    @property
    def computed_tokens(self) -> int:
        return max(0, self.prompt_tokens - self.cached_tokens) + (self.output_tokens or 0)

    def hits_the_end_of(self, earlier: "DigestedCall", block_size: int) -> bool:
        """A hit that is no longer than the earlier call's own may be what all calls share."""
        cached, left = self.cached_tokens, earlier.prompt_tokens
        grew = cached > earlier.cached_tokens and self.prompt_tokens > left
        return grew and left - 2 * block_size < cached <= left + (earlier.output_tokens or 0)

    @property
    def is_anonymous(self) -> bool:
        return not (self.messages or self.call.conversation or self.call.session)

    @property
    def ended_s(self) -> float | None:
        return self.call.start_s if self.call.end_s is None else self.call.end_s

    @property
    def answered(self) -> bool:
        return bool(self.reply_gist or self.prompt_tokens or self.call.usage.output_tokens)

    @property
    def time_s(self) -> float | None:
        return self.call.end_s if self.call.start_s is None else self.call.start_s

    @property
    def request_key(self) -> int:
        return hash(tuple(map(attrgetter("key"), self.messages)))

    def drop_text(self) -> None:
        self.messages = self.stored = ()
        self.tools = self.own_prompt = self.reply_gist = self.reply_json = None
        self.output_tokens = self.output_tokens if self.call.usage.output_tokens is not None else None

    def hear(self, reply: Digest, notes: Notes) -> None:
        """The reply's text gives its length, where the log has no count or one that cannot be true."""
        if self.output_tokens is not None and reply.reply_tokens <= MOST_MISCOUNT * (self.output_tokens + 3):
            return
        if self.output_tokens is not None:
            notes.add(_UNDERCOUNTED, self.call.where)
            self.call.usage = replace(self.call.usage, output_tokens=None)
        self.output_tokens = reply.reply_tokens

    @property
    def counted_tokens(self) -> int:
        return self.tokens_before(len(self.messages))

    @property
    def lacks_text(self) -> bool:
        """As where a logger left out the tools and the system prompt, or cut long messages."""
        return self.prompt_tokens - (logged := self.counted_tokens) > max(logged, UNLOGGED_TOKENS)

    def tokens_before(self, message: int) -> int:
        """By our own count."""
        return sum(sum(digest.tokens) for digest in (self.tools, *self.messages[:message]) if digest)

    def as_sent(self) -> tuple[list[Message], list[Message]]:
        """The tools and the messages, where text is kept."""
        tools = json.loads(self.tools.json or "[]") if self.tools else []
        return tools, json.loads(b"[%b]" % b",".join(message.json or b"" for message in self.messages))

    @property
    def last_reply(self) -> int | None:
        places = reversed(range(len(self.messages)))
        return next((place for place in places if self.messages[place].role == "assistant"), None)


class Digester:
    def __init__(self, counter: TokenCounter, notes: Notes, *, text_bytes: float, most_responses: float = inf) -> None:
        """Text is kept until it fills `text_bytes`. So many responses are remembered for later calls to follow."""
        self._counter = counter
        self._sizes: dict[int, int] = {}  # of recent pieces, by their hashes
        self._notes = notes
        self._text_bytes = text_bytes
        self._most_responses = most_responses
        self._digests: dict[int, Digest] = {}
        self._responses: dict[str, tuple[_Messages, _Messages] | str] = {}  # or an unknown history's name
        self._last_tools: tuple[Sequence[Message], Digest | None] = ((), None)
        self._own_parts: dict[bytes, Raw] = {}
        self._calls = self._traffic = 0

    def knows(self, reply_id: str) -> bool:
        return reply_id in self._responses

    def forget_responses(self) -> None:
        self._responses.clear()

    def digest(self, call: Call) -> DigestedCall:
        if len(self._digests) > REMEMBERED_MESSAGES and self._text_bytes < inf:
            self._digests.clear()
        self._calls += 1
        digested = DigestedCall(call, self._calls, call.usage.output_tokens)
        if call.request and call.request.choices > 1:
            digested.choices = call.request.choices
            digested.output_tokens = digested.output_tokens and round(digested.output_tokens / digested.choices)
        reply = self._message(call.reply, call.where) if call.reply else None
        if reply:
            digested.reply_gist, digested.reply_calls, digested.reply_json = reply.gist, reply.calls, reply.json
            digested.hear(reply, self._notes)
        if call.request:
            self._add_text(digested, call.request, reply)
        if call.usage.cached_tokens is not None:
            digested.traffic = self._traffic = self._traffic + digested.computed_tokens
        call.where = call.where if digested.messages else ""
        call.request = call.reply = call.reply_id = None
        return digested

    def _add_text(self, digested: DigestedCall, text: CallText, reply: Digest | None) -> None:
        call = digested.call
        digested.salt, digested.max_tokens, digested.settings = text.salt, text.max_tokens, text.settings
        if text.tools is not self._last_tools[0]:
            self._last_tools = text.tools, self._tools(text.tools) if text.tools else None
        digested.tools = self._last_tools[1]
        system = (self._message(text.instructions, call.where),) if text.instructions else ()
        messages = tuple(self._message(turn, call.where) for turn in text.turns)
        digested.messages = system + messages
        history = self._history(text.follows, digested) if text.follows else ((), ())
        if isinstance(history, str):
            call.conversation = call.conversation or history
            digested.drop_text()
        elif any(history):
            digested.stored, answer = history
            digested.messages = system + (messages := digested.stored + (answer + messages))
        if call.reply_id:
            self._responses[call.reply_id] = (
                history if isinstance(history, str) else (messages, (reply,) if reply else ())
            )
            if len(self._responses) > self._most_responses:
                del self._responses[next(iter(self._responses))]
        if text.body and call.api and self._text_bytes == inf and (own_prompt := APIS[call.api].own_prompt):
            digested.own_prompt = {
                name: list(map(self._own_part, value)) if isinstance(value, list) else self._own_part(value)
                for name, value in own_prompt(text.body).items()
            }

    def _own_part(self, value: object) -> Raw:
        """Each request repeats the parts of those before it, so each is held once."""
        return self._own_parts.setdefault(text := self._json(value), Raw(text))

    def _history(self, follows: str, step: DigestedCall) -> tuple[_Messages, _Messages] | str:
        """The messages and the reply, apart so that they need no copy.

        Where much of a prompt was stored before the log began, its text would say that tasks share it.
        """
        if self.knows(follows):
            return self._responses[follows]
        is_long = step.prompt_tokens > 1.25 * step.counted_tokens + UNLOGGED_TOKENS
        self._notes.add(_NO_PREVIOUS, step.call.where, times=is_long or follows != step.call.conversation)
        return follows if is_long else ((), ())

    def _message(self, turn: Turn, where: str) -> Digest:
        if (digest := self._digests.get(key := hash(turn))) is None:
            calls = tuple((call.id, call.name, _canonical(call.arguments)) for call in turn.calls)
            gist = hash((turn.role, _canonical(turn.text), tuple(call[1:] for call in calls)))
            pieces = list(message_pieces(turn.as_templated()))
            pieces[-1:-1] = (Markup(str(part), 0) for part in turn.media)
            digest = self._new(key, turn.role, pieces, gist)
            digest.media, digest.is_placeholder = len(turn.media), bool(_PLACEHOLDER.fullmatch(turn.text))
            digest.calls, digest.reasoning = hash(calls) if calls else 0, hash(turn.reasoning)
            digest.marks = _ending(turn.text) if turn.role in SYSTEM_ROLES else ()
            digest.speaks_of_a_summary = bool(_SUMMARY.search(turn.text, 0, 400))
            digest.json = self._json(turn.as_sent()) if self._text_bytes > 0 else None
            for note in turn.notes():
                self._notes.add(note, where)
        return digest

    def _tools(self, tools: Sequence[Message]) -> Digest:
        if (key := hash(json.dumps(tools))) not in self._digests:
            gist = hash(frozenset(json.dumps(tool, sort_keys=True) for tool in tools))
            digest = self._new(key, "tools", tool_pieces(tools), gist)
            digest.calls = hash(frozenset(tool["function"]["name"] for tool in tools))
            digest.marks = array("q", (hash(json.dumps(tool)) for tool in tools))
            digest.json = self._json(tools) if self._text_bytes > 0 else None
        return self._digests[key]

    def _new(self, key: int, role: str, pieces: Iterable[Piece], gist: int) -> Digest:
        listed = list(pieces)
        hashes, sizes = array("q", map(hash, listed)), self._sizes
        if len(sizes) > REMEMBERED_PIECES:
            sizes.clear()
        sizes |= {at: self._counter.piece(piece) for at, piece in zip(hashes, listed, strict=True) if at not in sizes}
        tokens = array("I", map(sizes.__getitem__, hashes))
        digest = self._digests[key] = Digest(key, role, hashes, tokens, gist)
        return digest

    def _json(self, value: object) -> bytes:
        text = json.dumps(value, ensure_ascii=False).encode(errors="replace")  # logs hold emoji that were cut in half
        self._text_bytes -= len(text)
        return text


def _canonical(text: str) -> str:
    value = unquoted(text)
    return text.strip() if isinstance(value, str) else json.dumps(value, sort_keys=True)


def _ending(text: str) -> "array[int]":
    return array("q", (hash(text[max(0, end - ENDING_CHARS) : end]) for end in range(len(text), 0, -ENDING_CHARS)))
