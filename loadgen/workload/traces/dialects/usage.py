"""A reply's token counts, under the names of any API or SDK."""

from loadgen.workload.apis.replies import Usage
from loadgen.workload.traces.calls import CallUsage
from loadgen.workload.traces.records import Record

_OTHER_NAMES = {  # Gemini's, Bedrock's, the AI SDK's and Ollama's
    "prompt_tokens": ("promptTokenCount", "prompt_token_count", "promptTokens", "prompt_eval_count"),
    "input_tokens": ("inputTokens",),
    "output_tokens": (
        "candidatesTokenCount",
        "candidates_token_count",
        "completionTokens",
        "outputTokens",
        "eval_count",
    ),
    "cached_tokens": ("cachedContentTokenCount", "cached_content_token_count", "cachedInputTokens"),
    "cache_read_input_tokens": ("cacheReadInputTokens",),
    "cache_creation_input_tokens": ("cacheWriteInputTokens",),
    "reasoning_tokens": ("thoughtsTokenCount", "thoughts_token_count", "reasoningTokens"),
    "total_tokens": ("totalTokenCount", "total_token_count", "totalTokens"),
}
_NAMES = {other: name for name, others in _OTHER_NAMES.items() for other in others}


def usage_of(usage: object, record: Record) -> CallUsage:
    if isinstance(usage, dict) and not _NAMES.keys().isdisjoint(usage):
        usage = {_NAMES.get(name, name): count for name, count in usage.items()}
    return CallUsage(*record.read(Usage, usage or {}).counts())
