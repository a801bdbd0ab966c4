import ast
import json
import re

import pytest

import loadgen
from benchmarks.long_codebase import repeated_share
from loadgen import InputError, Load
from loadgen.workload.sources import make_workload
from loadgen.workload.suite.families import Suite

SUITE = Suite("codebase", context=16_000)


def edits_of(chat):
    calls = (call["function"] for message in chat for call in message.get("tool_calls", ()))
    return [json.loads(call["arguments"]) for call in calls if call["name"] == "edit_file"]


def test_every_reference_passes_and_leaves_valid_python():
    for task in map(SUITE.task, range(100)):
        chat = task.reference_conversation()
        assert not [message for message in chat if message["content"].startswith("Error")]
        assert task.grade(chat[-1]["content"])
        for path in task.task.state.to_change:
            ast.parse(task.task.state.files[path])
        assert not re.search("[$«»]", task.task.prompt)


def test_each_of_the_edits_is_needed_and_the_checks_name_its_file():
    chat = SUITE.task(0).reference_conversation()
    for skipped in edits_of(chat):
        task = SUITE.task(0)
        for edit in (edit for edit in edits_of(chat) if edit != skipped):
            task.run_tool("edit_file", json.dumps(edit))
        assert (task.grade(chat[-1]["content"]), task.why_failed(chat[-1]["content"])) == (False, "not_fixed")
        assert re.findall(r"app/\S+", task.run_tool("run_checks", "{}")) == [skipped["path"]]


@pytest.mark.parametrize("context", [30_000, 100_000])
def test_tasks_end_near_the_length_asked_for_and_begin_long(context):
    for shape in map(make_workload(Load(tasks="codebase", context=context)).shape, range(3)):
        assert shape.longest_context == pytest.approx(context, rel=0.1)
        assert shape.steps[0].prompt_tokens > context - 10_000


def test_the_files_are_no_filler_and_depend_on_the_seed():
    first, again, other = (Suite("codebase", seed, 50_000).task(0).task.prompt for seed in (0, 0, 1))
    assert first == again != other
    assert repeated_share(first, 8) < 0.25
    assert repeated_share(first, 16) < 0.05


def test_only_codebase_grows():
    short, grown = (Suite(context=context) for context in (None, 30_000))
    assert [short.task(n).opening == grown.task(n).opening for n in range(4)] == [True, False, True, True]


@pytest.mark.parametrize(
    ("load", "message"),
    [({"tasks": "database"}, "--tasks codebase"), ({"plain": True}, "--tasks codebase"), ({"context": 5000}, "16,000")],
)
def test_a_context_that_cannot_be_met_is_refused(load, message):
    with pytest.raises(InputError, match=message):
        Load(**{"context": 30_000} | load)


def test_a_server_with_too_short_a_context_is_refused(measure, server):
    with pytest.raises(InputError, match=r"40,000 tokens.* 32,768.* --max-model-len"):
        measure(tasks="codebase", context=40_000)
    assert not server.bodies
    with pytest.raises(InputError, match=r"40,000 tokens.* 32,768"):
        load = Load(tasks="codebase", context=40_000)
        loadgen.simulate("llama-3.1-8b", load, card="h100-sxm", vllm_flags="--max-model-len 32768")
