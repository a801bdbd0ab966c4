"""What loggers and gateways get wrong, where only the rest of the log shows it."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import pairwise
from math import gcd
from statistics import median_low

from msgspec.structs import replace

from loadgen.workload.traces.calls import Call, CallUsage
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.tasks.digests import DigestedCall

SMALLEST_BLOCK = 16  # a finer divisor is that of an API which counts single tokens
USUAL_LARGEST_BLOCK = 128  # OpenAI's
LEAST_HITS = 5  # distinct sizes of hit, before their common divisor is taken for the server's block
LEAST_VOTES = 2
MOST_SPAN_S = 20 * 365 * 86_400
PROBE_TOKENS = 128  # with room for a template's own system prompt
TINY_TOKENS = 48  # of prompt and reply together, whatever they say
LEAST_PROBES = 3

FAILED = "Requests that were logged as failed {} were skipped."
UNKNOWN = "Calls with neither messages nor token counts {} were skipped."
_COPIES = "Calls that the log holds twice {} were counted once."
_UNSET = "Calls whose time was never set, such as one in 1970, {} are placed by their length, and have no waits."
_UNANSWERED = "Requests that got no answer and were sent again {} are taken for failures, and were skipped."
_HIDDEN = "Calls whose text is a placeholder or is mostly missing {} are read by their token counts alone."
_ADDED = "The log's prompt counts leave out the cached tokens, so those were added {}."
_TAKEN_OFF = "The log's `input_tokens` already hold the cached tokens, as its hits show, so those were not added {}."
_PROBES = "Short requests that keep coming and lead nowhere {} are taken for health checks, and were skipped."


def repaired(steps: list[DigestedCall], notes: Notes) -> list[DigestedCall]:
    """The calls that reached a server and were answered, each once."""
    _forget_unset_times([step.call for step in steps], notes)
    steps = _without_failed_attempts(list(_each_once(steps, notes)), notes)
    _forget_sessions_of_one([step.call for step in steps])
    _fill_in_zeros([step.call for step in steps])
    _mark_hidden_text(steps, notes)
    known = [step for step in steps if not step.hides_text or step.prompt_tokens]
    notes.add(UNKNOWN, times=len(steps) - len(known))
    return known


def _forget_unset_times(calls: Sequence[Call], notes: Notes) -> None:
    """Go writes the year 1 for a missing time, and most others 1970."""
    times = [time for call in calls for time in (call.start_s, call.end_s) if time is not None]
    if not times or max(times) - min(times) < MOST_SPAN_S:
        return
    usual = median_low([time for time in times if time > MOST_SPAN_S] or times)
    for call in calls:
        start_s, end_s = (None if t is None or abs(t - usual) > MOST_SPAN_S else t for t in (call.start_s, call.end_s))
        notes.add(_UNSET, call.where, times=(start_s, end_s) != (call.start_s, call.end_s))
        call.start_s, call.end_s = start_s, end_s


def _each_once(steps: Iterable[DigestedCall], notes: Notes) -> Iterator[DigestedCall]:
    """Without an id, only a time finer than a second tells a copy from a twin."""
    seen = set()
    for step in steps:
        call, time_s = step.call, step.time_s
        name, call.id = call.id, None
        if time_s is not None and (name or time_s % 1) and not call.hashed:
            when = int(time_s) if name else (time_s, call.end_s, call.session, call.conversation)
            if (key := hash((name, when, call.usage, step.request_key, step.reply_gist))) in seen:
                notes.add(_COPIES, call.where)
                continue
            seen.add(key)
        yield step


def _without_failed_attempts(steps: list[DigestedCall], notes: Notes) -> list[DigestedCall]:
    """Whatever the error looked like, if it was logged at all."""
    answered = sum(step.answered for step in steps)
    if not len(steps) <= 3 * answered < 3 * len(steps):
        return steps
    keys = {step.request_key for step in steps if step.answered}
    kept = [step for step in steps if step.answered or step.request_key not in keys]
    notes.add(_UNANSWERED, times=len(steps) - len(kept))
    return kept


def _forget_sessions_of_one(calls: Sequence[Call]) -> None:
    """LiteLLM and tracers make up a session for each call whose client names none."""
    sizes = Counter[str | None](call.session for call in calls if call.session)
    if len(sizes) > 0.9 * sizes.total():
        for call in calls:
            call.session = call.session if sizes[call.session] > 1 else None


def _fill_in_zeros(calls: Sequence[Call]) -> None:
    """A log that has hits and never a 0 leaves its zeros out, as tracers and earlier versions of vLLM do."""
    if (hits := _hits(calls)) and 0 not in hits:
        for call in calls:
            if call.usage.prompt_tokens and call.usage.cached_tokens is None:
                call.usage = replace(call.usage, cached_tokens=0)


def _hits(calls: Iterable[Call]) -> set[int]:
    return {call.usage.cached_tokens for call in calls if call.usage.cached_tokens is not None}


def block_size_in(calls: Iterable[Call]) -> int | None:
    """A few hits may have any divisor by chance, so of theirs only a usual one is believed."""
    hits = _hits(calls) - {0}
    common = gcd(*hits) if len(hits) >= LEAST_HITS else gcd(*hits, USUAL_LARGEST_BLOCK) * bool(hits)
    return common if common >= SMALLEST_BLOCK else None


def _mark_hidden_text(steps: Sequence[DigestedCall], notes: Notes) -> None:
    """A question is a placeholder if it looks like one, or if the same request was counted as two lengths."""
    lengths: dict[int, int] = {}
    hidden: set[int] = set()
    clipped = _sessions_without_history(steps)
    for step in steps:
        if step.messages and (tokens := step.prompt_tokens):
            key = hash((step.request_key, step.tools and step.tools.key, step.call.model, step.settings))
            if abs(lengths.setdefault(key, tokens) - tokens) > SMALLEST_BLOCK and tokens > 2 * step.counted_tokens:
                hidden.update(message.key for message in step.messages if message.role == "user")
    for step in steps:
        asked = (message.is_placeholder or message.key in hidden for message in step.messages if message.role == "user")
        step.hides_text = (next(asked, False) and all(asked)) or bool(step.messages and step.call.session in clipped)
        notes.add(_HIDDEN, step.call.where, times=step.hides_text)


def _sessions_without_history(steps: Sequence[DigestedCall]) -> set[str | None]:
    """Those whose logger kept only each request's newest message. Calls of no session need hits to be joined by."""
    with_history = {step.call.session for step in steps if step.last_reply is not None}
    votes = Counter[str | None]()
    for step in steps:
        usage, session = step.call.usage, step.call.session
        if step.messages and session not in with_history and (session or usage.cached_tokens):
            votes[session] += 1 if (usage.prompt_tokens or 0) > 2 * step.counted_tokens + PROBE_TOKENS else -1
    return {session for session, count in votes.items() if count > 0}


def in_order(steps: list[DigestedCall]) -> bool:
    """Sorts them by the clock, if most have a time. One without follows the next shorter prompt of its session."""
    untimed = [step for step in steps if step.time_s is None]
    sessions = {_session(step): list[tuple[int, float]]() for step in untimed}
    for step in steps if untimed else ():
        if step.time_s is not None and _session(step) in sessions:
            sessions[_session(step)].append((step.prompt_tokens or len(step.messages), step.time_s))
    if 2 * len(untimed) > len(steps) or None in sessions:
        return False
    previous_s = 0.0
    for step in steps if untimed else ():
        if step.time_s is not None:
            previous_s = step.time_s
        elif not (timed := sessions[_session(step)]):  # so it stays where the log has it
            timed.append((0, previous_s))
    for timed in sessions.values():
        timed.sort()

    def when(step: DigestedCall) -> tuple[float, int]:
        if step.time_s is not None:
            return step.time_s, len(step.messages)
        timed, size = sessions[_session(step)], step.prompt_tokens or len(step.messages)
        if shorter := bisect_right(timed, (size, 0.0)):
            return timed[shorter - 1][1], 2**32 + size
        return timed[0][1], size - 2**32

    steps.sort(key=when)
    return True


def _session(step: DigestedCall) -> str | None:
    return step.call.conversation or step.call.session


def recount_prompts(conversations: Sequence[Sequence[DigestedCall]], slack: int, notes: Notes) -> None:
    """A gateway may count cached tokens into a prompt where its API does not, or the other way round.

    A hit ends where the prompt before it did, so each pair of calls votes on how that prompt is to be read.
    """
    votes = defaultdict[Hashable, Counter[int]](Counter)
    calls = [step.call for steps in conversations for step in steps if _apart(step.call.usage)]
    for call in calls:
        votes[call.model][1] += LEAST_VOTES * call.usage.left_out_cached
        if call.usage.left_out_cached or 2 * _apart(call.usage) > (call.usage.prompt_tokens or 0):
            votes[call.model][-1] -= len(calls)
    for earlier, later in (pair for steps in conversations for pair in pairwise(steps)) if calls else ():
        usage, cached = earlier.call.usage, later.cached_tokens
        if _apart(usage) > 2 * slack and cached > (usage.cached_tokens or 0) and not usage.left_out_cached:
            ends = {sign: (usage.prompt_tokens or 0) + sign * _apart(usage) for sign in (0, 1, -1)}
            fits = (sign for sign, end in ends.items() if -slack <= cached - end <= (earlier.output_tokens or 0))
            votes[earlier.call.model][next(fits, 0)] += 1
    for call in calls:
        ((sign, count),) = votes[call.model].most_common(1)
        if call.usage.left_out_cached:
            notes.add(_ADDED, call.where)
        elif sign and count >= LEAST_VOTES:
            notes.add(_ADDED if sign > 0 else _TAKEN_OFF, call.where)
            call.usage = replace(call.usage, prompt_tokens=(call.usage.prompt_tokens or 0) + sign * _apart(call.usage))


def _apart(usage: CallUsage) -> int:
    return (usage.cached_tokens or 0) + usage.written_tokens


def without_probes(conversations: list[list[DigestedCall]], notes: Notes) -> list[list[DigestedCall]]:
    """A log of nothing else is somebody's benchmark, and stays."""
    keys = list(map(_probe_key, conversations))
    counts = Counter[int | None]()
    for key, steps in zip(keys, conversations, strict=True):
        counts[key] += len(steps)
    probes = {key for key, count in counts.items() if key is not None and count >= LEAST_PROBES}
    if not probes or counts[None] == 0:
        return conversations
    notes.add(_PROBES, times=sum(counts[key] for key in probes))
    return [steps for key, steps in zip(keys, conversations, strict=True) if key not in probes]


def _probe_key(steps: Sequence[DigestedCall]) -> int | None:
    """The same for conversations that only repeat one request, short or for one token, and for all that are tiny."""
    first = steps[0]
    if first.tools or first.call.hashed or any(step.messages != first.messages for step in steps) or first.last_reply:
        return None
    if all(0 < step.prompt_tokens <= TINY_TOKENS - (step.output_tokens or 0) for step in steps):
        return 0
    is_short = (first.prompt_tokens or first.counted_tokens) <= PROBE_TOKENS or first.output_tokens == 1
    return first.request_key if first.messages and is_short else None
