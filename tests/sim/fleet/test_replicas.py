from collections import Counter
from dataclasses import replace

import pytest

from loadgen.core.run_folder import read_run, write_run
from loadgen.core.shape import Segment, StepShape, TaskShape
from loadgen.sim.engine.engine import Engine
from loadgen.sim.fleet.routing import Deployment
from tests.sim.fleet.toy_costs import DENSE, MTP, Curved, Flat, simulate, task

ROUTINGS = ("sticky", "round-robin", "in-turn", "least-loaded", "cache-aware")
SERVER = ("--model", "qwen3-8b", "--card", "l40s", "--scripted")


def conversations(count, prefix=0):
    return [task(number, 500, 900, 1300, output=20 + 37 * number % 90, prefix=prefix) for number in range(count)]


def replicas_of(run):
    return [step.replica for step in sorted(run.steps, key=lambda step: (step.task, step.step))]


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("config", [replace(DENSE, blocks=200), MTP])
def test_engines_that_lag_give_what_engines_in_step_give(monkeypatch, routing, config):
    def steps():
        options = {"agents": 9, "deployment": Deployment(3, routing), "acceptance": (0.9, 0.8)}
        return simulate(conversations(30, prefix=100), config, Curved(), **options)[0].steps

    lagging = steps()
    monkeypatch.setattr(Engine, "steps_to_next_reply", lambda _: 0)
    assert lagging == steps()


def test_two_replicas_do_twice_the_work_in_the_time_of_one_and_draw_twice_the_power():
    tasks = [task(number, 100, 200, delay_s=1.0) for number in range(2)]
    (_, one), (_, two) = simulate(tasks[:1]), simulate(tasks, agents=2, deployment=Deployment(2))
    assert (two.wall_s, two.joules) == pytest.approx((one.wall_s, 2 * one.joules))
    assert two.counters == {name: 2 * count for name, count in one.counters.items()}


def test_a_step_on_another_replica_finds_nothing_cached():
    run, _ = simulate(conversations(1), deployment=Deployment(2, "round-robin"))
    assert [(step.replica, step.cached_tokens) for step in run.steps] == [(0, 0), (1, 0), (0, 512)]


def test_a_balancer_takes_turns_over_all_tasks_so_that_some_steps_meet_their_history():
    run, _ = simulate(conversations(12), agents=3, deployment=Deployment(2, "in-turn"))
    assert Counter(replicas_of(run)) == {0: 18, 1: 18}
    assert {step.cached_tokens > 0 for step in run.steps if step.step == 1} == {True, False}


@pytest.mark.parametrize(("prefix", "replicas"), [(100, [0, 0, 0, 1, 1, 1]), (400, [0] * 6)])
def test_cache_aware_routing_follows_a_prefix_only_where_it_is_three_tenths_of_the_prompt(prefix, replicas):
    run, _ = simulate(conversations(2, prefix), agents=2, deployment=Deployment(2, "cache-aware"))
    assert replicas_of(run) == replicas


def test_cache_aware_routing_leaves_a_replica_that_is_65_requests_ahead():
    tasks = [task(number, 20, prefix=16) for number in range(70)]
    run, _ = simulate(tasks, agents=70, deployment=Deployment(2, "cache-aware"))
    assert Counter(replicas_of(run)) == {0: 65, 1: 5}


@pytest.mark.parametrize("options", [{"data_parallel": 2}, {"deployment": Deployment(2, "least-loaded")}])
def test_balancing_by_load_avoids_a_busy_engine_and_lets_idle_ones_take_turns(options):
    assert replicas_of(simulate(conversations(1), **options)[0]) == [0, 1, 0]
    run, _ = simulate([task(0, 100, output=500), task(1, 100, 200, 300)], agents=2, **options)
    assert replicas_of(run) == [0, 1, 1, 1]


def delegating(*subagents):
    first, second = task(0, 1000, 1100, delay_s=1.0).steps
    return TaskShape(0, "family", (first, StepShape(second.prompt, second.output, 1.0, subagents)))


def subagent(name, prompt=100, output=10, **more):
    return (StepShape((Segment(name, prompt),), Segment(f"{name}:out", output), **more),)


def test_a_step_waits_for_its_sub_agents_which_are_no_tasks_of_their_own(tmp_path):
    shape = delegating(subagent("a", subagents=(subagent("b"),)), subagent("c", output=50))
    run, _ = simulate([shape], replace(DENSE, async_scheduling=False), Flat())
    starts = {(step.subagent, step.step): step.start_s for step in run.steps}
    assert starts == pytest.approx({(0, 0): 0, (2, 0): 0.1, (3, 0): 0.1, (1, 0): 0.2, (0, 1): 1.6})
    assert [record.outcome for record in run.tasks] == ["completed"]
    write_run(tmp_path, run)
    assert read_run(tmp_path).workload == [shape]


@pytest.mark.parametrize(("prompt", "cached"), [(100, 1008), (1400, 160)])
def test_a_large_sub_agent_evicts_its_waiting_parent(prompt, cached):
    run, _ = simulate([delegating(subagent("child", prompt))], replace(DENSE, blocks=100))
    assert run.steps[-1].cached_tokens == cached


def test_a_sub_agent_that_outgrows_the_context_ends_its_task():
    run, _ = simulate([delegating(subagent("long", 5000), subagent("short"))])
    assert ([record.outcome for record in run.tasks], len(run.steps)) == (["too_long"], 3)


def test_the_command_adds_up_the_replicas(command):
    one = command("simulate", *SERVER, "--agents", 2, "--limit", 12, "--json").json
    three = command("simulate", *SERVER, "--agents", 6, "--limit", 36, "--replicas", 3, "--json").json
    assert (three["replicas"], three["routing"], three["kv_cache_tokens"]) == (3, "sticky", 3 * one["kv_cache_tokens"])
    assert three["tasks_per_hour"] == pytest.approx(3 * one["tasks_per_hour"], rel=0.15)


def test_no_replicas_is_refused(command):
    ended = command("simulate", *SERVER, "--replicas", 0)
    assert (ended.status, "--replicas must be from 1" in ended.err) == (2, True)
