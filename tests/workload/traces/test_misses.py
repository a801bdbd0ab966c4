"""Logs with one fault planted in each. What a fault loses is taken from the same log without it."""

import json
from copy import deepcopy
from itertools import pairwise

import pytest

from loadgen import InputError, Load, inspect_trace
from loadgen.workload.sources import make_workload
from loadgen.workload.traces.inspection import Survey
from loadgen.workload.traces.notes import Notes
from tests.workload.traces.samples import TOOLS, dialogue, requests_of, say, sent, warned, words, write

TWO_TOOLS = [*TOOLS, {"type": "function", "function": {"name": "mend", "description": words("mend", 40)}}]


def log(fault=lambda request, number: None, tasks="abc", calls=6, size=60):
    """The tasks' requests in turn, each with its reply, after `fault` has changed it."""
    records = []
    for step in range(calls + 1):
        for task in tasks:
            messages = dialogue(task, calls, size)
            for message in messages[2::2]:
                message["reasoning"] = words(str(message), size)
            request = deepcopy(requests_of(messages)[step]) | {"tools": deepcopy(TWO_TOOLS)}
            fault(request, len(records))
            reply = {"choices": [{"message": messages[2 + 2 * step]}]}
            records.append({"timestamp": len(records), "latency_s": 1, "request": request, "response": reply})
    return records


def clock(request, number):
    request["messages"][0]["content"] = f"You help. Time: 14:02:{number:02} " + request["messages"][0]["content"]


def billing_header(request, number):
    header = f"x-anthropic-billing-header: cc_version=2; cch={number:05};"
    request["system"] = [{"type": "text", "text": text} for text in (header, request["messages"].pop(0)["content"])]


def tools_turned(request, number):
    request["tools"][1]["function"]["description"] += f" {number}"


def salt(request, number):
    request["cache_salt"] = f"salt {number}"


def masked(request, number):
    for message in [message for message in request["messages"] if message["role"] == "tool"][:-2]:
        message["content"] = "Cleared."


def reasoning_dropped(request, number):
    for message in request["messages"][:-2]:
        message.pop("reasoning", None)


def respelt(request, number):
    for message in request["messages"][3::2]:
        message["content"] = json.dumps(dict([("a", message["content"]), ("b", 1)][:: 1 if number // 3 % 2 else -1]))


def oldest_dropped(request, number):
    request["messages"][2:] = request["messages"][2:][-6:]


def summarised(request, number):
    if number >= 12:
        request["messages"][2:10] = [say("user", f"Summary so far: {words(number % 3, 150)}")]


FAULTS = [
    (clock, "system_changed", "system prompt changes at every step"),
    (billing_header, "system_changed", "billing header"),
    (tools_turned, "tools_changed", "the tools change"),
    (salt, "cache_salt", "`cache_salt` changes"),
    (masked, "history_rewritten", "masked"),
    (reasoning_dropped, "history_rewritten", "reasoning"),
    (respelt, "history_rewritten", "order of JSON keys"),
    (oldest_dropped, "history_rewritten", "dropped or compacted"),
    (summarised, "history_rewritten", "dropped or compacted"),
]


def inspected(folder, records, **options):
    return inspect_trace(write(folder, records), agents=1, **options)


def uncached(found):
    return found.prompt_tokens * (1 - found.best_cached_fraction)


@pytest.mark.parametrize(("fault", "cause", "words"), FAULTS)
def test_each_fault_is_named_and_mending_it_wins_back_what_it_lost(tmp_path, fault, cause, words):
    found = inspected(tmp_path, log(fault))
    (miss,) = found.misses
    assert (found.tasks, miss.cause) == (3, cause) and words in miss.sentence() and miss.where
    mended = make_workload(Load(trace=tmp_path / "trace.jsonl", mend=cause))
    assert warned(mended, "as if") and not warned(mended, "are lost because")
    assert warned(make_workload(Load(trace=tmp_path / "trace.jsonl")), words)
    survey = Survey(16, Notes())
    for number in range(mended.count):
        survey.add(mended.shape(number))
    assert survey.prompt_tokens == found.prompt_tokens
    assert survey.share(survey.cached_tokens) == pytest.approx(found.reusable_fraction, abs=0.01)


@pytest.mark.parametrize("fault", [clock, billing_header, tools_turned, salt, respelt])
def test_the_loss_is_what_the_log_without_the_fault_need_not_compute(tmp_path, fault):
    clean = inspected(tmp_path, log(lambda request, number: fault(request, 0)))
    found = inspected(tmp_path, log(fault))
    assert clean.misses == []
    assert found.misses[0].lost_tokens == pytest.approx(uncached(found) - uncached(clean), rel=0.02)


def test_the_place_and_the_excerpts_are_exact(tmp_path):
    (miss,) = inspected(tmp_path, log(clock)).misses
    assert miss.where == f"the system prompt, from character {len('You help. Time: 14:02:00')}"
    assert "14:02:00" in miss.before and "14:02:03" in miss.after and len(miss.before) < 60


def test_an_excerpt_cannot_steer_a_terminal_and_is_never_saved(tmp_path):
    def escapes(request, number):
        request["messages"][0]["content"] = f"secret\x1b[2J\n\u202e{number}" + request["messages"][0]["content"]

    found = inspected(tmp_path, log(escapes), out=tmp_path / "workload.jsonl")
    assert "secret" in found.misses[0].before and found.misses[0].sentence().isprintable()
    warnings = make_workload(Load(trace=tmp_path / "trace.jsonl")).warnings
    assert "secret" not in (tmp_path / "workload.jsonl").read_text() + str(warnings)


def test_a_fault_behind_another_is_found_too_and_stays_until_it_is_mended(tmp_path):
    found = inspected(tmp_path, log(lambda request, number: (salt(request, number), clock(request, number))))
    assert [miss.cause for miss in found.misses] == ["cache_salt", "system_changed"]
    assert sum(miss.share for miss in found.misses) == pytest.approx(1, abs=0.01)
    for mend, least, most in (("cache_salt", 1, 150), ("all", 400, 10_000)):
        second = sent(make_workload(Load(trace=tmp_path / "trace.jsonl", mend=mend)).open(0))[1]
        assert least <= (second.shared_tokens or len(second.token_ids)) <= most


def test_a_salt_for_each_request_leaves_nothing_to_reuse_in_a_replay(tmp_path):
    assert inspected(tmp_path, log(salt)).best_cached_fraction == 0
    requests = sent(make_workload(Load(trace=tmp_path / "trace.jsonl")).open(0))
    assert len({request.cache_salt for request in requests}) == 7 and requests[1].shared_tokens == 0


def clock_at_the_end(request, number):
    request["messages"].append(say("user", f"It is 14:02:{number:02}, and the hall is open until six this evening."))


@pytest.mark.parametrize("habit", [clock_at_the_end, lambda request, number: salt(request, number % 3)])
def test_good_habits_are_no_cause(tmp_path, habit):
    found = inspected(tmp_path, log(habit))
    assert (found.tasks, found.misses) == (3, [])


@pytest.mark.parametrize(("fault", "cause"), [(clock, "system_changed"), (salt, "cache_salt")])
def test_requests_that_stand_alone_lose_their_shared_opening(tmp_path, fault, cause):
    (miss,) = inspected(tmp_path, log(fault, tasks="abcdefgh", calls=0)).misses
    assert (miss.cause, miss.steps) == (cause, 7)


def test_agents_with_different_system_prompts_are_no_cause(tmp_path):
    def own_prompt(request, number):
        request["messages"][0]["content"] = words(number % 3, 400) + words("the usual ending", 40)

    assert inspected(tmp_path, log(own_prompt)).misses == []


def test_a_shared_prefix_shorter_than_a_block(tmp_path):
    found = inspected(tmp_path, log(tasks="abcd", calls=0), block_size=784)
    assert [(miss.cause, miss.steps) for miss in found.misses] == [("short_prefix", 3)]


def served(cached, replica=None):
    """Prompts of 1,000, 1,400 and so on. `cached` is given a step's number and the prompts before it."""
    records = log(tasks="a", calls=9)
    for step, record in enumerate(records):
        details = {"cached_tokens": cached(step, range(1000, 1000 + 400 * step, 400)) // 16 * 16 if step else 0}
        record["response"]["usage"] = {"prompt_tokens": 1000 + 400 * step, "prompt_tokens_details": details}
        record["upstream"] = replica and replica(step)
    return records


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        (served(lambda step, before: before[-1]), []),
        (served(lambda step, before: 500 if step == 4 else before[-1]), [("unexplained", 1, 2192 - 496)]),
        (served(lambda step, before: before[-1] - 16), [("dropped_block", 9, 9 * 16)]),
        (served(lambda step, before: before[-1] - 16 * (step == 3)), []),
        (served(lambda step, before: before[-1 - (step > 1)]), [("other_replica", 8, 8 * 400)]),
        (
            served(lambda step, before: before[-1] * (step != 5), lambda step: f"r{step // 5}"),
            [("other_replica", 1, 2592)],
        ),
        (
            served(lambda step, before: before[-1] // 528 * 528),
            [("large_blocks", 9, sum(n % 528 // 16 * 16 for n in range(1000, 4600, 400)))],
        ),
        (served(lambda step, before: 0), [("caching_off", 9, 23_328)]),
    ],
    ids=[
        "none",
        "short for no reason",
        "MTP",
        "one short by chance",
        "round robin",
        "named replica",
        "large blocks",
        "off",
    ],
)
def test_the_servers_part(tmp_path, records, expected):
    found = inspected(tmp_path, records)
    assert [(miss.cause, miss.steps, miss.lost_tokens) for miss in found.server_misses] == expected
    cached = sum(record["response"]["usage"]["prompt_tokens_details"]["cached_tokens"] for record in records)
    assert (found.misses, found.recorded_cached_fraction) == ([], cached / 28_000)


def test_an_unknown_cause_is_refused(tmp_path):
    with pytest.raises(InputError, match="Did you mean system_changed"):
        make_workload(Load(trace=write(tmp_path, log()), mend="system_change"))


def test_a_log_that_leaves_out_its_zeros(tmp_path):
    records = served(lambda step, before: before[-1])
    whole = inspected(tmp_path, records).recorded_cached_fraction
    records[0]["response"]["usage"]["prompt_tokens_details"] = None
    assert inspected(tmp_path, records).recorded_cached_fraction == whole


def test_a_saved_workload_is_mended_as_a_whole(tmp_path):
    inspected(tmp_path, log(clock), out=(saved := tmp_path / "workload.jsonl"))
    as_it_is, mended = (sent(make_workload(Load(trace=saved, mend=mend)).open(1)) for mend in (None, "all"))
    assert [len(request.token_ids) for request in mended] == [len(request.token_ids) for request in as_it_is]
    assert all(request.shared_tokens for request in as_it_is[1:])
    assert all(b.token_ids[: len(a.token_ids)] == a.token_ids for a, b in pairwise(mended))
    with pytest.raises(InputError, match="Give --mend all"):
        make_workload(Load(trace=saved, mend="system_changed"))


def test_a_chat_whose_last_message_holds_the_clock_stays_one_task(tmp_path):
    said, records = [], []
    for turn in range(3):
        reply = say("assistant", words(f"reply {turn}", 50))
        asked = [*said, say("user", f"Question {turn}. It is 14:0{turn}.")]
        records.append({"request": {"messages": asked}, "response": {"choices": [{"message": reply}]}})
        said += [say("user", f"Question {turn}."), reply]
    found = inspected(tmp_path, records)
    assert (found.tasks, found.misses) == (1, [])
