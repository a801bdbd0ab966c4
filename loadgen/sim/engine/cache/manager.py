"""What every kind of cache group has to answer, and which of its windows and states are worth caching."""

from abc import ABC, abstractmethod

from loadgen.sim.engine.block_pool import BlockPool, BlockRow, BlockRun
from loadgen.sim.engine.config import EngineConfig
from loadgen.sim.engine.groups import WindowGroup, ceil_div
from loadgen.sim.engine.request import BlockTable, EngineRequest
from loadgen.sim.engine.text_tree import Content

Found = list[list[BlockRun]]  # the blocks of a hit, for each group
Retained = list[tuple[int, BlockRun, BlockRow]]  # blocks that only this step holds, each with its group and holder


class SingleTypeManager(ABC):
    """Neighbouring groups with the same rules. They are asked together, but each has blocks of its own."""

    def __init__(self, config: EngineConfig, numbers: range, pool: BlockPool) -> None:
        self.config = config
        self.numbers = numbers  # of its groups
        self.pool = pool
        self.size = config.groups[numbers[0]].block_size
        self.unit = config.match_unit
        marked = [number for number, group in enumerate(config.groups) if group.holds_drafter]
        self.drops = config.block_drop and (not marked or any(number in numbers for number in marked))
        self.proof = 0  # how much further than a hit the text must match, for a drafter to drop it
        self.copying: Retained = []
        self.exporting: Retained = []
        self._grain = config.alignment if len(config.groups) > 1 and not config.hits_inside_blocks else 1

    def new_step_starts(self) -> None:
        return

    @abstractmethod
    def find_longest_cache_hit(self, content: Content, most: int, *, drop: bool) -> tuple[int, Found]: ...

    def hit_for(self, request: EngineRequest, most: int, *, drop: bool) -> tuple[int, Found]:
        return self.find_longest_cache_hit(request.content, most, drop=drop)

    @abstractmethod
    def table(self, request: EngineRequest, found: Found, hit: int, start: int) -> BlockTable:
        """For a request that hit so many tokens, and computes from `start`: what lies between comes from the host."""

    def cacheable(self, tokens: int) -> int:
        """No hit could end between the boundaries that all groups share, but a drafter needs a block beyond."""
        aligned = tokens - tokens % self._grain
        if self.drops and aligned:
            return tokens if tokens < aligned + self.size else aligned + self.size
        return aligned

    def fills_block_at(self, block: int) -> int:
        """The fewest tokens that make a block cacheable."""
        end = (block + 1) * self.size
        if self._grain <= self.size:
            return end
        wanted = max(end - self.size, 1) if self.drops else end
        return max(end, wanted + -wanted % self._grain)


def resume_points(manager: SingleTypeManager, request: EngineRequest) -> list[int]:
    """Where a request would resume that sends this prompt again, extends it, or shares as much as this one did."""
    config, junction = manager.config, request.shared_prefix_boundary
    points, size = prompt_points(config, request.prompt_tokens), config.alignment
    if config.block_drop:
        points = [max(tokens // size - 1, 0) * size for tokens in (request.prompt_tokens - 1, request.prompt_tokens)]
    if junction:
        points.append(junction)
        if manager.drops and config.rules.keeps_block_before_junction:
            points.append(junction - manager.size)
    return points


def prompt_points(config: EngineConfig, prompt: int) -> list[int]:
    return [prompt - 1, prompt] if config.rules.keeps_prompt_end else [prompt - 1]


def kept_windows(
    group: WindowGroup, blocks: range, unit: int, interval: int | None, points: list[int], *, drops: bool
) -> list[range]:
    """Those of `blocks` that lie in the window before a resume point or a multiple of the interval, in order."""
    size = group.block_size
    length, period = ceil_div(group.window - 1, size) + drops, (unit if interval is None else interval) // size
    if unit % size or 0 < period <= length:
        return [blocks]
    ends = [] if interval is None else [point // unit * unit // size + drops for point in points]
    if period:
        ends += range(max(blocks.start // period, 1) * period + drops, blocks.stop + length, period)
    kept: list[range] = []
    for end in sorted(ends):
        part = range(max(end - length, kept[-1].stop if kept else blocks.start), min(end, blocks.stop))
        if part:
            kept.append(part)
    return kept


def keeps_state(config: EngineConfig, tokens: int, size: int, points: list[int]) -> bool:
    """Whether the state after so many tokens, which end a block, is cached if there is one."""
    interval, unit = config.retention_interval, config.match_unit
    if interval is None or (interval and tokens % interval == 0):
        return True
    return any(point // unit * unit // size == tokens // size for point in points)
