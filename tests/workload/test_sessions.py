"""Turns at sessions, and their compaction, on the shapes alone."""

from itertools import pairwise
from random import Random
from statistics import fmean

import pytest
from msgspec.structs import replace

from loadgen import InputError, Load
from loadgen.core.shape import StepSize, conversations, growing_task, shared_tokens
from loadgen.workload.compaction import ContextCosts, compacted
from loadgen.workload.sessions import Sessions
from loadgen.workload.sources import make_workload, sessions_of


def session(number, steps=20, growth=3000, delay_s=1.0, first=6000):
    sizes = [StepSize(first + growth * index, 200, delay_s * bool(index)) for index in range(steps)]
    return growing_task(number, "agent", 5000, sizes)


def random_session(rng, number=0, depth=1):
    sizes, tokens = [], rng.randrange(3000, 12_000)
    for _ in range(rng.randrange(2, 60)):
        sizes.append(StepSize(tokens, rng.choice([0, 50, 400, 6000]), rng.random()))
        tokens = 5000 if rng.random() < 0.02 else tokens + rng.choice([10, 900, 7000, 50_000])
    shape = growing_task(number, "agent", 2000, sizes, scripted=rng.random() < 0.5)
    steps = list(shape.steps)
    for index in rng.sample(range(1, len(steps)), min(2 * depth, len(steps) - 1)):
        steps[index] = replace(steps[index], subagents=(random_session(rng, rng.randrange(10**9), 0).steps,))
    return replace(shape, steps=tuple(steps))


@pytest.mark.parametrize("seed", range(20))
def test_a_compacted_session_fits_keeps_every_step_and_costs_what_inspect_says(seed):
    whole, costs = random_session(Random(seed)), ContextCosts()
    costs.add(whole)
    for cost in costs.shorter():
        steps = compacted(whole, cost.context).all_steps
        assert max(step.context for step in steps) <= cost.context
        assert [step.output for step in steps if not step.role] == [step.output for step in whole.all_steps]
        assert sum(step.delay_s for step in steps) == pytest.approx(sum(step.delay_s for step in whole.all_steps))
        calls = [step.output.tokens for step in steps if step.role == "compaction"]
        assert (len(calls), sum(calls), 0) == (cost.compactions, cost.output_tokens, cost.too_long)


def test_a_compaction_reads_the_cached_history_and_then_only_the_opening_is_reused():
    steps = compacted(session(0), 32_768).steps
    at = next(index for index, step in enumerate(steps) if step.role)
    before, call, after, later = steps[at - 1 : at + 3]
    assert shared_tokens(before.prompt, call.prompt) == before.prompt_tokens
    assert shared_tokens(call.prompt, after.prompt) == steps[0].prompt_tokens
    assert shared_tokens((*after.prompt, after.output), later.prompt) == after.context


def test_what_fits_or_never_could_is_left_alone():
    shape = session(0)
    assert compacted(shape, shape.longest_context) is shape is compacted(shape, 6500)
    with pytest.raises(InputError, match="6,500 tokens is too short"):
        Sessions([shape]).plays(1, 6500, 0)
    assert Sessions([shape, session(1, 2, 10, first=5500)]).plays(1, 6500, 0).window(None, 1).too_long == 1


def test_a_session_that_begins_beyond_the_context_begins_summarised():
    first, *later = compacted(session(0, first=200_000), 65_536).steps
    assert (first.role, first.prompt_tokens < 45_000, len(later) >= 19) == (None, True, True)


def test_turns_share_the_opening_and_nothing_else():
    plays = Sessions([session(0), session(1)]).plays(3, None, 0)
    last_prompts = [plays.shape(number).steps[-1].prompt for number in range(9)]
    assert {shared_tokens(a, b) for a in last_prompts for b in last_prompts if a is not b} == {5000}
    for before, after in pairwise(plays.shape(8).steps):
        assert shared_tokens((*before.prompt, before.output), after.prompt) == before.context


def test_agents_start_where_a_steady_load_would_find_them():
    plays = Sessions([session(0, 90, 100), session(1, 10, 100)]).plays(200, None, 0)
    warm_ups = [plays.shape(number).steps[0] for number in range(200)]
    assert {(step.role, step.output.tokens) for step in warm_ups} == {("warm_up", 1)}
    assert fmean(plays.source(number) == 0 for number in range(200)) == pytest.approx(0.9, abs=0.03)
    assert fmean(step.prompt_tokens for step in warm_ups) == pytest.approx(10_050, rel=0.02)


@pytest.mark.parametrize("seed", range(5))
def test_each_request_is_given_its_own_work(seed):
    rng = Random(seed)
    plays = Sessions([random_session(rng, number) for number in range(3)]).plays(6, 65_536, seed)
    for number in range(10):
        for subagent, steps in enumerate(conversations(plays.shape(number).steps)):
            planned = [plays.work(number, subagent, index).prompt_tokens for index in range(len(steps))]
            assert planned == [step.prompt_tokens for step in steps]


def test_a_pause_that_outlasts_any_cache_ends_the_sitting():
    steps = list(session(0, 4).steps)
    steps[1:3] = replace(steps[1], delay_s=900), replace(steps[2], delay_s=14 * 3600)
    shapes = [replace(session(0), steps=tuple(steps)), session(1)]
    plays = Sessions(shapes, people=True).plays(0, None, 0)
    _, second, third, _ = next(plays.shape(number) for number in range(2) if not plays.source(number)).steps
    assert (second.delay_s, third.delay_s, shared_tokens(second.prompt, third.prompt)) == (900, 0, 5000)


def test_a_follow_up_goes_to_the_same_person_with_the_history():
    plays = sessions_of(Load(tasks="coding", users=2, think_time=60)).plays(0, None, 0)
    number = next(number for number in range(100) if plays.is_followed(number))
    last = plays.shape(number).steps[-1]
    assert shared_tokens(last.prompt, plays.shape(plays.take(number)).steps[0].prompt) == last.prompt_tokens


@pytest.mark.parametrize("name", ["coding", "support"])
def test_the_built_in_sessions_are_of_the_long_runs_mean_size(name):
    def means(shapes):
        sizes = [[(step.prompt_tokens, step.output.tokens) for step in shape.steps] for shape in shapes]
        return fmean(map(len, sizes)), fmean(sum(prompt * output for prompt, output in each) for each in sizes)

    endless = make_workload(Load(tasks=name, limit=2000))
    expected = means(map(endless.shape, range(2000)))
    assert means(sessions_of(Load(tasks=name)).shapes) == pytest.approx(expected, rel=0.03)
