"""A workload as if its prompts had only grown."""

from collections.abc import Sequence

from msgspec.structs import replace

from loadgen.core.shape import Segment, StepShape, first_tokens, shared_tokens
from loadgen.workload.traces.misses.breaks import PASSING_TOKENS


def mended_steps(steps: Sequence[StepShape]) -> tuple[StepShape, ...]:
    """For a saved workload, which no longer says why a prompt changed: as if each had kept the one before it."""
    mended: list[StepShape] = []
    for previous, step in zip((None, *steps), steps, strict=False):
        prompt, tokens = step.prompt, step.prompt_tokens
        if previous:
            shared = shared_tokens((*previous.prompt, previous.output), prompt)
            kept = min(previous.prompt_tokens, tokens - 1)
            if kept - shared > PASSING_TOKENS or mended[-1].prompt != previous.prompt:
                start = first_tokens((*mended[-1].prompt, previous.output), max(kept, shared))
                prompt = first_tokens((*start, Segment(f"{step.output.id}:mended", tokens)), tokens)
        mended.append(replace(step, prompt=prompt, subagents=tuple(map(mended_steps, step.subagents))))
    return tuple(mended)
