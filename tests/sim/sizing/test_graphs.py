"""The CUDA graphs that vLLM captures."""

import json
import re

import pytest

from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.releases.release import RELEASES
from loadgen.sim.sizing.cards import load_card
from loadgen.sim.sizing.model_config import load_model
from loadgen.sim.sizing.start_up import size_server
from tests.places import RECORDINGS

LOGS = sorted(RECORDINGS.glob("plans/*/servers/*/startup.log"))


@pytest.mark.parametrize("log", LOGS, ids=lambda log: f"{log.parents[2].name}/{log.parent.name}")
def test_the_sizes_are_those_in_a_real_servers_log(log, monkeypatch):
    monkeypatch.chdir(case := log.parents[2])
    run = json.loads((case / "measured" / log.parent.name / "launch-1/agents/run.json").read_text())
    model = min(case.glob("models/*"))
    server = size_server(load_model(model), load_card("h200"), Flags.parse(run["server"]["args"]), RELEASES["0.32"])
    logged = re.search(r"'cudagraph_capture_sizes': (\[.*?\])", log.read_text())[1]
    assert list(server.graphs.sizes) == json.loads(logged)
