"""A log of chat-completion requests, each bare or beside its response: a step a record."""

from collections.abc import Iterable
from datetime import UTC, datetime
from statistics import median_low
from typing import Any

from msgspec import Struct

from loadgen.core.errors import InputError
from loadgen.workload.traces.chat_format import RecordedMessage, turn_of
from loadgen.workload.traces.conversations import Chat
from loadgen.workload.traces.joining import Joiner, LoggedStep
from loadgen.workload.traces.notes import Notes
from loadgen.workload.traces.records import Record, Time, Tokens, parsed
from loadgen.workload.traces.transcripts import TextStep, TextTask, Transcripts

USUAL_OUTPUT_TOKENS = 200
NEWEST_FIRST = 3  # falls for each rise: a log that is written as replies end has some of both
LEAST_EPOCH_MS = 1e11  # the year 1973 in milliseconds, and 5138 in seconds

_WHOLE_GAP = (
    "Steps after a request without `latency_s` {} wait for the whole gap between timestamps, which holds the original "
    "server's time too. --time-scale shortens it."
)


class _LoggedUsage(Struct):
    completion_tokens: Tokens | None = None


class _LoggedChoice(Struct):
    message: RecordedMessage | None = None


class _Response(Struct):
    choices: list[_LoggedChoice] | None = None
    usage: _LoggedUsage | None = None
    error: Any = None
    status_code: int | None = None
    body: "_Response | None" = None  # as OpenAI's batch files have it


class _Entry(_Response):
    response: _Response | str | list[Any] | None = None
    timestamp: Time | str | None = None
    latency_s: Time | None = None

    def parts(self) -> list[_Response]:
        """Wherever a logger may have put the usage, the reply or the error."""
        response = self.response if isinstance(self.response, _Response) else None
        return [part for part in (self, response, response and response.body) if part]


class _Order:
    """How often a timestamp is above the one before, and how often below."""

    def __init__(self) -> None:
        self.rises = self.falls = 0
        self.first_fall: str | None = None
        self._latest_s: float | None = None

    def add(self, sent_s: float | None, record: Record) -> None:
        if sent_s is not None and self._latest_s is not None:
            self.rises += sent_s > self._latest_s
            if sent_s < self._latest_s:
                self.falls += 1
                self.first_fall = self.first_fall or record.where
        self._latest_s = sent_s


_LOGGED = frozenset(_Entry.__struct_fields__)


def request_in(fields: dict[str, Any]) -> dict[str, Any] | None:
    holders = (fields, _unquoted(fields.get("request")), _unquoted(fields.get("body")))
    return next((holder for holder in holders if isinstance(holder, dict) and "messages" in holder), None)


def read(records: Iterable[Record], limit: int | None, transcripts: Transcripts) -> list[TextTask]:
    """The whole log is read whatever the limit, since its last line may continue its first task."""
    joiner, order, notes = Joiner(transcripts), _Order(), transcripts.notes
    for record in records:
        if (request := request_in(record.fields)) is None or not (chat := record.read(Chat, request)).messages:
            notes.add("Records without `messages` {} are no chat requests, and were skipped.", record.where)
            continue
        entry = record.read(_Entry, {key: _unquoted(value) for key, value in record.fields.items() if key in _LOGGED})
        if any(part.error or (part.status_code or 0) >= 400 for part in entry.parts()):
            notes.add("Requests that were logged as failed {} were skipped.", record.where)
        else:
            order.add(_add(chat, entry, record, joiner, transcripts).sent_s, record)
    if order.first_fall and order.falls > NEWEST_FIRST * order.rises and joiner.has_task_from_midway:
        raise InputError(f"{order.first_fall}: the log runs from new to old. Sort it by `timestamp`, the oldest first.")
    tasks = joiner.finish()
    known = [step.output_tokens for task in tasks for step in task if step.output_tokens is not None]
    usual = median_low(known or [USUAL_OUTPUT_TOKENS])
    return [_text_task(task, usual, notes) for task in tasks[:limit]]


def _unquoted(value: object) -> object:
    """Proxies log a body as the text that they saw."""
    return (parsed(value) or value) if isinstance(value, str) and value.lstrip().startswith("{") else value


def _add(chat: Chat, entry: _Entry, record: Record, joiner: Joiner, transcripts: Transcripts) -> LoggedStep:
    turns = [turn_of(message, record) for message in chat.messages]
    choices = (choice for part in entry.parts() for choice in part.choices or ())
    reply = next((turn_of(choice.message, record) for choice in choices if choice.message), None)
    if reply is None and len(turns) > 1 and turns[-1].role == "assistant":
        reply = turns.pop()
    output_tokens = next((part.usage.completion_tokens for part in entry.parts() if part.usage), None)
    if output_tokens is None and reply:
        output_tokens = transcripts.reply_tokens(reply)
    step = joiner.add(chat.tools or chat.functions, turns, record)
    step.output_tokens, step.sent_s, step.latency_s = output_tokens, _seconds(entry.timestamp, record), entry.latency_s
    return step


def _seconds(timestamp: float | str | None, record: Record) -> float | None:
    if isinstance(timestamp, str):
        try:
            moment = datetime.fromisoformat(timestamp)
        except ValueError as error:
            raise record.fault(
                "`timestamp` must be a number of seconds, or a time like 2026-01-31T12:00:00.5Z."
            ) from error
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    while timestamp and timestamp >= LEAST_EPOCH_MS:
        timestamp /= 1000
    return timestamp


def _text_task(steps: list[LoggedStep], usual_output: int, notes: Notes) -> TextTask:
    task = []
    for index, step in enumerate(steps):
        if step.output_tokens is None:
            notes.add(
                f"Replies that the log does not show {{}}, such as each task's last, are assumed to have "
                f"{usual_output:,} tokens. Log each `response` to have them counted."
            )
        output_tokens = usual_output if step.output_tokens is None else step.output_tokens
        task.append(TextStep(step.history, output_tokens, _delay_s(steps[index - 1], step, notes) if index else 0.0))
    return task


def _delay_s(previous: LoggedStep, step: LoggedStep, notes: Notes) -> float:
    if previous.sent_s is None or step.sent_s is None:
        notes.add("Steps without a `timestamp` {} follow the one before at once. --tool-delay adds a wait.")
        return 0.0
    if previous.latency_s is None:
        notes.add(_WHOLE_GAP)
    return round(max(0.0, step.sent_s - previous.sent_s - (previous.latency_s or 0)), 6)
