"""Requests that only decode, moved on together so that a step's work does not grow with their number.

A request's luck with drafts is drawn in advance, so its length is known for every step until it next has business
with the cache, or ends. Until then it is set aside, and what it adds to each step is written into shared timetables.
The results are those of scheduling it step by step.
"""

from bisect import bisect_right, insort
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from loadgen.sim.engine.groups import ChunkedGroup, FullGroup
from loadgen.sim.engine.request import NEVER, EngineRequest, Scheduled
from loadgen.sim.engine.scheduler import Scheduler
from loadgen.sim.engine.stats import Stats

HORIZON = 1024  # steps: longer timetables are wasted when a preemption comes
_ONE_A_STEP = np.arange(HORIZON + 1)
_admission_number = attrgetter("admission_number")


class _Stretch(NamedTuple):
    admission_number: int  # stretches sort in the scheduler's order
    request: EngineRequest
    first_step: int
    steps: int
    gained: Sequence[int]  # the tokens that it has gained after 0, 1, ... steps


class SteadyDecodes:
    def __init__(self, scheduler: Scheduler, stats: Stats, in_flight: deque[list[Scheduled]]) -> None:
        self.requests = 0
        self._scheduler, self._stats, self._cache = scheduler, stats, scheduler.cache
        self._in_flight = in_flight
        self._config = config = scheduler.config
        self._width = 1 + config.draft_tokens
        self._step = 0
        self._due: dict[int, list[_Stretch]] = {}  # by the first step that the scheduler must plan for them again
        self._contexts = np.zeros(2 * HORIZON + 1, np.int64)  # of all of them in each step from `_origin` on
        self._context_in, self._origin = self._contexts.data, 0  # the same, quicker to read one by one
        self._taken: list[int] = []  # the blocks that they take in each step from the next on
        self._slides: dict[int, list[_Stretch]] = {}  # by the next step in which they free or take a block themselves
        # Where decoding frees no blank block, it makes no difference which request takes a block first.
        self._books_blocks = {type(group) for group in config.groups} <= {FullGroup, ChunkedGroup}
        self._most_for_a_decode = self._cache.attention_blocks(2 * self._width) + 2 * config.state_groups

    @property
    def context(self) -> int:
        """Of all of them in the next step."""
        return self._context_in[self._step - self._origin]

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
            room, free_at, cache_at = NEVER, free_at if self._books_blocks else NEVER, NEVER
        if free_at < request.num_tokens or room < end:
            return False
        last = min(free_at, request.limit - 1 - config.steps_ahead)
        before_step = min(room - end, config.max_model_len - 1 - end, last - request.num_tokens)
        after_step = min(cache_at, request.stop) - 1 - request.num_tokens
        steps = min(before_step + 1, after_step, HORIZON)
        if steps < 2:
            return False
        gained: Sequence[int] = range(steps + 1)
        gains = _ONE_A_STEP
        if config.draft_tokens:
            gains = request.verifier.foresee(steps)
            gained = gains.data
            steps = min(bisect_right(gained, before_step), bisect_right(gained, after_step) - 1, steps)
            if not steps:
                return False
        first = self._step - self._origin
        self._contexts[first : first + steps] += gains[:steps] + end
        stretch = _Stretch(request.admission_number, request, self._step, steps, gained)
        self._due.setdefault(self._step + steps, []).append(stretch)
        if late and self._books_blocks:
            self._book_blocks(request, gained, steps)
        elif late:
            self._book_slide(stretch)
        self.requests += 1
        return True

    def _may_cache_late(self, request: EngineRequest) -> bool:
        """Nobody can tell when attention blocks are cached, if they hold output that no other request has."""
        config, cached = self._config, request.num_tokens - self._width
        has_cached_prompt = cached - cached % config.alignment + config.block_size > request.prompt_tokens
        return not config.state_groups and has_cached_prompt and request.content.has_private_output()

    def _book_slide(self, stretch: _Stretch) -> None:
        _, request, first_step, steps, gained = stretch
        quiet = min(request.room - request.num_computed_tokens - self._width, request.free_at - request.num_tokens)
        step = bisect_right(gained, quiet) if self._width > 1 else max(quiet + 1, 0)
        if step < steps:
            self._slides.setdefault(first_step + step, []).append(stretch)

    def _book_blocks(self, request: EngineRequest, gained: Sequence[int], steps: int) -> None:
        config, taken, end = self._config, self._taken, request.num_computed_tokens + self._width
        last = min(end + gained[steps - 1], config.max_model_len - config.lookahead_tokens)
        boundaries: Sequence[int] = range(request.room - end + 1, last - end + 1, config.block_size)
        if config.draft_tokens:
            boundaries = [bisect_right(gained, tokens - 1) for tokens in boundaries]
        taken += [0] * (steps - len(taken))
        groups = len(config.groups)
        for step in boundaries:
            taken[step] += groups

    # Stepping

    def prepare_step(self) -> None:
        """Hand back those that are due, or all if their order among the scheduler's own decodes could matter."""
        for stretch in self._due.pop(self._step, ()):
            self._hand_back(stretch)
        slides, lookahead = self._slides.get(self._step, ()), self._config.lookahead_tokens
        active, spare = self._scheduler.active, self._cache.pool.free - (self._taken[0] if self._taken else 0)
        spare -= self._most_for_a_decode * len(slides)
        if not self.requests or (not slides and spare >= self._most_for_a_decode * len(active)):
            return
        for request in active:
            end = request.num_computed_tokens + self._width
            if not request.is_prefill_chunk and (end > request.room or request.num_tokens > request.free_at):
                spare -= self._cache.blocks_to_allocate(request.tables, request.num_computed_tokens, end, lookahead)
                if slides and request.admission_number < max(slides).admission_number:
                    spare = -1
        if spare < 0:
            self.hand_back_all()
        elif slides:
            self._slide(self._step)

    def _slide(self, step: int) -> None:
        for stretch in sorted(self._slides.pop(step)):
            _, request, first_step, _, gained = stretch
            grown = gained[step - first_step]
            self._cache.slide(
                request,
                request.num_computed_tokens + grown + self._width,
                request.num_tokens + grown - 1,
                self._cached(stretch, step),
            )
            self._book_slide(stretch)

    def _cached(self, stretch: _Stretch, step: int) -> int:
        """The tokens that vLLM has cached by the start of a step."""
        tokens, steps = stretch.request.num_tokens, step - stretch.first_step
        if self._config.caches_on_output:
            return tokens + stretch.gained[steps] - 1
        return tokens + stretch.gained[steps - 1] if steps else 0

    def steps_alone(self) -> int:
        """For how many steps the scheduler has nothing to do, given that every running request is set aside."""
        scheduler, steps = self._scheduler, min(self._due) - self._step
        if not steps or self._cache.deferred_frees or (scheduler.waiting and not self._nobody_gets_in()):
            return 0
        if self._config.prefill_interval > 1 and scheduler.capacity_bound != scheduler.has_backlog():
            return 0
        if (taken := sum(self._taken[:steps])) and (spare := self._spare_blocks(taken)) < taken:
            return bisect_right(list(accumulate(self._taken[:steps])), spare)
        return steps

    def _spare_blocks(self, most: int) -> int:
        """How many can be taken before that could change what the queue or the host's connector does."""
        scheduler, pool = self._scheduler, self._cache.pool
        if scheduler.admission.sortable():
            return 0
        lines = scheduler.admission.lines_that_matter()
        return pool.unnoticed(most, lines) if lines or (scheduler.host and scheduler.host.has_retries) else pool.free

    def _nobody_gets_in(self) -> bool:
        budget = self._scheduler.budget_beside(self.requests)
        admission, longest_chunk = self._scheduler.admission, self._scheduler.longest_chunk()
        return admission.is_shut(budget, longest_chunk, self.requests) and not admission.moves_by_hits()

    def steps_to_replies(self) -> Iterator[int]:
        """For each, the fewest steps before the one that ends it."""
        for due, stretches in self._due.items():
            for _, request, _, steps, gained in stretches:
                yield due - self._step + (request.stop - request.num_tokens - gained[steps] - 1) // self._width

    def longest_context(self) -> int:
        return self._width + max(
            [
                request.num_computed_tokens + gained[self._step - first_step]
                for stretches in self._due.values()
                for _, request, first_step, _, gained in stretches
            ],
            default=0,
        )

    def contexts(self, steps: int) -> Iterable[int]:
        """Those of the next steps, or of fewer if the scheduler is needed sooner. Ask for each only as it starts."""
        contexts = self._context_in[self._step - self._origin : self._step - self._origin + steps]
        return self._with_slides(contexts) if self._slides else contexts

    def _with_slides(self, contexts: Iterable[int]) -> Iterator[int]:
        for step, context in enumerate(contexts, self._step):
            if slides := self._slides.get(step):
                if self._cache.pool.free < self._most_for_a_decode * len(slides):
                    return
                self._slide(step)
                if self._scheduler.waiting and not self._nobody_gets_in():
                    return
                if (host := self._scheduler.host) and host.has_retries and not host.retries_in_vain():
                    return
            yield context

    def advance(self, steps: int) -> None:
        self._step += steps
        if (past := self._step - self._origin) > HORIZON:
            self._contexts[:-past], self._origin = self._contexts[past:], self._step
            self._contexts[-past:] = 0
        if self._taken:
            self._cache.pool.get_new_blocks(sum(self._taken[:steps]))
            del self._taken[:steps]

    # Handing back

    def hand_back_all(self) -> None:
        for stretches in self._due.values():
            for stretch in stretches:
                self._hand_back(stretch)
        self._due, self._slides, self._taken = {}, {}, []
        self._contexts.fill(0)

    def _hand_back(self, stretch: _Stretch) -> None:
        _, request, first_step, _, gained = stretch
        config, width, steps = self._config, self._width, self._step - first_step
        cached, last_start = self._cached(stretch, self._step), request.num_computed_tokens + gained[steps - 1]
        request.num_tokens += gained[steps]
        request.num_computed_tokens += gained[steps]
        self.requests -= 1
        self._stats.output_tokens += gained[steps]
        if config.draft_tokens:
            self._stats.add_verified(request.verifier.skip(steps))
        insort(self._scheduler.active, request, key=_admission_number)
        if self._scheduler.host:
            self._scheduler.host.hand_back(request)
        for plan in self._in_flight:
            insort(plan, (request, width, width - 1, False), key=lambda work: work[0].admission_number)
        if steps and not config.state_groups:
            reach = min(last_start + width + config.lookahead_tokens, config.max_model_len)
            for table in request.tables:
                table.allocate_new_blocks(last_start, last_start + width, reach)
            self._cache.cache_blocks(request, cached)
