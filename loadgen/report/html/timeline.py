"""Each agent's steps over time, coloured by what they found in the cache.

The marks are one small image, so a page is no larger for a million steps than for a few thousand.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.colors import to_rgba_array
from numpy.typing import NDArray

from loadgen.analysis.run.cache_layout import match_unit
from loadgen.analysis.run.reuse import reuse_by_step
from loadgen.core.records import Run, StepRecord
from loadgen.report.html import palette
from loadgen.report.html.canvas import Axis, Plot, Tick, canvas
from loadgen.report.units import counted

COLOURS = {**palette.REUSE, "nothing to reuse, or not known": palette.PALE_SLATE, "failed": palette.PURPLE}

_KINDS = {"full": 0, "one_block_short": 1, "partial": 2, "none": 3}
_OTHER, _FAILED, _IDLE = 4, 5, 6
_PIXELS = np.round(to_rgba_array([*COLOURS.values(), "none"]) * 255).astype(np.uint8)
_COLUMNS = 2000
_GAP, _NARROWEST_WITH_GAP = 3, 9  # in columns
_LANE_ROWS = 6  # the last one is blank


@dataclass(frozen=True)
class Lanes:
    steps: dict[int, NDArray[np.float64]]  # by agent: rows of start, end and kind, in order of start
    agents: int  # that took a step, shown or not
    inferred: bool

    @property
    def legend(self) -> dict[str, str]:
        kinds = {int(kind) for steps in self.steps.values() for kind in np.unique(steps[:, 2])}
        return {name: colour for kind, (name, colour) in enumerate(COLOURS.items()) if kind in kinds}

    @property
    def note(self) -> str:
        shown = len(self.steps)
        some = f"{shown} of {counted(self.agents, 'agent')} are shown. " if shown < self.agents else ""
        return some + "The run names no agents, so each task stands in the first free row." * self.inferred


def lanes_of(run: Run, most: int) -> Lanes:
    kinds = {found.step.place: _KINDS[found.bucket] for found in reuse_by_step(run.steps, match_unit(run))}
    inferred = any(step.agent is None for step in run.steps)
    free_lane = _first_free_lanes(run.steps) if inferred else {}
    rows = defaultdict(list)
    for step in run.steps:
        kind = _FAILED if step.failed else kinds.get(step.place, _OTHER)
        rows[free_lane.get(step.task, step.agent or 0)].append((step.start_s, step.end_s, kind))
    agents = sorted(rows)
    shown = (agents[round(index)] for index in np.linspace(0, len(agents) - 1, min(most, len(agents))))
    return Lanes({agent: np.array(sorted(rows[agent])) for agent in shown}, len(agents), inferred)


def timeline(lanes: Lanes, x: Axis, *, from_s: float = 0) -> Plot:
    """The `x.high` seconds that follow `from_s`."""
    count = len(lanes.steps)
    kinds = np.full((count, _LANE_ROWS, _COLUMNS), _IDLE)
    for lane, steps in zip(kinds, lanes.steps.values(), strict=True):
        starts, ends = ((steps[:, :2] - from_s) / x.high * _COLUMNS).T
        tracks = np.array(_first_free(steps[:, :2].tolist()))
        on_tracks = (tracks == track for track in range(tracks.max() + 1))
        lane[:-1] = _side_by_side(np.array([_kind_by_column(starts[on], ends[on], steps[on, 2]) for on in on_tracks]))
    ticks = tuple(Tick(1 - (index + 0.42) / count, str(agent)) for index, agent in enumerate(lanes.steps))
    y = Axis(0, 1, ticks[:: count // 13 + 1])
    with canvas(x, y) as drawing:
        image = _PIXELS[kinds.reshape(-1, _COLUMNS)]
        drawing.axes.imshow(image, extent=(x.low, x.high, 0, 1), aspect="auto", interpolation="none")
    return Plot(x, y, drawing.svg)


def _side_by_side(tracks: NDArray[np.float64]) -> NDArray[np.float64]:
    """Steps that run at once, as sub-agents' do, share the height of their agent's lane."""
    busy_first = np.take_along_axis(tracks, np.argsort(tracks == _IDLE, axis=0, kind="stable"), axis=0)
    rows = np.arange(_LANE_ROWS - 1)[:, None] * (tracks != _IDLE).sum(axis=0) // (_LANE_ROWS - 1)
    return np.take_along_axis(busy_first, rows, axis=0)


def _kind_by_column(
    starts: NDArray[np.float64], ends: NDArray[np.float64], kinds: NDArray[np.float64]
) -> NDArray[np.float64]:
    """What was under way in the middle of each column, so that each colour's area is its share of the time."""
    middles = np.arange(_COLUMNS) + 0.5
    if np.median(ends - starts) >= 2 * _NARROWEST_WITH_GAP:
        ends = np.where(ends - starts >= _NARROWEST_WITH_GAP, ends - _GAP, ends)
    latest = np.searchsorted(starts, middles, side="right") - 1
    columns = np.where((latest >= 0) & (middles < ends[latest]), kinds[latest], _IDLE)
    # A failure is often instant, and must show all the same.
    for start in np.unique(starts[(kinds == _FAILED) & (starts >= 0) & (starts <= _COLUMNS)].astype(int)):
        columns[max(0, start - _GAP) : start + _GAP] = _FAILED
    return columns


def _first_free_lanes(steps: Iterable[StepRecord]) -> dict[int, int]:
    """A lane for each task."""
    spans: dict[int, tuple[float, float]] = {}
    for step in steps:
        start_s, end_s = spans.get(step.task, (step.start_s, step.end_s))
        spans[step.task] = min(start_s, step.start_s), max(end_s, step.end_s)
    tasks = sorted(spans, key=spans.__getitem__)
    return dict(zip(tasks, _first_free(spans[task] for task in tasks), strict=True))


def _first_free(spans: Iterable[Sequence[float]]) -> list[int]:
    """A row for each span, in order of start. Times are saved rounded, so one may seem to start a little early."""
    rows: list[int] = []
    busy: list[tuple[float, int]] = []
    for start_s, end_s in spans:
        rows.append(heapq.heappop(busy)[1] if busy and busy[0][0] <= start_s + 0.002 else len(busy))
        heapq.heappush(busy, (end_s, rows[-1]))
    return rows
