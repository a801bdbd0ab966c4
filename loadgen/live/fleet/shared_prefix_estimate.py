"""Restating the workers' task shapes so that they agree.

Where a shared prefix ends is estimated from the first reply that a process sees. A replay of workload.jsonl shares
that prefix among all tasks only if all use one estimate.
"""

from loadgen.core.records import Record, RecordSink
from loadgen.core.shape import StepSize, TaskShape, growing_task
from loadgen.workload.conversation import Workload, with_subagents
from loadgen.workload.load import Load


class SharedPrefixEstimate:
    def __init__(self, sink: RecordSink, load: Load, workload: Workload) -> None:
        self._sink = sink
        self._load = load
        self._workload = workload
        self._prefix_tokens: dict[str | int, int] = {}

    def add(self, record: Record) -> None:
        self._sink.add(self._restated(record) if isinstance(record, TaskShape) and not self._load.plain else record)

    def _restated(self, shape: TaskShape) -> TaskShape:
        sizes = [StepSize(step.prompt_tokens, step.output.tokens, step.delay_s) for step in shape.steps]
        if self._workload.kind in ("trace", "natural"):
            return with_subagents(self._workload.open(shape.task).shape(sizes), (s.subagents for s in shape.steps))
        estimate = sum(tokens for name, tokens in shape.steps[0].prompt if name == f"family:{shape.family}")
        prefix = self._prefix_tokens.setdefault(shape.family, estimate)
        scripted = self._load.scripted
        return growing_task(shape.task, shape.family, prefix, sizes, scripted=scripted, arrival_s=shape.arrival_s)
