import pytest

from loadgen.core.vllm.flags import Flags
from loadgen.sim.engine.batch import Batch
from loadgen.sim.sizing.cards import CARDS
from loadgen.sim.sizing.model_config import load_model
from loadgen.sim.sizing.server import draft_server
from loadgen.sim.timing.cost import StepCost, Terms

DECODE = Batch(1, 1, 100)
SLOW_HOST = Terms(launch_s=0.002)


def prefill(tokens):
    return Batch(0, 0, 0, 1, tokens, tokens, tokens * tokens // 2)


def cost(flags="", model="qwen3.5-27b-int4", card="rtx-4090", terms=None):
    return StepCost(draft_server(load_model(model), CARDS[card], Flags.parse(flags)), terms or Terms())


def seconds(batch, *args, backlog_s=0.0, **kwargs):
    return sum(cost(*args, **kwargs).price(batch, backlog_s)[:2])


def on_slow_host(batch, backlog_s=0.0):
    return seconds(batch, "-cc.cudagraph_mode FULL_DECODE_ONLY", card="h100-sxm", terms=SLOW_HOST, backlog_s=backlog_s)


def test_a_decode_costs_the_reading_of_the_weights_and_a_prefill_its_arithmetic():
    reading_s, arithmetic_s = 15.1e9 / 1008e9, 2 * 24.35e9 * 2000 / 168e12
    assert reading_s < seconds(DECODE) < seconds(Batch(8, 8, 800)) < 1.7 * reading_s
    assert arithmetic_s < seconds(prefill(2000)) < 1.5 * arithmetic_s


def test_a_long_context_adds_the_reading_of_its_kv():
    added_s = seconds(Batch(1, 1, 100_100)) - seconds(DECODE)
    assert added_s == pytest.approx(100_000 * 16 * 4096 / 1008e9 / Terms().bandwidth_share, rel=0.01)


def test_experts_are_read_as_far_as_tokens_reach_them():
    def weights_s(requests):
        return cost(model="qwen3-30b-a3b").work(Batch(requests, requests, 0)).weights_s

    assert weights_s(1) == pytest.approx(2 * 2.73e9 / 1008e9, rel=0.01)
    assert weights_s(256) == pytest.approx(2 * 29.9e9 / 1008e9, rel=0.01)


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
    assert on_slow_host(DECODE) == seconds(DECODE, card="h100-sxm")
    assert seconds(prefill(10), card="h100-sxm") < 0.03


def test_the_step_before_hides_as_much_of_a_launch_as_it_has_left_to_run():
    assert on_slow_host(prefill(10)) - on_slow_host(prefill(10), backlog_s=0.1) == pytest.approx(0.1)
    assert on_slow_host(prefill(10), backlog_s=1.0) < 0.01


def test_drafting_and_waiting_for_the_host_take_time():
    assert seconds(Batch(1, 2, 100), "--spec-method mtp") - seconds(DECODE) > 3.3e9 / 1008e9
    assert seconds(DECODE, "--no-async-scheduling") - seconds(DECODE) == pytest.approx(Terms().schedule_s, rel=0.01)


def test_power_follows_the_work_up_to_the_limit_of_every_card():
    def watts(batch, flags=""):
        return cost(flags).price(batch, 0.0)[2]

    assert cost().idle_watts < watts(DECODE) < watts(prefill(2000)) <= 450 < watts(prefill(2000), "-tp 2") <= 900
