"""What an agent needs from any workload: the next request, given the last reply."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

from msgspec import Struct
from msgspec.structs import replace

from loadgen.core.records import Transcript
from loadgen.core.shape import Role, StepShape, StepSize, TaskShape
from loadgen.core.warnings import Caveat
from loadgen.workload.messages import Message, ToolCall
from loadgen.workload.tokens import split_estimated

ShapeOf = Callable[[Sequence[StepSize]], TaskShape]


class TextStep(NamedTuple):
    """Each part is the JSON of a message or of the list of tools. Steps share their parts, so these cost little."""

    prompt: Sequence[bytes]
    reply: bytes
    output_tokens: int | None = None  # as a server counted them, with any reasoning that the log left out


class TextSample(NamedTuple):
    """A workload's first conversations as text, for the drafters that copy from it."""

    conversations: Sequence[Sequence[TextStep]] = ()
    split: Callable[[str], Sequence[object]] = split_estimated  # a text into its tokens
    is_scripted: bool = False  # its replies then repeat from task to task far more than a model's do


class Subagent(NamedTuple):
    number: int  # its place among the task's conversations, depth first, where the task's own is 0
    conversation: "Conversation"


class ReplyLimit(NamedTuple):
    tokens: int
    stated: bool  # by the logged request. Otherwise it only leaves room for replies as long as the log's


class Logged(NamedTuple):
    api: str  # through which the log's agent called its model
    prompt: bytes  # as JSON in that API's own fields, as far as the log has them and they are to stay


class Request(Struct, kw_only=True):
    """Either chat messages or raw token ids."""

    messages: Sequence[Message] = ()
    tools: Sequence[Message] = ()
    token_ids: Sequence[int] = ()
    logged: Logged | None = None
    forced_tokens: int | None = None  # None: the model stops when it likes
    limit: ReplyLimit | None = None  # of a reply that is not forced
    delay_s: float = 0.0
    shared_tokens: int | None = None  # with the previous prompt, where this one does not extend it
    role: Role | None = None
    cache_salt: str | None = None  # the workload's own, which is joined to the run's
    subagents: Sequence[Subagent] = ()  # they run side by side, and this request waits for them all, then for `delay_s`


class Reply(Struct, kw_only=True):
    text: str = ""
    reasoning: dict[str, str] = {}  # under the key that the server used, which is where it must be sent back
    calls: list[ToolCall] = []
    token_ids: list[int] = []
    finish_reason: str | None = None
    chunks: int = 0
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None


class Ending(Struct):
    reason: str | None = None
    solved: bool | None = None
    failure: str | None = None
    call_form: str | None = None
    transcript: Callable[[], Transcript | None] | None = None  # slow; gives None once enough are kept


class Conversation(Protocol):
    """One task under way, or one of its sub-agents."""

    @property
    def family(self) -> str | int: ...

    def begin(self) -> Request: ...

    def advance(self, reply: Reply) -> Request | Ending: ...

    def bad_calls(self, reply: Reply) -> int:
        """How many of the reply's tool calls cannot be run."""

    def shape(self, measured: Sequence[StepSize]) -> TaskShape:
        """Its own steps without their text, given the sizes that the server reported. The agent adds sub-agents."""


class Workload(Protocol):
    """Numbered tasks. Any process that builds the workload from the same `Load` gets the same task for a number."""

    @property
    def kind(self) -> str: ...

    @property
    def count(self) -> int | None:
        """None where only the duration ends the run."""

    @property
    def may_block(self) -> bool:
        """Whether opening or advancing a task takes long enough to be kept off the event loop."""

    @property
    def warnings(self) -> Sequence[Caveat]:
        """What was estimated, assumed or skipped to make these tasks. It belongs in the summary of any run on them."""

    def arrival_s(self, number: int) -> float | None:
        """When the task is due, by --rate or by the trace. None: as soon as an agent is free."""

    def open(self, number: int) -> Conversation: ...

    def shape(self, number: int) -> TaskShape:
        """The task's sizes before any server has seen it; for text they are estimates."""

    def text_sample(self) -> TextSample:
        """It is empty where the workload has no replies in text."""


class Script:
    """A conversation whose requests are fixed, whatever the model replies."""

    def __init__(self, requests: Sequence[Request], shape_of: ShapeOf, family: str | int) -> None:
        self._requests = iter(requests)
        self._shape_of = shape_of
        self.family = family

    def begin(self) -> Request:
        return next(self._requests)

    def advance(self, reply: Reply) -> Request | Ending:
        return next(self._requests, Ending())

    def bad_calls(self, reply: Reply) -> int:
        return 0

    def shape(self, measured: Sequence[StepSize]) -> TaskShape:
        return self._shape_of(measured)


def with_subagents(shape: TaskShape, subagents: Iterable[tuple[tuple[StepShape, ...], ...]]) -> TaskShape:
    """The shape, with each step waiting for its own of `subagents`."""
    steps = (replace(step, subagents=own) for step, own in zip(shape.steps, subagents, strict=True))
    return replace(shape, steps=tuple(steps))
