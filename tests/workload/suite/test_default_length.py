"""Without --limit, a run is long enough that its start and its tail hardly lower its rate."""

import pytest

import loadgen
from loadgen import InputError, Load
from loadgen.workload.sources import make_workload
from tests.warehouse import FAMILY


@pytest.mark.parametrize(("tasks", "count"), [("default", 192), ("coding", 48), ("support", 96)])
def test_the_default_for_four_agents_and_for_a_rate_is_the_releases(tasks, count):
    for given in ({}, {"agents": 1}, {"agents": 4}, {"agents": 128, "rate": 100}):
        assert make_workload(Load(tasks=tasks, **given)).count == count
    assert make_workload(Load(tasks=tasks, agents=128, limit=5)).count == 5


def test_more_agents_get_more_of_the_suites_tasks():
    assert make_workload(Load(agents=128)).count >= 24 * 128


def test_agents_that_mostly_wait_read_within_2_percent_of_the_rate_while_all_work(tmp_path):
    load = Load(tasks=FAMILY, agents=20, tool_delay=5)
    summary = loadgen.simulate("qwen3-8b", load, card="h100-sxm", out=tmp_path)
    assert summary.tasks_per_hour == pytest.approx(summary.steady_tasks_per_hour, rel=0.02)


def test_a_default_that_would_take_days_is_refused():
    with pytest.raises(InputError, match="Give --limit 240096 to go ahead"):
        make_workload(Load(agents=10_000))
