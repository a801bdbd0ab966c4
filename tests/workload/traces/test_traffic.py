"""Calls handed over one at a time, as a proxy does."""

import gc
import json
from math import inf
from types import FunctionType

import msgspec
import pytest

from loadgen import inspect_trace
from loadgen.core.records import RunInfo, ServerInfo, StepRecord
from loadgen.core.run_folder import OPEN_TASKS, RunWriter, line_of
from loadgen.workload.traces.dialects import call_of
from loadgen.workload.traces.misses.diagnosis import Diagnosis, MissTally
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.records import Record
from loadgen.workload.traces.tasks.traffic import Traffic
from tests.workload.traces.samples import RECORDS, dialogue, requests_of, say

NOWHERE = Record({}, "a request")


def passing(traffic, request, second=0):
    call = call_of(
        request, {"usage": {"prompt_tokens": 200 * len(request["messages"]), "completion_tokens": 9}}, NOWHERE
    )
    call.start_s, call.end_s = second, second + 1
    return traffic.add(call)


def test_each_call_is_placed_at_once_and_a_quiet_task_ends():
    traffic = Traffic("captured", MissTally(16), Notes())
    placed = [passing(traffic, request, 3 * n) for n, request in enumerate(RECORDS["requests"])]
    assert [(p.task, p.step, p.shared_tokens) for p in placed] == [(n % 2, n // 2, None) for n in range(6)]
    (first,) = traffic.ended(quiet_since_s=15)
    assert [(step.prompt_tokens, step.delay_s) for step in first.steps] == [(400, 0), (800, 5), (1200, 5)]
    assert [task.task for task in traffic.ended(inf)] == [1]


def test_only_so_many_tasks_stay_open():
    traffic = Traffic("captured", MissTally(16), Notes(), most_open_tasks=2)
    for name in "abcde":
        passing(traffic, requests_of(dialogue(name))[0])
    assert [task.task for task in traffic.ended()] == [0, 1, 2]


def test_causes_are_found_without_keeping_text(tmp_path):
    traffic = Traffic("captured", tally := MissTally(16), Notes())
    for second, request in enumerate(requests_of(dialogue("a"))):
        placed = passing(traffic, request | {"messages": [say("system", f"Secret {second}"), *request["messages"][1:]]})
    assert (placed.task, placed.step) == (0, 2) and placed.shared_tokens < 400
    tally.diagnosis().save(tmp_path)
    assert [(miss.cause, miss.steps) for miss in Diagnosis.saved_in(tmp_path).misses] == [("system_changed", 2)]
    held, seen = [traffic], set()
    while held:
        if id(value := held.pop()) not in seen and not isinstance(value, type | FunctionType):
            seen.add(id(value))
            assert not (isinstance(value, str | bytes) and "Secret" in str(value))
            held += gc.get_referents(value) + [getattr(value, name) for name in getattr(value, "__struct_fields__", ())]


CHAT = [
    {"choices": [{"index": 0, "delta": {"role": "assistant", "reasoning": "Hm."}}]},
    {"choices": [{"index": 0, "delta": {"content": "Look"}}]},
    {"choices": [{"delta": {"tool_calls": [{"index": 0, "id": "c", "function": {"name": "f", "arguments": '{"a"'}}]}}]},
    {"choices": [{"delta": {"tool_calls": [{"index": 0, "function": {"arguments": ": 1}"}}]}}]},
    {
        "choices": [],
        "usage": {"prompt_tokens": 50, "completion_tokens": 7, "prompt_tokens_details": {"cached_tokens": 32}},
    },
]
MESSAGES = [
    {"type": "message_start", "message": {"role": "assistant", "usage": {"input_tokens": 50, "output_tokens": 0}}},
    {"type": "content_block_start", "index": 0, "content_block": {"type": "thinking", "thinking": ""}},
    {"type": "content_block_delta", "index": 0, "delta": {"thinking": "Hm."}},
    {"type": "content_block_start", "index": 1, "content_block": {"type": "text", "text": ""}},
    {"type": "content_block_delta", "index": 1, "delta": {"text": "Look"}},
    {"type": "content_block_start", "index": 2, "content_block": {"type": "tool_use", "id": "c", "name": "f"}},
    {"type": "content_block_delta", "index": 2, "delta": {"partial_json": '{"a": 1}'}},
    {"type": "message_delta", "usage": {"input_tokens": 18, "cache_read_input_tokens": 32, "output_tokens": 7}},
]
ITEMS = [
    {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Look"}]},
    {"type": "function_call", "call_id": "c", "name": "f", "arguments": '{"a": 1}'},
]
USAGE = {"input_tokens": 50, "output_tokens": 7, "input_tokens_details": {"cached_tokens": 32}}
RESPONSES = [
    {"type": "response.created", "response": {"id": "r", "output": []}},
    {"type": "response.completed", "response": {"id": "r", "output": ITEMS, "usage": USAGE}},
]


@pytest.mark.parametrize("events", [CHAT, MESSAGES, RESPONSES])
def test_a_stream_in_any_dialect_gives_the_same_reply_and_usage(events):
    text = "".join(f"event: x\r\ndata: {json.dumps(event)}\r\n\r\n" for event in events) + "data: [DONE]\n\n"
    for response in (events, text):
        call = call_of(None, response, NOWHERE)
        assert (call.reply.reasoning, call.reply.text, call.reply.calls) == ("Hm.", "Look", (("c", "f", '{"a": 1}'),))
        assert (call.usage.prompt_tokens, call.usage.output_tokens, call.usage.cached_tokens) == (50, 7, 32)


def test_a_capture_that_is_still_running_is_inspected_with_its_own_blocks_and_causes(tmp_path):
    traffic = Traffic("captured", tally := MissTally(32), Notes())
    info = RunInfo(source="measured", status="running", agents=1, server=ServerInfo(block_size=32))
    with RunWriter(tmp_path, info) as writer:
        for second, request in enumerate(requests_of(dialogue("a"))):
            placed = passing(traffic, request | {"cache_salt": str(second)}, second)
            writer.add(StepRecord(task=placed.task, step=placed.step, start_s=second, latency_s=1))
    (tmp_path / OPEN_TASKS).write_bytes(msgspec.json.encode(line_of(next(traffic.open_tasks()))) + b"\n")
    tally.diagnosis().save(tmp_path)
    found = inspect_trace(tmp_path)
    assert (found.tasks, found.steps, found.block_size, found.token_counts) == (1, 3, 32, "estimated")
    assert [(miss.cause, miss.lost_tokens) for miss in found.misses] == [("cache_salt", 384 + 800)]
