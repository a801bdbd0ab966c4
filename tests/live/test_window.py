"""The steady window on a server: its warm-up and end, fresh text for each turn, and compaction."""

import asyncio
import json
from pathlib import Path

import pytest

import loadgen
from loadgen import Load
from loadgen.core.run_folder import read_run
from loadgen.live import measurement
from tests.mock_vllm import MockVllm, Say
from tests.workload.traces.samples import TOOLS, dialogue, hashed, write

STEP_S = 0.05


async def slowly(body):
    await asyncio.sleep(STEP_S)
    return Say()


def conversations(folder, calls, size=30):
    return write(folder, [{"messages": dialogue(name, calls, size), "tools": TOOLS} for name in "ab"])


def hashes(folder, steps, wait_s=0):
    requests = [hashed(640 * step, range(10 * step), think_time=wait_s) for step in range(1, steps + 1)]
    return write(folder, [{"id": "a", "block_size": 64, "requests": requests}])


@pytest.mark.parametrize(("workers", "replicas"), [(1, 1), (2, 2)])
def test_the_window_counts_shares_of_tasks(server, tmp_path, workers, replicas):
    with MockVllm(script=slowly) as other:
        server.script, urls = slowly, [server.url, other.url][:replicas]
        load = Load(trace=conversations(tmp_path, 9), agents=4, duration=1)
        summary = loadgen.run(urls, load, workers=workers, warm_up=False, out=tmp_path / "run")
    run = read_run(Path(summary.folder))
    assert (summary.status, summary.wall_s, summary.other_traffic) == ("finished", pytest.approx(1), False)
    assert [step.output_tokens for step in run.steps if step.role == "warm_up"] == [1] * 4
    assert max(step.end_s for step in run.steps if step.role) <= summary.warm_up_s
    assert summary.tasks == pytest.approx(summary.steps / 10, rel=0.25)
    assert len(run.workload) == 2 and summary.reuse.full == 1


def test_no_turn_finds_anothers_history_cached(server, measure, tmp_path):
    summary = measure(trace=conversations(tmp_path, 2), limit=None, duration=0.5)
    texts = [json.dumps(body["messages"]) for body in server.steps]
    assert summary.tasks > 2 and len(set(texts)) == len(texts)
    assert len({json.dumps(body["messages"][0]) for body in server.steps}) == 1


def test_without_a_duration_it_ends_when_the_rate_is_known(server, measure, tmp_path, monkeypatch):
    monkeypatch.setattr(measurement, "PRECISION", 0.5)  # a busy test machine is no steady server
    monkeypatch.setattr(measurement, "LONGEST_WINDOW_S", 30)
    server.script = slowly
    summary = measure(trace=conversations(tmp_path, 2), limit=None, agents=8)
    assert summary.status == "finished" and summary.steps >= 200 and summary.wall_s < 30


def test_a_pause_under_way_does_not_hold_up_the_end(server, measure, tmp_path):
    summary = measure(trace=hashes(tmp_path, 3, 3000), limit=None, agents=None, users=2, duration=0.2)
    assert (summary.status, summary.steps, summary.tasks_per_hour) == ("finished", 0, 0)


@pytest.mark.parametrize("limit", [None, 1])
@pytest.mark.parametrize("form", ["text", "tokens"])
def test_a_session_that_outgrows_the_context_goes_on(server, measure, tmp_path, form, limit):
    server.max_model_len = 6000
    trace = conversations(tmp_path, 20, 300) if form == "text" else hashes(tmp_path, 20)
    summary = measure(trace=trace, limit=limit, duration=None if limit else 1)
    assert (summary.status, summary.too_long, summary.errored) == ("finished", 0, 0) and summary.compactions
    assert max(step.prompt_tokens for step in read_run(Path(summary.folder)).steps) < 6000
    for body in server.steps if form == "text" else ():
        roles = [message["role"] for message in body["messages"]]
        assert roles[:3] in (["system", "user"], ["system", "user", "assistant"])
    assert summary.reuse.full > 0.9
