"""What differs between vLLM's releases in how a server is sized, and in which flags it starts with."""

import re

import pytest

from loadgen.core.errors import InputError
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.releases.release import RELEASES
from loadgen.sim.sizing import unmodelled
from loadgen.sim.sizing.cards import CARDS
from loadgen.sim.sizing.memory import GIB
from loadgen.sim.sizing.model_config import load_model
from loadgen.sim.sizing.server import WouldNotStartError
from loadgen.sim.sizing.start_up import size_server

MTP = "--spec-method mtp --spec-tokens 3"
SHORT_STATES = "--mamba-ssm-cache-dtype bfloat16"


def start(model, flags="", version="0.36", card="h100-sxm", **more):
    line = Flags.parse("--max-model-len 16384 --max-num-seqs 16").override(flags)
    return size_server(load_model(model), CARDS[card], line, RELEASES[version], **more)


def hybrid(flags="", version="0.36", card="h100-sxm"):
    return start("qwen3.5-27b-int4", flags, version, card)


@pytest.mark.parametrize(
    ("version", "flags", "block_size"),
    [
        ("0.32", SHORT_STATES, 400),
        ("0.33", SHORT_STATES, 448),
        ("0.33", f"{SHORT_STATES} --gdn-prefill-backend triton", 400),
        ("0.36", f"{SHORT_STATES} --block-size 16", 448),
        ("0.36", f"{SHORT_STATES} --block-size 16 --no-enable-prefix-caching", 400),
        ("0.36", f"{SHORT_STATES} {MTP} --use-replayssm", 512),
        ("0.36", MTP, 832),
        ("0.36", "--use-replayssm", 960),
    ],
)
def test_a_hybrids_block_holds_its_state_and_suits_its_prefill_kernel(version, flags, block_size):
    assert hybrid(flags, version).engine.block_size == block_size


@pytest.mark.parametrize(
    ("version", "flags", "card", "alignment"),
    [
        ("0.32", "", "h100-sxm", None),
        ("0.34", "", "a100-sxm", None),
        ("0.36", "", "a100-sxm", 64),
        ("0.36", "", "h100-sxm", 832),
        ("0.36", "--prefix-match-unit 26", "h100-sxm", 832),
        ("0.36", "--prefix-match-unit 16", "h100-sxm", 64),
        ("0.36", "--gdn-prefill-backend cutedsl", "b200", None),
    ],
)
def test_where_a_state_is_exported_follows_the_kernel(version, flags, card, alignment):
    assert hybrid(flags, version, card).engine.groups[0].export_alignment == alignment


def test_replayssm_needs_no_scratch_blocks_and_a_step_reads_the_same_state():
    plain, replayed = hybrid(MTP), hybrid(f"{MTP} --use-replayssm")
    assert [each.engine.groups[0].scratch_blocks for each in (plain, replayed)] == [3, 0]
    assert plain.model.layers[0].recurrence.state_bytes() == replayed.model.layers[0].recurrence.state_bytes()


@pytest.mark.parametrize(
    ("version", "flags", "drops", "lookahead"),
    [
        ("0.32", "", True, 0),
        ("0.33", "", False, 1),
        ("0.33", "--kv-offloading-size 200", True, 0),
        ("0.34", "--kv-offloading-size 200", False, 1),
        ("0.34", "-sc.disable_lookahead_block_hashes true", True, 0),
        ("0.34", "-sc.disable_eagle_block_drop true", False, 0),
        ("0.36", "", False, 1),
    ],
)
def test_a_draft_head_drops_a_block_only_where_hashes_do_not_look_ahead(version, flags, drops, lookahead):
    drafter = hybrid(f"{MTP} {flags}", version).drafter
    assert (drafter.drops_block, drafter.hash_lookahead) == (drops, lookahead)


@pytest.mark.parametrize(
    ("version", "flags", "extensible", "utilization", "label"),
    [
        ("0.33", "", False, 0.92, "0.92"),
        ("0.34", "", True, 1, "None"),
        ("0.36", "--gpu-memory-utilization 0.5", True, 0.5, "0.5"),
        ("0.36", "--disable-extensible-kv-cache", False, 0.92, "None"),
        ("0.36", "--num-gpu-blocks-override 500", False, 0.92, "None"),
    ],
)
def test_the_cache_is_extensible_unless_its_size_is_stated(version, flags, extensible, utilization, label):
    server = start("llama-3.1-8b", flags, version)
    assert (server.sized_after_warm_up, server.utilization) == (extensible, utilization)
    assert server.cache_labels["gpu_memory_utilization"] == label
    assert server.cache_labels.keys() == RELEASES[version].table.cache_labels.keys()


def test_only_a_high_utilization_pays_the_margin():
    free = {each: start("llama-3.1-8b", f"--gpu-memory-utilization {each}").free_bytes for each in (0.5, 0.6, 0.99, 1)}
    assert free[0.6] - free[0.5] == pytest.approx(7.92 * GIB)
    assert free[0.99] == free[1]


def test_a_correction_moves_an_extensible_cache_by_as_much():
    plain, corrected = start("llama-3.1-8b"), start("llama-3.1-8b", extra_bytes=GIB)
    assert corrected.free_bytes - plain.free_bytes == pytest.approx(GIB)
    assert plain.info().memory.kv_cache_basis == "estimated"
    assert corrected.warnings == ()


def test_the_cure_for_a_small_share_starts():
    flags = "--gpu-memory-utilization 0.15"
    with pytest.raises(WouldNotStartError) as refusal:
        start("llama-3.1-8b", flags)
    cure = re.search(r"It starts with (.*)\.$", str(refusal.value))[1]
    assert cure == "--gpu-memory-utilization 1"
    assert start("llama-3.1-8b", f"{flags} {cure}").pool.tokens > 400_000


def test_a_dgx_spark_has_a_small_cards_batches_on_every_release():
    budgets = [start("qwen3-8b", "", version, "dgx-spark").engine.token_budget for version in RELEASES]
    assert set(budgets) == {2048}


def test_qwen3_5_lost_torch_compile_and_kept_its_graphs():
    before, after = (hybrid("", version).graphs for version in ("0.33", "0.34"))
    assert (before.compiled, after.compiled) == (True, False)
    assert (after.fused, after.piecewise, after.sizes) == (True, True, before.sizes)


def test_a_b200_captures_whole_prefills():
    assert [start("qwen3-8b", "", version, "b200").graphs.sizes[-1] for version in ("0.33", "0.34")] == [32, 8192]


@pytest.mark.parametrize(
    ("version", "flags", "reason"),
    [
        ("0.32", "--use-replayssm", "--vllm-version 0.35"),
        ("0.35", f"--use-replayssm {MTP}", "--vllm-version 0.36"),
        ("0.36", "--use-replayssm --kv-offloading-size 200", "offload"),
        ("0.36", f"--use-replayssm {MTP} --replayssm-buffer-len 3", "at least 4"),
        ("0.36", "--use-replayssm --replayssm-buffer-len 33", "at most 32"),
        ("0.36", "--use-replayssm --spec-method mtp --spec-tokens 8", "at most 7 drafts"),
        ("0.36", "--prefix-cache-retention-interval 832", "0 or None"),
        ("0.36", "--enable-extensible-kv-cache --num-gpu-blocks-override 99", "stated size"),
        ("0.32", "--gpu-memory-utilization 1", "below 1"),
        ("0.32", "--async-scheduling --spec-method ngram --spec-tokens 2", "drafts on the host"),
    ],
)
def test_flags_that_a_release_does_not_start_with(version, flags, reason):
    with pytest.raises(WouldNotStartError, match=reason):
        hybrid(flags, version)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--mamba-cache-mode align", "went in 0.35"),
        ("--gdn-prefill-backend tritn", "Did you mean triton"),
        ("-ac.bakend TRITON_ATTN", "Did you mean backend"),
        ("--enable-prefill-hold", "--enable-prefill-hold is not modelled"),
        ("--mamba-ssm-cache-dtype int8", "int8 is not modelled"),
        ("--use-replayssm --mamba-backend flashinfer", "--mamba-backend with --use-replayssm is not modelled"),
        (f"{MTP} -sc.rejection_sample_method fly", "fly in --speculative-config is not modelled"),
        (f"{MTP} -sc.draft_lm_head_quantization fp8", "draft_lm_head_quantization"),
    ],
)
def test_what_the_release_lacks_or_the_simulator_does_not_model_is_refused(flags, reason):
    with pytest.raises(InputError, match=reason) as refusal:
        hybrid(flags)
    assert not isinstance(refusal.value, WouldNotStartError)


@pytest.mark.parametrize("version", RELEASES)
def test_an_unmodelled_flag_at_its_default_is_accepted(version):
    table = RELEASES[version].table.flags
    defaults = {name: table[name].default for name in unmodelled._REFUSED.split() if name in table}
    words = [
        f"--no-{name}" if value is False else f"--{name}={value}"
        for name, value in defaults.items()
        if value is not None
    ]
    assert len(words) > 15
    assert hybrid(words, version).engine == hybrid("", version).engine


def test_flashinfer_exports_a_grid_of_states_and_triton_one_for_each_request():
    triton, flashinfer = (
        hybrid(f"--max-num-seqs 128 --gdn-prefill-backend {each}") for each in ("triton", "flashinfer")
    )
    state_bytes = 48 * 128 * 128 * 4
    assert flashinfer.free_bytes - triton.free_bytes == pytest.approx((128 - 10) * state_bytes)


def test_a_hybrid_that_fills_its_card_is_told_to_take_fewer_sequences_before_more_cards():
    with pytest.raises(WouldNotStartError, match=r"It starts with --max-num-seqs 16 --max-model-len \d+\.$"):
        hybrid("--max-num-seqs 256 --max-model-len 262144", card="rtx-4090")
