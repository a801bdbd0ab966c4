"""Why a server found less than a conversation had left with it. A cause needs evidence; the rest is unexplained."""

from collections import Counter
from collections.abc import Iterator, Sequence
from math import log2
from typing import NamedTuple

from loadgen.workload.traces.misses import causes
from loadgen.workload.traces.misses.causes import Reason
from loadgen.workload.traces.tasks.digests import SYSTEM_ROLES, DigestedCall

LEAST_LARGE_BLOCK = 256  # tokens; smaller ones lose too little to tell of
PATTERN_SHARE = 1 / 3  # fewer hits are one block short, or end where an older step did, by chance
LEAST_IDLE_S = 60
PLACE_ERROR = 0.15  # of a prompt, where our own count has to say which message a hit ends in
LONG_ABSENCE = (50_000, 300)  # in others' tokens, or in seconds: it explains a miss even with no hit to compare it to


class Visit(NamedTuple):
    """A request that comes back for the `shared` tokens which its conversation had left, and finds `cached`."""

    shared: int
    cached: int
    older: Sequence[int]  # what earlier requests left: a hit that ends at one came from a replica that saw no more
    moved: bool | None  # whether the log names another replica
    blind: bool  # the log has no text
    suspect: Reason | None
    traffic: int  # the tokens that other calls brought meanwhile
    idle_s: float


class _Shortfall(NamedTuple):
    suspect: Reason | None
    reason: Reason | None  # if the suspect is cleared. None: the tally as a whole has to tell
    absence: tuple[int, int] = (0, 0)  # the levels of its traffic and its idle time, or 0 where they are too little
    at_an_older_end: bool = False


class ServerTally:
    def __init__(self) -> None:
        self._steps, self._lost = Counter[_Shortfall](), Counter[_Shortfall]()
        self._cleared = Counter[Reason | None]()  # full hits in spite of each suspect
        self._survived = Counter[tuple[int, int]]()  # full hits, by their absence
        self._visits = 0

    def add(self, visit: Visit, size: int, own_size: int) -> None:
        """`size` is the server's block, and `own_size` that of the best case."""
        shared, cached = visit.shared // size * size, visit.cached
        self._visits += shared > 0
        if size >= LEAST_LARGE_BLOCK and cached <= shared < (finer := visit.shared // own_size * own_size):
            self._count(_Shortfall(None, causes.LARGE_BLOCKS), finer - shared)
        gap = shared - cached
        if gap > 0 and visit.moved:
            self._count(_Shortfall(None, causes.OTHER_REPLICA), gap)
        elif gap <= size:
            self._cleared[visit.suspect] += 1
            self._survived[_level(visit.traffic), _level(visit.idle_s)] += 1
            if gap > 0:
                self._count(_Shortfall(None, causes.DROPPED_BLOCK), gap)
        elif visit.blind:
            self._count(_Shortfall(visit.suspect, causes.NO_TEXT), gap)
        else:
            absence = _level(visit.traffic, shared), _level(visit.idle_s, LEAST_IDLE_S)
            older = visit.moved is None and cached > 0 and any(cached == end // size * size for end in visit.older)
            self._count(_Shortfall(visit.suspect, None, absence, older), gap)

    def losses(self) -> Iterator[tuple[Reason, int, int]]:
        """Each with its steps and tokens. A reason may come several times."""
        suspected, ends = Counter[Reason | None](), Counter[bool]()
        for shortfall, steps in self._steps.items():
            suspected[shortfall.suspect] += steps
            ends[shortfall.at_an_older_end] += steps * (shortfall.reason is None)
        for shortfall, steps in self._steps.items():
            suspect, reason, absence, at_an_older_end = shortfall
            if suspect and suspected[suspect] > self._cleared[suspect]:
                reason = suspect
            elif at_an_older_end and ends[True] >= PATTERN_SHARE * ends.total():
                reason = causes.OTHER_REPLICA
            elif reason is None:
                reason = causes.EVICTED if any(map(self._outlasts, (0, 1), absence)) else causes.UNEXPLAINED
            if reason != causes.DROPPED_BLOCK or steps >= max(2, PATTERN_SHARE * self._visits):
                yield reason, steps, self._lost[shortfall]

    def _outlasts(self, measure: int, level: int) -> bool:
        """A cache evicts what has been away longest. So most absences this long miss, and shorter ones hit."""
        hits = sum(steps for absence, steps in self._survived.items() if absence[measure] >= level)
        misses = sum(steps for shortfall, steps in self._steps.items() if shortfall.absence[measure] >= level)
        stands_out = hits < self._survived.total() or level >= _level(LONG_ABSENCE[measure])
        return level > 0 and misses > hits and stands_out

    def _count(self, shortfall: _Shortfall, tokens: int) -> None:
        self._steps[shortfall] += 1
        self._lost[shortfall] += tokens


def _level(amount: float, least: float = 1) -> int:
    """Two to each doubling, which keeps the tally small."""
    return 1 + int(2 * log2(amount)) if amount >= max(1, least) else 0


def suspect_between(earlier: DigestedCall, later: DigestedCall, hit_share: float) -> Reason | None:
    """What could make a server lay out another prompt from the same messages."""
    if earlier.call.model and later.call.model and earlier.call.model != later.call.model:
        return causes.MODEL_CHANGED
    if earlier.settings != later.settings:
        return causes.setting_changed(min(set(earlier.settings) ^ set(later.settings))[0])
    added = {message.role for message in later.messages[len(earlier.messages) :]} if earlier.messages else set()
    if not added.isdisjoint(SYSTEM_ROLES):
        return causes.SYSTEM_MERGED
    if "user" in added and (place := _first_reasoning(earlier)) is not None:
        near = abs(hit_share - later.tokens_before(place) / later.counted_tokens) < PLACE_ERROR
        return causes.REASONING_STRIPPED if near else None
    return None


def _first_reasoning(step: DigestedCall) -> int | None:
    """The first reply since the last question, if those hold reasoning."""
    replies = []
    for place in reversed(range(len(step.messages))):
        if step.messages[place].role == "user":
            break
        if step.messages[place].reasoning:
            replies.append(place)
    return replies[-1] if replies else None
