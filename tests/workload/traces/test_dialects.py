"""The sample logs as other versions and other exporters of the same formats write them."""

import csv
import json
from contextlib import suppress
from random import Random

import pytest

from loadgen import InputError, Load, inspect_trace
from loadgen.core.shape import conversations
from loadgen.workload.sources import make_workload
from tests.workload.traces.samples import LOGS, call, say, sent, warned, write
from tests.workload.traces.test_formats import EXPECTED, check


def sample(name):
    text = (LOGS / name).read_text()
    return [json.loads(line) for line in text.splitlines()] if name.endswith(".jsonl") else json.loads(text)


def put(folder, name, records):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    return write(folder, records, name)


def figures(path):
    found = inspect_trace(path, agents=1)
    return found.tasks, found.subagents, found.steps, found.prompt_tokens, found.output_tokens


def test_a_claude_code_sub_agent_runs_while_its_parent_waits():
    workload = make_workload(Load(trace=LOGS / "claude-code-session.jsonl"))
    parent, child = conversations(workload.shape(0).steps)
    assert workload.count == 1 and parent[1].subagents == (child,)
    assert ([step.delay_s for step in parent], [step.delay_s for step in child]) == ([0, 0.1, 2.7], [0.1, 0.35])


def test_claude_codes_folder_with_sub_agents_in_files_and_a_resumed_session(tmp_path):
    lines = sample("claude-code-session.jsonl")
    own = [line for line in lines if not line.get("isSidechain")]
    session = put(tmp_path, "projects/seeds/one.jsonl", own)
    put(tmp_path, "projects/seeds/one/subagents/agent-a.jsonl", [x | {"agentId": "a"} for x in lines if x not in own])
    check(session, EXPECTED["claude-code-session.jsonl"])
    put(tmp_path, "projects/seeds/two.jsonl", [line | {"sessionId": "resumed"} for line in own])
    put(tmp_path, "projects/seeds/one/subagents/agent-a.meta.json", [{"agentType": "Explore"}])
    put(tmp_path, "history.jsonl", [{"display": "fix it", "timestamp": 1}])
    assert check(tmp_path, EXPECTED["claude-code-session.jsonl"]).subagents == 1


def test_codex_counts_that_follow_the_tools_result(tmp_path):
    lines = sample("codex-rollout.jsonl")
    lines = [line for line in lines if not line["timestamp"].endswith(("03.205Z", "08.255Z", "12.955Z"))]
    check(write(tmp_path, lines), EXPECTED["codex-rollout.jsonl"] | {"waits_s": 0.45 + 2.6 + 17.5})


def test_codexs_folder_with_a_sub_agent_and_a_fork(tmp_path):
    meta, *lines = sample("codex-rollout.jsonl")
    name = meta["payload"]["id"]
    put(tmp_path, "2026/03/02/rollout-a.jsonl", [meta, *lines])
    put(tmp_path, "2026/03/03/rollout-b.jsonl", [meta | {"payload": {"id": "b", "forked_from_id": name}}, meta, *lines])
    spawned = {"id": "c", "source": {"subagent": {"thread_spawn": {"parent_thread_id": name}}}}
    later = [line | {"timestamp": line["timestamp"].replace("10:00:0", "10:00:2")} for line in lines[1:9]]
    put(tmp_path, "2026/03/02/rollout-c.jsonl", [meta | {"payload": spawned}, *later])
    assert figures(tmp_path) == (2, 1, 5, 13_873 + 3336, 468 + 148)


def test_litellms_spend_log_as_a_page_of_its_api_and_as_csv(tmp_path):
    rows = sample("litellm-spend-logs.json")
    extra = [rows[0] | {"call_type": "aembedding"}, rows[0] | {"cache_hit": "True"}]
    clean = check(write(tmp_path, [{"data": rows + extra, "total": 11}]), EXPECTED["litellm-spend-logs.json"])
    with (tmp_path / "spend.csv").open("w") as file:
        table = csv.DictWriter(file, list(rows[0]))
        table.writeheader()
        table.writerows({k: json.dumps(v) if isinstance(v, dict) else v for k, v in row.items()} for row in rows)
    found = check(tmp_path / "spend.csv", EXPECTED["litellm-spend-logs.json"])
    assert found.recorded_cached_fraction == clean.recorded_cached_fraction > 0


def test_openhands_completions_as_a_file_each(tmp_path):
    for number, record in enumerate(sample("openhands-completions.jsonl")):
        put(tmp_path, f"task/{9 - number}.json", [record])
    put(tmp_path, "task/error.json", [record | {"error": {"type": "Timeout"}, "response": None}])
    check(tmp_path, EXPECTED["openhands-completions.jsonl"])


def test_openhands_events_count_a_response_with_parallel_actions_once(tmp_path):
    def action(second, name, tokens):
        response = {"id": name, "usage": {"prompt_tokens": tokens, "completion_tokens": 10}}
        return {
            "source": "agent",
            "action": "run",
            "timestamp": second,
            "tool_call_metadata": {"model_response": response},
        }

    seen = {"source": "agent", "observation": "run"}
    events = [{"source": "user", "action": "message", "timestamp": 1}, action(3, "a", 100), action(3, "a", 100)]
    events += [seen | {"timestamp": 5}, action(9, "b", 200)]
    for records in (events, [{"instance_id": "x", "history": events}]):
        expected = {"tasks": 1, "steps": 2, "prompt_tokens": 300, "output_tokens": 20, "waits_s": 2}
        check(write(tmp_path, records), expected)


def test_swe_agents_demonstration_is_no_step(tmp_path):
    trajectory = sample("swe-agent.traj")
    trajectory["history"][1:1] = [say("user", "Like so", is_demo=True), say("assistant", "Done", is_demo=True)]
    check(write(tmp_path, [trajectory]), EXPECTED["swe-agent.traj"])


def span(name, parent, start, attributes, end=None):
    times = {"start_time": start, "end_time": end or start + 1}
    return {
        "name": name,
        "context": {"trace_id": "t", "span_id": name},
        "parent_id": parent,
        "attributes": attributes,
    } | times


def chat(tokens, **more):
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.usage.input_tokens": tokens,
        "gen_ai.usage.output_tokens": 5,
    } | more


def test_spans_without_text_give_a_task_with_its_sub_agent(tmp_path):
    agent = {"gen_ai.operation.name": "invoke_agent", "gen_ai.usage.input_tokens": 999}
    spans = [
        span("a1", "a", 0, chat(100)),
        span("b1", "b", 2, chat(50)),
        span("b", "tool", 2, agent),
        span("tool", "a", 1, {"gen_ai.operation.name": "execute_tool"}),
        span("failed", "a", 4, chat(200, **{"error.type": "timeout"})),
        span("inner", "a2", 5, chat(200)),
        span("a2", "a", 5, chat(200)),
        span("a", None, 0, agent),
    ]
    assert figures(write(tmp_path, spans)) == (2, 1, 3, 350, 15)


@pytest.mark.parametrize(
    "keys",
    [
        ("gen_ai.prompt.{}.role", "gen_ai.prompt.{}.content", "gen_ai.prompt.{}.tool_calls.0.{}"),
        (
            *("llm.input_messages.{}.message.role", "llm.input_messages.{}.message.content"),
            "llm.input_messages.{}.message.tool_calls.0.tool_call.function.{}",
        ),
    ],
    ids=["OpenLLMetry", "OpenInference"],
)
def test_messages_that_are_flattened_into_attributes(tmp_path, keys):
    role, content, called = keys
    first = {role.format(0): "user", content.format(0): "Hi"}
    second = first | {role.format(1): "assistant", called.format(1, "name"): "f", called.format(1, "arguments"): "{}"}
    second |= {role.format(2): "tool", content.format(2): "23"}
    spans = [span("2", None, 3, chat(40, **second)), span("1", None, 0, chat(20, **first))]
    _, last = sent(make_workload(Load(trace=write(tmp_path, spans))).open(0))
    assert [message["content"] for message in last.messages] == ["Hi", "", "23"] and last.delay_s == 2
    assert last.messages[1]["tool_calls"][0]["function"] == {"name": "f", "arguments": "{}"}


@pytest.mark.parametrize(
    "usage",
    [
        {"usageDetails": {"input": 20, "cache_read_input_tokens": 70, "cache_creation_input_tokens": 10, "output": 9}},
        {"usageDetails": {"input": 30, "input_cache_read": 70, "output": 4, "output_reasoning": 5, "total": 109}},
        {"usageDetails": {"input": 100, "input_cached_tokens": 70, "output": 9, "total": 109}},
        {"usageDetails": {"input": 100, "prompt_details.cache_read": 70, "output": 9, "total": 109}},
        {"usage": {"input": 100, "output": 9, "unit": "TOKENS"}},
    ],
)
def test_langfuses_ways_to_count(tmp_path, usage):
    odd_input = [{"speaker": "me"}]
    generation = {"type": "GENERATION", "traceId": "t", "id": "g", "input": odd_input} | usage
    found = inspect_trace(write(tmp_path, [{"data": [generation], "meta": {}}]))
    assert (found.prompt_tokens, found.output_tokens) == (100, 9) and warned(found, "no known form")
    assert found.recorded_cached_fraction == (0.7 if "usageDetails" in usage else None)


@pytest.mark.parametrize("embedded", [True, False])
def test_an_atif_sub_agent_is_sent_as_text_inside_its_parent(tmp_path, embedded):
    parent = sample("atif-trajectory.json")
    steps = [
        {"source": "agent", "message": "Copied.", "is_copied_context": True},
        {"source": "user", "message": "Look.", "timestamp": "2026-03-02T10:00:04Z"},
        {"source": "agent", "message": "Seen.", "timestamp": "2026-03-02T10:00:05Z", "metrics": {"prompt_tokens": 40}},
    ]
    child = {"schema_version": "ATIF-v1.7", "trajectory_id": "child", "steps": steps}
    parent["steps"][2]["observation"]["results"][0]["subagent_trajectory_ref"] = [{"trajectory_id": "child"}]
    path = write(tmp_path, [parent | {"subagent_trajectories": [child]}] if embedded else [child, parent])
    assert figures(path)[:4] == (2, 1, 4, 996 + 40)
    ((number, subagent),) = sent(make_workload(Load(trace=path)).open(0))[1].subagents
    assert (number, [m["content"] for m in subagent.begin().messages]) == (1, ["Copied.", "Look."])


def test_each_array_of_messages_is_a_conversation(tmp_path):
    messages = [say("user", "Hi"), call("c"), say("tool", "23"), say("assistant", "Bye")]
    assert figures(write(tmp_path, [messages, messages[:2]]))[:3] == (2, 0, 3)


def test_a_prompt_that_shrinks_while_its_text_grows_is_not_taken_for_cached(tmp_path):
    trajectory = sample("atif-trajectory.json")
    trajectory["steps"][4]["metrics"] |= {"prompt_tokens": 200, "cached_tokens": 32}
    assert inspect_trace(write(tmp_path, [trajectory])).best_cached_fraction == (224 + 32) / (236 + 330 + 200)


def test_text_that_is_far_shorter_than_its_count_is_replayed_as_tokens(tmp_path):
    record = {"request": {"messages": [say("user", "Hi")]}, "response": {"usage": {"prompt_tokens": 9000}}}
    assert len(make_workload(Load(trace=write(tmp_path, [record]))).open(0).begin().token_ids) == 9000


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("burstgpt.csv", ",199,", ",many,"),
        ("azure-llm-inference.csv", "2026-03-02 10:00:00.2481060", "02/03/2026 10:00"),
        ("bailian.jsonl", '"input_length": 125', '"input_length": -1'),
        ("claude-code-session.jsonl", '"output_tokens":3,', '"output_tokens":"few",'),
    ],
)
def test_a_record_that_cannot_be_read_is_named(tmp_path, name, old, new):
    (tmp_path / name).write_text((LOGS / name).read_text().replace(old, new))
    with pytest.raises(InputError, match=f"{name}, line 3: "):
        inspect_trace(tmp_path / name)


def places_in(value):
    inner = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in inner:
        yield value, key
        yield from places_in(item)


JUNK = [None, "", "x", "[1]", '{"a": 1}', -1, 1.5, 10**30, True, [], [None], [[]], ["x"], [{}], {}, {"a": []}]


@pytest.mark.parametrize("name", [name for name in EXPECTED if not name.endswith(".csv") and "miss-" not in name])
def test_a_value_of_the_wrong_kind_is_read_or_named_and_never_a_crash(tmp_path, name, tries=25):
    rng = Random(name)
    for _ in range(tries):
        records = sample(name)
        holder, key = rng.choice(list(places_in(records)))
        holder[key] = rng.choice(JUNK)
        (tmp_path / name).write_text(json.dumps(records))
        with suppress(InputError):
            assert make_workload(Load(trace=tmp_path / name)).open(0).begin()
