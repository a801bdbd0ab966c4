"""The presets beside published figures, and servers whose start is in doubt."""

import re

import pytest

from benchmarks import cards, kv_sizes
from loadgen import Load, simulate
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.releases.release import RELEASES
from loadgen.sim.sizing.cards import CARDS
from loadgen.sim.sizing.memory import GIB
from loadgen.sim.sizing.model_config import load_model
from loadgen.sim.sizing.server import WouldNotStartError
from loadgen.sim.sizing.start_up import size_server
from tests.places import SHARED

needs_shared = pytest.mark.skipif(not (SHARED / "models").is_dir(), reason="others' configs are not at hand")
EDGE = "--gpu-memory-utilization 0.9"


def start(model, card, flags="", version="0.32", **options):
    return size_server(load_model(model), CARDS[card], Flags.parse(flags), RELEASES[version], **options)


@pytest.mark.parametrize("name", CARDS)
def test_a_preset_has_its_published_memory_and_power_limit(name):
    card, (nvml, cuda, limit) = CARDS[name], cards.PUBLISHED[name]
    assert not nvml or 0.3 <= nvml.value / 1024 - card.memory_gib <= 0.81
    assert not cuda or card.memory_gib == pytest.approx(cuda.value, abs=0.11)
    assert not limit or card.watts == limit.value


def test_the_page_has_the_presets_and_every_source():
    page = cards.PAGE.read_text(encoding="utf-8")
    assert cards.presets_table() in page
    assert set(re.findall(r"\]\[(.+?)\]", page)) == set(re.findall(r"(?m)^\[(.+?)\]: ", page))


@pytest.mark.parametrize(("card", "published"), cards.IDLE_WATTS.items())
def test_idle_power_is_within_three_fifths_of_a_published_reading(card, published):
    assert cards.idle_watts(card) == pytest.approx(published.value, rel=0.6)


@needs_shared
@pytest.mark.parametrize(("server", "published"), cards.KV_TOKENS.items())
def test_a_dgx_spark_stays_near_the_published_caches_of_which_one_set_its_overhead(server, published):
    assert cards.kv_tokens(server, SHARED) == pytest.approx(published.value, rel=0.13)


@needs_shared
@pytest.mark.parametrize(("serving", "published"), cards.SERVING_WATTS.items())
def test_power_under_load_stays_near_the_readings_of_which_the_sparks_set_its_terms(serving, published):
    assert cards.serving_watts(serving, SHARED) == pytest.approx(published.value, rel=0.25)


def test_an_extensible_cache_leaves_the_host_its_part_of_unified_memory():
    server = start("qwen3-8b", "dgx-spark", version="0.36")
    assert server.card.memory_gib - (server.weight_bytes + server.pool_bytes) / GIB > 5.7 + 2.2 + 1
    assert any("host shares the memory" in warning for warning in server.warnings)
    roomy = start("qwen3-8b", "dgx-spark", "--gpu-memory-utilization 0.85", "0.36")
    assert not any("host shares" in warning for warning in roomy.warnings)


def test_drafts_add_no_logits_to_the_profiled_peak():
    plain, drafting = (
        start("qwen3.5-9b", "h200-sxm", flags).overhead_bytes for flags in ("", "--spec-method mtp --spec-tokens 3")
    )
    assert 0 < drafting - plain < 0.5 * GIB


@pytest.mark.parametrize("card", ["a100-sxm", "h100-sxm"])
def test_a_server_in_doubt_gets_the_least_cache_that_starts_and_a_cure(card):
    with pytest.raises(WouldNotStartError):
        start("qwen3-32b", card, EDGE)
    server = start("qwen3-32b", card, EDGE, allow_doubt=True)
    assert (server.engine.max_model_len, server.engine.blocks) == (40_960, 40_960 // 16 + 1)
    assert server.memory.kv_cache_basis == "estimated"
    assert server.memory.unclaimed_gib == pytest.approx(0.1 * server.card.memory_gib, abs=0.01)
    cure = re.fullmatch(r"vLLM will probably not start .* It starts with (.*)\.", server.warnings[0])[1]
    assert start("qwen3-32b", card, f"{EDGE} {cure}").engine.blocks < server.engine.blocks


def test_a_hybrid_in_doubt_gets_a_block_for_each_sequence():
    flags = "--max-model-len 8192 --max-num-seqs"
    sequences = start("qwen3.5-27b-int4", "rtx-5090", f"{flags} 128").engine.blocks + 8
    server = start("qwen3.5-27b-int4", "rtx-5090", f"{flags} {sequences}", allow_doubt=True)
    assert server.engine.blocks == sequences and "probably not start" in server.warnings[0]


@pytest.mark.parametrize(
    ("flags", "version", "extra_bytes"),
    [
        ("--gpu-memory-utilization 0.89", "0.32", None),  # short even without overhead
        (EDGE, "0.36", None),  # by more than that release's estimate may be off
        (EDGE, "0.32", 0.0),  # measured
        ("--kv-cache-memory-bytes 9G", "0.32", None),
    ],
)
def test_a_shortage_beyond_doubt_is_refused(flags, version, extra_bytes):
    with pytest.raises(WouldNotStartError):
        start("qwen3-32b", "h100-sxm", flags, version, extra_bytes=extra_bytes, allow_doubt=True)


def test_simulate_puts_the_doubt_in_its_summary(tmp_path):
    load = Load(plain=True, agents=1, limit=1)
    summary = simulate("qwen3-32b", load, card="h100-sxm", vllm_flags=EDGE, vllm_version="0.32", out=tmp_path)
    assert any(warning.startswith("vLLM will probably not start") for warning in summary.warnings)


@needs_shared
def test_no_server_of_a_public_benchmark_is_refused():
    assert all(case.server().pool.tokens for case in set(kv_sizes.benchmarked_cases(SHARED)))
