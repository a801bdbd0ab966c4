"""The unit of matching. The expected units are those of vLLM 0.32's `resolve_cache_hit_alignment_tokens`."""

from random import Random

import pytest

from loadgen.analysis.run.reuse import stated_match_unit
from loadgen.analysis.run.summarize import summarize
from loadgen.core.records import Run, RunInfo, ServerInfo, StepRecord
from loadgen.core.shape import StepSize, growing_task
from loadgen.report.run_text import cache_verdict

HYBRID = {"mamba_cache_mode": "align", "mamba_block_size": "784", "effective_attention_block_size": "784"}


@pytest.mark.parametrize(
    ("block_size", "labels", "unit"),
    [
        (16, {"effective_attention_block_size": "16"}, 16),
        (16, {"effective_attention_block_size": "32"}, 32),  # Gemma 4: its full layers have half the bytes a token
        (16, {"effective_attention_block_size": "32", "prefix_match_unit": "8"}, 32),  # a window needs whole blocks
        (16, {"effective_attention_block_size": "64"}, 64),  # decode context parallelism
        (784, HYBRID | {"prefix_match_unit": "None"}, 784),
        (784, HYBRID | {"prefix_match_unit": "16"}, 16),
        (784, HYBRID | {"prefix_match_unit": "16", "sliding_window": "512"}, 784),
        (784, HYBRID | {"mamba_cache_mode": "none", "mamba_block_size": "32768"}, 784),
        (16, {"cache_hit_alignment_tokens": "48"}, 48),
        (16, {}, 16),
    ],
)
def test_the_unit_that_the_labels_state(block_size, labels, unit):
    assert stated_match_unit(ServerInfo(block_size=block_size, cache_config=labels)) == unit


def served(labels, hit, *, block_size=16):
    """60 two-step tasks. `hit` gives the second step's cached tokens from the first one's prompt."""
    run = Run(info=RunInfo(source="measured", agents=1, server=ServerInfo(block_size=block_size, cache_config=labels)))
    for task, prompt in enumerate(Random(0).sample(range(500, 9000), 60)):
        for step, (tokens, cached) in enumerate([(prompt, 0), (prompt + 90, hit(prompt))]):
            run.add(
                StepRecord(task=task, step=step, start_s=0, latency_s=1, prompt_tokens=tokens, cached_tokens=cached)
            )
    return summarize(run)


@pytest.mark.parametrize("labels", [{"effective_attention_block_size": "32"}, {"cache_dtype": "auto"}])
def test_a_perfect_cache_on_a_window_model_is_full_reuse_also_on_a_vllm_without_the_label(labels):
    summary = served(labels, lambda prompt: (prompt - 1) // 32 * 32)
    assert (summary.reuse.full, summary.match_unit, summary.block_size) == (1, 32, 16)


def test_a_dropped_block_is_not_taken_for_a_larger_unit():
    summary = served({"cache_dtype": "auto"}, lambda prompt: (prompt - 1) // 16 * 16 - 16)
    assert (summary.reuse.one_block_short, summary.match_unit) == (1, 16)


def test_a_finer_unit_is_what_a_hybrid_is_held_to():
    summary = served(HYBRID | {"prefix_match_unit": "16"}, lambda prompt: (prompt - 1) // 16 * 16, block_size=784)
    assert summary.reuse.full == 1
    assert summary.reusable_tokens == summary.cached_tokens


def sharing(prefix, sizes, block_size, cached=0):
    run = Run(info=RunInfo(source="measured", agents=1, server=ServerInfo(block_size=block_size)))
    for task in range(10):
        run.add(growing_task(task, 0, prefix, [StepSize(size, 5) for size in sizes]))
        for step, size in enumerate(sizes):
            counts = {"prompt_tokens": size, "cached_tokens": cached, "output_tokens": 5}
            run.add(StepRecord(task=task, step=step, start_s=0, latency_s=1, **counts))
    return " ".join(summarize(run).warnings)


@pytest.mark.parametrize("sizes", [[600], [5000], [561, 620]])
def test_a_prefix_under_one_block_is_named_as_the_cause_of_no_hits(sizes):
    assert "share a prefix of only about 560 tokens, and this server matches whole blocks of 784" in sharing(
        560, sizes, 784
    )


def test_but_not_where_nothing_is_shared_or_most_of_it_fits():
    assert "share a prefix" not in sharing(0, [600], 784) + sharing(560, [900, 2000, 3000], 784)


@pytest.mark.parametrize(
    ("block_size", "shared", "cached", "thrown_away"), [(16, 150, 144, "85%"), (16, 0, 0, "100%"), (784, 150, 0, "85%")]
)
def test_a_workload_that_rewrites_its_history_gets_no_all_clear(block_size, shared, cached, thrown_away):
    run = Run(info=RunInfo(source="simulated", agents=1, server=ServerInfo(block_size=block_size)))
    run.add(StepRecord(task=0, step=0, start_s=0, latency_s=1, prompt_tokens=1000, cached_tokens=0))
    counts = {"prompt_tokens": 1100, "cached_tokens": cached, "shared_tokens": shared}
    run.add(StepRecord(task=0, step=1, start_s=1, latency_s=1, **counts))
    verdict = cache_verdict(summarize(run))
    assert f"throws away {thrown_away}" in verdict
    assert "loadgen inspect" in verdict
    assert "keeps up" not in verdict
    assert "share a prefix" not in " ".join(summarize(run).warnings)
