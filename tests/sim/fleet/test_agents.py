import gc
from dataclasses import replace
from itertools import count

import msgspec
import pytest

from benchmarks.scheduler_cases import KINDS, random_case
from loadgen.core.shape import Segment, StepShape, TaskShape
from loadgen.core.vllm import counters
from loadgen.core.vllm.releases.release import NEWEST, OLDEST
from loadgen.sim.engine.batch import Batch
from loadgen.sim.engine.engine import SchedulerStuck
from loadgen.sim.fleet.agents import Fleet, run_agents
from tests.sim.fleet.toy_costs import DENSE, HYBRID, MTP, Curved, Discard, Flat, simulate, task


@pytest.mark.parametrize("seed", range(20))
def test_jumping_changes_no_result(seed):
    case = random_case(KINDS[seed % len(KINDS)], seed, (OLDEST, NEWEST)[seed % 5 > 1], offload=seed % 3 == 0)
    server = case.server()
    options = {"agents": case.agents, "acceptance": server.drafter.synthetic_rates or (), "seed": seed}
    stepped = simulate(case.tasks, case.engine(), Curved(), jump=False, **options)
    assert simulate(case.tasks, case.engine(), Curved(), **options) == stepped


def test_one_request_is_a_prefill_and_then_decodes():
    cost = Flat()
    run, totals = simulate([task(0, 100, output=3)], cost=cost, jump=False)
    assert cost.batches == [
        Batch(prefill_requests=1, prefill_tokens=100, prefill_context=100, prefill_attention=5050),
        Batch(decode_requests=1, decode_tokens=1, decode_context=101),
        Batch(decode_requests=1, decode_tokens=1, decode_context=102),
    ]
    assert (run.steps[0].ttft_s, run.steps[0].latency_s, *totals[:2]) == pytest.approx((0.01, 0.03, 0.03, 9))
    assert totals.counters == {
        counters.PROMPT_TOKENS: 100,
        counters.CACHE_QUERIES: 100,
        counters.OUTPUT_TOKENS: 3,
        counters.labelled(counters.REQUESTS, finished_reason="length"): 1,
    }


@pytest.mark.parametrize(
    ("config", "chunks"),
    [
        (HYBRID, [2000, 800, 200]),
        (replace(MTP, groups=tuple(replace(group, block_size=416) for group in MTP.groups)), [1664, 832, 504]),
    ],
)
def test_a_hybrid_prefill_is_cut_where_its_state_is_saved(config, chunks):
    cost = Flat()
    simulate([task(0, 3000, output=1)], config, cost, jump=False)
    assert [batch.prefill_tokens for batch in cost.batches] == chunks


def test_a_shared_prefix_first_hits_on_a_hybrids_third_request():
    run, _ = simulate([task(number, 2000, prefix=900) for number in range(3)], HYBRID)
    assert [step.cached_tokens for step in run.steps] == [0, 0, 800]


@pytest.mark.parametrize(("scripted", "cached"), [(False, 192), (True, 96)])
def test_a_scripted_task_never_hits_the_models_reply(scripted, cached):
    run, _ = simulate([task(0, 100, 300, output=100, scripted=scripted)])
    assert run.steps[1].cached_tokens == cached


def test_shared_tokens_are_given_only_where_the_context_was_rewritten():
    first, longer = (Segment("a", 100),), (Segment("a", 150),)
    prompts = [first, longer, (Segment("a", 40), Segment("b", 200))]
    run, _ = simulate([TaskShape(0, 0, tuple(StepShape(prompt, Segment("out", 1)) for prompt in prompts))])
    assert [(step.shared_tokens, step.cached_tokens) for step in run.steps] == [(None, 0), (None, 96), (40, 32)]


def test_a_delay_draws_idle_power():
    run, totals = simulate([task(0, 100, 200, output=1, delay_s=2.0)])
    assert run.steps[1].start_s == pytest.approx(2.01)
    assert totals[:2] == pytest.approx((2.02, 2 * 3 + 2 * 50))


def test_a_task_starts_at_its_arrival_or_when_an_agent_is_free():
    run, totals = simulate([task(0, 100, output=100, arrival_s=5.0), task(1, 100, output=1, arrival_s=5.5)])
    assert [step.start_s for step in run.steps] == pytest.approx([5, 6])
    assert [record.arrival_s for record in run.tasks] == [5, 5.5]
    assert totals[:2] == pytest.approx((1.01, 101 * 3))


def test_a_duration_ends_endless_tasks_and_lets_the_last_finish():
    run, totals = simulate((task(number, 100, output=30) for number in count()), duration_s=1.0)
    assert [record.outcome for record in run.tasks] == ["completed"] * 4
    assert totals.wall_s == pytest.approx(1.2)
    assert [sample.watts for sample in run.samples] == pytest.approx([300])


@pytest.mark.parametrize(("is_async", "steps_waited"), [(False, 2), (True, 3)])
def test_a_follow_up_misses_the_step_that_is_planned_while_it_travels(is_async, steps_waited):
    tasks = [task(0, 100, output=50), task(1, 100, 200, output=5)]
    run, _ = simulate(tasks, replace(DENSE, async_scheduling=is_async), Flat(frontend_s=0.002), agents=2)
    follow_up = next(step for step in run.steps if step.step == 1)
    assert follow_up.ttft_s == pytest.approx(0.01 * steps_waited)


@pytest.mark.parametrize(("is_async", "first_tokens_s"), [(False, [0.11, 0.22]), (True, [0.2, 0.21])])
def test_a_slow_launch_overlaps_the_step_before_it_and_holds_back_its_output(is_async, first_tokens_s):
    tasks = [task(0, 100, output=1), task(1, 100, output=1, arrival_s=0.05)]
    run, totals = simulate(tasks, replace(DENSE, async_scheduling=is_async), Flat(launch_s=0.1), agents=2)
    assert [step.start_s + step.ttft_s for step in run.steps] == pytest.approx(first_tokens_s)
    assert totals.joules == pytest.approx(300 * first_tokens_s[1])


@pytest.mark.parametrize(("prompt", "error_kind", "output"), [(4096, "too_long", None), (4090, None, 6)])
def test_a_task_that_outgrows_the_context_is_too_long(prompt, error_kind, output):
    run, _ = simulate([task(0, 100, prompt, 5000), task(1, 4086)])
    assert [record.outcome for record in run.tasks] == ["too_long", "completed"]
    assert [(step.error_kind, step.output_tokens) for step in run.steps] == [
        (None, 10),
        (error_kind, output),
        (None, 10),
    ]


def test_drafts_pass_at_their_rates():
    _, totals = simulate([task(number, 100, output=2000) for number in range(8)], MTP, acceptance=(0.8, 0.5))
    passed = [totals.counters[counters.labelled(counters.ACCEPTED_BY_POSITION, position=at)] for at in (0, 1)]
    assert [times / totals.counters[counters.DRAFTS] for times in passed] == pytest.approx([0.8, 0.5], abs=0.02)
    assert totals.counters[counters.ACCEPTED_TOKENS] == sum(passed)


def test_a_seed_repeats_its_run_and_another_gives_another():
    tasks = [task(number, 1500, 2500, 3500, output=40 + number) for number in range(12)]
    first, again, other = (
        msgspec.json.encode(simulate(tasks, replace(HYBRID, blocks=56), Curved(), agents=4, seed=seed))
        for seed in (1, 1, 2)
    )
    assert first == again != other


@pytest.mark.parametrize("config", [replace(DENSE, blocks=5), replace(DENSE, blocks=8, async_scheduling=False)])
def test_a_request_that_can_never_finish_is_an_error(config):
    with pytest.raises(SchedulerStuck, match="more memory"):
        simulate([task(0, 100, output=100)], config)


@pytest.mark.parametrize("config", [replace(DENSE, blocks=200), replace(HYBRID, blocks=30, prefix_match_unit=16)])
def test_finished_tasks_leave_nothing_behind(config):
    objects = []

    def tasks():
        for number in range(251):
            if number in (50, 250):
                gc.collect()
                objects.append(len(gc.get_objects()))
            yield task(number, 900, 1000, output=3, prefix=500)

    run_agents(tasks(), Fleet(config, Curved()), Discard(), agents=2)
    assert objects[1] - objects[0] < 50


def test_a_long_pause_is_sampled_at_both_ends():
    run, _ = simulate([task(0, 100, 200, delay_s=3600)])
    assert [(round(sample.time_s), sample.running) for sample in run.samples] == [(1, 0), (3600, 0)]
    assert run.samples[-1].watts == pytest.approx(Flat.idle_watts)
