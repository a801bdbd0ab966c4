"""Starting a server by its shell command, keeping its log without secrets, and making sure that it has gone."""

import os
import re
import shlex
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from threading import Thread
from typing import IO

import psutil

from loadgen.core.errors import ServerError
from loadgen.core.secrets import mask_arguments, mask_text
from loadgen.core.warnings import Caveat, Kind
from loadgen.live.telemetry.energy import used_gpu_memory

START_AND_STOP_S = 180.0  # assumed: a cold start of a 27B model, whose weights are on the disk
POLL_S = 0.2
KILL_WAIT_S = 10.0
LAST_WORDS_S = 3.0
GPU_SLACK_BYTES = 2**29  # other programs, such as a desktop, come and go

# Waits on a pipe that only we hold. It closes when we die, however we die.
_GUARD = 'read -r _; eval "$2"; kill -s TERM -- "-$1" && sleep 5 && kill -s KILL -- "-$1"'

LONGEST_CAUSE = 600
SHORTEST_SECRET = 6  # masking a value such as "1" would garble the log

_PREFIX = re.compile(
    r"\x1b\[[\d;]*m|\(\w+ pid=\d+\)\s*|\[rank\d+\]:|(?:INFO|WARNING|ERROR|CRITICAL) [\d-]+ [\d:]+ \[\S+\] ?"
)
_FAULT = re.compile(r"(?:[\w.]*(?:Error|Exception)|(?:\S+ )*?error|docker)[:,] |AssertionError$", re.IGNORECASE)
_CONSEQUENCE = re.compile(r"root cause|EngineDeadError|Executor failed|RuntimeError: cancelled")
_PYDANTIC_REPORT = re.compile(r"validation errors? for (\w+)$")
_PYDANTIC_DETAILS = " [type="
_PYDANTIC_LINK = "For further information visit"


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


class ServerLog:
    def __init__(self, output: IO[str], path: Path, secrets: Iterable[str]) -> None:
        self._last_fault: str | None = None
        self._last_line = "it printed nothing"
        self._config = "a config"  # that pydantic last reported on
        file = path.open("w", encoding="utf-8", buffering=1)
        self._copier = Thread(target=self._copy, args=(output, file, set(secrets)), daemon=True)
        self._copier.start()

    def finish(self) -> None:
        self._copier.join(timeout=2)

    def forget_faults(self) -> None:
        self._last_fault = None

    def cause(self) -> str:
        """vLLM ends on general errors, one for each request, and the one that names the cause stands before them."""
        return (self._last_fault or self._last_line)[:LONGEST_CAUSE]

    def _copy(self, output: IO[str], file: IO[str], secrets: set[str]) -> None:
        with output, suppress(OSError), file:
            for line in output:
                masked = mask_text(line, secrets)
                if (bare := _PREFIX.sub("", masked).strip()) and not bare.startswith(_PYDANTIC_LINK):
                    self._read(bare)
                with suppress(OSError):  # on a full disk the pipe must still be read, or the server would die of it
                    file.write(masked)

    def _read(self, line: str) -> None:
        """pydantic names the config, then the field, and then what is wrong with it, on a line each."""
        if report := _PYDANTIC_REPORT.search(line):
            self._config = report[1]
        elif _PYDANTIC_DETAILS in line:
            field = re.fullmatch(r"[\w.]+", self._last_line)
            problem = line.partition(_PYDANTIC_DETAILS)[0]
            self._last_fault = f"{field[0]} in {self._config}: {problem}" if field else problem
        elif _FAULT.match(line) and not _CONSEQUENCE.search(line):
            self._last_fault = line
        self._last_line = line


def secrets_within_reach(command: str, environment: Mapping[str, str]) -> set[str]:
    """What a server might echo: the secrets in its command, and those in its environment, but no paths."""
    words = [*shlex.split(command), *(f"{name}={value}" for name, value in environment.items())]
    hidden = (word for word, masked in zip(words, mask_arguments(words), strict=True) if word != masked)
    values = (word.partition("=")[2].strip("=") or word for word in hidden)
    return {value for value in values if len(value) >= SHORTEST_SECRET and not os.path.exists(value)}  # noqa: PTH110
