import json
from random import Random

import pytest

from loadgen import InputError, Load, inspect_trace
from loadgen.workload.sources import make_workload
from tests.workload.traces.samples import RECORDS, dialogue, requests_of, say, sent, shapes, warned, workload_of, write


def prompts(workload):
    return [[request.messages for request in sent(workload.open(task))] for task in range(workload.count)]


def steps(workload):
    return [len(task.steps) for task in shapes(workload)]


@pytest.mark.parametrize("seed", range(5))
def test_interleaved_requests_give_the_prompts_of_their_conversations(tmp_path, seed):
    dialogues = [dialogue(name, calls) for calls, name in enumerate("abcde")]
    queues = [requests_of(messages) for messages in dialogues]
    turns = [task for task, queue in enumerate(queues) for _ in queue]
    Random(seed).shuffle(turns)
    joined = prompts(workload_of(tmp_path, [queues[task].pop(0) for task in turns]))
    assert sorted(joined, key=len) == prompts(workload_of(tmp_path, [{"messages": chat} for chat in dialogues]))


def test_an_output_shows_in_the_next_request_and_the_last_is_assumed(tmp_path):
    recorded = [step.output.tokens for step in workload_of(tmp_path, RECORDS["conversations"]).shape(0).steps]
    workload = workload_of(tmp_path, requests_of(dialogue("a")))
    assert [step.output.tokens for step in workload.shape(0).steps] == [*recorded[:2], min(recorded[:2])]
    assert warned(workload, f"(1), such as each task's last, are assumed to have {min(recorded[:2])} tokens")


def test_logged_responses_give_the_outputs(tmp_path):
    first, second, third = requests_of(dialogue("a"))
    log = [
        {"request": first, "response": {"usage": {"completion_tokens": 7}}},
        {"body": second, "response": {"status_code": 200, "body": {"usage": {"completion_tokens": 8}}}},
        third | {"response": {"choices": [{"message": say("assistant", "Two words")}]}},
    ]
    workload = workload_of(tmp_path, log)
    assert [step.output.tokens for step in workload.shape(0).steps] == [7, 8, 3]
    assert not warned(workload, "assumed")


@pytest.mark.parametrize("order", [(0, 0, 1, 2), (0, 1, 1, 2), (0, 1, 2, 2), (0, 0, 1, 1, 1, 2, 2)])
def test_a_retry_is_a_step_of_the_same_task(tmp_path, order):
    requests = requests_of(dialogue("a"))
    workload = workload_of(tmp_path, [requests[index] for index in order])
    assert [list(map(len, task)) for task in prompts(workload)] == [[2 + 2 * index for index in order]]
    assert warned(workload, f"({len(order) - 3}) are taken for retries")


def test_tasks_that_begin_alike_stay_apart(tmp_path):
    one = dialogue("a")
    other = one[:4] + dialogue("b")[4:]
    workload = workload_of(
        tmp_path, [r for pair in zip(requests_of(one), requests_of(other), strict=True) for r in pair]
    )
    assert steps(workload) == [3, 3] and not warned(workload, "retries")


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda messages: messages[:2] + messages[4:],
        lambda messages: [m | {"content": "Cleared."} if m["role"] == "tool" else m for m in messages],
        lambda messages: [say("system", "It is noon."), *messages[1:]],
    ],
    ids=["oldest turn dropped", "results cleared", "system message changed"],
)
def test_a_rewritten_history_stays_in_its_task_and_says_what_it_kept(tmp_path, rewrite):
    log = requests_of(dialogue("a", calls=4))
    log[3:] = [request | {"messages": rewrite(request["messages"])} for request in log[3:]]
    workload = workload_of(tmp_path, [log[0], *log])
    shared = [request.shared_tokens for request in sent(workload.open(0))]
    assert steps(workload) == [6] and shared[:4] == [None] * 4 and shared[5] is None
    assert 0 < shared[4] < workload.shape(0).steps[2].prompt_tokens


def test_a_request_whose_past_is_not_in_the_log_starts_a_task(tmp_path):
    workload = workload_of(tmp_path, requests_of(dialogue("a")) + requests_of(dialogue("b"))[1:])
    assert steps(workload) == [3, 2] and warned(workload, "middle of a conversation (1)")


def test_failures_and_other_routes_are_skipped_aloud(tmp_path):
    requests = requests_of(dialogue("a"))
    workload = workload_of(tmp_path, [{"input": "embed me"}, requests[0] | {"status_code": 429}, *requests])
    assert steps(workload) == [3]
    assert warned(workload, "line 1) are no chat requests") and warned(workload, "line 2) were skipped")


@pytest.mark.parametrize(
    "times",
    [(0, 5, 7), (1.8e12, 1.8e12 + 5000, 1.8e12 + 7000), [f"2026-01-31T12:00:0{second}Z" for second in (0, 5, 7)]],
)
def test_timestamps_give_the_waits(tmp_path, times):
    log = [request | {"timestamp": time} for request, time in zip(requests_of(dialogue("a")), times, strict=True)]
    log[0]["latency_s"] = 1.5
    workload = workload_of(tmp_path, log)
    assert [step.delay_s for step in workload.shape(0).steps] == [0, 3.5, 2]
    assert warned(workload, "`latency_s` (1)")


def test_an_ambiguous_date_is_refused(tmp_path):
    with pytest.raises(InputError, match="line 1: `timestamp` must be"):
        workload_of(tmp_path, [requests_of(dialogue("a"))[0] | {"timestamp": "01/02/2026"}])


def test_bodies_that_a_proxy_logged_as_text(tmp_path):
    log = [{"request": request, "response": {"usage": {"completion_tokens": 9}}} for request in RECORDS["requests"]]
    quoted = [{key: json.dumps(body) for key, body in entry.items()} for entry in log]
    assert shapes(workload_of(tmp_path, quoted)) == shapes(workload_of(tmp_path, log))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("stamped", [True, False])
def test_the_order_of_a_log_does_not_matter(tmp_path, seed, stamped):
    log = [request | {"timestamp": second} for second, request in enumerate(RECORDS["requests"])]
    log = log if stamped else RECORDS["requests"]
    shuffled = prompts(workload_of(tmp_path, Random(seed).sample(log, len(log))))
    assert sorted(shuffled, key=repr) == sorted(prompts(workload_of(tmp_path, log)), key=repr)


def test_a_log_without_timestamps_says_that_it_has_no_waits(tmp_path):
    assert warned(workload_of(tmp_path, RECORDS["requests"]), "without a `timestamp` (4)")


def test_a_step_keeps_the_limit_that_its_client_sent(tmp_path):
    records = [request | {"max_tokens": 16_384} for request in requests_of(dialogue("a"))]
    inspect_trace(write(tmp_path, records), out=(saved := tmp_path / "workload.jsonl"))
    for path in (tmp_path / "trace.jsonl", saved):
        assert [step.max_tokens for step in make_workload(Load(trace=path)).shape(0).steps] == [16_384] * 3
