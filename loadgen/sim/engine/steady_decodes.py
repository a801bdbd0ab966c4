"""Requests that only decode, moved on together so that a step's work does not grow with their number.

A request's luck with drafts is drawn in advance, so its length is known for every step until it next has business
with the cache, or ends. Until then it is set aside, and what it adds to each step is written into shared timetables.
The results are those of scheduling it step by step.
"""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict, deque
from collections.abc import Sequence
from operator import attrgetter

import numpy as np

from loadgen.sim.engine.block_pool import NEVER, Move, moment
from loadgen.sim.engine.cache.attention import SlidingWindowTable
from loadgen.sim.engine.groups import WindowGroup
from loadgen.sim.engine.request import EngineRequest, Scheduled
from loadgen.sim.engine.scheduler import Scheduler
from loadgen.sim.engine.stats import Stats

HORIZON = 1024  # steps: longer timetables are wasted when a preemption comes
_admission_number = attrgetter("admission_number")


class _Stretch:
    __slots__ = ("first_step", "gained", "request")

    def __init__(self, request: EngineRequest, first_step: int, gained: Sequence[int]) -> None:
        self.request, self.first_step = request, first_step
        self.gained = gained  # the tokens that it has gained after 0, 1, ... steps


class SteadyDecodes:
    def __init__(self, scheduler: Scheduler, stats: Stats, in_flight: deque[list[Scheduled]]) -> None:
        self.requests = 0
        self.context = 0  # of all of them in the next step
        self._scheduler, self._stats, self._cache = scheduler, stats, scheduler.cache
        self._in_flight = in_flight
        self._config = config = scheduler.config
        self._width = 1 + config.draft_tokens
        self._step, self._row = 1, 0  # the next step, and its place in the timetables
        self._due: dict[int, list[_Stretch]] = {}  # by the first step that the scheduler must plan for them again
        self._offsets: list[int] = []  # without drafts, each one's context less the step
        # Their context in each step, and the blocks that they take. numpy writes these, and a view reads them quicker.
        self._contexts, self._taken = np.zeros((2, 2 * HORIZON + 1), np.int64)
        self._context_in: Sequence[int] = self._contexts.data
        self._taken_in: Sequence[int] = self._taken.data
        self._takes_until = 0  # no block is booked for this step or a later one
        # Where a window frees blocks, it matters which request takes one first. Those are booked as moves, by step.
        self._has_windows = any(isinstance(group, WindowGroup) for group in config.groups)
        self._moves: defaultdict[int, list[Move]] = defaultdict(list)
        managers = self._cache.managers
        self._takers = [  # for each size of block, the place of a table with it, and how many groups have it
            (place, size, sum([len(manager.numbers) for manager in managers if manager.size == size]))
            for size, place in {manager.size: place for place, manager in enumerate(managers)}.items()
        ]
        self._most_for_a_decode = self._cache.attention_blocks(2 * self._width) + 2 * config.state_groups

    # Setting aside

    def gather(self) -> None:
        """Take over from the scheduler whatever is steady. A decode behind a prefill is not: it may be starved."""
        scheduler, config, width = self._scheduler, self._config, self._width
        fits = len(scheduler.running) * (width + config.draft_slots) <= config.token_budget
        if not fits or config.drafts_by_batch or 0 < config.long_prefill_threshold < width:
            return
        ahead = width * config.steps_ahead
        for request in scheduler.active.copy():
            if request.is_prefill_chunk:
                return
            is_steady = (
                request.num_in_flight_tokens == request.num_output_placeholders == ahead
                and request.num_tokens > request.prompt_tokens
            )
            if is_steady and request.num_tokens + 2 < request.stop and self._set_aside(request):
                if scheduler.host:
                    scheduler.host.set_aside(request)
                scheduler.active.remove(request)
                for plan in self._in_flight:
                    plan.remove((request, width, width - 1, False))

    def _set_aside(self, request: EngineRequest) -> bool:
        config, end = self._config, request.num_computed_tokens + self._width
        late, room, free_at, cache_at = self._may_cache_late(request), request.room, request.free_at, request.cache_at
        if late:
            room, free_at, cache_at = NEVER, _slides_until(request) if self._has_windows else free_at, NEVER
        if free_at < request.num_tokens or room <= end or cache_at <= request.num_tokens + 2:
            return False
        last = min(free_at, request.limit - 1 - config.steps_ahead)
        before_step = min(room - end, config.max_model_len - 1 - end, last - request.num_tokens)
        after_step = min(cache_at, request.stop) - 1 - request.num_tokens
        steps = min(before_step + 1, after_step, HORIZON)
        if steps < 2:
            return False
        gained: Sequence[int] = range(steps + 1)
        if config.draft_tokens:
            gains = request.verifier.foresee(steps)
            gained = gains.data
            steps = min(bisect_right(gained, before_step), bisect_right(gained, after_step) - 1, steps)
            if not steps:
                return False
            contexts = gains[:steps] + end
        else:
            contexts = np.arange(end, end + steps)
            self._offsets.append(end - self._step)
        booked = self._contexts[self._row : self._row + steps]
        booked += contexts
        self._due.setdefault(self._step + steps, []).append(_Stretch(request, self._step, gained))
        if late:
            self._book_blocks(request, gained, steps)
        if late and self._has_windows:
            self._book_slides(request, gained, steps)
        self.requests += 1
        self.context += end
        return True

    def _may_cache_late(self, request: EngineRequest) -> bool:
        """Nobody can tell when attention blocks are cached, if they hold output that no other request has."""
        config, cached = self._config, request.num_tokens - self._width
        has_cached_prompt = cached - cached % config.alignment + config.block_size > request.prompt_tokens
        return not config.state_groups and has_cached_prompt and request.content.has_private_output()

    def _steps_of(self, gains: range, gained: Sequence[int]) -> Sequence[int]:
        """The first step that starts with each of these gains behind it."""
        if self._width > 1 or gains.start < 0:
            return [bisect_left(gained, tokens) for tokens in gains]
        return gains

    def _book(self, move: Move, steps: Sequence[int]) -> None:
        moves, now = self._moves, self._step
        for step in steps:
            moves[now + step].append(move)

    def _book_blocks(self, request: EngineRequest, gained: Sequence[int], steps: int) -> None:
        config, end = self._config, request.num_computed_tokens + self._width
        last = min(end + gained[steps - 1], config.max_model_len - config.lookahead_tokens)
        for place, size, groups in self._takers:
            gains = range(request.tables[place].room - end + 1, last - end + 1, size)
            takes = self._steps_of(gains, gained)
            if self._has_windows:
                self._book((request.admission_number, 1, 0, -groups), takes)
                continue
            self._takes_until = max(self._takes_until, self._step + steps)
            if isinstance(takes, range) and takes:
                booked = self._taken[self._row + takes.start : self._row + takes.stop : size]
                booked += groups
            elif takes:
                np.add.at(self._taken[self._row :], takes, groups)

    def _book_slides(self, request: EngineRequest, gained: Sequence[int], steps: int) -> None:
        number = request.admission_number
        for manager, table in zip(self._cache.managers, request.tables, strict=True):
            if isinstance(table, SlidingWindowTable):
                gains = range(table.free_at - request.num_tokens + 1, gained[steps - 1] + 1, manager.size)
                frees, groups, blank_from = self._steps_of(gains, gained), len(manager.numbers), 0
                for cached in table.slide(request, moment(self._step, number), frees):
                    self._book((number, 0, 0, groups), frees[blank_from : cached.start])
                    self._book((number, 0, groups, 0), frees[cached.start : cached.stop])
                    blank_from = cached.stop
                self._book((number, 0, 0, groups), frees[blank_from:])

    # Stepping

    def begin_step(self) -> tuple[int, int]:
        """One that the scheduler plans too. Gives the requests that are still steady, and their context."""
        if self._step in self._due:
            for stretch in self._due.pop(self._step):
                self._hand_back(stretch)
        if self.requests and self._may_run_short():
            self.hand_back_all()
        decodes = self.requests, self.context
        if self._has_windows and self._scheduler.active and self._step in self._moves:
            self._cache.pool.expect_moves(self._moves.pop(self._step), self._step)
            self._move_on(1)
        else:
            self.advance(1)
        return decodes

    def _may_run_short(self) -> bool:
        """Of blocks for this step's decodes. It would then matter which of them asks first."""
        spare, active = self._cache.pool.free, self._scheduler.active
        if spare >= self._most_for_a_decode * (self.requests + len(active)):
            return False
        spare -= self._taken_in[self._row]
        for _, takes, _, blank in self._moves.get(self._step, ()):
            spare += takes * blank
        for request in active:
            start = request.num_computed_tokens
            if not request.is_prefill_chunk and (end := start + self._width) > request.room:
                spare -= self._cache.blocks_to_allocate(request.tables, start, end, self._config.lookahead_tokens)
        return spare < 0

    def steps_alone(self) -> int:
        """For how many steps the scheduler has nothing to do, given that every running request is set aside."""
        scheduler, steps = self._scheduler, min(self._due) - self._step
        if not steps or self._cache.deferred_frees or (scheduler.waiting and not self._nobody_gets_in()):
            return 0
        if self._config.prefill_interval > 1 and scheduler.capacity_bound != scheduler.has_backlog():
            return 0
        if self._takes_until <= self._step and not self._moves:
            return steps
        pool, config = self._cache.pool, self._config
        spare = most = (steps * self._width // config.block_size + 2) * self.requests * len(config.groups)
        if scheduler.waiting or (scheduler.host and scheduler.host.has_retries):
            spare = self._unnoticed_blocks(most)
        most_free = pool.free if scheduler.waiting and self._has_windows else NEVER
        if spare >= most and pool.free >= most and most_free == NEVER:
            return steps
        return self._steps_within(steps, spare, most_free)

    def _unnoticed_blocks(self, most: int) -> int:
        """How many can be taken before that could change what the queue or the host's connector does."""
        scheduler = self._scheduler
        if scheduler.admission.sortable():
            return 0
        lines = scheduler.admission.lines_that_matter()
        is_noticed = lines or (scheduler.host and scheduler.host.has_retries)
        return self._cache.pool.unnoticed(most, lines) if is_noticed else most

    def _steps_within(self, steps: int, spare: int, most_free: int) -> int:
        """Those before the blocks run short, more than `spare` are taken, or more than `most_free` are free."""
        free = self._cache.pool.free
        if not self._has_windows:
            taken = self._taken[self._row : self._row + steps].cumsum()
            return bisect_right(taken.data, min(spare, free))
        for step in range(self._step, self._step + steps):
            if step in self._moves:
                for _, _, cached, blank in sorted(self._moves[step]):
                    free, spare = free + cached + blank, spare + blank
                    if free < 0 or spare < 0:
                        return step - self._step
                if free > most_free:
                    return step - self._step
        return steps

    def _nobody_gets_in(self) -> bool:
        budget = self._scheduler.budget_beside(self.requests)
        admission, longest_chunk = self._scheduler.admission, self._scheduler.longest_chunk()
        return admission.is_shut(budget, longest_chunk, self.requests) and not admission.moves_by_hits()

    def steps_to_reply(self) -> int:
        """The fewest before the step that ends one of them."""
        fewest = NEVER
        for due, stretches in self._due.items():
            if due - self._step < fewest:
                for stretch in stretches:
                    left = stretch.request.stop - stretch.request.num_tokens - stretch.gained[due - stretch.first_step]
                    fewest = min(fewest, due - self._step + (left - 1) // self._width)
        return fewest

    def longest_context(self) -> int:
        if self._offsets:
            return max(self._offsets) + self._step
        longest = 0
        for stretches in self._due.values():
            for stretch in stretches:
                computed = stretch.request.num_computed_tokens + stretch.gained[self._step - stretch.first_step]
                if computed > longest:
                    longest = computed
        return longest + self._width

    def contexts(self, steps: int) -> Sequence[int]:
        return self._context_in[self._row : self._row + steps]

    def advance(self, steps: int) -> None:
        if self._has_windows:
            booked, moves = self._moves, []
            for step in range(self._step, self._step + steps):
                if step in booked:
                    moves += sorted(booked.pop(step))
            self._cache.pool.make_moves(moves, self._step + steps - 1)
        elif self._takes_until > self._step and (taken := sum(self._taken_in[self._row : self._row + steps])):
            self._cache.pool.get_new_blocks(taken)
        self._move_on(steps)

    def _move_on(self, steps: int) -> None:
        self._step += steps
        self._row += steps
        if self._row > HORIZON:
            for timetable in (self._contexts, self._taken):
                timetable[: -self._row] = timetable[self._row :]
                timetable[-self._row :] = 0
            self._row = 0
        self.context = self._context_in[self._row]

    # Handing back

    def hand_back_all(self) -> None:
        for stretches in self._due.values():
            for stretch in stretches:
                self._hand_back(stretch)
        self._due.clear()
        self._moves.clear()
        self._contexts.fill(0)
        self._taken.fill(0)
        self.context = 0

    def _hand_back(self, stretch: _Stretch) -> None:
        request, gained = stretch.request, stretch.gained
        config, width, steps = self._config, self._width, self._step - stretch.first_step
        before_last = gained[steps - 1] if steps else -NEVER
        last_start, last_tokens = request.num_computed_tokens + before_last, request.num_tokens + before_last
        request.num_tokens += gained[steps]
        request.num_computed_tokens += gained[steps]
        self.requests -= 1
        self._stats.output_tokens += gained[steps]
        if config.draft_tokens:
            self._stats.add_verified(request.verifier.skip(steps))
        else:
            self._offsets.remove(request.num_computed_tokens + width - self._step)
        insort(self._scheduler.active, request, key=_admission_number)
        if self._scheduler.host:
            self._scheduler.host.hand_back(request)
        for plan in self._in_flight:
            insort(plan, (request, width, width - 1, False), key=_admission_of)
        for table in request.tables if self._has_windows else ():
            if isinstance(table, SlidingWindowTable):
                table.stop_sliding(last_tokens - 1)
        if steps and not config.state_groups:
            reach = min(last_start + width + config.lookahead_tokens, config.max_model_len)
            for table in request.tables:
                table.allocate_new_blocks(last_start, last_start + width, reach)
            self._cache.cache_blocks(request, request.num_tokens - 1 if config.caches_on_output else last_tokens)


def _admission_of(work: Scheduled) -> int:
    return work[0].admission_number


def _slides_until(request: EngineRequest) -> int:
    until = NEVER
    for table in request.tables:
        until = min(until, table.slides_until(request) if isinstance(table, SlidingWindowTable) else table.free_at)
    return until
