"""Tasks from a trace of arrivals that may be too long for memory."""

from bisect import insort
from collections import deque
from collections.abc import Iterable, Iterator
from math import inf
from operator import itemgetter
from typing import TypeVar

from msgspec.structs import replace

from loadgen.core.errors import InputError
from loadgen.core.shape import TaskShape
from loadgen.workload.traces.calls import Call
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.tasks.repairs import MOST_SPAN_S
from loadgen.workload.traces.tasks.traffic import Traffic
from loadgen.workload.traces.tasks.whole_log import is_step

T = TypeVar("T")

MOST_LINES_LATE = 20_000
MOST_OPEN_TASKS = 50_000


def by_arrival(lines: Iterable[tuple[float, str, T]]) -> Iterator[tuple[float, T]]:
    """From each line's time, place and content. It is held back for as long as a later one may have arrived before."""
    held, released = deque[tuple[float, T]](), -inf
    for time, where, line in lines:
        if not held or time >= held[-1][0]:
            held.append((time, line))
        elif time >= released:
            insort(held, (time, line), key=itemgetter(0))
        else:
            raise InputError(
                f"{where}: over {MOST_LINES_LATE:,} earlier lines arrive later. Sort the trace by its time."
            )
        if len(held) > MOST_LINES_LATE:
            released = held[0][0]
            yield held.popleft()
    yield from held


def arriving_tasks(calls: Iterable[Call], traffic: Traffic, limit: int | None, notes: Notes) -> Iterator[TaskShape]:
    """As they end, which is not the order of their numbers. Times count from the first."""
    first_s, left = None, limit or inf
    lines = ((call.start_s or 0.0, call.where, call) for call in calls if is_step(call, notes))
    for start_s, call in by_arrival(lines):
        if first_s is None:
            first_s, first_where = start_s, call.where
        if start_s - first_s > MOST_SPAN_S:
            raise InputError(f"{first_where}: its time lies decades before the others. Mend or remove it.")
        traffic.add(call)
        for task in _wanted(traffic.ended(), first_s, limit):
            yield task
            if not (left := left - 1):
                return
    yield from _wanted(traffic.ended(inf), first_s or 0.0, limit)


def _wanted(tasks: Iterable[TaskShape], first_s: float, limit: int | None) -> Iterator[TaskShape]:
    wanted = (task for task in tasks if task.task < (limit or inf))
    return (replace(task, arrival_s=round((task.arrival_s or 0.0) - first_s, 6)) for task in wanted)
