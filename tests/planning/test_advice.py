"""What a plan concludes from its rows."""

import re
from math import ceil

import pytest

from loadgen import map_by_kv_size
from loadgen.core.errors import InputError
from loadgen.core.warnings import Kind, of_kind
from loadgen.planning.options import Goals
from loadgen.report.plan.decision import headline
from loadgen.workload.load import Load
from tests.places import ROOT
from tests.planning.conftest import said

PLAIN = {"speculation": ["none"]}
KEEP_LAST_BLOCK = ["-sc", '{"method": "mtp", "disable_eagle_block_drop": true}']
PROFILE = ROOT / "scenarios/rtx4090/profile.json"


def test_thrashing_is_what_more_memory_would_cure(small_plan):
    result = small_plan(cards=["rtx-4090", "h100-sxm"], sweep={"agents": [1, 2, 16]})
    small, large = result.advice
    assert (small.agents, small.agents_before_thrashing, small.thrashes_at) == (2, 2, 16)
    assert (large.agents, large.thrashes_at, large.still_rising) == (16, None, True)
    roomy_mtp = result.rows_of(large, "mtp-1")
    assert all(row.summary.reuse.full < 0.5 and not row.thrashes for row in roomy_mtp)


def test_without_agent_counts_the_sweep_grows_only_where_that_pays(small_plan, write_trace):
    load = {"trace": write_trace(2, lambda task: 300, output_tokens=4), "tool_delay": 0.5}
    result = small_plan("qwen3.5-9b", cards=["l4", "h100-sxm"], load=load, sweep=PLAIN | {"agents": []})
    slow, fast = (result.rows_of(advice) for advice in result.advice)
    assert slow[-1].agents == 32 < fast[-1].agents
    assert not any(advice.still_rising for advice in result.advice)


@pytest.mark.parametrize(("acceptance", "advised", "verdict"), [(0.36, "none", "inconclusive"), (1, "mtp-1", "faster")])
def test_a_gain_within_the_error_is_no_win(small_plan, write_trace, acceptance, advised, verdict):
    load = {"trace": write_trace(output_tokens=300)}
    result = small_plan(flags=KEEP_LAST_BLOCK, load=load, sweep={"agents": [1], "acceptance": [acceptance]})
    (advice,) = result.advice
    (rival,) = advice.speculations
    assert rival.change > 0
    assert (advice.speculation, rival.verdict) == (advised, verdict)
    assert (
        ("--speculative-config" in advice.command)
        == headline(result).startswith("Turn on MTP with 1 draft")
        == (advised != "none")
    )
    assert "assumed draft" not in said(result)


def test_assumed_acceptance_is_said(small_plan):
    assert "rests on an assumed draft acceptance of 1.84 tokens a step with 1 draft" in said(small_plan())


def test_limits_bound_the_agents(small_plan):
    free = small_plan(cards=["h100-sxm"], sweep=PLAIN | {"agents": [1, 2, 4]})
    times = [row.summary.tpot_s.p95 for row in free.rows]
    for limit, agents, within in (
        ((times[1] + times[2]) / 2, 2, [True, True, False]),
        (times[0] / 2, None, [False] * 3),
    ):
        goals = Goals(max_tpot=limit, max_ttft=100, demand=5000)
        result = small_plan(cards=["h100-sxm"], sweep=PLAIN | {"agents": [1, 2, 4]}, goals=goals)
        (advice,) = result.advice
        assert [row.within_limits for row in result.rows] == within
        assert (advice.agents, advice.agents_within_limits) == (agents or 1, agents)
        assert (advice.cards_needed is None) == headline(result).startswith("Not even one agent") == (not agents)


def test_cards_and_costs(small_plan):
    goals = Goals(demand=20_000, headroom=0.5, card_price={"": 2.0}, kwh_price=0.25)
    result = small_plan(sweep=PLAIN, goals=goals)
    (advice,) = result.advice
    summary, (low, high) = advice.summary, advice.capacity_range
    assert low <= summary.steady_tasks_per_hour == advice.capacity_per_hour <= high
    assert advice.replicas_needed == ceil(40_000 / advice.capacity_per_hour)
    assert advice.cost_per_month == pytest.approx(
        730 * (2 * advice.replicas_needed + 20_000 * summary.joules_per_task / 3.6e6 / 4)
    )
    assert advice.cards_needed == (ceil(40_000 / high), ceil(40_000 / low))
    kwh = summary.joules_per_task / 3600
    assert advice.kwh_per_1000_tasks == pytest.approx(kwh)
    assert advice.cost_per_1000_tasks == pytest.approx(2000 / advice.capacity_per_hour + kwh / 4)
    assert advice.cost_per_1000_at_demand == pytest.approx([cards / 10 + kwh / 4 for cards in advice.cards_needed])
    assert "50% of each server spare" in said(result)


def test_prices_decide_between_cards(small_plan):
    cards = ["h100-sxm", "rtx-4090"]
    assert "one h100-sxm" in headline(small_plan(cards=cards, sweep=PLAIN))
    priced = small_plan(cards=cards, sweep=PLAIN, goals=Goals(card_price={"h100-sxm": 4.0, "rtx-4090": 1.0}))
    assert "one rtx-4090" in headline(priced)
    assert re.search(r"times as many tasks for the money as h100-sxm \(\d\.\d to \d\.\d\)", said(priced))


def test_a_card_without_a_price_does_not_look_cheap(small_plan):
    goals = Goals(card_price={"h100-sxm": 4.0}, kwh_price=0.3)
    result = small_plan(cards=["h100-sxm", "rtx-4090"], sweep=PLAIN | {"agents": [1]}, goals=goals)
    assert [advice.cost_per_1000_tasks is None for advice in result.advice] == [False, True]


def test_a_context_that_not_even_a_summary_fits_is_refused_before_any_work(small_plan):
    with pytest.raises(InputError, match=r"needs a context of 3,257 tokens.* set --max-model-len to 3257"):
        small_plan(flags="--max-model-len 1000", progress=lambda *_: pytest.fail("simulated"))


def test_sessions_that_outgrow_the_model_are_compacted_and_the_plan_says_so(small_plan):
    result = small_plan("qwen3-8b", cards=["h100-sxm"], load={"tasks": "coding"}, sweep=PLAIN | {"agents": [1]})
    assert result.rows[0].max_model_len == 40_960 and result.rows[0].summary.compactions
    assert "100,000 tokens" in of_kind(result.warnings, Kind.TOO_LONG)[0]


def test_without_a_limit_later_steps_get_their_first_token_within_ten_seconds(small_plan):
    result = small_plan(sweep=PLAIN | {"agents": [2, 32]}, cards=["l4"], model="qwen3.5-9b")
    few, many = result.rows
    assert few.summary.later_ttft_s.p95 < 10 < many.summary.later_ttft_s.p95
    assert (result.advice[0].agents, many.within_limits) == (2, False)
    assert [(point.agents, point.within_limits) for point in result.advice[0].by_agents] == [(2, True), (32, False)]


def test_it_says_so_where_not_even_one_agent_is_usable(small_plan, write_trace):
    load = {"trace": write_trace(2, lambda task: 30_000)}
    result = small_plan("llama-3.1-8b", cards=["dgx-spark"], load=load, sweep=PLAIN | {"agents": [1]})
    assert headline(result) == "Not even one agent on dgx-spark gets a later step's first token within 10.0 s at p95."


def test_an_api_is_priced_for_the_same_tokens_and_ties_with_the_cards_at_one_volume(small_plan, write_trace):
    load, prices = {"trace": write_trace(10, lambda task: 600)}, {"card_price": {"": 0.5}, "api_price": "3,0.3,15"}
    result = small_plan(load=load, sweep=PLAIN | {"agents": [1]}, goals=Goals(demand=100, busy_hours=160, **prices))
    (advice,) = result.advice
    fresh, prompts = 500 / 10 + 3 * 600 + 2 * 60, 3 * 500 + 6 * 600 + 3 * 60
    per_task = (3 * fresh + 0.3 * (prompts - fresh) + 15 * 180) / 1e6
    assert advice.api_cost_per_month == pytest.approx(100 * 160 * per_task)
    assert advice.cost_per_month == 730 * 0.5 * advice.replicas_needed
    assert advice.break_even_tasks_per_month * per_task == pytest.approx(advice.cost_per_month)
    assert "The API costs less than the cards" in said(result)


def test_the_kv_sweep_finds_the_size_at_which_thrashing_stops(write_trace):
    sweep = map_by_kv_size(
        "qwen3-8b", "l4", Load(trace=write_trace(), agents=8), vllm_flags="--kv-cache-memory-bytes 1G"
    )
    thrashing = [point for point in sweep.points if point.kv_cache_tokens < sweep.stops_thrashing_at]
    assert thrashing[-1].thrashes and not any(point.thrashes for point in sweep.points[len(thrashing) :])
    assert 8 * 1000 < sweep.stops_thrashing_at < 8 * 3300
    assert sweep.points[-1].tasks_per_hour > 1.5 * sweep.points[0].tasks_per_hour


@pytest.mark.parametrize(("rate", "keeps_up"), [(300, True), (3000, False)])
def test_arrivals(small_plan, rate, keeps_up):
    result = small_plan(load={"rate": rate, "limit": 100}, sweep=PLAIN | {"agents": [2]})
    (advice,), (row,) = result.advice, result.rows
    assert (advice.keeps_up, row.summary.overloaded) == (keeps_up, not keeps_up)
    assert (row.summary.wait_s.p95 > 60) == ("Overloaded" in said(result)) == (not keeps_up)
    assert 600 < row.capacity_per_hour < 2000
    assert (advice.cards_needed[0] > 1) == (not keeps_up)


def test_the_map_finds_the_size_at_which_mtp_breaks_even(small_plan, write_trace):
    load = {"trace": write_trace(output_tokens=200)}
    result = small_plan(flags=KEEP_LAST_BLOCK, load=load, sweep={"agents": [4], "map": True})
    mtp_map = result.advice[0].mtp_map
    (strip,) = mtp_map.strips
    assert mtp_map.kv_cache_tokens == result.rows[0].summary.kv_cache_tokens
    own = next(cell for cell in strip.cells if cell.kv_cache_tokens == mtp_map.kv_cache_tokens)
    assert own.verdict == result.rows[-1].verdict == result.advice[0].speculations[0].verdict
    assert [cell.kv_cache_tokens for cell in strip.cells] == pytest.approx(mtp_map.sizes[: len(strip.cells)], rel=0.05)
    assert all(cell.mtp_blocks < cell.blocks for cell in strip.cells)
    assert strip.cells[0].change < 0 < strip.cells[-1].change
    assert all(cell.change > 0 for cell in strip.cells if cell.kv_cache_tokens > strip.break_even_kv_tokens)
    assert strip.break_even_kv_tokens > max(cell.kv_cache_tokens for cell in strip.cells if cell.change <= 0) * 0.97
    assert f"breaks even at about {strip.break_even_kv_tokens:,} KV tokens" in said(result)

    roomy = small_plan(flags=[*KEEP_LAST_BLOCK, "--kv-cache-memory-bytes", "5G"], load=load, sweep={"agents": [4]})
    assert strip.cells[-1].change == pytest.approx(roomy.rows[-1].change, abs=0.04)


def test_the_range_is_the_simulators_own(small_plan):
    result = small_plan(sweep=PLAIN | {"agents": [1]})
    (advice,), (row,) = result.advice, result.rows
    factors = row.summary.calibration.rate_factors
    assert advice.capacity_range == pytest.approx([advice.capacity_per_hour * factor for factor in factors])


def test_a_card_and_its_profile_are_told_apart(small_plan):
    result = small_plan(cards=["rtx-4090", "RTX 4090"], profiles=[PROFILE], sweep=PLAIN | {"agents": [1]})
    assert result.cards == ["rtx-4090", f"rtx-4090 ({PROFILE})"]
    assert [advice.calibration.status == "data_sheet" for advice in result.advice] == [True, False]
    assert len({advice.scenario for advice in result.advice}) == 2
    assert "fitted to published figures" in said(result)


def test_the_warning_that_a_profile_never_saw_this_model_reaches_the_plan(small_plan):
    result = small_plan("qwen3-8b", cards=[], profiles=[PROFILE], sweep=PLAIN | {"agents": [1]})
    assert "another model" in of_kind(result.warnings, Kind.EXTRAPOLATED)[0]


def test_a_limit_as_small_as_the_agent_count_still_gives_the_steady_rate(small_plan, write_trace):
    trace = write_trace(36, lambda _: 200, output_tokens=60)

    def rate(limit):
        sweep = {"agents": [6], "speculation": ["none"]}
        (row,) = small_plan("qwen3-8b", load={"trace": trace, "limit": limit}, sweep=sweep).rows
        return row.summary.steady_tasks_per_hour

    assert rate(6) == pytest.approx(rate(36), rel=0.1)


def test_more_gpus_that_finish_less_each_are_not_explained_by_what_helps_them(small_plan):
    sweep = {"agents": [1, 8], "speculation": ["none"], "tensor_parallel": [1, 2]}
    (rival,) = small_plan(sweep=sweep, cards=["h100-sxm"]).advice[0].variants
    assert rival.change < 0
    assert re.fullmatch(r"2 times the GPUs do only 1\.\d times the work", rival.why)


def test_a_setting_that_has_fallen_into_thrashing_gets_no_more_agents(small_plan):
    sweep = {"agents": [], "speculation": ["none", "mtp-3"]}
    result = small_plan(cards=["h100-sxm"], load={"tasks": Load.tasks, "limit": 8}, sweep=sweep)
    plain, drafting = (result.rows_of(result.advice[0], name) for name in ("none", "mtp-3"))
    assert drafting[-1].thrashes and drafting[-1].capacity_per_hour < drafting[-2].capacity_per_hour
    assert drafting[-1].agents < plain[-1].agents
