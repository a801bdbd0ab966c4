"""From a file or a folder to its tasks, whatever the format."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, pairwise
from math import inf
from pathlib import Path
from sys import intern
from typing import NamedTuple

from msgspec.structs import replace

from loadgen.core.errors import InputError
from loadgen.core.records import FITTED
from loadgen.core.run_folder import OPEN_TASKS, read_info, read_run
from loadgen.core.shape import TaskShape, conversations
from loadgen.core.warnings import Caveat
from loadgen.workload.conversation import TextSample, TextStep
from loadgen.workload.load import Load
from loadgen.workload.replay import Provenance
from loadgen.workload.tokens import token_counter
from loadgen.workload.traces.calls import Call
from loadgen.workload.traces.formats import FORMATS, Arrivals, Batches, Shapes, open_log
from loadgen.workload.traces.misses.breaks import mended_steps
from loadgen.workload.traces.misses.causes import causes_named
from loadgen.workload.traces.misses.diagnosis import MISSES_FILE, Diagnosis, MissTally
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.records import Record
from loadgen.workload.traces.tasks.digests import Digester
from loadgen.workload.traces.tasks.traffic import MOST_OPEN_ARRIVALS, Traffic, arriving_tasks
from loadgen.workload.traces.tasks.whole_log import Dialogue, LogTasks

SESSIONS = "sessions"  # the --trace-format of a workload.jsonl that is to be measured in a window
USUAL_BLOCK_SIZE = 16
EXCERPT_BYTES = 2**25  # of distinct messages, from the start of a log
SAMPLED_STEPS = 2000
MOST_REUSED_REPLIES = 0.1  # of the prompt tokens, for a replay as text
LEAST_WARNED_SHARE = 0.01

_ESTIMATED = (
    "The trace's token counts are estimated from its text. Forced reply lengths and simulations rest on them; a real "
    "server's own counts do not. Give the model's --tokenizer."
)

_FITTED = "These sessions are fitted to a server's metrics, and not recorded. `loadgen capture` records the real ones."

MODELS_NAMED = 5


class Trace:
    """The first `load.limit` tasks, read as they are asked for. All else is complete once they are used up."""

    def __init__(self, path: Path, load: Load, *, keep_text: bool = False, block_size: int | None = None) -> None:
        self.notes = Notes()
        self._captured = read_run(path) if any((path / name).is_file() for name in (MISSES_FILE, OPEN_TASKS)) else None
        name = "workload" if load.trace_format == SESSIONS else load.trace_format
        if self._captured:
            self.format, self._records = "workload", iter(list[Record]())
            block_size = block_size or self._captured.info.server.block_size
        else:
            self.format, self._records = open_log(path, name, self.notes)
        self.tally = MissTally(block_size or USUAL_BLOCK_SIZE)
        self._path, self._load = path, load
        self._models = Models(load.trace_model)
        self.mend = causes_named(load.mend)
        counter = token_counter(load.tokenizer)
        self._sampled: list[list[TextStep]] = []
        self.text = TextSample(self._sampled, counter.split)
        digester = Digester(counter, self.notes, text_bytes=inf if keep_text else EXCERPT_BYTES)
        self.joined = LogTasks(FORMATS[self.format].family or self.format, digester, self.tally, self.notes, self.mend)

    @property
    def is_fitted(self) -> bool:
        return (self._path / "run.json").is_file() and read_info(self._path).workload == FITTED

    @property
    def counts_recorded(self) -> bool:
        if self._captured:
            return all(step.failed or step.prompt_tokens is not None for step in self._captured.steps)
        return self.joined.steps_with_usage == self.joined.steps

    @property
    def provenance(self) -> Provenance:
        from_a_window = (self._path / "run.json").is_file() and read_info(self._path).window
        if from_a_window or self._load.trace_format == SESSIONS:
            return "steady"
        return "capture" if self._captured else "stored" if self.format == "workload" else "log"

    def diagnosis(self) -> Diagnosis:
        """A captured run has stored its own."""
        return Diagnosis.saved_in(self._path) or self.tally.diagnosis()

    def tasks(self) -> Iterator[tuple[TaskShape, Dialogue | None]]:
        """Each with its calls, where the format has them."""
        tasks = self._tasks()
        if (first := next(tasks, None)) is None:
            self._models.conclude(self.notes)
            raise InputError(" ".join((f"{self._path} holds no tasks.", *self.notes.warnings())))
        yield from chain([first], tasks)
        for doubt in self.tally.doubts():
            self.notes.add(doubt)
        self._models.conclude(self.notes)
        self.notes.add(_FITTED, times=self.is_fitted)
        self.notes.add(_ESTIMATED, times=not (self.counts_recorded or self._load.tokenizer or self._captured))

    def replayed(self) -> Iterator[tuple[TaskShape, Dialogue | None]]:
        """For a run, a simulation or a plan, which need a sample of the text, and must say where it loses reuse."""
        room = SAMPLED_STEPS
        for shape, dialogue in self.tasks():
            if dialogue and room > 0:
                self._sampled.append(list(islice(dialogue.text_steps(), room)))
                room -= len(dialogue.calls)
            yield shape, dialogue
        self._note_misses()

    @property
    def shapes(self) -> Iterator[TaskShape]:
        return (shape for shape, _ in self.replayed())

    def _note_misses(self) -> None:
        misses = self.diagnosis().misses
        if mended := [miss.cause for miss in misses if miss.cause in self.mend]:
            self.notes.add(f"The trace is replayed as if {' and '.join(mended)} were mended, with the same lengths.")
        elif self.mend and self.format == "workload":
            self.notes.add("The workload is replayed as if each prompt kept the one before it, with the same lengths.")
        elif self.mend:
            self.notes.add("--mend changes nothing: the trace loses no reuse in that way.")
        left = (miss for miss in misses if miss.cause not in self.mend and miss.share >= LEAST_WARNED_SHARE)
        if miss := next(left, None):
            self.notes.add(f"In this trace {miss.sentence(excerpts=False)} `loadgen inspect` shows more.")

    def _tasks(self) -> Iterator[tuple[TaskShape, Dialogue | None]]:
        reader, limit = FORMATS[self.format].reader, self._load.limit
        match reader:
            case Shapes():
                if self.mend and self.mend != causes_named("all"):
                    raise InputError(f"{self._path} has no text to tell one cause from another. Give --mend all.")
                shapes = (
                    self._captured.workload[:limit] if self._captured else reader.read(self._records, limit, self.notes)
                )
                return ((replace(s, steps=mended_steps(s.steps)) if self.mend else s, None) for s in shapes)
            case Batches():
                batches = map(self._models.chosen, reader.read(self._records, self.notes))
                return islice(
                    (task for calls in batches for task in self.joined.of(calls, reader.keeps_arrivals)), limit
                )
            case Arrivals():
                traffic = Traffic(self.format, self.tally, self.notes, self.mend, MOST_OPEN_ARRIVALS)
                calls = self._models.chosen(reader.read(self._records, self.notes))
                return ((shape, None) for shape in arriving_tasks(calls, traffic, limit, self.notes))


class ShapeTrace(NamedTuple):
    tasks: list[TaskShape]
    warnings: list[Caveat]
    text: TextSample
    provenance: Provenance


class TextTrace(NamedTuple):
    tasks: list[tuple[TaskShape, Dialogue]]
    warnings: list[Caveat]
    text: TextSample


def read_trace(path: Path, load: Load) -> ShapeTrace | TextTrace:
    """The tasks to be sent: as text where the log has it all, and otherwise as tokens of the recorded lengths."""
    trace = Trace(path, load, keep_text=True)
    tasks = sorted(trace.replayed(), key=lambda task: task[0].task)
    with_text = [(shape, dialogue) for shape, dialogue in tasks if dialogue and dialogue.has_text]
    whole = len(with_text) == len(tasks) and not trace.mend
    if whole and (load.natural or not (_text_falls_short(with_text) or _reuses_replies(with_text))):
        return TextTrace(with_text, trace.notes.warnings(), trace.text)
    if load.natural:
        why = "--mend replays none" if trace.mend else f"{path} does not hold every request's"
        raise InputError(f"--natural needs text for the model to answer, and {why}. Leave it out.")
    return ShapeTrace([shape for shape, _ in tasks], trace.notes.warnings(), trace.text, trace.provenance)


def _text_falls_short(tasks: Sequence[tuple[TaskShape, Dialogue]]) -> bool:
    last = [dialogue.calls[-1] for _, dialogue in tasks]
    return 2 * sum(call.prompt_tokens for call in last if call.lacks_text) > sum(call.prompt_tokens for call in last)


def _reuses_replies(tasks: Sequence[tuple[TaskShape, Dialogue]]) -> bool:
    """Text brings back the logged reply, which this server never wrote, and so has to compute. Tokens bring its own."""
    pairs = (pair for shape, _ in tasks for steps in conversations(shape.steps) for pair in pairwise(steps))
    reused = sum(before.output.tokens for before, step in pairs if before.output.id in dict(step.prompt))
    return reused > MOST_REUSED_REPLIES * sum(step.prompt_tokens for shape, _ in tasks for step in shape.all_steps)


class Models:
    def __init__(self, wanted: str | None) -> None:
        self._wanted = wanted and _plain(wanted)
        self._calls = Counter[str]()

    def chosen(self, calls: Iterable[Call]) -> Iterator[Call]:
        for call in calls:
            if call.model:
                call.model = _plain(call.model)
                self._calls[call.model] += not call.failed
            if self._wanted in (None, call.model):
                yield call

    def conclude(self, notes: Notes) -> None:
        """Once the calls are read."""
        calls = +self._calls
        named = ", ".join(f"{name} ({count:,})" for name, count in calls.most_common(MODELS_NAMED))
        named = "".join(filter(str.isprintable, named)) or "none that it names"
        if self._wanted and self._wanted not in calls:
            raise InputError(f"--trace-model: the log has no call to {self._wanted}. Its calls go to {named}.")
        if len(calls) > 1 and not self._wanted:
            notes.add(
                f"The log holds calls to {len(calls):,} models, and the figures are for one server that takes them "
                f"all. Most go to {named}. --trace-model chooses one."
            )


def _plain(name: str) -> str:
    """Gateways put the provider before a name in some records and not in others."""
    return intern(name.rpartition("/")[2][:80])
