from functools import cache
from itertools import pairwise
from statistics import fmean, stdev

import pytest

from loadgen import InputError, Load
from loadgen.analysis.run.summarize import summarize
from loadgen.core.vllm.flags import Flags
from loadgen.report.run.text import subtitle
from loadgen.report.run.verdicts import load_verdict
from loadgen.sim.simulation import Simulation
from loadgen.sim.sizing.cards import load_card
from loadgen.sim.sizing.model_config import load_model
from loadgen.sim.sizing.server import size_server
from loadgen.sim.timing.profile import Hardware
from loadgen.workload.sources import agent_count, make_workload


def simulated(**options):
    load, card = Load(plain=True, output_tokens=20, **options), load_card("h100-sxm")
    server = size_server(load_model("qwen3-8b"), card, Flags.parse("--max-num-seqs 4"))
    workload = make_workload(load)
    simulation = Simulation(server=server, hardware=Hardware(card), agents=agent_count(load, workload))
    return summarize(simulation.run(map(workload.shape, range(workload.count))))


@cache
def capacity():
    """With a queue at the server, and requests that do not move in step: any that start together stay so and gain."""
    return min(simulated(rate=120_000, limit=600, seed=seed).tasks_per_hour for seed in range(4))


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


@pytest.mark.parametrize("seed", [0, 1])
def test_just_under_capacity_the_server_keeps_up(seed):
    summary = simulated(rate=0.85 * capacity(), limit=1000, seed=seed)
    assert summary.overloaded is False
    assert summary.offered_per_hour == pytest.approx(0.85 * capacity(), rel=0.1)
    assert summary.steady_tasks_per_hour == pytest.approx(summary.offered_per_hour, rel=0.02)
    assert summary.wait_s.p99 == 0
    assert "not the most that it can do" in load_verdict(summary)
    assert not [warning for warning in summary.warnings if "--agents" in warning or "--limit" in warning]


@pytest.mark.parametrize("agents", [None, 8])
def test_just_over_capacity_is_overload_wherever_the_tasks_wait(agents):
    short, long = (simulated(rate=1.15 * capacity(), limit=limit, agents=agents) for limit in (500, 1500))
    assert long.overloaded
    assert long.task_s.p95 > 2 * short.task_s.p95
    assert long.tasks_per_hour == pytest.approx(capacity(), rel=0.03)
    assert long.steady_tasks_per_hour is None
    assert "OVERLOADED" in subtitle(long)
    assert "depend on the run's length" in " ".join(long.warnings)
    assert (long.wait_s.p50 > 0) == ("waited in the client" in " ".join(long.warnings)) == bool(agents)


def test_a_short_run_does_not_claim_to_know():
    summary = simulated(rate=0.5 * capacity(), limit=20)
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
