import asyncio
import threading

import pytest

from loadgen.core.observer import Observer
from loadgen.core.records import Sample
from loadgen.core.vllm import counters
from loadgen.live.telemetry.metrics import Scrape
from tests.mock_vllm import Say


def two_pages(server, before, after):
    """One page until the run's first request, and the other from then on."""
    server.metrics = lambda: after if server.steps else before


def by_engine(name, *values, labels=""):
    return "".join(f'{name}{{engine="{engine}"{labels}}} {value}\n' for engine, value in enumerate(values))


def test_engines_are_summed_before_anything_is_divided(measure, server):
    config = by_engine("vllm:cache_config_info", 1, 1, labels=',block_size="16",kv_cache_size_tokens="5000"')
    moved = {
        counters.CACHE_QUERIES: (100, 300),
        counters.CACHE_HITS: (90, 30),
        counters.PREEMPTIONS: (10, 30),
        counters.DRAFTS: (10, 90),
        counters.DRAFT_TOKENS: (20, 180),
        counters.ACCEPTED_TOKENS: (20, 80),
    }
    before = config + "".join(by_engine(name, 1000, 2000) for name in moved)
    after = config + "".join(by_engine(name, 1000 + first, 2000 + second) for name, (first, second) in moved.items())
    after += by_engine(counters.ACCEPTED_BY_POSITION, 10, 60, labels=',position="0"')
    after += by_engine(counters.ACCEPTED_BY_POSITION, 10, 20, labels=',position="1"')
    two_pages(server, before, after)
    summary = measure()
    assert (summary.preemptions, summary.prefix_cache_hit_rate, summary.kv_cache_tokens) == (40, 0.3, 10_000)
    assert (summary.acceptance_rate, summary.mean_acceptance_length) == (0.5, 2)
    assert summary.acceptance_by_position == [0.7, 0.3]


def test_requests_are_summed_over_engines_and_usage_is_averaged():
    page = Scrape.parse(by_engine("vllm:num_requests_running", 10, 30) + by_engine("vllm:kv_cache_usage_perc", 0.5, 1))
    assert (page.running, page.kv_usage, page.waiting) == (40, 0.75, None)


@pytest.mark.parametrize("names", [["gpu_prefix"], ["prefix", "gpu_prefix"]])
def test_an_old_name_counts_but_never_beside_the_new_one(names):
    page = "".join(f"vllm:{name}_cache_hits_total 7\nvllm:{name}_cache_hits_created 1.7e9\n" for name in names)
    assert Scrape.parse(page).totals == {(counters.CACHE_HITS, ()): 7}


def test_an_absent_counter_is_unknown_and_not_zero(measure, server):
    del server.counters[counters.PREEMPTIONS]
    summary = measure()
    assert summary.preemptions is summary.acceptance_rate is None
    assert f"exports no {counters.PREEMPTIONS}" in " ".join(summary.warnings)


def test_one_engines_reset_is_seen_although_the_sum_rises(measure, server):
    two_pages(server, by_engine(counters.PREEMPTIONS, 900, 0), by_engine(counters.PREEMPTIONS, 20, 5000))
    summary = measure()
    assert (summary.tasks, summary.preemptions) == (1, None)
    assert "A counter was reset" in " ".join(summary.warnings)


@pytest.mark.parametrize(
    ("extra", "warning"),
    [
        ({counters.REQUESTS: 1}, "traffic that was not ours"),
        ({counters.PROMPT_TOKENS: 500}, "traffic that was not ours"),
        ({counters.PROMPT_TOKENS: -50}, "metrics cover only part of this run"),
        ({counters.CACHE_QUERIES: 900, counters.CACHE_HITS: 900}, "Trust the cached fraction"),
    ],
)
def test_counters_that_disagree_with_the_replies_are_flagged(measure, server, extra, warning):
    server.script = lambda _: server.counters.update(extra) or Say()
    summary = measure()
    assert warning in " ".join(summary.warnings)
    assert summary.cached_fraction == 0


@pytest.mark.parametrize("page", ["<html>", "vllm:prompt_tokens_total{ 3", "python_gc_total 1\n"])
def test_a_page_that_is_not_vllms_costs_only_its_figures(measure, server, page):
    server.metrics = lambda: page
    summary = measure()
    assert (summary.tasks, summary.preemptions) == (1, None)
    assert "No vLLM metrics" in " ".join(summary.warnings)


def test_the_servers_gauges_are_sampled_during_the_run(measure, server, monkeypatch):
    monkeypatch.setattr("loadgen.live.telemetry.monitor.SAMPLE_INTERVAL_S", 0.01)
    sampled = threading.Event()

    class Sampled(Observer):
        def add(self, record):
            if isinstance(record, Sample):
                sampled.set()

    async def after_a_sample(_body):
        await asyncio.to_thread(sampled.wait, 30)
        return Say()

    server.script = after_a_sample
    server.metrics = lambda: "vllm:num_requests_running 3\nvllm:num_requests_waiting 5\nvllm:kv_cache_usage_perc 0.9\n"
    summary = measure(agents=8, limit=8, observer=Sampled())
    assert (summary.running.peak, summary.waiting.peak, summary.kv_usage.peak) == (3, 5, 0.9)


@pytest.mark.parametrize(
    ("model", "labels", "tokens"),
    [
        ("Qwen/Qwen3-8B", 'block_size="16",sliding_window="None",mamba_block_size="None"', 48_000),
        ("Qwen/Qwen3-30B-A3B", 'block_size="16",mamba_cache_mode="none"', 48_000),
        ("m", 'block_size="16",sliding_window="4096"', None),
        ("m", 'block_size="16",mamba_block_size="32768"', None),
        ("m", 'block_size="544"', None),
        ("m", 'block_size="8"', None),  # too few for its own context, so a block holds more
        ("google/gemma-3-12b-it", 'block_size="16",sliding_window="None"', None),
        ("openai/gpt-oss-20b", 'block_size="16",sliding_window="None"', None),
    ],
)
def test_an_older_vllms_kv_size_is_derived_only_where_all_layers_share_a_block(measure, server, model, labels, tokens):
    server.models = [model]
    server.metrics = lambda: f'vllm:cache_config_info{{{labels},num_gpu_blocks="3000"}} 1\n'
    summary = measure()
    assert summary.kv_cache_tokens == tokens
    assert ("The KV size is unknown" in " ".join(summary.warnings)) == (tokens is None)
