"""Tasks from calls as they come, in a bounded memory and without keeping text."""

from bisect import insort
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from math import inf
from operator import itemgetter
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from loadgen.core.errors import InputError
from loadgen.core.shape import StepShape, TaskShape, shared_tokens
from loadgen.workload.tokens import TokenCounter
from loadgen.workload.traces.calls import Call
from loadgen.workload.traces.misses.diagnosis import MissTally
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.tasks.digests import Digester
from loadgen.workload.traces.tasks.joining import Joiner, Thread
from loadgen.workload.traces.tasks.repairs import MOST_SPAN_S
from loadgen.workload.traces.tasks.shaping import Course, Shaper
from loadgen.workload.traces.tasks.whole_log import is_step

MOST_OPEN_TASKS = 10_000
MOST_OPEN_STEPS = 200_000
MOST_STEPS_A_TASK = 5000

T = TypeVar("T")

MOST_LINES_LATE = 20_000
MOST_OPEN_ARRIVALS = 50_000


class Placed(NamedTuple):
    task: int
    step: int
    shape: StepShape
    shared_tokens: int | None  # with the previous prompt, where this one does not extend it


class _OpenTask(NamedTuple):
    course: Course
    steps: list[StepShape]
    arrival_s: float | None


class Traffic:
    def __init__(
        self,
        family: str,
        tally: MissTally,
        notes: Notes,
        mend: frozenset[str] = frozenset(),
        most_open_tasks: int = MOST_OPEN_TASKS,
    ) -> None:
        self._family = family
        self._most_open_tasks = most_open_tasks
        self._digester = Digester(TokenCounter(), notes, text_bytes=0, most_responses=most_open_tasks)
        self._joiner = Joiner()
        self._shaper = Shaper(tally, notes, mend)
        self._open = OrderedDict[Thread, _OpenTask]()  # the one that has been quiet longest comes first
        self._ended: list[TaskShape] = []
        self._tasks = self._open_steps = 0

    def add(self, call: Call) -> Placed:
        """A call that succeeded. It is used up: its text is taken out of it."""
        step = self._digester.digest(call)
        thread = self._joiner.add(step)
        thread.repeats = None  # it cannot wait to see whether a twin goes its own way
        if thread not in self._open:
            self._open[thread] = _OpenTask(Course(self._tasks), [], call.start_s)
            self._tasks += 1
        self._open.move_to_end(thread)
        course, steps, _ = self._open[thread]
        steps.append(shape := self._shaper.add(course, step))
        self._open_steps += 1
        shared = shared_tokens(steps[-2].prompt, shape.prompt) if len(steps) > 1 else None
        if not thread.keys or len(steps) == MOST_STEPS_A_TASK:
            self._end(thread)
        while len(self._open) > self._most_open_tasks or self._open_steps > MOST_OPEN_STEPS:
            self._end(next(iter(self._open)))
        cut = shared is not None and shared < steps[-2].prompt_tokens
        return Placed(course.number, len(steps) - 1, shape, shared if cut else None)

    def ended(self, quiet_since_s: float = float("-inf")) -> Iterator[TaskShape]:
        """Each task once: those that had to make room, and those without a reply since then. Infinity ends all."""
        while self._open and ((first := next(iter(self._open))).latest.call.end_s or 0) < quiet_since_s:
            self._end(first)
        tasks, self._ended = self._ended, []
        return iter(tasks)

    def open_tasks(self) -> Iterator[TaskShape]:
        """As they stand, without ending them."""
        return map(self._shape, self._open.values())

    def _shape(self, task: _OpenTask) -> TaskShape:
        return TaskShape(task.course.number, self._family, tuple(task.steps), task.arrival_s)

    def _end(self, thread: Thread) -> None:
        self._joiner.close(thread)
        self._ended.append(task := self._shape(self._open.pop(thread)))
        self._open_steps -= len(task.steps)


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
