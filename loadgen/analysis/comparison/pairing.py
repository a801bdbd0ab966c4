"""Finding each task of one run in another."""

from collections import Counter
from collections.abc import Hashable

from loadgen.core.records import Run, TaskRecord

Tasks = dict[Hashable, TaskRecord]


def paired_tasks(first: Run, second: Run) -> tuple[Tasks, Tasks]:
    """Each run's tasks in the order that they started, under keys that are equal for the same task.

    Tasks are known by their numbers, unless their sizes show that the same ones were numbered in another order.
    """
    ours, theirs = _sizes(first), _sizes(second)
    by_number = sum(theirs.get(number) == size for number, size in ours.items())
    renumbered = len(set(ours.values()) & set(theirs.values())) > max(by_number, min(len(ours), len(theirs)) / 2)
    return _keyed(first, ours if renumbered else {}), _keyed(second, theirs if renumbered else {})


def _keyed(run: Run, keys: dict[int, Hashable]) -> Tasks:
    in_order = sorted(run.tasks, key=lambda task: (task.arrival_s, task.task))
    return {keys.get(task.task, task.task): task for task in in_order}


def _sizes(run: Run) -> dict[int, Hashable]:
    """For each task, its family and token counts, and how many just like it came before."""
    seen = Counter[Hashable]()
    sizes: dict[int, Hashable] = {}
    for shape in sorted(run.workload, key=lambda shape: shape.task):
        size = (shape.family, *((step.prompt_tokens, step.output.tokens) for step in shape.steps))
        seen[size] += 1
        sizes[shape.task] = (size, seen[size])
    return sizes
