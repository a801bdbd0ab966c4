"""Small traces, written for these tests."""

import json
from pathlib import Path
from random import Random

from loadgen.workload.conversation import Reply, Request
from loadgen.workload.load import Load
from loadgen.workload.plain import WORDS
from loadgen.workload.sources import make_workload

LOGS = Path(__file__).with_name("logs")
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}]


def words(seed, count):
    return " ".join(Random(seed).choices(WORDS, k=count))


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, arguments='{"städte": "東京"}', **more):
    calls = [{"id": name, "type": "function", "function": {"name": "look", "arguments": arguments}}]
    return say("assistant", None, tool_calls=calls, **more)


def dialogue(name, calls=2, size=30):
    """A shared system message, a question, some calls with their results, and an answer."""
    messages = [say("system", words("system", 4 * size)), say("user", f"{name}: {words(name, size)}")]
    for index in range(calls):
        key = f"{name}{index}"
        messages += [call(key, json.dumps({"für": key})), say("tool", words(key, size), tool_call_id=key)]
    return [*messages, say("assistant", f"Done with {name}.")]


def requests_of(messages):
    ends = (index for index, message in enumerate(messages) if message["role"] == "assistant")
    return [{"model": "m", "messages": messages[:end], "tools": TOOLS} for end in ends]


def hashed(tokens, ids, out=4, **more):
    return {"type": "n", "in": tokens, "out": out, "hash_ids": list(ids), **more}


def mooncake(timestamp, tokens, ids, out=4):
    return {"timestamp": timestamp, "input_length": tokens, "output_length": out, "hash_ids": ids}


def mlperf(name):
    first = say("user", f"Mend {name}", system=words("system", 50), tools=TOOLS)
    parallel = {"role": "assistant", "reasoning_content": "Both.", "tool_calls": call("a")["tool_calls"] * 2}
    results = {"role": "tool", "tool_results": [{"tool_call_id": "a", "content": "é"}] * 2, "delay_seconds": 0.5}
    lines = [first, parallel, results, say("assistant", "Mended."), say("user", "Again", delay_seconds=2), call("b")]
    return [{"conversation_id": name, "turn": turn, **line} for turn, line in enumerate(lines, 1)]


_LOGS = [requests_of(dialogue(name)) for name in "ab"]
_REQUESTS = [
    hashed(400, range(6), t=0, think_time=0),
    hashed(700, range(10), t=9, think_time=0.2),
    hashed(600, [0, 1, 2, 3, 20, 21, 22, 23, 24], t=20, think_time=0.1),
]
RECORDS = {
    "conversations": [{"messages": dialogue(name), "tools": TOOLS} for name in "ab"],
    "requests": [request for pair in zip(*_LOGS, strict=True) for request in pair],
    "tau-bench": [{"task_id": 0, "trial": n, "traj": [*dialogue(f"t{n}"), say("user", "Bye")]} for n in range(2)],
    "mlperf": mlperf("a") + mlperf("b"),
    "mooncake": [mooncake(500, 600, [0, 1]), mooncake(600, 1100, [0, 2, 3]), mooncake(800, 1200, [0, 2, 4])],
    "kv-cache-tester": [{"id": "a", "block_size": 64, "hash_id_scope": "local", "requests": _REQUESTS}],
    "workload": [{"family": "f", "prefix_tokens": 300, "steps": [{"new_tokens": 70, "output_tokens": 30}] * 3}] * 2,
}


def write(folder, records, name="trace.jsonl"):
    path = folder / name
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), encoding="utf-8")
    return path


def workload_of(folder, records, **load):
    return make_workload(Load(trace=write(folder, records), **load))


def shapes(workload):
    return [workload.shape(number) for number in range(workload.count)]


def sent(conversation, answer=lambda request: Reply()):
    """Every request of a task."""
    requests = [conversation.begin()]
    while isinstance(request := conversation.advance(answer(requests[-1])), Request):
        requests.append(request)
    return requests


def warned(result, text):
    return any(text in warning for warning in result.warnings)
