"""What must hold for every built-in family."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loadgen.workload.suite.families import BUILT_IN, TASKS_PER_FAMILY, Suite
from loadgen.workload.tokens import REPLY_HEADER_TOKENS, TokenCounter

ODD_TEXT = st.text() | st.sampled_from(["", "\0", "9" * 5000, "../../x", "İß\u202e😀", "%_*[(", "Answer: ١٢ ²", "\n"])


@pytest.fixture(scope="module", params=BUILT_IN)
def suite(request):
    return Suite(request.param)


@pytest.fixture(scope="module")
def played(suite):
    tasks = map(suite.task, range(TASKS_PER_FAMILY))
    return [(task, task.reference_conversation()) for task in tasks]


def calls_in(chat):
    return [call["function"] for message in chat for call in message.get("tool_calls", ())]


def test_every_reference_passes_without_a_tool_error(played):
    for task, chat in played:
        assert task.grade(chat[-1]["content"]), task.task.prompt
        assert not [message for message in chat if message["content"].startswith("Error")]


def test_later_tasks_of_other_seeds_pass_too(suite):
    other = Suite(suite.families[0].name, seed=-7)
    for task in map(other.task, range(10**12, 10**12 + 30)):
        assert task.grade(task.reference_conversation()[-1]["content"])


def test_empty_and_echoed_answers_fail_even_after_the_right_work(played):
    for task, _ in played:
        for answer in ("", " \n", "Answer:", "Done.", "Answer: 0", task.task.prompt, f"Answer: {task.task.prompt}"):
            assert not task.grade(answer), answer


def test_doing_nothing_fails(suite, played):
    for number, (_, chat) in enumerate(played):
        untouched = suite.task(number)
        assert not untouched.grade("I am sorry, but I cannot do that.")
        if untouched.family.name in ("codebase", "support_desk"):
            assert not untouched.grade(chat[-1]["content"])


@pytest.mark.parametrize("suite", ["database", "incident"], indirect=True)
def test_wrong_and_hedged_answers_fail_and_formatting_is_forgiven(played):
    values = [chat[-1]["content"].rpartition("Answer: ")[2] for _, chat in played]
    for (task, _), right in zip(played, values, strict=True):
        for answer in (right, f"**Answer:** `{right.upper()}`.", f"I found that it is {right}, going by the records."):
            assert task.grade(answer), answer
        for wrong in set(values[:12]) - {right}:
            assert not task.grade(f"Answer: {wrong}")
            assert not task.grade(f"Answer: {right} or {wrong}")
        for answer in (f"Answer: {right}1", f"Answer: 1{right}", f"It is not {right}."):
            assert not task.grade(answer), answer


def test_sizes_are_in_range(suite, played):
    counter = TokenCounter()
    tools = counter.tools(suite.families[0].toolbox.schemas)
    finals = []
    for _, chat in played:
        finals.append(tools + sum(map(counter.message, chat[:-1])) + REPLY_HEADER_TOKENS)
        assert 700 <= tools + counter.message(chat[0]) <= 1500
        assert 3 <= sum(message["role"] == "assistant" for message in chat) <= 10
        assert 3000 <= finals[-1] <= 7500
        assert finals[-1] + counter.reply(chat[-1]) < 8000
    assert max(finals) - min(finals) > 1500


def test_tasks_differ_and_some_calls_are_parallel(played):
    assert len({json.dumps(chat) for _, chat in played}) == len(played)
    assert any(len(message.get("tool_calls", ())) > 1 for _, chat in played for message in chat)


def test_tasks_do_not_depend_on_hash_order():
    script = (
        "from loadgen.workload.suite.families import Suite\n"
        "print(ascii([task.reference_conversation() for task in map(Suite().task, range(48))]))"
    )
    first, second = (
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert first == second


@pytest.mark.filterwarnings("error")
def test_a_task_can_be_dropped_on_another_thread(suite):
    with ThreadPoolExecutor(1) as pool:
        task = pool.submit(suite.task, 0).result()
    del task


def values_for(schema, seen):
    if "enum" in schema:
        return st.sampled_from(schema["enum"])
    odd = st.integers() | st.sampled_from([10**30, -(10**30), 2**63]) if schema["type"] == "integer" else ODD_TEXT
    return odd | st.sampled_from(seen) if seen else odd


@settings(derandomize=True, deadline=None, database=None, max_examples=25)
@given(data=st.data())
def test_no_call_that_fits_the_schema_and_no_answer_raises(suite, played, data):
    number = data.draw(st.integers(0, TASKS_PER_FAMILY - 1))
    task, used = suite.task(number), [json.loads(call["arguments"]) for call in calls_in(played[number][1])]
    for tool in (schema["function"] for schema in task.family.toolbox.schemas):
        properties = tool["parameters"]["properties"].items()
        arguments = {
            name: data.draw(values_for(schema, [call[name] for call in used if name in call]))
            for name, schema in properties
        }
        assert task.family.toolbox.accepts(tool["name"], json.dumps(arguments))
        task.run_tool(tool["name"], json.dumps(arguments))
    assert task.grade(data.draw(ODD_TEXT) + "\ud800") in (True, False)
