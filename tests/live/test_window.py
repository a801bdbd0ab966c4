"""The steady window on a server: its warm-up and end, fresh text for each turn, and compaction."""

import asyncio
import json
import signal
from pathlib import Path

import pytest

import loadgen
from loadgen import Endpoint, Load
from loadgen.core.observer import Observer
from loadgen.core.records import StepRecord
from loadgen.core.run_folder import read_run
from loadgen.live import measurement
from tests.mock_vllm import MockVllm, Say, for_ever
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
    assert (summary.status, summary.steps, summary.tasks_per_hour) == ("finished", 0, None)
    assert any("No request fell in the window" in warning for warning in summary.warnings)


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


@pytest.mark.parametrize("answered", [0, 40], ids=["warm-up", "window"])
@pytest.mark.parametrize("ending", ["dies", "stalls"])
def test_a_server_that_fails_leaves_the_rate_that_it_had(server, measure, tmp_path, ending, answered):
    fail = server.die if ending == "dies" else for_ever
    server.script = lambda body: slowly(body) if len(server.steps) <= answered else fail()
    summary = measure(Endpoint(server.url, stall_timeout=1), trace=conversations(tmp_path, 9), limit=None, agents=2)
    assert (summary.status, summary.partial) == ("failed", True)
    if answered:
        replies_s = [step.end_s for step in read_run(Path(summary.folder)).steps if not step.failed]
        assert summary.warm_up_s + summary.wall_s < max(replies_s)
        assert summary.tasks == pytest.approx(summary.steps / 10, rel=0.25)
    else:
        assert summary.tasks_per_hour is None and "nothing was measured" in summary.warnings[0]


@pytest.mark.parametrize("answered", [1, 40], ids=["warm-up", "window"])
def test_ctrl_c_keeps_what_was_measured(server, measure, tmp_path, answered):
    class CtrlC(Observer):
        steps = 0

        def add(self, record):
            self.steps += isinstance(record, StepRecord)
            if isinstance(record, StepRecord) and self.steps == answered:
                signal.raise_signal(signal.SIGINT)

    server.script = lambda body: slowly(body) if len(server.steps) <= answered else for_ever()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(loadgen.Interrupted) as interruption:
            measure(trace=conversations(tmp_path, 9), limit=None, agents=2, observer=CtrlC())
    finally:
        signal.signal(signal.SIGINT, previous)
    summary = loadgen.read_summary(interruption.value.folder)
    assert (summary.status, summary.tasks_per_hour is None) == ("interrupted", answered == 1)
