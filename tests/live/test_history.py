"""What the agents send, step after step."""

import json
from pathlib import Path

import pytest

from loadgen import InputError, Sampling
from loadgen.core.run_folder import read_run
from tests.mock_vllm import Say
from tests.warehouse import solver


def then_answer(first):
    return lambda body: first if len(body["messages"]) == 2 else Say("42")


def test_parallel_calls_are_run_and_the_totals_are_the_servers(measure, server):
    server.script = solver
    summary = measure(agents=2, limit=4)
    assert (summary.tasks, summary.solved, summary.steps, summary.tool_calls) == (4, 4, 8, 8)
    results = [(message["tool_call_id"], message["content"]) for message in server.steps[-1]["messages"][3:]]
    assert results == [("call-0", "30"), ("call-1", "12")]
    moved = read_run(Path(summary.folder)).info.counters
    assert summary.prompt_tokens == moved["vllm:prompt_tokens_total"]
    assert summary.output_tokens == moved["vllm:generation_tokens_total"] == 12
    assert summary.cached_tokens == moved["vllm:prefix_cache_hits_total"] > 0


def test_a_wrong_answer_is_completed_but_not_solved(measure, server):
    server.script = lambda _: Say("41")
    summary = measure()
    assert (summary.tasks, summary.solved, summary.solved_per_hour, summary.endings) == (1, 0, 0, {"answered": 1})


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_history_only_grows_and_reasoning_goes_back_under_its_own_key(measure, server, key):
    server.script = then_answer(Say(calls=[("count_stock", '{"item":  "nuts"}')], reasoning={key: "Count first."}))
    summary = measure(sampling=Sampling(thinking=True))
    first, second = (body["messages"] for body in server.steps)
    assert second[:2] == first
    assert {name: text for name, text in second[2].items() if name.startswith("reasoning")} == {key: "Count first."}
    assert second[2]["tool_calls"][0]["function"]["arguments"] == '{"item":  "nuts"}'
    assert summary.reuse.full == 1
    assert "reasoning" in read_run(Path(summary.folder)).info.settings


@pytest.mark.parametrize(
    ("call", "finish_reason", "told"),
    [
        (("count_stock", '{"item": "nu'), None, "are not valid"),
        (("count_stock", '{"item": "nu'), "length", "cut short"),
        (("count_stock", '["nuts"]'), None, "are not valid"),
        (("count_stock", '{"thing": "nuts"}'), None, "are not valid"),
        (("sell", "{}"), None, "there is no tool 'sell'"),
    ],
)
def test_a_bad_call_is_counted_answered_and_leaves_the_history_valid(measure, server, call, finish_reason, told):
    server.script = then_answer(Say(calls=[call], finish_reason=finish_reason))
    summary = measure()
    assert (summary.solved, summary.tool_calls, summary.bad_tool_calls, summary.errors) == (1, 1, 1, {})
    *_, reply, result = server.steps[1]["messages"]
    assert isinstance(json.loads(reply["tool_calls"][0]["function"]["arguments"]), dict)
    assert told in result["content"]


def test_the_step_limit_ends_a_task_unsolved(measure, server):
    server.script = lambda _: Say(calls=[("count_stock", '{"item": "nuts"}')])
    summary = measure(max_steps=3)
    assert (summary.steps, summary.solved, summary.endings) == (3, 0, {"step_limit": 1})


def test_a_reply_cut_at_the_contexts_end_is_too_long(measure, server):
    server.max_model_len, server.script = 1000, lambda _: Say("4", finish_reason="length", tokens=990)
    summary = measure()
    assert (summary.tasks, summary.too_long, summary.errors) == (0, 1, {})


def test_a_fault_in_a_familys_tool_is_not_held_against_the_model(measure, server):
    server.script = lambda _: Say(calls=[("count_stock", '{"item": "nails"}')])
    with pytest.raises(InputError, match=r"warehouse\.py, line \d+: KeyError"):
        measure()


def test_requests_are_greedy_and_without_thinking_unless_asked(measure, server):
    measure()
    measure(sampling=Sampling(temperature=0.7, thinking=True, strict_tools=True, extra_body={"top_k": 5}))
    seen = [
        (
            body["temperature"],
            body["chat_template_kwargs"],
            body["tools"][0]["function"].get("strict"),
            body.get("top_k"),
        )
        for body in server.steps
    ]
    assert seen == [(0, {"enable_thinking": False}, None, None), (0.7, {"enable_thinking": True}, True, 5)]


def test_scripted_work_is_the_same_whatever_the_model_says(measure, server):
    for text in ("one thing", "quite another"):
        server.script = lambda _, text=text: Say(text)
        summary = measure(scripted=True)
    work = [(body["messages"], body["max_tokens"], body["ignore_eos"]) for body in server.steps]
    assert work[:2] == work[2:]
    assert summary.solved is summary.solved_per_hour is None
    assert (summary.workload, summary.solved_basis) == ("scripted", None)


def test_the_tool_delay_stands_between_steps_and_in_no_steps_latency(measure):
    first, second = read_run(Path(measure(scripted=True, tool_delay=0.2).folder)).steps
    assert second.start_s - first.end_s >= 0.195


def test_a_duration_brings_fresh_tasks_and_lets_the_last_ones_end(measure, server):
    summary = measure(limit=None, duration=0.5, agents=2)
    questions = [body["messages"][1]["content"] for body in server.steps]
    assert summary.tasks == len(set(questions)) == len(questions) > 0
    assert (summary.status, summary.unfinished) == ("finished", 0)
