import pytest

from loadgen.analysis.run.reuse import Reuse, bucket, reusable_tokens
from loadgen.analysis.run.summarize import summarize
from loadgen.core.records import Run, RunInfo, Sample, ServerInfo, StepRecord, TaskRecord
from loadgen.core.vllm import counters
from loadgen.report.run_text import cache_verdict, rows
from loadgen.report.spreadsheet import summary_cells

DRAFTING = {counters.DRAFTS: 10, counters.DRAFT_TOKENS: 10, counters.ACCEPTED_TOKENS: 8}


def timed(*tasks, agents=1, **info):
    """A run of one-step tasks, each given as its start, its end and other fields of its record."""
    run = Run(info=RunInfo(source="measured", agents=agents, **info))
    for number, (start_s, end_s, fields) in enumerate(tasks):
        run.add(StepRecord(task=number, step=0, start_s=start_s, latency_s=end_s - start_s))
        run.add(TaskRecord(task=number, arrival_s=start_s, end_s=end_s, **{"outcome": "completed"} | fields))
    return summarize(run)


def cached(*pairs, kv_cache_tokens=2000, moved=None):
    """A run of two-step tasks on blocks of 800, each given as its first prompt and what its second found cached."""
    server = ServerInfo(block_size=800, kv_cache_tokens=kv_cache_tokens)
    run = Run(info=RunInfo(source="measured", agents=1, server=server, counters=moved))
    for task, (prompt, hit) in enumerate(pairs):
        for step, (tokens, found) in enumerate([(prompt, 0), (prompt + 500, hit)]):
            sizes = {"prompt_tokens": tokens, "cached_tokens": found, "output_tokens": 9}
            run.add(StepRecord(task=task, step=step, start_s=step, latency_s=1, **sizes))
    return summarize(run)


@pytest.mark.parametrize(
    ("previous", "shared", "reusable"),
    [(16, None, 0), (17, None, 16), (32, None, 16), (33, None, 32), (0, None, 0), (100, 32, 32), (100, 31, 16)],
)
def test_what_a_cache_can_promise(previous, shared, reusable):
    assert reusable_tokens(previous, 16, shared) == reusable


@pytest.mark.parametrize(
    ("hit", "reusable", "name"),
    [
        (80, 64, "full"),
        (64, 64, "full"),
        (48, 64, "one_block_short"),
        (47, 64, "partial"),
        (0, 64, "none"),
        (0, 16, "none"),
    ],
)
def test_the_first_bucket_that_matches_counts(hit, reusable, name):
    assert bucket(hit, reusable, 16) == name


def test_first_steps_and_steps_with_nothing_to_reuse_are_left_out():
    summary = cached((800, 0), (2500, 2400), (2500, 1600), (2500, 800), (2500, 0))
    assert summary.reuse == Reuse(0.25, 0.25, 0.25, 0.25)
    assert (summary.reusable_tokens, summary.reused_tokens) == (9600, 4800)
    assert summary.cached_fraction == 4800 / (2 * 10_800 + 2500)


def test_a_dropped_only_block_is_not_blamed_on_the_caches_size():
    summary = cached((1000, 0), *[(2500, 1600)] * 4, moved=DRAFTING)
    assert summary.reuse.none == summary.only_block_missed == 0.2
    assert "100% of steps were one block short, as MTP" in cache_verdict(summary)
    assert "For 20% of steps that was their only block" in cache_verdict(summary)
    assert "only block" in cache_verdict(cached((1000, 0), moved=DRAFTING))


@pytest.mark.parametrize(
    ("pairs", "moved"),
    [
        ([(1000, 0), *[(2500, 2400)] * 4], None),
        ([(1000, 0), *[(2500, 2400)] * 4], DRAFTING),  # n-gram drafts drop no block
        ([(2500, 0), *[(2500, 1600)] * 4], DRAFTING),
    ],
)
def test_eviction_is(pairs, moved):
    assert cache_verdict(cached(*pairs, moved=moved)).startswith(
        "20% of steps had to compute their history again: a larger KV cache"
    )


def test_a_cache_that_never_filled_is_not_called_too_small():
    assert "had room" in cache_verdict(cached((2500, 800), kv_cache_tokens=100_000))


def test_lost_tasks_cost_time_and_energy_and_earn_nothing():
    summary = timed(
        (10, 19, {"solved": True}),
        (19, 28, {"solved": False}),
        (28, 37, {"outcome": "too_long"}),
        (37, 46, {"outcome": "errored"}),
        joules=900,
    )
    assert (summary.wall_s, summary.tasks_per_hour, summary.solved_per_hour) == (36, 200, 100)
    assert (summary.joules_per_task, summary.joules_per_solved_task, summary.mean_watts) == (450, 900, 25)


def test_the_steady_rate_leaves_out_the_tail_and_counts_straddling_tasks_in_part():
    summary = timed((0, 10, {}), (0, 10, {}), (10, 20, {}), (10, 110, {}), agents=2)
    assert summary.steady_s == 20
    assert summary.steady_tasks_per_hour == pytest.approx(3.1 * 180)
    assert summary.tasks_per_hour == pytest.approx(4 * 3600 / 110)
    assert timed((0, 10, {}), (0, 20, {}), agents=2).steady_tasks_per_hour is None


@pytest.mark.parametrize(("count", "warned"), [(9, True), (10, False)])
def test_under_five_tasks_an_agent_is_a_warning(count, warned):
    summary = timed(*[(start, start + 1, {}) for start in range(count)], agents=2)
    assert any("Use --limit 10" in warning for warning in summary.warnings) == warned


def test_what_was_not_measured_is_null_and_shown_as_a_dash():
    summary = timed((0, 1, {}))
    names = "solved prompt_tokens output_tokens_per_s ttft_s cached_fraction reuse preemptions joules_per_task wait_s"
    assert {getattr(summary, name) for name in names.split()} == {None}
    assert {dict(rows(summary))[label] for label in ("Cached", "Reuse", "Energy", "First token")} == {"–"}


def test_a_gauges_mean_is_over_time_and_not_over_samples():
    samples = [Sample(time_s=1, running=5), Sample(time_s=2, running=5), Sample(time_s=3), Sample(time_s=10, running=0)]
    running = summarize(Run(info=RunInfo(source="simulated", agents=5), samples=samples)).running
    assert (running.mean, running.peak) == (1, 5)


def test_a_run_without_a_step_has_a_summary():
    summary = timed(status="running")
    assert (summary.status, summary.tasks, summary.tasks_per_hour) == ("incomplete", 0, None)


def test_cold_first_steps_have_times_of_their_own_and_a_subagents_first_is_one():
    run = Run(info=RunInfo(source="measured", agents=1))
    for subagent, step, ttft_s in [(0, 0, 2), (1, 0, 4), (1, 1, 0.1), (0, 1, 0.3)]:
        times = {"start_s": 0, "ttft_s": ttft_s, "latency_s": ttft_s + 1}
        run.add(StepRecord(task=0, subagent=subagent, step=step, output_tokens=51, **times))
    summary = summarize(run)
    assert (summary.first_ttft_s.p50, summary.later_ttft_s.p50, summary.tpot_s.p99) == pytest.approx((3, 0.2, 0.02))
    assert dict(summary_cells(summary))["first_ttft_s_p50"] == 3
