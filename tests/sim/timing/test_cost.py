"""Against times worked out by hand from the models' published sizes and the cards' data sheets."""

import pytest
from msgspec.structs import replace

from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.releases.release import RELEASES
from loadgen.sim.engine.batch import Batch
from loadgen.sim.sizing.cards import CARDS
from loadgen.sim.sizing.model_config import ModelConfig, load_model
from loadgen.sim.sizing.presets import MODELS
from loadgen.sim.sizing.server import draft_server
from loadgen.sim.timing.cost import StepCost
from loadgen.sim.timing.defaults import default_terms
from loadgen.sim.timing.terms import Terms
from tests.sim.fleet.toy_costs import simulate, task

DECODE = Batch(1, 1, 100)
RATED = Terms(bandwidth_share=1, arithmetic_share=1, kernels={})  # every kernel at the data sheet's speeds


def prefill(tokens):
    return Batch(0, 0, 0, 1, tokens, tokens, tokens * tokens // 2)


def cost(flags="", model="qwen3.5-27b-int4", card="rtx-4090", terms=None):
    config = load_model(model) if isinstance(model, str) else model
    return StepCost(
        draft_server(config, CARDS[card], Flags.parse(flags), RELEASES["0.32"]), terms or default_terms(CARDS[card])
    )


def seconds(batch, *args, backlog_s=0.0, **kwargs):
    return sum(cost(*args, **kwargs).price(batch, backlog_s)[:2])


def demand(batch, *args, **kwargs):
    return cost(*args, **kwargs).times(batch)


def on_slow_host(batch, backlog_s=0.0):
    flags, terms = "-cc.cudagraph_mode FULL_DECODE_ONLY", Terms(launch_s=0.002)
    return seconds(batch, flags, card="h100-sxm", terms=terms, backlog_s=backlog_s)


def test_a_decode_costs_the_reading_of_the_weights_and_a_prefill_its_arithmetic():
    reading_s, arithmetic_s = 15.1e9 / 1008e9, 2 * 24.35e9 * 2000 / 168e12
    assert reading_s < seconds(DECODE) < seconds(Batch(8, 8, 800)) < 1.8 * reading_s
    assert arithmetic_s < seconds(prefill(2000)) < 1.6 * arithmetic_s


@pytest.mark.parametrize("card", CARDS)
def test_no_card_beats_its_data_sheet(card):
    assert seconds(DECODE, model="qwen3-8b", card=card) > 15.1e9 / CARDS[card].bandwidth_gb_s / 1e9
    assert seconds(prefill(8192), model="qwen3-8b", card=card) > 2 * 6.95e9 * 8192 / CARDS[card].flops()


def test_a_long_context_adds_the_reading_of_its_kv():
    added_s = seconds(Batch(1, 1, 100_100), terms=RATED) - seconds(DECODE, terms=RATED)
    assert added_s == pytest.approx(100_000 * 16 * 4096 / 1008e9, rel=0.01)


def test_a_window_reads_no_further_than_its_span():
    window = {"sliding_window": 1024, "use_sliding_window": True, "layer_types": ["sliding_attention"] * 36}
    windowed = ModelConfig("m", MODELS["qwen3-8b"] | window)
    reading_s = demand(Batch(2, 2, 60_000), model=windowed, terms=RATED).attention_s
    assert reading_s == pytest.approx(2 * 1024 * 36 * 4096 / 1008e9, rel=0.01)


def test_experts_are_read_as_far_as_tokens_reach_them():
    def read_bytes(requests, skew=1e-6):
        terms = replace(RATED, expert_skew=skew, arithmetic_share=100)
        return 1008e9 * demand(Batch(requests, requests, 0), model="qwen3-30b-a3b", terms=terms).experts_s

    one_expert = 48 * 3 * 2048 * 768 * 2
    assert read_bytes(1) == pytest.approx(8 * one_expert, rel=0.01)
    assert read_bytes(16) == pytest.approx(128 * (1 - (120 / 128) ** 16) * one_expert, rel=0.01)
    assert read_bytes(256) == pytest.approx(128 * one_expert, rel=0.01)
    assert read_bytes(16, skew=1) < 0.85 * read_bytes(16)


def test_with_whole_experts_on_each_gpu_a_small_step_waits_for_the_busiest():
    def experts_s(batch, flags):
        return demand(batch, f"-tp 4 {flags}", "qwen3-30b-a3b", terms=RATED).experts_s

    # Of 8 picks over 4 GPUs, the busiest has 3.5 on average, where a slice of each expert is worth 2.
    assert experts_s(DECODE, "--enable-expert-parallel") / experts_s(DECODE, "") == pytest.approx(3.5 / 2, rel=0.1)
    assert experts_s(prefill(2048), "--enable-expert-parallel") == pytest.approx(experts_s(prefill(2048), ""))


@pytest.mark.parametrize(
    ("method", "card", "speed_up"),
    [("fp8", "h100-sxm", 2), ("fp8", "a100-sxm", 1), ("nvfp4", "b200", 4), ("nvfp4", "h100-sxm", 1)],
)
def test_a_narrow_format_multiplies_faster_only_on_a_card_that_has_it(method, card, speed_up):
    model = ModelConfig("m", MODELS["qwen3-8b"] | {"quantization_config": {"quant_method": method}})
    multiplying_s = demand(prefill(8192), model=model, card=card, terms=RATED).weights_s
    assert multiplying_s == pytest.approx(2 * 6.95e9 * 8192 / CARDS[card].tflops / 1e12 / speed_up, rel=0.02)


def test_tensor_parallelism_sends_each_token_twice_a_layer():
    sent_bytes = 2 * 36 * 2048 * 4096 * 2 * 1.5  # a ring of four sends each byte one and a half times
    assert demand(prefill(2048), "-tp 4", "qwen3-8b", terms=RATED).collectives_s == pytest.approx(sent_bytes / 25e9)
    assert demand(prefill(2048), "", "qwen3-8b").collectives_s == 0


def test_a_pipeline_speeds_up_a_long_prefill_and_not_a_lone_decode():
    def gain(batch):
        return demand(batch, "", "qwen3-8b").gpu_s / demand(batch, "-pp 2", "qwen3-8b").gpu_s

    assert gain(DECODE) == pytest.approx(1, abs=0.01)
    assert 1.7 < gain(prefill(2048)) < 2


@pytest.mark.parametrize(
    ("flags", "batch", "launch"),
    [
        ("", DECODE, "whole graph"),
        ("", prefill(512), "piecewise graph"),
        ("", prefill(513), "no graph"),
        ("--max-num-seqs 16", prefill(33), "no graph"),
        ("--cudagraph-capture-sizes 1 1024", prefill(600), "piecewise graph"),
        ("-cc.cudagraph_mode FULL_DECODE_ONLY", prefill(8), "no graph"),
        ("-cc.mode 0", prefill(8), "no graph"),
        ("-O1", DECODE, "piecewise graph"),
        ("--enforce-eager", DECODE, "no graph"),
    ],
)
def test_the_flags_decide_how_a_step_is_launched(flags, batch, launch):
    priced = cost(flags)
    priced.price(batch, 0.0)
    assert priced.launches == {launch}


def test_a_slow_host_sets_a_floor_only_outside_whole_graphs():
    assert on_slow_host(prefill(10)) == pytest.approx(on_slow_host(prefill(800)), rel=0.01)
    assert on_slow_host(prefill(10)) > 0.2
    assert on_slow_host(DECODE) == seconds(DECODE, card="h100-sxm", terms=Terms())


def test_the_step_before_hides_as_much_of_a_launch_as_it_has_left_to_run():
    assert on_slow_host(prefill(10)) - on_slow_host(prefill(10), backlog_s=0.1) == pytest.approx(0.1)
    assert on_slow_host(prefill(10), backlog_s=1.0) < 0.01


def test_drafting_and_waiting_for_the_host_take_time():
    assert seconds(Batch(1, 2, 100), "--spec-method mtp") - seconds(DECODE) > 3.3e9 / 1008e9
    waited_s = seconds(DECODE, "--no-async-scheduling", terms=RATED) - seconds(DECODE, terms=RATED)
    assert waited_s == pytest.approx(RATED.schedule_s)


def test_power_follows_the_work_up_to_the_limit_of_every_card():
    def watts(batch, flags=""):
        return cost(flags).price(batch, 0.0)[2]

    assert cost().idle_watts < watts(DECODE) < watts(prefill(2000)) <= 450 < watts(prefill(2000), "-tp 2") <= 900


def test_the_parts_of_the_steps_time_are_weighed_by_their_seconds():
    priced = cost("-cc.cudagraph_mode FULL_DECODE_ONLY", "qwen3-8b", terms=replace(RATED, launch_s=0.1))
    assert priced.step_time() is None
    all_s = sum(sum(priced.price(batch, 1.0)[:2]) for batch in [DECODE] * 100) + sum(priced.price(prefill(8), 0.0)[:2])
    shares = priced.step_time()
    assert shares == priced.step_time() and sum(shares.values()) == pytest.approx(1, abs=0.001)
    assert shares["weights"] * all_s == pytest.approx(101 * 15.14e9 / 1008e9, rel=0.01)
    assert shares["host"] * all_s == pytest.approx(3.6, rel=0.01) and shares["experts"] == shares["collectives"] == 0


@pytest.mark.parametrize("flags", ["", "--no-async-scheduling", "--enforce-eager", "--spec-method mtp --spec-tokens 2"])
def test_steps_that_share_a_price_cost_what_each_would_alone(flags):
    flags += " --max-model-len 8192 --max-num-seqs 8 --num-gpu-blocks-override 200"
    config = draft_server(
        load_model("qwen3.5-27b-int4"), CARDS["rtx-4090"], Flags.parse(flags), RELEASES["0.32"]
    ).engine
    tasks = [task(number, 500 + 300 * number, 3000, output=700) for number in range(4)]

    def outcome(**options):
        run, totals = simulate(tasks, config, priced := cost(flags), agents=3, acceptance=(0.8, 0.5), **options)
        return run.steps, totals, priced.step_time()

    assert outcome(jump=False) == outcome() == outcome(sampled=False)
