"""Which conversation a call belongs to.

A log may name it. Otherwise a request continues the conversation whose latest messages are a prefix of its own. Where
the agent cut or rewrote its history there is none, and the conversation is found by its newest turn, which agents keep.

A request that equals a conversation's latest is either a retry or another task that has run alike so far. It is
followed as a conversation of its own, which `repeats` the other until it goes its own way.

Without text there are only sessions, times and counts: a call cannot continue one that has not ended, and its cached
tokens end where the call before it did.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate, islice, pairwise

from msgspec import Struct

from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.tasks.digests import SYSTEM_ROLES, Digest, DigestedCall

MOST_LOOK_ALIKES = 64
CLOCK_ERROR_S = 1.0
LONGEST_GUESSED_WAIT_S = 3600
LEAST_USUAL_STEPS = 5
ROOM = 1.25  # beyond the 99th percentile of the waits and growths that hits have proved


class Thread(Struct, eq=False, gc=False):
    """A conversation, as far as it has been joined."""

    latest: DigestedCall
    repeats: "Thread | None" = None
    retried: DigestedCall | None = None  # what its first call repeated
    starts_midway: bool = False
    ran_beside: bool = False  # another call of its session
    keys: tuple[Hashable, ...] = ()


class _Waiting:
    """Threads by what their next request should hold. Of those that wait for the same, the earliest comes first."""

    def __init__(self) -> None:
        self._threads: dict[Hashable, Thread | OrderedDict[Thread, None]] = {}

    def all(self, key: Hashable) -> Iterator[Thread]:
        held = self._threads.get(key, ())
        return iter([held]) if isinstance(held, Thread) else iter(held)

    def latest(self, key: Hashable) -> list[Thread]:
        held = self._threads.get(key, ())
        return [held] if isinstance(held, Thread) else list(islice(reversed(held), MOST_LOOK_ALIKES))

    def first(self, key: Hashable, reply: Digest | None = None) -> Thread | None:
        """Of those that began alike, the one that was given this reply."""
        if key not in self._threads:
            return None
        threads = list(islice(self.all(key), MOST_LOOK_ALIKES if reply else 1))
        return next((thread for thread in threads if reply and thread.latest.reply_gist == reply.gist), threads[0])

    def add(self, key: Hashable, thread: Thread) -> None:
        if (held := self._threads.setdefault(key, thread)) is not thread:
            others = self._threads[key] = OrderedDict({held: None}) if isinstance(held, Thread) else held
            others[thread] = None

    def remove(self, key: Hashable, thread: Thread) -> None:
        held = self._threads[key]
        if isinstance(held, Thread) or len(held) == 1:
            del self._threads[key]
        else:
            del held[thread]


class Joiner:
    def __init__(self, block_size: int = 16, notes: Notes | None = None) -> None:
        self._waiting = _Waiting()
        self._block_size = block_size
        self._notes = notes or Notes()

    def add(self, step: DigestedCall) -> Thread:
        call = step.call
        if name := call.conversation:
            return self._move_on(self._waiting.first(name) or Thread(step), step, (name,))
        if not step.messages or (step.hides_text and (call.session or call.usage.cached_tokens is not None)):
            return self._in_session(step) if call.session else self._by_its_hit(step)
        tools = step.tools.key if step.tools else 0
        prefixes = list(accumulate(step.messages, lambda before, m: hash((before, m.key)), initial=tools))
        twin = self._waiting.first(prefixes[-1])
        if thread := self._continued(step, prefixes, rewritten=not twin):
            thread.repeats = thread.repeats if twin else None
        elif twin and _is_retry(twin.latest, step):
            thread = Thread(step, repeats=twin.repeats or twin, retried=twin.latest)
        else:
            thread = self._compacted(step) or Thread(step, starts_midway=step.last_reply is not None)
        keys: list[Hashable] = [prefixes[-1], _newest_turn(step.messages)]
        keys += [("answered", answer)] if (answer := step.reply_calls or step.reply_gist) else []
        keys += _kinship(step) if step.last_reply is not None else []
        return self._move_on(thread, step, tuple(keys))

    def close(self, thread: Thread) -> None:
        for key in thread.keys:
            self._waiting.remove(key, thread)
        thread.keys = ()

    def _in_session(self, step: DigestedCall) -> Thread:
        """Of the session's conversations that wait, the one that its hit points at, or the longest that fits in it."""
        threads, tokens = self._waiting.latest(key := ("in", step.call.session)), step.prompt_tokens

        def likeness(thread: Thread) -> tuple[bool, int]:
            earlier = thread.latest.prompt_tokens
            return step.hits_the_end_of(thread.latest, self._block_size), earlier * (earlier <= tokens)

        fans_out = any(_are_siblings(thread.latest, step) for thread in threads[:1])
        waiting = [t for t in threads if not (fans_out or overlap(t.latest, step)) or likeness(t)[0]]
        thread = waiting[0] if len(waiting) == 1 else max(waiting, key=likeness, default=None)
        if thread and _is_an_aside(step, thread.latest):
            return self._move_on(Thread(step), step, (key,))
        return self._move_on(thread or Thread(step, ran_beside=bool(threads)), step, (key,))

    def _by_its_hit(self, step: DigestedCall) -> Thread:
        if (cached := step.call.usage.cached_tokens) is None:
            return Thread(step)
        size, tokens = self._block_size, step.prompt_tokens
        likely = [
            thread
            for block in (cached // size, cached // size + 1)
            for thread in self._waiting.latest(("left", block))
            if step.hits_the_end_of(thread.latest, self._block_size)
            and not overlap(thread.latest, step)
            and thread.latest.call.model == step.call.model
            and (step.time_s or 0) - (thread.latest.time_s or 0) < LONGEST_GUESSED_WAIT_S
        ]
        exact = [thread for thread in likely if thread.latest.prompt_tokens // size == cached // size]
        thread = max(exact or likely, key=lambda thread: thread.latest.order, default=None) or Thread(step)
        ends = {tokens // size, (tokens + (step.output_tokens or 1) - 1) // size}
        return self._move_on(thread, step, tuple(("left", block) for block in ends))

    def _continued(self, step: DigestedCall, prefixes: Sequence[int], *, rewritten: bool) -> Thread | None:
        messages, last_reply = step.messages, step.last_reply
        for held in range(len(messages) - 1, 0, -1):
            reply = messages[held]
            thread = self._waiting.first(prefixes[held], reply)
            if not thread and held == last_reply and rewritten:
                thread = self._waiting.first(_newest_turn(messages[:held]), reply)
                thread = thread or self._waiting.first(("answered", reply.calls or reply.gist))
            if thread:
                if reply.role == "assistant" and (thread.latest.output_tokens or 0) <= 1:
                    thread.latest.hear(reply, self._notes)
                return thread
            if held == last_reply and not rewritten:
                break
        return None

    def _compacted(self, step: DigestedCall) -> Thread | None:
        """A shorter prompt with a summary goes on from a longer one that has its session or its first question."""
        if not any(message.speaks_of_a_summary for message in step.messages if message.role not in SYSTEM_ROLES):
            return None
        longer = [
            thread
            for key in _kinship(step)
            for thread in islice(self._waiting.all(key), MOST_LOOK_ALIKES)
            if len(step.messages) < len(thread.latest.messages) and step.counted_tokens < thread.latest.counted_tokens
        ]
        return max(longer, key=lambda thread: thread.latest.order, default=None)

    def _move_on(self, thread: Thread, step: DigestedCall, keys: tuple[Hashable, ...]) -> Thread:
        self.close(thread)
        thread.latest, thread.keys = step, keys
        for key in keys:
            self._waiting.add(key, thread)
        return thread


def mend_breaks(threads: dict[Thread, list[DigestedCall]]) -> None:
    """Calls that were joined by their hits part at each miss.

    So one that begins a conversation goes on from one that ended, if it waited and grew as the log's other steps do.
    """
    pieces = [(thread, calls) for thread, calls in threads.items() if calls[0].is_anonymous]
    usual = [_step_between(*pair) for _, calls in pieces for pair in pairwise(calls)]
    if len(usual) < max(LEAST_USUAL_STEPS, len(pieces)):
        return
    most_wait_s, most_growth = (ROOM * sorted(sizes)[len(sizes) * 99 // 100] for sizes in zip(*usual, strict=True))
    shortest = min(calls[0].prompt_tokens for _, calls in pieces if len(calls) > 1) / ROOM
    ends = sorted((calls[-1].ended_s or 0, calls[-1].order, calls[-1]) for _, calls in pieces)
    owners = {calls[-1].order: thread for thread, calls in pieces if calls[-1].prompt_tokens >= shortest}
    for thread, calls in pieces if most_wait_s else ():
        first, place = calls[0], bisect_left(ends, ((calls[0].time_s or 0) + CLOCK_ERROR_S,))
        fitting = (
            (wait_s / most_wait_s + growth / most_growth, order)
            for _, order, last in ends[max(0, place - MOST_LOOK_ALIKES) : place]
            if order in owners and order < first.order and last.call.model == first.call.model
            for wait_s, growth in [_step_between(last, first)]
            if wait_s <= most_wait_s and (last.output_tokens or 0) < growth <= most_growth
        )
        if best := min(fitting, default=None):
            owner = owners[calls[-1].order] = owners.pop(best[1])
            threads[owner] += threads.pop(thread)


def _step_between(earlier: DigestedCall, later: DigestedCall) -> tuple[float, int]:
    return max(0.0, (later.time_s or 0) - (earlier.ended_s or 0)), later.prompt_tokens - earlier.prompt_tokens


def _are_siblings(earlier: DigestedCall, later: DigestedCall) -> bool:
    """The later prompt has no room for the earlier reply, and its hit shows that they share only their opening."""
    lacks_reply = 0 < abs(later.prompt_tokens - earlier.prompt_tokens) < (earlier.output_tokens or 0)
    return lacks_reply and 0 < 2 * later.cached_tokens < earlier.prompt_tokens


def _is_an_aside(step: DigestedCall, latest: DigestedCall) -> bool:
    """A much shorter prompt for another model, as for a title, is no step of the conversation."""
    return step.call.model != latest.call.model and 2 * step.prompt_tokens < latest.prompt_tokens


def _kinship(step: DigestedCall) -> list[Hashable]:
    said = [message for message in step.messages[:4] if message.role not in SYSTEM_ROLES]
    first_question = [("asked", said[0].key)] if len(said) > 1 and not said[0].speaks_of_a_summary else []
    return [*first_question, *([("session", step.call.session)] if step.call.session else [])]


def _is_retry(first: DigestedCall, second: DigestedCall) -> bool:
    """Not if the first was answered and has no history, or was still at work: those are probes and samples."""
    its_own = first.answered and (first.last_reply is None or overlap(first, second))
    return first.call.session == second.call.session and not its_own


def overlap(earlier: DigestedCall, later: DigestedCall) -> bool:
    """By more than stamps of whole seconds, or a logger that writes late, would explain."""
    start_s, end_s, next_s = earlier.call.start_s, earlier.call.end_s, later.call.start_s
    if start_s is None or end_s is None or next_s is None:
        return False
    return end_s - next_s > (min(CLOCK_ERROR_S, (end_s - start_s) / 2) if start_s % 1 or next_s % 1 else CLOCK_ERROR_S)


def _newest_turn(messages: Sequence[Digest]) -> int:
    """The last calls, since agents shorten results and drop reasoning; without calls, the last reply and message."""
    reply = next((message for message in reversed(messages) if message.role == "assistant"), None)
    return reply.calls if reply and reply.calls else hash((reply and reply.gist, messages[-1].gist))
