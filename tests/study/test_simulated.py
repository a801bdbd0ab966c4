import json
import re

import pytest

import loadgen
from loadgen.core.records import ServerInfo
from loadgen.core.vllm.kv_pool import KvPool
from loadgen.study.checks import why_unservable
from loadgen.study.scenario import load_scenario
from loadgen.study.scenario_file import shipped_scenarios

SMALL = {
    "model": "qwen3.5-27b-int4",
    "card": "h100-sxm",
    "vllm_version": "0.32",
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


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"arms": {"a": None, "b": "--num-gpu-block-override 30"}}, "Did you mean --num-gpu-blocks-override?"),
        ({"arms": {"a": "--download-dir ~/models"}}, "not expanded"),
        ({"workload": {"limit": 1}}, "graded tasks need --enable-auto-tool-choice"),
        ({"replicas": 2}, "one real server at a time, not 2 replicas"),
        ({"flags": "VLLM_X=1", "server": {"start": "docker run image {model}"}}, "Add `--env VLLM_X`"),
    ],
)
def test_what_would_waste_a_start_is_refused_at_once(scenario, command, tmp_path, keys, words):
    path = scenario(**{"arms": {"a": None}, "model": "org/m", "simulation": {"model": SMALL["model"]}} | keys)
    ended = command("study", path)
    assert ended.status == 2 and words in ended.err and not (tmp_path / "runs").exists()
    assert words in command("study", path, "--dry-run", "--json").json["warnings"][0]


@pytest.mark.parametrize(
    "flag", ["--disable-log-requests", "--swap-space 4", "--of-a-later-version", "--max-num-seqz 4"]
)
def test_another_versions_flag_is_passed_on(scenario, flag):
    path = scenario({"a": flag}, model="org/m", server={"other_flags": "--max-num-seqz"})
    loaded = load_scenario(path, simulated=False)
    assert why_unservable(loaded, loaded.arms[0]) is None
    assert loaded.commands.shown(loaded.arms[0].flags).endswith(flag)


def test_the_scenarios_simulated_kv_sizes_hold_only_on_its_own_card(scenario, tmp_path):
    path = scenario(
        {"a": {"simulation": {"flags": "--num-gpu-blocks-override 90"}}}, flags=SMALL["flags"].split(" --num")[0]
    )
    for card, fixed in ((None, True), ("h100-sxm", True), ("h200-sxm", False)):
        study = loadgen.run_study(path, simulate=True, card=card, out=tmp_path / "study")
        assert (study.arms["a"].kv_cache_tokens == 90 * 16384 // 47) == fixed


def test_nine_arms_end_in_one_ranking_and_one_recommendation(scenario, command, tmp_path):
    drafts = {
        f"mtp-{n}": {
            "flags": f"--spec-method mtp --spec-tokens {n}",
            "simulation": {"acceptance": [0.95, 0.9, 0.86][:n]},
        }
        for n in (1, 2, 3)
    }
    others = {"eager": "--enforce-eager", "fp8": "--kv-cache-dtype fp8", "same": "--enable-prefix-caching"}
    arms = {"base": None, **drafts, **others, "seqs": "--max-num-seqs 8", "batch": "--max-num-batched-tokens 512"}
    long_replies = {"family": 0, "prefix_tokens": 100, "steps": [{"new_tokens": 50, "output_tokens": 400}] * 2}
    (tmp_path / "tasks.jsonl").write_text((json.dumps(long_replies) + "\n") * 6)
    ended = command("study", scenario(arms, controls=False), "--simulate", "--out", "out")

    study = json.loads((tmp_path / "out/study.json").read_text())
    by_rate = sorted(arms, key=lambda name: -study["arms"][name]["tasks_per_hour"])
    assert [rank["arm"] for rank in study["ranking"]] == by_rate and by_rate[0] == "mtp-3"
    assert study["recommendation"]["flags"] == ["--spec-method", "mtp", "--spec-tokens", "3"]
    assert study["recommendation"]["command"].endswith("104 --spec-method mtp --spec-tokens 3")
    assert len(study["warnings"]) <= 3
    for view in (ended.out, *((tmp_path / "out" / name).read_text() for name in ("report.md", "report.html"))):
        said = " ".join(re.sub(r"</?code>|[`\\]", "", view).split())
        assert said.count("Use mtp-") == 1 and "Use mtp-3, with --spec-method mtp --spec-tokens 3 (simulated)" in said
        assert "−0.0%" not in said and 'class="waterfall"' not in said


def test_arms_that_set_their_own_agents_ask_for_loads_to_be_compared(scenario, tmp_path):
    study = loadgen.run_study(
        scenario({"one": {"agents": 1}, "two": {"agents": 2}}), simulate=True, out=tmp_path / "out"
    )
    assert (study.comparisons["two"].verdict, study.recommendation.arm) == ("faster", "two")
    assert study.details["two"].choices == ["2 agents"]


def test_the_gate_fails_a_study(scenario, command):
    path = scenario({"base": None, "in-turn": "--max-num-seqs 1"}, workload={"trace": "tasks.jsonl", "agents": 4})
    assert [command("study", path, "--simulate", *limit).status for limit in ([], ["--max-loss", 0.9])] == [0, 0]
    ended = command("study", path, "--simulate", "--max-loss", 0.05)
    assert ended.status == 1 and "Failed --max-loss 5% (simulated): in-turn" in ended.out
    assert loadgen.run_study(path, simulate=True, max_loss=0.05).failed


def test_the_simulator_does_not_judge_another_start_command(scenario, tmp_path):
    path = scenario({"old": None, "new": {"start": "/opt/new/bin/vllm serve {model} --port {port}"}})
    study = loadgen.run_study(path, simulate=True, max_loss=0.05, out=tmp_path / "out")
    assert study.failed and study.recommendation is None
    assert "its own start command" in study.comparisons["new"].why_no_interval


def test_replicas_and_routing_by_scenario_arm_and_option(scenario, command):
    arms = {"sticky": None, "spread": {"routing": "round-robin"}, "alone": {"replicas": 1}}
    path = scenario(arms, workload={"trace": "tasks.jsonl", "agents": 3}, replicas=4)
    study = command("study", path, "--simulate", "--replicas", 2, "--json").json
    assert {name: arm["replicas"] for name, arm in study["arms"].items()} == {"sticky": 2, "spread": 2, "alone": 1}
    assert study["arms"]["spread"]["cached_fraction"] < study["arms"]["sticky"]["cached_fraction"]
    assert [each["name"] for each in study["comparisons"]["spread"]["differences"]] == ["routing"]


def test_a_scenarios_solve_rate_is_not_assumed_of_another_trace(scenario, tmp_path):
    path = scenario({"a": None}, simulation={"solve_rate": 0.5})
    for trace, solved in ((None, 4), (tmp_path / "tasks.jsonl", None)):
        assert loadgen.run_study(path, simulate=True, trace=trace, out=tmp_path / "study").arms["a"].solved == solved


def test_the_published_study_with_its_controls_and_reports(command, tmp_path):
    ended = command("study", "rtx4090-mtp", "--simulate", "--limit", 24, "--json")

    assert ended.status == 0
    sizes = {name: arm["kv_cache_tokens"] for name, arm in ended.json["arms"].items()}
    assert {name: size for name, size in sizes.items() if not name.endswith("-0.36")} == {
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
    later = ["mtp-1-0.36", "mtp-3-0.36", "ngram-3-0.36"]
    assert list(ended.json["comparisons"]) == ["mtp-1", "mtp-3", "ngram-3", "mtp-1-keep", *later]
    assert sizes["mtp-1-0.36"] > sizes["mtp-1"] and ended.json["comparisons"]["mtp-1-0.36"]["change"] > 0
    assert not any("its one acceptance" in warning for warning in ended.json["warnings"])
    shallow, deep = (ended.json["comparisons"][name] for name in ("mtp-1", "mtp-3"))
    assert shallow["change"] < 0 < shallow["plain_change"]
    assert deep["verdict"] == "slower" and 0 < deep["memory_share"] <= 1
    assert any("--limit keeps the first 24 tasks" in warning for warning in ended.json["warnings"])
    folder = tmp_path / "runs" / "rtx4090-mtp-simulated"
    assert json.loads((folder / "study.json").read_text()) == ended.json
    assert all((folder / name).stat().st_size for name in ("report.html", "report.md", "report.csv"))
    said = command("report", folder)
    assert "vLLM 0.32 and 0.36" in said.out and "would lose at any acceptance" in " ".join(said.out.split())
    for view in (said.out + said.err, *((folder / name).read_text() for name in ("report.html", "report.md"))):
        assert "fitted" in view and not re.search("calibrated|held.out", view)
    assert [each["name"] for each in shallow["differences"]] == ["--speculative-config"]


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
    minutes = int(re.search(r"In all about (\d+) minutes", ended.out)[1])
    assert 3 * 3 < minutes <= 3 * 4  # three assumed starts, and loads of under a minute
    assert "vLLM cannot load" in ended.err
    assert not (tmp_path / "started").exists() and not (tmp_path / "runs").exists()


def test_a_preset_is_not_given_to_vllm(command):
    ended = command("study", "rtx4090-mtp")
    assert ended.status == 2 and "--model" in ended.err
