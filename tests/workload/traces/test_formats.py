"""A small log in each format, against the figures that were worked out when it was written."""

import json
from pathlib import Path
from random import Random

import pytest

from loadgen import Load, inspect_trace
from loadgen.workload.sources import make_workload
from tests.workload.traces.samples import LOGS, sent, shapes

EXPECTED = json.loads((LOGS / "expected.json").read_text())
IN_ANY_ORDER = [name for name in EXPECTED if name.endswith((".jsonl", ".csv"))]


def check(path, expected):
    found = inspect_trace(path, agents=1)
    figures = found.as_json() | {"waits_s": found.delay_s}
    for key in ("tasks", "steps", "prompt_tokens", "output_tokens", "waits_s"):
        assert expected[key] is None or figures[key] == pytest.approx(expected[key], abs=1e-4), key
    return found


@pytest.mark.parametrize("name", EXPECTED)
def test_each_log_gives_its_right_figures_and_cause(name):
    expected = EXPECTED[name]
    found = check(LOGS / name, expected)
    assert found.format == (
        "requests" if expected["format"].startswith(("openai", "anthropic")) else expected["format"]
    )
    assert found.token_counts == ("recorded" if expected["prompt_tokens"] else "estimated")
    cause = "history_rewritten" if "compacted" in name else expected["cause"]
    assert [miss.cause for miss in found.misses] == ([cause] if cause else [])


@pytest.mark.parametrize("name", IN_ANY_ORDER)
@pytest.mark.parametrize("seed", range(3))
def test_the_order_of_its_lines_does_not_matter(tmp_path, name, seed):
    lines = (LOGS / name).read_text().splitlines()
    header = [lines.pop(0)] if name.endswith(".csv") else []
    Random(seed).shuffle(lines)
    Path(tmp_path / name).write_text("\n".join(header + lines))
    check(tmp_path / name, EXPECTED[name])


@pytest.mark.parametrize("name", EXPECTED)
def test_each_log_can_be_replayed_and_saved(tmp_path, name):
    workload = make_workload(Load(trace=LOGS / name))
    for number, shape in enumerate(shapes(workload)):
        assert len(sent(workload.open(number))) == len(shape.steps)
    inspect_trace(LOGS / name, agents=1, out=tmp_path / "workload.jsonl")
    saved = make_workload(Load(trace=tmp_path / "workload.jsonl"))
    assert shapes(saved) == shapes(workload)
