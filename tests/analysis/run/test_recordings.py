"""`report` on runs of real vLLM on an H100, against figures that the recorder worked out by itself."""

import pytest
from msgspec.structs import astuple

from loadgen import read_summary
from loadgen.report.run_text import cache_verdict, rows
from tests.places import RECORDINGS, SHARED

OFFLOAD = SHARED / "measured/h100/llama-8b-offload/suite-16-agents"


@pytest.mark.parametrize(
    ("name", "wall_s", "per_hour", "cached", "reuse", "preemptions", "joules", "verdict"),
    [
        ("host-a/plain-104", 101.7, 991, 0.719, (1, 0, 0, 0), 0, 1118, "keeps up: 100%"),
        ("host-a/mtp1-59", 150.6, 669, 0.087, (0, 0.137, 0.062, 0.801), 179, 2362, "a larger KV cache"),
        ("host-b/plain-56", 161.9, 623, 0.149, (0.24, 0.014, 0.062, 0.685), 34, 2148, "a larger KV cache"),
        ("host-b/mtp1-300", 101.2, 996, 0.594, (0.007, 0.993, 0, 0), 0, 1211, "drop the last block"),
    ],
)
def test_the_agent_runs(name, wall_s, per_hour, cached, reuse, preemptions, joules, verdict):
    summary = read_summary(RECORDINGS / name / "tools-4-agents")
    assert (summary.tasks, summary.steps, summary.solved, summary.preemptions) == (28, 174, None, preemptions)
    assert (round(summary.wall_s, 1), round(summary.tasks_per_hour)) == (wall_s, per_hour)
    assert (round(summary.cached_fraction, 3), round(summary.joules_per_task)) == (cached, joules)
    assert astuple(summary.reuse) == pytest.approx(reuse, abs=0.0005)
    assert summary.acceptance_rate == (pytest.approx(0.8, abs=0.01) if "mtp" in name else None)
    assert verdict in cache_verdict(summary)


@pytest.mark.parametrize(("streams", "gain"), [(1, 0.53), (8, 0.43)])
def test_mtp_makes_more_tokens_a_second_on_short_prompts(streams, gain):
    plain, mtp = (
        read_summary(RECORDINGS / "host-a" / server / f"probe-{streams}x64x200") for server in ("plain-104", "mtp1-59")
    )
    assert round(mtp.output_tokens_per_s / plain.output_tokens_per_s - 1, 2) == gain


def test_every_recording_opens_whole_and_shows_no_other_traffic():
    summaries = [read_summary(path.parent) for path in RECORDINGS.rglob("run.json") if path.parent.name != "diagnosis"]
    assert len(summaries) >= 25
    assert all(summary.status == "finished" and summary.tasks for summary in summaries)
    assert not [text for summary in summaries for text in summary.warnings if "counters show" in text]


@pytest.mark.skipif(not OFFLOAD.exists(), reason="needs the shared measurements")
def test_hits_from_host_memory_are_a_part_of_the_cached_fraction():
    summary = read_summary(OFFLOAD)
    assert (summary.host_cached_fraction, summary.cached_fraction) == (286_480 / 597_379, 473_456 / 597_379)
    assert "31% on the GPU, 48% from host memory" in dict(rows(summary))["Cached"]
    assert "counts some lookups again" not in " ".join(summary.warnings)
