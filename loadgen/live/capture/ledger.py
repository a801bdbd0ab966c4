"""Transcripts as the records of a run folder."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from math import inf
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from loadgen.analysis.run.cache_layout import stated_match_unit
from loadgen.analysis.run.captured import CAPTURED, NO_USAGE_CURE
from loadgen.core.files import write_atomically
from loadgen.core.records import TOO_LONG, Outcome, RunInfo, StepRecord, TaskRecord
from loadgen.core.run_folder import OPEN_TASKS, RunWriter
from loadgen.core.workload_file import line_of
from loadgen.live.agent import Clock
from loadgen.live.capture.decoding import decode
from loadgen.live.capture.transcript import MAX_BODY_BYTES, Omission, Transcript
from loadgen.workload.sources import AGENTS_FOR_ARRIVALS
from loadgen.workload.traces.misses.diagnosis import MissTally
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.tasks.traffic import Placed, Traffic

QUIET_S = 3600.0  # after which a conversation has ended
ASSUMED_BLOCK_SIZE = 16

_OMITTED: dict[Omission, str] = {
    "other_route": "Requests to routes other than chat, Messages and Responses {} were forwarded, and not recorded.",
    "other_model": "Requests for another model than --model {} were forwarded, and not recorded.",
    "too_large": f"Requests with a body over {MAX_BODY_BYTES // 2**20} MiB {{}} were forwarded, and not recorded.",
    "backlog": "Requests that ended while the recorder was far behind {} were forwarded, and not recorded. Give "
    "loadgen capture a core of its own.",
    "unreadable": "Requests whose reply could not be read {} were forwarded, and not recorded. If the server "
    "compresses replies, have the agent accept only gzip.",
}
_NO_TEXT = "Requests that could not be read {} have only their replies' counts, and each stands as a task of its own."


class _OpenTask(NamedTuple):
    number: int  # in the folder, where each failed request takes one too
    end_s: float
    line: bytes = b""  # of open_tasks.jsonl, until the task's next step


class Ledger:
    def __init__(
        self, writer: RunWriter, info: RunInfo, clock: Clock, only_model: str | None, warn: Callable[[str], None]
    ) -> None:
        self.window: tuple[float, float] | None = None  # from the first request to the last reply
        self._writer, self._info, self._clock, self._only_model, self._warn = writer, info, clock, only_model, warn
        self._opening_warnings = list(info.warnings)
        self._notes = Notes()
        self._tally = MissTally(stated_match_unit(info.server) or ASSUMED_BLOCK_SIZE)
        self._traffic = Traffic(CAPTURED, self._tally, self._notes)
        self._open: dict[int, _OpenTask] = {}
        self._tasks = 0
        self._usage_was_missing = self._unsaved = False

    def add(self, transcript: Transcript) -> None:
        placed = None
        try:
            step, call, model = decode(transcript, self._clock)
            if self._only_model and model not in (None, self._only_model):
                self.omit({"other_model": 1})
                return
            if call:
                self._notes.add(_NO_TEXT, times=not call.request)
                placed = self._traffic.add(call)
        except Exception:  # whatever the bytes were, later requests are still recorded
            self.omit({"unreadable": 1})
            return
        if placed:
            self._info.server.model = self._info.server.model or model
            self._add_step(step, placed)
        else:
            self._add_failure(step)
        start_s, end_s = self.window or (step.start_s, step.end_s)
        self.window, self._unsaved = (min(start_s, step.start_s), max(end_s, step.end_s)), True
        self._end_tasks(step.end_s - QUIET_S)

    def omit(self, counts: Mapping[Omission, int]) -> None:
        for why, count in counts.items():
            self._notes.add(_OMITTED[why], times=count)
            self._unsaved = True

    def checkpoint(self) -> None:
        """Make the folder whole as it stands, for a reader meanwhile or after a kill."""
        if not self._unsaved:
            return
        for shape in self._traffic.open_tasks():
            if (task := self._open.get(shape.task)) and not task.line:
                line = msgspec.json.encode(line_of(replace(shape, task=task.number))) + b"\n"
                self._open[shape.task] = task._replace(line=line)
        write_atomically(self._writer.folder / OPEN_TASKS, b"".join(task.line for task in self._open.values()))
        self._save_findings()

    def close(self) -> None:
        self._end_tasks(inf)
        self._save_findings()
        with suppress(OSError):
            (self._writer.folder / OPEN_TASKS).unlink()

    def _add_step(self, step: StepRecord, placed: Placed) -> None:
        number = self._open[placed.task].number if placed.step else self._new_number()
        self._open[placed.task] = _OpenTask(number, step.end_s)
        self._writer.add(replace(step, task=number, step=placed.step, shared_tokens=placed.shared_tokens))
        if step.prompt_tokens is None and not self._usage_was_missing:
            self._usage_was_missing = True
            self._warn(f"A reply came without usage, so the token totals will be unknown. {NO_USAGE_CURE}")

    def _add_failure(self, step: StepRecord) -> None:
        """It stands by itself: the agent's next try goes on with the conversation."""
        number = self._new_number()
        outcome: Outcome = "too_long" if step.error_kind == TOO_LONG else "errored"
        self._writer.add(replace(step, task=number))
        self._writer.add(
            TaskRecord(task=number, arrival_s=step.start_s, end_s=step.end_s, outcome=outcome, reason=step.error_kind)
        )

    def _new_number(self) -> int:
        self._tasks += 1
        return self._tasks - 1

    def _end_tasks(self, quiet_since_s: float) -> None:
        for shape in self._traffic.ended(quiet_since_s):
            if not shape.steps:  # its first request could not be read to the end
                continue
            number, end_s, _ = self._open.pop(shape.task)
            arrival_s = shape.arrival_s or 0.0
            self._writer.add(replace(shape, task=number))
            self._writer.add(
                TaskRecord(task=number, family=shape.family, arrival_s=arrival_s, end_s=end_s, outcome="completed")
            )

    def _save_findings(self) -> None:
        diagnosis, info = self._tally.diagnosis(), self._info
        if not info.server.block_size:  # what the server could have found depends on it
            diagnosis.server_misses = []
        diagnosis.save(self._writer.folder)
        info.agents = max(1, min(self._tasks, AGENTS_FOR_ARRIVALS))  # a replay's cap, out of the arrivals' way
        info.warnings = [*self._opening_warnings, *self._notes.warnings()]
        self._writer.save_info(info)
        self._unsaved = False
