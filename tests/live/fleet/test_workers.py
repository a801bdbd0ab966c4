"""Agents in other processes: ours, and those of a Ray cluster on loopback."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

import loadgen
from loadgen.core.run_folder import read_run
from loadgen.live.fleet import workers
from loadgen.live.fleet.worker_protocol import Decoder, Want, encode
from tests import warehouse
from tests.local_ray import local_ray
from tests.mock_vllm import Raw, Say, event, for_ever

KEY = "sk-only-the-main-process-has-this"
TOTALS = ("status", "tasks", "solved", "steps", "prompt_tokens", "output_tokens", "tool_calls", "reuse")

# The warehouse, whose tool also tells which process ran it.
TELLING = f"""
import os
from runpy import run_path
globals().update({{name: value for name, value in run_path({warehouse.FAMILY!r}).items() if name[0] != "_"}})

def count_stock(stock, item: str):
    "Say how many of an item are in stock."
    return f"{{stock[item]}}" if item in stock else f"process {{os.getpid()}}"

tools = [count_stock]
"""


@pytest.fixture(scope="module")
def cluster():
    with local_ray() as cluster:
        yield cluster


@pytest.fixture(params=["processes", "ray"])
def fleet(request):
    return ["--workers", 2, *(["--ray", request.getfixturevalue("cluster")[0]] if request.param == "ray" else [])]


@pytest.fixture
def telling(server):
    """The flags for a family, by a relative path, whose second step names its worker."""
    Path("telling.py").write_text(TELLING)
    return ["run", "--url", server.url, "--tasks", "telling.py", "--agents", 2, "--no-warm-up", "--json"]


def asking_who(then):
    def script(body):
        last = body["messages"][-1]
        if last["role"] == "user":
            return Say(calls=[("count_stock", '{"item": "who"}')])
        return then(int(last["content"].split()[1]))

    return script


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return state != "" and not state.startswith("Z")


def wait_for(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_the_totals_are_those_of_one_process_and_the_key_is_left_nowhere(server, command, fleet, request, monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY)
    server.api_key, server.script = KEY, warehouse.solver
    run = ["run", "--url", server.url, "--tasks", warehouse.FAMILY, "--agents", 5, "--limit", 30, "--no-warm-up"]
    alone, split = (command(*run, "--api-key-env", "MY_KEY", "--json", *flags) for flags in ([], fleet))
    assert [split.json[name] for name in TOTALS] == [alone.json[name] for name in TOTALS]
    assert split.json["solved"] == 30
    records = read_run(Path(split.json["folder"]))
    assert [task.task for task in records.tasks] == list(range(30))
    assert {step.agent for step in records.steps} == set(range(5))
    assert len({shape.steps[0].prompt[0] for shape in records.workload}) == 1
    folders = [Path.cwd(), *([request.getfixturevalue("cluster")[1]] if "--ray" in fleet else [])]
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    assert not [path for path in files if KEY.encode() in path.read_bytes()]
    assert KEY not in split.out + split.err


@pytest.mark.parametrize(
    ("fleet", "fate"),
    [("processes", signal.SIGKILL), ("processes", signal.SIGSTOP), ("ray", signal.SIGKILL)],
    ids=["killed", "frozen", "killed on Ray"],
    indirect=["fleet"],
)
def test_a_lost_worker_is_reported_and_the_other_empties_the_queue(server, command, telling, fleet, fate, monkeypatch):
    if fate == signal.SIGSTOP:
        monkeypatch.setattr(workers, "LOST_AFTER_S", 2.0)
    victims = []

    def strike_once(pid):
        if victims:
            return Say("42")
        victims.append(pid)
        os.kill(pid, fate)
        return for_ever()

    server.script = asking_who(strike_once)
    ended = command(*telling, "--limit", 10, *fleet)
    summary = ended.json
    assert (ended.status, summary["status"], summary["tasks"], summary["unfinished"]) == (1, "failed", 9, 1)
    assert summary["steps"] == 9 * 2 + 1
    assert f"was lost ({'signal 9' if fate == signal.SIGKILL else 'silent for 2 s'})" in summary["warnings"][0]
    assert not is_running(victims[0])


@pytest.mark.parametrize(
    ("fleet", "stop"),
    [("processes", signal.SIGINT), ("processes", signal.SIGKILL), ("ray", signal.SIGTERM)],
    ids=["Ctrl-C", "killed", "terminated on Ray"],
    indirect=["fleet"],
)
def test_no_worker_outlives_the_run(server, telling, fleet, stop):
    pids = set()
    server.script = asking_who(lambda pid: pids.add(pid) or for_ever())
    arguments = [sys.executable, "-m", "loadgen", *map(str, [*telling, *fleet]), "--out", "out"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True) as run:
        wait_for(lambda: len(pids) == 2 or run.poll() is not None)
        os.killpg(run.pid, stop)  # to the whole group, as a terminal does
        errors = run.communicate(timeout=60)[1].decode()
    assert len(pids) == 2, errors
    assert "Traceback" not in errors
    if stop == signal.SIGKILL:
        wait_for(lambda: not any(map(is_running, pids)))
    else:
        summary = loadgen.read_summary("out")
        assert (run.returncode, summary.status, summary.steps) == (130, "interrupted", 2)
        assert not any(map(is_running, pids))


def on_another_machine(monkeypatch, change):
    code = f"import runpy, socket, time; {change}; runpy.run_module('loadgen.live.fleet.worker', run_name='__main__')"
    monkeypatch.setattr(workers, "COMMAND", (sys.executable, "-c", code))


def test_a_worker_whose_clock_is_hours_off_records_on_the_runs_clock(server, command, telling, monkeypatch):
    on_another_machine(monkeypatch, "true = time.perf_counter; time.perf_counter = lambda: true() + 9000")
    started = time.perf_counter()
    run = read_run(Path(command(*telling, "--limit", 6, "--workers", 2).json["folder"]))
    assert all(0 < step.start_s < time.perf_counter() - started for step in run.steps)
    assert 0 < run.info.settings["clock_error_s"] < 1


def test_localhost_is_refused_on_another_machine(command, telling, monkeypatch):
    on_another_machine(monkeypatch, "socket.gethostname = lambda: 'elsewhere'")
    ended = command(*telling, "--workers", 2)
    assert ended.status == 2
    assert "an address that all can reach" in " ".join(ended.err.split())


def test_workers_that_make_other_tasks_are_refused(server, command, telling):
    Path("telling.py").write_text(f"{TELLING}\nsystem_prompt += ' more' * 50 * (os.getpid() != {os.getpid()})")
    ended = command(*telling, "--workers", 2)
    assert (ended.status, server.steps) == (2, [])
    assert "makes other tasks" in " ".join(ended.err.split())


def test_a_fault_in_a_family_stops_the_run_as_in_one_process(command, telling):
    Path("telling.py").write_text(f"{TELLING}\ngrade = lambda task, answer: 1 / 0")
    ended = command(*telling, "--workers", 2)
    assert ended.status == 2
    assert "ZeroDivisionError" in ended.err


def test_a_stall_is_seen_through_workers_and_a_slow_stream_is_none(server, command, telling):
    answers = iter([Raw([event({"content": "a"}), 0.1] * 30 + [event({}, "stop")]), None])
    server.script = lambda body: next(answers) or asyncio.sleep(3600)
    summary = command(*telling, "--limit", 2, "--workers", 2, "--stall-timeout", 1.5).json
    assert (summary["status"], summary["tasks"]) == ("failed", 1)
    assert "The server stalled" in summary["warnings"][0]


def test_messages_survive_a_split_at_any_byte():
    data = encode(Want(1)) + encode(Want(2))
    for cut in range(len(data)):
        decoder = Decoder()
        assert [*decoder.feed(data[:cut]), *decoder.feed(data[cut:])] == [Want(1), Want(2)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--workers", 0], "--workers must be from 1"),
        (["--workers", 10**6], "--workers must be from 1"),
        (["--ray", "local"], "not a cluster's address"),
        (["--ray", ""], "not a cluster's address"),
        (["--ray", "127.0.0.1:port"], "not a cluster's address"),
    ],
)
def test_bad_flags_are_refused(command, telling, flags, message):
    ended = command(*telling, *flags)
    assert ended.status == 2
    assert message in " ".join(ended.err.split())


def test_a_cluster_that_is_not_there_is_refused_at_once(command, telling):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        ended = command(*telling, "--ray", f"127.0.0.1:{unheard.getsockname()[1]}")
    assert ended.status == 2
    assert "cannot be reached" in " ".join(ended.err.split())


def test_ray_without_the_extra_names_it(server, command, telling, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    ended = command(*telling, "--ray", server.url.removeprefix("http://"))
    assert ended.status == 2
    assert "[ray]" in ended.err
