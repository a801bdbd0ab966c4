"""A plan is sized from the whole log."""

import json

import pytest

from loadgen import Goals
from loadgen.core.warnings import Kind, of_kind
from tests.planning.conftest import said


@pytest.fixture
def sized(small_plan, tmp_path):
    def sized(rows, *, agents=(2,), name="log.jsonl", **goals):
        (trace := tmp_path / name).write_text("".join(f"{row}\n" for row in rows))
        sweep = {"agents": agents, "speculation": ["none"]}
        return small_plan("qwen3-8b", cards=["h100-sxm"], load={"trace": trace}, sweep=sweep, goals=Goals(**goals))

    return sized


def chat(name, *, system=300, pause_s=3, **keys):
    messages, prompt = [{"role": "system", "content": "rule " * system}], system
    for step in range(4):
        messages, prompt = [*messages, {"role": "user", "content": f"{name}-{step} " * 20}], prompt + 80
        reply = {"role": "assistant", "content": f"done {name} {step}"}
        response = {"choices": [{"message": reply}], "usage": {"prompt_tokens": prompt, "completion_tokens": 30}}
        request = {"model": "m", "messages": messages, **keys}
        yield json.dumps(
            {"timestamp": 1772442000 + step * pause_s, "latency_s": 1, "request": request, "response": response}
        )
        messages, prompt = [*messages, reply], prompt + 30


def requests(lengths):
    return ["TIMESTAMP,ContextTokens,GeneratedTokens", *(f"2026-03-02T09:00:00,{each},10" for each in lengths)]


def test_a_long_task_late_in_the_log_sets_the_context(sized):
    assert sized(requests([*[300] * 1100, 30_000, 300]), name="log.csv").rows[0].max_model_len >= 30_010


@pytest.mark.parametrize("key", ["max_tokens", "max_completion_tokens"])
def test_the_context_leaves_room_for_the_limit_that_the_client_sends(sized, key):
    result = sized(row for name in "abc" for row in chat(name, **{key: 16_384}))
    assert result.rows[0].max_model_len >= result.longest_context == 710 + 16_384


def test_a_quiet_start_does_not_stand_for_the_day(sized):
    def rate(lengths):
        return sized(requests(lengths), name="log.csv").advice[0].capacity_per_hour

    assert rate([*[300] * 1100, *[8000] * 2200]) == pytest.approx(rate([300, 8000, 8000] * 20), rel=0.1)


def test_peoples_pauses_do_not_count_as_the_cards_time_and_the_people_are_counted(sized, monkeypatch):
    monkeypatch.setattr("loadgen.planning.fleet.MOST_PEOPLE", 200)
    result = sized((row for name in "abcd" for row in chat(name, pause_s=600)), agents=[64], demand=4000)
    assert (result.advice[0].replicas_needed, result.advice[0].people_per_replica) == (1, 200)
    assert "one server takes at least 200 people" in said(result)


def test_one_session_shares_its_opening_with_its_repeats_and_is_called_one(sized):
    result = sized(chat("only", system=20_000), agents=[16], demand=3000)
    assert result.advice[0].replicas_needed == 1
    assert "single session" in of_kind(result.warnings, Kind.FEW_TASKS)[0]


def test_recorded_arrivals_do_not_hold_back_the_capacity(small_plan, write_trace):
    def rate(**keys):
        return small_plan(load={"trace": write_trace(**keys)}, sweep={"agents": [1], "speculation": ["none"]}).rows[0]

    assert rate(arrival_s=lambda task: 1000 * task).capacity_per_hour == rate().capacity_per_hour
