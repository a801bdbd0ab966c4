"""A workload without its text: which tokens each request holds, and which of them other requests hold too."""

from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Literal, NamedTuple

from msgspec import Struct


class Segment(NamedTuple):
    """The first `tokens` tokens of the text called `id`. Texts with different ids differ from their first token."""

    id: str
    tokens: int


Prompt = tuple[Segment, ...]
_tokens = itemgetter(1)


def tokens_in(prompt: Iterable[Segment]) -> int:
    return sum(map(_tokens, prompt))


Role = Literal["warm_up", "compaction"]  # of a request that is none of the task's own steps


class Origin(NamedTuple):
    """How a request comes from a logged one, for a replay of its text."""

    step: int
    summary_step: int | None = None  # the logged step before which its history was last summarised
    summary_tokens: int = 0
    dropped_tokens: int = 0  # the logged prompt goes on from here
    tag: str = ""  # makes its text differ from that of the session's other turns


class StepShape(Struct, frozen=True):
    """One request. The model's reply enters a later prompt only if that prompt names the `output` segment."""

    prompt: Prompt
    output: Segment
    delay_s: float = 0.0  # between the previous reply, or the last sub-agent's, and this request
    # Conversations that the previous step started. They run side by side, and this request waits for them all.
    subagents: tuple[tuple["StepShape", ...], ...] = ()
    max_tokens: int | None = None  # the limit that its client sent. vLLM needs room for it beside the prompt
    role: Role | None = None
    origin: Origin | None = None  # not saved

    @property
    def prompt_tokens(self) -> int:
        return tokens_in(self.prompt)

    @property
    def context(self) -> int:
        """What the server must hold. It cannot say nothing."""
        return tokens_in(self.prompt) + max(1, self.output.tokens)


class TaskShape(Struct, frozen=True):
    task: int
    family: str | int
    steps: tuple[StepShape, ...]
    arrival_s: float | None = None  # None: the task starts when an agent is free
    recorded_waits: bool = False  # saved from a log, with pauses that --max-wait cuts

    @property
    def all_steps(self) -> list[StepShape]:
        """With those of its sub-agents."""
        return [step for steps in conversations(self.steps) for step in steps]

    @property
    def longest_context(self) -> int:
        return max(step.context for step in self.all_steps)


def conversations(steps: Sequence[StepShape]) -> Iterator[Sequence[StepShape]]:
    """A task's own steps, then each sub-agent's, depth first. A place in this order is a record's `subagent`."""
    yield steps
    for step in steps:
        for subagent in step.subagents:
            yield from conversations(subagent)


class StepSize(NamedTuple):
    prompt_tokens: int
    output_tokens: int
    delay_s: float = 0.0


def shared_tokens(first: Prompt, second: Prompt) -> int:
    """How many tokens two prompts have in common from their start."""
    shared = 0
    for ours, theirs in zip(first, second, strict=False):
        if ours.id == theirs.id:
            shared += min(ours.tokens, theirs.tokens)
        if ours != theirs:
            break
    return shared


def first_tokens(prompt: Prompt, count: int) -> Prompt:
    kept = []
    for segment in prompt:
        if count <= 0:
            break
        kept.append(segment if segment.tokens <= count else Segment(segment.id, count))
        count -= segment.tokens
    return tuple(kept)


def tokens_after(prompt: Prompt, count: int) -> Prompt:
    """The rest of a segment is a text of its own."""
    for place, (name, tokens) in enumerate(prompt):
        if count < tokens:
            return (Segment(f"{name}@{count}", tokens - count), *prompt[place + 1 :]) if count else prompt[place:]
        count -= tokens
    return ()


def growing_task(
    task: int,
    family: str | int,
    prefix_tokens: int,
    sizes: Iterable[StepSize],
    *,
    scripted: bool = False,
    arrival_s: float | None = None,
) -> TaskShape:
    """A conversation that starts with its family's prefix and only appends.

    In a scripted task the next prompt holds the script's reply, not the model's. So does any prompt that grew by less
    than the reply, as when reasoning is dropped. A prompt that shrank is taken to keep only the family's prefix.
    """
    prefix: Prompt = (Segment(f"family:{family}", prefix_tokens),) if prefix_tokens else ()
    steps: list[StepShape] = []
    before = 0
    for index, (tokens, output_tokens, delay_s) in enumerate(sizes):
        if steps and tokens >= before:
            known, output = steps[-1].prompt, steps[-1].output
            if not scripted and 0 < output.tokens <= tokens - before:
                known, before = (*known, output), before + output.tokens
        else:
            known, before = first_tokens(prefix, tokens), min(prefix_tokens, tokens)
        prompt = (*known, Segment(f"{task}.{index}", tokens - before)) if tokens > before else known
        steps.append(StepShape(prompt, Segment(f"{task}.{index}:out", output_tokens), delay_s))
        before = tokens
    return TaskShape(task, family, tuple(steps), arrival_s)
