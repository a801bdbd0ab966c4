"""Does the client hold up? 2,000 agents at once, a run ten times as long, a long conversation, and `--help`.

Usage: python benchmarks/client_scale.py [PART...]      (crowd, memory, encoding, help; about 2 minutes for all)
"""

import json
import resource
import sys
import tempfile
import time
from itertools import accumulate
from pathlib import Path
from random import Random
from statistics import median

from paced import LOADGEN, paced_server, plain_run, usage_of, within

CROWD = 2000
USUAL_OPEN_FILES = 1024
MOST_GROWTH = 1.10
MOST_HELP_S = 0.4


def crowd() -> bool:
    """Each reply takes 10 s, and the client starts with the usual soft limit on open files."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], min(limits[1], 4 * CROWD)), limits[1]))
    with paced_server(tick_ms=100) as port, tempfile.TemporaryDirectory() as out:
        resource.setrlimit(resource.RLIMIT_NOFILE, (USUAL_OPEN_FILES, limits[1]))
        usage = usage_of(plain_run(port, Path(out), CROWD, 2 * CROWD, 100))
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        steps = [json.loads(line) for line in Path(out, "steps.jsonl").read_text().splitlines()]
    summary = json.loads(usage.output)
    streaming = [(step["start_s"] + step["ttft_s"], 1) for step in steps]
    streaming += [(step["start_s"] + step["latency_s"], -1) for step in steps]
    peak = max(accumulate(change for _, change in sorted(streaming)))
    print(
        f"{CROWD:,} agents: {peak:,} streams at once, {summary['tasks']:,} of {2 * CROWD:,} tasks, "
        f"{summary['errored']} errors, {summary['output_tokens']:,} tokens, lag {1000 * summary['loop_lag_s']:.0f} ms"
    )
    print(f"  Memory: {usage.megabytes:.0f} MB")
    return (peak, summary["tasks"], summary["output_tokens"]) == (CROWD, 2 * CROWD, 2 * CROWD * 100)


def memory() -> bool:
    """Peak memory, which includes reading every record back for the summary."""
    peaks = []
    with paced_server() as port:
        for requests in (192, 1920):
            with tempfile.TemporaryDirectory() as out:
                peaks.append(usage_of(plain_run(port, Path(out), 64, requests, 200)).megabytes)
            print(f"{requests:,} requests of 200 tokens, 64 at once: {peaks[-1]:.1f} MB", flush=True)
    return within("  Long over short", peaks[1] / peaks[0], MOST_GROWTH)


def encoding() -> bool:
    """Every step sends the whole conversation again."""
    import msgspec

    from loadgen.live.http.dialect import Dialect
    from loadgen.live.settings import Sampling
    from loadgen.workload.conversation import Request
    from loadgen.workload.messages import ToolCall, assistant_message, tool_message
    from loadgen.workload.plain import filler

    rng, dialect, met = Random(0), Dialect(model="m", sampling=Sampling()), True
    for tokens in (8_000, 128_000):
        messages = []
        for step in range(tokens // 500):
            call = ToolCall(str(step), "search", json.dumps({"query": filler(rng, 20)}))
            result = "\n".join(json.dumps({"line": filler(rng, 12)}) for _ in range(30))
            messages += [assistant_message("", [call]), tool_message(call, result)]
        token_ids = rng.choices(range(1000, 30_000), k=tokens)
        for name, request in (("messages", Request(messages=messages)), ("token ids", Request(token_ids=token_ids))):
            ours, standard = (
                median(_cpu_ms(encode, dialect, request) for _ in range(21))
                for encode in (msgspec.json.encode, json.dumps)
            )
            print(f"About {tokens:,} tokens as {name}: {ours:.3f} ms a step, {ours / standard:.2f} of json.dumps")
            met &= ours < standard
    return met


def _cpu_ms(encode, dialect, request) -> float:
    start = time.thread_time()
    encode(dialect.body(request))
    return 1000 * (time.thread_time() - start)


def help_time() -> bool:
    def seconds() -> float:
        start = time.perf_counter()
        usage_of([*LOADGEN, "--help"])
        return time.perf_counter() - start

    return within("loadgen --help", median(seconds() for _ in range(7)), MOST_HELP_S, " s")


PARTS = {"crowd": crowd, "memory": memory, "help": help_time, "encoding": encoding}

if __name__ == "__main__":
    met = [PARTS[name]() for name in sys.argv[1:] or PARTS]
    sys.exit(not all(met))
