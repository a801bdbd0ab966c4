"""Does each reader's time grow only as its log does? CPU time on a small log, and on one ten times the size.

Usage: python benchmarks/reader_scaling.py [--steps 500] [FILE ...]

Each file, by default those of the tests, is copied with other ids and words until it has so many steps. Two more logs
are one long session each, which is where a cost that grows with the history would show.
"""

import argparse
import json
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from loadgen import inspect_trace
from loadgen.workload.traces.formats import open_log
from loadgen.workload.traces.notes import Notes

LOGS = Path(__file__).parents[1] / "tests/workload/traces/logs"
CASES = {
    "log-aiperf-session-delays": "trace.jsonl",
    "log-gemini-cli-lines": "session-2026-09-10T00-26-e6b36ed0.jsonl",
    "log-opencode-export": "session.json",
    "log-pi-session": "session.jsonl",
    "log-qwen-code-session": "chats",
}
MOST_SLOWDOWN = 1.5  # in time a step

_IS_ID = re.compile(r"(^|_)(uu)?id$|(Id|ID|Uuid)$|^(content|text|value)$")


def renamed(value: object, copy: int, key: str = "") -> object:
    if isinstance(value, dict):
        return {name: renamed(inner, copy, name) for name, inner in value.items()}
    if isinstance(value, list):
        return [renamed(inner, copy, key) for inner in value]
    if key.endswith("chat_id") and isinstance(value, int):
        return value if value < 0 else value + 10**6 * copy
    if key in ("timestamp", "created") and isinstance(value, int) and value > 10**12:  # or it would be a fork's copy
        return value + copy
    return f"{value}{copy}" if _IS_ID.search(key) and isinstance(value, str) and value[:1] not in "{[" else value


def copies(sample: Path, steps: int) -> Iterator[object]:
    name, records = open_log(sample, None, Notes())
    fields = [record.fields for record in records]
    for copy in range(-(-steps // inspect_trace(sample, agents=1).steps)):
        yield from [renamed(fields, copy)] if name == "message-list" else renamed(fields, copy)


def openhands_events(steps: int) -> Iterator[object]:
    for step in range(steps):
        response = {"id": step, "usage": {"prompt_tokens": 5000 + 400 * step, "completion_tokens": 300}}
        event = {"source": "agent", "action": "run", "timestamp": 9 * step}
        yield event | {"tool_call_metadata": {"model_response": response}}


def workload(steps: int) -> Iterator[object]:
    for _ in range(steps // 10):
        yield {"family": "f", "prefix_tokens": 300, "steps": [{"new_tokens": 70, "output_tokens": 30}] * 10}


def bare_counts(steps: int) -> Iterator[object]:
    """Conversations of ten steps that only their hits join, with a miss in every other one."""
    for step in range(steps):
        prompt = 5000 + step // 10 % 97 * 40 + 400 * (step % 10)
        cached = (prompt - 400) // 16 * 16 if step % 10 and step % 20 != 5 else 0
        counts = {"prompt_tokens": prompt, "output_tokens": 30, "cached_tokens": cached}
        yield {"request_id": step, "ts": 9 * step} | counts


def long_session_of_counts(steps: int) -> Iterator[object]:
    for step in range(steps):
        prompt = 5000 + 400 * step
        usage = {"prompt_tokens_details": {"cached_tokens": (prompt - 101) // 16 * 16 * bool(step)}}
        row = {"request_id": step, "call_type": "completion", "session_id": "s", "metadata": {"usage_object": usage}}
        yield row | {"prompt_tokens": prompt, "completion_tokens": 300, "startTime": 9 * step, "endTime": 9 * step + 5}


def long_conversation(steps: int) -> Iterator[object]:
    roles = ("user", "assistant")
    yield {"messages": [{"role": role, "content": f"{role} {step}"} for step in range(steps) for role in roles]}


def microseconds_a_step(records: Callable[[int], Iterator[object]], steps: int) -> tuple[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log.jsonl")
        log.write_text("".join(json.dumps(record) + "\n" for record in records(steps)))
        began = time.process_time()
        found = inspect_trace(log, agents=1)
        return found.format, 1e6 * (time.process_time() - began) / found.steps


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--steps", type=int, default=500)
    options = parser.parse_args()
    files = options.files or [LOGS / name for name in json.loads((LOGS / "expected.json").read_text())]
    logs = {file.name: partial(copies, file) for file in files if not file.name.startswith("miss-")}
    if not options.files:
        logs |= {case: partial(copies, LOGS.with_name("cases") / case / file) for case, file in CASES.items()}
        logs |= {"events": openhands_events, "tasks": workload, "counts": bare_counts}
    logs |= {"one session": long_session_of_counts, "one conversation": long_conversation}
    slowdowns = []
    for name, records in logs.items():
        (_, small), (kind, large) = (microseconds_a_step(records, options.steps * times) for times in (1, 10))
        slowdowns.append(large / small)
        print(f"{kind:<17}{name:<34}{small:6.0f} and {large:5.0f} µs a step: {large / small:.2f}", flush=True)
    print(f"Time a step, large over small: {max(slowdowns):.2f} at worst (at most {MOST_SLOWDOWN})")
    return max(slowdowns) <= MOST_SLOWDOWN


if __name__ == "__main__":
    sys.exit(not main())
