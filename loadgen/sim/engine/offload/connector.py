"""When KV is copied to the host and back, and how long that takes.

A prompt's blocks are stored as they are computed, not when the GPU evicts them; output is stored only once it comes
back in a later prompt. Copies run beside the GPU's steps, one after another in each direction.
"""

from collections import deque
from dataclasses import dataclass, field
from itertools import count
from math import inf
from operator import attrgetter

from loadgen.sim.engine.bit_sets import span, stretches, without
from loadgen.sim.engine.block_pool import Unstored
from loadgen.sim.engine.cache.attention import AttentionTable
from loadgen.sim.engine.cache.kv_cache import KVCacheManager
from loadgen.sim.engine.cache.manager import kept_windows, prompt_points
from loadgen.sim.engine.config import EngineConfig, HostTier
from loadgen.sim.engine.groups import FullGroup, WindowGroup, ceil_div
from loadgen.sim.engine.offload.host_cache import Access, HostCache
from loadgen.sim.engine.offload.host_lookup import HostGroup, HostHit, HostLookup
from loadgen.sim.engine.request import EngineRequest, Scheduled
from loadgen.sim.engine.state_checkpoints import last_checkpoint

# vLLM hands the driver each layer's page of each block as a copy of its own, and the GPU stands idle for a copy of
# many pages. The time for a page is fitted to one recorded run. That short copies cost nothing is assumed.
PAGE_S, QUEUED_PAGES = 4.7e-6, 1024
MAX_DRAIN_DECLINES = 64

_admission_number = attrgetter("admission_number")


@dataclass(slots=True)
class _Account:
    """One request's dealings with the host."""

    number: int  # in the order of arrival
    access: Access
    offered: list[int]  # for each group, the chunks that have had their chance to be stored
    rows: dict[int, Unstored] = field(default_factory=dict)  # for each attention group, once the request has run
    copies: int = 0  # under way
    hit: HostHit | None = None
    is_loading: bool = False
    has_loaded: bool = False
    owes: bool = True  # some of its prompt has yet to be offered
    declines: int = 0  # since it ended, or last stored something
    refused_at: int = -1  # the connector's `changes` when an offer last changed nothing

    def stop_watching(self) -> None:
        for row in self.rows.values():
            row.end = 0
        self.rows = {}


@dataclass(slots=True)
class _Copy:
    account: _Account
    keys: int
    is_load: bool
    done_s: float = 0.0


class OffloadingConnector:
    def __init__(self, config: EngineConfig, tier: HostTier, cache: KVCacheManager) -> None:
        self.changes = 0  # goes up whenever a copy is planned or done
        self._draining: list[EngineRequest] = []  # they have ended, and some of their prompt found no room
        self._config, self._tier, self._cache = config, tier, cache
        self._groups = [
            HostGroup(number, group, tier.chunk_blocks, block_drop=config.block_drop)
            for number, group in enumerate(config.groups)
        ]
        self._host = HostCache(config, tier.chunks, [each.size for each in self._groups])
        self._lookup = HostLookup(config, self._groups, self._host)
        self._table_places = [place for place, manager in enumerate(cache.managers) for _ in manager.numbers]
        full_sizes = [each.size for each in self._groups if isinstance(each.group, FullGroup)]
        self._unit = max(full_sizes or [each.size for each in self._groups])
        self._accounts: dict[EngineRequest, _Account] = {}
        self._numbers = count()
        self._ended: list[EngineRequest] = []
        self._steady: list[EngineRequest] = []  # they owe, and decode in every step without being in its plan
        self._retries_drains = False  # a copy has ended since they last tried
        self._copies = 0
        self._planned: list[_Copy] = []
        self._links: tuple[deque[_Copy], deque[_Copy]] = deque(), deque()  # to the host, and from it
        self._reports: deque[list[_Copy]] = deque([[]] * config.steps_ahead)  # what each step in flight saw done

    @property
    def busy(self) -> bool:
        return bool(self._copies or self._ended or self._retries_drains)

    @property
    def is_copying(self) -> bool:
        return self._copies > 0

    @property
    def has_retries(self) -> bool:
        """Whether a request that is in no plan still has chunks to offer."""
        return bool(self._draining or self._steady)

    def quiet_until_s(self) -> float:
        """Steps that are planned before this time find nothing to do here, unless they reuse an unstored block."""
        if self._ended or self._retries_drains or any(self._reports):
            return 0.0
        if (self._draining or self._steady) and not all(map(self._is_refused, self._draining + self._steady)):
            return 0.0
        stores, loads = self._links
        return min(stores[0].done_s if stores else inf, loads[0].done_s if loads else inf)

    def add(self, request: EngineRequest) -> None:
        access = self._host.open(request.content)
        self._accounts[request] = _Account(next(self._numbers), access, [0] * len(self._groups))

    def set_aside(self, request: EngineRequest) -> None:
        if self._accounts[request].owes:
            self._steady.append(request)

    def hand_back(self, request: EngineRequest) -> None:
        if request in self._steady:
            self._steady.remove(request)

    def finish(self, request: EngineRequest) -> None:
        self._accounts[request].refused_at = -1
        self._ended.append(request)

    # Loading

    def lookup(self, request: EngineRequest, hit: int) -> int | None:
        """Where its hit would end, given the tokens that the GPU has. None while a copy could change that."""
        account = self._accounts[request]
        account.stop_watching()
        account.refused_at = -1
        if self._config.rules.host_offers_again_after_preemption:
            account.offered, account.owes = [0] * len(self._groups), True
        account.hit = None if account.copies else self._lookup.longest_hit(request, account.access, hit)
        return account.hit.end if account.hit else None

    def load(self, request: EngineRequest, hit: int) -> None:
        """The request holds blank blocks for its tokens from `hit` to `computed`, and waits."""
        account, keys = self._accounts[request], 0
        assert account.hit
        for each, place in zip(self._groups, self._table_places, strict=True):
            first = max(hit // each.group.block_size, request.tables[place].first) // self._tier.chunk_blocks
            keys |= self._lookup.keys_to_load(each, first, account.hit)
            in_part = self._config.rules.host_skips_chunk_loaded_in_part and request.num_computed_tokens % each.size > 0
            account.offered[each.number] = request.num_computed_tokens // each.size + in_part
        self._host.start_load(account.access, keys)
        account.is_loading = account.has_loaded = account.owes = True
        self._plan(_Copy(account, keys, is_load=True))

    def changes_to(self, request: EngineRequest) -> int:
        """Goes up whenever a lookup of this request might find something else."""
        return self._accounts[request].access.changes()

    def awaits_load(self, request: EngineRequest) -> bool:
        account = self._accounts[request]
        return account.is_loading and account.copies > 0

    def take_delivery(self, request: EngineRequest) -> bool:
        """Once its load is done, the blocks are cached on the GPU. The last token is always computed."""
        account = self._accounts[request]
        if account.is_loading and not account.copies:
            account.is_loading = False
            self._cache.cache_blocks(request, request.num_computed_tokens)
            request.num_computed_tokens = min(request.num_computed_tokens, request.num_tokens - 1)
        return not account.is_loading

    # Storing

    def store(self, plan: list[Scheduled]) -> None:
        """Offer the host what this step computes. What finds no room is offered again in the next step."""
        for manager in self._cache.states:
            if manager.offers:
                self._store_states(manager.numbers, manager.offers)
                manager.offers.clear()
        if not (plan or self._ended or self._steady or self._draining):
            return
        ended, self._ended, drains = self._ended, [], self._config.rules.host_drains_ended_requests
        if drains and (ended or self._draining):
            ended = self._drain(ended)
        owing = [work[0] for work in plan if self._accounts[work[0]].owes]
        for request in owing:
            self._watch(request)
        for request in sorted(owing + self._steady, key=_admission_number) if self._steady else owing:
            if not self._is_refused(request):
                self._store_prompt(request)
                if request in self._steady and not self._accounts[request].owes:
                    self._steady.remove(request)
        for request in ended:
            if not drains and self._accounts[request].owes and request.num_tokens == request.stop:
                self._store_prompt(request)
        for request in ended:
            account = self._accounts.pop(request)
            account.stop_watching()
            self._host.finish(account.access)

    def _drain(self, ended: list[EngineRequest]) -> list[EngineRequest]:
        """Requests that have ended go first, and keep trying while the GPU has their blocks. Gives those now done."""
        done = [request for request in ended + self._draining if self._drain_one(request)]
        self._draining = [request for request in self._draining + ended if request not in done]
        self._retries_drains = False
        return sorted(done, key=lambda request: self._accounts[request].number)

    def _drain_one(self, request: EngineRequest) -> bool:
        account, copies = self._accounts[request], self._copies
        if not account.owes or request.num_tokens < request.stop:
            return True
        if self._is_refused(request):
            return False
        self._store_prompt(request, is_drain=True)
        account.declines = 0 if self._copies > copies else account.declines + self._retries_drains
        return not account.owes or account.declines >= MAX_DRAIN_DECLINES

    def _store_states(self, numbers: range, offers: dict[EngineRequest, list[int]]) -> None:
        size = self._groups[numbers[0]].size
        for request, positions in offers.items():
            for number in numbers:
                for tokens in positions:
                    if tokens <= request.prompt_tokens and tokens % size == 0:
                        self._offer(request, self._host.key(number, tokens))
        for request, positions in offers.items() if self._lookup.has_tails else ():
            for tokens in positions:
                if tokens % size and self._stores_tail(request, tokens):
                    self._offer(request, self._lookup.tail_keys(tokens))

    def _stores_tail(self, request: EngineRequest, tokens: int) -> bool:
        config, margin = self._config, self._lookup.tail_margin
        if config.rules.host_stores_only_the_prompts_tail:
            return tokens == last_checkpoint(config, request.prompt_tokens, config.match_unit)
        is_proven = tokens + margin <= min(request.num_computed_tokens, request.prompt_tokens)
        return not margin or (is_proven and self._accounts[request].has_loaded)

    def _watch(self, request: EngineRequest) -> None:
        """The connector learns of a request's blocks as they are scheduled, but not when they are freed."""
        account, wide = self._accounts[request], self._tier.chunk_blocks
        for manager, table in zip(self._cache.managers, request.tables, strict=True):
            if isinstance(table, AttentionTable):
                if manager.numbers[0] not in account.rows:
                    end = request.prompt_tokens // (manager.size * wide) * wide
                    account.rows.update(zip(manager.numbers, table.watch(end), strict=True))
                for number in manager.numbers:
                    account.rows[number].known = table.held

    def _is_refused(self, request: EngineRequest) -> bool:
        """Whether another offer would again change nothing."""
        account = self._accounts[request]
        if account.refused_at != self.changes:
            return False
        return not any(row.newly_lost for row in account.rows.values())

    def _store_prompt(self, request: EngineRequest, *, is_drain: bool = False) -> None:
        account, config, wide, keys = self._accounts[request], self._config, self._tier.chunk_blocks, 0
        tokens = min(request.num_computed_tokens, request.prompt_tokens, request.num_tokens - config.hash_lookahead)
        for number, row in account.rows.items():
            each = self._groups[number]
            if is_drain and row.newly_lost:
                for blocks in stretches(row.newly_lost):
                    row.lost |= span(blocks.start // wide * wide, ceil_div(blocks.stop, wide) * wide)
            elif not is_drain and not each.window:
                row.lost = 0  # vLLM does not look whether these were reused
            row.newly_lost = 0
            if (first := account.offered[number]) < (end := tokens // each.size):
                keys |= self._candidates(request, each, row, range(first * wide, end * wide))
        changes, offered = self.changes, account.offered.copy()
        left = self._offer(request, keys, spares_own=is_drain) if keys else 0
        if not left or config.rules.host_stores_in_part:
            for each in self._groups:
                own = self._host.of_group(left, each.number) if left else 0
                stop = self._host.first_end(own) // each.size - 1 if own else tokens // each.size
                account.offered[each.number] = max(offered[each.number], stop)
        for number, row in account.rows.items():
            row.first = account.offered[number] * wide
        account.owes = bool(left) or tokens < request.prompt_tokens
        is_stuck = tokens == request.prompt_tokens and changes == self.changes and offered == account.offered
        account.refused_at = changes if left and is_stuck else -1

    def _candidates(self, request: EngineRequest, each: HostGroup, row: Unstored, blocks: range) -> int:
        """The chunks with one of `blocks` that is worth keeping, as far as the GPU still has them."""
        host, wide, keys, gone = self._host, self._tier.chunk_blocks, 0, 0
        needs_every_block = self._config.rules.host_needs_every_kept_block
        for part in _kept_blocks(self._config, request, each, self._unit, blocks):
            first = max(part.start, row.held_from) // wide
            if needs_every_block and part.start < row.held_from and row.held_from // wide * wide < part.stop:
                gone |= host.keys(each.number, (row.held_from - 1) // wide, ceil_div(row.held_from, wide))
            keys |= host.keys(each.number, first, ceil_div(part.stop, wide))
            if not row.lost:
                continue
            for lost in stretches(row.lost & span(first * wide, ceil_div(part.stop, wide) * wide)):
                gone |= host.keys(each.number, lost.start // wide, lost.stop // wide)  # by their last blocks
            for lost in stretches(row.lost & span(part.start, part.stop)) if needs_every_block and wide > 1 else ():
                gone |= host.keys(each.number, lost.start // wide, ceil_div(lost.stop, wide))
        return without(keys, gone)

    def _offer(self, request: EngineRequest, keys: int, *, spares_own: bool = False) -> int:
        """Gives the keys that found no room."""
        account = self._accounts[request]
        new, left = self._host.start_store(account.access, keys, spares_own=spares_own)
        if new:
            self._plan(_Copy(account, new, is_load=False))
        return left

    # Copying

    def _plan(self, copy: _Copy) -> None:
        self._planned.append(copy)
        self._copies += 1
        copy.account.copies += 1
        self.changes += 1

    def start_copies(self, launched_s: float, gpu_done_s: float) -> float:
        """A step reports the copies that were done at its launch. Its own start once the GPU has finished it.

        Says for how long after that they hold up the engine.
        """
        done, stall_s = [], 0.0
        for link in self._links:
            while link and link[0].done_s <= launched_s:
                done.append(link.popleft())
        self._reports.append(done)
        for copy in self._planned:
            link, chunks = self._links[copy.is_load], copy.keys.bit_count()
            copy.done_s = max(gpu_done_s, link[-1].done_s if link else 0.0) + chunks * self._tier.chunk_s
            link.append(copy)
            if (pages := chunks * self._tier.chunk_pages[copy.is_load]) > QUEUED_PAGES:
                stall_s += pages * PAGE_S
        self._planned.clear()
        return stall_s

    def read_reports(self) -> None:
        for copy in self._reports.popleft():
            if copy.is_load:
                self._host.finish_oldest_load()
            else:
                self._host.finish_store(copy.account.access, copy.keys)
            self._copies -= 1
            copy.account.copies -= 1
            self._retries_drains = bool(self._draining)
            self.changes += 1


def _kept_blocks(
    config: EngineConfig, request: EngineRequest, each: HostGroup, unit: int, blocks: range
) -> list[range]:
    """Windows are retained much as on the GPU. A hit ends with a `unit`."""
    if not isinstance(group := each.group, WindowGroup):
        return [blocks]
    interval, size, points = config.retention_interval, group.block_size, prompt_points(config, request.prompt_tokens)
    points += [request.shared_prefix_boundary] if request.shared_prefix_boundary else []
    kept = kept_windows(group, blocks, unit, interval, points, drops=each.drops)
    if interval is None and not (group.holds_drafter and config.rules.host_skips_drafters_last_window):
        prompt = min(request.prompt_tokens, request.num_tokens - config.hash_lookahead)
        end = (prompt - prompt % each.size) // size  # the window there is kept too, back to the last unit
        first = max(end - end % max(unit // size, 1), end - ceil_div(group.window - 1, size))
        kept.append(range(max(first, blocks.start), min(end, blocks.stop)))
    return [part for part in kept if part]
