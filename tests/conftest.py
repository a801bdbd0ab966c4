import json
import signal
import sys
from itertools import count
from typing import NamedTuple

import pynvml
import pytest

import loadgen
from loadgen.cli.main import main
from loadgen.live.settings import KEY_VARIABLES
from tests.mock_vllm import MockVllm
from tests.warehouse import FAMILY


@pytest.fixture
def bare_machine(monkeypatch, tmp_path):
    """No card and no keys, whatever this machine has, and an empty working folder."""

    def no_library():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", no_library)
    monkeypatch.setattr("loadgen.live.telemetry.monitor.SETTLE_S", 0)  # the mock's counters never trail its replies
    # The mock shares this process, and other tests share the cores, so the client is always a little late here.
    monkeypatch.setattr("loadgen.analysis.run.spoilt_figures.MOST_USUAL_LAG_S", 0.03)
    monkeypatch.chdir(tmp_path)
    for name in (*KEY_VARIABLES, "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def server(bare_machine):
    with MockVllm() as server:
        yield server


@pytest.fixture
def measure(server, tmp_path):
    """A short run on `server`: by default, one agent on one graded task of the warehouse family."""
    numbers = count()

    def measure(endpoint=None, *, sampling=None, metering=None, observer=None, warm_up=False, **load):
        workload = {} if load.keys() & {"plain", "trace"} else {"tasks": FAMILY}
        return loadgen.run(
            endpoint or server.url,
            loadgen.Load(**{"agents": 1, "limit": 1} | workload | load),
            sampling=sampling,
            metering=metering,
            observer=observer,
            warm_up=warm_up,
            out=tmp_path / f"run-{next(numbers)}",
        )

    return measure


class Ended(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def command(bare_machine, monkeypatch, capsys):
    """The command line, in this process."""

    def command(*arguments):
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as ending:
            patch.setattr(sys, "argv", ["loadgen", *map(str, arguments)])
            main()
        return Ended(int(ending.value.code or 0), *capsys.readouterr())

    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    yield command
    for number, handler in handlers.items():
        signal.signal(number, handler)
