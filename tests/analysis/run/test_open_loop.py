"""The verdict on overload, against a textbook queue whose capacity is known."""

import heapq
from itertools import pairwise
from statistics import fmean, stdev

import pytest

from loadgen import InputError, Load
from loadgen.analysis.run.summarize import summarize
from loadgen.core.records import Run, RunInfo, StepRecord, TaskRecord
from loadgen.report.run_text import load_verdict, subtitle
from loadgen.workload.sources import agent_count, make_workload

SLOTS, SERVICE_S = 4, 1.0
CAPACITY = SLOTS * 3600 / SERVICE_S


def queued(rate, limit, agents=None, seed=0):
    """M/D/4: Poisson arrivals, served in turn. Beyond `agents`, a task waits in the client and not at the server."""
    agents, free_s, ends_s = agents or limit, [0.0] * SLOTS, []
    run = Run(info=RunInfo(source="simulated", agents=agents, settings={"rate": rate}))
    for task, arrival_s in enumerate(map(Load(rate=rate, seed=seed).arrival_s, range(limit))):
        sent_s = max(arrival_s, ends_s[-agents] if task >= agents else 0)
        ends_s.append(max(sent_s, free_s[0]) + SERVICE_S)
        heapq.heapreplace(free_s, ends_s[-1])
        run.add(StepRecord(task=task, step=0, start_s=sent_s, latency_s=ends_s[-1] - sent_s))
        run.add(TaskRecord(task=task, arrival_s=arrival_s, end_s=ends_s[-1], outcome="completed"))
    return summarize(run)


def test_arrivals_are_poisson_and_a_rate_only_stretches_them():
    times = [Load(rate=1800).arrival_s(number) for number in range(3000)]
    gaps = [later - earlier for earlier, later in pairwise(times)]
    assert times[0] == 0
    assert (fmean(gaps), stdev(gaps)) == pytest.approx((2, 2), rel=0.06)
    assert Load(rate=900).arrival_s(77) == pytest.approx(2 * times[77])
    assert Load(rate=1800, seed=1).arrival_s(77) != times[77]
    assert make_workload(Load(plain=True, rate=1800, duration=100)).count == sum(time < 100 for time in times)


@pytest.mark.parametrize("source", [{"plain": True}, {"scripted": True}, {"tasks": "support"}, {"trace": "own.jsonl"}])
def test_every_workload_takes_a_rate_and_then_has_an_agent_for_each_task(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    line = '{"family": 0, "prefix_tokens": 9, "arrival_s": 1, "steps": [{"new_tokens": 5, "output_tokens": 5}]}\n'
    (tmp_path / "own.jsonl").write_text(line * 30)
    load = Load(rate=600, limit=30, **source)
    workload = make_workload(load)
    assert workload.arrival_s(7) == workload.shape(7).arrival_s == load.arrival_s(7)
    assert agent_count(load, workload) == 30
    unpaced = Load(limit=30, **source)
    assert agent_count(unpaced, make_workload(unpaced)) == (30 if "trace" in source else 4)


@pytest.mark.parametrize("options", [{"rate": 0}, {"rate": float("nan")}, {"rate": 1e12, "duration": 60}])
def test_a_rate_that_makes_no_sense_is_refused(options):
    with pytest.raises(InputError, match="--rate"):
        Load(**options)


@pytest.mark.parametrize("seed", range(5))
def test_just_under_capacity_the_server_keeps_up(seed):
    summary = queued(rate=0.85 * CAPACITY, limit=1000, seed=seed)
    assert summary.overloaded is False
    assert summary.offered_per_hour == pytest.approx(0.85 * CAPACITY, rel=0.1)
    assert summary.steady_tasks_per_hour == pytest.approx(summary.offered_per_hour, rel=0.02)
    assert summary.wait_s.p99 == 0
    assert "not the most that it can do" in load_verdict(summary)
    assert not [warning for warning in summary.warnings if "--agents" in warning or "--limit" in warning]


@pytest.mark.parametrize("agents", [None, 8])
def test_just_over_capacity_is_overload_wherever_the_tasks_wait(agents):
    short, long = (queued(rate=1.15 * CAPACITY, limit=limit, agents=agents) for limit in (500, 1500))
    assert long.overloaded
    assert long.task_s.p95 > 2 * short.task_s.p95
    assert long.tasks_per_hour == pytest.approx(CAPACITY, rel=0.03)
    assert long.steady_tasks_per_hour is None
    assert "OVERLOADED" in subtitle(long)
    assert "depend on the run's length" in " ".join(long.warnings)
    assert (long.wait_s.p50 > 0) == ("waited in the client" in " ".join(long.warnings)) == bool(agents)


def test_a_short_run_does_not_claim_to_know():
    summary = queued(rate=0.5 * CAPACITY, limit=20)
    assert summary.overloaded is None
    assert "Run for longer" in " ".join(summary.warnings)


def test_live_tasks_wait_from_their_scheduled_arrival(measure):
    capped = measure(scripted=True, tool_delay=0.2, rate=3_600_000, limit=3, agents=1)
    assert capped.wait_s.p99 > 0.35
    assert capped.task_s.p99 > 0.55
    assert "waited in the client" in " ".join(capped.warnings)
    free = measure(plain=True, rate=72_000, limit=8, agents=None)
    last_s = Load(rate=72_000).arrival_s(7)
    assert free.offered_per_hour == pytest.approx(3600 * 7 / last_s)
    assert free.wall_s + free.wait_s.p99 > 0.9 * last_s
