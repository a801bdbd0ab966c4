"""What an agent does when its session outgrows the server's context.

It has the model summarise the history, and goes on from its opening, that summary and its latest steps. The call takes
time, and all that follows the opening is computed anew. The sizes are assumed, after Codex and opencode.
"""

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from loadgen.core.shape import (
    Origin,
    Segment,
    StepShape,
    TaskShape,
    conversations,
    first_tokens,
    tokens_after,
    tokens_in,
)

THRESHOLD = 0.9  # of the context
SUMMARY_TOKENS = 2000
SUMMARY_SHARE = 0.1  # of the room after the opening, where that is less
RECENT_TOKENS = 15_000
RECENT_SHARE = 0.25
INSTRUCTION_TOKENS = 100
USUAL_OPENING = 24_000  # a far longer first prompt holds a history already
USUAL_CONTEXTS = (2**15, 2**16, 2**17, 2**18, 2**19)


def compacted(shape: TaskShape, context: int | None) -> TaskShape:
    """The task as it is, if it fits, or if no summary could make it fit."""
    if context is None or shape.longest_context <= context:
        return shape
    short = replace(shape, steps=_compacted_steps(shape.steps, context))
    return short if short.longest_context <= context else shape


class ContextCost(Struct, kw_only=True):
    """What a context of this length would do to a workload."""

    context: int
    tasks: int = 0  # that outgrow it
    too_long: int = 0  # of those: no summary makes them fit
    compactions: int = 0
    prompt_tokens: int = 0  # computed again after those
    output_tokens: int = 0  # of the summaries


class ContextCosts:
    def __init__(self) -> None:
        self._costs = [ContextCost(context=context) for context in USUAL_CONTEXTS]

    def add(self, shape: TaskShape) -> None:
        talks = [_sizes(steps) for steps in conversations(shape.steps)]
        longest = max(prompt + output for sizes in talks for prompt, output in sizes)
        for cost in takewhile(lambda cost: cost.context < longest, self._costs):
            cost.tasks += 1
            plans = [_summaries(sizes, cost.context) for sizes in talks]
            if not all(plans):
                cost.too_long += 1
                continue
            for summary in (each for plan in plans for each in set(plan or ()) if each and each.step):
                cost.compactions += 1
                cost.prompt_tokens += INSTRUCTION_TOKENS + summary.tokens + summary.recent
                cost.output_tokens += summary.tokens

    def shorter(self) -> list[ContextCost]:
        """The usual contexts that some task outgrows, the longest first."""
        return [cost for cost in reversed(self._costs) if cost.tasks]


class _Summary(NamedTuple):
    step: int  # the first that holds it
    opening: int  # the tokens before it
    tokens: int
    recent: int  # the tokens after it, at that step
    reaches: int  # the place in the logged prompts up to which it stands for the history

    def prompt_tokens(self, logged: int) -> int:
        return self.opening + self.tokens + logged - self.reaches


def _sizes(steps: Sequence[StepShape]) -> list[tuple[int, int]]:
    return [(step.prompt_tokens, max(1, step.output.tokens)) for step in steps]


def _summaries(sizes: Sequence[tuple[int, int]], context: int) -> list[_Summary | None] | None:
    """For each of a conversation's steps, the summary that it holds. None where it cannot be made to fit."""
    if all(prompt + output <= context for prompt, output in sizes):
        return [None] * len(sizes)
    limit, first = int(THRESHOLD * context), sizes[0][0]
    opening = first if first <= max(limit // 2, USUAL_OPENING) else USUAL_OPENING
    tokens = min(SUMMARY_TOKENS, int(SUMMARY_SHARE * (limit - opening)))
    most_recent = min(RECENT_TOKENS, int(RECENT_SHARE * (limit - opening)))
    if len(sizes) == 1 or tokens < INSTRUCTION_TOKENS:
        return None
    summary, plan = None, list[_Summary | None]()
    for index, (logged, output) in enumerate(sizes):
        if summary and logged < summary.reaches:  # the logged agent cut its history itself
            summary = None
        if (summary.prompt_tokens(logged) if summary else logged) + output > limit and logged > opening + tokens:
            recent = max(0, min(most_recent, limit - opening - tokens - output, logged - opening))
            summary = _Summary(index, opening, tokens, recent, logged - recent)
        if (summary.prompt_tokens(logged) if summary else logged) + output > context:
            return None
        plan.append(summary)
    return plan


def _compacted_steps(steps: Sequence[StepShape], context: int) -> tuple[StepShape, ...]:
    sent: list[StepShape] = []
    for index, summary in enumerate(_summaries(_sizes(steps), context) or [None] * len(steps)):
        logged = steps[index]
        subagents = tuple(_compacted_steps(own, context) for own in logged.subagents)
        step = replace(logged, subagents=subagents, origin=Origin(index))
        if summary:
            text = Segment(f"{steps[summary.step].output.id}:summary", summary.tokens)
            if sent and summary.step == index:
                prompt = (*sent[-1].prompt, Segment(f"{text.id}:ask", INSTRUCTION_TOKENS))
                output = Segment(f"{text.id}:out", min(text.tokens, context - tokens_in(prompt)))
                sent.append(replace(step, prompt=prompt, output=output, role="compaction", origin=sent[-1].origin))
                step = replace(step, delay_s=0.0, subagents=())
            prompt = (*first_tokens(step.prompt, summary.opening), text, *tokens_after(step.prompt, summary.reaches))
            step = replace(step, prompt=prompt, origin=Origin(index, summary.step, summary.tokens, summary.reaches))
        sent.append(step)
    return tuple(sent)
