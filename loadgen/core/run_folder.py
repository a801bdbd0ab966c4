"""Writing a run to a folder as it goes, and reading one back, however it ended.

A task's shape is a line of workload.jsonl: in the short form where that says everything, else in the long one.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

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
    Count,
    Outcome,
    Run,
    RunInfo,
    Sample,
    Seconds,
    StepRecord,
    TaskRecord,
    Transcript,
)
from loadgen.core.shape import (
    Prompt,
    Role,
    Segment,
    StepShape,
    StepSize,
    TaskShape,
    first_tokens,
    growing_task,
    shared_tokens,
    tokens_in,
)
from loadgen.core.warnings import Caveat, Kind

T = TypeVar("T")

OPEN_TASKS = "open_tasks.jsonl"  # of a capture that has not stopped: its conversations so far, as in workload.jsonl
FAILED = "failed"  # the folder of transcripts


class StepLine(Struct, kw_only=True, omit_defaults=True):
    new_tokens: Count | None = None  # short form
    keep_tokens: Count = 0  # long form: this much of the previous prompt and its output, then `segments`
    segments: list[tuple[str, Count]] | None = None
    output_tokens: Count
    output_id: str | None = None
    delay_s: Seconds | None = None
    subagents: list[Annotated[list["StepLine"], Meta(min_length=1)]] = []  # long form only
    max_tokens: Count | None = None  # long form only
    role: Role | None = None  # long form only


class TaskLine(Struct, kw_only=True, omit_defaults=True):
    task: Count | None = None  # absent: the line's place in the file, from 0
    family: str | int
    prefix_tokens: Count | None = None
    scripted: bool = False
    recorded_waits: bool = False
    arrival_s: Seconds | None = None
    steps: Annotated[list[StepLine], Meta(min_length=1)]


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


def read_run(folder: Path, *, or_diagnosis: bool = False) -> Run:
    info = read_info(folder)
    if info.is_diagnosis and not or_diagnosis:
        raise InputError(
            f"{folder} is a diagnosis, which holds no measured request. `loadgen report` opens it, and `plan` and "
            "`simulate` take it with --like."
        )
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


def shapes_of(lines: Iterable[tuple[str, TaskLine]]) -> list[TaskShape]:
    """The tasks in the order of their numbers. Each line comes with where it stands, for messages."""
    shapes: dict[int, TaskShape] = {}
    for place, (where, line) in enumerate(lines):
        task = place if line.task is None else line.task
        if task in shapes:
            raise InputError(f"{where}: task {task} stands twice. Give each line its own `task`, or none.")
        if line.prefix_tokens is not None and all(map(_is_short, line.steps)):
            shapes[task] = _from_short(task, line)
        elif all(step.segments is not None for step in line.steps):
            shapes[task] = TaskShape(task, line.family, _from_long(line.steps, str(task), where), line.arrival_s)
        else:
            raise InputError(f"{where}: a task needs `prefix_tokens` and each step `new_tokens`, or each `segments`.")
        if line.recorded_waits:
            shapes[task] = replace(shapes[task], recorded_waits=True)
    return [shapes[task] for task in sorted(shapes)]


def line_of(shape: TaskShape) -> TaskLine:
    if shape.recorded_waits:
        return replace(line_of(replace(shape, recorded_waits=False)), recorded_waits=True)
    for scripted in (False, True):
        short = _to_short(shape, scripted)
        if short and _from_short(shape.task, short) == shape:
            return short
    return TaskLine(task=shape.task, family=shape.family, arrival_s=shape.arrival_s, steps=_to_long(shape.steps))


def _is_short(step: StepLine) -> bool:
    return step.new_tokens is not None and not step.subagents and step.max_tokens is None and not step.role


def _from_short(task: int, line: TaskLine) -> TaskShape:
    sizes, length = [], line.prefix_tokens or 0
    for step in line.steps:
        length += step.new_tokens or 0
        sizes.append(StepSize(length, step.output_tokens, step.delay_s or 0.0))
        length += step.output_tokens
    prefix_tokens = line.prefix_tokens or 0
    return growing_task(task, line.family, prefix_tokens, sizes, scripted=line.scripted, arrival_s=line.arrival_s)


def _to_short(shape: TaskShape, scripted: bool) -> TaskLine | None:
    prefix_tokens = sum(size for name, size in shape.steps[0].prompt[:1] if name == f"family:{shape.family}")
    steps, length = [], prefix_tokens
    for step in shape.steps:
        if (new_tokens := step.prompt_tokens - length) < 0:
            return None
        steps.append(StepLine(new_tokens=new_tokens, output_tokens=step.output.tokens, delay_s=step.delay_s or None))
        length += new_tokens + step.output.tokens
    return TaskLine(
        task=shape.task,
        family=shape.family,
        prefix_tokens=prefix_tokens,
        scripted=scripted,
        arrival_s=shape.arrival_s,
        steps=steps,
    )


def _from_long(lines: list[StepLine], talk: str, where: str) -> tuple[StepShape, ...]:
    steps: list[StepShape] = []
    context: Prompt = ()
    for index, step in enumerate(lines):
        if step.segments is None:
            raise InputError(f"{where}: each step of a sub-agent needs `segments`.")
        if step.keep_tokens > tokens_in(context):
            raise InputError(f"{where}: step {index} has more `keep_tokens` than the step before it held.")
        added = (Segment(name, size) for name, size in step.segments if size)
        prompt = (*first_tokens(context, step.keep_tokens), *added)
        output = Segment(step.output_id or f"{talk}.{index}:out", step.output_tokens)
        subagents = (_from_long(own, f"{talk}.{index}/{place}", where) for place, own in enumerate(step.subagents))
        steps.append(StepShape(prompt, output, step.delay_s or 0.0, tuple(subagents), step.max_tokens, step.role))
        context = (*prompt, output)
    return tuple(steps)


def _to_long(shapes: tuple[StepShape, ...]) -> list[StepLine]:
    steps: list[StepLine] = []
    context: Prompt = ()
    for step in shapes:
        kept = first_tokens(context, shared_tokens(context, step.prompt))
        if kept != step.prompt[: len(kept)]:  # the prompt holds more of the last shared segment than the context did
            kept = kept[:-1]
        steps.append(
            StepLine(
                keep_tokens=tokens_in(kept),
                segments=list(step.prompt[len(kept) :]),
                output_tokens=step.output.tokens,
                output_id=step.output.id,
                delay_s=step.delay_s or None,
                subagents=list(map(_to_long, step.subagents)),
                max_tokens=step.max_tokens,
                role=step.role,
            )
        )
        context = (*step.prompt, step.output)
    return steps
