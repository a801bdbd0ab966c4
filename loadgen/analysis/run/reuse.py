"""The unit and size of a server's prefix cache, and how much of its own history each step found there."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from math import gcd, lcm
from typing import Literal, NamedTuple

from msgspec import Struct

from loadgen.core.records import Run, ServerInfo, StepRecord

Bucket = Literal["full", "one_block_short", "partial", "none"]
ODDS_AGAINST_CHANCE = 10_000
LARGEST_ATTENTION_BLOCK = 256  # only a model with recurrent state is given larger ones

# Their layers keep different amounts of the context, and no label of an older vLLM says so.
_MIXED_LAYERS = re.compile(
    r"gemma-?[2-9]|medgemma|gpt-?oss|llama-?4|ministral|command-?(a|r7b)|cohere|exaone-?4|olmo-?3|mimo-?v2|step-?3|"
    r"trinity|afmoe|next|qwen-?3[._-][5-9](?!\d*b)|[jmzb]amba|nemotron|falcon-?h|granite-?4|lfm|plamo|minimax|linear|"
    r"deepseek-?v(3\.2|4)|flash|whisper",
    re.IGNORECASE,
)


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


def label(server: ServerInfo, name: str) -> int | None:
    """A label of vllm:cache_config_info that holds a count. vLLM writes "None" where there is none."""
    text = server.cache_config.get(name, "")
    return int(text) or None if text.isdecimal() else None


def stated_match_unit(server: ServerInfo) -> int | None:
    """vLLM's `resolve_cache_hit_alignment_tokens`, from the labels.

    `block_size` is only the smallest group's block. A hit must end on a block of every group, except where recurrent
    states are kept and no window is: those models match in `--prefix-match-unit`.
    """
    if not server.block_size:
        return None
    if stated := label(server, "cache_hit_alignment_tokens"):
        return stated
    sizes = [server.block_size, label(server, "effective_attention_block_size") or server.block_size]
    if _caches_states(server):
        sizes.append(label(server, "mamba_block_size") or server.block_size)
        hashed = label(server, "prefix_match_unit") or gcd(*sizes)
        if hashed < sizes[-1] and not label(server, "sliding_window"):
            return hashed
    return lcm(*sizes)


def _caches_states(server: ServerInfo) -> bool:
    """Where there is no label for the mode, prefix caching alone selects the one that was called "align"."""
    labels = server.cache_config
    if "mamba_cache_mode" in labels:
        return labels["mamba_cache_mode"] == "align"
    return bool(label(server, "mamba_block_size")) and labels.get("enable_prefix_caching") == "True"


def match_unit(run: Run) -> int | None:
    """The tokens in which hits come. An older vLLM names only its smallest block, but its hits show a larger one."""
    server = run.info.server
    unit = stated_match_unit(server)
    if not unit or not server.cache_config or label(server, "effective_attention_block_size"):
        return unit
    common = gcd(*(step.credible_cached_tokens or 0 for step in run.steps))
    if label(server, "cache_hit_alignment_tokens") or common <= unit or common % unit:
        return unit
    # Hits that only the larger unit explains. By chance, one in `common / unit` would fall on it.
    telling = {
        step.cached_tokens
        for step, previous in with_previous(run.steps)
        if step.cached_tokens and (tokens := previous.prompt_tokens)
        if reusable_tokens(tokens, common) == step.cached_tokens < reusable_tokens(tokens, unit, step.shared_tokens)
    }
    return common if (common // unit) ** len(telling) >= ODDS_AGAINST_CHANCE else unit


def derived_kv_tokens(server: ServerInfo, weights: str | None) -> int | None:
    """For a vLLM that does not state it. Blocks times their size is the KV size only where all layers share a block."""
    labels, block_size = server.cache_config, server.block_size
    several_groups = (
        any(label(server, name) for name in ("sliding_window", "mamba_block_size", "mamba_page_size_padded"))
        or labels.get("mamba_cache_mode", "none") != "none"
        or labels.get("is_attention_free") == "True"
        or stated_match_unit(server) != block_size
        or _MIXED_LAYERS.search(f"{server.model} {weights}")
    )
    if several_groups or not server.blocks or not block_size or block_size > LARGEST_ATTENTION_BLOCK:
        return None
    tokens = server.blocks * block_size
    # vLLM starts only if the longest request fits, so with fewer a block holds more than it says.
    return tokens if tokens // server.engines >= (server.max_model_len or 0) else None
