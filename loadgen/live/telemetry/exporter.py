"""loadgen's own Prometheus metrics, served for the life of a command. Their totals are those of its summaries."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from math import inf
from threading import Event, Thread, current_thread
from typing import Self, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, start_http_server

from loadgen.analysis.run.reuse import Bucket, reuse_of, stated_match_unit
from loadgen.core.errors import InputError, require_range
from loadgen.core.observer import Observer
from loadgen.core.records import TOO_LONG, Outcome, Record, RunInfo, Sample, StepRecord, TaskRecord
from loadgen.core.run_folder import outcome_of_cut_task

_ARM = ("arm", "source")
_BOUNDS_S = [round(digit * 10**power, 3) for power in range(-2, 4) for digit in (1, 1.5, 2, 3, 5, 7)]

LOOPBACK = "127.0.0.1"
LAST_SCRAPE_WAIT_S = 16.0  # a little over the usual scrape interval
REPLY_WAIT_S = 1.0


class Instruments:
    """The metrics of all arms."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._unknown: set[tuple[str, str, str]] = set()
        self.tasks = self._counter("tasks", "Tasks that have ended, by outcome.", "outcome")
        self.solved = self._counter("tasks_solved", "Completed tasks that their grader passed.")
        self.steps = self._counter("steps", "Requests that were answered.")
        self.errors = self._counter("step_errors", "Requests that a server or network fault ended, by kind.", "kind")
        self.reuse = self._counter("step_reuse", "Steps by how much of their history was cached.", "reuse")
        self.prompt_tokens = self._counter("prompt_tokens", "Prompt tokens of the answered requests.")
        self.cached_tokens = self._counter("cached_tokens", "Prompt tokens that were found in the prefix cache.")
        self.output_tokens = self._counter("output_tokens", "Output tokens of the answered requests.")
        self.joules = self._counter("energy_joules", "Energy that the server's cards used, idle draw included.")
        self.wall = self._counter("wall_seconds", "Time from the first request to the latest reply.")
        self.ttft = self._histogram("time_to_first_token_seconds", "Time from a request to its first token.", 300)
        self.step_time = self._histogram("step_duration_seconds", "Time from a request to the end of its reply.", 2000)
        self.task_time = self._histogram("task_duration_seconds", "Time that a completed task took.", 7000)
        self.active = Gauge("loadgen_active_agents", "Agents that have a task.", _ARM, registry=self._registry)

    def withhold(self, counter: Counter, arm: str, source: str) -> None:
        """A sum with a hole in it is unknown, not smaller: leave the arm's series out from now on."""
        (family,) = counter.describe()
        self._unknown.add((family.name, arm, source))

    def collect(self) -> Iterator[Metric]:
        for family in self._registry.collect():
            family.samples = [
                sample
                for sample in family.samples
                if not sample.name.endswith("_created")
                and (family.name, sample.labels["arm"], sample.labels["source"]) not in self._unknown
            ]
            if family.samples:
                yield family

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"loadgen_{name}_total", meaning, (*_ARM, *labels), registry=self._registry)

    def _histogram(self, name: str, meaning: str, longest_s: float) -> Histogram:
        bounds = [bound for bound in _BOUNDS_S if bound <= longest_s]
        return Histogram(f"loadgen_{name}", meaning, _ARM, registry=self._registry, buckets=bounds)


class RunTally:
    """Adds one run to its arm's metrics. It remembers only the tasks under way."""

    def __init__(self, instruments: Instruments, arm: str, info: RunInfo) -> None:
        self._all = instruments
        self._labels = labels = (arm, info.source)
        self._match_unit = stated_match_unit(info.server)
        self._under_way: dict[int, dict[int, StepRecord]] = {}  # with the latest step of each conversation
        self._first_start_s, self._last_end_s, self._counted_s = inf, -inf, 0.0
        self._counted_joules = self._latest_joules = 0.0

        # rate() misses what a series held when it was first scraped, so those that are sure to exist begin at 0.
        self._tasks = {outcome: instruments.tasks.labels(*labels, outcome) for outcome in get_args(Outcome)}
        self._steps = instruments.steps.labels(*labels)
        self._wall = instruments.wall.labels(*labels)
        self._ttft = instruments.ttft.labels(*labels)
        self._step_time = instruments.step_time.labels(*labels)
        self._task_time = instruments.task_time.labels(*labels)
        self._active = instruments.active.labels(*labels)
        self._reuse: dict[Bucket, Counter] = {}
        if info.workload == "graded":
            instruments.solved.labels(*labels)

    def take(self, task: int) -> None:
        self._under_way.setdefault(task, {})
        self._active.set(len(self._under_way))

    def add(self, record: Record) -> None:
        match record:
            case StepRecord():
                self._add_step(record)
            case TaskRecord():
                self._add_task(record)
            case Sample(joules=joules) if joules is not None:
                # One sample behind: the latest may reach past the last reply, and a counter cannot give that back.
                self._count_joules(self._latest_joules)
                self._latest_joules = joules

    def end(self, info: RunInfo) -> None:
        for latest in filter(None, self._under_way.values()):
            self._tasks[outcome_of_cut_task(latest.values())].inc()
        self._count_wall(info.wall_s or 0)
        self._under_way.clear()
        self._active.set(0)
        if info.joules is None:
            self._all.withhold(self._all.joules, *self._labels)
        else:
            self._count_joules(info.joules)

    def _add_step(self, step: StepRecord) -> None:
        latest = self._under_way.setdefault(step.task, {})
        previous, latest[step.subagent] = latest.get(step.subagent), step
        self._widen_window(step)
        if step.failed:
            if step.error_kind != TOO_LONG:
                self._all.errors.labels(*self._labels, step.error_kind or "other").inc()
            return
        self._steps.inc()
        self._step_time.observe(step.latency_s)
        if step.ttft_s is not None:
            self._ttft.observe(step.ttft_s)
        self._count(self._all.prompt_tokens, step.prompt_tokens)
        self._count(self._all.cached_tokens, step.credible_cached_tokens)
        self._count(self._all.output_tokens, step.output_tokens)
        self._add_reuse(step, previous)

    def _add_reuse(self, step: StepRecord, previous: StepRecord | None) -> None:
        if self._match_unit is None or step.credible_cached_tokens is None:
            self._all.withhold(self._all.reuse, *self._labels)
            return
        if not self._reuse:
            self._reuse = {name: self._all.reuse.labels(*self._labels, name) for name in get_args(Bucket)}
        if previous and (reuse := reuse_of(step, previous, self._match_unit)):
            self._reuse[reuse.bucket].inc()

    def _add_task(self, task: TaskRecord) -> None:
        self._under_way.pop(task.task, None)
        self._active.set(len(self._under_way))
        self._tasks[task.outcome].inc()
        if task.outcome == "completed":
            self._task_time.observe(task.end_s - task.arrival_s)
            self._count(self._all.solved, task.solved)

    def _widen_window(self, step: StepRecord) -> None:
        self._first_start_s = min(self._first_start_s, step.start_s)
        self._last_end_s = max(self._last_end_s, step.end_s)
        self._count_wall(self._last_end_s - self._first_start_s)

    def _count_wall(self, so_far_s: float) -> None:
        if so_far_s > self._counted_s:
            self._wall.inc(so_far_s - self._counted_s)
            self._counted_s = so_far_s

    def _count(self, counter: Counter, amount: int | None) -> None:
        if amount is None:
            self._all.withhold(counter, *self._labels)
        else:
            counter.labels(*self._labels).inc(amount)

    def _count_joules(self, so_far: float) -> None:
        if so_far > self._counted_joules:
            self._all.joules.labels(*self._labels).inc(so_far - self._counted_joules)
            self._counted_joules = so_far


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
