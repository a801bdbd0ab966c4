"""Agents' own files beyond one plain session: sub-agents, compactions, forks, retries and the ways of counting."""

import pytest

from loadgen.core.errors import InputError
from loadgen.core.shape import shared_tokens
from loadgen.workload.traces.inspection import inspect_trace
from tests.workload.traces.samples import mooncake, say, shapes, warned, workload_of, write

START = 1_789_000_000


def lengths(steps):
    return [(step.prompt_tokens, step.output.tokens) for step in steps]


def waits(steps):
    return [round(step.delay_s, 2) for step in steps]


def totals(folder):
    found = inspect_trace(folder)
    return found.tasks, found.subagents, found.steps, found.prompt_tokens


def gemini(name, second, prompt, cached=0, **more):
    tokens = {"input": prompt, "output": 10, "thoughts": 5, "cached": cached, "total": prompt + 15}
    return {"id": name, "timestamp": START + second, "type": "gemini", "tokens": tokens} | more


def gemini_user(second, content="Go on."):
    return {"id": f"user {second}", "timestamp": START + second, "type": "user", "content": content}


def test_geminis_rewound_calls_count_and_its_checkpoints_do_not_repeat_them(tmp_path):
    first = gemini("a", 2, 1000, toolCalls=[{"timestamp": START + 5}])
    records = [
        {"sessionId": "s", "projectHash": "p"},
        *(gemini_user(0), first | {"tokens": None, "toolCalls": None}, first, gemini("b", 7, 1200, 992)),
        {"$rewindTo": "b"},
        {"$set": {"messages": [first | {"tokens": None}, gemini_user(9, "<state_snapshot>")]}},
        gemini("c", 12, 1500),
    ]
    (task,) = shapes(workload_of(tmp_path, records, limit=9))
    assert (lengths(task.steps), waits(task.steps)) == ([(1000, 15), (1200, 15), (1500, 15)], [0, 3, 2])
    assert [miss.cause for miss in inspect_trace(tmp_path).misses] == ["history_rewritten"]


@pytest.mark.parametrize(("session", "file"), [("child", "s/child.jsonl"), ("s", "session-2.jsonl")])
def test_geminis_sub_agent_runs_inside_its_parent(tmp_path, session, file):
    messages = [gemini_user(0), gemini("a", 1, 1000, toolCalls=[{"timestamp": START + 9}]), gemini("b", 11, 1200)]
    write(tmp_path, [{"sessionId": "s", "projectHash": "p", "messages": messages}], "session-1.json")
    write(
        tmp_path, [{"sessionId": "s", "projectHash": "p"}, *messages], "session-1.jsonl"
    )  # resumed by a later version
    (tmp_path / "s").mkdir()
    write(
        tmp_path,
        [{"sessionId": session, "projectHash": "p", "kind": "subagent"}, gemini_user(2), gemini("c", 4, 300)],
        file,
    )
    assert totals(tmp_path) == (2, 1, 3, 2500)


def qwen(name, second, kind, **more):
    return {"uuid": name, "sessionId": "s", "timestamp": START + second, "type": kind, "message": {"parts": []}} | more


def qwen_reply(name, second, prompt, total=10, **more):
    usage = {"promptTokenCount": prompt, "candidatesTokenCount": 10, "thoughtsTokenCount": 4}
    return qwen(name, second, "assistant", usageMetadata=usage | {"totalTokenCount": prompt + total}, **more)


def qwen_event(second, prompt, prompt_id, kind="api_response"):
    event = {"event.name": f"qwen-code.{kind}", "prompt_id": prompt_id, "duration_ms": 500, "output_token_count": 10}
    event |= {"input_token_count": prompt, "total_token_count": prompt + 10}
    return qwen(f"event {second}", second, "system", subtype="ui_telemetry", systemPayload={"uiEvent": event})


def test_qwens_telemetry_adds_only_the_sub_agents_calls(tmp_path):
    records = [
        *(qwen("u", 0, "user"), qwen_event(1, 0, "s########0", "api_error"), qwen_event(2, 1000, "s########0")),
        *(qwen_reply("a", 2, 1000), qwen_event(4, 300, "s#explore-1#0"), qwen_event(6, 400, "s#explore-1#1")),
        *(qwen("r", 7, "tool_result"), qwen_reply("b", 9, 1200, total=14), qwen_event(10, 50, "title")),
    ]
    workload = workload_of(tmp_path, records, limit=9)
    (task,) = shapes(workload)
    assert lengths(task.steps) == [(1000, 10), (1200, 14)]
    assert lengths(task.steps[1].subagents[0]) == [(300, 10), (400, 10)]
    assert warned(workload, "as failed (1") and warned(workload, "outside the conversation (1)")
    write(
        tmp_path,
        [qwen_reply("c", 4, 300, agentId="explore-1"), qwen_reply("d", 6, 400, agentId="explore-1")],
        "a.jsonl",
    )
    copies = [record | {"sessionId": "f", "forkedFrom": {"sessionId": "s"}} for record in records]
    write(tmp_path, [*copies, qwen_reply("e", 20, 1300, sessionId="f")], "fork.jsonl")
    assert totals(tmp_path) == (3, 1, 5, 4200)


def pi(name, second, prompt, cached=0, output=10, stop="stop"):
    usage = {"input": prompt - cached, "output": output, "cacheRead": cached, "cacheWrite": 0}
    message = {"role": "assistant", "usage": usage, "stopReason": stop, "timestamp": (START + second) * 1000}
    return {"type": "message", "id": name, "parentId": None, "timestamp": START + second + 1, "message": message}


def test_pis_forks_compactions_and_aborted_turns(tmp_path):
    history = [pi("a", 0, 1000), pi("b", 3, 0, output=0, stop="aborted"), pi("c", 6, 1200, 992, stop="aborted")]
    records = [{"type": "session", "id": "s", "cwd": "/"}, *history, {"type": "compaction"}, pi("d", 9, 1300)]
    (task,) = shapes(workload_of(tmp_path, records, limit=9))
    assert (lengths(task.steps), waits(task.steps)) == ([(1000, 10), (1200, 10), (1300, 10)], [0, 5, 2])
    write(tmp_path, [{"type": "session", "id": "f", "cwd": "/"}, *history, pi("e", 20, 1400, 1200)], "z.jsonl")
    assert totals(tmp_path) == (2, 0, 4, 4900)
    assert [miss.cause for miss in inspect_trace(tmp_path).misses] == ["history_rewritten"]


def test_no_cached_token_at_all_is_not_blamed_on_the_server(tmp_path):
    found = inspect_trace(write(tmp_path, [pi(str(n), n, 1000 * n) for n in range(1, 5)]))
    assert (found.recorded_cached_fraction, found.server_misses) == (None, [])
    assert warned(found, "--enable-prompt-tokens-details")


def opencode(second, prompt, *parts, tokens=None, **more):
    counts = {"input": prompt, "output": 10, "reasoning": 4, "cache": {"read": 0, "write": 0}, "total": prompt + 14}
    time = {"created": (START + second) * 1000, "completed": (START + second + 9) * 1000}
    return {"info": {"role": "assistant", "time": time, "tokens": counts | (tokens or {})} | more, "parts": list(parts)}


def opencode_tool(start, end, **state):
    time = {"start": (START + start) * 1000, "end": (START + end) * 1000}
    return {"type": "tool", "tool": "task", "state": {"time": time} | state}


@pytest.mark.parametrize(("total", "output"), [(1014, 14), (1010, 10), (None, 10)])
def test_opencodes_total_tells_whether_the_output_holds_the_reasoning(tmp_path, total, output):
    export = {"info": {"id": "ses_a"}, "messages": [opencode(0, 1000, tokens={"total": total})]}
    assert lengths(shapes(workload_of(tmp_path, [export], limit=9))[0].steps) == [(1000, output)]


def test_opencodes_message_of_several_steps_waits_for_each_tool(tmp_path):
    start, finish = {"type": "step-start"}, {"type": "step-finish"}
    steps = [
        (start, opencode_tool(n + 1, n + 3), finish | {"tokens": {"input": 1000 + n, "output": 5}}) for n in (0, 4)
    ]
    export = {"info": {"id": "ses_a"}, "messages": [opencode(0, 1004, *steps[0], *steps[1]), opencode(10, 1100)]}
    (task,) = shapes(workload_of(tmp_path, [export], limit=9))
    assert (lengths(task.steps), waits(task.steps)) == ([(1000, 5), (1004, 5), (1100, 14)], [0, 2, 5])


def test_opencodes_sub_agents_forks_summaries_and_errors(tmp_path):
    messages = [
        opencode(0, 1000, opencode_tool(1, 20, metadata={"sessionId": "ses_b"})),
        opencode(21, 0, tokens={"output": 0}, error={"name": "MessageAbortedError"}),
        *(opencode(31, 1200, summary=True), opencode(41, 500)),
    ]
    write(tmp_path, [{"info": {"id": "ses_a"}, "messages": messages}], "a.json")
    found = inspect_trace(tmp_path)
    assert warned(found, "not in the log (1)") and warned(found, "as failed (1")
    assert [miss.cause for miss in found.misses] == ["history_rewritten"]
    write(tmp_path, [{"info": {"id": "ses_b", "parentID": "ses_a"}, "messages": [opencode(2, 300)]}], "b.json")
    write(tmp_path, [{"info": {"id": "ses_c"}, "messages": [*messages, opencode(60, 700)]}], "c.json")
    assert totals(tmp_path) == (3, 1, 5, 3700)


def test_aiperfs_later_turns_follow_the_earlier_ones_and_their_replies(tmp_path):
    records = [
        mooncake(2000, 100, None),
        {"session_id": "a", "input_length": 600, "output_length": 10, "timestamp": 1000},
        {"session_id": "a", "input_length": 50, "output_length": 20, "delay": 1500},
    ]
    session, lone = shapes(workload_of(tmp_path, records, limit=9))
    assert (lengths(session.steps), waits(session.steps)) == ([(600, 10), (660, 20)], [0, 1.5])
    assert (session.arrival_s, lone.arrival_s, shared_tokens(*(step.prompt for step in session.steps))) == (0, 1, 600)


@pytest.mark.parametrize(
    ("ids", "more"), [([0, 2, 3], {}), ([7, 8, 9], {"context_mode": "message_array_with_responses"})]
)
def test_aiperfs_whole_prompts_are_not_added_up(tmp_path, ids, more):
    records = [line | {"session_id": "a"} | more for line in (mooncake(0, 600, [0, 1]), mooncake(5, 1100, ids))]
    assert lengths(shapes(workload_of(tmp_path, records, limit=9))[0].steps) == [(600, 4), (1100, 4)]


@pytest.mark.parametrize(
    "records",
    [
        [{"session_id": "a", "text_input": text, "output_length": 300} for text in ("One", "Two")],
        [
            {"session_id": "a", "messages": [say("user", text)], "output_length": 300, "assistant_responses": "live"}
            for text in "ab"
        ],
        [{"turns": [{"text": text, "output_length": 300} for text in ("One", "Two")]}],
    ],
)
def test_aiperfs_texts_make_a_conversation_without_arrivals(tmp_path, records):
    (task,) = shapes(workload_of(tmp_path, records, limit=9))
    first, second = (step.prompt_tokens for step in task.steps)
    assert (task.arrival_s, second - first) == (None, pytest.approx(300, rel=0.15))


def test_a_prompt_that_cannot_be_added_up_is_refused(tmp_path):
    with pytest.raises(InputError, match="line 2: the turn before has no `output_length`"):
        workload_of(tmp_path, [{"session_id": "a", "input_length": 5}] * 2)


@pytest.mark.parametrize("size", [16, 64, 528, 1024])
def test_the_size_of_a_block_is_told_from_the_lines(tmp_path, size):
    records = [mooncake(0, 40 * size, list(range(40))), mooncake(1, 50 * size + 1, [*range(30), *range(100, 121)])]
    one, other = shapes(workload_of(tmp_path, records))
    assert shared_tokens(one.steps[0].prompt, other.steps[0].prompt) == 30 * size


def test_unrelated_codex_sessions_may_have_the_same_totals(tmp_path):
    usage = {"input_tokens": 1000, "output_tokens": 10}
    for name in "ab":
        count = {"type": "token_count", "info": {"total_token_usage": usage, "last_token_usage": usage}}
        lines = [("session_meta", {"id": name}), ("event_msg", count)]
        write(tmp_path, [{"timestamp": START, "type": kind, "payload": held} for kind, held in lines], f"{name}.jsonl")
    assert totals(tmp_path) == (2, 0, 2, 2000)


def test_a_message_with_counts_is_a_call_whatever_its_type(tmp_path):
    messages = [gemini("a", 1, 1000, type="qwen"), gemini("b", 2, 1200), {"id": "c", "type": "info"}]
    assert totals(write(tmp_path, [{"sessionId": "s", "projectHash": "p", "messages": messages}])) == (1, 0, 2, 2200)


def test_geminis_messages_without_counts_were_no_calls(tmp_path):
    tools = gemini("tools", 5, 0, tokens=None, toolCalls=[{"timestamp": START + 5}])
    summary = [gemini_user(9, [{"text": "<state_snapshot>"}]), gemini("Got it.", 9, 0, tokens=None)]
    records = [gemini_user(0), gemini("a", 2, 1000), tools, gemini("b", 7, 1200, 992), *summary, gemini("c", 12, 1500)]
    found = inspect_trace(write(tmp_path, [{"sessionId": "s", "projectHash": "p"}, *records]))
    assert (found.steps, found.delay_s, [miss.cause for miss in found.misses]) == (3, 3 + 2, ["history_rewritten"])
    assert not warned(found, "skipped")


def test_geminis_total_may_hold_the_tokens_of_its_own_tools(tmp_path):
    tokens = {"input": 1000, "output": 10, "thoughts": 5, "tool": 11, "total": 1026}
    assert inspect_trace(write(tmp_path, [gemini("a", 0, 0, tokens=tokens)])).output_tokens == 15


def test_qwens_reply_without_counts_has_its_telemetrys(tmp_path):
    records = [qwen("u", 0, "user"), qwen_event(2, 1000, "fb3fa8d964fb7"), qwen("a", 2, "assistant")]
    assert totals(write(tmp_path, records)) == (1, 0, 1, 1000)


def test_opencode_asks_again_as_soon_as_its_tools_are_done(tmp_path):
    def event(second, **part):
        return {"timestamp": (START + second) * 1000, "sessionID": "ses_a", "part": part}

    finish = {"type": "step-finish", "reason": "tool-calls"}
    records = [
        *(event(0, type="step-start"), event(3, **opencode_tool(1, 3)), event(3, **finish, tokens={"input": 900})),
        *(event(9, type="step-start"), event(10, **finish, tokens={"input": 1000})),
    ]
    assert inspect_trace(write(tmp_path, records)).delay_s == 2


def test_opencodes_stored_messages_are_a_file_each(tmp_path):
    for name, message in enumerate([{"role": "user"}, opencode(0, 1000)["info"], opencode(10, 1100)["info"]]):
        write(tmp_path, [message | {"sessionID": "ses_a"}], f"msg_{name}.json")
    assert totals(tmp_path) == (1, 0, 2, 2100)


def test_opencodes_server_lists_a_sessions_messages(tmp_path):
    listed = [opencode(10 * n, 1000 + n, sessionID="ses_a", id=f"msg_{n}", parentID="msg_u") for n in range(2)]
    assert totals(write(tmp_path, [listed])) == (1, 0, 2, 2001)


def test_pis_events_need_no_heading(tmp_path):
    ends = [{"type": "message_end", "message": pi("a", 5 * n, 1000 + n)["message"]} for n in range(2)]
    assert totals(write(tmp_path, [{"type": "agent_start"}, *ends, {"messages": []}])) == (1, 0, 2, 2001)


def test_a_codex_fork_that_names_no_original_is_told_by_its_copy(tmp_path):
    def rollout(name, *seconds):
        lines = [{"timestamp": START + seconds[0], "type": "session_meta", "payload": {"id": name}}]
        for number, second in enumerate(seconds, 1):
            info = {"total_token_usage": {"input_tokens": 1000 * number, "output_tokens": 10 * number}}
            lines.append({"timestamp": START + second, "type": "event_msg", "payload": {"info": info}})
        write(tmp_path, lines, f"{name}.jsonl")

    rollout("original", 0, 5, 9)
    rollout("fork", 60, 60, 60, 70)
    assert totals(tmp_path) == (2, 0, 4, 4000)


def test_a_bad_count_is_named_as_the_file_names_it(tmp_path):
    with pytest.raises(InputError, match=r"line 1: .*`\$\.thoughts`"):
        inspect_trace(write(tmp_path, [gemini("a", 0, 0, tokens={"input": 9, "thoughts": "N/A"})]))
