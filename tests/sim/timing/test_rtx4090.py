"""The shipped inputs of the RTX 4090 study are the fit's, and still give the figures in its profile."""

import pytest
import yaml

from benchmarks.rtx4090.fit import read_fits
from benchmarks.rtx4090.predict import SCENARIO_FOLDER, Row, missed_targets, workload_lines
from benchmarks.rtx4090.published import BASELINE, COMMON_FLAGS, HELD_OUT, MTP_1, NGRAM_3, SOLVE_RATE, Figures
from loadgen import Load, simulate
from loadgen.sim.timing.profile import load_profile

INPUTS = read_fits()[0].inputs
PROFILE, WORKLOAD = SCENARIO_FOLDER / "profile.json", SCENARIO_FOLDER / "workload.jsonl"


def test_the_scenario_holds_the_fitted_inputs():
    assert WORKLOAD.read_bytes() == workload_lines(INPUTS)
    assert load_profile(PROFILE).terms == INPUTS.terms
    scenario = yaml.safe_load(SCENARIO_FOLDER.with_name("rtx4090-mtp.yaml").read_text(encoding="utf-8"))
    assert scenario["simulation"]["solve_rate"] == pytest.approx(SOLVE_RATE, abs=0.001)
    rates = {name: tuple(arm["simulation"].get("acceptance", ())) for name, arm in scenario["arms"].items()}
    mtp, ngram = INPUTS.drafts.rates("mtp"), INPUTS.drafts.rates("ngram")
    assert rates == {"baseline": (), "mtp-1": mtp[:1], "mtp-3": mtp, "ngram-3": ngram, "mtp-1-keep": mtp[:1]}


def test_the_profile_says_where_it_comes_from_and_how_far_it_missed(tmp_path):
    flags = f"{COMMON_FLAGS} {MTP_1.flags} --num-gpu-blocks-override {MTP_1.blocks}".split()
    rates = INPUTS.drafts.rates("mtp")[:1]
    options = {"profile": PROFILE, "vllm_flags": flags, "acceptance": rates, "seeds": 1, "out": tmp_path / "run"}
    summary = simulate("qwen3.5-27b-int4", Load(trace=WORKLOAD), **options)
    fits = {fit.run: fit for fit in load_profile(PROFILE).profile.runs}
    assert summary.tasks_per_hour / fits[MTP_1.name].tasks_per_hour - 1 == pytest.approx(
        fits[MTP_1.name].error, abs=0.03
    )
    assert summary.calibration.error == max(abs(fits[setup.name].held_out_error) for setup in HELD_OUT)
    assert any("published figures" in warning for warning in summary.warnings)


def test_beyond_its_range_the_profiles_error_is_kept_apart(tmp_path):
    options = {"profile": PROFILE, "vllm_flags": COMMON_FLAGS.split(), "out": tmp_path / "run"}
    calibration = simulate("qwen3.5-9b", Load(plain=True, limit=1), **options).calibration
    assert (calibration.status, calibration.error) == ("extrapolated", None)
    assert calibration.profile_error == load_profile(PROFILE).profile.error


def test_each_kind_of_miss_is_reported():
    baseline = Row(BASELINE, Figures(752), Figures(752))
    assert not list(missed_targets([baseline, Row(NGRAM_3, HELD_OUT[NGRAM_3], HELD_OUT[NGRAM_3])]))
    wrong = Row(NGRAM_3, HELD_OUT[NGRAM_3], Figures(760, 0.61, 2800, (0.76, 0, 0.2)))
    assert list(missed_targets([baseline, wrong])) == [
        "n-gram 3: solved tasks an hour by 17.3%, against 15%",
        "n-gram 3: a bucket by 13.0%, against 12%",
        "n-gram 3: energy by 21.4%, against 20%",
        "the order of no speculation and n-gram 3",
    ]
