"""The longest prefix that can be loaded from the host. Each group needs what its kind would need on the GPU."""

from dataclasses import dataclass
from typing import NamedTuple

from loadgen.sim.engine.config import EngineConfig, HostTier
from loadgen.sim.engine.groups import CacheGroup, ChunkedGroup, StateGroup, WindowGroup, ceil_div
from loadgen.sim.engine.offload.host_cache import HostCache
from loadgen.sim.engine.request import EngineRequest

_THERE, _MISSING = b"\1", b"\0"


@dataclass(frozen=True)
class HostGroup:
    number: int
    group: CacheGroup
    size: int  # of a chunk, in tokens
    drops: bool

    @property
    def window(self) -> int | None:
        """How many chunks before a hit's end must be there, unless all must."""
        match self.group:
            case WindowGroup(window=tokens) | ChunkedGroup(chunk=tokens):
                return ceil_div(tokens, self.size)
            case StateGroup():
                return 1
        return None

    def window_before(self, tokens: int) -> int:
        """It may take a chunk more if the hit ends inside one."""
        behind = self.group.window - 1 + -tokens % self.size if isinstance(self.group, WindowGroup) else 0
        return max(self.window or 0, ceil_div(behind, self.size))


class HostHit(NamedTuple):
    end: int
    is_tail: bool  # its last block is stored under the position at which a prompt's last state was saved


class HostLookup:
    def __init__(self, config: EngineConfig, tier: HostTier, host: HostCache) -> None:
        self._config, self._host = config, host
        self.groups = [
            HostGroup(number, group, group.block_size * tier.chunk_blocks, config.block_drop and group.holds_drafter)
            for number, group in enumerate(config.groups)
        ]
        self._windows = sorted((each for each in self.groups if each.window), key=lambda each: -(each.window or 0))
        self._order = [each for each in self.groups if not each.window] + self._windows
        self._state_size = max((each.size for each in self.groups if isinstance(each.group, StateGroup)), default=1)
        drops = any(each.drops for each in self.groups)
        self.has_tails = (  # whether a prompt's last, partly filled block is offloaded too
            config.hits_inside_blocks
            and all(each.size == config.block_size for each in self.groups)
            and all(isinstance(each.group, StateGroup) for each in self._windows)
            and (config.rules.host_tails_with_block_drop or not drops)
        )
        # A drafter's tail is named by a unit more, which proves that the token after it is the same.
        self._margins = [config.hash_unit * (each.drops and not each.window) for each in self.groups]
        self.tail_margin = max(self._margins)

    def longest_hit(self, request: EngineRequest, hit: int) -> HostHit | None:
        """Given the tokens that the GPU has. None while a copy under way could change the answer."""
        rules = self._config.rules
        end, full_end = self._whole_chunks(request, hit)
        if end is None:
            return None
        full_end = full_end if rules.host_finds_junctions else 0
        if not (found := self._with_tail(request, hit, end, full_end) if self.has_tails else HostHit(end, False)):
            return None
        if rules.host_commits_hits:
            full_end = self._readable_end(request, hit)
            if found.end > hit:
                keys = self._keys_to_commit(request, hit, found)
                if _MISSING in self._host.presence(keys):
                    found = HostHit(hit, False)
                elif not self._host.being_stored.isdisjoint(keys):
                    return None
        if self._config.retention_interval is not None and full_end > max(found.end, request.shared_prefix_boundary):
            request.shared_prefix_boundary = full_end
        return found

    def tail_keys(self, request: EngineRequest, tokens: int) -> list[int]:
        return [self._host.key(request.content, number, tokens + more) for number, more in enumerate(self._margins)]

    def keys_to_load(self, request: EngineRequest, each: HostGroup, first: int, found: HostHit) -> list[int]:
        stop = ceil_div(found.end, each.size)
        keys = self._host.keys(request.content, each.number, each.size, first, stop - found.is_tail)
        return [*keys, self.tail_keys(request, found.end)[each.number]] if found.is_tail else keys

    def _keys_to_commit(self, request: EngineRequest, hit: int, found: HostHit) -> list[int]:
        keys = []
        for each in self.groups:
            first = ceil_div(found.end, each.size) - each.window_before(found.end) if each.window else 0
            keys += self.keys_to_load(request, each, max(first, hit // each.size), found)
        return keys

    def _longest(self, request: EngineRequest) -> int:
        return (request.num_tokens - bool(self._windows)) // self._state_size * self._state_size

    def _hashed(self, request: EngineRequest, size: int) -> int:
        return (request.num_tokens - self._config.hash_lookahead) // size * size

    def _readable_end(self, request: EngineRequest, hit: int) -> int:
        """How far full attention has chunks that could be loaded now, where another kind could hold it back."""
        if not self._windows or len(self._windows) == len(self.groups):
            return 0
        end = self._longest(request)
        for each in self._order[: -len(self._windows)]:
            first, end = hit // each.size, min(end, self._hashed(request, each.size))
            if end - hit < each.size:
                return 0
            keys = self._host.keys(request.content, each.number, each.size, first, ceil_div(end, each.size))
            stored = bytes(map(self._host.being_stored.__contains__, keys)) + _THERE
            end = min(end, (first + min(_leading(self._host.presence(keys)), stored.find(_THERE))) * each.size)
        return end

    def _with_tail(self, request: EngineRequest, hit: int, end: int, full_end: int) -> HostHit | None:
        """A prompt's last state lies in mid-block, beyond the whole chunks and no further than attention reaches."""
        host, rules, size, unit = self._host, self._config.rules, self._config.block_size, self._config.hash_unit
        is_pending = not host.being_loaded.isdisjoint(self._attention_keys(request, end, full_end))
        anchor = end if is_pending else max(end, full_end)
        bridge = anchor - anchor % size + size  # a tail beyond this needs one more whole chunk
        most = min(request.prompt_tokens - 1, anchor + size * (2 if self.tail_margin else 1) - 1)
        most = min(most - most % unit, self._hashed(request, unit) - self.tail_margin)
        if most <= end:
            return HostHit(end, False)
        if most >= bridge:
            keys = self._attention_keys(request, bridge - size, bridge)
            most = bridge - unit if _MISSING in host.presence(keys) else most
            is_pending = is_pending or not (host.being_loaded.isdisjoint(keys) and host.being_stored.isdisjoint(keys))
        bridge_is_pending = is_pending
        for tokens in range(most, end, -unit):
            if (tokens <= anchor and tokens % size == 0) or not self._has_first_tail_key(request, tokens):
                continue
            keys = self.tail_keys(request, tokens)
            there = keys[: _leading(host.presence(keys))]
            waits = (
                (bridge_is_pending and tokens >= bridge)
                or (rules.host_finds_junctions and not host.being_loaded.isdisjoint(there))
                or (not rules.host_commits_hits and not host.being_stored.isdisjoint(there))
            )
            if there == keys and not waits:
                return HostHit(tokens, True)
            is_pending = is_pending or (waits and (there == keys or rules.host_waits_for_broken_tails))
        return None if is_pending and end == hit else HostHit(end, False)

    def _has_first_tail_key(self, request: EngineRequest, tokens: int) -> bool:
        return self._host.key(request.content, 0, tokens + self._margins[0]) in self._host.chunks

    def _attention_keys(self, request: EngineRequest, start: int, end: int) -> list[int]:
        keys = []
        for each in self._order[: -len(self._windows)]:
            keys += self._host.keys(request.content, each.number, each.size, start // each.size, end // each.size)
        return keys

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
                if (chunks := self._chunks(request, each, hit, end, drop=drop)) is None:
                    is_pending = True
                else:
                    end = min(end, (hit // each.size + chunks - drop) * each.size)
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
        return None if is_pending or self._is_being_loaded(request, hit, end) else end, full_end

    def _chunks(self, request: EngineRequest, each: HostGroup, hit: int, end: int, *, drop: bool) -> int | None:
        """How many chunks beyond the GPU's hit this group can serve, or None if it is still storing one of them."""
        last = min(ceil_div(end, each.size) + drop, self._hashed(request, each.size) // each.size)
        keys = self._host.keys(request.content, each.number, each.size, hit // each.size, last)
        there = self._host.presence(keys)
        first, stop = 0, _leading(there)
        if window := each.window:
            at_end = each.window_before(min(end, (last - drop) * each.size)) + drop
            if there.endswith(_THERE * at_end):
                first, stop = len(keys) - at_end, len(keys)
            elif (at := there.rfind(_THERE * (window + drop), 0, max(there.rfind(_MISSING), 0))) >= 0:
                first, stop = at, at + window + drop
        waits_later = self._config.rules.host_commits_hits
        return stop if waits_later or self._host.being_stored.isdisjoint(keys[first:stop]) else None

    def _is_being_loaded(self, request: EngineRequest, hit: int, end: int) -> bool:
        """Then it waits, and finds those blocks on the GPU."""
        if not (self._host.being_loaded and self._config.prefix_caching):
            return False
        for each in self.groups:
            keys = self._host.keys(request.content, each.number, each.size, hit // each.size, ceil_div(end, each.size))
            if not self._host.being_loaded.isdisjoint(keys[-each.window_before(end) :]):
                return True
        return False


def _leading(there: bytes) -> int:
    return len(there) - len(there.lstrip(_THERE))
