#!/usr/bin/env python3
"""Plant a cause in a real server, let `loadgen diagnose` watch it under load, apply its cure, and measure the gain.

Usage: prove_diagnosis.py FOLDER RIG CASE...      on an H100's host; RIG is an unpacked pack_gpu.py archive

The diagnosis is given the server's URL, its model and its card, and nothing of its flags or its traffic. The cured
server also takes benchmarks/api_counters.py, whose folder must be on the path.
"""

import json
import shlex
import signal
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import make_waves
from record_waves import FIRST_PORT, Entry, say, side_by_side

import loadgen

URL = f"http://127.0.0.1:{FIRST_PORT}"
WINDOW_S, WATCH_S, WARM_UP_S = 35, 25, 10
LOAD = f"--trace {make_waves.TRACE} --trace-format sessions --duration {WINDOW_S}"
CASES = {
    "evictions": make_waves.server(
        "llama-8b", {"agents": f"{LOAD} --agents 12"}, "--max-model-len 16384 --num-gpu-blocks-override 900"
    ),
    "queueing": make_waves.server(
        "qwen3-4b", {"agents": f"{LOAD} --agents 12"}, "--max-model-len 16384 --max-num-seqs 4"
    ),
}


def measure(rig: Path, name: str, entry: Entry, watcher: list[str] | None = None) -> float:
    with side_by_side(rig, Path.cwd(), lambda: {name: entry}) as servers:
        watching = watcher and subprocess.Popen(["sh", "-c", f'sleep {WARM_UP_S}; exec "$@"', "sh", *watcher])
        servers[name].measure(Path.cwd())
        if watching:
            watching.wait()
        else:
            with Path("apis.txt").open("w") as table:
                subprocess.run([sys.executable, "-m", "api_counters", URL], stdout=table, stderr=subprocess.STDOUT)
    return loadgen.read_summary(Path(name, "agents")).tasks_per_hour or 0.0


def prove(rig: Path, entry: Entry) -> None:
    Path(make_waves.TRACE).write_text(make_waves.trace_text())
    watcher = [sys.executable, "-m", "loadgen", "diagnose", "--url", URL, "--out", "diagnosis"]
    watcher += ["--duration", str(WATCH_S), "--model", "planted/config.json", "--card", "h100-sxm"]
    before = measure(rig, "planted", entry, watcher)
    first = loadgen.read_diagnosis("diagnosis").findings[0]
    after = measure(rig, "cured", entry | {"flags": f"{entry['flags']} {shlex.join(first.flags)}"})
    result = {"cause": first.cause, "change": first.change, "range": first.change_range, "measured": after / before - 1}
    Path("result.json").write_text(json.dumps(result, indent=1) + "\n")
    say(str(result))


def main(folder: Path, rig: Path, names: list[str]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the server is stopped too
    for name in names:
        (folder / name).mkdir(parents=True, exist_ok=True)
        with chdir(folder / name):
            prove(rig, CASES[name])


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]).resolve(), sys.argv[3:])
