"""Does `loadgen inspect` stream? Its memory and CPU time on a log of chat requests, and on one four times the size.

Usage: python benchmarks/inspect_streaming.py [--gigabytes 1] [--steps 20] [--conversations | --mooncake | --clock]

The log is generated, on temporary disk: 64 agents at a time, a shared system prompt, and 2 kB of new text at each
step. The less that recurs, the harder it is: so with --steps 1, or with each task as one whole conversation.
--mooncake writes block hashes in place of text, so the same size holds millions of requests.
--clock puts the time in the system prompt, so that every request differs from its start.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from random import Random

from loadgen.workload.messages import Message, ToolCall, assistant_message, tool_message
from loadgen.workload.plain import WORDS

AGENTS = 64
MOST_MEGABYTES = 500
MOST_SLOWDOWN = 1.25  # in CPU seconds a gigabyte, from the small log to the large

rng = Random(0)
TEXT = " ".join(rng.choices(WORDS, k=500_000))


def text(chars: int) -> str:
    start = rng.randrange(len(TEXT) - chars)
    return TEXT[start : start + chars]


def opening(task: int, system: str) -> list[Message]:
    return [{"role": "system", "content": system}, {"role": "user", "content": f"{task}: {text(2000)}"}]


def exchange(task: int, step: int) -> list[Message]:
    call = ToolCall(f"{task}-{step}", "search", json.dumps({"query": text(60)}))
    return [assistant_message(text(140), [call]), tool_message(call, text(1800))]


def requests(task: int, steps: int, system: str) -> Iterator[str]:
    messages = opening(task, system)
    for step in range(steps):
        yield json.dumps({"model": "m", "messages": messages}) + "\n"
        messages += exchange(task, step)


def clocked(task: int, steps: int, system: str) -> Iterator[str]:
    for step, line in enumerate(requests(task, steps, system)):
        yield line.replace('"content": "', f'"content": "Time: {task}:{step}. ', 1)


def conversation(task: int, steps: int, system: str) -> Iterator[str]:
    messages = [*opening(task, system), *(message for step in range(steps) for message in exchange(task, step))]
    yield json.dumps({"messages": messages[:-1]}) + "\n"


def hashes(task: int, steps: int, system: str) -> Iterator[str]:
    """As in Mooncake's traces, a last, partial block has an id that no later request shares."""
    ids = count(1 + 4 * task * steps)
    blocks = [0]
    for step in range(steps):
        blocks += [next(ids), next(ids)]
        line = {"timestamp": task // AGENTS * steps + step, "input_length": 512 * len(blocks) + rng.randrange(1, 512)}
        yield json.dumps({**line, "output_length": rng.randrange(1, 800), "hash_ids": [*blocks, next(ids)]}) + "\n"


def write_log(path: Path, size: float, options: argparse.Namespace) -> int:
    """Returns the number of conversations."""
    system, tasks = text(4000), count()
    with path.open("w") as file:
        while file.tell() < size:
            agents = [options.lines_of(next(tasks), options.steps, system) for _ in range(AGENTS)]
            for turn in zip(*agents, strict=True):
                file.writelines(turn)
    return next(tasks)


def measure(size: float, options: argparse.Namespace) -> tuple[float, float]:
    """CPU seconds a gigabyte, and megabytes of memory at the peak."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log.jsonl")
        tasks = write_log(log, size, options)
        command = [sys.executable, "-m", "loadgen", "inspect", str(log), "--json"]
        child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        found = json.load(child.stdout)
        usage = os.wait4(child.pid, 0)[2]
        gigabytes = log.stat().st_size / 1e9
    steps = tasks * options.steps
    assert (found["tasks"], found["steps"]) == (steps if options.lines_of is hashes else tasks, steps), found
    seconds, megabytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6
    print(f"{gigabytes:.2f} GB, {steps:,} steps: {seconds:.1f} s, {megabytes:.0f} MB", flush=True)
    return seconds / gigabytes, megabytes


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--conversations", dest="lines_of", action="store_const", const=conversation, default=requests)
    parser.add_argument("--mooncake", dest="lines_of", action="store_const", const=hashes)
    parser.add_argument("--clock", dest="lines_of", action="store_const", const=clocked)
    options = parser.parse_args()
    small_pace, _ = measure(options.gigabytes * 1e9 / 4, options)
    pace, megabytes = measure(options.gigabytes * 1e9, options)
    print(f"Time a gigabyte, large over small: {pace / small_pace:.2f} (at most {MOST_SLOWDOWN})")
    print(f"Peak memory: {megabytes:.0f} MB (at most {MOST_MEGABYTES})")
    return pace <= MOST_SLOWDOWN * small_pace and megabytes <= MOST_MEGABYTES


if __name__ == "__main__":
    sys.exit(not main())
