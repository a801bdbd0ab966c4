"""The formats by their --trace-format names: how each is told, and its reader."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from loadgen.core.shape import TaskShape
from loadgen.workload.traces.calls import Call
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.readers import (
    aiperf,
    atif,
    block_hashes,
    claude_code,
    codex,
    conversations,
    gemini_cli,
    langfuse,
    litellm,
    lmcache,
    opencode,
    openhands,
    otel,
    pi,
    qwen_code,
    request_log,
    swe_agent,
    tables,
    workload_lines,
)
from loadgen.workload.traces.records import Record

CallReader = Callable[[Iterable[Record], Notes], Iterable[Call]]
Telling = Callable[[dict[str, Any]], bool]


class Batches(NamedTuple):
    """Calls in groups, of which none continues another's tasks. Only one group is in memory at a time."""

    read: Callable[[Iterable[Record], Notes], Iterable[Iterable[Call]]]
    keeps_arrivals: bool = False


class Arrivals(NamedTuple):
    """Calls without text, more than memory holds, roughly in the order of their arrival."""

    read: CallReader


class Shapes(NamedTuple):
    """Tasks that need no joining, up to a limit."""

    read: Callable[[Iterable[Record], int | None, Notes], Iterable[TaskShape]]


class Format(NamedTuple):
    tells: Telling  # whether a record is one of its own
    reader: Batches | Arrivals | Shapes
    family: str | None = None  # of its tasks; by default the format's name
    whole_records: bool = True  # none is a part of a longer story, so an equal one in another file is a copy


def _by_record(read: CallReader) -> Batches:
    return Batches(lambda records, notes: (read([record], notes) for record in records))


def _as_a_whole(read: CallReader, *, keeps_arrivals: bool = False) -> Batches:
    return Batches(lambda records, notes: [read(records, notes)], keeps_arrivals)


def _has(*keys: str) -> Telling:
    return lambda fields: all(key in fields for key in keys)


# The first that tells a record is taken, so each stands before those that are less particular.
FORMATS = {
    "qwen-code": Format(qwen_code.tells, _as_a_whole(qwen_code.read), whole_records=False),
    "gemini-cli": Format(gemini_cli.tells, _as_a_whole(gemini_cli.read), whole_records=False),
    "opencode": Format(opencode.tells, _as_a_whole(opencode.read), whole_records=False),
    "pi": Format(pi.tells, _as_a_whole(pi.read), whole_records=False),
    "claude-code": Format(claude_code.tells, _as_a_whole(claude_code.read), whole_records=False),
    "codex": Format(codex.tells, _as_a_whole(codex.read), whole_records=False),
    "litellm-spend": Format(litellm.tells_spend, _as_a_whole(litellm.read)),
    "litellm-standard": Format(litellm.tells_standard, _as_a_whole(litellm.read)),
    "openhands": Format(openhands.tells_completion, _as_a_whole(openhands.read_completions)),
    "mini-swe-agent": Format(swe_agent.tells_mini, _by_record(swe_agent.read_mini)),
    "swe-agent": Format(swe_agent.tells, _by_record(swe_agent.read)),
    "atif": Format(atif.tells, _as_a_whole(atif.read)),
    "lmcache": Format(lmcache.tells, _as_a_whole(lmcache.read)),
    "langfuse": Format(langfuse.tells, _as_a_whole(langfuse.read)),
    "aiperf": Format(aiperf.tells, _as_a_whole(aiperf.read, keeps_arrivals=True), whole_records=False),
    "requests": Format(lambda fields: bool(request_log.request_in(fields)), _as_a_whole(request_log.read)),
    "conversations": Format(_has("messages"), _by_record(conversations.read)),
    "tau-bench": Format(_has("traj"), _by_record(conversations.read_tau_bench)),
    "mlperf": Format(_has("conversation_id", "role"), _as_a_whole(conversations.read_mlperf), whole_records=False),
    "bailian": Format(_has("parent_chat_id", "hash_ids"), _as_a_whole(block_hashes.read_bailian, keeps_arrivals=True)),
    "mooncake": Format(_has("input_length", "output_length"), Shapes(block_hashes.read_mooncake)),
    "kv-cache-tester": Format(_has("requests"), Batches(block_hashes.read_kv_cache_tester), "agent"),
    "workload": Format(_has("family", "steps"), Shapes(workload_lines.read), whole_records=False),
    "otlp": Format(otel.tells, _as_a_whole(otel.read)),
    "openhands-events": Format(openhands.tells_events, Batches(openhands.read_events), whole_records=False),
    "sharegpt": Format(conversations.tells_sharegpt, _by_record(conversations.read_sharegpt)),
    "message-list": Format(conversations.tells_list, Batches(conversations.read_lists), whole_records=False),
    "azure": Format(_has("ContextTokens", "GeneratedTokens"), Arrivals(tables.read_azure)),
    "burstgpt": Format(_has("Request tokens", "Response tokens"), Arrivals(tables.read_burstgpt)),
}


def format_of(fields: dict[str, Any]) -> str | None:
    return next((name for name, known in FORMATS.items() if known.tells(fields)), None)
