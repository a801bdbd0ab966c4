"""A line on a card with more and less memory: where its cache stops thrashing, and from where MTP wins."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from math import ceil
from typing import TypeVar

from loadgen.planning.candidate import POOL_FLAGS, Candidate
from loadgen.planning.capacity import Capacities, Trial
from loadgen.planning.results import Cell, KvPoint, KvSweep, MtpMap, Strip

T = TypeVar("T")

FACTORS = tuple(2.0**power for power in range(-2, 8))  # times the card's own KV cache
ROOMY = 0.6  # a cache that is no fuller gains nothing from more memory
MOST_SIZES = 7
HALVINGS = 2  # of the gap in which thrashing stops


def sweep_kv(capacities: Capacities, own: Trial) -> KvSweep:
    """`own` is the line on the card as it is, under the load to keep."""

    def at(factor: float) -> Trial | None:
        return own if factor == 1 else capacities.trial(_scaled(own.candidate, own.candidate, factor), own.load)

    trials: dict[float, Trial] = {}
    for factor in sorted({*FACTORS, 0.7}):
        if trial := at(factor):
            trials[factor] = trial
            if factor >= 1 and _is_roomy(trial):
                break

    def calm_factors() -> list[float]:
        return _from_the_top(sorted(trials), lambda factor: not capacities.thrashes(trials[factor]))

    for _ in range(HALVINGS):
        if 0 < len(calm := calm_factors()) < len(trials):
            middle = (calm[0] * sorted(trials)[-len(calm) - 1]) ** 0.5
            trials |= {middle: trial} if (trial := at(middle)) else {}
    points = {
        factor: KvPoint(
            kv_cache_tokens=trial.candidate.server.pool.tokens,
            tasks_per_hour=trial.rate,
            cached_fraction=trial.summary.cached_fraction,
            thrashes=capacities.thrashes(trial),
        )
        for factor, trial in sorted(trials.items())
    }
    return KvSweep(
        agents=own.load,
        kv_cache_tokens=points[1].kv_cache_tokens,
        points=list(points.values()),
        stops_thrashing_at=next((points[factor].kv_cache_tokens for factor in calm_factors()), None),
    )


def map_mtp(capacities: Capacities, plain: Candidate, mtp: Candidate, loads: Sequence[int]) -> MtpMap | None:
    """MTP pays for itself out of the same memory. On the card's own, the lines are those that the advice compares."""
    pairs = [(_scaled(plain, plain, factor), _scaled(mtp, plain, factor)) for factor in FACTORS]
    pairs = [pair for pair in pairs if not any(each.refusal for each in pair)][:MOST_SIZES]
    strips = capacities.each("Mapping where MTP wins", lambda load: _strip(capacities, pairs, load), loads)
    if not (width := max(len(strip.cells) for strip in strips)):
        return None
    return MtpMap(
        speculation=mtp.speculation,
        max_model_len=plain.server.engine.max_model_len,
        kv_cache_tokens=plain.server.pool.tokens,
        sizes=[each.server.pool.tokens for each, _ in pairs[:width]],
        strips=[strip for strip in strips if strip.cells],
    )


def _scaled(candidate: Candidate, sized_like: Candidate, factor: float) -> Candidate:
    """With the memory that makes the KV cache of `sized_like` so many times as large."""
    if factor == 1:
        return candidate
    setup = sized_like.with_pool_bytes(factor * sized_like.server.pool_bytes).setup
    flags = candidate.setup.flags.without(*POOL_FLAGS)
    return replace(candidate, setup=replace(candidate.setup, flags=flags, extra_bytes=setup.extra_bytes))


def _strip(capacities: Capacities, pairs: Sequence[tuple[Candidate, Candidate]], load: int) -> Strip:
    cells = list(_cells(capacities, pairs, load))
    ahead = _from_the_top(cells, lambda cell: cell.change > 0)
    break_even = ahead[0].kv_cache_tokens if ahead else None
    if 0 < len(ahead) < len(cells):
        low, high = cells[-len(ahead) - 1], ahead[0]
        share = low.change / (low.change - high.change)
        break_even = _two_figures(low.kv_cache_tokens * (high.kv_cache_tokens / low.kv_cache_tokens) ** share)
    wins = _from_the_top(cells, lambda cell: cell.verdict == "faster")
    return Strip(
        agents=load,
        cells=cells,
        break_even_kv_tokens=break_even,
        wins_from_kv_tokens=wins[0].kv_cache_tokens if wins else None,
    )


def _cells(capacities: Capacities, pairs: Sequence[tuple[Candidate, Candidate]], load: int) -> Iterator[Cell]:
    """Up to the size from which more memory changes nothing."""
    for pair in pairs:
        is_known = any(capacities.known(each, load, "sure") for each in pair)
        plain, mtp = (capacities.trial(each, load, "sure" if is_known else "quick") for each in pair)
        if not (plain and mtp):
            return
        ratio, ours, theirs = mtp.over(plain), mtp.candidate.server, plain.candidate.server
        yield Cell(
            kv_cache_tokens=theirs.pool.tokens,
            blocks=theirs.engine.blocks,
            mtp_kv_cache_tokens=ours.pool.tokens,
            mtp_blocks=ours.engine.blocks,
            baseline_per_hour=plain.rate,
            mtp_per_hour=mtp.rate,
            change=ratio.change,
            verdict=ratio.verdict,
        )
        if _is_roomy(plain) and _is_roomy(mtp):
            return


def _is_roomy(trial: Trial) -> bool:
    return trial.fill < ROOMY and not trial.summary.preemptions


def _from_the_top(items: Sequence[T], holds: Callable[[T], bool]) -> list[T]:
    return list(takewhile(holds, reversed(items)))[::-1]


def _two_figures(tokens: float) -> int:
    return round(round(tokens), 2 - len(str(ceil(tokens))))
