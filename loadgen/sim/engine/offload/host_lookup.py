"""The longest prefix that can be loaded from the host. Each group needs what its kind would need on the GPU."""

from typing import NamedTuple

from loadgen.sim.engine.bit_sets import without
from loadgen.sim.engine.config import EngineConfig
from loadgen.sim.engine.groups import CacheGroup, ChunkedGroup, StateGroup, WindowGroup, ceil_div
from loadgen.sim.engine.offload.host_cache import Access, HostCache
from loadgen.sim.engine.request import EngineRequest


class HostGroup:
    def __init__(self, number: int, group: CacheGroup, chunk_blocks: int, *, block_drop: bool) -> None:
        self.number, self.group = number, group
        self.size = group.block_size * chunk_blocks  # of a chunk, in tokens
        self.drops = block_drop and group.holds_drafter
        self.window = 0  # how many chunks before a hit's end must be there; with 0, all must
        match group:
            case WindowGroup(window=tokens) | ChunkedGroup(chunk=tokens):
                self.window = ceil_div(tokens, self.size)
            case StateGroup():
                self.window = 1

    def window_before(self, tokens: int) -> int:
        """It may take a chunk more if the hit ends inside one."""
        behind = self.group.window - 1 + -tokens % self.size if isinstance(self.group, WindowGroup) else 0
        return max(self.window, ceil_div(behind, self.size))


class HostHit(NamedTuple):
    end: int
    is_tail: bool  # its last block is stored under the position at which a prompt's last state was saved


class HostLookup:
    def __init__(self, config: EngineConfig, groups: list[HostGroup], host: HostCache) -> None:
        self._config, self._groups, self._host = config, groups, host
        self._full = [each for each in groups if not each.window]
        self._windows = sorted((each for each in groups if each.window), key=lambda each: -each.window)
        self._order = self._full + self._windows
        self._state_size = max((each.size for each in groups if isinstance(each.group, StateGroup)), default=1)
        self.has_tails = (  # whether a prompt's last, partly filled block is offloaded too
            config.hits_inside_blocks
            and all(each.size == config.block_size for each in groups)
            and all(isinstance(each.group, StateGroup) for each in self._windows)
            and (config.rules.host_tails_with_block_drop or not any(each.drops for each in groups))
        )
        # A drafter's tail is named by a unit more, which proves that the token after it is the same.
        self._margins = [config.hash_unit * (each.drops and not each.window) for each in groups]
        self.tail_margin = max(self._margins)
        self._held = self._being_stored = self._being_loaded = 0  # of the request that is looked up

    def longest_hit(self, request: EngineRequest, access: Access, hit: int) -> HostHit | None:
        """Given the tokens that the GPU has. None while a copy under way could change the answer."""
        rules = self._config.rules
        self._held, self._being_stored, self._being_loaded = access.on_host()
        end, full_end = self._whole_chunks(request, hit)
        if end is None:
            return None
        full_end = full_end if rules.host_finds_junctions else 0
        if not (found := self._with_tail(request, hit, end, full_end) if self.has_tails else HostHit(end, False)):
            return None
        if rules.host_commits_hits:
            full_end = self._readable_end(request, hit)
            if found.end > hit:
                keys = self._keys_to_commit(hit, found)
                if without(keys, self._held):
                    found = HostHit(hit, False)
                elif keys & self._being_stored:
                    return None
        if self._config.retention_interval is not None and full_end > max(found.end, request.shared_prefix_boundary):
            request.shared_prefix_boundary = full_end
        return found

    def _tail_key(self, group: int, tokens: int) -> int:
        return self._host.key(group, tokens + self._margins[group])

    def tail_keys(self, tokens: int) -> int:
        return sum([self._tail_key(each.number, tokens) for each in self._groups])

    def keys_to_load(self, each: HostGroup, first: int, found: HostHit) -> int:
        keys = self._host.keys(each.number, first, ceil_div(found.end, each.size) - found.is_tail)
        return keys | self._tail_key(each.number, found.end) if found.is_tail else keys

    def _keys_to_commit(self, hit: int, found: HostHit) -> int:
        keys = 0
        for each in self._groups:
            first = ceil_div(found.end, each.size) - each.window_before(found.end) if each.window else 0
            keys |= self.keys_to_load(each, max(first, hit // each.size), found)
        return keys

    def _longest(self, request: EngineRequest) -> int:
        return (request.num_tokens - bool(self._windows)) // self._state_size * self._state_size

    def _hashed(self, request: EngineRequest, size: int) -> int:
        return (request.num_tokens - self._config.hash_lookahead) // size * size

    def _readable_end(self, request: EngineRequest, hit: int) -> int:
        """How far full attention has chunks that could be loaded now, where another kind could hold it back."""
        if not (self._windows and self._full):
            return 0
        end, readable = self._longest(request), without(self._held, self._being_stored)
        for each in self._full:
            end = min(end, self._hashed(request, each.size))
            if end - hit < each.size:
                return 0
            if gaps := without(self._host.keys(each.number, hit // each.size, ceil_div(end, each.size)), readable):
                end = min(end, self._host.first_end(gaps) - each.size)
        return end

    def _with_tail(self, request: EngineRequest, hit: int, end: int, full_end: int) -> HostHit | None:
        """A prompt's last state lies in mid-block, beyond the whole chunks and no further than attention reaches."""
        rules, size, unit = self._config.rules, self._config.block_size, self._config.hash_unit
        is_pending = bool(self._being_loaded & self._attention_keys(end, full_end))
        anchor = end if is_pending else max(end, full_end)
        bridge = anchor - anchor % size + size  # a tail beyond this needs one more whole chunk
        most = min(request.prompt_tokens - 1, anchor + size * (2 if self.tail_margin else 1) - 1)
        most = min(most - most % unit, self._hashed(request, unit) - self.tail_margin)
        if most <= end:
            return HostHit(end, False)
        if most >= bridge:
            keys = self._attention_keys(bridge - size, bridge)
            most = bridge - unit if without(keys, self._held) else most
            is_pending = is_pending or bool(keys & (self._being_loaded | self._being_stored))
        bridge_is_pending = is_pending
        for tokens in self._possible_tails(end, anchor, most):
            there = self._leading_tail_keys(tokens)
            is_whole = there.bit_count() == len(self._groups)
            waits = (
                (bridge_is_pending and tokens >= bridge)
                or (rules.host_finds_junctions and bool(there & self._being_loaded))
                or (not rules.host_commits_hits and bool(there & self._being_stored))
            )
            if is_whole and not waits:
                return HostHit(tokens, True)
            is_pending = is_pending or (waits and (is_whole or rules.host_waits_for_broken_tails))
        return None if is_pending and end == hit else HostHit(end, False)

    def _possible_tails(self, end: int, anchor: int, most: int) -> list[int]:
        """The positions at which the first group has one, from the last."""
        host, margin, size, positions = self._host, self._margins[0], self._config.block_size, []
        keys = host.of_group(self._held & host.between(end + margin, most + margin), 0)
        while keys:
            tokens = host.last_end(keys) - margin
            keys ^= self._tail_key(0, tokens)
            if tokens > anchor or tokens % size:
                positions.append(tokens)
        return positions

    def _leading_tail_keys(self, tokens: int) -> int:
        there = 0
        for each in self._groups:
            if not (key := self._tail_key(each.number, tokens) & self._held):
                break
            there |= key
        return there

    def _attention_keys(self, start: int, end: int) -> int:
        return sum([self._host.keys(each.number, start // each.size, end // each.size) for each in self._full])

    def _whole_chunks(self, request: EngineRequest, hit: int) -> tuple[int | None, int]:
        """Each group shortens the hit, and the windows are asked again if it moved under them.

        Also says how far full attention got before a window or a state was asked.
        """
        end, last_end, is_pending, asked = self._longest(request), hit, False, self._order
        full_end, may_find_full_end = 0, True
        dropped: set[int] = set()
        while asked:
            groups, asked, saw_window, saw_full = asked, [], False, False
            for each in groups:
                end, drop = min(end, self._hashed(request, each.size)), each.drops and each.number not in dropped
                if end - hit < each.size:
                    return hit, full_end
                if each.window and saw_full and not (full_end or saw_window):
                    full_end = end if may_find_full_end and not is_pending else 0
                    may_find_full_end = self._config.rules.host_finds_junctions_on_retry
                if (stop := self._last_served(request, each, hit, end, drop=drop)) is None:
                    is_pending = True
                else:
                    end = min(end, (stop - drop) * each.size)
                    dropped |= {each.number} if drop else set()
                if end - hit < each.size:
                    return hit, full_end
                if end < last_end:
                    dropped = dropped if each.drops else set()
                    if is_pending:
                        is_pending, asked = False, self._order
                    elif saw_window:
                        asked = asked or self._windows
                saw_window, saw_full, last_end = saw_window or bool(each.window), saw_full or not each.window, end
        return None if is_pending or self._is_being_loaded(hit, end) else end, full_end

    def _last_served(self, request: EngineRequest, each: HostGroup, hit: int, end: int, *, drop: bool) -> int | None:
        """The chunk before which this group's hit ends, or None if it is still storing one that the hit needs."""
        host, size = self._host, each.size
        first, last = hit // size, min(ceil_div(end, size) + drop, self._hashed(request, size) // size)
        keys = host.keys(each.number, first, last)
        missing = without(keys, self._held)
        stop = host.first_end(missing) // size - 1 if missing else last
        if each.window:
            length, window_end = each.window_before(min(end, (last - drop) * size)) + drop, last
            while window_end - length >= first:
                if not missing or (gap_end := host.last_end(missing) // size) <= window_end - length:
                    first, stop = window_end - length, window_end
                    break
                keys = host.keys(each.number, first, gap_end) & self._held
                length, window_end = each.window + drop, host.last_end(keys) // size if keys else first
                missing &= host.between(0, window_end * size)
        waits_now = self._being_stored and not self._config.rules.host_commits_hits
        return None if waits_now and self._being_stored & host.keys(each.number, first, stop) else stop

    def _is_being_loaded(self, hit: int, end: int) -> bool:
        """Then it waits, and finds those blocks on the GPU."""
        if not (self._being_loaded and self._config.prefix_caching):
            return False
        for each in self._groups:
            first, stop = hit // each.size, ceil_div(end, each.size)
            first = max(first, stop - each.window_before(end)) if each.window else first
            if self._being_loaded & self._host.keys(each.number, first, stop):
                return True
        return False
