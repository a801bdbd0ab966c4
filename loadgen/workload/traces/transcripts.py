"""All the conversations of a trace as one tree of messages. What recurs is sized, and kept, once."""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from msgspec import Struct

from loadgen.core.shape import Prompt, Segment, StepShape, TaskShape
from loadgen.workload.messages import Message
from loadgen.workload.tokens import REPLY_HEADER, Piece, TokenCounter, message_pieces, tool_pieces
from loadgen.workload.traces.chat_format import Tools, Turn, tool_schemas
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.prefix_tree import Position, PrefixTree
from loadgen.workload.traces.records import Record

REMEMBERED_PIECES = 2**15
REMEMBERED_MESSAGES = 2**17

_NO_TOOLS = "Tasks that call tools but define none {} have shorter prompts than they had. Add `tools` to the records."


class History(Struct, eq=False, gc=False):
    """The tools and messages of a prompt: the last of them as JSON, after those of `parent`. The first is the tools."""

    parent: "History | None"
    place: Position
    json: bytes

    def read(self) -> tuple[list[Message], list[Message]]:
        """The tools, and the messages."""
        entries = []
        history: History | None = self
        while history:
            entries.append(history.json)
            history = history.parent
        tools, *messages = json.loads(b"[%b]" % b",".join(reversed(entries)))
        return tools, messages


class TextStep(Struct, gc=False):
    history: History
    output_tokens: int
    delay_s: float = 0.0


TextTask = Sequence[TextStep]


class Transcripts:
    def __init__(self, counter: TokenCounter, notes: Notes, *, keep_text: bool) -> None:
        self.notes = notes
        self._tokens_in = lru_cache(REMEMBERED_PIECES)(counter.piece)
        self._keep_text = keep_text
        self._tree = PrefixTree(notes)
        self._root = self._tree.new_root()
        self._histories: dict[int, History] = {}
        self._texts: dict[bytes, bytes] = {}

    def begin(self, tools: Tools, record: Record) -> History:
        schemas = tool_schemas(tools, record)
        key = hash(json.dumps(schemas))
        if key not in self._histories:
            self._histories[key] = History(None, self._follow(self._root, tool_pieces(schemas)), self._json(schemas))
        return self._histories[key]

    def add(self, history: History, turn: Turn, record: Record) -> History:
        key = hash((id(history), turn))
        if key not in self._histories:
            place = self._follow(history.place, message_pieces(turn.as_templated()))
            self._histories[key] = History(history, place, self._json(turn.as_sent()))
            for note in turn.notes():
                self.notes.add(note, record.where)
        return self._histories[key]

    def forget_old_messages(self) -> None:
        """For readers that never ask whether two histories are the same one. The tree still finds what they share."""
        if not self._keep_text and len(self._histories) > REMEMBERED_MESSAGES:
            self._histories.clear()

    def reply_tokens(self, turn: Turn) -> int:
        """What a model generates to say it: no header, and of the ending only the end-of-turn token."""
        _, *body, _ = message_pieces(turn.as_templated())
        return sum(map(self._tokens_in, body)) + 1

    def note_missing_tools(self, record: Record) -> None:
        self.notes.add(_NO_TOOLS, record.where)

    def shape(self, number: int, family: str, task: TextTask) -> TaskShape:
        """The next prompt holds the recorded reply, not the model's, so no prompt names an output."""
        steps = (
            StepShape(self._prompt(step.history), Segment(f"{number}.{index}:out", step.output_tokens), step.delay_s)
            for index, step in enumerate(task)
        )
        return TaskShape(number, family, tuple(steps))

    def _prompt(self, history: History) -> Prompt:
        return self._follow(history.place, [REPLY_HEADER]).prompt()

    def _follow(self, start: Position, pieces: Iterable[Piece]) -> Position:
        return self._tree.follow(start, pieces, self._tokens_in)

    def _json(self, value: object) -> bytes:
        if not self._keep_text:
            return b""
        text = json.dumps(value, ensure_ascii=False).encode(errors="replace")  # logs hold emoji that were cut in half
        return self._texts.setdefault(text, text)


class Dialogue:
    """One recorded conversation, read a message at a time. Each of the assistant's messages is a step."""

    def __init__(self, transcripts: Transcripts, tools: Tools, record: Record) -> None:
        self.steps: list[TextStep] = []
        self.delay_s = 0.0  # before the next step
        self._transcripts = transcripts
        transcripts.forget_old_messages()
        self._history = transcripts.begin(tools, record)
        self._may_lack_tools = not tools
        self._where = record.where

    def add(self, turn: Turn, record: Record) -> None:
        if turn.role == "assistant":
            if self._history.parent:
                delay_s = self.delay_s if self.steps else 0.0
                self.steps.append(TextStep(self._history, self._transcripts.reply_tokens(turn), delay_s))
            else:
                self._transcripts.notes.add("Replies with no message before them {} are not steps.", record.where)
            self.delay_s = 0.0
        if turn.calls and self._may_lack_tools:
            self._transcripts.note_missing_tools(record)
            self._may_lack_tools = False
        self._history = self._transcripts.add(self._history, turn, record)

    def as_task(self) -> Iterator[TextTask]:
        if self.steps:
            yield self.steps
        else:
            self._transcripts.notes.add("Conversations without a reply {} have no step, and were skipped.", self._where)
