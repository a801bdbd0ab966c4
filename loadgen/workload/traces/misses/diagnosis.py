"""The causes of lost reuse, tallied a step at a time in a fixed memory."""

from collections import Counter
from collections.abc import Iterator, Sequence
from math import log2
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from loadgen.core.files import pretty_json, read_stored, write_atomically
from loadgen.workload.traces.misses import causes
from loadgen.workload.traces.misses.breaks import Break
from loadgen.workload.traces.misses.causes import Reason
from loadgen.workload.traces.tasks.digests import SYSTEM_ROLES, DigestedCall

LEAST_LARGE_BLOCK = 256  # tokens; smaller ones lose too little to tell of
PATTERN_SHARE = 1 / 3  # fewer hits are one block short, or end where an older step did, by chance
LEAST_IDLE_S = 60
PLACE_ERROR = 0.15  # of a prompt, where our own count has to say which message a hit ends in
LONG_ABSENCE = (50_000, 300)  # in others' tokens, or in seconds: it explains a miss even with no hit to compare it to

MISSES_FILE = "misses.json"
LEAST_SHORT_PREFIX = 32  # tokens; less is only the template's own markup
MOST_EXAMPLES = 50
LEAST_DOUBT = 0.05  # of the prompt tokens

_UNDER_WAY = (
    "First calls found tokens cached that the log never shows being sent, as when it begins with sessions under way. "
    "They are {:.0%} of all prompt tokens, and a replay computes them afresh."
)
_FOUND_MORE = (
    "The log disagrees with this reading of it: its server found {:.0%} of the prompt tokens cached that no earlier "
    "call of their conversation sent. Calls may be missing or joined wrongly, or its counts may mean something else."
)
_FOUND_LESS = (
    "The log disagrees with this reading of it: its server did not find {:.0%} of the prompt tokens that were taken "
    "to be cached, for no cause that the log shows. If the prompts changed unseen, real reuse is that much lower."
)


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


class Miss(Struct, kw_only=True):
    cause: str
    steps: int
    lost_tokens: int
    share: float  # of the reusable tokens
    what: str
    where: str | None = None
    cure: str
    before: str | None = None  # excerpts, where the text was at hand
    after: str | None = None
    other_places: list[tuple[str, str]] = []  # where the system prompt changes too

    def sentence(self, *, excerpts: bool = True) -> str:
        share = f"{self.share:.0%}" if self.share >= 0.01 else "Under 1%"
        quoted = f': "{self.before}" became "{self.after}"' if excerpts and self.before is not None else ""
        if excerpts and self.other_places:
            quoted += ". It also changes further on: " + "; ".join(f'"{a}" became "{b}"' for a, b in self.other_places)
        place = f", {self.where.removeprefix('the system prompt, ')}" if self.where and "from " in self.where else ""
        return f"{share} of reusable tokens are lost because {self.what}{place}{quoted}. {self.cure}"


class Diagnosis(Struct, kw_only=True):
    """misses.json, in the folder of a captured run."""

    format: int = 1
    reusable_tokens: int = 0
    recorded_cached_fraction: float | None = None
    misses: list[Miss] = []  # the client's, largest first
    server_misses: list[Miss] = []

    def save(self, folder: Path) -> None:
        write_atomically(folder / MISSES_FILE, pretty_json(self))

    @staticmethod
    def saved_in(folder: Path) -> "Diagnosis | None":
        path = folder / MISSES_FILE
        return read_stored(path, Diagnosis, 1, f"the {MISSES_FILE} of a captured run") if path.is_file() else None


class MissTally:
    def __init__(self, block_size: int) -> None:
        self.block_size = self.server_block_size = block_size
        self._steps, self._lost = Counter[Reason](), Counter[Reason]()
        self._examples: dict[Reason, list[Break]] = {}
        self._server = ServerTally()
        self._unlogged = Counter[bool]()  # cached tokens that the log never shows being sent: at later steps, or first
        self._reusable = self._later_steps = 0
        self._recorded_prompt = self._recorded_cached = 0

    def add_client(self, known: int, reusable: int, breaks: Sequence[Break], *, later: bool) -> None:
        """Of `reusable` tokens, `known` had been sent before. Breaks share the loss of what follows them all."""
        size = self.block_size
        self._later_steps += later
        if not breaks and LEAST_SHORT_PREFIX <= known < size:
            self._reusable += known
            self._count(causes.SHORT_PREFIX, known)
            return
        known, reusable = known // size * size, max(known, reusable) // size * size
        self._reusable += reusable
        if not breaks or known == reusable:
            return
        starts = [known, *(min(max(known, found.tokens), reusable) for found in breaks[1:])]
        end, lost = reusable, 0
        for count in range(len(breaks), 0, -1):
            found, start = breaks[count - 1], min(starts[count - 1], end)
            lost, end = lost + (end - start) // count, start
            if lost:
                self._count(found.reason, lost)
                if len(examples := self._examples.setdefault(found.reason, [])) < MOST_EXAMPLES:
                    examples.append(found)

    def add_recorded(self, prompt_tokens: int, cached_tokens: int, unlogged: int, *, later: bool) -> None:
        self._recorded_prompt += prompt_tokens
        self._recorded_cached += cached_tokens
        self._unlogged[later] += unlogged

    def add_server(self, visit: Visit) -> None:
        self._server.add(visit, self.server_block_size, self.block_size)

    def doubts(self) -> Iterator[str]:
        """Where the cached tokens that the log records speak against how it was read."""
        unexplained = sum(lost for reason, _, lost in self._server.losses() if reason.cause == "unexplained")
        tokens = {_UNDER_WAY: self._unlogged[False], _FOUND_MORE: self._unlogged[True], _FOUND_LESS: unexplained}
        for doubt, count in tokens.items():
            if self._recorded_cached and count > LEAST_DOUBT * self._recorded_prompt:
                yield doubt.format(count / self._recorded_prompt)

    def diagnosis(self) -> Diagnosis:
        steps, lost = Counter[Reason](), Counter[Reason]()
        for reason, its_steps, tokens in self._server.losses():
            told = reason if self._recorded_cached else causes.NEVER_CACHED
            steps[told] += its_steps
            lost[told] += tokens
        return Diagnosis(
            reusable_tokens=self._reusable,
            recorded_cached_fraction=self._recorded_cached / self._recorded_prompt if self._recorded_prompt else None,
            misses=self._by_cause(self._steps, self._lost),
            server_misses=self._by_cause(steps, lost),
        )

    def _count(self, reason: Reason, tokens: int) -> None:
        self._steps[reason] += 1
        self._lost[reason] += tokens

    def _by_cause(self, steps: Counter[Reason], lost: Counter[Reason]) -> list[Miss]:
        kinds: dict[str, list[Reason]] = {}
        for reason, _ in lost.most_common():
            kinds.setdefault(reason.cause, []).append(reason)
        misses = (self._miss(kind, [steps[r] for r in kind], sum(lost[r] for r in kind)) for kind in kinds.values())
        return sorted(misses, key=lambda miss: -miss.lost_tokens)

    def _miss(self, reasons: Sequence[Reason], steps_of_each: Sequence[int], lost: int) -> Miss:
        """A cause is told in the words of its largest kind, which comes first."""
        told, steps = reasons[0], sum(steps_of_each)
        often = (
            "at every step" if steps_of_each[0] == self._later_steps > 1 else f"at {steps:,} step{'s' * (steps > 1)}"
        )
        what = told.what.format(often)
        share = min(1.0, lost / max(1, self._reusable))
        miss = Miss(cause=told.cause, steps=steps, lost_tokens=lost, share=share, what=what, cure=told.cure)
        if told == causes.SHORT_PREFIX:
            miss.where = f"the first block of {self.block_size:,} tokens"
        if told == causes.LARGE_BLOCKS:
            miss.where = f"from the end of the last whole block of {self.server_block_size:,} tokens"
        if examples := self._examples.get(told):
            found = examples[0]
            if told.cause == "system_changed":
                found = max(examples, key=lambda example: len(example.other_excerpts()))
                miss.other_places = found.other_excerpts()
            miss.where = found.place
            if excerpts := found.excerpts():
                character, miss.before, miss.after = excerpts
                joint = {"system_changed": ", from", "history_rewritten": ", at its"}.get(told.cause)
                miss.where += f"{joint} character {character:,}" if joint else ""
            elif found.after and told.cause == "system_changed":
                miss.where += f", from about token {found.tokens:,} of the prompt"
        return miss
