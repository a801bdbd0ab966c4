import asyncio
import io
import json
import os
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

import loadgen
from loadgen.core.run_folder import read_run
from loadgen.live import launcher
from loadgen.live.launcher import ServerLog
from loadgen.lossless.recording import read_recording
from loadgen.lossless.results import overview
from loadgen.study.findings import host_drift
from loadgen.study.results import ArmReport
from tests.lossless.planted import PlantedServer, record_directly
from tests.mock_vllm import MockVllm, Say
from tests.real_vllm import ROOT, free_port

MTP = "--spec-method mtp"


class Lab:
    def __init__(self, folder):
        self.file, self.out, self.notes = folder / "scenario.yaml", folder / "study", folder / "notes"
        self.port = free_port()
        self.fake = f"PYTHONPATH={ROOT} {sys.executable} -m tests.study.fake_vllm --notes notes --port {{port}}"

    def write(self, arms, server=(), **keys):
        server = {"start": self.fake, "port": self.port, "stop_timeout": 5, **dict(server)}
        workload = {"scripted": True, "tasks": "support_desk", "agents": 1, "limit": 1}
        scenario = {"server": server, "workload": workload, "plain_benchmark": False, "arms": arms, **keys}
        self.file.write_text(json.dumps(scenario))

    def run(self, arms, server=(), **keys):
        self.write(arms, server, **keys)
        study = loadgen.run_study(self.file, out=self.out)
        assert not self.survivors()
        return study

    def starts(self):
        return [json.loads(line) for line in self.notes.read_text().splitlines()] if self.notes.exists() else []

    def survivors(self):
        pids = {pid for start in self.starts() for pid in start["pids"]}
        return [p for p in psutil.process_iter(["status"]) if p.pid in pids and p.info["status"] != "zombie"]


@pytest.fixture
def lab(tmp_path, bare_machine):
    return Lab(tmp_path)


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_study_goes_on_past_failures_adds_its_control_and_saves_no_key(lab):
    arms = {
        "base": None,
        "refuses": "--trouble refuses",
        "dies": "--trouble dies",
        "mtp": MTP,
        "twin": f"{MTP} --trouble ignores-term",
    }
    plain = {"requests_per_stream": 1}
    study = lab.run(arms, {"stop_timeout": 1}, flags="--api-key hunter2-key", plain_benchmark=plain)

    assert {name: arm.kv_cache_tokens for name, arm in study.arms.items()} == {
        "base": 36253,
        "mtp": 19727,
        "control-mtp": 19521,
        "twin": 19727,
    }
    assert [start["num_gpu_blocks_override"] for start in lab.starts()] == [None] * 5 + [56]
    assert study.details["twin"].control == "control-mtp"
    assert study.details["refuses"].failure.endswith("From its log: ValueError: The KV cache is too small.")
    assert "CUDA out of memory" in study.details["dies"].failure
    assert list(study.comparisons) == ["mtp", "twin"] and study.failed
    assert all(rate > 0 for rate in study.details["base"].plain_tokens_per_s.values())
    assert list(study.details["base"].plain_tokens_per_s) == [1, 8]
    assert "non-default args" in (lab.out / "base/launch-1/server.log").read_text()
    assert not any("hunter2" in path.read_text() for path in lab.out.rglob("*") if path.is_file())


def test_a_control_of_the_wrong_size_is_started_again_and_one_that_stays_wrong_is_not_used(lab):
    study = lab.run({"base": None, "short": f"{MTP} --max-model-len 8000"}, flags="--attention-groups 2")
    blocks = [start["num_gpu_blocks_override"] for start in lab.starts()]
    assert blocks[:2] == [None, None] and blocks[2] != blocks[3] == 56
    assert study.arms["control-short"].kv_cache_tokens == 56 * 8000 // 46 <= study.arms["short"].kv_cache_tokens

    study = lab.run({"base": None, "mtp": MTP}, flags="--trouble ignores-blocks")
    assert "reported 36253" in study.details["control-mtp"].failure
    assert study.comparisons["mtp"].control is None


def test_launches_alternate_and_only_what_changed_is_run_again(lab):
    def lengths():
        return [start["max_model_len"] for start in lab.starts()]

    study = lab.run({"a": "--max-model-len 9001", "b": "--max-model-len 9002"}, launches=2)
    assert lengths() == [9001, 9002, 9002, 9001]
    assert study.comparisons["b"].launches == (2, 2)

    again = lab.run({"a": "--max_model_len=9001", "b": "--max-model-len 9003"})
    assert lengths()[4:] == [9003]
    assert again.details["a"].runs == ["a/launch-1/agents"]
    assert loadgen.read_summary(lab.out / "earlier/b/launch-1.1/agents").tasks == 1
    assert loadgen.compare(lab.out / "a", lab.out / "b").launches == (2, 1)


@pytest.mark.parametrize(("speed", "warned"), [(95, False), (80, True), (120, True), (None, False)])
def test_a_control_shows_a_host_whose_speed_varied(speed, warned):
    baseline = ArmReport(role="baseline", label="", plain_tokens_per_s={1: 100, 8: 600})
    control = ArmReport(role="control", label="", plain_tokens_per_s={1: speed, 8: 300})
    assert bool(host_drift(baseline, control)) == warned


def test_an_edited_start_script_is_run_again(lab):
    for remark in ("first", "first", "second"):
        (lab.file.parent / "serve.sh").write_text(f'# {remark}\n{lab.fake.replace("{port}", str(lab.port))} "$@"')
        lab.run({"only": None}, {"start": "sh serve.sh"})
    assert len(lab.starts()) == 2


def test_an_arm_has_its_own_start_command_and_variables(lab):
    arms = {
        "old": {"start": f"{lab.fake} --as-version 0.31.0"},
        "new": {"start": f"{lab.fake} --as-version 0.32.0"},
        "tuned": {"start": f"{lab.fake} --as-version 0.31.0", "flags": "VLLM_SETTING=1"},
        "wrapped": {"start": f"VLLM_SETTING=2 {lab.fake} --as-version 0.32.0 --api-key hunter2-key"},
    }
    study = lab.run(arms, {"start": "false"}, connection={"headers": {"Authorization": "Bearer hunter2-key"}})
    assert not any("hunter2" in path.read_text() for path in lab.out.rglob("*") if path.is_file())
    assert [start["setting"] for start in lab.starts()] == [None, None, "1", "2"]
    assert {name: [each.name for each in its.differences] for name, its in study.comparisons.items()} == {
        "new": ["vLLM version"],
        "tuned": ["VLLM_SETTING"],
        "wrapped": ["VLLM_SETTING", "vLLM version", "start command"],
    }


def test_another_variable_for_vllm_is_run_again(lab, monkeypatch):
    for setting in "112":
        monkeypatch.setenv("VLLM_SETTING", setting)
        lab.run({"only": None})
    assert [start["setting"] for start in lab.starts()] == ["1", "2"]


def test_a_scenario_can_skip_the_warm_up(lab):
    with MockVllm() as server:
        lab.run({"only": {"url": server.url}}, workload={"plain": True, "limit": 1, "warm_up": False})
    assert read_run(lab.out / "only/launch-1/agents").info.settings["warm_up"] is False


def test_a_dead_engine_behind_a_living_front_end_is_reported_with_its_cause(lab, monkeypatch):
    monkeypatch.setattr(launcher, "LAST_WORDS_S", 1)
    failure = lab.run({"only": "--trouble engine-dies"}).details["only"].failure
    assert failure.endswith("Its /health fails. From its log: torch.OutOfMemoryError: CUDA out of memory.")


@pytest.mark.parametrize("flags", ["--host 192.0.2.1", "--uds vllm.sock", "--ssl-certfile cert.pem"])
def test_a_server_that_would_never_answer_is_not_started(lab, flags):
    with pytest.raises(loadgen.InputError, match=flags.split()[0]):
        lab.run({"only": flags})
    assert not lab.starts()


def test_a_detached_server_is_ended_by_its_stop_command(lab):
    stop = "kill $(grep -o '[0-9]*, [0-9]*]' notes | tr -d ',]')"
    study = lab.run({"only": None}, {"start": f"setsid -f env {lab.fake} {{flags}}", "stop": stop})
    assert study.arms["only"].tasks == 1


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_server_outlives_the_study(lab, ending):
    lab.write({"first": None, "second": "--trouble hangs"})
    command = [sys.executable, "-m", "loadgen", "study", lab.file, "--out", lab.out, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as study:
        log = lab.out / "second/launch-1/server.log"
        until(lambda: study.poll() is not None or (log.exists() and "hanging" in log.read_text()))
        os.kill(study.pid, ending)
        printed = study.stdout.read()
    if ending == signal.SIGKILL:
        until(lambda: not lab.survivors())
    else:
        assert not lab.survivors() and study.returncode == 130
        assert list(json.loads(printed)["arms"]) == ["first"]
    assert list(loadgen.read_study(lab.out).arms) == ["first"]
    assert loadgen.read_study(lab.out).status == "interrupted"
    second = loadgen.read_study(lab.out).details["second"]
    assert (second.interrupted, second.failure) == (True, "It was interrupted.")


def test_a_taken_port_stops_the_study_before_anything_starts(lab):
    with socket.create_server(("127.0.0.1", lab.port)), pytest.raises(loadgen.ServerError, match="already listens"):
        lab.run({"only": None})
    assert not lab.starts() and not lab.out.exists()


@pytest.mark.parametrize(
    ("server", "cause"),
    [
        ({"start": "no-such-vllm serve"}, "not found"),
        ({"start": "sleep 60 #", "start_timeout": 0.3}, "start_timeout"),
        ({"start": "exit 137"}, "ran out of memory"),
    ],
)
def test_a_command_that_serves_nothing_is_reported(lab, server, cause):
    assert cause in lab.run({"only": None}, server).details["only"].failure


@pytest.mark.parametrize(("afterwards", "warned"), [([0, 9], False), ([5, 0], True)])
def test_it_waits_for_the_memory_of_the_cards_that_the_server_used(lab, monkeypatch, afterwards, warned):
    readings = iter([[0, 0], [20, 0]])
    monkeypatch.setattr(launcher, "used_gpu_memory", lambda: [gib * 2**30 for gib in next(readings, afterwards)])
    study = lab.run({"only": None}, {"stop_timeout": 0.5})
    assert any("memory did not come back" in warning for warning in study.warnings) == warned


def test_servers_that_are_already_up_are_measured_and_left_alone(lab):
    with MockVllm(block_size=32) as large, MockVllm(block_size=16) as small:
        study = lab.run({"large": {"url": large.url}, "small": {"url": small.url}})
    assert [arm.kv_cache_tokens for arm in study.arms.values()] == [32000, 16000]
    assert study.details["small"].command is None and not lab.starts()
    assert any("small has no control: large was already up" in warning for warning in study.warnings)


@pytest.mark.parametrize(("fault", "verdict"), [(None, "faster"), ("wrong_state", "inconclusive")])
def test_changed_answers_override_a_speed_win(lab, command, monkeypatch, fault, verdict):
    async def slowly(body):
        await asyncio.sleep(0.1)
        return Say()

    def record(endpoint, folder, *, observer, limit, seed, prompts):
        is_fast = endpoint.url == fast.url
        record_directly(PlantedServer(fault if is_fast else None, speculating=is_fast), folder, limit)
        return overview(read_recording(folder))

    monkeypatch.setattr("loadgen.study.benches.record_lossless", record)
    with MockVllm(script=slowly) as slow, MockVllm() as fast:
        arms = {"slow": {"url": slow.url}, "fast": {"url": fast.url}}
        lab.write(arms, lossless={"limit": 40}, workload={"plain": True, "agents": 1, "limit": 12})
        ended = command("study", lab.file, "--out", lab.out)

    comparison = loadgen.read_study(lab.out).comparisons["fast"]
    assert comparison.interval[0] > 0 and comparison.verdict == verdict
    assert (comparison.answers == "not_equivalent") == bool(fault) == (ended.status == 1)
    for view in (ended.out, (lab.out / "report.html").read_text()):
        assert ("changes the answers" in view) == bool(fault)
    assert (lab.out / "slow/launch-1/lossless-floor").exists()


def test_an_arm_whose_answers_were_not_recorded_is_run_again(lab, monkeypatch):
    def refuse(*_, **__):
        raise loadgen.ServerError("No logprobs today.")

    monkeypatch.setattr("loadgen.study.benches.record_lossless", refuse)
    with MockVllm() as server:
        for _ in range(2):
            study = lab.run({"only": {"url": server.url}}, lossless=True)
    assert any("No logprobs today." in warning for warning in study.warnings)
    assert (lab.out / "earlier/only/launch-1.1").exists()


def test_the_plain_benchmark_is_sent_no_tool_choice(lab):
    requests = {"extra_body": {"tool_choice": "none", "top_k": 5}}
    with MockVllm() as server:
        lab.run({"only": {"url": server.url}}, requests=requests, plain_benchmark={"streams": 1})
    sent = {("tools" in body, "tool_choice" in body, body["top_k"]) for body in server.steps}
    assert sent == {(True, True, 5), (False, False, 5)}


def test_an_arm_for_another_release_than_its_server_fails_and_its_like_is_not_started(lab):
    upgrade = {"vllm_version": "0.36"}
    study = lab.run({"today": None, "upgrade": upgrade, "mtp": upgrade | {"flags": MTP}}, vllm_version="0.32")
    assert list(study.arms) == ["today"] and len(lab.starts()) == 1
    assert "It is for vLLM 0.36, and its server is 0.32." in study.details["mtp"].failure


def test_a_scenario_for_one_release_is_measured_on_any_and_says_which(lab):
    study = lab.run({"base": "--as-version 0.40.0"}, vllm_version="0.36")
    assert study.arms["base"].vllm_version == "0.40"
    assert "The scenario is for vLLM 0.36, and was measured on 0.40." in study.warnings


@pytest.mark.parametrize(("version", "measured"), [("0.32.0", True), ("0.36.0", False)])
def test_an_older_scenarios_blocks_are_not_counted_on_a_server_whose_blocks_differ(lab, version, measured):
    study = lab.run({"base": f"--as-version {version} --num-gpu-blocks-override 80"})
    assert ("base" in study.arms, "counts blocks" in str(study.details["base"].failure)) == (measured, not measured)


@pytest.mark.parametrize(
    ("report", "cause"),
    [
        (
            "disable_eagle_block_drop\n  Unexpected keyword argument [type=unexpected_keyword_argument, input_value=1]",
            "disable_eagle_block_drop in SpeculativeConfig: Unexpected keyword argument",
        ),
        ("  Value error, no drafts here [type=value_error, input_value=ArgsKwargs(())]", "Value error, no drafts here"),
    ],
)
def test_a_refused_config_is_told_by_its_cause_and_not_by_pydantics_link(tmp_path, report, cause):
    head = "pydantic_core._pydantic_core.ValidationError: 1 validation error for SpeculativeConfig"
    lines = [head, *report.splitlines(), "    For further information visit https://errors.pydantic.dev/2.14/v/x"]
    log = ServerLog(io.StringIO("".join(f"(APIServer pid=6) {line}\n" for line in lines)), tmp_path / "log", ())
    log.finish()
    assert log.cause() == cause
