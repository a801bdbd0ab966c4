"""A progress bar on standard error. Where that is no terminal, a line now and then."""

from collections import Counter
from time import monotonic
from typing import Self

from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from loadgen.core.observer import Observer
from loadgen.core.records import Record, StepRecord, TaskRecord
from loadgen.report.terminal import console, printable

LOG_INTERVAL_S = 30.0


class ProgressDisplay(Observer):
    def __init__(self) -> None:
        self._console = console(stderr=True)
        self._bar = Progress(
            SpinnerColumn(),
            BarColumn(bar_width=24),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
            disable=not self._console.is_terminal,
        )
        self._line = self._bar.add_task("", total=None)
        self.begin(None, None)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def stage(self, description: str) -> None:
        self._restart(printable(description), total=None)

    def note(self, text: str) -> None:
        self._console.print(printable(text), style="dim")

    def begin(self, tasks: int | None, duration_s: float | None) -> None:
        self._tasks, self._duration_s = tasks, duration_s
        self._counts = Counter[str]()
        self._begun_at = self._logged_at = monotonic()
        self._restart(self._status(), total=1)

    def add(self, record: Record) -> None:
        if isinstance(record, StepRecord):
            self._counts["steps"] += not record.failed
        elif isinstance(record, TaskRecord):
            self._counts.update({"ended": 1, record.outcome: 1, "solved": bool(record.solved)})
        now = monotonic()
        if not self._bar.disable:
            by_count = self._counts["ended"] / self._tasks if self._tasks else 0
            by_time = (now - self._begun_at) / self._duration_s if self._duration_s else 0
            self._bar.update(self._line, completed=min(0.999, max(by_count, by_time)), description=self._status())
        elif now - self._logged_at > LOG_INTERVAL_S:
            self._logged_at = now
            self.note(self._status())

    def advance(self, stage: str, done: int, total: int) -> None:
        """For work that comes in stages, each of so many parts."""
        status = printable(f"{stage}: {done:,} of {total:,}")
        if not self._bar.disable:
            self._bar.update(self._line, completed=min(0.999, done / total), description=status)
        elif monotonic() - self._logged_at > LOG_INTERVAL_S:
            self._logged_at = monotonic()
            self.note(status)

    def warn(self, text: str) -> None:
        """Only on a terminal: a log would hold the same warning twice."""
        if not self._bar.disable:
            self._console.print(Text.assemble(("Warning: ", "yellow"), printable(text)))

    def _restart(self, description: str, total: int | None) -> None:
        self._bar.remove_task(self._line)
        self._line = self._bar.add_task(description, total=total)

    def _status(self) -> str:
        of_total = f"/{self._tasks:,}" if self._tasks else ""
        names = ("steps", "solved", "errored", "too_long")
        others = "".join(f", {self._counts[name]:,} {name.replace('_', ' ')}" for name in names if self._counts[name])
        return f"{self._counts['ended']:,}{of_total} tasks{others}"
