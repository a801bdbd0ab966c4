"""Serves loadgen's own Prometheus metrics for the life of a command."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from threading import Event, Thread, current_thread
from typing import Self

from prometheus_client import CollectorRegistry, Metric, start_http_server

from loadgen.core.errors import InputError, require_range
from loadgen.core.observer import Observer
from loadgen.core.records import Record, RunInfo
from loadgen.live.telemetry.exporter_metrics import Instruments, RunTally

LOOPBACK = "127.0.0.1"
LAST_SCRAPE_WAIT_S = 16.0  # a little over the usual scrape interval
REPLY_WAIT_S = 1.0


class Exporter:
    """A context in which /metrics is served. Without a port it does nothing."""

    def __init__(self, port: int | None, host: str | None = None) -> None:
        require_range("--metrics-port", port, 1, 65535)
        if port is None and host is not None:
            raise InputError("--metrics-host needs --metrics-port. Give that too, such as 9464.")
        self._port = port
        self._host = (host or "").strip("[]") or LOOPBACK
        self._instruments = Instruments()
        self._scraper: Thread | None = None
        self._results_scraped = Event()
        self._results_scraped.set()

    def __enter__(self) -> Self:
        if self._port:
            registry = CollectorRegistry()
            registry.register(self)
            try:
                self._server, _ = start_http_server(self._port, self._host, registry)
            except (OSError, UnicodeError) as error:
                reason = error.strerror if isinstance(error, OSError) else "Not a host name"
                raise InputError(
                    f"Cannot serve metrics on {self._host}, port {self._port}: {reason}. "
                    "Give another --metrics-port or --metrics-host."
                ) from error
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if self._port:
            with suppress(KeyboardInterrupt):
                if not isinstance(error, KeyboardInterrupt):
                    self._wait_for_last_scrape()
            self._server.shutdown()
            self._server.server_close()

    def observer(self, arm: str, inner: Observer) -> Observer:
        """Counts each run that it hears under the arm's name, on top of the earlier ones, and passes all to `inner`."""
        if not self._port:
            return inner
        label = arm.encode(errors="replace").decode()  # a folder's name need not be UTF-8
        return _Counting(label, self._instruments, inner, on_end=self._results_scraped.clear)

    def collect(self) -> Iterator[Metric]:
        """prometheus-client calls this at each scrape, in the thread that answers it."""
        self._scraper = current_thread()
        self._results_scraped.set()
        yield from self._instruments.collect()

    def _wait_for_last_scrape(self) -> None:
        if not self._results_scraped.is_set():
            sys.stdout.flush()
            print(f"Waiting up to {LAST_SCRAPE_WAIT_S:.0f} s for a last scrape. Ctrl-C skips it.", file=sys.stderr)
        if not self._results_scraped.wait(LAST_SCRAPE_WAIT_S):
            print(f"Nothing scraped port {self._port}, so Prometheus lacks the final totals.", file=sys.stderr)
        elif self._scraper:
            self._scraper.join(REPLY_WAIT_S)


class _Counting(Observer):
    def __init__(self, arm: str, instruments: Instruments, inner: Observer, on_end: Callable[[], None]) -> None:
        self._arm = arm
        self._instruments = instruments
        self._inner = inner
        self._on_end = on_end
        self._tally: RunTally | None = None

    def describe(self, info: RunInfo) -> None:
        self._tally = RunTally(self._instruments, self._arm, info)
        self._inner.describe(info)

    def take(self, task: int) -> None:
        if self._tally:
            self._tally.take(task)
        self._inner.take(task)

    def add(self, record: Record) -> None:
        if self._tally:
            self._tally.add(record)
        self._inner.add(record)

    def end(self, info: RunInfo) -> None:
        if self._tally:
            self._tally.end(info)
            self._tally = None
            self._on_end()
        self._inner.end(info)

    def stage(self, description: str) -> None:
        self._inner.stage(description)

    def note(self, text: str) -> None:
        self._inner.note(text)

    def begin(self, tasks: int | None, duration_s: float | None) -> None:
        self._inner.begin(tasks, duration_s)

    def warn(self, text: str) -> None:
        self._inner.warn(text)
