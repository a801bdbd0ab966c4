import json

import msgspec
import pytest

from loadgen import InputError, Load
from loadgen.core.run_folder import line_of
from loadgen.core.shape import StepSize, shared_tokens
from loadgen.workload.conversation import Reply
from loadgen.workload.messages import ToolCall
from loadgen.workload.sources import make_workload
from tests.workload.traces.samples import (
    RECORDS,
    TOOLS,
    call,
    dialogue,
    mlperf,
    requests_of,
    say,
    sent,
    shapes,
    warned,
    words,
    workload_of,
)

END = say("assistant", "Done.")


def chat(folder, *messages, tools=TOOLS):
    return workload_of(folder, [{"messages": [say("user", "Hi"), *messages, END], "tools": tools}])


def last_message(workload):
    return sent(workload.open(0))[-1].messages[-1]


def test_the_recorded_text_is_sent_whatever_the_model_says(tmp_path):
    workload = workload_of(tmp_path, RECORDS["conversations"])
    requests = sent(workload.open(0), lambda _: Reply(text="Other", calls=[ToolCall("x", "look", "{}")]))
    recorded = [message | {"content": message["content"] or ""} for message in dialogue("a")]
    assert [(r.messages, r.tools, r.shared_tokens) for r in requests] == [
        (recorded[:n], TOOLS, None) for n in (2, 4, 6)
    ]
    steps = workload.shape(0).steps
    assert [request.forced_tokens for request in requests] == [step.output.tokens for step in steps]
    assert not {step.output.id for step in steps} & {name for step in steps for name, _ in step.prompt}
    assert workload.kind == "trace" and warned(workload, "estimated")


def test_natural_replies_are_not_forced_and_need_text(tmp_path):
    workload = workload_of(tmp_path, RECORDS["conversations"], natural=True)
    assert workload.kind == "natural" and {request.forced_tokens for request in sent(workload.open(0))} == {None}
    with pytest.raises(InputError, match="--natural needs text"):
        workload_of(tmp_path, RECORDS["mooncake"], natural=True)


def test_mlperf_lines_become_messages_and_waits(tmp_path):
    interleaved = [line for pair in zip(mlperf("a"), mlperf("b"), strict=True) for line in pair]
    requests = sent(workload_of(tmp_path, interleaved, time_scale=2, tool_delay=10, limit=1).open(0))
    assert [request.delay_s for request in requests] == [0, 11, 14]
    roles = [message["role"] for message in requests[-1].messages]
    assert roles == ["system", "user", "assistant", "tool", "tool", "assistant", "user"]
    assert requests[-1].messages[2]["reasoning_content"] == "Both." and requests[-1].tools == TOOLS


def test_mlperf_turns_out_of_order_are_refused(tmp_path):
    with pytest.raises(InputError, match="line 7: turn 1 follows turn 6"):
        workload_of(tmp_path, mlperf("a") * 2)


@pytest.mark.parametrize(
    ("plain", "other"),
    [
        (say("user", "a\nb"), say("user", [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}])),
        (say("tool", ""), say("tool", None, tool_calls=None)),
        (say("tool", '[{"é": 1}]'), say("tool", [{"é": 1}])),
        (call("c", '{"a":[1,"\\u00e9"]}'), call("c", {"a": [1, "é"]})),
        (call("c", "{}"), call("c", None)),
        (call("c", "{}"), say("assistant", "", function_call={"name": "look", "arguments": ""})),
    ],
)
def test_spellings_of_a_message_have_one_shape(tmp_path, plain, other):
    assert chat(tmp_path, plain).shape(0) == chat(tmp_path, other).shape(0)


@pytest.mark.parametrize("tools", [json.dumps(TOOLS), [TOOLS[0]["function"]]])
def test_spellings_of_tools_are_sent_alike(tmp_path, tools):
    assert chat(tmp_path, tools=tools).open(0).begin().tools == TOOLS


@pytest.mark.parametrize("broken", ['{"cut sho', "[1]", "[" * 5000], ids=range(3))
def test_broken_arguments_are_wrapped_and_keep_their_length(tmp_path, broken):
    workload = chat(tmp_path, call("c", broken))
    assert json.loads(last_message(workload)["tool_calls"][0]["function"]["arguments"]) == {"input": broken}
    assert warned(workload, "no JSON object (1; first at")


def test_an_image_is_left_out_aloud(tmp_path):
    workload = chat(tmp_path, say("user", [{"type": "image_url", "image_url": {}}, {"type": "text", "text": "See"}]))
    assert last_message(workload)["content"] == "See" and warned(workload, "images")


def test_anthropics_parts_are_sent_as_chat_messages(tmp_path):
    workload = chat(tmp_path, say("user", [{"type": "tool_result", "tool_use_id": "t", "content": "long"}]))
    assert last_message(workload) == say("tool", "long", tool_call_id="t")


def test_half_an_emoji_can_be_sent(tmp_path):
    (tmp_path / "t").write_text(json.dumps({"messages": [say("user", "cut \ud83d"), END]}))
    messages = make_workload(Load(trace=tmp_path / "t")).open(0).begin().messages
    assert msgspec.json.encode(messages) == b'[{"role":"user","content":"cut ?"}]'


def test_messages_that_differ_late_share_their_beginning(tmp_path):
    records = [{"messages": [say("user", f"{words('document', 1000)} {question}"), END]} for question in ("Who", "Why")]
    one, other = (task.steps[0].prompt for task in shapes(workload_of(tmp_path, records)))
    assert 1000 - 60 <= shared_tokens(one, other) <= 1000 + 3


def test_segment_names_do_not_depend_on_the_text(tmp_path):
    one, other = (chat(tmp_path, say("user", secret)).shape(0) for secret in ("yes", "no"))
    assert line_of(one) == line_of(other)


def test_a_measured_shape_has_the_servers_sizes_and_the_same_sharing(tmp_path):
    log = requests_of(dialogue("a", calls=3)) + requests_of(dialogue("b"))
    log[3]["messages"][5] = say("tool", "Cleared.")
    workload = workload_of(tmp_path, log)
    measured = []
    for task in (1, 0):
        sizes = [StepSize(2 * step.prompt_tokens, 5) for step in workload.shape(task).steps]
        replies = (Reply(prompt_tokens=size.prompt_tokens) for size in sizes)
        conversation = workload.open(task)
        requests = sent(conversation, lambda _, replies=replies: next(replies))
        measured += conversation.shape(sizes).steps
    estimated = [*workload.shape(1).steps, *workload.shape(0).steps]
    assert {step.output.tokens for step in measured} == {5}
    for ours, theirs in zip(estimated, measured, strict=True):
        doubled = [2 * shared_tokens(ours.prompt, step.prompt) for step in estimated]
        assert [shared_tokens(theirs.prompt, step.prompt) for step in measured] == doubled
    assert requests[3].shared_tokens == shared_tokens(measured[-2].prompt, measured[-1].prompt)
