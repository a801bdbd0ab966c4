"""Where a prompt departs from an earlier one, and in what way. Hashes are enough for that; text only adds excerpts."""

import json
from collections.abc import Iterator, Sequence
from itertools import takewhile, zip_longest
from operator import eq
from typing import NamedTuple

from msgspec.structs import replace

from loadgen.core.shape import Segment, StepShape, first_tokens, shared_tokens
from loadgen.workload.apis.anthropic import BILLING_HEADER
from loadgen.workload.traces.misses import causes
from loadgen.workload.traces.misses.causes import Reason
from loadgen.workload.traces.tasks.digests import SYSTEM_ROLES, Digest, DigestedCall

PASSING_TOKENS = 128  # a last message this short may differ next time: it is where a clock belongs
EXCERPT_BEFORE, EXCERPT_AFTER = 24, 16
MOST_PLACES = 5
STEP_CHARS, LONGEST_CHANGE = 40, 10_000


class Break(NamedTuple):
    reason: Reason
    tokens: int  # in the later prompt before it, by our own count
    place: str
    before: Digest | None = None
    after: Digest | None = None
    further: Sequence[tuple[Digest, Digest]] = ()  # the system messages that follow it

    def other_excerpts(self) -> list[tuple[str, str]]:
        """Of each place after the first in which the system prompt differs."""
        pairs = [(a.json, b.json) for a, b in ((self.before, self.after), *self.further) if a and b]
        return [found for a, b in pairs if a and b for found in _differences(_readable(a), _readable(b))][1:]

    def excerpts(self) -> tuple[int, str, str] | None:
        """The first character that differs, counted from 1, and a few words round it from either text."""
        if not (self.before and self.before.json and self.after and self.after.json):
            return None
        before, after = _readable(self.before.json), _readable(self.after.json)
        if self.reason == causes.TOOLS_REORDERED or (self.after.role == "tools" and _names(before) != _names(after)):
            before, after = _names(before), _names(after)
        at = _alike(before, after)
        return at + 1, _excerpt(before, at), _excerpt(after, at)


def breaks_between(earlier: DigestedCall, later: DigestedCall) -> Iterator[Break]:
    """In the order of the prompt. Each is found as if those before it were mended."""
    yield from _opening_breaks(earlier, later, causes.SYSTEM_CHANGED)
    start, skipped = len(system_of(later)), len(system_of(earlier))
    old, new = earlier.messages[skipped:], later.messages[start:]
    if (index := _first_difference(old, new[: len(old)])) is None:
        return
    before, after = old[index], new[index] if index < len(new) else None
    passing = index == len(old) - 1 and before.role != "tool" and len(new) > len(old)
    if not (passing and sum(before.tokens) - _alike_tokens(before, after) <= PASSING_TOKENS):
        tokens = later.tokens_before(start + index) + _alike_tokens(before, after)
        reason = _rewrite(before, after, shorter=len(new) <= len(old))
        yield Break(reason, tokens, f"from message {start + index + 1}", before, after)


def breaks_between_tasks(earlier: DigestedCall, later: DigestedCall) -> Iterator[Break]:
    """Two system prompts count as versions of one where most of what follows their difference is the same."""
    ours, theirs = system_of(earlier), system_of(later)
    if (index := _first_difference(ours, theirs)) is not None:
        tokens = sum(sum(message.tokens) for message in theirs[index:])
        rest = tokens - _alike_tokens(ours[index], theirs[index]) if index < min(len(ours), len(theirs)) else tokens
        alike = _alike(ours[-1].marks, theirs[-1].marks)
        if 2 * sum(theirs[-1].tokens) * alike < rest * len(theirs[-1].marks):
            return
    yield from _opening_breaks(earlier, later, causes.SYSTEM_OF_EACH_TASK)


def opening_key(step: DigestedCall) -> int | None:
    """The same for tasks that could share their tools and system prompt."""
    ending = [mark for message in system_of(step)[-1:] for mark in message.marks[:1]]
    return hash((step.tools and step.tools.calls, *ending)) if step.tools or ending else None


def system_of(step: DigestedCall) -> list[Digest]:
    return list(takewhile(lambda message: message.role in SYSTEM_ROLES, step.messages))


def _opening_breaks(earlier: DigestedCall, later: DigestedCall, system_reason: Reason) -> Iterator[Break]:
    if earlier.salt != later.salt:
        yield Break(causes.SALT, 0, "the whole prompt")
    before, after = earlier.tools, later.tools
    if (before and before.pieces) != (after and after.pieces):
        yield Break(_tools_change(before, after), _alike_tokens(before, after), "the tools", before, after)
    ours, theirs = system_of(earlier), system_of(later)
    if (index := _first_difference(ours, theirs)) is not None:
        before, after = (system[index] if index < len(system) else None for system in (ours, theirs))
        tokens = _alike_tokens(before, after)
        in_header = after and after.json and BILLING_HEADER.encode() in after.json[:80] and tokens <= after.tokens[0]
        reason = causes.BILLING_HEADER if in_header else system_reason
        further = list(zip(ours[index + 1 :], theirs[index + 1 :], strict=False))
        yield Break(reason, later.tokens_before(index) + tokens, "the system prompt", before, after, further)


def _tools_change(before: Digest | None, after: Digest | None) -> Reason:
    if not (before and after and before.gist == after.gist):
        return causes.TOOLS_CHANGED
    return causes.TOOLS_REORDERED if set(before.marks) == set(after.marks) else causes.TOOLS_RESPELT


def _rewrite(before: Digest, after: Digest | None, *, shorter: bool) -> Reason:
    if after and before.media and before.role == after.role and before.pieces[-2] != after.pieces[-2]:
        return causes.MEDIA_DROPPED
    if after and before.gist == after.gist:
        return causes.JSON_RESPELT if before.reasoning == after.reasoning else causes.REASONING_DROPPED
    if after is None or shorter or before.role != after.role or before.calls != after.calls:
        return causes.COMPACTED
    return causes.RESULTS_MASKED if before.role == "tool" else causes.MESSAGE_EDITED


def _first_difference(ours: Sequence[Digest], theirs: Sequence[Digest]) -> int | None:
    if ours == theirs:
        return None
    for index, (one, other) in enumerate(zip_longest(ours, theirs)):
        if one is not other and (one is None or other is None or one.pieces != other.pieces):
            return index
    return None


def _alike(ours: Sequence[object], theirs: Sequence[object]) -> int:
    return sum(takewhile(bool, map(eq, ours, theirs)))


def _alike_tokens(before: Digest | None, after: Digest | None) -> int:
    if not (before and after):
        return 0
    return sum(after.tokens[: _alike(before.pieces, after.pieces)])


def _differences(before: str, after: str) -> Iterator[tuple[str, str]]:
    """After each, the texts fall into step again at the first stretch that both hold."""
    ours = theirs = 0
    for _ in range(MOST_PLACES):
        alike = _alike(before[ours:], after[theirs:])
        ours, theirs = ours + alike, theirs + alike
        if (ours, theirs) == (len(before), len(after)):
            return
        yield _excerpt(before, ours), _excerpt(after, theirs)
        for start in range(ours, min(len(before) - STEP_CHARS, ours + LONGEST_CHANGE), STEP_CHARS):
            if (again := after.find(before[start : start + STEP_CHARS], theirs, theirs + 2 * LONGEST_CHANGE)) >= 0:
                ours, theirs = start, again
                break
        else:
            return


def _readable(sent: bytes) -> str:
    """A message's reasoning, text and calls in a row; tools stay JSON."""
    if not isinstance(message := json.loads(sent), dict):
        return sent.decode()
    calls = (f"{call['function']['name']} {call['function']['arguments']}" for call in message.get("tool_calls", ()))
    reasoning = message.get("reasoning") or message.get("reasoning_content")
    return " ".join(filter(None, (reasoning, message["content"], *calls)))


def _names(tools: str) -> str:
    return ", ".join(tool["function"]["name"] for tool in json.loads(tools))


def _excerpt(text: str, at: int) -> str:
    """On one line, from the start of a word to the end of one, and with nothing that could steer a terminal."""
    start, end = max(0, at - EXCERPT_BEFORE), at + EXCERPT_AFTER
    head, tail = text[start:at], text[at : end + EXCERPT_AFTER]
    if start and len(words := head.split(maxsplit=1)) == 2:
        head = words[1]
    if len(text) > end + EXCERPT_AFTER:
        tail = tail[:EXCERPT_AFTER] + "".join(takewhile(lambda char: not char.isspace(), tail[EXCERPT_AFTER:])) + "…"
    shown = "…" * bool(start) + " ".join((head + tail).split())
    return "".join(char if char.isprintable() else "?" for char in shown)


def mended_steps(steps: Sequence[StepShape]) -> tuple[StepShape, ...]:
    """For a saved workload, which no longer says why a prompt changed: as if each had kept the one before it."""
    mended: list[StepShape] = []
    for previous, step in zip((None, *steps), steps, strict=False):
        prompt, tokens = step.prompt, step.prompt_tokens
        if previous:
            shared = shared_tokens((*previous.prompt, previous.output), prompt)
            kept = min(previous.prompt_tokens, tokens - 1)
            if kept - shared > PASSING_TOKENS or mended[-1].prompt != previous.prompt:
                start = first_tokens((*mended[-1].prompt, previous.output), max(kept, shared))
                prompt = first_tokens((*start, Segment(f"{step.output.id}:mended", tokens)), tokens)
        mended.append(replace(step, prompt=prompt, subagents=tuple(map(mended_steps, step.subagents))))
    return tuple(mended)
