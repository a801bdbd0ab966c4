#!/usr/bin/env python3
"""Record weightless models on vLLM with its default settings, on a Hopper host. `python3 -m loadgen` must work.

Usage: record_waves.py RIG OUT PLAN WAVE...      RIG is an unpacked pack_gpu.py archive; make_waves.py writes PLAN

PLAN maps a wave to its servers: {"WAVE": {"NAME": {"model": KIND, "flags": "...", "runs": {"RUN": "..."}}}}.
A wave's servers start side by side, since a start takes minutes, and are then loaded one at a time. The plan is read
afresh before each start and each server's runs, so it can be mended meanwhile. Paths in it are relative to its folder.
"""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict
from urllib.request import urlopen

import make_model

ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "TRITON_CACHE_DIR": str(Path.home() / ".triton/cache"),  # one for all servers, whatever their flags
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_MOE_ROUTING_SIMULATION_STRATEGY": "uniform_random",  # random weights would pick the same experts
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",  # saves importing everything twice
}
SERVE = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve"]
FLAGS = ["--host", "127.0.0.1", "--served-model-name", "m", "--load-format", "dummy", "--enable-prompt-tokens-details"]
FIRST_PORT, START_S, RUN_S = 8201, 420, 150
NOISE = re.compile(r'it/s\]|s/it\]|HTTP/1\.1" 200|Route: /|fix_mistral_regex')
BEGAN = time.monotonic()


class Entry(TypedDict):
    model: str
    flags: str
    runs: dict[str, str]


def say(text: str) -> None:
    print(f"[{time.monotonic() - BEGAN:4.0f} s] {text}", flush=True)


def read_wave(plan: Path, wave: str) -> dict[str, Entry]:
    entries: dict[str, Entry] = json.loads(plan.read_text())[wave]
    return entries


@dataclass
class Server:
    rig: Path
    folder: Path
    port: int
    flags: list[str]
    process: subprocess.Popen[bytes]

    @classmethod
    def start(cls, rig: Path, folder: Path, port: int, entry: Entry) -> "Server":
        model, flags = Path("models", entry["model"]), shlex.split(entry["flags"])
        if not (rig / model).exists():
            make_model.main(entry["model"], rig / model, rig / "tokenizer.json")
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(rig / model / "config.json", folder)
        with (folder / "startup.log").open("w") as log:
            process = subprocess.Popen(
                [*SERVE, str(model), "--port", str(port), *FLAGS, *flags],
                stdout=log,
                stderr=subprocess.STDOUT,
                cwd=rig,
                env=os.environ | ENVIRONMENT | {"PYTHONPATH": str(rig)},
                start_new_session=True,
            )
        return cls(rig, folder, port, flags, process)

    def log(self) -> str:
        """Without progress bars, access lines, and the host's paths and addresses."""
        lines = (self.folder / "startup.log").read_text(errors="replace").splitlines()
        text = "".join(f"{line}\n" for line in lines if line.strip() and not NOISE.search(line))
        text = re.sub(r"(file|tcp|ipc)://\S+", r"\1://socket", text)
        text = re.sub(r"/\S+/site-packages/", "", text)
        return text.replace(f"{self.rig}/", "").replace(f"{Path.home()}/", "")

    def is_alive(self) -> bool:
        return self.process.poll() is None

    def is_ready(self) -> bool:
        return self.is_alive() and "Application startup complete" in self.log()

    def report_failure(self) -> None:
        tail = "\n".join(line[-200:] for line in self.log().splitlines()[-8:])
        say(f"{self.folder.name}: FAILED\n{tail}")

    def measure(self, runs: dict[str, str], workloads: Path) -> None:
        for run, options in runs.items():
            command = ["timeout", "-k", "10", "-s", "INT", str(RUN_S), sys.executable, "-m", "loadgen", "run"]
            command += ["--url", f"127.0.0.1:{self.port}", "--out", str(self.folder / run), *shlex.split(options)]
            done = subprocess.run([*command, "--", *self.flags], capture_output=True, text=True, cwd=workloads)
            say(f"{self.folder.name}/{run}: {f'FAILED {done.stderr[-300:]}' if done.returncode else 'recorded'}")
        try:
            with urlopen(f"http://127.0.0.1:{self.port}/metrics", timeout=10) as page:
                (self.folder / "metrics.txt").write_bytes(page.read())
        except OSError:
            self.report_failure()

    def stop(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        (self.folder / "startup.log").write_text(self.log())


def await_starts(servers: dict[str, Server], read_entries: Callable[[], dict[str, Entry]]) -> None:
    """A server that dies is started once more, since its neighbours may have held the memory for a moment."""
    deadline, starting, retried = time.monotonic() + START_S, set(servers), set()
    while starting and time.monotonic() < deadline:
        time.sleep(1)
        for name in sorted(starting):
            server = servers[name]
            if server.is_ready():
                say(f"{name}: ready")
                starting.remove(name)
            elif not server.is_alive():
                server.report_failure()
                server.stop()
                if name in retried:
                    starting.remove(name)
                    continue
                retried.add(name)
                (server.folder / "startup.log").rename(server.folder / "failed-start.log")
                servers[name] = Server.start(server.rig, server.folder, server.port, read_entries()[name])
    for name in starting:
        servers[name].report_failure()
        servers[name].stop()


@contextmanager
def side_by_side(rig: Path, out: Path, read_entries: Callable[[], dict[str, Entry]]) -> Iterator[dict[str, Server]]:
    """The servers, on ports from FIRST_PORT up, once each has started or failed."""
    servers: dict[str, Server] = {}
    try:
        for port, (name, entry) in enumerate(read_entries().items(), FIRST_PORT):
            servers[name] = Server.start(rig, out / name, port, entry)
        await_starts(servers, read_entries)
        yield servers
    finally:
        for server in servers.values():
            server.stop()


def record(rig: Path, out: Path, plan: Path, wave: str) -> None:
    with side_by_side(rig, out, lambda: read_wave(plan, wave)) as servers:
        for name, server in servers.items():
            if server.is_ready():
                server.measure(read_wave(plan, wave)[name]["runs"], plan.parent)
    say(f"wave {wave} ended")


def main(rig: Path, out: Path, plan: Path, waves: list[str]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the servers are stopped too
    for wave in waves:
        record(rig.resolve(), out.resolve(), plan.resolve(), wave)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3]), sys.argv[4:])
