import json

import pytest

import loadgen
from loadgen.core.records import ServerInfo
from loadgen.core.vllm.kv_pool import KvPool
from loadgen.study.scenario.shipped import shipped_scenarios

SMALL = {
    "model": "qwen3.5-27b-int4",
    "card": "h100-sxm",
    "flags": "--max-model-len 16384 --max-num-seqs 16 --mamba-ssm-cache-dtype bfloat16 --num-gpu-blocks-override 104",
    "workload": {"trace": "tasks.jsonl", "agents": 1},
    "plain_benchmark": False,
}


@pytest.fixture
def scenario(tmp_path):
    task = {"family": 0, "prefix_tokens": 900, "steps": [{"new_tokens": 700, "output_tokens": 60}] * 4}
    (tmp_path / "tasks.jsonl").write_text((json.dumps(task) + "\n") * 8)

    def write(arms, **keys):
        (tmp_path / "small.yaml").write_text(json.dumps(SMALL | {"arms": arms} | keys))
        return tmp_path / "small.yaml"

    return write


@pytest.mark.parametrize(("tokens", "context", "blocks"), [(19727, 16384, 56), (27405, 16384, 78), (11936, 8192, 39)])
def test_a_controls_blocks_follow_from_what_the_baseline_reported(tokens, context, blocks):
    baseline = ServerInfo(blocks=104, block_size=400, max_model_len=16384, kv_cache_tokens=36253)
    assert KvPool.reported_by(baseline).at_context(context).most_blocks_within(tokens) == blocks


def test_each_engine_of_a_data_parallel_server_gets_its_share():
    baseline = ServerInfo(blocks=208, block_size=400, max_model_len=16384, kv_cache_tokens=2 * 36253, engines=2)
    assert KvPool.reported_by(baseline).most_blocks_within(2 * 19727) == 56


def test_a_hybrids_control_has_no_more_sequences_than_blocks(scenario, tmp_path):
    arms = {"base": "--max-num-seqs 100", "mtp": "--spec-method mtp --spec-tokens 1 --num-gpu-blocks-override 59"}
    study = loadgen.run_study(scenario(arms), simulate=True, out=tmp_path / "study")
    assert study.arms["control-mtp"].kv_cache_tokens == 19521
    assert "--max-num-seqs 56" in study.details["control-mtp"].command
    assert not any("--acceptance" in warning for warning in study.warnings)


def test_a_dry_run_names_flags_that_would_waste_a_start(scenario, command):
    path = scenario({"a": "--max-num-seq-s 4 --download-dir ~/models"}, workload={"limit": 1, "agents": 1})
    said = " ".join(command("study", path, "--dry-run", "--json").json["warnings"])
    for text in ("Did you mean --max-num-seqs?", "not expanded", "--enable-auto-tool-choice", "reuse buckets"):
        assert text in said


def test_another_card_does_not_silently_keep_the_scenarios_kv_sizes(scenario, tmp_path):
    path = scenario({"a": {"simulation": {"flags": "--num-gpu-blocks-override 90"}}})
    for card in (None, "h200-sxm"):
        study = loadgen.run_study(path, simulate=True, card=card, out=tmp_path / "study")
        assert any("fix the KV sizes" in warning for warning in study.warnings) == bool(card)


def test_a_scenarios_solve_rate_is_not_assumed_of_another_trace(scenario, tmp_path):
    path = scenario({"a": None}, simulation={"solve_rate": 0.5})
    for trace, solved in ((None, 4), (tmp_path / "tasks.jsonl", None)):
        assert loadgen.run_study(path, simulate=True, trace=trace, out=tmp_path / "study").arms["a"].solved == solved


def test_the_published_study_with_its_controls_and_reports(command, tmp_path):
    ended = command("study", "rtx4090-mtp", "--simulate", "--limit", 24, "--json")

    assert ended.status == 0
    assert {name: arm["kv_cache_tokens"] for name, arm in ended.json["arms"].items()} == {
        "baseline": 36253,
        "mtp-1": 19727,
        "control-mtp-1": 19521,
        "mtp-3": 11936,
        "control-mtp-3": 11832,
        "ngram-3": 27405,
        "control-ngram-3": 27190,
        "mtp-1-keep": 19727,
    }
    assert all((arm["source"], arm["solved_basis"]) == ("simulated", "assumed") for arm in ended.json["arms"].values())
    assert list(ended.json["comparisons"]) == ["mtp-1", "mtp-3", "ngram-3", "mtp-1-keep"]
    shallow, deep = (ended.json["comparisons"][name] for name in ("mtp-1", "mtp-3"))
    assert shallow["change"] < 0 < shallow["plain_change"]
    assert deep["verdict"] == "slower" and 0 < deep["memory_share"] <= 1
    assert any("--limit keeps the first 24 tasks" in warning for warning in ended.json["warnings"])
    folder = tmp_path / "runs" / "rtx4090-mtp-simulated"
    assert json.loads((folder / "study.json").read_text()) == ended.json
    assert all((folder / name).stat().st_size for name in ("report.html", "report.md", "report.csv"))
    assert "Leave MTP 3 off" in command("report", folder).out


@pytest.mark.parametrize("name", sorted(set(shipped_scenarios()) - {"rtx4090-mtp"}))
def test_every_arm_of_a_shipped_scenario_starts(name, tmp_path):
    study = loadgen.run_study(name, simulate=True, limit=2, out=tmp_path)
    assert not study.failed and study.comparisons


def test_the_reverse_control_has_the_baselines_size(scenario, tmp_path):
    file = scenario({"base": None, "mtp": "--spec-method mtp --spec-tokens 1 --num-gpu-blocks-override 59"})
    study = loadgen.run_study(file, simulate=True, reverse_controls=True, out=tmp_path / "out")
    reverse = study.arms["reverse-control-mtp"]
    assert reverse.kv_cache_tokens == 108 * 16384 // 49 and reverse.acceptance_rate
    assert study.comparisons["mtp"].reverse_control == pytest.approx(reverse.tasks_per_hour)


def test_at_the_turning_acceptance_the_arms_tie(scenario, tmp_path):
    def comparison(acceptance):
        mtp = {"flags": "--spec-method mtp --spec-tokens 1", "simulation": {"acceptance": acceptance}}
        file = scenario({"base": None, "mtp": mtp}, controls=False)
        return loadgen.run_study(file, simulate=True, out=tmp_path / "out").comparisons["mtp"]

    hopeful = comparison(0.95)
    assert hopeful.change > 0.1 and 0 < hopeful.turning_acceptance < 0.9
    assert comparison(hopeful.turning_acceptance).change == pytest.approx(0, abs=0.03)


def test_an_edited_trace_is_a_changed_setting(scenario, tmp_path):
    def run():
        return loadgen.run_study(scenario({"only": None}), simulate=True, out=tmp_path / "out").arms["only"].tasks

    assert run() == run() == 8 and not (tmp_path / "out/earlier").exists()
    (tmp_path / "tasks.jsonl").write_text((tmp_path / "tasks.jsonl").read_text() * 2)
    assert run() == 16


def test_an_arm_that_would_not_start_is_reported_and_the_rest_go_on(scenario, command):
    ended = command(
        "study", scenario({"base": None, "tiny": "--num-gpu-blocks-override 20", "eager": "-O0"}), "--simulate"
    )
    assert ended.status == 1
    assert "tiny has no result. vLLM would not start" in ended.out and "eager" in ended.out


def test_a_folder_with_other_things_in_it_is_refused(scenario, tmp_path):
    with pytest.raises(loadgen.InputError, match="neither empty nor a study's folder"):
        loadgen.run_study(scenario({"only": None}), simulate=True, out=tmp_path)


def test_a_dry_run_starts_nothing_and_shows_no_key(scenario, command, tmp_path):
    arms = {"base": None, "mtp": "--spec-method mtp --spec-tokens 1 --num-gpu-blocks-override 59"}
    server = {"start": "touch started; HF_TOKEN=hf_secret vllm serve {model} {flags}", "stop": "docker stop x"}
    ended = command("study", scenario(arms, server=server), "--dry-run")

    assert ended.status == 0 and "hf_secret" not in ended.out + ended.err
    assert ended.out.count("docker stop x") == 3 and "--num-gpu-blocks-override 56" in ended.out
    assert "In all about 10 minutes" in ended.out
    assert "vLLM cannot load" in ended.err
    assert not (tmp_path / "started").exists() and not (tmp_path / "runs").exists()


def test_a_preset_is_not_given_to_vllm(command):
    ended = command("study", "rtx4090-mtp")
    assert ended.status == 2 and "--model" in ended.err
