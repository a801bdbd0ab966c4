"""From a `Load` to the workload that it names."""

from dataclasses import replace
from pathlib import Path

from msgspec.structs import replace as replace_fields

from loadgen.core.errors import InputError
from loadgen.core.records import RunInfo
from loadgen.core.run_folder import read_info
from loadgen.workload.conversation import Conversation, Workload
from loadgen.workload.load import DEFAULT_AGENTS, Load
from loadgen.workload.long_shapes import LONG_SHAPES, LongShapeWorkload, coding_context
from loadgen.workload.plain import PlainWorkload
from loadgen.workload.replay import ReplayWorkload
from loadgen.workload.sessions import Sessions
from loadgen.workload.suite.workload import SuiteWorkload
from loadgen.workload.traces.text_replay import TextWorkload
from loadgen.workload.traces.trace import TextTrace, Trace, read_trace

AGENTS_FOR_ARRIVALS = 1024  # as many as vLLM runs at once on the largest cards; a run that needs more says so


def make_workload(load: Load) -> Workload:
    if load.has_people and load.trace is None and load.tasks not in LONG_SHAPES:
        raise InputError("--users replay sessions with their pauses. Give --trace, or --tasks coding or support.")
    if load.trace is None:
        if load.time_scale != Load.time_scale:
            raise InputError("--time-scale stretches a trace's own times. Add --trace, or use --tool-delay.")
        if load.tasks in LONG_SHAPES:
            return LongShapeWorkload(load)
        if mixed := LONG_SHAPES.keys() & {name.strip() for name in load.tasks.split(",")}:
            raise InputError(f"--tasks {min(mixed)} is a shape without text, which mixes with no other. Name it alone.")
        return PlainWorkload(load) if load.plain else SuiteWorkload(load)
    trace = read_trace(Path(load.trace), load)
    if isinstance(trace, TextTrace):
        return TextWorkload(trace, load)
    return ReplayWorkload(trace.tasks, load, trace.warnings, trace.text, trace.provenance, _stored_by(load))


def is_steady(workload: Workload) -> bool:
    return isinstance(workload, ReplayWorkload) and workload.is_steady


def sessions_of(load: Load, like: Workload | None = None, *, people: bool = False, think_s: float = 0.0) -> Sessions:
    """Any workload as a steady load, without its arrival times. `like` is one that has been made already."""
    people, think_s = people or load.has_people, think_s or load.think_time or 0.0
    workload = like or _without_text(replace(load, rate=None, duration=None, users=None, think_time=None))
    run = workload.stored_by if isinstance(workload, ReplayWorkload) else None
    if people and run and run.waits_cut and not run.has_people:
        raise InputError(
            f"That run cut {run.waits_cut:,} of its log's waits short, and people's pauses decide how many a server "
            "takes. Give the log itself as --trace."
        )
    stored_follow_ups = run.window.follow_ups if run and run.window else None
    if isinstance(workload, ReplayWorkload):
        workload.real_pauses = people
        shapes, compacts, waits_cut = workload.sessions(), workload.provenance != "suite", workload.waits_cut
    else:
        shapes, compacts, waits_cut = list(map(workload.shape, range(workload.count or 0))), False, 0
    return Sessions(
        shapes,
        people=people,
        think_s=think_s,
        follow_ups=coding_context(load) if load.tasks == "coding" else stored_follow_ups,
        compacts=compacts,
        waits_cut=waits_cut,
        warnings=workload.warnings,
        text=workload.text_sample(),
    )


class SteadyWorkload:
    """Turns at a workload's sessions, for live agents."""

    count = None

    def __init__(self, source: ReplayWorkload, load: Load, agents: int) -> None:
        self.sessions = sessions_of(load, source)
        self.plays = self.sessions.plays(agents, source.context, load.seed)
        self.kind, self.may_block, self.warnings = source.kind, source.may_block, self.sessions.warnings
        self.text_sample, self.shape = source.text_sample, self.plays.shape
        self._source = source

    def arrival_s(self, number: int) -> None:
        return None

    def open(self, number: int) -> Conversation:
        return self._source.converse(self.plays.source(number), self.plays.shape(number))


def as_served(workload: Workload, load: Load, agents: int, context: int | None, scale: float) -> Workload:
    """What live agents send to a server with this context. Every process makes the same."""
    if not isinstance(workload, ReplayWorkload):
        return workload
    workload.fit(context, scale)
    return SteadyWorkload(workload, load, agents) if workload.is_steady else workload


def _without_text(load: Load) -> Workload:
    if load.trace is None:
        return make_workload(load)
    trace = Trace(Path(load.trace), load)
    shapes = [replace_fields(shape, arrival_s=None) for shape in trace.shapes]
    return ReplayWorkload(shapes, load, trace.notes.warnings(), trace.text, trace.provenance, _stored_by(load))


def _stored_by(load: Load) -> RunInfo | None:
    folder = Path(str(load.trace))
    return read_info(folder) if (folder / "run.json").is_file() else None


def agent_count(load: Load, workload: Workload) -> int:
    """--agents. Where tasks arrive by the clock it is only a cap, so its default there is out of their way."""
    if given := load.agents or load.users:
        return given
    if is_steady(workload) or workload.arrival_s(0) is None:
        return DEFAULT_AGENTS
    return min(workload.count or AGENTS_FOR_ARRIVALS, AGENTS_FOR_ARRIVALS)
