"""What to tell a user to change, in the flags of the server that they run."""

import re
from typing import NamedTuple

from loadgen.core.records import ServerInfo
from loadgen.core.vllm.tool_parsers import tool_parser
from loadgen.core.warnings import Caveat, Kind

NO_USAGE_CURE = (
    'Have the agent send `"stream_options": {"include_usage": true}`, or start vLLM with --enable-force-include-usage.'
)


class Cures(NamedTuple):
    cached_count: str
    longer_context: str
    tool_calling: str
    prefix_caching: str
    metrics: str


_VLLM = Cures(
    cached_count="Start vLLM with --enable-prompt-tokens-details",
    longer_context="Raise vLLM's --max-model-len",
    tool_calling="Start vLLM with --enable-auto-tool-choice and the model's --tool-call-parser",
    prefix_caching="Start vLLM with --enable-prefix-caching",
    metrics="Give --metrics-url, and start vLLM without --disable-log-stats",
)
_SGLANG = Cures(
    cached_count="Start SGLang with --enable-cache-report",
    longer_context="Raise SGLang's --context-length",
    tool_calling="Start SGLang with the model's --tool-call-parser",
    prefix_caching="Start SGLang without --disable-radix-cache",
    metrics="loadgen does not read SGLang's metrics. To see reuse, give its --page-size as --block-size",
)
_OTHER = Cures(
    cached_count="Have the server report usage.prompt_tokens_details.cached_tokens",
    longer_context="Give the server a longer context",
    tool_calling="Turn on the server's tool calling",
    prefix_caching="Turn on the server's prefix cache",
    metrics="loadgen reads only vLLM's metrics. To see reuse, give --block-size",
)


def cures_for(server: ServerInfo) -> Cures:
    """Whatever is not known to be another server may be a gateway before vLLM."""
    others = {"sglang": _SGLANG, "llamacpp": _OTHER, "library": _OTHER, "tensorrt_llm": _OTHER}  # "library" is Ollama
    return others.get(server.owned_by or "", _VLLM)


def no_cached_count(server: ServerInfo) -> Caveat:
    return Caveat(
        Kind.UNKNOWN_FIGURE,
        "The server does not report cached tokens, so reuse is unknown.",
        f"{cures_for(server).cached_count}.",
    )


def tool_parser_cure(server: ServerInfo, form: str | None) -> str:
    """For a server that does not parse calls of this form."""
    parser, scripted = tool_parser(server.model or "", form), "or use --scripted, which needs no parser."
    if cures_for(server) is not _VLLM:
        return f"{cures_for(server).tool_calling}, {scripted}"
    if not parser:
        return f"Start vLLM with the --tool-call-parser that the model's card names, {scripted}"
    if re.search(rf"tool.call.parser[ =]{parser}( |$)", " ".join(server.args or ())):
        return (
            f"--tool-call-parser {parser} should suit these calls, so check the --chat-template and the "
            f"--reasoning-parser, {scripted}"
        )
    return f"Start vLLM with --enable-auto-tool-choice --tool-call-parser {parser}, {scripted}"
