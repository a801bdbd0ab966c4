"""A conversation's calls as steps: how long each prompt is, what it shares, and why it shares no more."""

from array import array
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import accumulate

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
from loadgen.workload.traces.misses.diagnosis import MissTally
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.tasks.digests import DigestedCall
from loadgen.workload.traces.tasks.prefix_tree import PrefixTree

RECENT_STEPS = 8
MOST_OPENINGS = 1000
PLACE_ERROR = 0.1  # of where two texts part, when our count is stretched to the server's

_NO_TIME = "Steps without a `timestamp` {} follow the one before at once. --tool-delay adds a wait."
_NO_TEXT = (
    "Steps whose whole text is not in the log {} are assumed to extend an earlier prompt, so a change inside the "
    "prompt shows only in the server's cached tokens."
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
        self.text_tells = True  # until a prompt shrinks while its text grows: then it was cut out of the log's sight
        self.steps = 0
        self.recent = deque[_Shaped](maxlen=RECENT_STEPS)


class Shaper:
    def __init__(self, tally: MissTally, notes: Notes, mend: frozenset[str] = frozenset()) -> None:
        self._tally = tally
        self._notes = notes
        self._mend = mend
        self._tree = PrefixTree(notes)
        self._root = self._tree.new_root()
        self._openings: dict[int, _Shaped] = {}

    def add(self, course: Course, step: DigestedCall) -> StepShape:
        """The next prompt holds the recorded reply, not the model's, so no prompt names an output."""
        name, call = f"{course.number}.{course.steps}", step.call
        previous = course.recent[-1] if course.recent else None
        reuse = self._of_text(step, name, previous, course) if step.messages and course.text_tells else None
        if reuse is None:
            self._notes.add(_NO_TEXT, times=bool(previous and not call.hashed))
            reuse = _of_hashes(call.hashed, previous) if call.hashed else _of_counts(step, name, course)
        prompt = tuple(segment for segment in reuse.prompt if segment.tokens)
        shaped = _Shaped(step, prompt, self._mended(prompt, reuse, name), tokens_in(prompt))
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
        output = Segment(f"{name}:out", step.output_tokens or 0)
        return StepShape(shaped.mended, output, delay_s, max_tokens=step.max_tokens)

    def _of_text(self, step: DigestedCall, name: str, previous: _Shaped | None, course: Course) -> _Reuse | None:
        prompt, known, counted = self._place(step, name)
        tokens = tokens_in(prompt)
        if (
            previous
            and tokens < previous.tokens <= known
            and counted > previous.step.counted_tokens + REPLY_HEADER_TOKENS
        ):
            course.text_tells = False
            return None
        known = min(known, tokens - 1)
        if previous and previous.step.messages:
            earlier, breaks = previous, list(breaks_between(previous.step, step))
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

    def _place(self, step: DigestedCall, name: str) -> tuple[Prompt, int, int]:
        """The prompt, its tokens that were sent before, and our own count. New text takes up the recorded rest."""
        pieces, sizes = (array("q", [hash(step.salt)]), array("I", [0])) if step.salt else (array("q"), array("I"))
        for digest in (step.tools, *step.messages) if step.tools else step.messages:
            pieces += digest.pieces
            sizes += digest.tokens
        pieces.append(hash(REPLY_HEADER))
        sizes.append(REPLY_HEADER_TOKENS)
        start, count = self._tree.follow(self._root, pieces)
        known, recorded = tokens_in(start.prompt()), step.call.usage.prompt_tokens
        ends: Iterable[int] = accumulate(sizes[count:])
        if recorded and (new := sum(sizes[count:])):
            ends = [round(end * max(0, recorded - known) / new) for end in ends]
        prompt = self._tree.grow(start, pieces[count:], ends).prompt()
        return first_tokens((*prompt, Segment(name, recorded)), recorded) if recorded else prompt, known, sum(sizes)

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
        self._tally.add_recorded(shaped.tokens, min(cached, shaped.tokens))
        if not course.recent or not (earlier := reuse.earlier):
            return
        shared = min(shared_tokens(earlier.prompt, shaped.prompt), shaped.tokens - 1)
        if shared < earlier.tokens - 1 and shared - cached <= PASSING_TOKENS + PLACE_ERROR * shared:
            return
        others = [other for other in course.recent if other is not earlier]
        older = [other.tokens + reply for other in others for reply in (0, (other.step.output_tokens or 1) - 1)]
        here, there = shaped.step.call.replica, earlier.step.call.replica
        moved = here != there if here and there else None
        self._tally.add_server(
            shared, cached, older, moved=moved, blind=not (shaped.step.messages and course.text_tells)
        )

    def _delay_s(self, previous: DigestedCall, step: DigestedCall) -> float:
        before, call = previous.call, step.call
        if call.wait_s is not None:
            return call.wait_s
        if call.start_s is not None and before.end_s is not None:
            return round(max(0.0, call.start_s - before.end_s), 6)
        for now, then in ((call.start_s, before.start_s), (call.end_s, before.end_s)):
            if now is not None and then is not None:
                self._notes.add(_WHOLE_GAP)
                return round(max(0.0, now - then), 6)
        self._notes.add(_NO_TIME)
        return 0.0


def _of_hashes(prompt: Prompt, previous: _Shaped | None) -> _Reuse:
    if previous is None:
        return _Reuse(prompt)
    known, reusable = shared_tokens(previous.prompt, prompt), min(previous.tokens, tokens_in(prompt) - 1)
    if reusable - known <= PASSING_TOKENS:  # a last, partial block has another hash once it is full
        return _Reuse(prompt, previous, known, known)
    return _Reuse(prompt, previous, known, reusable, [Break(causes.PROMPT_CHANGED, known, f"from token {known + 1:,}")])


def _of_counts(step: DigestedCall, name: str, course: Course) -> _Reuse:
    """Without text, a prompt is taken to extend the longest recent one that fits in it.

    A first prompt, or one that shrank, shares only what the server says was cached.
    """
    tokens = step.call.usage.prompt_tokens or 0
    fitting = [shaped for shaped in course.recent if 0 < shaped.tokens <= tokens and not step.call.compacted]
    if fitting:
        earlier = max(reversed(fitting), key=lambda shaped: shaped.tokens)
        *start, last = earlier.prompt
        growth, known = tokens - earlier.tokens, min(earlier.tokens, tokens - 1)
        at_its_end = earlier is course.recent[-1] and last.id.endswith(":counted")
        end = [Segment(last.id, last.tokens + growth)] if at_its_end else [last, Segment(f"{name}:counted", growth)]
        return _Reuse((*start, *end), earlier, known, known)
    previous = course.recent[-1] if course.recent else None
    known = min(step.call.usage.cached_tokens or 0, max(0, tokens - 1))
    kept = first_tokens(previous.prompt if previous else (Segment("cached", known),), known)
    prompt, known = (*kept, Segment(f"{name}:counted", tokens - tokens_in(kept))), tokens_in(kept)
    if not (previous and step.call.compacted):
        return _Reuse(prompt, previous, known, known)
    breaks = [Break(causes.COMPACTED, known, f"from token {known + 1:,}")]
    return _Reuse(prompt, previous, known, min(previous.tokens, tokens - 1), breaks)
