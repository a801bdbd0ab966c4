"""Several --url: where steps go, and what adds up."""

import asyncio
import time
from collections import defaultdict
from pathlib import Path

import pytest
from aiohttp import web

import loadgen
from loadgen.core.run_folder import read_run
from loadgen.core.vllm import counters
from loadgen.live.http.discovery import STAND_IN_OWNER
from loadgen.live.telemetry.energy import DcgmMeter
from loadgen.live.telemetry.metrics import SIMULATED_JOULES
from loadgen.report.run_text import rows
from tests.mock_vllm import MockVllm, Say, for_ever, tokens_of
from tests.warehouse import FAMILY, solver


@pytest.fixture
def other(server):
    server.script = solver
    with MockVllm(script=solver) as other:
        yield other


@pytest.fixture
def both(server, other, command):
    def both(*flags, limit=8, agents=1):
        load = ["--tasks", FAMILY, "--limit", limit, "--agents", agents, "--no-warm-up", "--json"]
        return command("run", "--url", server.url, "--url", other.url, *load, *flags)

    return both


def replicas_by_task(ended):
    visited = defaultdict(list)
    for step in read_run(Path(ended.json["folder"])).steps:
        visited[step.task].append(step.replica)
    return sorted(visited.values())


def test_sticky_routing_keeps_a_tasks_cache_and_round_robin_loses_it(both):
    sticky, spread = both(), both("--routing", "round-robin")
    assert replicas_by_task(sticky) == [[0, 0]] * 4 + [[1, 1]] * 4
    assert replicas_by_task(spread) == [[0, 1]] * 4 + [[1, 0]] * 4
    assert (sticky.json["reuse"]["full"], spread.json["reuse"]["full"]) == (1, 0)
    assert sticky.json["solved"] == spread.json["solved"] == 8


def test_a_task_goes_to_the_replica_with_the_fewest_under_way(server, other, both):
    async def until_the_other_has_done_the_rest(body):
        while len(other.steps) < 14:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        return solver(body)

    server.script = until_the_other_has_done_the_rest
    assert replicas_by_task(both("--timeout", 20, agents=2)) == [[0, 0]] + [[1, 1]] * 7


def test_counters_and_kv_size_add_up(server, other, both):
    summary = both(agents=4).json
    info = read_run(Path(summary["folder"])).info
    assert (summary["kv_cache_tokens"], info.server.blocks, summary["block_size"]) == (32_000, 2000, 16)
    assert [(each.url, each.server.kv_cache_tokens) for each in info.replicas] == [
        (server.url, 16_000),
        (other.url, 16_000),
    ]
    assert (info.counters[counters.REQUESTS], info.counters[counters.PROMPT_TOKENS]) == (16, summary["prompt_tokens"])
    assert summary["prefix_cache_hit_rate"] == summary["cached_fraction"]


def test_the_energy_of_simulated_replicas_adds_up(server, other, both):
    for replica, joules_a_step in ((server, 10), (other, 1000)):
        replica.owner = STAND_IN_OWNER
        replica.metrics = lambda at=replica, each=joules_a_step: (
            f"{at.metrics_page()}{SIMULATED_JOULES} {each * len(at.steps)}\n"
        )
    assert both().json["joules"] == 8 * 10 + 8 * 1000


def test_a_metrics_page_that_covers_both_is_counted_once(server, other, both):
    with MockVllm(metrics=lambda: server.metrics_page() + other.metrics_page().replace('e="0"', 'e="1"')) as gateway:
        summary = both("--metrics-url", gateway.url).json
    assert summary["kv_cache_tokens"] == 32_000
    assert read_run(Path(summary["folder"])).info.counters[counters.REQUESTS] == 16


def test_a_sum_that_lacks_a_replica_is_unknown(other, both):
    other.metrics = False
    summary = both().json
    assert (summary["tasks"], summary["kv_cache_tokens"], summary["preemptions"]) == (8, None, None)
    assert any(f"No vLLM metrics at {other.url}" in warning for warning in summary["warnings"])


def test_replicas_with_other_block_sizes_have_no_reuse_buckets(other, both):
    other.block_size = 32
    summary = both().json
    assert summary["reuse"] is None
    assert any("differ in block size" in warning for warning in summary["warnings"])


@pytest.mark.parametrize("fault", ["dies", "stalls"])
def test_a_replica_that_fails_ends_the_run_and_is_named(server, other, both, fault):
    other.script = lambda body: other.die() if fault == "dies" else for_ever()
    ended = both("--stall-timeout", 1, "--duration", 60, agents=2, limit=10**6)
    assert (ended.status, ended.json["status"]) == (1, "failed")
    assert f"Replica {other.url}: The server" in ended.json["warnings"][0]


def test_what_cannot_be_replicas_is_refused(server, other, both, command):
    def refusal(ended):
        assert ended.status == 2
        return " ".join(ended.err.split())

    assert "twice" in refusal(both("--url", server.url.replace("127.0.0.1", "localhost") + "/v1/"))
    assert "one --metrics-url for each" in refusal(both(*["--metrics-url", server.url] * 3))
    assert "Repeat --url" in refusal(command("run", "--url", server.url, "--routing", "round-robin"))
    other.models = ["another"]
    assert "must serve one model" in refusal(both())
    with pytest.raises(loadgen.InputError, match="Did you mean round-robin"):
        loadgen.run([server.url, other.url], routing="round_robin")
    assert not server.steps


def exporter(**watts_by_uuid):
    def page(request, body):
        lines = (
            f'DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION{{gpu="{index}",UUID="{uuid}"}} {1000 * watts * time.monotonic()}\n'
            for index, (uuid, watts) in enumerate(watts_by_uuid.items())
        )
        return web.Response(text="".join(lines))

    return MockVllm(gate=page)


@pytest.mark.parametrize(
    ("cards", "watts"), [(("--gpu", "all"), 100 + 300 + 900), (("--gpu", "0"), 100 + 300), (("--gpu", "c"), 900)]
)
def test_energy_adds_up_and_a_shared_card_counts_once(server, other, both, monkeypatch, cards, watts):
    monkeypatch.setattr(DcgmMeter, "interval_s", 0.05)
    server.script = other.script = lambda body: asyncio.sleep(1, Say())
    with exporter(a=100, b=300) as first, exporter(b=300, c=900) as second:
        summary = both("--dcgm-url", first.url, "--dcgm-url", second.url, *cards, limit=2, agents=2).json
    assert summary["mean_watts"] == pytest.approx(watts, rel=0.15)


def test_a_host_without_an_exporter_leaves_the_energy_unknown(server, other, command):
    with exporter(a=100) as only:
        elsewhere = other.url.replace("127.0.0.1", "gpu-2.invalid")  # reached through the mock, as its proxy
        urls = ("--url", server.url, "--url", elsewhere, "--proxy", other.url)
        summary = command("run", *urls, "--dcgm-url", only.url, "--plain", "--limit", 2, "--no-warm-up", "--json").json
    assert (summary["tasks"], summary["joules"]) == (2, None)
    assert "--dcgm-url names only 1" in summary["warnings"][-1]


@pytest.mark.parametrize(("routing", "switched"), [("sticky", 0), ("round-robin", 1)])
def test_each_replicas_row_is_what_that_server_counted(server, other, both, routing, switched):
    summary = both("--routing", routing).json
    for row, own in zip(summary["by_replica"], (server, other), strict=True):
        assert (row["url"], row["steps"]) == (own.url, len(own.steps))
        assert row["prompt_tokens"] == sum(len(tokens_of(body)) for body in own.steps)
    assert summary["replica_switch_fraction"] == switched
    assert "Replica 1" in "".join(label for label, _ in rows(loadgen.read_summary(summary["folder"])))
