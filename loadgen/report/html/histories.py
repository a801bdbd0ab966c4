"""What happened during some runs, drawn to shared scales so that they can be set side by side.

A timeline's marks are one small image, so a page is no larger for a million steps than for a few thousand.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Literal

import numpy as np
from matplotlib.colors import to_rgba_array
from numpy.typing import NDArray

from loadgen.analysis.run.reuse import match_unit, reuse_by_step
from loadgen.core.records import Run, Sample, StepRecord
from loadgen.report.document import Drawing, Panel
from loadgen.report.html import palette
from loadgen.report.html.canvas import Axis, Plot, Tick, axis_to, canvas, time_axis
from loadgen.report.units import counted, percent, whole

Gauge = Literal["kv_usage", "preemptions", "waiting", "watts"]

LANES_OF_A_RUN, LANES_OF_AN_ARM = 64, 12
_MOST_POINTS = 100
_STEPS_IN_CLOSE_UP = 50
_GAUGES: dict[Gauge, tuple[str, str]] = {
    "kv_usage": ("KV cache in use", "The line is the mean, and the shade the peak."),
    "preemptions": ("Preemptions so far", "Requests that were put back to free their blocks."),
    "waiting": ("Requests waiting", "In the server's queue."),
    "watts": ("Power", "In watts, idle draw included."),
}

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


@dataclass(frozen=True)
class History:
    """The little of a run that its charts need, so that a study's runs are never all in memory."""

    label: str
    samples: Sequence[Sample]
    lanes: Lanes
    length_s: float
    step_s: float

    @classmethod
    def of(cls, label: str, run: Run, most_lanes: int = LANES_OF_AN_ARM) -> "History":
        length_s = max((step.end_s for step in run.steps), default=run.info.wall_s or 0)
        step_s = median(step.latency_s for step in run.steps) if run.steps else 0
        return cls(label, run.samples, lanes_of(run, most_lanes), length_s, step_s)


def run_charts(run: Run) -> Iterator[Drawing]:
    runs = [History.of("", run, LANES_OF_A_RUN)]
    yield from _timelines(runs, lane_height=22)
    plots = {name: _gauges(runs, name)[0] for name in _GAUGES}
    if any(plots.values()):
        for name, (title, note) in _GAUGES.items():
            yield Drawing(title, [Panel("", [(plots[name], 130)])], note=note)
    else:
        why = "Not known: this run holds no samples of the server's gauges."
        yield Drawing("KV usage, preemptions and power over time", [], if_empty=why)


def study_charts(runs: Sequence[History]) -> Iterator[Drawing]:
    plots = zip(runs, _gauges(runs, "kv_usage"), _gauges(runs, "preemptions"), strict=True)
    yield Drawing(
        "KV usage and preemptions over time",
        [Panel(run.label, [(used, 64), (preempted, 48)]) for run, used, preempted in plots if used or preempted],
        "grid",
        note="All arms share the scales. For usage, the line is the mean and the shade the peak.",
        legend={"KV cache in use": palette.GAUGES["kv_usage"], "preemptions so far": palette.GAUGES["preemptions"]},
        if_empty="Not known: the runs hold no samples.",
    )
    yield from _timelines(runs, lane_height=9)


def _timelines(runs: Sequence[History], lane_height: int) -> Iterator[Drawing]:
    if not (stepped := [run for run in runs if run.lanes.steps]):
        return
    shown = {name for run in stepped for name in run.lanes.legend}
    legend = {name: colour for name, colour in COLOURS.items() if name in shown}

    def strip(run: History, x: Axis, from_s: float = 0) -> Panel:
        lanes = len(run.lanes.steps)
        height = lanes * min(lane_height, max(lane_height * 16 // lanes, 6))
        return Panel(run.label, [(timeline(run.lanes, x, from_s=from_s), height)], run.lanes.note)

    length_s = max(run.length_s for run in runs)
    strips = [strip(run, time_axis(length_s)) for run in stepped]
    note = "A row is an agent, and a step's colour is its reuse."
    yield Drawing("Each agent's steps", strips, "strips", note=note, legend=legend)
    window_s = _STEPS_IN_CLOSE_UP * median(run.step_s for run in stepped)
    if 0 < window_s < length_s / 3:  # or else the whole runs already show single steps
        strips = [strip(run, time_axis(window_s), max(0, run.length_s - window_s) / 2) for run in stepped]
        note = "From the middle of the run. A block is one request."
        yield Drawing("Each agent's steps, close up", strips, "strips", note=note, legend=legend)


def _gauges(runs: Sequence[History], name: Gauge) -> list[Plot | None]:
    x = time_axis(max((run.length_s for run in runs), default=0), steps=4)
    highest = max([2, *(getattr(sample, name) or 0 for run in runs for sample in run.samples)])
    y = axis_to(1, percent, steps=2) if name == "kv_usage" else axis_to(highest, whole, steps=3, integer=True)
    return [gauge(run.samples, name, x, y, palette.GAUGES[name]) for run in runs]


def gauge(samples: Sequence[Sample], name: Gauge, x: Axis, y: Axis, colour: str) -> Plot | None:
    """The mean of each stretch as a line, over a wash that reaches its peak. None if the gauge was never read."""
    readings = [(sample.time_s, getattr(sample, name)) for sample in samples if x.low <= sample.time_s]
    if all(value is None for _, value in readings):
        return None
    stretches = np.array_split(np.array(readings, dtype=float), min(len(readings), _MOST_POINTS))
    times = np.minimum([stretch[:, 0].mean() for stretch in stretches], x.high)
    known = [stretch[~np.isnan(stretch[:, 1]), 1] for stretch in stretches]
    means, peaks = np.array([(part.mean(), part.max()) if part.size else (np.nan, np.nan) for part in known]).T
    with canvas(x, y) as drawing:
        read = np.flatnonzero(~np.isnan(peaks))
        for unbroken in np.split(read, np.flatnonzero(np.diff(read) > 1) + 1):
            edge = times[unbroken]
            outline = (edge[0], *edge, edge[-1]), (0, *peaks[unbroken], 0)
            drawing.axes.fill(*outline, facecolor=colour, alpha=0.18, linewidth=0)
        drawing.axes.plot(times, means, color=colour, linewidth=1.4)
    return Plot(x, y, drawing.svg)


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
