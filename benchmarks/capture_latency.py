"""What `loadgen capture` adds to the time to the first token, with 64 streams of 100 tokens a second each.

One client sends the same requests straight to the paced server and through the proxy, in alternating rounds. The
server's tick adds a wait that is spread evenly over 10 ms on either path, so the medians need many requests.
"""

import argparse
import asyncio
import json
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
from statistics import median, quantiles
from time import perf_counter

import psutil
import uvloop
from paced import LOADGEN, paced_server, within

TICK_MS = 10
MOST_ADDED_MS = 2
FIRST_TOKEN, END = b'"content":" word"', b"\r\n0\r\n\r\n"


class Stream(asyncio.Protocol):
    """A client that does next to nothing for a token, so that its own delays hide none of the proxy's."""

    def connection_made(self, transport) -> None:
        self.transport = transport

    async def ask(self, request: bytes) -> float:
        self.first_token_at, self.ended = None, asyncio.get_running_loop().create_future()
        sent_at = perf_counter()
        self.transport.write(request)
        await self.ended
        return (self.first_token_at - sent_at) * 1000

    def data_received(self, data: bytes) -> None:
        if self.first_token_at is None and FIRST_TOKEN in data:
            self.first_token_at = perf_counter()
        if data.endswith(END):
            self.ended.set_result(None)


async def agent(port: int, name: str, options: argparse.Namespace) -> list[float]:
    """A conversation that grows by 1 kB a step. A short wait keeps its requests out of step with the tick."""
    _, stream = await asyncio.get_running_loop().create_connection(Stream, "127.0.0.1", port)
    chance, times = random.Random(name), []
    messages = [{"role": "system", "content": "Keep to the rules. " * (options.prompt_kb * 1000 // 19)}]
    await asyncio.sleep(chance.uniform(0, 1))
    for step in range(options.steps):
        tokens = chance.randint(50, 150)
        messages.append({"role": "user", "content": f"{name} {step} " + "Go on now. " * 45})
        body = json.dumps({"messages": messages, "stream": True, "max_tokens": tokens}).encode()
        await asyncio.sleep(chance.uniform(0, 2 * TICK_MS / 1000))
        head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body)
        times.append(await stream.ask(head + body))
        messages.append({"role": "assistant", "content": " word" * tokens})
    stream.transport.close()
    return times[1:-1]  # the others met fewer streams


async def measure(ports: dict[str, int], options: argparse.Namespace) -> dict[str, list[float]]:
    times = {path: [] for path in ports}
    for round_ in range(options.rounds):
        for path, port in ports.items():
            agents = (agent(port, f"{round_}.{number}", options) for number in range(options.streams))
            times[path] += [ms for each in await asyncio.gather(*agents) for ms in each]
    return times


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in {"--streams": 64, "--rounds": 4, "--steps": 8, "--prompt-kb": 32}.items():
        parser.add_argument(flag, type=int, default=default)
    options = parser.parse_args()
    print(f"{os.cpu_count()} cores, {psutil.cpu_percent(1):.0f}% busy before the start")
    with paced_server(TICK_MS) as port, tempfile.TemporaryDirectory() as out:
        command = [*LOADGEN, "capture", "--url", f"http://127.0.0.1:{port}", "--port", "0", "--out", out, "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as capture:
            try:
                ready = next(filter(None, (re.match(r"Listening on \S+:(\d+)", line) for line in capture.stderr)))
                both = [proxy := psutil.Process(capture.pid), *proxy.children()]
                before_s = [sum(process.cpu_times()[:2]) for process in both]
                times = uvloop.run(measure({"direct": port, "through capture": int(ready[1])}, options))
                used_s = [sum(process.cpu_times()[:2]) - start for process, start in zip(both, before_s, strict=True)]
            finally:
                capture.send_signal(signal.SIGINT)
            summary = json.loads(capture.communicate()[0])
    assert summary["steps"] == options.rounds * options.streams * options.steps, "some requests were not recorded"
    for path, ms in times.items():
        print(f"{path}: median {median(ms):.2f} ms, p95 {quantiles(ms, n=20)[-1]:.2f} ms, of {len(ms):,} requests")
    proxy_us, recorder_us = (1e6 * seconds / summary["output_tokens"] for seconds in used_s)
    print(f"CPU a token: {proxy_us:.0f} µs in the proxy, {recorder_us:.0f} µs in the recorder")
    return within("Added", median(times["through capture"]) - median(times["direct"]), MOST_ADDED_MS, " ms")


if __name__ == "__main__":
    sys.exit(not main())
