"""Counting replicas for people."""

from math import ceil

import pytest

from loadgen.core.errors import InputError
from loadgen.planning.options import Goals
from loadgen.planning.results import read_plan
from loadgen.report.files import write_usual_reports
from loadgen.report.plan.decision import headline
from loadgen.workload.load import Load
from loadgen.workload.sources import sessions_of
from tests.report.browser import chromium, open_page  # noqa: F401

ONE_SETTING = {"agents": [], "speculation": ["none"], "tensor_parallel": [1]}


@pytest.fixture(scope="module")
def size(small_plan):
    def size(users=30, think_time=2, *, flags="", load=None, sweep=None, cards=("l4",), **goals):
        goals = Goals(users=users, think_time=think_time, **goals)
        return small_plan(
            "qwen3-8b", flags=flags, load=load, sweep=ONE_SETTING | (sweep or {}), cards=cards, goals=goals
        )

    return size


@pytest.fixture(scope="module")
def thirty(size):
    return size(max_ttft=1.5, card_price={"l4": 2.0})


def test_the_count_is_the_fewest_whose_fleet_meets_the_limit(thirty):
    (advice,) = thirty.advice
    count, fleet = advice.replicas_needed, advice.people.fleet
    assert (fleet.replicas, fleet.agents, advice.people_per_replica) == (count, 30, ceil(30 / count))
    assert 1 < advice.replicas_range[0] <= count <= advice.replicas_range[1]
    assert fleet.ttft_s.p95 <= 1.5 and max(row.agents for row in thirty.rows) > advice.agents
    assert fleet.tasks_per_hour == pytest.approx(3600 * 30 / (2 + 3 * fleet.step_s.p50), rel=0.15)  # Little's law
    assert advice.cost_per_month == 730 * 2 * count
    assert f"30 people need {count} cards, at about " in headline(thirty)
    assert read_plan(thirty.folder).as_json() == thirty.as_json()


def test_the_page_leads_with_the_count_and_charts_the_limit(thirty, open_page):  # noqa: F811
    page = open_page(write_usual_reports(thirty))
    assert page.locator("h1").inner_text() == headline(thirty)
    assert page.locator("figure", has_text="The first token, at p95").count() == 1


def test_longer_pauses_need_fewer_replicas(size, thirty):
    assert size(think_time=120, max_ttft=1.5).advice[0].replicas_needed < thirty.advice[0].replicas_needed


@pytest.mark.parametrize(
    ("arguments", "bottleneck"),
    [
        ({"flags": "--num-gpu-blocks-override 600", "max_ttft": 5}, "kv_memory"),
        ({"flags": "--kv-cache-dtype fp8", "max_ttft": 0.5}, "prefill"),
        ({"flags": "--kv-cache-dtype fp8", "max_task_time": 15}, "decode"),
    ],
)
def test_what_sets_the_count_is_named(size, arguments, bottleneck):
    assert size(**arguments).advice[0].people.bottleneck == bottleneck


def test_idle_contexts_age_out_of_a_small_cache(size):
    def kept(blocks):
        result = size(
            8, None, flags=f"--num-gpu-blocks-override {blocks}", load={"tasks": "support"}, cards=["l40s"], max_ttft=30
        )
        assert result.goals.think_time == pytest.approx(19, abs=3)  # the median of the workload's pauses over 10 s
        return result.advice[0].people.reuse_after_pause

    assert kept(900) < 0.8 < 0.95 < kept(9000)


def test_a_limit_that_one_person_misses_gives_no_count(size):
    result = size(4, max_ttft=0.002)
    assert (result.advice, headline(result)[:21]) == ([], "No number of replicas")


def test_where_one_server_takes_everyone_more_gpus_are_only_priced(size):
    result = size(6, sweep={"tensor_parallel": [], "search": True})
    (advice,) = result.advice
    assert (advice.cards_needed, advice.tensor_parallel_size, result.goals.max_ttft) == ((1, 1), 1, 3)
    priced = {gain.flags[0] for gain in (*advice.gains_not_taken, *advice.no_gains) if gain.flags}
    assert priced >= {"--kv-offloading-size", "--kv-cache-dtype", "--tensor-parallel-size", "--data-parallel-size"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"think_time": None}, "Give --think-time"),
        ({"users": None}, "Give --users"),
        ({"users": 10**6}, "5,000"),
        ({"demand": 5}, "Give one of them"),
        ({"sweep": {"agents": [4]}}, "Leave out --agents"),
    ],
)
def test_a_question_that_cannot_be_answered_is_refused(size, arguments, message):
    with pytest.raises(InputError, match=message):
        size(**arguments)


@pytest.mark.parametrize("context", [8192, 16_384, 200_000])
def test_coding_tasks_grow_up_to_the_context_and_a_follow_up_stays_within_it(context):
    sessions = sessions_of(Load(tasks="coding", context=context, limit=40), people=True, think_s=1)
    plays = sessions.plays(0, context, 0)
    follow_ups = [plays.shape(number + 1) for number in range(40) if plays.is_followed(number)]
    for some in (sessions.shapes, follow_ups):
        assert 0.8 * context < max(task.longest_context for task in some) <= context


def test_a_balancer_that_loses_is_priced_with_its_reason(size):
    (advice,) = size(sweep={"search": True, "routing": "in-turn"}, max_ttft=1.5, flags="--max-num-seqs 32").advice
    (sticky,) = [gain for gain in (*advice.gains_not_taken, *advice.no_gains) if "--routing sticky" in str(gain.needs)]
    assert sticky.change > 0 and "otherwise go to another replica" in sticky.why


def test_a_plan_on_replicas_counts_each_of_them(small_plan):
    one, three = (
        small_plan(
            sweep={"agents": [2 * count], "speculation": ["none"], "replicas": count}, goals=Goals(demand=50_000)
        )
        for count in (1, 3)
    )
    assert three.rows[0].summary.replicas == 3
    assert three.advice[0].capacity_per_hour == pytest.approx(3 * one.advice[0].capacity_per_hour, rel=0.1)
    assert three.advice[0].replicas_needed == pytest.approx(one.advice[0].replicas_needed, rel=0.1)
