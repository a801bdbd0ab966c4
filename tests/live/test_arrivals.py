"""Tasks that arrive by the clock, and the queue that hands them out."""

import asyncio
import json
from pathlib import Path

import pytest

from loadgen import Endpoint, Load
from loadgen.core.run_folder import read_run
from loadgen.live.agent import Clock
from loadgen.live.measurement import TaskQueue
from loadgen.workload.plain import PlainWorkload
from tests.mock_vllm import Say


def slowly(seconds):
    return lambda body: asyncio.sleep(seconds, Say())


def trace_of(tmp_path, *arrivals_s):
    task = {"family": "a", "prefix_tokens": 8, "steps": [{"new_tokens": 8, "output_tokens": 9}]}
    path = tmp_path / "workload.jsonl"
    path.write_text("".join(json.dumps(task | {"arrival_s": due_s}) + "\n" for due_s in arrivals_s))
    return path


@pytest.mark.parametrize("workers", [1, 2])
def test_no_task_starts_before_its_time(server, command, workers):
    ended = command(
        "run", "--url", server.url, "--plain", "--rate", 200_000, "--limit", 30, "--workers", workers, "--json"
    )
    run, load = read_run(Path(ended.json["folder"])), Load(plain=True, rate=200_000)
    assert [task.arrival_s for task in run.tasks] == pytest.approx([load.arrival_s(n) for n in range(30)], abs=1e-6)
    assert all(step.start_s >= run.tasks[step.task].arrival_s for step in run.steps)
    assert (ended.status, ended.json["tasks"]) == (0, 30)


def test_waiting_for_an_agent_counts_from_the_arrival(server, measure, tmp_path):
    server.script = slowly(0.1)
    summary = measure(trace=trace_of(tmp_path, 0, 0.01, 0.02), limit=3)
    last = read_run(Path(summary.folder)).tasks[-1]
    assert last.arrival_s == 0.02
    assert last.end_s - last.arrival_s >= 0.27
    assert summary.wait_s.p99 >= 0.17


def test_a_gap_between_a_traces_arrivals_is_kept_scaled_and_is_no_stall(server, measure, tmp_path):
    summary = measure(Endpoint(server.url, stall_timeout=1), trace=trace_of(tmp_path, 0, 3), time_scale=0.5, limit=2)
    run = read_run(Path(summary.folder))
    assert (summary.status, summary.tasks) == ("finished", 2)
    assert run.steps[1].start_s >= run.tasks[1].arrival_s == 1.5


def test_the_duration_waits_for_no_later_arrival_and_says_who_never_started(server, measure, tmp_path):
    server.script = slowly(0.7)
    summary = measure(trace=trace_of(tmp_path, 0, 0.1, 0.2, 3600), duration=0.6, limit=4)
    assert summary.tasks == 1
    assert any("2 of the tasks that had arrived had not started" in warning for warning in summary.warnings)


def test_a_task_that_a_lost_agent_was_waiting_for_goes_to_another():
    async def takes():
        workload = PlainWorkload(Load(plain=True, limit=2))
        workload.arrival_s = lambda number: 0.15
        queue = TaskQueue(workload, None, Clock(), 1, lambda task: None)
        lost = asyncio.create_task(queue.take(0))
        await asyncio.sleep(0)
        lost.cancel()
        await asyncio.wait([lost])
        return [await queue.take(1) for _ in range(3)]

    first, second, none = asyncio.run(takes())
    assert (first.task, second.task, none) == (0, 1, None)
