"""What release 0.1.0 stored must open whole. The files in format-1/ are never written again.

`printed/` holds what that release's commands gave for them with `--json`.
"""

import json
import shutil
from pathlib import Path

import pytest

from loadgen.study.folder import read_launch

KEPT = Path(__file__).with_name("format-1")
PROSE = {"warnings", "sentence", "summary", "doubts"}  # a later release may word these better
PROFILED_SERVER = (
    "--max-model-len 16384 --max-num-seqs 16 --max-num-batched-tokens 2048 --mamba-ssm-cache-dtype bfloat16 "
    "--num-gpu-blocks-override 104 --compilation-config "
    '{"mode":0,"cudagraph_mode":"FULL_AND_PIECEWISE","cudagraph_capture_sizes":[1,2,4,8,16,64,128,256,416,512,832,1248]}'
)


@pytest.fixture(autouse=True)
def kept_files(bare_machine, tmp_path):
    shutil.copytree(KEPT, tmp_path, dirs_exist_ok=True)


def lost(then, now, place="", unless=frozenset()):
    """Where `now` lacks a value of `then`, or has another. It may have more keys."""
    if isinstance(then, dict) and isinstance(now, dict):
        for key in then.keys() - unless:
            yield from lost(then[key], now.get(key, "absent"), f"{place}.{key}", unless)
    elif isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        for index, pair in enumerate(zip(then, now, strict=True)):
            yield from lost(*pair, f"{place}[{index}]", unless)
    elif now != (pytest.approx(then) if isinstance(then, float) else then):
        yield f"{place}: {then!r} became {now!r}"


def stored(name):
    return json.loads((KEPT / name).read_bytes())


def test_a_run_gives_the_summary_that_it_gave(command):
    assert not list(lost(stored("printed/run.json"), command("report", "run", "--json").json, unless=PROSE))


@pytest.mark.parametrize("kind", ["study", "plan"])
def test_a_study_and_a_plan_keep_every_value(command, kind):
    assert not list(lost(stored(f"{kind}/{kind}.json"), command("report", kind, "--json").json))


@pytest.mark.parametrize(("folder", "figure"), [("run", "11,795"), ("study", "MTP 1"), ("plan", "888")])
def test_each_folder_shows_in_the_terminal_and_as_a_page(command, folder, figure):
    assert figure in command("report", folder, "--html", "page.html", "--csv", "table.csv").out
    assert figure in Path("page.html").read_text(encoding="utf-8")


def test_each_launch_of_a_study_opens():
    launches = sorted(Path("study").glob("*/launch-*"))
    assert launches and [read_launch(launch).format for launch in launches] == [1] * len(launches)


def test_the_arms_of_a_study_compare_as_they_did(command):
    now = command("compare", "study/baseline", "study/mtp-1", "--json").json
    assert now["change"] == pytest.approx(stored("study/study.json")["comparisons"]["mtp-1"]["change"])


def test_a_scenario_starts_the_servers_that_it_started(command):
    now = command("study", "scenario.yaml", "--dry-run", "--out", "new", "--json").json
    assert not list(lost(stored("printed/scenario.json"), now, unless=PROSE | {"seconds"}))


def test_a_profile_predicts_what_it_did_within_a_tenth(command):
    load = ("--model", "qwen3.5-27b-int4", "--scripted", "--limit", 8, "--seeds", 1, "--vllm-version", "0.32")
    now = command("simulate", "--profile", "profile.json", *load, "--json", "--", *PROFILED_SERVER.split()).json
    assert (now["tasks_per_hour"], now["joules_per_task"]) == pytest.approx((1338.3, 1005.8), rel=0.1)


def test_a_lossless_recording_gives_the_verdict_that_it_gave(command):
    now = command("lossless", "compare", "lossless", "lossless", "--json").json
    assert not list(lost(stored("printed/lossless.json"), now, unless=PROSE))
