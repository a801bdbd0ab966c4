import json

import pytest

from loadgen import Load, Sampling
from loadgen.live.http.dialect import Dialect
from loadgen.study.scenario import Overrides, load_scenario
from loadgen.workload.sources import make_workload
from tests.mock_vllm import Say


def write_log(folder, output_tokens=20, **limits):
    request = {"model": "m", "messages": [{"role": "user", "content": "Tell a story."}], **limits}
    reply = {"choices": [{"message": {"role": "assistant", "content": "Once."}}]}
    reply["usage"] = {"prompt_tokens": 12, "completion_tokens": output_tokens}
    (path := folder / "log.jsonl").write_text(json.dumps({"request": request, "response": reply}) + "\n")
    return path


@pytest.mark.parametrize(
    ("logged", "given", "expected"),
    [
        ({"max_tokens": 32_000}, None, 32_000),
        ({"max_completion_tokens": 50}, None, 50),
        ({"output_tokens": 3000}, None, 6000),
        ({}, None, 1024),
        ({"max_tokens": 32_000}, 70, 70),
    ],
)
def test_a_reply_has_the_logs_own_limit(tmp_path, logged, given, expected):
    request = make_workload(Load(trace=write_log(tmp_path, **logged), natural=True)).open(0).begin()
    assert Dialect(model="m", sampling=Sampling(max_tokens=given)).body(request)["max_tokens"] == expected


def test_replies_that_were_cut_are_said(server, measure, tmp_path):
    server.script = lambda body: Say(finish_reason="length", tokens=body["max_tokens"])
    summary = measure(trace=write_log(tmp_path, max_tokens=2), natural=True)
    assert any("1 of 1 replies were cut at their limit, after at most 2 tokens" in text for text in summary.warnings)


@pytest.mark.parametrize(
    ("flags", "natural", "simulated", "expected"),
    [
        ("--spec-method mtp", None, False, True),
        ("--spec-method mtp", False, False, False),
        ("--spec-method mtp", None, True, False),
        ("--max-num-seqs 8", None, False, False),
        ("--max-num-seqs 8", True, False, True),
    ],
)
def test_a_study_lets_the_model_answer_where_an_arm_drafts(tmp_path, flags, natural, simulated, expected):
    (path := tmp_path / "s.yaml").write_text(f"model: qwen3-8b\ncard: l40s\narms:\n  base:\n  other: {flags}\n")
    scenario = load_scenario(path, simulated, Overrides(trace=write_log(tmp_path), natural=natural))
    assert [arm.load.natural for arm in scenario.arms] == [expected] * 2
