"""When KV is copied to the host and back, and how long that takes.

A prompt's blocks are stored as they are computed, not when the GPU evicts them; output is stored only once it comes
back in a later prompt. Copies run beside the GPU's steps, one after another in each direction.
"""

from collections import deque
from dataclasses import dataclass, field
from itertools import count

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


@dataclass(slots=True)
class _Copy:
    account: _Account
    keys: list[int]
    is_load: bool
    done_s: float = 0.0


class OffloadingConnector:
    def __init__(self, config: EngineConfig, tier: HostTier, cache: KVCacheManager) -> None:
        self.changes = 0  # goes up whenever a lookup might find something else
        self.draining: list[EngineRequest] = []  # they have ended, and some of their prompt found no room
        self._config, self._tier, self._cache = config, tier, cache
        self._host = HostCache(config, tier.chunks)
        self._lookup = HostLookup(config, tier, self._host)
        self._groups = self._lookup.groups
        self._places = [
            place for place, manager in enumerate(cache.managers) for _ in manager.numbers
        ]  # of each group's table
        full_sizes = [each.size for each in self._groups if isinstance(each.group, FullGroup)]
        self._unit = max(full_sizes or [each.size for each in self._groups])
        self._accounts: dict[EngineRequest, _Account] = {}
        self._numbers = count()
        self._ended: list[EngineRequest] = []
        self._retries_drains = False  # a copy has ended since they last tried
        self._copies = 0
        self._planned: list[_Copy] = []
        self._links: tuple[deque[_Copy], deque[_Copy]] = deque(), deque()  # to the host, and from it
        self._reports: deque[list[_Copy]] = deque([[]] * config.steps_ahead)  # what each step in flight saw done

    @property
    def busy(self) -> bool:
        return bool(self._copies or self._ended or self._retries_drains)

    def owes(self, request: EngineRequest) -> bool:
        return self._accounts[request].owes

    def add(self, request: EngineRequest) -> None:
        access = Access(request.content.lines[-1])
        self._accounts[request] = _Account(next(self._numbers), access, [0] * len(self._groups))

    def finish(self, request: EngineRequest) -> None:
        self._ended.append(request)

    # Loading

    def lookup(self, request: EngineRequest, hit: int) -> int | None:
        """Where its hit would end, given the tokens that the GPU has. None while a copy could change that."""
        account = self._accounts[request]
        account.rows = {}
        if self._config.rules.host_offers_again_after_preemption:
            account.offered, account.owes = [0] * len(self._groups), True
        account.hit = None if account.copies else self._lookup.longest_hit(request, hit)
        return account.hit.end if account.hit else None

    def load(self, request: EngineRequest, hit: int) -> None:
        """The request holds blank blocks for its tokens from `hit` to `computed`, and waits."""
        account, keys = self._accounts[request], []
        assert account.hit
        for each, place in zip(self._groups, self._places, strict=True):
            first = max(hit // each.group.block_size, request.tables[place].first) // self._tier.chunk_blocks
            keys += self._lookup.keys_to_load(request, each, first, account.hit)
            in_part = self._config.rules.host_skips_chunk_loaded_in_part and request.num_computed_tokens % each.size > 0
            account.offered[each.number] = request.num_computed_tokens // each.size + in_part
        self._host.start_load(keys, account.access)
        account.is_loading = account.has_loaded = account.owes = True
        self._plan(_Copy(account, keys, is_load=True))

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
        ended, self._ended, drains = self._ended, [], self._config.rules.host_drains_ended_requests
        if drains and (ended or self.draining):
            ended = self._drain(ended)
        for request, _, _, _ in plan:
            if self._accounts[request].owes:
                self._watch(request)
                self._store_prompt(request)
        for request in ended:
            if not drains and self._accounts[request].owes and request.num_tokens == request.stop:
                self._store_prompt(request)
        for request in ended:
            self._host.finish(self._accounts.pop(request).access)

    def _drain(self, ended: list[EngineRequest]) -> list[EngineRequest]:
        """Requests that have ended go first, and keep trying while the GPU has their blocks. Gives those now done."""
        done = [request for request in ended + self.draining if self._drain_one(request)]
        self.draining = [request for request in self.draining + ended if request not in done]
        self._retries_drains = False
        return sorted(done, key=lambda request: self._accounts[request].number)

    def _drain_one(self, request: EngineRequest) -> bool:
        account, copies = self._accounts[request], self._copies
        if not account.owes or request.num_tokens < request.stop:
            return True
        self._store_prompt(request, is_drain=True)
        account.declines = 0 if self._copies > copies else account.declines + self._retries_drains
        return not account.owes or account.declines >= MAX_DRAIN_DECLINES

    def _store_states(self, numbers: range, offers: dict[EngineRequest, list[int]]) -> None:
        size = self._groups[numbers[0]].size
        for request, positions in offers.items():
            for number in numbers:
                for tokens in positions:
                    if tokens <= request.prompt_tokens and tokens % size == 0:
                        self._offer(request, [self._host.key(request.content, number, tokens)])
        for request, positions in offers.items() if self._lookup.has_tails else ():
            for tokens in positions:
                if tokens % size and self._stores_tail(request, tokens):
                    self._offer(request, self._lookup.tail_keys(request, tokens))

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

    def _store_prompt(self, request: EngineRequest, *, is_drain: bool = False) -> None:
        account, config, wide, keys = self._accounts[request], self._config, self._tier.chunk_blocks, []
        tokens = min(request.num_computed_tokens, request.prompt_tokens, request.num_tokens - config.hash_lookahead)
        for number, row in account.rows.items():
            each = self._groups[number]
            if is_drain:
                row.lost.update([block // wide * wide + wide - 1 for block in row.newly_lost])
            elif isinstance(each.group, FullGroup):
                row.lost.clear()  # vLLM does not look whether these were reused
            row.newly_lost.clear()
            if chunks := range(account.offered[number], tokens // each.size):
                for part in store_candidates(config, request, each, self._unit, row, chunks):
                    keys += self._host.keys(request.content, number, each.size, part.start, part.stop)
        left = self._offer(request, keys, spares_own=is_drain) if keys else []
        if not left or config.rules.host_stores_in_part:
            stops = dict(map(self._host.group_and_end, reversed(left)))
            for each in self._groups:
                stop = stops[each.number] // each.size - 1 if each.number in stops else tokens // each.size
                account.offered[each.number] = max(account.offered[each.number], stop)
        for number, row in account.rows.items():
            row.first = account.offered[number] * wide
        account.owes = bool(left) or tokens < request.prompt_tokens

    def _offer(self, request: EngineRequest, keys: list[int], *, spares_own: bool = False) -> list[int]:
        """Gives the keys that found no room."""
        account = self._accounts[request]
        new, left = self._host.start_store(keys, account.access, spares_own=spares_own)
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
            link = self._links[copy.is_load]
            copy.done_s = max(gpu_done_s, link[-1].done_s if link else 0.0) + len(copy.keys) * self._tier.chunk_s
            link.append(copy)
            if (pages := len(copy.keys) * self._tier.chunk_pages[copy.is_load]) > QUEUED_PAGES:
                stall_s += pages * PAGE_S
        self._planned.clear()
        return stall_s

    def read_reports(self) -> None:
        for copy in self._reports.popleft():
            if copy.is_load:
                self._host.finish_oldest_load()
            else:
                self._host.being_stored.difference_update(copy.keys)
            self._copies -= 1
            copy.account.copies -= 1
            self._retries_drains = bool(self.draining)
            self.changes += 1


def store_candidates(
    config: EngineConfig, request: EngineRequest, each: HostGroup, unit: int, row: Unstored, chunks: range
) -> list[range]:
    """Those of `chunks` with a block worth keeping, as far as the GPU still has them. A hit ends with a `unit`."""
    wide = each.size // each.group.block_size
    kept = _kept_blocks(config, request, each, unit, range(chunks.start * wide, chunks.stop * wide))
    gone = {block // wide for block in row.lost if block % wide == wide - 1}
    if config.rules.host_needs_every_kept_block:
        gone.update(block // wide for block in row.lost if any(block in part for part in kept))
        if any(part.start < row.held_from and row.held_from // wide * wide < part.stop for part in kept):
            gone.add((row.held_from - 1) // wide)
    parts, stop = [], row.held_from // wide
    for part in kept:
        first, stop = max(part.start // wide, stop), max(ceil_div(part.stop, wide), stop)
        for chunk in sorted([chunk for chunk in gone if first <= chunk < stop]):
            parts.append(range(first, chunk))
            first = chunk + 1
        parts.append(range(first, stop))
    return parts


def _kept_blocks(
    config: EngineConfig, request: EngineRequest, each: HostGroup, unit: int, blocks: range
) -> list[range]:
    """Windows are retained much as on the GPU."""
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
    return sorted(filter(None, kept), key=lambda part: part.start)
