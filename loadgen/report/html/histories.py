"""What happened during some runs, drawn to shared scales so that they can be set side by side."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median

from loadgen.core.records import Run, Sample
from loadgen.report.html import palette
from loadgen.report.html.canvas import Axis, axis_to, time_axis
from loadgen.report.html.gauges import Name, gauge, highest
from loadgen.report.html.lines import Plot
from loadgen.report.html.timeline import COLOURS, Lanes, lanes_of, timeline
from loadgen.report.units import percent, whole

_STEPS_IN_CLOSE_UP = 50


@dataclass(frozen=True)
class RunHistory:
    """The little of a run that its charts need, so that a study's runs are never all in memory."""

    label: str
    samples: Sequence[Sample]
    lanes: Lanes
    length_s: float
    step_s: float


@dataclass(frozen=True)
class Panel:
    label: str
    plots: dict[Name, Plot | None]


@dataclass(frozen=True)
class AgentTimeline:
    label: str
    lanes: Lanes
    plot: Plot


@dataclass(frozen=True)
class Histories:
    panels: list[Panel]  # of the runs that have samples
    whole_runs: list[AgentTimeline]
    close_ups: list[AgentTimeline]  # none where the whole runs already show single steps
    legend: dict[str, str]


def history(label: str, run: Run, *, most_lanes: int) -> RunHistory:
    length_s = max((step.end_s for step in run.steps), default=run.info.wall_s or 0)
    step_s = median(step.latency_s for step in run.steps) if run.steps else 0
    return RunHistory(label, run.samples, lanes_of(run, most_lanes), length_s, step_s)


def draw_histories(runs: Sequence[RunHistory], gauges: Iterable[Name]) -> Histories:
    length_s = max((run.length_s for run in runs), default=0)
    narrow, wide = time_axis(length_s, steps=4), time_axis(length_s)
    scales = {name: _scale(runs, name) for name in gauges}
    panels = [
        Panel(
            run.label, {name: gauge(run.samples, name, narrow, y, palette.GAUGES[name]) for name, y in scales.items()}
        )
        for run in runs
    ]
    stepped = [run for run in runs if run.lanes.steps]
    shown = {name for run in stepped for name in run.lanes.legend}
    return Histories(
        panels=[panel for panel in panels if any(panel.plots.values())],
        whole_runs=[AgentTimeline(run.label, run.lanes, timeline(run.lanes, wide)) for run in stepped],
        close_ups=_close_ups(stepped, length_s),
        legend={name: colour for name, colour in COLOURS.items() if name in shown},
    )


def _scale(runs: Sequence[RunHistory], name: Name) -> Axis:
    if name == "kv_usage":
        return axis_to(1, percent, steps=2)
    return axis_to(max([2, *(highest(run.samples, name) for run in runs)]), whole, steps=3, integer=True)


def _close_ups(runs: Sequence[RunHistory], length_s: float) -> list[AgentTimeline]:
    window_s = _STEPS_IN_CLOSE_UP * median(run.step_s for run in runs) if runs else 0
    if not 0 < window_s < length_s / 3:
        return []
    x = time_axis(window_s)
    return [
        AgentTimeline(run.label, run.lanes, timeline(run.lanes, x, from_s=max(0, run.length_s - window_s) / 2))
        for run in runs
    ]
