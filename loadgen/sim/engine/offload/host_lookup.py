"""The longest prefix that can be loaded from the host. Each group needs what its kind would need on the GPU."""

from dataclasses import dataclass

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
        self.has_tails = (  # whether a prompt's last, partly filled block is offloaded too
            config.hits_inside_blocks
            and all(each.size == config.block_size and not each.drops for each in self.groups)
            and all(isinstance(each.group, StateGroup) for each in self._windows)
        )

    def longest_hit(self, request: EngineRequest, hit: int) -> int | None:
        """Where it would end, given the tokens that the GPU has. None while a copy under way could change that."""
        end = self._whole_chunks(request, hit)
        if end is None or not self.has_tails:
            return end
        unit, is_pending = self._config.hash_unit, False
        longest = min(request.prompt_tokens, end + self._config.block_size) - 1
        for tokens in range(longest - longest % unit, end, -unit):
            if self._host.key(request.content, 0, tokens) in self._host.chunks:
                keys = [self._host.key(request.content, each.number, tokens) for each in self.groups]
                there = _leading(self._host.presence(keys))
                if not self._host.being_stored.isdisjoint(keys[:there]):
                    is_pending = True
                elif there == len(keys):
                    return tokens
        return None if is_pending and end == hit else end

    def _whole_chunks(self, request: EngineRequest, hit: int) -> int | None:
        """Each group shortens the hit, and the windows are asked again if it moved under them."""
        end = (request.tokens - bool(self._windows)) // self._state_size * self._state_size
        last_end, is_pending, asked = hit, False, self._order
        dropped: set[int] = set()
        while asked:
            groups, asked, saw_window = asked, [], False
            for each in groups:
                end, drop = (
                    min(end, request.tokens - request.tokens % each.size),
                    each.drops and each.number not in dropped,
                )
                if end - hit < each.size or (chunks := self._chunks(request, each, hit, end, drop=drop)) == 0:
                    return hit
                if chunks is None:
                    is_pending = True
                else:
                    end = min(end, (hit // each.size + chunks - drop) * each.size)
                    dropped |= {each.number} if drop else set()
                if end - hit < each.size:
                    return hit
                if end < last_end:
                    dropped = dropped if each.drops else set()
                    if is_pending:
                        is_pending, asked = False, self._order
                    elif saw_window:
                        asked = asked or self._windows
                saw_window, last_end = saw_window or bool(each.window), end
        return None if is_pending or self._is_being_loaded(request, hit, end) else end

    def _chunks(self, request: EngineRequest, each: HostGroup, hit: int, end: int, *, drop: bool) -> int | None:
        """How many chunks beyond the GPU's hit this group can serve, or None if it is still storing one of them."""
        last = min(ceil_div(end, each.size) + drop, request.tokens // each.size)
        keys = self._host.keys(request.content, each.number, each.size, hit // each.size, last)
        there = self._host.presence(keys)
        first, stop = 0, _leading(there)
        if window := each.window:
            at_end = each.window_before(min(end, (last - drop) * each.size)) + drop
            if there.endswith(_THERE * at_end):
                first, stop = len(keys) - at_end, len(keys)
            elif (at := there.rfind(_THERE * (window + drop), 0, max(there.rfind(_MISSING), 0))) >= 0:
                first, stop = at, at + window + drop
        return stop if self._host.being_stored.isdisjoint(keys[first:stop]) else None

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
