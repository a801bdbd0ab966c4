"""The shipped defaults and their ranges, and profiles of the release, through the function that the command calls."""

from pathlib import Path

import pytest

from loadgen import Load, read_summary, simulate
from tests.places import RECORDINGS, ROOT

RELEASED = Path(__file__).with_name("released_profiles")
SLOW_HOST, FAST_HOST = ROOT / "benchmarks/timing/runs/h100", RECORDINGS / "h100-mtp"
HYBRID = "qwen3.5-27b-int4"


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "server",
    [
        SLOW_HOST / "llama-8b",
        SLOW_HOST / "qwen3-30b-a3b-fp8",
        FAST_HOST / "qwen3-4b",
        FAST_HOST / "qwen3-14b-int4-fp8-cache",
    ],
    ids=lambda server: server.name,
)
def test_the_defaults_still_match_runs_that_they_were_fitted_to(server):
    real, simulated = read_summary(run := server / "suite-4-agents"), simulate(server, like=run)
    low, high = simulated.tasks_per_hour_range
    assert low < real.tasks_per_hour < high
    assert simulated.tasks_per_hour == pytest.approx(real.tasks_per_hour, rel=0.15)
    assert simulated.joules_per_task == pytest.approx(real.joules_per_task, rel=0.1)


@pytest.mark.parametrize(("case", "model"), [("dense-24gb", "llama-8b"), ("hybrid-24gb-0.36", "27b-int4")])
def test_the_range_holds_a_run_that_no_term_was_fitted_to(case, model):
    folder = RECORDINGS / "plans" / case
    run = folder / "measured/defaults/launch-1/agents"
    low, high = simulate(folder / "models" / model, like=run, seeds=1).tasks_per_hour_range
    assert low < read_summary(run).tasks_per_hour < high


def upper_factor(card, flags="", model="qwen3-8b"):
    load = Load(plain=True, agents=4, limit=4, prompt_tokens=2000, output_tokens=50)
    return simulate(
        model, load, card=card, vllm_flags=f"--max-model-len 4096 {flags}".split()
    ).calibration.rate_factors[1]


def test_the_range_widens_where_less_was_measured():
    measured = upper_factor("h100-sxm")
    assert 1.05 < measured < 1.25
    assert upper_factor("h100-pcie") > measured < upper_factor("h100-sxm", "--enforce-eager")
    assert upper_factor("h100-sxm", "-pp 2") > upper_factor("h100-sxm", "-tp 2") < upper_factor("rtx-4090", "-tp 2")


@pytest.mark.parametrize(
    ("profile", "model", "run", "tasks_per_hour", "joules"),
    [
        ("host-a-probes", HYBRID, RECORDINGS / "host-a/plain-104/tools-4-agents", 976.2, 1075.4),
        ("host-d", HYBRID, RECORDINGS / "host-d/ngram3-92/suite-3-agents", 934.3, 1272.1),
        ("host-d", HYBRID, RECORDINGS / "host-d/mtp1-200/short-8-agents", 4082.2, 448.6),
        ("experts", SLOW_HOST / "qwen3-30b-a3b-fp8", SLOW_HOST / "qwen3-30b-a3b-fp8/suite-4-agents", 3022.4, 343.6),
    ],
)
def test_a_released_profile_predicts_what_the_release_did(profile, model, run, tasks_per_hour, joules):
    now = simulate(model, like=run, profile=RELEASED / f"{profile}.json", seeds=3)
    assert (now.tasks_per_hour, now.joules_per_task) == pytest.approx((tasks_per_hour, joules), rel=0.1)
    assert now.calibration.status == "calibrated"


def test_so_does_the_released_profile_of_the_rtx_4090():
    flags = "--max-model-len 8192 --max-num-seqs 16 --mamba-ssm-cache-dtype bfloat16 --num-gpu-blocks-override 104"
    load = Load(scripted=True, limit=8, agents=3)
    now = simulate(HYBRID, load, profile=RELEASED / "rtx4090.json", vllm_flags=flags.split())
    assert (now.tasks_per_hour, now.joules_per_task) == pytest.approx((755.7, 1721.6), rel=0.1)
