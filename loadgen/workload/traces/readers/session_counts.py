"""The counts in agents' own files, which lack the system prompt and the tools, so that their text is of no use."""

from collections.abc import Collection, Iterator

from msgspec.structs import replace

from loadgen.workload.traces.calls import Call, CallUsage
from loadgen.workload.traces.notes import Notes

_NO_HITS = (
    "The log has 0 cached tokens throughout, which its agent also writes where the server reports none, so they are "
    "taken as not recorded. vLLM reports them with --enable-prompt-tokens-details."
)


def counted(prompt: int, output: int, reasoning: int, cached: int, total: int | None) -> CallUsage:
    """Whether `output` holds the reasoning differs by version and provider, and shows in the total."""
    if not prompt:
        return CallUsage()
    return CallUsage(prompt, output if total == prompt + output else output + reasoning, cached)


def with_known_hits(calls: Collection[Call], notes: Notes) -> Iterator[Call]:
    has_hits = any(call.usage.cached_tokens for call in calls)
    notes.add(_NO_HITS, times=not has_hits and sum(bool(call.usage.prompt_tokens) for call in calls) > 1)
    for call in calls:
        call.usage = call.usage if has_hits else replace(call.usage, cached_tokens=None)
        yield call
