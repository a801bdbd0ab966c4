"""How much of its own history each step found in the prefix cache."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from loadgen.core.records import StepRecord

Bucket = Literal["full", "one_block_short", "partial", "none"]


class Reuse(Struct, frozen=True):
    """Shares of the steps that had something to reuse."""

    full: float
    one_block_short: float
    partial: float
    none: float


class StepReuse(NamedTuple):
    step: StepRecord
    reusable_tokens: int
    reused_tokens: int
    bucket: Bucket


def reusable_tokens(previous_prompt_tokens: int, block_size: int, shared_tokens: int | None = None) -> int:
    """The best that a cache can promise: the whole blocks of the previous prompt, short of its last token."""
    known = previous_prompt_tokens - 1 if shared_tokens is None else min(shared_tokens, previous_prompt_tokens - 1)
    return max(0, known) // block_size * block_size


def bucket(cached_tokens: int, reusable: int, block_size: int) -> Bucket:
    if cached_tokens >= reusable:
        return "full"
    if cached_tokens == 0:
        return "none"
    return "one_block_short" if cached_tokens >= reusable - block_size else "partial"


def reuse_by_step(steps: Iterable[StepRecord], block_size: int) -> Iterator[StepReuse]:
    """Leaves out each task's first step, steps with nothing to reuse, and steps whose counts are unknown."""
    answered = {(step.task, step.step): step for step in steps if not step.failed}
    for step in answered.values():
        previous = answered.get((step.task, step.step - 1))
        if previous is None or previous.prompt_tokens is None or step.cached_tokens is None:
            continue
        if reusable := reusable_tokens(previous.prompt_tokens, block_size, step.shared_tokens):
            reused = min(step.cached_tokens, reusable)
            yield StepReuse(step, reusable, reused, bucket(step.cached_tokens, reusable, block_size))


def only_block_missed(steps: Sequence[StepReuse], block_size: int | None) -> float | None:
    """These steps count as `none`, but are one block short too: speculation's dropped block explains them."""
    missed = sum(step.bucket == "none" and step.reusable_tokens == block_size for step in steps)
    return missed / len(steps) if steps else None


def reuse_shares(steps: Iterable[StepReuse]) -> Reuse | None:
    counts = Counter[str](step.bucket for step in steps)
    total = counts.total()
    return Reuse(*(counts[name] / total for name in Reuse.__struct_fields__)) if total else None
