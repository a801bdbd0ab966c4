"""What release 0.2.0 stored must open whole. The files in 0.2.0/ are never written again.

`printed/` holds what that release's commands gave for them with `--json`.
"""

import json
import shutil
from pathlib import Path

import pytest

import loadgen
from loadgen.core.warnings import Kind
from tests.released.test_format_1 import PROSE, lost

KEPT = Path(__file__).with_name("0.2.0")


@pytest.fixture(autouse=True)
def kept_files(bare_machine, tmp_path):
    shutil.copytree(KEPT, tmp_path, dirs_exist_ok=True)


def stored(name):
    return json.loads((KEPT / name).read_bytes())


def test_a_run_gives_the_summary_that_it_gave(command):
    now = command("report", "run", "--json").json
    assert not list(lost(stored("printed/run.json"), now, unless=PROSE))
    assert now["vllm_version"] == "0.32"


@pytest.mark.parametrize("kind", ["study", "plan"])
def test_a_study_and_a_plan_keep_every_value(command, kind):
    assert not list(lost(stored(f"{kind}/{kind}.json"), command("report", kind, "--json").json))
    assert "vLLM 0.32" in command("report", kind, "--html", "page.html").out


def test_the_warnings_of_a_study_keep_their_words():
    then = {name: arm["warnings"] for name, arm in stored("study/study.json")["arms"].items()}
    now = {name: arm.warnings for name, arm in loadgen.read_study("study").arms.items()}
    assert now == then
    assert {warning.kind for warnings in now.values() for warning in warnings} == {Kind.UNKNOWN}


def test_a_scenario_starts_the_servers_that_it_started(command):
    now = command("study", "scenario.yaml", "--model", "org/m", "--dry-run", "--out", "new", "--json").json
    assert not list(lost(stored("printed/scenario.json"), now, unless=PROSE | {"seconds"}))


def test_a_replay_of_its_run_keeps_the_release_and_the_reuse(command):
    now, then = command("simulate", "--like", "run", "--json").json, stored("printed/run.json")
    assert (now["vllm_version"], now["cached_tokens"]) == ("0.32", then["cached_tokens"])


def test_its_scenario_gives_the_caches_that_it_gave(command):
    now = command("study", "scenario.yaml", "--simulate", "--vllm-version", "0.32", "--out", "new", "--json").json
    for name, arm in stored("study/study.json")["arms"].items():
        assert now["arms"][name]["kv_cache_tokens"] == arm["kv_cache_tokens"]


def test_a_plan_warns_that_its_profile_never_saw_the_model(command):
    asked = "--model qwen3-8b --profile profile.json --limit 10 --agents 2 --speculation none --out new"
    assert "The profile never saw" in command("plan", *asked.split()).err


def test_a_profile_of_format_2_predicts_what_it_did_within_a_tenth(command):
    load = "--model qwen3.5-27b-int4 --profile profile.json --scripted --limit 8 --seeds 1 --vllm-version 0.32"
    flags = "--max-model-len 8192 --max-num-seqs 16 --mamba-ssm-cache-dtype bfloat16 --num-gpu-blocks-override 104"
    now, then = command("simulate", *load.split(), "--json", "--", *flags.split()).json, stored("printed/profile.json")
    assert {name: now[name] for name in then} == pytest.approx(then, rel=0.1)
