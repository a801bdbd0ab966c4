"""Figures from how far the server's counters moved."""

from itertools import count, takewhile

from loadgen.core.records import RunInfo
from loadgen.core.vllm import counters


def moved(info: RunInfo, name: str) -> float | None:
    """Summed over the counter's labels. None where it was not read."""
    if not info.counters or name in info.missing_counters:
        return None
    return sum(value for series, value in info.counters.items() if series.partition("{")[0] == name)


def counter_ratio(info: RunInfo, numerator: str, denominator: str) -> float | None:
    above, below = moved(info, numerator), moved(info, denominator)
    return above / below if above is not None and below else None


def acceptance_by_position(info: RunInfo) -> list[float] | None:
    """The share of drafts whose first 1, 2, ... tokens were all accepted."""
    drafts = moved(info, counters.DRAFTS)
    if not drafts or not info.counters or counters.ACCEPTED_BY_POSITION in info.missing_counters:
        return None
    # Every position up to the mean draft length exists, even one whose counter never moved and so is absent.
    depth = (moved(info, counters.DRAFT_TOKENS) or 0) / drafts
    known = info.counters
    series = ((position, counters.labelled(counters.ACCEPTED_BY_POSITION, position=position)) for position in count())
    return [known.get(name, 0) / drafts for _, name in takewhile(lambda s: s[0] < depth or s[1] in known, series)]


def host_cached_tokens(info: RunInfo) -> float | None:
    """Prompt tokens that were loaded from host memory. None where hits came from a tier without a name."""
    if not info.counters or counters.CACHE_HITS in info.missing_counters:
        return None
    by_source = {
        source: info.counters.get(counters.labelled(counters.CACHED_BY_SOURCE, source=source), 0)
        for source in ("host", "disk", "p2p")
    }
    unnamed = max(0, (moved(info, counters.EXTERNAL_HITS) or 0) - sum(by_source.values()))
    offloads = info.server.cache_config.get("kv_offloading_size", "None") != "None"
    return by_source["host"] + unnamed if offloads or not unnamed else None
