"""Starting a server, and making sure that it ends: its processes, its port and its GPU memory."""

import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException
from pathlib import Path

import psutil

from loadgen.core.errors import ServerError
from loadgen.core.warnings import Caveat, Kind
from loadgen.live.launch.server_log import ServerLog, secrets_within_reach
from loadgen.live.telemetry.nvml import used_gpu_memory

POLL_S = 0.2
KILL_WAIT_S = 10.0
LAST_WORDS_S = 3.0
GPU_SLACK_BYTES = 2**29  # other programs, such as a desktop, come and go

# Waits on a pipe that only we hold. It closes when we die, however we die.
_GUARD = 'read -r _; eval "$2"; kill -s TERM -- "-$1" && sleep 5 && kill -s KILL -- "-$1"'


@dataclass(frozen=True, kw_only=True)
class ServerCommands:
    start: str  # both are shell commands
    stop: str | None
    directory: Path
    environment: Mapping[str, str] = field(repr=False)  # added to ours, for the start command
    host: str
    port: int
    start_timeout: float
    stop_timeout: float

    @property
    def url(self) -> str:
        return f"http://[{self.host}]:{self.port}" if ":" in self.host else f"http://{self.host}:{self.port}"

    def port_is_taken(self) -> bool:
        with suppress(OSError), socket.create_connection((self.host, self.port), timeout=2):
            return True
        return False

    def require_free_port(self) -> None:
        if self.port_is_taken():
            raise ServerError(
                f"Something already listens on {self.url}, and would be measured in the new server's place. "
                "Stop it, or set another server.port."
            )


@contextmanager
def launched(launch: ServerCommands, log_file: Path, warn: Callable[[Caveat], None]) -> Iterator["LaunchedServer"]:
    """A healthy server, which is gone afterwards. One that will not start raises `ServerError` with the cause."""
    launch.require_free_port()
    server = LaunchedServer(launch, log_file)
    try:
        server.wait_until_healthy()
        yield server
    finally:
        for warning in server.stop():
            warn(warning)


class LaunchedServer:
    def __init__(self, launch: ServerCommands, log_file: Path) -> None:
        self._launch = launch
        self._memory_before = used_gpu_memory()
        self._known: set[psutil.Process] = set()
        environment = {**os.environ, **launch.environment}
        secrets = secrets_within_reach(launch.start, environment)
        self._process = subprocess.Popen(
            launch.start,
            shell=True,
            cwd=launch.directory,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )
        self._guard = subprocess.Popen(
            ["sh", "-c", _GUARD, "guard", str(self._process.pid), launch.stop or ":"],
            cwd=launch.directory,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        assert self._process.stdout
        self._log = ServerLog(self._process.stdout, log_file, secrets)

    def wait_until_healthy(self) -> None:
        launch = self._launch
        if not _wait(lambda: self._healthy() or self._why_it_ended() is not None, launch.start_timeout):
            raise ServerError(
                f"{launch.url}/health did not answer within {launch.start_timeout:g} s. Check server.port, or raise "
                f"server.start_timeout. From its log: {self._log.cause()}"
            )
        if cause := self._why_it_ended():
            raise ServerError(f"The server did not start. {cause}")
        self._log.forget_faults()  # it started in spite of them

    def why_it_broke(self) -> str | None:
        """None while it is healthy. Where vLLM's engine dies, its front end lives on for a while and answers 503."""
        if _wait(lambda: self._healthy() or self._why_it_ended() is not None, LAST_WORDS_S):
            return self._why_it_ended()
        return f"Its /health fails. From its log: {self._log.cause()}"

    def _why_it_ended(self) -> str | None:
        """A command that ends well may have left the server running, as `docker run --detach` does."""
        living, status = self._living(), self._process.poll()
        if status is None or (status == 0 and (self._launch.stop or living)):
            return None
        self._log.finish()
        killed = status in (-signal.SIGKILL, 128 + signal.SIGKILL)  # the latter as a shell or Docker reports it
        ending = "was killed, perhaps because the host ran out of memory" if killed else f"ended with status {status}"
        return f"It {ending}. From its log: {self._log.cause()}"

    def stop(self) -> list[Caveat]:
        """Returns a warning for whatever did not come back in time."""
        launch = self._launch
        memory_in_use = used_gpu_memory()
        try:
            self._living()
            warnings = list(self._run_stop_command())
            self._signal(signal.SIGTERM)
            _wait(lambda: not self._living(), launch.stop_timeout)
        finally:  # a second Ctrl-C only cuts the waiting short
            self._signal(signal.SIGKILL)
        if not _wait(lambda: not self._living(), KILL_WAIT_S):
            warnings.append(
                Caveat(
                    Kind.SERVER_FAULT,
                    f"Processes {sorted(process.pid for process in self._living())} survived SIGKILL.",
                )
            )
        self._guard.kill()
        self._guard.communicate()
        self._process.poll()
        self._log.finish()
        if not _wait(lambda: not launch.port_is_taken(), launch.stop_timeout):
            warnings.append(
                Caveat(
                    Kind.SERVER_FAULT,
                    f"{launch.url} still answers after the server was stopped.",
                    "Give server.stop a command.",
                )
            )
        if not _wait(lambda: self._memory_is_back(memory_in_use), launch.stop_timeout):
            warnings.append(
                Caveat(
                    Kind.SERVER_FAULT,
                    f"The GPU's memory did not come back within {launch.stop_timeout:g} s, so the next server may "
                    "have a smaller KV cache.",
                    "Look for a process that holds it in nvidia-smi.",
                )
            )
        return warnings

    def _healthy(self) -> bool:
        connection = HTTPConnection(self._launch.host, self._launch.port, timeout=2)
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except (OSError, HTTPException):
            return False
        finally:
            connection.close()

    def _run_stop_command(self) -> Iterator[Caveat]:
        launch = self._launch
        if launch.stop is None:
            return
        try:
            status = subprocess.run(
                launch.stop,
                shell=True,
                cwd=launch.directory,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                timeout=launch.stop_timeout,
                start_new_session=True,  # so that Ctrl-C does not reach it
            ).returncode
        except subprocess.TimeoutExpired:
            yield Caveat(
                Kind.SERVER_FAULT,
                f"server.stop did not end within {launch.stop_timeout:g} s.",
                "Raise server.stop_timeout.",
            )
        else:
            if status and launch.port_is_taken():
                yield Caveat(Kind.SERVER_FAULT, f"server.stop ended with status {status}.")

    def _living(self) -> set[psutil.Process]:
        """The process group, and every descendant that was ever seen, since one may leave the group."""
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                if os.getpgid(process.pid) == self._process.pid or process.parent() in self._known:
                    self._known.add(process)
        self._known = set(filter(_is_alive, self._known))
        return self._known

    def _signal(self, number: signal.Signals) -> None:
        strays = [process for process in self._living() if _group_of(process) != self._process.pid]
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)
        for process in strays:
            with suppress(psutil.Error):
                process.send_signal(number)

    def _memory_is_back(self, in_use: list[int]) -> bool:
        """Only on the cards whose memory had grown: the others may be busy with other work."""
        readings = zip(self._memory_before, in_use, used_gpu_memory(), strict=False)
        return all(min(used, now) <= before + GPU_SLACK_BYTES for before, used, now in readings)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _group_of(process: psutil.Process) -> int | None:
    with suppress(OSError):
        return os.getpgid(process.pid)
    return None


def _wait(condition: Callable[[], bool], timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(POLL_S)
    return met
