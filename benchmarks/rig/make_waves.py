#!/usr/bin/env python3
"""Write the plan behind recordings/h100-mtp, waves.json and its two traces, for record_waves.py.

Usage: make_waves.py FOLDER      Each wave's servers fit into an H100's 80 GB together.
"""

import json
import sys
from pathlib import Path
from random import Random

from record_waves import Entry

# Tasks; the shared prefix; the ranges of the steps and the output; the median tool result; the longest prompt.
TRACES = {
    "long": (4, 14000, (6, 9), (40, 130), 3000, 52000),
    "medium": (16, 3000, (5, 8), (30, 90), 1100, 16000),
}


def trace_text(name: str) -> str:
    tasks, prefix, steps, output, tool_result, longest = TRACES[name]
    rng, lines = Random(name), []
    for task in range(tasks):
        length, plan = prefix, []
        for _ in range(rng.randint(*steps)):
            step = {
                "new_tokens": 12 + int(rng.lognormvariate(0, 0.7) * tool_result),
                "output_tokens": rng.randint(*output),
            }
            length += sum(step.values())
            if length > longest:
                break
            plan.append(step)
        lines.append(json.dumps({"family": task % 2, "prefix_tokens": prefix, "steps": plan}) + "\n")
    return "".join(lines)


def plain(streams: int, prompt: int, output: int, limit: int) -> dict[str, str]:
    options = f"--plain --agents {streams} --prompt-tokens {prompt} --output-tokens {output} --limit {limit}"
    return {f"plain-{streams}x{prompt}x{output}": options}


def suite(agents: int, limit: int) -> dict[str, str]:
    return {f"suite-{agents}-agents": f"--scripted --agents {agents} --limit {limit}"}


def trace(name: str, agents: int, limit: int) -> dict[str, str]:
    return {f"{name}-{agents}-agents": f"--trace {name}.jsonl --agents {agents} --limit {limit}"}


def server(model: str, cache_gb: int, context: int, runs: dict[str, str], *flags: str) -> Entry:
    """The cache's size is given, and the share of the card is low, so that servers can start side by side."""
    memory = f"--max-model-len {context} --gpu-memory-utilization 0.05 --kv-cache-memory-bytes {cache_gb * 10**9}"
    return Entry(model=model, flags=" ".join([memory, *flags]), runs=runs)


def mtp(*acceptance: float) -> str:
    config = {
        "method": "mtp",
        "num_speculative_tokens": len(acceptance),
        "rejection_sample_method": "synthetic",
        "synthetic_acceptance_rates": acceptance,
    }
    return f"--speculative-config '{json.dumps(config)}'"


HYBRID = (
    "--max-num-seqs 16 --max-num-batched-tokens 2048 --mamba-ssm-cache-dtype bfloat16 --enable-prefix-caching "
    "--gdn-prefill-backend triton"
)
MTP_1, MTP_3, OFFLOAD = mtp(0.8), mtp(0.8, 0.6, 0.45), "--kv-offloading-size 16"
ONE_STREAM, MANY_STREAMS, LONG = plain(1, 64, 200, 2), plain(32, 1000, 150, 32), trace("long", 2, 2)
STUDY = ONE_STREAM | suite(4, 20)
SHORT = ONE_STREAM | MANY_STREAMS | suite(4, 6) | suite(24, 36) | LONG
EVICTING = ONE_STREAM | plain(8, 1000, 150, 16) | plain(1, 12000, 8, 2) | suite(12, 24) | trace("medium", 6, 8)


def small_cache(blocks: int, *flags: str, context: int = 16384) -> Entry:
    return server("27b-int4", 3, context, STUDY, HYBRID, f"--num-gpu-blocks-override {blocks}", *flags)


def large_cache(*flags: str) -> Entry:
    return server("27b-int4", 12, 65536, STUDY | plain(16, 1000, 150, 16) | suite(12, 16) | LONG, HYBRID, *flags)


WAVES = {
    "1": {
        "27b-small-cache": small_cache(104),
        "27b-small-cache-mtp-1": small_cache(59, MTP_1),
        "27b-large-cache-mtp-3": large_cache(MTP_3),
    },
    "2": {
        "27b-small-cache-mtp-1-offload": small_cache(59, MTP_1, OFFLOAD),
        "27b-small-cache-control": small_cache(56),
        "27b-large-cache": large_cache(),
    },
    "3": {
        "27b-large-cache-mtp-1": large_cache(MTP_1),
        "27b-small-cache-mtp-3": small_cache(51, MTP_3, context=8192),
        "27b-small-cache-offload": small_cache(104, OFFLOAD),
    },
    "4": {
        "gemma3-12b-small-cache": server("gemma3-12b", 4, 16384, EVICTING, "--max-num-batched-tokens 2048"),
        "qwen3-14b-int4-fp8-cache": server("qwen3-14b-int4", 8, 65536, SHORT, "--kv-cache-dtype fp8"),
        "qwen3-4b": server("qwen3-4b", 14, 65536, SHORT),
    },
}


def main(out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    for name in TRACES:
        (out / f"{name}.jsonl").write_text(trace_text(name))
    (out / "waves.json").write_text(json.dumps(WAVES, indent=1))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
