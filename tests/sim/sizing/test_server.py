import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.rtx4090.published import BASELINE, COMMON_FLAGS, CUT_TO_MTP, CUT_TO_NGRAM, MTP_1, MTP_3, NGRAM_3
from loadgen.core.errors import InputError
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.kv_pool import KvPool
from loadgen.core.vllm.releases.flag_table import KNOWN
from loadgen.core.vllm.releases.release import RELEASES
from loadgen.core.vllm.server_settings import ServerSettings
from loadgen.report.run_text import memory_sentence
from loadgen.sim.sizing import unmodelled
from loadgen.sim.sizing.cards import CARDS, load_card
from loadgen.sim.sizing.memory import GIB
from loadgen.sim.sizing.model_config import load_model
from loadgen.sim.sizing.server import WouldNotStartError
from loadgen.sim.sizing.start_up import size_server

CONFIG = Path(__file__).with_name("qwen3.5-27b-int4.json")
STUDY = Flags.parse(COMMON_FLAGS)
MTP = "--spec-method mtp --spec-tokens 1"


def start(model, flags="", card="h100-sxm"):
    return size_server(load_model(model), load_card(card), Flags.parse(flags), RELEASES["0.32"])


def hybrid(flags="", card="rtx-4090", model="qwen3.5-27b-int4"):
    return size_server(load_model(model), load_card(card), STUDY.override(flags), RELEASES["0.32"])


@pytest.mark.parametrize(
    "setup", [BASELINE, MTP_1, MTP_3, NGRAM_3, CUT_TO_MTP, CUT_TO_NGRAM], ids=lambda setup: setup.name
)
def test_the_studys_block_counts_give_its_published_sizes(setup):
    assert setup.server().pool.tokens == setup.kv_tokens


@pytest.mark.parametrize(("flags", "block_size", "blocks", "gib"), [("", 400, 114, 16.73), (MTP, 416, 103, 17.52)])
def test_what_vllm_logged_on_an_h100(flags, block_size, blocks, gib):
    server = hybrid(f"{flags} --kv-cache-memory-bytes 3g", card="NVIDIA H100 80GB HBM3", model=CONFIG)
    assert (server.engine.block_size, server.engine.blocks) == (block_size, blocks)
    assert server.weight_bytes / GIB == pytest.approx(gib, rel=0.02)
    assert server.engine == hybrid(f"{flags} --kv-cache-memory-bytes 3g", card="h100-sxm").engine


@pytest.mark.parametrize(
    ("flags", "block_size"),
    [
        ("--mamba-ssm-cache-dtype auto", 784),
        (f"--mamba-ssm-cache-dtype auto {MTP}", 800),
        ("--mamba-ssm-cache-dtype auto --kv-cache-dtype fp8", 1568),
        ("--block-size 128", 512),
        ("-tp 2", 400),
        ("-tp 8", 208),  # four KV heads are not split eight ways, but the state is
    ],
)
def test_a_block_holds_one_state(flags, block_size):
    assert hybrid(flags, card="h100-sxm").engine.block_size == block_size


def test_the_controls_of_the_study():
    assert [hybrid().pool.most_blocks_within(tokens) for tokens in (19_727, 27_405, 19_521, 19_520)] == [56, 78, 56, 55]


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 10**7), st.integers(1, 10**5), st.integers(1, 10**4))
def test_a_control_is_the_largest_that_fits(tokens, context, per_request):
    blocks = KvPool(1, 16, context, per_request).most_blocks_within(tokens)
    assert (
        KvPool(blocks, 16, context, per_request).tokens <= tokens < KvPool(blocks + 1, 16, context, per_request).tokens
    )


def test_a_refusal_names_the_longest_context_that_starts():
    flags = "--spec-method mtp --spec-tokens 3 --num-gpu-blocks-override 51"
    with pytest.raises(WouldNotStartError, match="--max-model-len 14560") as refusal:
        hybrid(flags)
    longest = refusal.value.longest_context
    assert hybrid(f"{flags} --max-model-len {longest}").engine == hybrid(f"{flags} --max-model-len auto").engine
    with pytest.raises(WouldNotStartError):
        hybrid(f"{flags} --max-model-len {longest + 1}")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max-num-seqs 256", "It starts with --max-num-seqs 16"),
        ("--gpu-memory-utilization 0.5", "leaves no KV cache"),
        ("--max-model-len 300000", "at most the model's own 262,144"),
        ("-tp 3", "must divide"),
        ("--block-size 24", "multiple of 16"),
        ("--attention-backend FLASHMLA", "not for this model"),
        ("--enable-expert-parallel", "for models with experts"),
        ("--disable-hybrid-kv-cache-manager", "recurrent or compressed layers"),
        ("--mamba-block-size 800 --no-enable-prefix-caching", "needs --enable-prefix-caching"),
        ("--kv-cache-memory-bytes 30G", "asks for a KV cache of 30.0 GiB"),
        ("--num-gpu-blocks-override 1000", "asks for a KV cache of 24.4 GiB"),
        ("--max-num-batched-tokens 8", "--max-num-seqs must lie between"),
        ("--no-enable-chunked-prefill", "needs --enable-chunked-prefill"),
        ("--prefix-match-unit 64", "must divide the block size, 400"),
        ("--prefix-cache-retention-interval 500", "multiple of the block size"),
        ("--spec-method ngram --spec-tokens 2 --async-scheduling", "does not work with ngram"),
    ],
)
def test_what_vllm_would_refuse(flags, message):
    with pytest.raises(WouldNotStartError, match=message):
        hybrid(flags)


def test_without_whole_graphs_a_hybrid_may_have_more_sequences_than_blocks():
    assert hybrid("--max-num-seqs 256 --enforce-eager").engine.blocks < 256


def test_speculation_reaches_the_engine():
    def features(flags):
        engine = hybrid(flags).engine
        return engine.draft_tokens, engine.lookahead_tokens, engine.block_drop, engine.async_scheduling

    assert features(MTP) == features("-sc.method qwen3_next_mtp") == (1, 1, True, True)
    assert features(f"{MTP} -sc.disable_eagle_block_drop true") == (1, 1, False, True)
    assert features("--spec-method ngram --spec-tokens 3") == (3, 0, False, False)
    assert hybrid("-sc.method mtp -sc.synthetic_acceptance_length 1.75").drafter.synthetic_rates == (0.75,)
    with pytest.raises(InputError, match="has no MTP layer"):
        hybrid(MTP, model="qwen3-8b")


def test_batch_defaults_follow_the_card():
    limits = [
        (engine.max_num_seqs, engine.token_budget)
        for card in ("l40s", "a100-sxm", "h100-sxm", "b200")
        for engine in [size_server(load_model("qwen3-8b"), CARDS[card], Flags(), RELEASES["0.32"]).engine]
    ]
    assert limits == [(256, 2048), (256, 2048), (1024, 8192), (1024, 16384)]


@pytest.mark.parametrize(
    ("model", "flags", "card", "short"),
    [
        ("qwen3-8b", "", "rtx-4090", "memory"),
        ("llama-3.3-70b", "", "h100-sxm", "memory"),
        ("deepseek-r1", "", "h100-sxm", "memory"),
        ("qwen3.5-27b", "", "h100-sxm", "memory"),
        ("gpt-oss-20b", "--kv-cache-memory-bytes 100G", "l40s", "memory"),
        ("qwen3-8b", "--max-model-len 50000", "b200", "context limit"),
    ],
)
def test_a_refusal_says_what_is_short_and_names_flags_that_start(model, flags, card, short):
    with pytest.raises(WouldNotStartError) as refusal:
        start(model, flags, card)
    assert refusal.value.short == short
    cure = re.search(r"(?:It starts with|Set) (--.*?)(,|\.$)", str(refusal.value))[1]
    assert start(model, f"{flags} {cure}", card).engine.blocks > 0


def test_the_estimate_stays_near_the_rtx_4090_sizes_that_it_was_set_on():
    assert start("qwen3-8b", "--max-model-len 32768", "rtx-4090").pool.tokens == pytest.approx(33_216, rel=0.05)
    for setup in (BASELINE, MTP_1, MTP_3, NGRAM_3):
        assert setup.server(given_blocks=False).pool.tokens == pytest.approx(setup.kv_tokens, rel=0.1)


@pytest.mark.parametrize("flags", ["", "--kv-cache-memory-bytes 11.05GiB", "--kv-cache-memory-bytes 11.05 GiB"])
def test_the_memory_adds_up_to_the_card(flags):
    memory = start("llama-3.1-8b", f"--max-model-len 8192 {flags}").info().memory
    parts = memory.weights_gib + memory.overhead_gib + memory.kv_cache_gib + memory.unclaimed_gib
    assert parts == pytest.approx(79.2, abs=0.01)
    sentence = memory_sentence(memory)
    assert "the weights take 15.0" in sentence
    assert ("the KV cache 11.0 (as the flags set it)" if flags else "(estimated). vLLM leaves 6.3 unused") in sentence


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("--cpu-offload-gb 4", "--cpu-offload-gb"),
        ("--kv-cache-dtype nvfp4", "nvfp4"),
        ("--spec-method medusa", "medusa"),
        ("--enable-lora", "--enable-lora"),
        ("--scheduling-policy priority", "--scheduling-policy"),
        ("--attention-backend B12X", "B12X"),
        (f"{MTP} -sc.parallel_drafting true", "parallel_drafting"),
        ("""--kv-transfer-config '{"kv_connector": "NixlConnector", "kv_role": "kv_both"}'""", "(transfer|Nixl)"),
        ("VLLM_BATCH_INVARIANT=1 vllm serve", "VLLM_BATCH_INVARIANT=1"),
    ],
)
def test_what_is_not_modelled_is_refused_by_name(flags, name):
    with pytest.raises(InputError, match=name) as refusal:
        hybrid(flags)
    assert not isinstance(refusal.value, WouldNotStartError)


def test_a_misspelt_flag_is_refused():
    with pytest.raises(InputError, match="Did you mean --num-gpu-blocks-override"):
        hybrid("--num-gpu-block-override 30")


def test_flags_that_change_no_figure_are_accepted_in_silence():
    harmless = "--num-gpu-blocks-override 99 --port 1 --api-key s3cret -pp 1 --tool-call-parser x --no-enable-lora"
    assert hybrid(harmless).warnings == ()
    assert "s3cret" not in hybrid(harmless).info().args
    assert hybrid(f"{harmless} --mamba-block-size 800").engine == hybrid(harmless).engine  # vLLM overwrites it


def test_every_flag_that_is_named_exists():
    named = " ".join([unmodelled._REFUSED, *unmodelled._REFUSED_WITH_REPLAYSSM, unmodelled._KERNEL_FLAGS]).split()
    assert {*ServerSettings.__struct_encode_fields__, *named} - KNOWN.keys() == {"environment", "flash-attn-version"}


def test_variables_in_front_of_the_command_are_followed():
    assert start("qwen3-8b", "VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 vllm serve --max-model-len 50000").pool.context == 50_000
    uneven = start("llama-3.1-8b", "VLLM_PP_LAYER_PARTITION=24,8 vllm serve -pp 2 --kv-cache-memory-bytes 24G")
    assert uneven.pool.tokens == 24 * GIB // (24 * 4096)
    with pytest.raises(InputError, match="VLLM_ALLOW_LONG_MAX_MODEL_LEN must be 0 or 1"):
        start("qwen3-8b", "VLLM_ALLOW_LONG_MAX_MODEL_LEN=yes vllm serve")


def test_data_parallel_engines_share_the_experts_and_nothing_else():
    one, two = (start("qwen3-30b-a3b", f"-ep --kv-cache-memory-bytes 8G -dp {count}") for count in (1, 2))
    assert (two.engines, two.pool.tokens) == (2, one.pool.tokens)
    assert one.weight_bytes - two.weight_bytes == 48 * 64 * 3 * 2048 * 768 * 2


def test_an_eagle_head_is_read_from_its_own_config_and_known_by_its_name(tmp_path):
    head = tmp_path / "my-EAGLE3"
    head.mkdir()
    (head / "config.json").write_text("""{"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 4096,
        "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 4, "vocab_size": 128256,
        "draft_vocab_size": 16000}""")
    server = start("llama-3.1-8b", f"-sc.model {head} -sc.num_speculative_tokens 3 --kv-cache-memory-bytes 20G")
    assert (server.drafter.method, server.drafter.weights.lm_head.outputs, server.warnings) == ("eagle3", 16_000, ())
    assert server.layout.block_bytes == 16 * (32 * 4096 + 2048)
    assert start("llama-3.1-8b", "--spec-method eagle3 --spec-tokens 3").drafter.weights.assumed


@pytest.mark.parametrize("model", ["gpt-oss-20b", "kimi-k3", "gemma-3-12b"])
def test_some_models_do_not_run_in_float16(model):
    with pytest.raises(WouldNotStartError, match="--dtype float16"):
        start(model, "--dtype float16")
