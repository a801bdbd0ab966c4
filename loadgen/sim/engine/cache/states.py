"""Recurrent layers. A request can resume only from a saved state, and holds just its latest few."""

from itertools import chain
from typing import TYPE_CHECKING

from loadgen.sim.engine.cache.block_pool import BlockPool, BlockRow, BlockRun, idle_blocks
from loadgen.sim.engine.cache.kind import NEVER, Found, Kind, Table
from loadgen.sim.engine.cache.prefix_index import PrefixIndex, longest_mark
from loadgen.sim.engine.cache.retention import keeps_state, resume_points
from loadgen.sim.engine.cache.text_line import TextLine
from loadgen.sim.engine.cache.text_tree import Content
from loadgen.sim.engine.config import EngineConfig
from loadgen.sim.engine.groups import StateGroup
from loadgen.sim.engine.state_checkpoints import can_export, is_exact_junction, last_checkpoint

if TYPE_CHECKING:
    from loadgen.sim.engine.request import EngineRequest


class States(Kind):
    def __init__(self, config: EngineConfig, numbers: range, pool: BlockPool) -> None:
        super().__init__(config, numbers, pool)
        group = config.groups[numbers[0]]
        assert isinstance(group, StateGroup)
        self.indexes = [PrefixIndex(number, self.size) for number in numbers]
        self.slot_size = self.size if config.prefix_caching else config.max_model_len
        self.export_alignment = group.export_alignment if config.prefix_caching else None
        self.rounds_down = not (self.drops or config.hits_inside_blocks)
        self.unwritten: set[tuple[TextLine, int]] = set()  # cached in this step, which has yet to compute them
        self.offers: dict[EngineRequest, list[int]] = {}  # for the host tier: where states were cached in this step

    def longest_hit(self, content: Content, most: int, *, drop: bool) -> tuple[int, Found]:
        tokens, runs = longest_mark(self.indexes, content, 0, most, self.unit)
        return tokens, [[run] for run in runs]

    def table(self, request: "EngineRequest", found: Found, hit: int, start: int) -> Table:
        return StateTable(self, request, [run for runs in found for run in runs], hit, start)

    def offer(self, request: "EngineRequest", tokens: int) -> None:
        if self.config.host:
            self.offers.setdefault(request, []).append(tokens)


class StateTable(Table):
    """The states by slot: the block of the last token that each has seen. All the groups move in step."""

    def __init__(self, kind: States, request: "EngineRequest", found: list[BlockRun], hit: int, start: int) -> None:
        self._kind, self._request, self._found, self._holder = kind, request, found, BlockRow([])
        self._slots: dict[int, list[BlockRun]] = {}  # a run for each group, or none while the state is not cached
        self._live = (hit - 1) // kind.slot_size  # the slot that the next step starts from
        self._resumes = 0 < hit == start
        self.first = max(start - 1, 0) // kind.slot_size
        self._offered = hit // kind.size if hit == start else self.first  # earlier slots have had their chance
        self._owed = kind.config.draft_tokens + (hit % kind.size > 0)  # a scratch state for each draft, and a copy
        self._must_copy = False  # the live state is cached in mid-block, and the next step would write over it
        self._export = 0  # the position whose state this step saves on its way, in the slot before the live one
        self._checkpoint = last_checkpoint(
            kind.config, request.prompt_tokens, kind.config.hash_unit
        )  # even in mid-block
        self.idle = idle_blocks(found)
        self.room = self.cache_at = 0
        self.free_at = NEVER

    def must_wait(self) -> bool:
        """A state cannot be read in the step that writes it."""
        return bool(self._found) and self._found[0].marks[0][::2] in self._kind.unwritten

    def hold(self) -> None:
        found, self._found = self._found, []
        if self._resumes:
            self._kind.pool.hold(found, self._holder)
            self._slots[self._live] = found
            if self._offered == self._live:  # it was hit in mid-block
                self._leave_to_copy()

    def _leave_to_copy(self) -> list[BlockRun]:
        """The cached state is held until this step ends, and the request goes on with blank blocks."""
        runs, self._slots[self._live] = self._slots[self._live], []
        self._kind.copying += [
            (number, run, self._holder) for number, run in zip(self._kind.numbers, runs, strict=True)
        ]
        return runs

    def needs(self, start: int, end: int, reach: int, *, whole_prompt: bool) -> int:
        kind = self._kind
        ahead = (end - 1) // kind.slot_size - self._live
        new = 0 if ahead <= 0 else 1 + (ahead > 1 and self._export_point(start, end) > 0)
        return (new + self._must_copy + self._owed) * len(kind.numbers)

    def _export_point(self, start: int, end: int) -> int:
        """With the default retention only a prefill's last chunk saves a state from inside."""
        kind, config, request = self._kind, self._kind.config, self._request
        if kind.export_alignment is None:
            return 0
        if config.retention_interval == 0 and end < max(request.prompt_tokens, request.tokens - 1):
            return 0
        point = last_checkpoint(config, end, kind.unit)
        return point if can_export(config, kind.export_alignment, start, point, end) else 0

    def grow(self, start: int, end: int, reach: int) -> None:
        kind = self._kind
        if self._must_copy:
            for run in self._leave_to_copy():
                ((line, group, tokens),) = run.marks
                run.unmark()
                run.mark(line, group, tokens)  # it is a new block, and so the latest copy
            kind.unwritten.add((line, tokens))
            kind.offer(self._request, tokens)
        self._must_copy, self._owed, slot = False, 0, (end - 1) // kind.slot_size
        self._export = self._export_point(start, end) if slot > self._live + 1 else 0
        if slot > self._live:
            if self._export:
                self._slots[slot - 1] = []
            self._live, self._slots[slot] = slot, []
        self._look_ahead()

    def _look_ahead(self) -> None:
        kind, slots, request = self._kind, self._slots, self._request
        self.room = 0 if self._must_copy or self._export else (self._live + 1) * kind.slot_size
        self.free_at = (next(iter(slots)) + 1) * kind.slot_size + 1 if len(slots) > 1 else NEVER
        # vLLM takes a prompt's checkpoint for unwritten in every step that rounds down to it while it is held.
        if request.computed < request.prompt_tokens or (len(slots) > 1 and kind.rounds_down):
            self.cache_at = 0
        else:
            self.cache_at = kind.fills_block_at(self._offered)

    def cache(self, request: "EngineRequest", tokens: int) -> None:
        kind, slots, size = self._kind, self._slots, self._kind.size
        tokens, filled = kind.cacheable(tokens), []
        if tokens // size > self._offered:
            filled = [slot for slot in slots if self._offered <= slot < tokens // size]
            self._offered = tokens // size
        for slot in filled:
            if not (self._export and slot == self._live - 1) and keeps_state(
                kind.config, (slot + 1) * size, size, self._resume_points()
            ):
                self._save(slot, (slot + 1) * size)
        if self._export:
            if not slots[self._live - 1] and self._keeps_export():
                self._save(self._live - 1, self._export)
        elif (tokens == self._checkpoint or is_exact_junction(kind.config, request, tokens)) and (
            tokens - 1
        ) // size in slots:
            self._save((tokens - 1) // size, tokens)
            self._must_copy = tokens % size > 0
        for slot in filled if kind.config.host else ():
            if slots[slot]:
                kind.offer(request, slots[slot][0].marks[0][2])
        self._look_ahead()

    def _resume_points(self) -> list[int]:
        return resume_points(self._kind.config, self._request.prompt_tokens, self._request.junction)

    def _keeps_export(self) -> bool:
        kind, request, point = self._kind, self._request, self._export
        if point in (last_checkpoint(kind.config, request.prompt_tokens, kind.unit), request.junction):
            return True
        return point % kind.size == 0 and keeps_state(kind.config, point, kind.size, [])

    def _save(self, slot: int, tokens: int) -> None:
        line = self._request.content.line_at(tokens)
        if not self._slots[slot]:
            for number in self._kind.numbers:
                self._slots[slot].append(run := BlockRun(0, 1, line, [self._holder], []))
                run.mark(line, number, tokens)
        self._kind.unwritten.add((line, tokens))

    def free_passed(self, done: int) -> None:
        self._release_below((done - 1) // self._kind.slot_size, last_group_first=False)
        self._export = 0
        self._look_ahead()

    def release(self, *, last_group_first: bool) -> None:
        kind = self._kind
        self._release_below(self._live + 1, last_group_first=last_group_first)
        kind.pool.release_blank(kind.config.draft_tokens * len(kind.numbers))
        kind.offers.pop(self._request, None)

    def _release_below(self, slot: int, *, last_group_first: bool) -> None:
        """Group by group, and in each the latest state first."""
        kind, slots, cached = self._kind, self._slots, []
        for old in list(slots):
            if old >= slot:
                break
            if runs := slots.pop(old):
                cached.append(runs)
            else:
                kind.pool.release_blank(len(kind.numbers))
        if cached:
            by_group = list(zip(*reversed(cached), strict=True))
            kind.pool.release(chain.from_iterable(by_group[::-1] if last_group_first else by_group), self._holder)
