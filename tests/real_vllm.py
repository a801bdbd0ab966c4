"""Real vLLM on the CPU, for the tests marked `vllm`. `make test-vllm` installs it."""

import os
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from tests.places import ROOT

SERVE = ROOT / ".venv-vllm" / "serve"
TEMPLATE = ROOT / "benchmarks" / "rig" / "append_only.jinja"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
START_S = 900


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def cpu_vllm(*flags, model=SMALL_MODEL):
    """Start a server, and yield its URL."""
    assert SERVE.exists(), "vLLM is not installed: run `make test-vllm`."
    port = free_port()
    command = [SERVE, model, "--port", str(port), "--chat-template", TEMPLATE, *flags]
    with tempfile.NamedTemporaryFile() as log:
        server = subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT, start_new_session=True)
        try:
            deadline = time.monotonic() + START_S
            while "Application startup complete" not in (text := Path(log.name).read_text()):
                assert server.poll() is None and time.monotonic() < deadline, text[-3000:]
                time.sleep(1)
            yield f"http://127.0.0.1:{port}"
        finally:
            if server.poll() is None:
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()
