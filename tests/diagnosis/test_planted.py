"""Servers with a known cause, under traffic that the fit does not assume."""

from dataclasses import replace

import pytest

import loadgen
from benchmarks.diagnosis import Planted, drafting
from loadgen.diagnosis.diagnose import examine
from tests.places import RECORDINGS

HEALTHY = Planted("llama-3.1-8b", "l40s", "default", (8,), "--max-model-len 16384")
PLANTED = {
    "evictions": HEALTHY.with_flags("--max-model-len 8192 --kv-cache-memory-bytes 1600000000"),
    "queueing": HEALTHY.with_flags("--max-num-seqs 2"),
    "prefix_caching_off": HEALTHY.with_flags("--no-enable-prefix-caching"),
    "changing_prompts": replace(HEALTHY, changing=20),
    "uneven_replicas": replace(HEALTHY, agents=(15, 1)),
    "speculation_loses": Planted(
        "qwen3.5-27b-int4",
        "l40s",
        "default",
        (8,),
        f"--max-model-len 16384 --max-num-seqs 16 {drafting('mtp', 3)}",
        acceptance=(0.1, 0.01, 0.0),
    ),
}


@pytest.mark.parametrize(("cause", "server"), PLANTED.items(), ids=list(PLANTED))
def test_the_cause_comes_first_and_the_true_gain_is_in_its_range(cause, server):
    reading = server.reading()
    first = examine(reading, server.model, server.card)[0].findings[0]
    assert first.cause == cause
    assert first.change_range[0] <= server.gain(cause, first.flags) <= first.change_range[1]
    unpriced = examine(reading, None, None)[0]
    assert (cause, None) in [(finding.cause, finding.change) for finding in unpriced.findings]
    assert "--model and --card" in unpriced.why_unpriced


def test_a_healthy_server_has_no_finding_and_room_for_more():
    diagnosis, _ = examine(HEALTHY.reading(), HEALTHY.model, HEALTHY.card)
    assert not diagnosis.findings
    assert all(row.agrees for row in diagnosis.check)
    room = diagnosis.headroom
    assert room.most_agents > room.agents == 8
    assert room.change == pytest.approx(
        replace(HEALTHY, agents=(room.most_agents,)).rate() / HEALTHY.rate() - 1, rel=0.4
    )


def test_prompts_that_change_cannot_be_told_from_new_text_so_the_range_begins_at_nothing():
    server = PLANTED["changing_prompts"]
    finding = examine(server.reading(), server.model, server.card)[0].findings[0]
    assert "new_text" in finding.could_be
    assert "loadgen capture" in finding.doubt
    assert finding.change_range[0] <= 0


def test_a_card_that_cannot_have_given_the_times_prices_nothing():
    server = replace(PLANTED["queueing"], card="h100-sxm")
    diagnosis, _ = examine(server.reading(), server.model, "l4")
    assert [(finding.cause, finding.change) for finding in diagnosis.findings] == [("queueing", None)]
    assert "does not reproduce" in diagnosis.why_unpriced
    assert diagnosis.headroom is None


def test_a_real_servers_planted_evictions_are_found_in_its_pages_and_its_measured_gain_is_in_the_range(tmp_path):
    case = RECORDINGS / "diagnosis/h100/evictions"
    before, after = (loadgen.read_summary(case / name / "agents").tasks_per_hour for name in ("planted", "cured"))
    found = loadgen.diagnose(case / "planted/agents", model="llama-3.1-8b", card="h100-sxm", out=tmp_path).findings[0]
    assert found.cause == "evictions"
    assert found.change_range[0] <= after / before - 1 <= found.change_range[1]
