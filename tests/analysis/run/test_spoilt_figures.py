"""A figure that would be wrong is null, and a limit is named only where the samples show it."""

import pytest

from loadgen.analysis.run.summarize import summarize
from loadgen.analysis.run.warnings import distortions
from loadgen.core.records import Run, RunInfo, Sample, ServerInfo, StepRecord, TaskRecord
from loadgen.core.vllm import counters
from loadgen.report.run_text import headline

OURS = {counters.PROMPT_TOKENS: 10_000, counters.OUTPUT_TOKENS: 1000, counters.REQUESTS: 10, counters.PREEMPTIONS: 3}


def ten_tasks(moved=OURS, cached=500, samples=(), args=None, **info):
    server = ServerInfo(block_size=16, kv_cache_tokens=5000, args=args)
    defaults = {"source": "measured", "agents": 8, "joules": 100, "server": server, "counters": moved}
    run = Run(info=RunInfo(**defaults | info), samples=list(samples))
    for task in range(10):
        counts = {"prompt_tokens": 1000, "output_tokens": 100, "cached_tokens": 500 if task else cached}
        run.add(StepRecord(task=task, step=0, start_s=task, ttft_s=0.1, latency_s=1, **counts))
        run.add(TaskRecord(task=task, arrival_s=task, end_s=task + 1, outcome="completed"))
    return run


def test_more_cached_than_prompt_tokens_is_no_figure():
    summary = summarize(ten_tasks(cached=4360))
    assert summary.cached_fraction is summary.cached_tokens is summary.reuse is None
    assert "such as 4,360 of 1,000" in " ".join(summary.warnings)


@pytest.mark.parametrize("server", [{}, {"source": "simulated", "settings": {"url": "u"}}], ids=["real", "stand-in"])
def test_what_others_used_is_not_counted_as_the_runs_own(server):
    assert summarize(ten_tasks(**server)).joules_per_task == 10
    run = ten_tasks(OURS | {counters.OUTPUT_TOKENS: 3000}, **server)
    summary = summarize(run)
    assert summary.joules is summary.joules_per_task is summary.preemptions is None
    assert headline(summary) == "3,600 tasks an hour, on a server that also had other traffic"
    assert "other traffic" in distortions(run, summary)[0]


def test_the_metrics_of_one_replica_of_several_give_no_figures():
    summary = summarize(ten_tasks(OURS | {counters.PROMPT_TOKENS: 5000}))
    assert summary.preemptions is summary.kv_cache_tokens is None
    assert (summary.tasks_per_hour, summary.cached_fraction) == (3600, 0.5)


def test_a_client_that_is_seldom_late_spoils_nothing_and_one_that_is_usually_late_does():
    seldom, usually = (summarize(ten_tasks(loop_lag_s=0.09, median_loop_lag_s=lag_s)) for lag_s in (0.001, 0.03))
    assert seldom.ttft_s.p50 == 0.1
    assert "lagged by 90 ms at p99" in " ".join(seldom.warnings)
    assert usually.ttft_s is usually.tpot_s is None


def test_a_killed_run_counts_the_stall_that_its_samples_show():
    assert summarize(ten_tasks(status="running", samples=[Sample(time_s=60)])).wall_s == 60


@pytest.mark.parametrize(
    ("gauges", "args", "limit"),
    [
        ([(3, 5, 0.006)], None, None),
        ([(3, 5, 0.006), *[(7, 0, 0.01)] * 9], None, None),
        ([(3, 5, 0.8)] * 6, None, "KV cache had no room"),
        ([(4, 4, 0.1)] * 6, None, "--max-num-seqs"),
        ([(4, 4, 0.1)] * 6, ["--max-num-seqs", "4"], "--max-num-seqs"),
        ([(4, 4, 0.1)] * 6, ["--max-num-seqs", "64"], None),
        ([(running, 8 - running, 0.1) for running in (2, 3, 5, 4, 2, 3)], None, None),
    ],
)
def test_what_holds_requests_back(gauges, args, limit):
    samples = [
        Sample(time_s=time_s, running=running, waiting=waiting, kv_usage=usage)
        for time_s, (running, waiting, usage) in enumerate(gauges, 1)
    ]
    found = [text for text in summarize(ten_tasks(samples=samples, args=args)).warnings if "ran at most" in text]
    assert [limit in text for text in found] == ([True] if limit else [])
