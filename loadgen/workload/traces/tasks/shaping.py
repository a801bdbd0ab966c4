"""A conversation's calls as steps: how long each prompt is, what it shares, and why it shares no more."""

from array import array
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import accumulate
from math import inf

from msgspec import Struct

from loadgen.core.shape import Prompt, Segment, StepShape, first_tokens, shared_tokens, tokens_in
from loadgen.workload.tokens import REPLY_HEADER, REPLY_HEADER_TOKENS
from loadgen.workload.traces.misses import causes
from loadgen.workload.traces.misses.breaks import (
    PASSING_TOKENS,
    Break,
    breaks_between,
    breaks_between_tasks,
    opening_key,
    system_of,
)
from loadgen.workload.traces.misses.diagnosis import MissTally, Visit, suspect_between
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.tasks.digests import Digest, DigestedCall
from loadgen.workload.traces.tasks.joining import overlap
from loadgen.workload.traces.tasks.prefix_tree import Position, PrefixTree

RECENT_STEPS = 8
MOST_OPENINGS = 1000
PLACE_ERROR = 0.1  # of where two texts part, when our count is stretched to the server's
MEDIA_TOKENS = 1000  # an image's weight, when a recorded count is shared out within a prompt
LEAST_REPLY_SHARE = 0.005  # of its prompt. Each reply that is reused is one more segment in every later prompt
LONG_REPLY_TOKENS = 256

_NO_TIME = "Steps without a `timestamp` {} follow the one before at once. --tool-delay adds a wait."
_NO_TEXT = (
    "Steps whose whole text is not in the log {} are assumed to extend an earlier prompt, so a change inside the "
    "prompt shows only in the server's cached tokens."
)
_TOO_EARLY = (
    "Steps that began before the reply which they follow had ended {} get no wait. Check that each stamp is a "
    "request's start, and the unit of its latency."
)
_WHOLE_GAP = (
    "Steps after a request with no end time, `api_time` or `latency_s` {} wait for the whole gap between "
    "timestamps, which holds the original server's time too. --time-scale shortens it."
)


class _Shaped(Struct, gc=False):
    step: DigestedCall
    prompt: Prompt
    mended: Prompt
    tokens: int
    output: Segment


class _Reuse(Struct, gc=False):
    """What a prompt has in common with an earlier one, in the prompt's own tokens."""

    prompt: Prompt
    earlier: _Shaped | None = None
    known: int = 0  # sent before
    reusable: int = 0  # if nothing had been changed
    breaks: Sequence[Break] = ()


class Course:
    """A conversation, as far as it has been shaped."""

    def __init__(self, number: int, *, keeps_salt: bool = True) -> None:
        self.number = number
        self.keeps_salt = keeps_salt  # a salt that lasts for a conversation sets users apart on purpose
        self.text_tells = True  # until the counts show that the log's text is not what was sent
        self.opening: Prompt | None = None  # what it shares without text; by default, its whole first hit
        self.place: Position | None = None  # where its latest text ends
        self.counted = 0  # that text, by our own count
        self.steps = 0
        self.recent = deque[_Shaped](maxlen=RECENT_STEPS)

    @property
    def previous(self) -> _Shaped | None:
        return self.recent[-1] if self.recent else None


class Shaper:
    def __init__(self, tally: MissTally, notes: Notes, mend: frozenset[str] = frozenset()) -> None:
        self._tally = tally
        self._notes = notes
        self._mend = mend
        self._tree = PrefixTree(notes)
        self._root = self._tree.new_root()
        self._server_keeps_replies = False
        self._openings: dict[int, _Shaped] = {}

    def add(self, course: Course, step: DigestedCall) -> StepShape:
        name, call = f"{course.number}.{course.steps}", step.call
        previous = course.previous
        reuse = self._of_text(step, name, previous, course) if step.messages and course.text_tells else None
        if reuse is None:
            self._notes.add(_NO_TEXT, times=bool(previous and not call.hashed))
            reuse = _of_hashes(call.hashed, previous) if call.hashed else self._of_counts(step, name, course)
        prompt = tuple(segment for segment in reuse.prompt if segment.tokens)
        output = Segment(f"{name}:out", step.output_tokens or 0)
        shaped = _Shaped(step, prompt, self._mended(prompt, reuse, name), tokens_in(prompt), output)
        self._tally.add_client(reuse.known, reuse.reusable, reuse.breaks, later=bool(previous))
        if call.usage.cached_tokens is not None:
            self._check_server(shaped, call.usage.cached_tokens, reuse, course)
        if not previous and step.messages and not reuse.earlier and (key := opening_key(step)):
            self._openings[key] = shaped
            if len(self._openings) > MOST_OPENINGS:
                del self._openings[next(iter(self._openings))]
        course.recent.append(shaped)
        course.steps += 1
        delay_s = self._delay_s(previous.step, step) if previous else 0.0
        return StepShape(shaped.mended, output, delay_s, max_tokens=step.max_tokens)

    def _of_text(self, step: DigestedCall, name: str, previous: _Shaped | None, course: Course) -> _Reuse | None:
        added = _added_messages(previous.step, step) if previous else ()
        prompt, known = self._place(step, added, name, course)
        tokens, counted = tokens_in(prompt), course.counted
        if previous and self._text_misleads(previous, step, tokens, known, counted):
            course.text_tells = False
            return None
        known = min(known, tokens - 1)
        if previous and previous.step.messages:
            earlier, breaks = previous, [] if added else list(breaks_between(previous.step, step))
            end = step.last_reply
        elif (first := self._openings.get(opening_key(step) or 0)) and not previous:
            earlier, breaks = first, list(breaks_between_tasks(first.step, step))
            end = len(system_of(step))
            if course.keeps_salt and first.step.salt != step.salt:
                breaks = []
        else:
            return _Reuse(prompt, None, known, known)
        if not breaks:
            return _Reuse(prompt, earlier, known, known)
        scale = tokens / counted
        old = tokens if end is None else round(scale * (step.tokens_before(end) + REPLY_HEADER_TOKENS))
        if previous and breaks[-1].reason.cause != "history_rewritten":
            old = min(tokens, earlier.tokens)
        breaks = [found._replace(tokens=round(scale * found.tokens)) for found in breaks]
        return _Reuse(prompt, earlier, known, min(old, earlier.tokens, tokens - 1), breaks)

    def _text_misleads(self, previous: _Shaped, step: DigestedCall, tokens: int, known: int, counted: int) -> bool:
        """The prompt shrank while its text grew; or its text lost messages, and the server found them all."""
        if tokens < previous.tokens <= known:
            return counted > previous.step.counted_tokens + REPLY_HEADER_TOKENS
        is_clipped = len(step.messages) <= len(previous.step.messages) and known < previous.tokens - PASSING_TOKENS
        return is_clipped and step.hits_the_end_of(previous.step, self._tally.server_block_size)

    def _place(self, step: DigestedCall, added: Sequence[Digest], name: str, course: Course) -> tuple[Prompt, int]:
        """The prompt, and its tokens that were sent before. New text takes up the recorded rest."""
        recorded, previous = step.prompt_tokens, course.previous
        if course.place and added:
            pieces, sizes, counted = _pieces(added, weighs_media=bool(recorded))
            del pieces[0], sizes[0]  # the reply's header, with which the previous prompt ended
            start, course.counted = course.place, course.counted + counted - REPLY_HEADER_TOKENS
        else:
            digests = (step.tools, *step.messages) if step.tools else step.messages
            start, (pieces, sizes, course.counted) = self._root, _pieces(digests, weighs_media=bool(recorded))
            if step.salt:
                pieces.insert(0, hash(step.salt))
                sizes.insert(0, 0)
        start, count = self._tree.follow(start, pieces)
        known, new = tokens_in(start.prompt()), sum(sizes[count:])
        ends: Iterable[int] = accumulate(sizes[count:])
        if recorded and new:
            ends = [round(end * max(0, recorded - known) / new) for end in ends]
        reply = None
        if previous and known == previous.tokens and self._holds_reply(previous, step, recorded or known + new):
            reply, known = previous.output.id, known + previous.output.tokens
        course.place = self._tree.grow(start, pieces[count:], ends, reply)
        prompt = course.place.prompt()
        return first_tokens((*prompt, Segment(name, recorded)), recorded) if recorded else prompt, known

    def _holds_reply(self, earlier: _Shaped, step: DigestedCall, tokens: int) -> bool:
        """Whether a prompt that extends an earlier one goes on with the very tokens that the server generated for it.

        A hit that reaches through the reply proves it. Where no hits are logged, a long reply must come back whole.
        """
        reply, cached = earlier.output.tokens, step.call.usage.cached_tokens
        if not LEAST_REPLY_SHARE * earlier.tokens < reply < tokens - earlier.tokens:
            return False
        if cached and cached > earlier.tokens + max(0, reply - 2 * self._tally.server_block_size):
            self._server_keeps_replies = True
            return True
        if cached is None:
            likely = reply >= LONG_REPLY_TOKENS and bool(step.prompt_tokens)
        else:
            likely = self._server_keeps_replies and cached < earlier.tokens - self._tally.server_block_size
        added = step.messages[len(earlier.step.messages) :] if likely else ()
        if not added or added[0].role != "assistant":
            return False
        return earlier.step.reply_gist in (None, added[0].gist) and 2 * added[0].reply_tokens > reply

    def _of_counts(self, step: DigestedCall, name: str, course: Course) -> _Reuse:
        """Without text, a prompt extends the recent one at whose end its hit ends, or the longest that fits in it.

        A first prompt, or one that shrank, shares only what the server says was cached.
        """
        tokens, cached = step.prompt_tokens, step.cached_tokens
        previous = course.previous
        fitting = [shaped for shaped in course.recent if 0 < shaped.tokens <= tokens and not step.call.compacted]
        if fitting:
            size = self._tally.server_block_size
            earlier = max(reversed(fitting), key=lambda s: (step.hits_the_end_of(s.step, size), s.tokens))
            *start, last = earlier.prompt
            growth, known = tokens - earlier.tokens, min(earlier.tokens, tokens - 1)
            if earlier is previous and self._holds_reply(earlier, step, tokens):
                end, known = [last, Segment(earlier.output.id, growth)], known + earlier.output.tokens
            elif earlier is previous and last.id.endswith((":counted", ":out")):
                end = [Segment(last.id, last.tokens + growth)]
            else:
                end = [last, Segment(f"{name}:counted", growth)]
            return _Reuse((*start, *end), earlier, known, known)
        if previous:
            kept = first_tokens(previous.prompt, min(cached, tokens - 1))
        else:
            kept = first_tokens(course.opening or (Segment("cached", cached),), tokens - 1)
        prompt, known = (*kept, Segment(f"{name}:counted", tokens - tokens_in(kept))), tokens_in(kept)
        if not (previous and step.call.compacted):
            return _Reuse(prompt, previous, known, known)
        breaks = [Break(causes.COMPACTED, known, f"from token {known + 1:,}")]
        return _Reuse(prompt, previous, known, min(previous.tokens, tokens - 1), breaks)

    def _mended(self, prompt: Prompt, reuse: _Reuse, name: str) -> Prompt:
        """The same length, but it keeps the earlier prompt as far as the first break that stays."""
        earlier = reuse.earlier
        if not (self._mend and earlier):
            return prompt
        staying = [found.tokens for found in reuse.breaks if found.reason.cause not in self._mend]
        if len(staying) == len(reuse.breaks) and earlier.mended == earlier.prompt:
            return prompt
        kept = shared_tokens(earlier.prompt, prompt)
        if reuse.breaks and reuse.breaks[0].reason.cause in self._mend:
            kept = max(kept, min([*staying, reuse.reusable]))
        if kept < reuse.known and earlier.mended == earlier.prompt:
            return prompt
        tokens = tokens_in(prompt)
        return first_tokens((*first_tokens(earlier.mended, kept), Segment(f"{name}:mended", tokens)), tokens)

    def _check_server(self, shaped: _Shaped, cached: int, reuse: _Reuse, course: Course) -> None:
        step, earlier = shaped.step, reuse.earlier if course.recent else None
        unlogged = cached - reuse.known - (earlier.output.tokens if earlier else 0)
        unlogged *= unlogged > PASSING_TOKENS + PLACE_ERROR * reuse.known * bool(step.messages)
        self._tally.add_recorded(shaped.tokens, min(cached, shaped.tokens), unlogged, later=bool(earlier))
        if not earlier:
            return
        shared = min(shared_tokens(earlier.prompt, shaped.prompt), shaped.tokens - 1)
        if shared < earlier.tokens - 1 and (
            shared - cached <= PASSING_TOKENS + PLACE_ERROR * shared or any(m.media for m in earlier.step.messages)
        ):
            return
        others = [other for other in course.recent if other is not earlier]
        here, there = step.call.replica, earlier.step.call.replica
        self._tally.add_server(
            Visit(
                shared,
                cached,
                older=[other.tokens + reply for other in others for reply in (0, max(0, other.output.tokens - 1))],
                moved=here != there if here and there else None,
                blind=not (step.messages and course.text_tells),
                suspect=suspect_between(earlier.step, step, cached / shaped.tokens),
                traffic=step.traffic - step.computed_tokens - earlier.step.traffic,
                idle_s=(step.time_s or 0) - (earlier.step.call.end_s or earlier.step.time_s or inf),
            )
        )

    def _delay_s(self, previous: DigestedCall, step: DigestedCall) -> float:
        before, call = previous.call, step.call
        if call.wait_s is not None:
            return call.wait_s
        if call.start_s is not None and before.end_s is not None:
            self._notes.add(_TOO_EARLY, call.where, times=bool(step.messages) and overlap(previous, step))
            return round(max(0.0, call.start_s - before.end_s), 6)
        for now, then in ((call.start_s, before.start_s), (call.end_s, before.end_s)):
            if now is not None and then is not None:
                self._notes.add(_WHOLE_GAP)
                return round(max(0.0, now - then), 6)
        self._notes.add(_NO_TIME)
        return 0.0


def _added_messages(earlier: DigestedCall, later: DigestedCall) -> Sequence[Digest]:
    """Those of a prompt that only goes on with a reply. Placing no more than them keeps a long conversation quick."""
    held = len(earlier.messages)
    same = held and (earlier.salt, earlier.tools) == (later.salt, later.tools)
    follows = earlier.messages is later.stored and earlier.messages[:1] == later.messages[:1]
    same = same and (follows or earlier.messages == later.messages[:held])
    added = later.messages[held:] if same else ()
    return added if added and added[0].role == "assistant" else ()


def _pieces(digests: Iterable[Digest], *, weighs_media: bool) -> "tuple[array[int], array[int], int]":
    """Up to the header of the next reply: their hashes, their weights, and our own count of them all."""
    pieces, sizes, media = array("q"), array("I"), 0
    for digest in digests:
        pieces += digest.pieces
        sizes += digest.tokens
        if digest.media and weighs_media:
            sizes[-1 - digest.media : -1] = array("I", [MEDIA_TOKENS] * digest.media)
            media += digest.media
    pieces.append(hash(REPLY_HEADER))
    sizes.append(REPLY_HEADER_TOKENS)
    return pieces, sizes, sum(sizes) - MEDIA_TOKENS * media


def _of_hashes(prompt: Prompt, previous: _Shaped | None) -> _Reuse:
    if previous is None:
        return _Reuse(prompt)
    known, reusable = shared_tokens(previous.prompt, prompt), min(previous.tokens, tokens_in(prompt) - 1)
    if reusable - known <= PASSING_TOKENS:  # a last, partial block has another hash once it is full
        return _Reuse(prompt, previous, known, known)
    return _Reuse(prompt, previous, known, reusable, [Break(causes.PROMPT_CHANGED, known, f"from token {known + 1:,}")])
