import base64
import re
from io import BytesIO

import matplotlib
import pytest
from matplotlib.colors import to_hex
from matplotlib.image import imread

from loadgen.core.records import Sample
from loadgen.report.html import palette
from loadgen.report.html.canvas import Axis, time_axis
from loadgen.report.html.histories import COLOURS, gauge, lanes_of, timeline
from tests.report.studies import steady_run


def colours_at(plot, lane, lanes, times_s):
    image = imread(BytesIO(base64.b64decode(re.search(r'base64,([^"]*)', plot.svg)[1])))
    row = image[int((lane + 0.4) / lanes * len(image))]
    pixels = (row[int(plot.x.share(time) * len(row))] for time in times_s)
    return [to_hex(pixel) if pixel[3] else None for pixel in pixels]


def test_each_step_has_the_colour_of_its_reuse():
    cached = [0, 16, 16, 16, 0, 80]
    run = steady_run(2, 6, cached=lambda agent, step: cached[step] if agent else 16 * step)
    run.steps[5].error = "refused"
    plot = timeline(lanes_of(run, 8), time_axis(7))

    times = [step + 0.5 for step in range(7)]
    full, short, partial, none = palette.REUSE.values()
    assert colours_at(plot, 0, 2, times) == [palette.PALE_SLATE, full, full, full, full, COLOURS["failed"], None]
    assert colours_at(plot, 1, 2, times) == [palette.PALE_SLATE, full, short, partial, none, full, None]


def test_unknown_reuse_is_not_drawn_as_none():
    lanes = lanes_of(steady_run(1, 4, cached=lambda *_: None), 8)
    assert list(lanes.legend) == ["nothing to reuse, or not known"]


def test_an_instant_failure_shows():
    run = steady_run(1, 4)
    run.steps[3].error, run.steps[3].latency_s = "refused", 0
    assert colours_at(timeline(lanes_of(run, 8), time_axis(4)), 0, 1, [3]) == [COLOURS["failed"]]


def test_the_users_matplotlib_settings_do_not_reach_the_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with matplotlib.rc_context({"svg.image_inline": False}):
        assert "data:image/png" in timeline(lanes_of(steady_run(1, 2), 8), time_axis(2)).svg
        assert not matplotlib.rcParams["svg.image_inline"]


def test_a_gauge_that_was_not_read_leaves_a_gap():
    samples = [Sample(time_s=time, kv_usage=None if time == 2 else 0.5) for time in range(5)]
    line = re.findall(r' d="([^"]*)"', gauge(samples, "kv_usage", time_axis(4), Axis(0, 1), palette.BLUE).svg)[-1]
    assert line.split() == ["M", "0", "200", "L", "250", "200", "M", "750", "200", "L", "1000", "200"]
    assert gauge(samples, "watts", time_axis(4), Axis(0, 1), palette.BLUE) is None


@pytest.mark.parametrize(("length_s", "at", "text"), [(0.5, 0.2, "0.1 s"), (1500, 0.2, "5 min"), (36_000, 0.2, "2 h")])
def test_time_ticks_stand_at_their_times(length_s, at, text):
    assert time_axis(length_s).ticks[1] == (pytest.approx(at), text)
