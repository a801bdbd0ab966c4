"""The search for the best flags."""

import shlex
from math import prod
from pathlib import Path

import pytest
import yaml
from msgspec.structs import replace

import loadgen
from loadgen.analysis.run.summary import Percentiles
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.releases.release import NEWEST
from loadgen.planning.options import Goals
from loadgen.planning.reasons import why_rates_differ
from loadgen.report.plan.decision import headline
from loadgen.report.plan.tables import grid
from tests.places import RECORDINGS
from tests.workload.traces.samples import write
from tests.workload.traces.test_misses import clock, log

SEARCH = {"agents": [2], "speculation": [], "search": True}


@pytest.fixture(scope="module")
def trace(write_trace):
    return write_trace(12, lambda task: 200 + 37 * task, output_tokens=80)


@pytest.fixture(scope="module")
def search(small_plan, trace):
    def search(model="qwen3.5-27b-int4", *, sweep=None, cards=("rtx-5090",), **others):
        return small_plan(model, load={"trace": trace}, sweep=SEARCH | (sweep or {}), cards=cards, **others)

    return search


@pytest.fixture(scope="module")
def hybrid(search):
    return search()


def test_it_finds_flags_that_win_only_together(hybrid):
    (advice,) = hybrid.advice
    assert (Flags.parse(advice.flags).text("prefix-match-unit"), advice.speculation[:3]) == ("16", "mtp")
    assert advice.capacity_per_hour > 1.05 * max(row.capacity_per_hour for row in hybrid.rows)
    assert advice.flags == shlex.split(advice.command)[3:]


def test_the_gains_are_steps_that_multiply_to_the_change_and_hold_when_simulated_by_hand(hybrid, trace, tmp_path):
    (advice,) = hybrid.advice
    assert prod(1 + gain.change for gain in advice.gains) == pytest.approx(1 + advice.change)
    added = [word[2:] for gain in advice.gains for word in gain.flags if word.startswith("--")]
    flags, rate = Flags.parse(advice.flags).without(*added), advice.start.capacity_per_hour
    for place, gain in enumerate(advice.gains):
        flags, rate = flags.override(gain.flags), rate * (1 + gain.change)
        load = loadgen.Load(trace=trace, trace_format="sessions", agents=gain.agents, duration=200)
        server = {"card": "rtx-5090", "vllm_flags": flags.arguments(), "vllm_version": "0.32"}
        by_hand = loadgen.simulate(hybrid.model, load, **server, out=tmp_path / str(place))
        assert by_hand.tasks_per_hour == pytest.approx(rate, rel=0.05)


def test_one_rule_decides_the_line_the_table_and_the_check(hybrid):
    (advice,) = hybrid.advice
    assert all(gain.verdict == "faster" and gain.change > advice.calibration.ratio_error for gain in advice.gains)
    assert all(gain.verdict == "inconclusive" for gain in advice.worth_measuring)
    assert {rival.speculation: rival.verdict for rival in advice.speculations}[advice.speculation] == "faster"
    arms = yaml.safe_load(Path(advice.scenario).read_text())["arms"]
    lines = [shlex.split(" ".join(arm["flags"])) for arm in arms.values()]
    assert (lines[1], lines[-1]) == (advice.flags, advice.best_flags)


def test_a_gain_within_the_error_is_only_worth_measuring(search):
    result = search(sweep={"speculation": ["none"]}, flags="--prefix-match-unit 784", cards=["l40s"])
    (advice,) = result.advice
    assert advice.gains == [] and headline(result).startswith("Keep your flags")
    assert (advice.best_flags != advice.flags) == bool(advice.worth_measuring)


@pytest.mark.parametrize(
    ("ttft_s", "reason"),
    [(1, "the first token comes after 1,000.0 ms in place of 2,000.0 ms"), (1.9, "each token takes 8.0 ms in place")],
)
def test_a_gain_is_put_down_to_the_latency_that_saves_the_most_time(hybrid, ttft_s, reason):
    slow = replace(hybrid.rows[0].summary, ttft_s=Percentiles(2, 2, 2), tpot_s=Percentiles(0.01, 0.01, 0.01))
    quick = replace(slow, ttft_s=Percentiles(ttft_s, 2, 2), tpot_s=Percentiles(0.008, 0.01, 0.01))  # 0.16 s a reply
    assert why_rates_differ(quick, slow).startswith(reason)


def test_without_the_search_only_what_is_named_is_simulated(search):
    result = search(flags="--spec-method mtp --spec-tokens 2", sweep={"search": False})
    assert ([row.speculation for row in result.rows], result.advice[0].gains) == (["mtp-2"], [])


def test_flags_that_the_user_gave_stay_even_where_they_lose(search):
    given = Flags.parse("--max-num-batched-tokens 64 --max-num-seqs 1 -sc.method ngram -sc.num_speculative_tokens 4")
    advised = Flags.parse(search(flags=given.arguments(), sweep={"agents": [1]}, model="qwen3-8b").advice[0].flags)
    assert {name: advised.values[name] for name in given.values} == given.values


def test_the_users_own_speculation_stays_where_it_loses_and_the_loss_is_priced(search):
    result = search(flags="--spec-method mtp --spec-tokens 3", sweep={"agents": [4]}, cards=["rtx-4090"])
    (advice,) = result.advice
    (own,) = [gain for gain in advice.gains_not_taken if gain.needs == "if you change your own speculation"]
    assert (advice.speculation, own.drops, own.verdict) == ("mtp-3", ["--speculative-config"], "faster")


def test_long_sessions_are_kept_off_the_edge_of_the_cache_and_no_lever_is_priced_beyond_it(small_plan):
    load, sweep = {"tasks": "coding", "context": 30_000}, SEARCH | {"agents": [], "speculation": ["none"]}
    (advice,) = small_plan("qwen3.5-9b", load=load, sweep=sweep, cards=["rtx-4090"]).advice
    *_, beyond = advice.by_agents
    assert beyond.thrashes and advice.summary.cached_fraction > 0.8
    priced = {gain.flags[0]: gain.change for gain in (*advice.gains_not_taken, *advice.no_gains) if gain.flags}
    assert priced["--kv-cache-dtype"] > 0


def test_a_flag_that_gains_nothing_is_left_out(search):
    (advice,) = search("qwen3-8b", cards=["h100-sxm"], sweep={"speculation": ["none"]}).advice
    assert (advice.gains, advice.change) == ([], 0)


def test_a_gain_smaller_than_the_swings_of_the_host_is_left_out(small_plan):
    """In simulation --max-num-seqs 6 gains 1 to 3% here. On the real card it lost 7%."""
    sweep = SEARCH | {"agents": [8], "speculation": ["none"]}
    model = str(RECORDINGS / "plans/hybrid-24gb/models/27b-int4")
    result = small_plan(
        model, load={"tasks": "default"}, sweep=sweep, cards=["h200"], flags="--gpu-memory-utilization 0.155"
    )
    assert result.advice[0].gains == []


def test_what_may_change_the_answers_is_taken_only_when_allowed(search):
    def tight(**sweep):
        sweep |= {"agents": [8], "speculation": ["none"]}
        return search("qwen3-8b", flags="--kv-cache-memory-bytes 700M", sweep=sweep).advice[0]

    careful, allowed, offloading = tight(), tight(allow_lossy=True), tight(host_memory=8)
    offered = {gain.flags[0]: gain for gain in (*careful.gains_not_taken, *careful.no_gains) if gain.flags}
    assert ("fp8" in careful.flags, "fp8" in allowed.flags) == (False, True)
    assert "the KV cache holds" in offered["--kv-cache-dtype"].why
    assert offered["--kv-offloading-size"].needs.startswith("with 64 GiB of host memory")
    assert ["--kv-offloading-size" in each.best_flags for each in (offloading, careful)] == [True, False]


def test_gpus_double_until_the_model_fits(search):
    (advice,) = search("qwen3-32b", cards=["l40s"], sweep={"speculation": ["none"]}, goals=Goals(demand=100)).advice
    assert (advice.tensor_parallel_size, advice.cards_needed) == (2, (2, 2))


def test_a_thrashing_server_is_told_to_run_fewer_requests_than_it_has_agents(small_plan):
    sweep = SEARCH | {"agents": [4], "speculation": ["none"]}
    flags = "--max-model-len 8192 --max-num-batched-tokens 2048"
    result = small_plan(load={"tasks": "default", "limit": 32}, sweep=sweep, flags=flags)
    assert int(Flags.parse(result.advice[0].best_flags).text("max-num-seqs")) < 4


def test_each_rate_stands_under_its_own_agent_count_where_a_setting_lacks_one(search):
    whole = search(sweep={"agents": [1, 2], "speculation": ["none", "mtp-1"], "search": False})
    table, (whole_plain, whole_drafting) = (
        grid(replace(whole, rows=whole.rows[1:]), "rtx-5090"),
        grid(whole, "rtx-5090").rows,
    )
    assert table.header[2:] == ["1", "2"]
    assert (table.rows[0][2:], table.rows[1]) == (["", whole_plain[3]], whole_drafting)


def test_a_newer_release_and_the_logs_own_misses_are_priced(small_plan, tmp_path):
    trace = write(tmp_path, log(clock, size=400), "faulty.jsonl")
    sweep = SEARCH | {"speculation": ["none"]}
    (advice,) = small_plan("qwen3-8b", load={"trace": trace}, sweep=sweep).advice
    priced = {gain.needs: gain for gain in (*advice.gains_not_taken, *advice.no_gains)}
    assert f"on {NEWEST}" in priced
    assert [gain.change > 0.03 for needs, gain in priced.items() if "stops breaking the cache" in str(needs)] == [True]


def test_on_flashattention_2_it_cures_drafts_at_long_contexts_by_another_backend(small_plan, write_trace):
    load = {"trace": write_trace(6, lambda task: 15_000 + 37 * task, output_tokens=1500)}
    sweep = {"agents": [1], "speculation": ["none", "mtp-2"], "search": True}
    result = small_plan(load=load, sweep=sweep, cards=["rtx-5090"], vllm_version="0.36")
    plain, drafting = (row.capacity_per_hour for row in result.rows)
    (advice,) = result.advice
    assert drafting < 1.1 * plain and advice.capacity_per_hour > 1.3 * plain
    assert (Flags.parse(advice.flags).text("attention-backend"), advice.speculation[:3]) == ("FLASHINFER", "mtp")
    assert any("FlashInfer" in warning for warning in result.warnings)

    kept = small_plan(
        load=load, sweep=sweep, cards=["rtx-5090"], vllm_version="0.36", flags="--attention-backend FLASH_ATTN"
    )
    assert "FLASHINFER" not in str(kept.advice[0].best_flags)
    priced = {gain.flags[0]: gain for gain in (*kept.advice[0].gains_not_taken, *kept.advice[0].no_gains) if gain.flags}
    assert "--kv-offloading-size" in priced and "would not start" in priced["--kv-cache-dtype"].why
