"""Recurrent layers. A request can resume only from a saved state, and holds just its latest few."""

from itertools import chain

from loadgen.sim.engine.block_pool import NEVER, BlockPool, BlockRow, BlockRun, idle_blocks
from loadgen.sim.engine.cache.manager import Found, Retained, SingleTypeManager, keeps_state, resume_points
from loadgen.sim.engine.cache.prefix_index import PrefixIndex, longest_mark
from loadgen.sim.engine.config import EngineConfig
from loadgen.sim.engine.groups import StateGroup
from loadgen.sim.engine.request import BlockTable, EngineRequest
from loadgen.sim.engine.state_checkpoints import export_point, is_exact_junction, is_prefill, last_checkpoint
from loadgen.sim.engine.text_tree import Content, Prefix

_NO_SLOT = -1


class MambaManager(SingleTypeManager):
    def __init__(self, config: EngineConfig, numbers: range, pool: BlockPool) -> None:
        super().__init__(config, numbers, pool)
        group, rules, caching = config.groups[numbers[0]], config.rules, config.prefix_caching
        assert isinstance(group, StateGroup)
        self.indexes = [PrefixIndex(number, self.size) for number in numbers]
        self.slot_size = self.size if caching else config.max_model_len
        self.scratch_blocks = group.scratch_blocks
        self.exports = caching and group.export_alignment is not None
        self.exports_to_own_block = rules.exports_to_own_block
        self.caches_again = rules.caches_checkpoint_again
        self.rounds_down = self.caches_again and not (self.drops or config.hits_inside_blocks)
        self.keeps_decode_state = rules.decode_resume_state and caching and config.retention_interval is not None
        self.outlasts_gaps = rules.decode_resume_state_outlasts_gaps
        self.unmaterialized: dict[Prefix, list[BlockRun]] = {}  # cached in this step, which has yet to compute them
        self.offers: dict[EngineRequest, list[int]] = {}  # for the host tier: where states were cached in this step
        tracks_tips = rules.deprioritizes_superseded_states and caching
        self._tips = [Tips(index, pool) for index in self.indexes] if tracks_tips else []

    def new_step_starts(self) -> None:
        self.unmaterialized.clear()

    def find_longest_cache_hit(self, content: Content, most: int, *, drop: bool) -> tuple[int, Found]:
        tokens, runs = longest_mark(self.indexes, content, 0, most, self.unit)
        return tokens, [[run] for run in runs]

    def table(self, request: EngineRequest, found: Found, hit: int, start: int) -> BlockTable:
        return MambaTable(self, request, [run for runs in found for run in runs], hit, start)

    def offer(self, request: EngineRequest, tokens: int) -> None:
        if self.config.host:
            self.offers.setdefault(request, []).append(tokens)

    def note_finished(self, request: EngineRequest, hit: int, tip: int) -> None:
        if self._tips:
            positions = hit, tip, request.shared_prefix_boundary - request.shared_prefix_boundary % self.unit
            prefixes = [request.content.prefix(tokens) if tokens else None for tokens in positions]
            for tips in self._tips:
                tips.finish(prefixes[0], prefixes[1], prefixes[2])


class MambaTable(BlockTable):
    """The states by slot: the block of the last token that each has seen. All the groups move in step."""

    def __init__(
        self, manager: MambaManager, request: EngineRequest, found: list[BlockRun], hit: int, start: int
    ) -> None:
        self._manager, self._request, self._found, self._holder = manager, request, found, BlockRow([])
        self._slots: dict[int, list[BlockRun]] = {}  # a run for each group, or none while the state is not cached
        self._live = (hit - 1) // manager.slot_size  # the slot that the next step starts from
        self._resumes = 0 < hit == start
        self.first = max(start - 1, 0) // manager.slot_size
        self._offered = hit // manager.size if hit == start else self.first  # earlier slots have had their chance
        self._owed = manager.scratch_blocks + (hit % manager.size > 0)  # and a copy of a state hit in mid-block
        self._must_copy = False  # the live state is cached in mid-block, and the next step would write over it
        self._export = 0  # the position whose state this step saves on its way, in the slot before the live one
        self._mid_block: list[int] = []  # slots whose state is not the one at their end
        self._decode_resume = _NO_SLOT  # held, although the request has passed it
        self._checkpoint = last_checkpoint(manager.config, request.prompt_tokens, manager.config.hash_unit)
        self._hit = hit if found and found[0].marks[0][2] == hit else 0  # a load sets aside one in mid-block
        self._tip = 0  # the furthest state that it has cached
        self._counts_load = hit < start and manager.config.rules.counts_loaded_state
        self.idle = idle_blocks(found) if self._hit and not self._counts_load else 0
        self.room = self.cache_at = 0
        self.free_at = NEVER

    def defers_hit(self) -> bool:
        """A state cannot be read in the step that writes it."""
        manager, found = self._manager, self._found
        if not (self._hit and found) or (written := manager.unmaterialized.get(found[0].marks[0][::2])) is None:
            return False
        return not manager.config.rules.unmaterialized_blocks or any(run in written for run in found)

    def add_computed_blocks(self) -> None:
        found, self._found, self._counts_load = self._found, [], False
        if self._resumes:
            self._manager.pool.touch(found, self._holder)
            self._slots[self._live] = found
            if self._offered == self._live:  # it was hit in mid-block
                self._leave_to_copy()

    def _leave_to_copy(self) -> list[BlockRun]:
        """The cached state is held until this step ends, and the request goes on with blank blocks."""
        runs, self._slots[self._live] = self._slots[self._live], []
        self._manager.copying += self._by_group(runs)
        return runs

    def _by_group(self, runs: list[BlockRun]) -> Retained:
        return [(number, run, self._holder) for number, run in zip(self._manager.numbers, runs, strict=True)]

    def blocks_to_allocate(self, start: int, end: int, reach: int, *, whole_prompt: bool) -> int:
        manager = self._manager
        ahead = (end - 1) // manager.slot_size - (self.first if self._counts_load else self._live)
        new = self._counts_load + (ahead > 0)
        if manager.exports and (ahead > 1 or manager.exports_to_own_block):
            new += export_point(manager.config, self._request, start, end) > 0
        return (new + self._must_copy + self._owed) * len(manager.numbers)

    def allocate_new_blocks(self, start: int, end: int, reach: int) -> None:
        manager, request = self._manager, self._request
        if self._must_copy:
            self._copy_checkpoint()
        self._must_copy, self._owed, self._export, slot = False, 0, 0, (end - 1) // manager.slot_size
        if start % manager.size and slot > start // manager.slot_size and is_prefill(manager.config, request, start):
            self._leave_mid_block(start // manager.size)
        if manager.exports and (point := export_point(manager.config, request, start, end)):
            if manager.exports_to_own_block:
                manager.exporting += self._by_group(self._register(point))
                manager.offer(request, point)
            else:
                self._export, self._slots[slot - 1] = point, []
                if point != slot * manager.size:
                    self._leave_mid_block(slot - 1)
                elif slot - 1 in self._mid_block:
                    self._mid_block.remove(slot - 1)
        if slot > self._live:
            self._live, self._slots[slot] = slot, []
        self._look_ahead()

    def _copy_checkpoint(self) -> None:
        runs = self._leave_to_copy()
        for run in runs:
            ((line, group, tokens),) = run.marks
            run.unmark()
            run.mark(line, group, tokens)  # it is a new block, and so the latest copy
        self._manager.unmaterialized.setdefault((line, tokens), []).extend(runs)
        self._manager.offer(self._request, tokens)

    def _leave_mid_block(self, slot: int) -> None:
        if self._manager.config.rules.skips_mid_block_states and slot not in self._mid_block:
            self._mid_block.append(slot)

    def _look_ahead(self) -> None:
        manager, request = self._manager, self._request
        may_export = (
            manager.exports and manager.exports_to_own_block and request.num_computed_tokens < request.num_tokens - 1
        )
        self.room = 0 if self._must_copy or self._export or may_export else (self._live + 1) * manager.slot_size
        self.free_at = self._next_to_free()
        if request.num_computed_tokens < request.prompt_tokens or (len(self._slots) > 1 and manager.rounds_down):
            self.cache_at = 0
        else:
            self.cache_at = manager.fills_block_at(self._offered)

    def _next_to_free(self) -> int:
        """A state is passed a token after its slot ends. It replaces the decode state a token sooner."""
        manager, resume = self._manager, self._decode_resume
        for slot in self._slots:
            if slot == resume:
                continue
            if resume != _NO_SLOT and not manager.outlasts_gaps:
                return (resume + 2) * manager.size
            if manager.keeps_decode_state and slot >= self._request.prompt_tokens // manager.size:
                return (slot + 1) * manager.size
            return (slot + 1) * manager.slot_size + 1 if slot < self._live else NEVER
        return NEVER

    def cache_blocks(self, request: EngineRequest, tokens: int, hashed: int) -> None:
        manager, slots, size = self._manager, self._slots, self._manager.size
        tokens, filled = manager.cacheable(tokens), []
        if (full := min(tokens, hashed) // size) > self._offered:
            filled = [slot for slot in slots if self._offered <= slot < full]
            self._offered = full
        for slot in filled:
            is_whole = slot not in self._mid_block and not (self._export and slot == self._live - 1)
            if is_whole and keeps_state(manager.config, (slot + 1) * size, size, self._resume_points()):
                self._save(slot, (slot + 1) * size)
        if self._export:
            if not slots[self._live - 1] and self._keeps_export():
                self._save(self._live - 1, self._export)
        elif tokens == self._checkpoint or is_exact_junction(manager.config, request, tokens):
            slot = (tokens - 1) // size
            if slot in slots and (manager.caches_again or not slots[slot]):
                self._save(slot, tokens)
                self._must_copy = tokens % size > 0
        for slot in filled if manager.config.host else ():
            if slots[slot]:
                manager.offer(request, slots[slot][0].marks[0][2])
        self._look_ahead()

    def _resume_points(self) -> list[int]:
        return resume_points(self._manager, self._request)

    def _keeps_export(self) -> bool:
        manager, request, point = self._manager, self._request, self._export
        if point in (
            last_checkpoint(manager.config, request.prompt_tokens, manager.unit),
            request.shared_prefix_boundary,
        ):
            return True
        return point % manager.size == 0 and keeps_state(manager.config, point, manager.size, [])

    def _save(self, slot: int, tokens: int) -> None:
        if self._slots[slot]:
            self._manager.unmaterialized.setdefault(self._request.content.prefix(tokens), [])
        else:
            self._slots[slot] = self._register(tokens)

    def _register(self, tokens: int, *, is_written: bool = False) -> list[BlockRun]:
        manager, line = self._manager, self._request.content.line_at(tokens)
        runs = []
        for number in manager.numbers:
            runs.append(run := BlockRun(0, 1, line, [self._holder], []))
            run.mark(line, number, tokens)
        if not is_written:
            manager.unmaterialized.setdefault((line, tokens), []).extend(runs)
        self._tip = max(self._tip, tokens)
        return runs

    def _last_decode_slot(self, done: int) -> int:
        """That of the last boundary that the reply has crossed, if it holds the state there."""
        manager, slot = self._manager, done // self._manager.size - 1
        is_past_prompt = manager.keeps_decode_state and slot >= self._request.prompt_tokens // manager.size
        return slot if is_past_prompt and slot in self._slots and slot not in self._mid_block else _NO_SLOT

    def remove_skipped_blocks(self, done: int) -> None:
        manager, slot = self._manager, self._last_decode_slot(done)
        if slot != _NO_SLOT or not manager.outlasts_gaps:
            self._decode_resume = slot
        self._release_below((done - 1) // manager.slot_size, last_group_first=False)
        self._export = 0
        self._look_ahead()

    def cache_blocks_on_free(self, request: EngineRequest) -> None:
        manager, slot = (
            self._manager,
            self._last_decode_slot(request.num_computed_tokens - request.num_in_flight_tokens),
        )
        if slot != _NO_SLOT and not self._slots[slot]:
            self._slots[slot] = self._register((slot + 1) * manager.size, is_written=True)
        if request.num_tokens == request.stop:
            manager.note_finished(request, self._hit, self._tip)
        manager.offers.pop(request, None)

    def free(self, *, last_group_first: bool) -> None:
        manager, self._decode_resume = self._manager, _NO_SLOT
        self._release_below(self._live + 1, last_group_first=last_group_first)
        manager.pool.free_blank(manager.scratch_blocks * len(manager.numbers))

    def _release_below(self, slot: int, *, last_group_first: bool) -> None:
        """Group by group, and in each the latest state first."""
        manager, slots, cached = self._manager, self._slots, []
        for old in list(slots):
            if old >= slot:
                break
            if old == self._decode_resume:
                continue
            if runs := slots.pop(old):
                cached.append(runs)
            else:
                manager.pool.free_blank(len(manager.numbers))
        if cached:
            by_group = list(zip(*reversed(cached), strict=True))
            manager.pool.free_blocks(
                chain.from_iterable(by_group[::-1] if last_group_first else by_group), self._holder
            )


class Tips:
    """One group's tips: the furthest state that each finished request cached, and the tip that it resumed from."""

    def __init__(self, index: PrefixIndex, pool: BlockPool) -> None:
        self._index, self._pool = index, pool
        self._parents: dict[Prefix, Prefix | None] = {}  # a tip that has been extended is its own parent

    def finish(self, hit: Prefix | None, tip: Prefix | None, junction: Prefix | None) -> None:
        """The state two turns back is superseded. A junction or a fork is shared, and so never is."""
        parents = self._parents
        if junction:
            parents.pop(junction, None)
        if not tip or tip in (hit, junction):
            return
        if not hit or hit not in parents:
            parents[tip] = None
        elif (before := parents[hit]) == hit:
            del parents[hit]
            parents[tip] = None
        else:
            parents[hit] = parents[tip] = hit
            if before and parents.pop(before, None) and (state := self._index.marked(*before)):
                self._pool.deprioritize(state)
        if len(parents) > self._pool.capacity + 1:
            self._parents = {each: parent for each, parent in parents.items() if self._index.marked(*each)}
