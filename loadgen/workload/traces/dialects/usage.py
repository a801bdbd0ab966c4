"""A reply's token counts, under the names of any API."""

from msgspec import Struct

from loadgen.workload.traces.calls import CallUsage
from loadgen.workload.traces.records import Record, Tokens


class _Details(Struct):
    cached_tokens: Tokens | None = None


class _Counts(Struct):
    prompt_tokens: Tokens | None = None
    completion_tokens: Tokens | None = None
    prompt_tokens_details: _Details | None = None
    prompt_cache_hit_tokens: Tokens | None = None  # DeepSeek
    input_tokens: Tokens | None = None
    output_tokens: Tokens | None = None
    input_tokens_details: _Details | None = None
    cached_tokens: Tokens | None = None
    cached_input_tokens: Tokens | None = None  # Codex
    cache_read_input_tokens: Tokens | None = None
    cache_creation_input_tokens: Tokens | None = None


def usage_of(usage: object, record: Record) -> CallUsage:
    """Only Anthropic's `input_tokens` leaves out what was read from the cache or written to it."""
    counts = record.read(_Counts, usage or {})
    details = counts.prompt_tokens_details or counts.input_tokens_details or _Details()
    prompt_tokens = counts.prompt_tokens or counts.input_tokens or 0
    if not (counts.prompt_tokens or counts.input_tokens_details):
        prompt_tokens += (counts.cache_read_input_tokens or 0) + (counts.cache_creation_input_tokens or 0)
    cached = (
        details.cached_tokens,
        counts.cache_read_input_tokens,
        counts.cached_input_tokens,
        counts.cached_tokens,
        counts.prompt_cache_hit_tokens,
    )
    output_tokens = counts.output_tokens if counts.completion_tokens is None else counts.completion_tokens
    if not prompt_tokens:  # loggers write zeros where a stream brought no usage
        return CallUsage(None, output_tokens or None)
    return CallUsage(prompt_tokens, output_tokens, max((n for n in cached if n is not None), default=None))
