"""The causes of lost reuse, tallied a step at a time in a fixed memory."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec import Struct

from loadgen.core.files import pretty_json, read_stored, write_atomically
from loadgen.workload.traces.misses import causes
from loadgen.workload.traces.misses.breaks import Break
from loadgen.workload.traces.misses.causes import Reason

MISSES_FILE = "misses.json"
LEAST_SHORT_PREFIX = 32  # tokens; less is only the template's own markup
LEAST_LARGE_BLOCK = 256  # tokens; smaller ones lose too little to tell of
PATTERN_SHARE = 1 / 3  # of the later steps; fewer are one block short by the chance of where a template ends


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

    def sentence(self, *, excerpts: bool = True) -> str:
        share = f"{self.share:.0%}" if self.share >= 0.01 else "Under 1%"
        quoted = f': "{self.before}" became "{self.after}"' if excerpts and self.before is not None else ""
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
        self._examples: dict[Reason, Break] = {}
        self._reusable = self._later_steps = self._checked_steps = 0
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
                self._examples.setdefault(found.reason, found)

    def add_recorded(self, prompt_tokens: int, cached_tokens: int) -> None:
        self._recorded_prompt += prompt_tokens
        self._recorded_cached += cached_tokens

    def add_server(self, shared: int, cached: int, older: Iterable[int], *, moved: bool | None, blind: bool) -> None:
        """The server found `cached` of the `shared` tokens that the conversation's previous request had left it.

        `older` are the lengths that earlier requests left: a hit that ends at one came from a replica that saw no more.
        `moved` is whether the log names another replica, and `blind` that it has no text.
        """
        size = self.server_block_size
        self._checked_steps += shared >= size
        rounded_off = shared // self.block_size * self.block_size - shared // size * size
        if size >= LEAST_LARGE_BLOCK and rounded_off > 0 and cached <= shared // size * size:
            self._count(causes.LARGE_BLOCKS, rounded_off)
        if (gap := shared // size * size - cached) <= 0:
            return
        if moved:
            reason = causes.OTHER_REPLICA
        elif gap <= size:
            reason = causes.DROPPED_BLOCK
        elif blind:
            reason = causes.UNEXPLAINED
        elif moved is None and cached and any(cached == tokens // size * size for tokens in older):
            reason = causes.OTHER_REPLICA
        else:
            reason = causes.EVICTED
        self._count(reason, gap)

    def diagnosis(self) -> Diagnosis:
        reasons = [reason for reason, _ in self._lost.most_common()]
        if self._steps[causes.DROPPED_BLOCK] < max(2, PATTERN_SHARE * self._checked_steps):
            reasons = [reason for reason in reasons if reason != causes.DROPPED_BLOCK]
        the_servers = [reason for reason in reasons if reason in causes.OF_THE_SERVER]
        return Diagnosis(
            reusable_tokens=self._reusable,
            recorded_cached_fraction=self._recorded_cached / self._recorded_prompt if self._recorded_prompt else None,
            misses=self._by_cause([reason for reason in reasons if reason not in causes.OF_THE_SERVER]),
            server_misses=(
                [self._miss(causes.NEVER_CACHED, the_servers)]
                if the_servers and not self._recorded_cached
                else self._by_cause(the_servers)
            ),
        )

    def _count(self, reason: Reason, tokens: int) -> None:
        self._steps[reason] += 1
        self._lost[reason] += tokens

    def _by_cause(self, reasons: Sequence[Reason]) -> list[Miss]:
        """A cause is told in the words of its largest kind."""
        kinds: dict[str, list[Reason]] = {}
        for reason in reasons:
            kinds.setdefault(reason.cause, []).append(reason)
        return sorted((self._miss(kind[0], kind) for kind in kinds.values()), key=lambda miss: -miss.lost_tokens)

    def _miss(self, told: Reason, reasons: Sequence[Reason]) -> Miss:
        steps, lost = sum(self._steps[reason] for reason in reasons), sum(self._lost[reason] for reason in reasons)
        often = (
            "at every step" if self._steps[told] == self._later_steps > 1 else f"at {steps:,} step{'s' * (steps > 1)}"
        )
        what = told.what.format(often)
        share = min(1.0, lost / max(1, self._reusable))
        miss = Miss(cause=told.cause, steps=steps, lost_tokens=lost, share=share, what=what, cure=told.cure)
        if told == causes.SHORT_PREFIX:
            miss.where = f"the first block of {self.block_size:,} tokens"
        if told == causes.LARGE_BLOCKS:
            miss.where = f"from the end of the last whole block of {self.server_block_size:,} tokens"
        if found := self._examples.get(told):
            miss.where = found.place
            if excerpts := found.excerpts():
                character, miss.before, miss.after = excerpts
                joint = {"system_changed": ", from", "history_rewritten": ", at its"}.get(told.cause)
                miss.where += f"{joint} character {character:,}" if joint else ""
            elif found.after and told.cause == "system_changed":
                miss.where += f", from about token {found.tokens:,} of the prompt"
        return miss
