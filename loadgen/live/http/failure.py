"""Why a request failed, by kind."""

import json
import re
from typing import Any

from loadgen.core.records import TOO_LONG
from loadgen.workload.apis.replies import ReplyReader

RATE_LIMITED = "rate_limited"
CONNECTION = "connection"
TIMEOUT = "timeout"
CUT_STREAM = "cut_stream"
STREAM_ERROR = "stream_error"
BAD_STREAM = "bad_stream"

MAX_MESSAGE_CHARS = 4000

_OVERFLOW = re.compile(
    r"maximum (context|model) length|context[ _](length[ _]exceeded|window|size)|longer than the (model's )?context",
    re.IGNORECASE,
)


class RequestFailure(Exception):
    def __init__(self, kind: str, message: str, status: int | None = None, retry_after_s: float | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.message = message
        self.status = status
        self.retry_after_s = retry_after_s


class UntrustedCertificate(RequestFailure):
    pass


def http_failure(status: int, body: str, retry_after: str = "") -> RequestFailure:
    try:
        message = _message_of(json.loads(body))
    except (ValueError, RecursionError):
        message = body
    kind = {401: "refused", 403: "refused", 429: RATE_LIMITED}.get(status, f"http_{status // 100}xx")
    if kind != RATE_LIMITED and _OVERFLOW.search(body):
        kind = TOO_LONG
    retry_after_s = float(retry_after) if retry_after.isdecimal() else None
    return RequestFailure(kind, f"HTTP {status}: {one_line(message)}", status, retry_after_s)


def reply_failure(reader: ReplyReader[Any]) -> RequestFailure | None:
    """Of a reply that has ended, and whose status was 200."""
    if reader.error:
        message = one_line(_message_of(reader.error))
        return RequestFailure(TOO_LONG if _OVERFLOW.search(message) else STREAM_ERROR, message)
    if reader.finish_reason is None:
        return RequestFailure(CUT_STREAM, "The stream ended without a finish reason.")
    if reader.finish_reason in ("abort", "error"):
        return RequestFailure(STREAM_ERROR, f"The server ended the reply with {reader.finish_reason}.")
    return None


def _message_of(error: object) -> str:
    while isinstance(error, dict) and (inner := error.get("error") or error.get("message") or error.get("detail")):
        error = inner
    return str(error)


def one_line(text: str) -> str:
    printable = "".join(char if char.isprintable() else " " for char in text[:MAX_MESSAGE_CHARS])
    return " ".join(printable.split())
