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


def with_previous(steps: Iterable[StepRecord]) -> Iterator[tuple[StepRecord, StepRecord]]:
    """Each answered step but a conversation's first, with the step before it."""
    answered = {step.place: step for step in steps if not step.failed}
    for step in answered.values():
        if previous := answered.get((step.task, step.subagent, step.step - 1)):
            yield step, previous


def reuse_of(step: StepRecord, previous: StepRecord, block_size: int) -> StepReuse | None:
    """None where the step had nothing to reuse, or its counts are unknown."""
    if previous.prompt_tokens is None or (cached := step.credible_cached_tokens) is None:
        return None
    reusable = reusable_tokens(previous.prompt_tokens, block_size, step.shared_tokens)
    return StepReuse(step, reusable, min(cached, reusable), bucket(cached, reusable, block_size)) if reusable else None


def reuse_by_step(steps: Iterable[StepRecord], block_size: int | None) -> list[StepReuse]:
    """`block_size` is the unit in which the server matches: see `match_unit`."""
    if not block_size:
        return []
    return [reuse for step, previous in with_previous(steps) if (reuse := reuse_of(step, previous, block_size))]


def rewritten_fraction(steps: Iterable[StepRecord]) -> float | None:
    """The share of the steps' history that the workload itself cut or changed, so that no cache could serve it."""
    history = rewritten = 0
    for step, previous in with_previous(steps):
        if previous.role == "compaction":  # the server's context is to blame for that
            continue
        # What a shorter prompt no longer holds is not computed again, so it is no loss.
        tokens = min(previous.prompt_tokens or 0, step.prompt_tokens or 0)
        history += tokens
        rewritten += 0 if step.shared_tokens is None else max(0, tokens - step.shared_tokens)
    return rewritten / history if history else None


def only_block_missed(steps: Sequence[StepReuse], block_size: int | None) -> float | None:
    """These steps count as `none`, but are one block short too: speculation's dropped block explains them."""
    missed = sum(step.bucket == "none" and step.reusable_tokens == block_size for step in steps)
    return missed / len(steps) if steps else None


def reuse_shares(steps: Iterable[StepReuse]) -> Reuse | None:
    counts = Counter[str](step.bucket for step in steps)
    total = counts.total()
    return Reuse(*(counts[name] / total for name in Reuse.__struct_fields__)) if total else None
