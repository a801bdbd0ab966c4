"""However a run ends, no finished step is lost and the report says so."""

import json
import signal
import subprocess
import sys
import threading
from time import monotonic, sleep

import pytest

import loadgen
from loadgen import Endpoint, Interrupted
from loadgen.core.observer import Observer
from loadgen.core.records import TaskRecord
from tests.mock_vllm import Raw, Say, event, for_ever, refusal
from tests.warehouse import FAMILY, solver


@pytest.mark.parametrize(
    ("sent", "exit_status", "status"),
    [(signal.SIGINT, 130, "interrupted"), (signal.SIGTERM, 130, "interrupted"), (signal.SIGKILL, -9, "incomplete")],
)
def test_a_signal_in_the_tenth_task_loses_no_step(server, tmp_path, sent, exit_status, status):
    stuck = threading.Event()
    server.script = lambda body: solver(body) if len(server.steps) < 20 else stuck.set() or for_ever()
    flags = ["--url", server.url, "--tasks", FAMILY, "--agents", "1", "--no-warm-up", "--out", "run", "--json"]
    command = [sys.executable, "-m", "loadgen", "run", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as client:
        try:
            assert stuck.wait(120)
            steps, deadline = tmp_path / "run" / "steps.jsonl", monotonic() + 30
            while steps.read_text().count("\n") < 19 and monotonic() < deadline:
                sleep(0.01)
            client.send_signal(sent)
            out, err = client.communicate(timeout=60)
        finally:
            client.kill()
    summary = loadgen.read_summary(tmp_path / "run")
    assert (client.returncode, summary.status, summary.partial) == (exit_status, status, True)
    assert (summary.solved, summary.steps, summary.unfinished) == (9, 19, 1)
    assert "This run is partial" in summary.warnings[0]
    assert "Unfinished tasks (9)" in summary.warnings[0]
    assert "Traceback" not in err
    if sent != signal.SIGKILL:
        assert json.loads(out)["solved"] == 9


def test_in_python_ctrl_c_names_the_folder(measure, server):
    class CtrlC(Observer):
        def add(self, record):
            if isinstance(record, TaskRecord):
                signal.raise_signal(signal.SIGINT)

    server.script = lambda _: Say() if len(server.steps) == 1 else for_ever()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(Interrupted) as interruption:
            measure(limit=5, observer=CtrlC())
    finally:
        signal.signal(signal.SIGINT, previous)
    summary = loadgen.read_summary(interruption.value.folder)
    assert (summary.status, summary.tasks) == ("interrupted", 1)


def test_a_server_that_dies_ends_the_run(command, server):
    server.script = lambda _: Say() if len(server.steps) <= 3 else server.die()
    ended = command("run", "--url", server.url, "--plain", "--agents", 1, "--limit", 10_000, "--no-warm-up", "--json")
    assert (ended.status, ended.json["status"], ended.json["tasks"]) == (1, "failed", 3)
    assert ended.json["errors"].keys() == {"connection"}
    assert ended.json["preemptions"] is None
    assert "The server has died" in ended.err


@pytest.mark.parametrize("stall", [for_ever, lambda: Raw([event({"content": "a"}), *[b": ping\n\n", 0.05] * 5000])])
def test_a_stalled_server_ends_the_run_although_it_sends_pings(measure, server, stall):
    server.script = lambda _: Say() if len(server.steps) == 1 else stall()
    summary = measure(Endpoint(server.url, stall_timeout=1), limit=5)
    assert (summary.status, summary.tasks) == ("failed", 1)
    assert "--stall-timeout" in summary.warnings[0]


@pytest.mark.parametrize("load", [{"agents": 8}, {"agents": None, "rate": 72_000}])
def test_a_server_that_fails_every_request_ends_the_run(measure, server, load):
    server.script = lambda _: refusal(500, "EngineDeadError")
    summary = measure(limit=10_000, **load)
    assert (summary.status, summary.tasks, summary.errors.keys()) == ("failed", 0, {"http_5xx"})
    assert summary.errored < 1000
    assert "in a row failed, the last with: HTTP 500: EngineDeadError" in summary.warnings[0]


def test_one_error_costs_one_task_and_is_not_retried(measure, server):
    server.script = lambda body: refusal(503, "Busy") if len(server.steps) == 2 else solver(body)
    summary = measure(limit=3)
    assert (summary.status, summary.solved, summary.errored, summary.errors) == ("finished", 2, 1, {"http_5xx": 1})
    assert (len(server.steps), summary.steps) == (6, 5)


def test_a_stall_is_part_of_the_time_and_the_counters_are_kept(measure, server):
    server.script = lambda _: Say() if len(server.steps) == 1 else for_ever()
    summary = measure(Endpoint(server.url, stall_timeout=1), limit=5)
    assert summary.wall_s > 1
    assert summary.tasks_per_hour < 3600
    assert (summary.preemptions, summary.prefix_cache_hit_rate) == (0, 0)
    assert "metrics" not in " ".join(summary.warnings)


def test_a_run_that_503s_ended_keeps_its_counters(measure, server):
    server.script = lambda _: Say() if len(server.steps) == 1 else refusal(503, "Busy")
    summary = measure(limit=1000, agents=4)
    assert (summary.status, summary.preemptions, summary.other_traffic) == ("failed", 0, False)
    assert "metrics" not in " ".join(summary.warnings)
