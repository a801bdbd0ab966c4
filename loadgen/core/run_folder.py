"""Writing a run to a folder as it goes, and reading one back, however it ended."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import TypeVar

import msgspec

from loadgen.core.errors import InputError
from loadgen.core.files import (
    RecordFiles,
    decode_json,
    numbered_lines,
    pretty_json,
    read_stored,
    write_atomically,
    writing,
)
from loadgen.core.records import (
    FORMAT,
    TOO_LONG,
    Outcome,
    Run,
    RunInfo,
    Sample,
    StepRecord,
    TaskRecord,
    Transcript,
)
from loadgen.core.shape import TaskShape
from loadgen.core.warnings import Caveat, Kind
from loadgen.core.workload_file import TaskLine, line_of, shapes_of

T = TypeVar("T")

OPEN_TASKS = "open_tasks.jsonl"  # of a capture that has not stopped: its conversations so far, as in workload.jsonl
FAILED = "failed"  # the folder of transcripts
_FILES: dict[type, str] = {
    StepRecord: "steps.jsonl",
    TaskRecord: "tasks.jsonl",
    Sample: "samples.jsonl",
    TaskLine: "workload.jsonl",
}


def check_unused(out: Path | None) -> None:
    """Refuse a folder that holds anything, so that no earlier result is overwritten."""
    if out is not None and out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} already exists and is not an empty folder. Give --out a new name.")


def new_folder(out: Path | None, label: str) -> Path:
    """Make `out`, or a fresh folder under runs/ that is named for the time and the label."""
    check_unused(out)
    try:
        if out is not None:
            out.mkdir(parents=True, exist_ok=True)
            return out
        stem = f"{datetime.now():%Y%m%d-%H%M%S}-{label}"
        names = (Path("runs", stem if number == 1 else f"{stem}-{number}") for number in count(1))
        folder = next(name for name in names if not name.exists())
        folder.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"Cannot make {error.filename}: {error.strerror}. Give --out another folder.") from error
    return folder


class RunWriter(RecordFiles):
    """A `RecordSink` that hands each record to the operating system at once, so a killed client loses none."""

    def __init__(self, folder: Path, info: RunInfo) -> None:
        super().__init__(folder, _FILES)
        self.save_info(info)

    def add(self, record: object) -> None:
        if isinstance(record, Transcript):
            with writing(path := self.folder / FAILED / f"{record.name}.txt"):
                path.parent.mkdir(exist_ok=True)
                path.write_text(record.text, encoding="utf-8", errors="replace")
        else:
            super().add(line_of(record) if isinstance(record, TaskShape) else record)

    def save_info(self, info: RunInfo) -> None:
        stored = msgspec.structs.replace(info, warning_parts=[warning.parts for warning in info.warnings])
        write_atomically(self.folder / "run.json", pretty_json(stored))


def write_run(folder: Path, run: Run) -> None:
    with RunWriter(folder, msgspec.structs.replace(run.info, status="running")) as writer:
        for records in (run.workload, run.steps, run.tasks, run.samples):
            for record in records:
                writer.add(record)
        writer.save_info(run.info)


def read_run(folder: Path) -> Run:
    info = read_info(folder)
    if not (folder / "tasks.jsonl").exists() and not (folder / "workload.jsonl").exists():
        raise InputError(f"{folder} has neither tasks.jsonl nor workload.jsonl, so no task's end can be told.")

    def records(name: str, kind: type[T], *, optional: bool = True) -> list[tuple[str, T]]:
        path = folder / name
        return [] if optional and not path.exists() else list(_read_lines(path, kind, info.warnings))

    still_open = shapes_of(records(OPEN_TASKS, TaskLine))  # first, so that the other files are at least as new
    run = Run(
        info=info,
        steps=_each_once(records("steps.jsonl", StepRecord, optional=False), _step_name),
        tasks=_each_once(records("tasks.jsonl", TaskRecord), lambda task: f"task {task.task}"),
        samples=[sample for _, sample in records("samples.jsonl", Sample)],
        workload=shapes_of(records("workload.jsonl", TaskLine)),
    )
    if info.status != "running" and not info.window:  # else the files may have grown between our readings
        _check_no_step_is_lost(run, folder)
    shapes = {shape.task: shape for shape in (*still_open, *run.workload)}
    run.workload = [shapes[task] for task in sorted(shapes)]
    derive = bool(still_open) or not (folder / "tasks.jsonl").exists()
    run.tasks = _with_missing_outcomes(run, derive=derive)
    return run


def read_info(folder: Path) -> RunInfo:
    path = folder / "run.json"
    if not path.is_file():
        raise InputError(f"{folder} is not a run folder: {_what_to_give(folder)}")
    info = read_stored(path, RunInfo, FORMAT, "the run.json of a loadgen run")
    typed = {(warning := Caveat(*parts)): warning for parts in info.warning_parts}
    return msgspec.structs.replace(info, warnings=[typed.get(text, text) for text in info.warnings], warning_parts=[])


def _what_to_give(path: Path) -> str:
    if not path.exists():
        return "it does not exist. A run prints its folder as it ends; by default they are under runs/."
    if not path.is_dir():
        return "it is a file. Give the folder that holds the run's run.json."
    if inner := sorted(path.glob("*/run.json")):
        return f"it has no run.json. Give one of the runs in it, such as {inner[-1].parent}."
    return "it has no run.json. Give a folder that `loadgen run` or `loadgen simulate` wrote."


def _read_lines(path: Path, kind: type[T], warnings: list[Caveat]) -> Iterator[tuple[str, T]]:
    for number, line in numbered_lines(path):
        where = f"{path}, line {number}"
        try:
            yield where, decode_json(line, kind, where)
        except InputError as error:
            if line.endswith("\n") or isinstance(error.__cause__, msgspec.ValidationError):
                raise
            cause = f"The last line of {path.name} was cut short while it was written, and is left out."
            warnings.append(Caveat(Kind.LEFT_OUT, cause))


def _step_name(step: StepRecord) -> str:
    return f"task {step.task}, {f'sub-agent {step.subagent}, ' if step.subagent else ''}step {step.step}"


def _each_once(records: list[tuple[str, T]], naming: Callable[[T], str]) -> list[T]:
    seen: dict[str, T] = {}
    for where, record in records:
        if seen.setdefault(name := naming(record), record) is not record:
            raise InputError(f"{where}: {name} stands twice. A folder holds one run.")
    return list(seen.values())


def _check_no_step_is_lost(run: Run, folder: Path) -> None:
    """A file that was copied only in part would give too few tokens for the tasks."""
    recorded = Counter(step.task for step in run.steps)
    expected = {shape.task: len(shape.all_steps) for shape in run.workload}
    for task in run.tasks:
        if task.outcome == "completed" and recorded[task.task] < expected.get(task.task, 1):
            raise InputError(f"{folder / 'steps.jsonl'} lacks steps of task {task.task}. Copy the whole folder again.")


def outcome_of_cut_task(steps: Iterable[StepRecord]) -> Outcome:
    if (failure := next((step for step in steps if step.failed), None)) is None:
        return "unfinished"
    return "too_long" if failure.error_kind == TOO_LONG else "errored"


def _with_missing_outcomes(run: Run, *, derive: bool) -> list[TaskRecord]:
    """Add a record for each task that has none: it is unfinished, unless outcomes are to be derived from the steps."""
    tasks = {task.task: task for task in run.tasks}
    shapes = {shape.task: shape for shape in run.workload}
    unrecorded: dict[int, list[StepRecord]] = defaultdict(list)
    for step in run.steps:
        if step.task not in tasks:
            unrecorded[step.task].append(step)
    for number, steps in unrecorded.items():
        shape = shapes.get(number)
        outcome = outcome_of_cut_task(steps)
        if outcome == "unfinished" and derive and shape and len(steps) >= len(shape.all_steps):
            outcome = "completed"
        tasks[number] = TaskRecord(
            task=number,
            family=shape.family if shape else None,
            agent=steps[0].agent,
            arrival_s=min(step.start_s for step in steps),
            end_s=max(step.end_s for step in steps),
            outcome=outcome,
        )
    return [tasks[number] for number in sorted(tasks)]
