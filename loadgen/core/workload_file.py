"""A task's shape as a line of workload.jsonl: the short form where it says everything, else the long one."""

from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from loadgen.core.errors import InputError
from loadgen.core.records import Count, Seconds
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
