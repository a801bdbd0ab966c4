"""Which windows and states are worth caching. By default only those from which the same prompt could resume."""

from loadgen.sim.engine.config import EngineConfig
from loadgen.sim.engine.groups import WindowGroup, ceil_div


def resume_points(config: EngineConfig, prompt: int, junction: int) -> list[int]:
    """Where a request would resume that sends this prompt again, extends it, or shares as much as this one did."""
    size = config.alignment
    if config.block_drop:
        return [max((prompt - 1) // size - 1, 0) * size, max(prompt // size - 1, 0) * size, junction]
    return [prompt - 1, junction]


def kept_windows(
    group: WindowGroup, blocks: range, unit: int, interval: int | None, points: list[int], *, drops: bool
) -> list[range]:
    """Those of `blocks` that lie in the window before a resume point or a multiple of the interval, in order."""
    size = group.block_size
    length, period = ceil_div(group.window - 1, size) + drops, (unit if interval is None else interval) // size
    if unit % size or 0 < period <= length:
        return [blocks]
    ends = [] if interval is None else [point // unit * unit // size + drops for point in points if point]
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
