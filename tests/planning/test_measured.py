"""`plan --url`."""

from pathlib import Path

import pytest

import loadgen
from loadgen.analysis.run.summarize import read_summary
from loadgen.planning import measured
from loadgen.planning.options import Goals
from loadgen.report.plan.decision import headline
from tests.warehouse import FAMILY

SERVER = {"model": "qwen3-8b", "card": "l4", "vllm_flags": "--max-model-len 4096"}


@pytest.fixture
def limit_of(monkeypatch, write_trace, tmp_path):
    """The simulator stands in for each live run, so that no time here depends on this machine's load."""
    trace = write_trace(new_tokens=lambda task: 300, output_tokens=10)

    def run(url, load, *, vllm_flags, out):
        return loadgen.simulate(load=load, **SERVER, out=out)

    def limit_of(**goals):
        out = tmp_path / f"plan-{len(list(tmp_path.iterdir()))}"
        return loadgen.plan(load=loadgen.Load(trace=trace), url="localhost:1", goals=Goals(**goals), out=out)

    monkeypatch.setattr(measured, "run", run)
    monkeypatch.setattr(measured, "WINDOW_S", 30)
    return limit_of


def test_the_limit_is_bracketed_in_a_few_runs(limit_of):
    plan = limit_of(max_tpot=0.2, demand=100_000)
    (advice,) = plan.advice
    met = advice.agents_within_limits
    missed = min(row.agents for row in plan.rows if row.summary.tpot_s.p95 > 0.2)
    assert 1 < met < missed <= max(met + 1, 1.2 * met)
    assert len(plan.rows) <= 9
    assert all(row.capacity_interval[0] <= row.capacity_per_hour <= row.capacity_interval[1] for row in plan.rows)
    assert advice.replicas_range[0] <= advice.replicas_needed <= advice.replicas_range[1]


def test_without_a_limit_it_stops_where_the_rate_does(limit_of):
    *_, before, last = limit_of().rows
    assert last.capacity_per_hour < 1.1 * before.capacity_per_hour


def test_it_says_so_where_one_agent_misses_the_limit(limit_of):
    plan = limit_of(max_tpot=0.001)
    assert (len(plan.rows), plan.advice[0].meets_limits) == (1, False)
    assert headline(plan).startswith("Not even one agent on this server gets each token within")


def test_each_point_is_a_run_folder_with_a_cache_of_its_own(command, server):
    ended = command(
        "plan", "--url", server.url, "--tasks", FAMILY, "--agents", "1,2", "--limit", 4, "--out", "p", "--json"
    )
    assert ended.status == 0, ended.err
    assert [(row["source"], row["agents"]) for row in ended.json["rows"]] == [("measured", 1), ("measured", 2)]
    assert [read_summary(f"p/agents-{agents}").tasks for agents in (1, 2)] == [4, 4]
    assert ended.json["rows"][0]["cached_tokens"] == ended.json["rows"][1]["cached_tokens"]
    assert "95% interval" in command("report", "p").out
    assert 'class="tag simulated"' not in Path("p/report.html").read_text()
