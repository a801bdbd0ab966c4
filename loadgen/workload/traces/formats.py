"""From a file or a folder to its format and its records. Formats go by their --trace-format names."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, chain, islice
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from loadgen.core.errors import InputError, suggest
from loadgen.core.files import open_text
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
    litellm,
    lmcache,
    opencode,
    openhands,
    pi,
    qwen_code,
    request_log,
    spans,
    swe_agent,
    tables,
    workload_lines,
)
from loadgen.workload.traces.readers.request_log import request_in
from loadgen.workload.traces.readers.tables import csv_rows, header_in, is_parquet, parquet_rows
from loadgen.workload.traces.records import Record, records_in

CallReader = Callable[[Iterable[Record], Notes], Iterable[Call]]
Telling = Callable[[dict[str, Any]], bool]

START_CHARS = 2**14
SAMPLE_RECORDS = 1000
SAMPLE_CHARS = 4 * 2**20
REMEMBERED_RECORDS = 500_000
FILES_NAMED = 3

_LOG_SUFFIX = re.compile(r"\.(jsonl|ndjson|json|traj|csv|tsv|parquet|log)(?![a-z])", re.IGNORECASE)
_NEVER_A_LOG = (".md", ".py", ".sh", ".yaml", ".yml", ".toml", ".lock", ".png", ".jpg", ".html")
_REQUEST_KEYS = {"model", "stream", "temperature", "max_tokens", "max_completion_tokens", "tool_choice", "timestamp"}
_IN_DOUBT = "Each record was read as a whole conversation, though {why}. If each is one request, give {flag}."
_NOT_READ = "Files of the folder that hold no calls in its format were skipped: {names}."
_NO_HITS = (
    "The log has 0 cached tokens throughout, which its agent also writes where the server reports none, so they are "
    "taken as not recorded. vLLM reports them with --enable-prompt-tokens-details."
)
_COPIES = "Records that an earlier file holds too {} were counted once."
_COLUMNS_NEEDED = (
    "Azure's are TIMESTAMP, ContextTokens and GeneratedTokens. "
    "BurstGPT's are Timestamp, Request tokens and Response tokens."
)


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


def _by_record(read: Callable[[Record, Notes], Iterable[Call]]) -> Batches:
    return Batches(lambda records, notes: (read(record, notes) for record in records))


def _as_a_whole(read: CallReader, *, keeps_arrivals: bool = False) -> Batches:
    return Batches(lambda records, notes: [read(records, notes)], keeps_arrivals)


def _agents_own(tells: Telling, read: CallReader) -> Format:
    """Such files lack the system prompt and the tools, so only their counts are used."""

    def with_known_hits(records: Iterable[Record], notes: Notes) -> list[Call]:
        calls = list(read(records, notes))
        if not any(call.usage.cached_tokens for call in calls):
            notes.add(_NO_HITS, times=sum(call.usage.cached_tokens == 0 for call in calls) > 1)
            for call in calls:
                call.usage = replace(call.usage, cached_tokens=None)
        return calls

    return Format(tells, _as_a_whole(with_known_hits), whole_records=False)


def _has(*keys: str) -> Telling:
    return lambda fields: all(key in fields for key in keys)


# The first that tells a record is taken, so each stands before those that are less particular.
FORMATS = {
    "qwen-code": _agents_own(qwen_code.tells, qwen_code.read),
    "gemini-cli": _agents_own(gemini_cli.tells, gemini_cli.read),
    "opencode": _agents_own(opencode.tells, opencode.read),
    "pi": _agents_own(pi.tells, pi.read),
    "claude-code": _agents_own(claude_code.tells, claude_code.read),
    "codex": _agents_own(codex.tells, codex.read),
    "litellm-spend": Format(litellm.tells_spend, _as_a_whole(litellm.read)),
    "litellm-standard": Format(litellm.tells_standard, _as_a_whole(litellm.read)),
    "openhands": Format(openhands.tells_completion, _as_a_whole(openhands.read_completions)),
    "mini-swe-agent": Format(swe_agent.tells_mini, _by_record(swe_agent.read_mini)),
    "swe-agent": Format(swe_agent.tells, _by_record(swe_agent.read)),
    "atif": Format(atif.tells, _as_a_whole(atif.read)),
    "lmcache": Format(lmcache.tells, _as_a_whole(lmcache.read)),
    "langfuse": Format(spans.tells_langfuse, _as_a_whole(spans.read_langfuse)),
    "aiperf": Format(aiperf.tells, _as_a_whole(aiperf.read, keeps_arrivals=True), whole_records=False),
    "requests": Format(lambda fields: bool(request_log.request_in(fields)), _as_a_whole(request_log.read)),
    "conversations": Format(_has("messages"), _by_record(conversations.read)),
    "tau-bench": Format(_has("traj"), _by_record(conversations.read_tau_bench)),
    "mlperf": Format(_has("conversation_id", "role"), _as_a_whole(conversations.read_mlperf), whole_records=False),
    "bailian": Format(_has("parent_chat_id", "hash_ids"), _as_a_whole(block_hashes.read_bailian, keeps_arrivals=True)),
    "mooncake": Format(_has("input_length", "output_length"), Shapes(block_hashes.read_mooncake)),
    "kv-cache-tester": Format(_has("requests"), Batches(block_hashes.read_kv_cache_tester), "agent"),
    "workload": Format(_has("family", "steps"), Shapes(workload_lines.read), whole_records=False),
    "otlp": Format(spans.tells_otlp, _as_a_whole(spans.read_otlp)),
    "openhands-events": Format(openhands.tells_events, Batches(openhands.read_events), whole_records=False),
    "sharegpt": Format(conversations.tells_sharegpt, _by_record(conversations.read_sharegpt)),
    "message-list": Format(conversations.tells_list, Batches(conversations.read_lists), whole_records=False),
    "usage": Format(request_log.has_counts, _as_a_whole(partial(request_log.read, bare_counts=True))),
    "azure": Format(_has("ContextTokens", "GeneratedTokens"), Arrivals(tables.read_azure)),
    "burstgpt": Format(_has("Request tokens", "Response tokens"), Arrivals(tables.read_burstgpt)),
}


def format_of(fields: dict[str, Any]) -> str | None:
    return next((name for name, known in FORMATS.items() if known.tells(fields)), None)


def open_log(path: Path, name: str | None, notes: Notes) -> tuple[str, Iterator[Record]]:
    """A run folder stands for its workload, and any other folder for the logs in it, at any depth."""
    if name is not None and name not in FORMATS:
        raise InputError(f"--trace-format {name} is unknown. {suggest(name, FORMATS)}")
    if (path / "run.json").exists():
        path /= "workload.jsonl"
    files = _logs_in(path, name, notes) if path.is_dir() else [path]
    each, told = list(map(_records_of, files)), name is None
    if name is None:
        sample = list(_sample(each[0]))
        name, each[0] = _format_of(sample, files[0]), chain(iter(sample), each[0])
    if name == "claude-code" and not path.is_dir():
        each += map(_records_of, sorted((path.with_suffix("") / "subagents").rglob("*.jsonl*")))
    records = _without_copies(each, notes) if FORMATS[name].whole_records and len(each) > 1 else chain(*each)
    if told and name == "requests":
        sample = list(_sample(records))
        return _chat_format(sample, notes), chain(iter(sample), records)
    return name, records


def _logs_in(folder: Path, wanted: str | None, notes: Notes) -> list[Path]:
    """Each file is told by its content. One that cannot be read stops the reading if it is named like the logs."""
    files = sorted(_files_in(folder), key=_oldest_first)
    by_format = defaultdict[str, list[Path]](list)
    broken: dict[Path, InputError] = {}
    empty = set()
    for file in files:
        try:
            sample = _sample(_records_of(file))
            if (first := next(sample, None)) is None:
                empty.add(file)
            elif name := _told(chain([first], sample), wanted):
                by_format[name].append(file)
        except InputError as error:
            broken[file] = error
    if len(by_format) > 1:
        by_format.pop("usage", None)
    if len(by_format) > 1:
        examples = " and ".join(f"{name} (such as {logs[0]})" for name, logs in by_format.items())
        raise InputError(
            f"{folder} holds logs in several formats, which may record the same calls: {examples}. "
            "Choose one with --trace-format."
        )
    named = [file for file in files if _suffix(file) and file not in empty]
    if not (logs := next(iter(by_format.values()), named)):
        raise InputError(f"{folder} holds no JSON, CSV or Parquet file with a record in it. Name the trace itself.")
    suffixes = set(map(_suffix, logs))
    others = sorted(file for file in set(files).difference(logs, empty) if file.suffix.lower() not in _NEVER_A_LOG)
    for file in others:
        if file in broken and _suffix(file) in suffixes - {""}:
            raise broken[file]
    names = [str(file.relative_to(folder)) for file in sorted(others, key=lambda file: not _suffix(file))]
    more = f" and {len(names) - FILES_NAMED:,} more" * (len(names) > FILES_NAMED)
    notes.add(_NOT_READ.format(names=", ".join(names[:FILES_NAMED]) + more), times=bool(names))
    return logs


def _files_in(folder: Path) -> Iterator[Path]:
    visible = (file for file in folder.rglob("*") if not any(p.startswith(".") for p in file.relative_to(folder).parts))
    return filter(Path.is_file, visible)


def _suffix(file: Path) -> str:
    """Whatever rotation and compression have added after it."""
    return suffix[1].lower() if (suffix := _LOG_SUFFIX.search(file.name)) else ""


def _oldest_first(file: Path) -> tuple[list[str], float]:
    """Numbers in names count up, but those of rotation count down: log.2.gz, log.1, log."""
    stem, *rest = _LOG_SUFFIX.split(file.name, maxsplit=1)
    added = "".join(re.findall(r"[0-9]", "".join(rest)))
    age = 0 if not added else -int(added) if len(added) < 4 else int(added)
    return [re.sub(r"[0-9]+", lambda n: n[0].zfill(20), part) for part in (*file.parent.parts, stem)], age or inf


def _told(records: Iterable[Record], wanted: str | None = None) -> str | None:
    """By the first record that tells. Bare counts tell least, since logs of any format may have them on the side."""
    if wanted:
        return wanted if any(FORMATS[wanted].tells(record.fields) for record in records) else None
    name = None
    for told in filter(None, (format_of(record.fields) for record in records)):
        if (name := told) != "usage":
            break
    return name


def _records_of(path: Path) -> Iterator[Record]:
    if is_parquet(path):
        yield from parquet_rows(path)
        return
    with open_text(path) as file:
        start = file.read(START_CHARS)
        is_json = start.lstrip()[:1] in ("{", "[")
        if not is_json and (header := header_in(start, lambda fields: bool(format_of(fields)))):
            yield from csv_rows(file, start, header, path)
        elif not is_json and _suffix(path) == "csv" and start.strip():
            raise InputError(f"{path}: no line at its top names the columns of a trace. {_COLUMNS_NEEDED}")
        else:
            for record in records_in(file, path, start):
                yield from _unwrapped(record) if "data" in record.fields else (record,)


def _unwrapped(record: Record) -> Iterable[Record]:
    """A page of an API's answer, as LiteLLM's and Langfuse's give it, holds its records under `data`."""
    if not isinstance(page := record.fields.get("data"), list) or format_of(record.fields):
        return [record]
    rows = record.read(list[dict[str, object]], page)
    return [
        Record(row, f"{record.where}, entry {place}", record.chars // len(rows)) for place, row in enumerate(rows, 1)
    ]


def _without_copies(files: Sequence[Iterator[Record]], notes: Notes) -> Iterator[Record]:
    """Exports overlap, and a log may lie beside its compressed copy."""
    holders: dict[int, int] = {}
    for number, records in enumerate(files):
        for record in records:
            if holders.setdefault(_content(record), number) == number:
                yield record
            else:
                notes.add(_COPIES, record.where)
            if len(holders) > REMEMBERED_RECORDS:
                holders = dict(islice(holders.items(), REMEMBERED_RECORDS // 2, None))


def _content(record: Record) -> int:
    try:
        return hash(msgspec.json.encode(record.fields, order="deterministic"))
    except UnicodeError:  # half an emoji
        return hash(repr(record.fields))


def _sample(records: Iterator[Record]) -> Iterator[Record]:
    chars = 0
    for count, record in enumerate(islice(records, SAMPLE_RECORDS), 1):
        yield record
        if (chars := chars + record.chars) > SAMPLE_CHARS and count > 1:
            break


def _format_of(sample: Sequence[Record], file: Path) -> str:
    if not sample:
        raise InputError(f"{file} holds no tasks: it is empty.")
    if name := _told(sample):
        has_sessions = name == "mooncake" and any(FORMATS["aiperf"].tells(record.fields) for record in sample)
        return "aiperf" if has_sessions else name
    raise sample[0].fault(
        "this is no trace that loadgen knows. A logged request or a conversation needs `messages`. "
        f"The formats are: {', '.join(sorted(FORMATS))}."
    )


def _chat_format(sample: Sequence[Record], notes: Notes) -> str:
    """Both kinds hold `messages`. A conversation mostly ends on a reply; a request does not, and is extended."""
    chats = [record.fields for record in sample if request_in(record.fields)]
    if any("messages" not in chat or isinstance(chat.get("response"), dict) for chat in chats):
        return "requests"
    histories = [chat["messages"] for chat in chats if isinstance(chat["messages"], list) and chat["messages"]]
    ending_on_reply = sum(_is_reply(messages[-1]) for messages in histories)
    with_past_replies = sum(any(map(_is_reply, messages[:-1])) for messages in histories)
    extending = _count_extending(histories)
    why = None
    if 2 * ending_on_reply >= len(histories):
        why = "most extend an earlier one" if 2 * extending > with_past_replies else None
    elif extending or any(_REQUEST_KEYS & chat.keys() for chat in chats) or not (with_past_replies or ending_on_reply):
        return "requests"
    elif not ending_on_reply:
        why = "none ends on a reply"
    if why:
        notes.add(_IN_DOUBT.format(why=why, flag="--trace-format requests"))
    return "conversations"


def _is_reply(message: object) -> bool:
    return isinstance(message, dict) and message.get("role") == "assistant"


def _count_extending(histories: Sequence[list[Any]]) -> int:
    seen: set[int] = set()
    extending = 0
    for messages in histories:
        *prefixes, whole = accumulate(messages, lambda before, message: hash((before, repr(message))), initial=0)
        extending += not seen.isdisjoint(prefixes)
        seen.add(whole)
    return extending
