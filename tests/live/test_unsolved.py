"""A wrong tool parser gives no rate, and a failed task says why."""

import json
from itertools import count

import pytest
from aiohttp import web

import loadgen
from loadgen import InputError, Sampling, ServerError
from loadgen.core.vllm.tool_parsers import tool_parser, written_call
from loadgen.core.warnings import Kind, of_kind
from loadgen.live.preflight.tool_calls import CALL_PROBE_TOKENS
from loadgen.workload.apis import APIS
from loadgen.workload.conversation import Reply
from tests.mock_vllm import MockVllm, Say
from tests.warehouse import FAMILY, solver

ARGUMENTS = '{"item": "nuts"}'
HERMES = f'<tool_call>\n{{"name": "count_stock", "arguments": {ARGUMENTS}}}\n</tool_call>'
QWEN_XML = "<tool_call>\n<function=count_stock>\n<parameter=item>\nnuts\n</parameter>\n</function>\n</tool_call>"
GLM = "<tool_call>count_stock\n<arg_key>item</arg_key>\n<arg_value>nuts</arg_value>\n</tool_call>"
PYTHONIC = '[count_stock(item="nuts")]'


@pytest.mark.parametrize(
    ("text", "model", "parser"),
    [
        (HERMES, "prod", "hermes"),
        (HERMES, "Llama-3.1-8B-tuned", "hermes"),
        (QWEN_XML, "Qwen/Qwen3-8B-renamed", "qwen3_coder"),
        (GLM, "zai-org/GLM-4.5-Air", "glm45"),
        (GLM, "zai-org/GLM-4.7", "glm47"),
        (PYTHONIC, "Llama-3.2-3B", "pythonic"),
        (PYTHONIC, "Llama-4-Scout", "llama4_pythonic"),
        (f'{{"name": "count_stock", "parameters": {ARGUMENTS}}}', "prod", "llama3_json"),
        (f'[{{"name": "count_stock", "arguments": {ARGUMENTS}}}]', "Mistral-7B-Instruct-v0.3", "mistral"),
        (f"count_stock{ARGUMENTS}", "Devstral-Small", "mistral"),
        (f"analysisCount.assistantcommentary to=functions.count_stock json{ARGUMENTS}", "prod", "openai"),
        ("call:count_stock{item:nuts}", "prod", "gemma4"),
        ("<|tool_calls_section_begin|><|tool_call_begin|>functions.count_stock:0", "prod", "kimi_k2"),
        ('<minimax:tool_call>\n<invoke name="count_stock">', "prod", "minimax_m2"),
        ('<invoke name="count_stock">', "prod", None),
    ],
)
def test_the_form_of_a_call_and_the_models_name_give_the_parser(text, model, parser):
    assert tool_parser(model, written_call(text, ["count_stock"]).form) == parser


@pytest.mark.parametrize(
    "text", ['I called count_stock(item="nuts").', "No <tool_call> is needed.", '{"name": "nuts", "parameters": 3}']
)
def test_talk_of_calls_is_no_call(text):
    assert written_call(text, ["count_stock"]) is None


def answering_probes(api, text_for):
    """A gate that gives every request of the preflight this text, in the API's own stream."""

    def gate(request, body):
        if request.path != f"/v1/{APIS[api].route}":
            return None
        writer = APIS[api].writer("mock", None)
        reply = Reply(text=text_for(body), finish_reason="stop", prompt_tokens=90, output_tokens=30, cached_tokens=0)
        events = map(writer.framed, [*writer.opening(), *writer.events(reply)])
        return web.Response(body=b"".join(events) + writer.closing, content_type="text/event-stream")

    return gate


@pytest.mark.parametrize("api", ["chat", "messages", "responses"])
@pytest.mark.parametrize("swallowed", [False, True])
def test_a_wrong_parser_is_refused_before_the_load(measure, server, tmp_path, api, swallowed):
    def text_for(body):
        return "I have a plan." + QWEN_XML * (not swallowed or "none" in json.dumps(body.get("tool_choice")))

    server.gate = answering_probes(api, text_for)
    with pytest.raises(ServerError, match="--tool-call-parser qwen3_coder"):
        measure(sampling=Sampling(api=api))
    assert not list(tmp_path.glob("run-*"))


def test_one_leak_before_the_load_is_forgiven(measure, server):
    texts = iter([HERMES])
    leak = answering_probes("chat", lambda body: next(texts, "Hello."))
    server.gate = lambda request, body: leak(request, body) if body.get("max_tokens") == CALL_PROBE_TOKENS else None
    server.script = solver
    assert measure().solved == 1


@pytest.mark.parametrize("limit", [2, 5000])
def test_a_run_whose_calls_stay_in_the_text_gives_no_rate(server, command, limit):
    server.script = lambda body: Say(f"42 {HERMES}")
    ended = command("run", "--url", server.url, "--tasks", FAMILY, "--limit", limit, "--out", "bad", "--json")
    assert ended.status == 1
    assert [ended.json[key] for key in ("tasks_per_hour", "solved_per_hour", "steady_tasks_per_hour")] == [None] * 3
    assert "--tool-call-parser hermes" in " ".join(ended.json["warnings"])
    assert len(server.steps) < 100


def test_such_a_run_is_neither_compared_nor_simulated(measure, server):
    server.script = solver
    good = measure(limit=4).folder
    server.script = lambda body: Say("Let me count them.", tokens=30)  # the parser has swallowed the call
    bad = measure(limit=4).folder
    comparison = loadgen.compare(good, bad)
    assert comparison.verdict == "inconclusive"
    assert "did not parse" in json.dumps(comparison.as_json())
    with pytest.raises(InputError, match="did not parse"):
        loadgen.simulate("qwen3-8b", card="h100-sxm", like=bad)


def test_a_rare_leak_fails_its_task_and_leaves_the_rate(measure, server):
    steps = count()
    server.script = lambda body: Say(HERMES) if next(steps) % 15 == 0 else solver(body)
    summary = measure(limit=24)
    assert summary.tasks_per_hour
    assert [(each.solved, each.failures) for each in summary.by_family] == [(21, {"unparsed_call": 3})]
    assert not of_kind(summary.warnings, Kind.WRONG_PARSER)
    assert "3 of 24 tasks" in of_kind(summary.warnings, Kind.FAILED_TASKS)[0]


def fumbler(body):
    if len(body["messages"]) == 2:
        return Say(calls=[(body["tools"][0]["function"]["name"], "{}")])
    return Say("Answer: nobody\x1b[2J", reasoning={"reasoning": "A guess."})


@pytest.mark.parametrize("workers", [1, 2])
def test_failures_are_told_by_family_and_a_few_are_kept(server, command, tmp_path, workers):
    server.script = fumbler
    flags = ["--tasks", f"default,{FAMILY}", "--limit", 15, "--workers", workers, "--no-warm-up", "--out", "run"]
    ended = command("run", "--url", server.url, *flags)
    assert "3 left the code unfixed" in ended.out
    assert {each.family: each.failures for each in loadgen.read_summary("run").by_family} == {
        "codebase": {"not_fixed": 3},
        "database": {"wrong_answer": 3},
        "incident": {"wrong_answer": 3},
        "support_desk": {"wrong_actions": 3},
        "warehouse": {"wrong_answer": 3},
    }
    kept = {path.name: path.read_text() for path in (tmp_path / "run/failed").iterdir()}
    assert len(kept) == 8
    for part in ("-> list_tables {}", "A guess.", "Answer: nobody\ufffd", "=== a right reply"):
        assert part in kept["database-wrong_answer-1.txt"]
    assert not [path for path in (tmp_path / "run").rglob("*.*") if "bolts" in path.read_text()]
    command("report", "run", "--html", "run.html")
    assert "3 took the wrong actions" in (tmp_path / "run.html").read_text()


def test_a_users_family_with_a_built_in_name_keeps_no_text(measure, tmp_path):
    (tmp_path / "database.py").write_text("from tests.warehouse import *")
    summary = measure(tasks=tmp_path / "database.py")
    assert summary.by_family[0].failures == {"no_tool_call": 1}
    assert not list(tmp_path.glob("run-*/failed"))


@pytest.mark.parametrize(
    ("sampling", "sent"), [({}, 0), ({"thinking": True}, "nothing"), ({"thinking": True, "temperature": 0}, 0)]
)
def test_thinking_leaves_the_temperature_to_the_model(measure, server, sampling, sent):
    measure(sampling=Sampling(**sampling))
    assert [body.get("temperature", "nothing") for body in server.steps] == [sent]


def test_runs_that_sampled_differently_did_different_work(server, tmp_path):
    def run(name, flags="--seed 0", **sampling):
        load, thinking = loadgen.Load(tasks=FAMILY, limit=2), Sampling(thinking=True, **sampling)
        return loadgen.run(server.url, load, sampling=thinking, vllm_flags=flags, warm_up=False, out=name).folder

    def differences(*folders):
        return [each.name for each in loadgen.compare(*folders).load_differences]

    server.script = solver
    own = run("own")
    assert differences(own, run("again")) == []
    assert differences(own, run("greedy", temperature=0)) == ["--temperature"]
    assert differences(own, run("neutral", "--generation-config vllm")) == ["sampling defaults"]


def test_a_study_gives_no_verdict_on_an_arm_with_a_wrong_parser(server, command, tmp_path):
    server.script = solver
    with MockVllm(script=lambda body: Say(HERMES)) as other:
        arms = {"good": {"url": server.url}, "bad": {"url": other.url}}
        scenario = {"model": "mock", "workload": {"tasks": FAMILY, "limit": 4}, "arms": arms}
        (tmp_path / "two.yaml").write_text(json.dumps(scenario))
        for _ in ("at first", "and when it is resumed"):
            ended = command("study", "two.yaml", "--out", "study", "--json")
            assert ended.status == 1, ended.err
            assert "--tool-call-parser hermes" in ended.out
            assert {each["verdict"] for each in ended.json["comparisons"].values()} <= {"inconclusive"}
