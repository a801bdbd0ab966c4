"""The same scripted tasks through each API, set against the server's own counters. Nobody else may use the server.

Usage: python benchmarks/api_counters.py URL [--apis messages,responses] [--tasks 2] [--out FOLDER]

Prompt, output and cached tokens must equal the counters, and each reply must have its forced length. The mean time to
the first token must be that of the server's histogram, but for the time in HTTP. It exits with 1 otherwise.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from urllib.request import ProxyHandler, build_opener

from prometheus_client.parser import text_string_to_metric_families

import loadgen
from loadgen.core.errors import LoadgenError
from loadgen.core.observer import Observer
from loadgen.core.run_folder import read_run
from loadgen.core.vllm import counters

TTFT = "vllm:time_to_first_token_seconds"
EARLIER_MS, LATER_MS = 2, 25  # than the server's own mean


class FirstTokens(Observer):
    """Reads the server's histogram once the first requests, which only try the server, are over."""

    def __init__(self, url: str) -> None:
        self._url = url

    def begin(self, *_: object, **__: object) -> None:
        self._before = self._read()

    def mean_ms(self) -> float:
        seconds, count = (now - then for now, then in zip(self._read(), self._before, strict=True))
        return 1000 * seconds / count

    def _read(self) -> list[float]:
        with build_opener(ProxyHandler({})).open(loadgen.Endpoint(self._url).metrics_page) as page:
            samples = [
                each for family in text_string_to_metric_families(page.read().decode()) for each in family.samples
            ]
        return [sum(each.value for each in samples if each.name == f"{TTFT}_{part}") for part in ("sum", "count")]


def check(url: str, api: str, tasks: int, out: Path) -> bool:
    server, load = FirstTokens(url), loadgen.Load(scripted=True, agents=tasks, limit=tasks)
    try:
        summary = loadgen.run(url, load, sampling=loadgen.Sampling(api=api), out=out, warm_up=False, observer=server)
    except LoadgenError as error:
        print(f"{api}: REFUSED. {error}")
        return False
    run = read_run(out)
    moved = run.info.counters or {}
    pairs = {
        "prompt tokens": (summary.prompt_tokens, moved.get(counters.PROMPT_TOKENS)),
        "output tokens": (summary.output_tokens, moved.get(counters.OUTPUT_TOKENS)),
        "cached tokens": (summary.cached_tokens, moved.get(counters.CACHE_HITS, 0)),
        "forced lengths kept": (sum(step.output_tokens == step.forced_tokens for step in run.steps), len(run.steps)),
        "first tokens timed": (sum(step.ttft_s is not None for step in run.steps), len(run.steps)),
    }
    rows = [(f"{name:22}{ours!s:>10}{theirs or 0:10.0f}", ours == theirs) for name, (ours, theirs) in pairs.items()]
    ours_ms, theirs_ms = 1000 * fmean(step.ttft_s or 0 for step in run.steps), server.mean_ms()
    rows.append(
        (f"{'mean TTFT, ms':22}{ours_ms:10.1f}{theirs_ms:10.1f}", -EARLIER_MS <= ours_ms - theirs_ms <= LATER_MS)
    )
    print(f"{f'{api}, vLLM {run.info.server.version}':24}{'loadgen':>10}{'expected':>10}")
    for row, right in rows:
        print(f"  {row}{'' if right else '  MISSED'}", flush=True)
    if summary.errors:
        print(f"  MISSED: {next(step.error for step in run.steps if step.error)}")
    return not summary.errors and all(right for _, right in rows)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--apis", default="messages,responses")
    parser.add_argument("--tasks", type=int, default=2)
    parser.add_argument("--out", type=Path, help="Keep the run folders here.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        out = options.out or Path(scratch)
        results = [check(options.url, api, options.tasks, out / api) for api in options.apis.split(",")]
    return all(results)


if __name__ == "__main__":
    sys.exit(not main())
