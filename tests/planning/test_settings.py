"""Which servers a plan tries, and the command that it gives."""

import json
import shlex
from pathlib import Path

import pytest

import loadgen
from loadgen.core.errors import InputError
from loadgen.core.vllm.flags import Flags
from loadgen.planning.options import Goals
from loadgen.sim.sizing.presets import MODELS
from tests.places import RECORDINGS

ONLY_PLAIN = {"speculation": ["none"], "agents": [1]}


def flags_of(advice):
    return Flags.parse(shlex.split(advice.command))


def test_unsaid_flags_are_chosen_and_the_command_gives_the_rows_own_figures(small_plan, write_trace, tmp_path):
    trace = write_trace(12)
    result = small_plan(load={"trace": trace})
    (advice,) = result.advice
    flags = flags_of(advice)
    assert advice.chosen_flags == {name: flags.text(name[2:]) for name in ("--max-model-len", "--max-num-seqs")}
    assert result.longest_context < int(flags.text("max-model-len")) < 3 * result.longest_context
    assert flags.misspelt("0.32") == []
    assert flags.text("tool-call-parser") == "qwen3_coder"
    assert flags.values["enable-auto-tool-choice"] is flags.values["enable-prompt-tokens-details"] is True

    load = loadgen.Load(trace=trace, agents=advice.agents)
    again = loadgen.simulate(
        result.model, load, card="rtx-4090", vllm_version="0.32", vllm_flags=flags.arguments(), out=tmp_path / "run"
    )
    assert again.steady_tasks_per_hour == pytest.approx(advice.capacity_per_hour, rel=0.05)
    assert again.kv_cache_tokens == advice.summary.kv_cache_tokens


def test_a_stated_flag_that_would_not_start_keeps_its_rows(small_plan):
    result = small_plan(flags="--max-model-len 20000", sweep={"speculation": ["none", "mtp-3"]})
    refused = [row for row in result.as_json()["rows"] if not row["fits"]]
    assert [(row["speculation"], row["agents"]) for row in refused] == [("mtp-3", 1), ("mtp-3", 2)]
    assert all("20,000 tokens" in row["reason"] and row["tasks_per_hour"] is None for row in refused)
    assert len({tuple(row) for row in result.as_json()["rows"]}) == 1
    assert list(result.advice[0].chosen_flags) == ["--max-num-seqs"]


def test_a_server_that_would_hang_does_not_fit(small_plan, write_trace):
    flags = "--max-model-len 8192 --num-gpu-blocks-override 27"
    result = small_plan(
        flags=flags, load={"trace": write_trace(2, lambda task: 2400)}, sweep={"speculation": ["none", "mtp-3"]}
    )
    assert {row.speculation: row.fits for row in result.rows} == {"none": True, "mtp-3": False}
    assert "stuck" in result.rows[-1].reason


@pytest.mark.parametrize(
    ("model", "load", "reason"),
    [
        ("qwen3.5-27b", {}, "weights"),
        ("qwen3.5-27b-int4", {"tasks": "coding"}, "longest task needs 100,000"),
    ],
)
def test_nothing_fits(small_plan, model, load, reason):
    result = small_plan(model, load=load, flags="--gpu-memory-utilization 0.86")
    assert result.advice == []
    assert all(reason in row.reason for row in result.rows)


def test_a_setting_whose_cache_cannot_hold_the_longest_task_gets_no_rate(small_plan, write_trace):
    trace = write_trace(4, lambda task: 5000 if task == 0 else 300, output_tokens=300)
    result = small_plan(load={"trace": trace}, sweep={"agents": [1], "acceptance": [1.0]})
    plain, mtp = result.rows
    assert (plain.summary.too_long, mtp.fits, mtp.capacity_per_hour) == (0, False, None)
    assert "the longest task needs 16,400" in mtp.reason


def test_a_model_without_mtp(small_plan):
    result = small_plan("llama-3.1-8b", sweep={"map": True})
    assert "no MTP layer" in result.rows[-1].reason
    assert result.advice[0].mtp_map is None
    assert flags_of(result.advice[0]).text("tool-call-parser") == "llama3_json"


def test_a_pasted_command_keeps_its_flags_and_loses_its_keys_and_synthetic_rates(small_plan):
    drafts = {"method": "mtp", "num_speculative_tokens": 2, "disable_eagle_block_drop": True}
    synthetic = {"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": [1.0, 1.0]}
    flags = [
        "vllm",
        "serve",
        "org/Qwen3.5-27B-int4",
        "--api-key",
        "s3cret",
        "--served-model-name",
        "a; rm $x",
        "--port",
        "9",
    ]
    flags += ["--tool-call-parser", "qwen3_xml", "--speculative-config", json.dumps(drafts | synthetic)]
    result = small_plan(flags=flags, cards=["h100-sxm"], sweep={"agents": [1], "speculation": ["none", "mtp-2"]})
    (advice,) = result.advice
    advised = flags_of(advice)
    assert advised.json("speculative-config") == drafts
    assert advice.speculations[0].acceptance_basis == "synthetic"
    assert (advised.model, advised.values["served-model-name"]) == ("org/Qwen3.5-27B-int4", ("a; rm $x",))
    assert (advised.text("tool-call-parser"), advised.text("api-key")) == ("qwen3_xml", "***")
    assert not any("s3cret" in path.read_text() for path in Path(result.folder).iterdir())


def test_an_unknown_tool_parser_is_said(small_plan, tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps(MODELS["llama-3.1-8b"]))
    result = small_plan(path, sweep=ONLY_PLAIN)
    assert "--tool-call-parser PARSER" in result.advice[0].command
    assert any("--tool-call-parser" in warning for warning in result.warnings)


def test_variants_are_judged_by_the_gpu(small_plan):
    sweep = ONLY_PLAIN | {"tensor_parallel": [2, 1, 5], "kv_dtypes": ["auto", "fp8"]}
    result = small_plan("qwen3-8b", sweep=sweep)
    rows = {(row.tensor_parallel_size, row.kv_cache_dtype): row for row in result.rows}
    assert rows[2, "auto"].capacity_per_hour > 1.3 * rows[1, "auto"].capacity_per_hour
    assert rows[1, "fp8"].summary.kv_cache_tokens > 1.9 * rows[1, "auto"].summary.kv_cache_tokens
    assert "attention heads" in rows[5, "auto"].reason
    assert (result.advice[0].tensor_parallel_size, result.advice[0].kv_cache_dtype) == (1, "auto")


def test_a_model_that_needs_two_cards_is_counted_and_priced_in_pairs(small_plan):
    goals = Goals(demand=1, card_price={"L40S": 1.0})
    result = small_plan("qwen3-32b", cards=["l40s"], sweep=ONLY_PLAIN | {"tensor_parallel": [1, 2]}, goals=goals)
    (advice,) = result.advice
    assert flags_of(advice).text("tensor-parallel-size") == "2"
    assert advice.cards_needed == (2, 2)
    assert advice.cost_per_1000_tasks == pytest.approx(2000 / advice.capacity_per_hour)


def test_a_run_on_a_shared_card_does_not_shrink_the_plans(small_plan):
    run = RECORDINGS / "host-c/plain-104/suite-4-agents"
    assert small_plan(like=run, cards=[], load={"limit": 2}, sweep=ONLY_PLAIN).rows[0].summary.kv_cache_tokens > 500_000


def test_a_measured_run_gives_the_tasks_flags_and_acceptance(small_plan):
    run = RECORDINGS / "host-a/mtp1-59/tools-4-agents"
    result = small_plan(like=run, cards=[], load={"limit": 6}, sweep={"agents": [1]})
    (advice,) = result.advice
    assert (advice.card, advice.chosen_flags) == ("h100-sxm", {})
    assert "--mamba-ssm-cache-dtype bfloat16" in advice.command
    assert "synthetic" not in advice.command
    assert advice.speculations[0].acceptance_basis == "synthetic"
    assert result.rows[0].summary.kv_cache_tokens > 500_000
    assert any("--num-gpu-blocks-override" in warning for warning in result.warnings)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cards": []}, "--card"),
        ({"sweep": {"agents": [0]}}, "--agents"),
        ({"sweep": {"speculation": ["mtp"]}}, "like mtp-1"),
        ({"sweep": {"speculation": ["eagle3-2"]}}, "needs its checkpoint"),
        ({"sweep": {"kv_dtypes": ["int2"]}}, "cannot be int2"),
        ({"sweep": {"kv_dtypes": ["nvfp4"]}}, "not modelled"),
        ({"sweep": {"acceptance": [0.5, 0.9]}}, "never rise"),
        ({"model": "qwen3-8b", "sweep": {"acceptance": [0.5]}}, "--ngram-acceptance"),
        ({"sweep": {"agents": range(1, 4000), "speculation": [], "search": True}}, "at most 10,000"),
        ({"goals": Goals(card_price={"l4": 1.0})}, "rtx-4090"),
        ({"flags": "--decode-context-parallel-size 2"}, "not modelled"),
        ({"ray": "auto"}, "Leave out --workers"),
    ],
)
def test_bad_input_leaves_no_folder(small_plan, tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        small_plan(**arguments, out=tmp_path / "plan")
    assert not (tmp_path / "plan").exists()


@pytest.mark.parametrize(
    ("model", "version", "drafts", "expected"),
    [
        ("qwen3-8b", "0.33", "dflash --spec-tokens 5", {"dflash-3", "dflash-5", "dflash-7"}),
        ("gemma-4-31b-int4", "0.34", "mtp --spec-tokens 2", {"mtp-1", "mtp-2", "mtp-3", "suffix-4"}),
    ],
)
def test_a_named_drafter_gets_rows_at_its_usual_depths(small_plan, model, version, drafts, expected):
    flags, sweep = (
        f"--spec-model /nowhere/head --spec-method {drafts}",
        {"speculation": [], "search": True, "agents": [1]},
    )
    result = small_plan(
        model, flags=flags, sweep=sweep | {"tensor_parallel": [1]}, cards=["h100-sxm"], vllm_version=version
    )
    assert {row.speculation for row in result.rows if row.fits} == {"none", "ngram-3", *expected}
