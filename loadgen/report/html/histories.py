"""What happened during some runs, drawn to shared scales so that they can be set side by side."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Literal

import numpy as np

from loadgen.core.records import Run, Sample
from loadgen.report.document import Drawing, Panel
from loadgen.report.html import palette
from loadgen.report.html.canvas import Axis, Plot, axis_to, canvas, time_axis
from loadgen.report.html.timeline import COLOURS, Lanes, lanes_of, timeline
from loadgen.report.units import percent, whole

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
