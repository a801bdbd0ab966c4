"""Our own workload.jsonl."""

from collections.abc import Iterable

from loadgen.core.run_folder import TaskLine, shapes_of
from loadgen.core.shape import TaskShape
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.records import MAX_TOKENS, Record

MAX_SHORT_FORM_STEPS = 5000  # each prompt lists all the steps before it, so the cost is quadratic


def read(records: Iterable[Record], limit: int | None, notes: Notes) -> list[TaskShape]:
    """A run writes its tasks as they end, so the first by number may stand anywhere."""
    return shapes_of((record.where, _task_line(record)) for record in records)[:limit]


def _task_line(record: Record) -> TaskLine:
    line = record.read(TaskLine)
    if line.prefix_tokens is not None and len(line.steps) > MAX_SHORT_FORM_STEPS:
        raise record.fault(f"a task may have at most {MAX_SHORT_FORM_STEPS:,} steps. Split or remove it.")
    context = line.prefix_tokens or 0
    for step in line.steps:
        if step.segments is not None:
            context = step.keep_tokens + sum(tokens for _, tokens in step.segments)
        context += (step.new_tokens or 0) + step.output_tokens
        if context > MAX_TOKENS:
            raise record.fault(f"a step may hold at most {MAX_TOKENS:,} tokens. Mend or remove that task.")
    return line
