"""What an agent does when its session outgrows the server's context.

It has the model summarise the history, and goes on from its opening, that summary and its latest steps. The call takes
time, and all that follows the opening is computed anew. The sizes are assumed, after Codex and opencode.
"""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from loadgen.core.shape import Origin, Prompt, Segment, StepShape, TaskShape, first_tokens, tokens_after

THRESHOLD = 0.9  # of the context
SUMMARY_TOKENS = 2000
SUMMARY_SHARE = 0.1  # of the room after the opening, where that is less
RECENT_TOKENS = 15_000
RECENT_SHARE = 0.25
INSTRUCTION_TOKENS = 100
USUAL_OPENING = 24_000  # a far longer first prompt holds a history already


def compacted(shape: TaskShape, context: int | None) -> TaskShape:
    """The task as it is, if it fits, or if no summary could make it fit."""
    if context is None or shape.longest_context <= context:
        return shape
    short = replace(shape, steps=_compacted_steps(shape.steps, context))
    return short if short.longest_context <= context else shape


def _compacted_steps(steps: Sequence[StepShape], context: int) -> tuple[StepShape, ...]:
    steps = [replace(s, subagents=tuple(_compacted_steps(own, context) for own in s.subagents)) for s in steps]
    if len(steps) == 1 or all(step.context <= context for step in steps):
        return tuple(steps)
    return _Compactor(steps, context).steps()


class _Summary(NamedTuple):
    text: Segment
    step: int  # the first that holds it
    reaches: int  # the place in the logged prompts up to which it stands for the history


class _Compactor:
    def __init__(self, logged: Sequence[StepShape], context: int) -> None:
        self._logged = logged
        self._limit = int(THRESHOLD * context)
        first = logged[0].prompt_tokens
        self._opening = first if first <= max(self._limit // 2, USUAL_OPENING) else USUAL_OPENING
        room = self._limit - self._opening
        self._summary_tokens = min(SUMMARY_TOKENS, int(SUMMARY_SHARE * room))
        self._recent_tokens = min(RECENT_TOKENS, int(RECENT_SHARE * room))

    def steps(self) -> tuple[StepShape, ...]:
        if self._summary_tokens < INSTRUCTION_TOKENS:
            return tuple(self._logged)
        sent: list[StepShape] = []
        summary = None
        for index, logged in enumerate(self._logged):
            if summary and logged.prompt_tokens < summary.reaches:  # the logged agent cut its history itself
                summary = None
            step = self._under(summary, index)
            if step.context > self._limit and logged.prompt_tokens > self._opening + self._summary_tokens:
                summary = self._summary_before(index)
                step = self._under(summary, index)
                if sent:
                    sent.append(self._call(sent[-1], summary, step))
                    step = replace(step, delay_s=0.0, subagents=())
            sent.append(step)
        return tuple(sent)

    def _under(self, summary: _Summary | None, index: int) -> StepShape:
        step = self._logged[index]
        if summary is None:
            return replace(step, origin=Origin(index))
        prompt: Prompt = (
            *first_tokens(step.prompt, self._opening),
            summary.text,
            *tokens_after(step.prompt, summary.reaches),
        )
        origin = Origin(index, summary.step, summary.text.tokens, summary.reaches)
        return replace(step, prompt=prompt, origin=origin)

    def _summary_before(self, index: int) -> _Summary:
        """A long reply leaves less room for the latest steps."""
        step = self._logged[index]
        room = self._limit - self._opening - self._summary_tokens - step.output.tokens
        reaches = max(self._opening, step.prompt_tokens - max(0, min(self._recent_tokens, room)))
        return _Summary(Segment(f"{step.output.id}:summary", self._summary_tokens), index, reaches)

    def _call(self, previous: StepShape, summary: _Summary, step: StepShape) -> StepShape:
        prompt = (*previous.prompt, Segment(f"{summary.text.id}:ask", INSTRUCTION_TOKENS))
        tokens = min(summary.text.tokens, int(self._limit / THRESHOLD) - previous.prompt_tokens - INSTRUCTION_TOKENS)
        output = Segment(f"{summary.text.id}:out", max(1, tokens))
        return replace(step, prompt=prompt, output=output, role="compaction", origin=previous.origin)
