import base64
import re
from io import BytesIO

from matplotlib.colors import to_hex
from matplotlib.image import imread

from loadgen.core.records import Run, RunInfo, ServerInfo, StepRecord
from loadgen.report.html.canvas import Axis
from loadgen.report.html.histories import COLOURS, lanes_of, timeline


def test_steps_that_run_at_once_share_their_agents_lane_and_none_hides_another():
    run = Run(info=RunInfo(source="measured", agents=1, server=ServerInfo(block_size=16)))
    counts = {"task": 0, "agent": 0, "prompt_tokens": 100}
    run.add(StepRecord(subagent=1, step=0, start_s=0, latency_s=10, cached_tokens=0, **counts))
    run.add(StepRecord(subagent=2, step=0, start_s=1, latency_s=1, cached_tokens=0, **counts))
    run.add(StepRecord(subagent=2, step=1, start_s=2, latency_s=3, cached_tokens=96, **counts))
    svg = str(timeline(lanes_of(run, 8), Axis(0, 10, ())).svg)
    image = imread(BytesIO(base64.b64decode(re.search(r'base64,([^"]+)', svg)[1])))

    def colours_at(share):
        return {to_hex(pixel) for pixel in image[:, int(share * image.shape[1])] if pixel[3]}

    full, *_, first_step, _ = map(to_hex, COLOURS.values())
    assert colours_at(0.35) == {full, first_step}
    assert colours_at(0.8) == {first_step}
