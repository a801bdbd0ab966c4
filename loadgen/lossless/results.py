"""What `record` and `compare` return, which is also their JSON, and what one recording shows by itself."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from statistics import fmean
from typing import Literal

from msgspec import Struct

from loadgen.core.records import Status
from loadgen.core.result import Result
from loadgen.core.warnings import Caveat, Kind
from loadgen.lossless.recording import NAN, Part, RecordedReply, Recording, Score

Verdict = Literal["equivalent", "not_equivalent", "inconclusive"]
FindingKind = Literal["repeated_token", "skipped_token", "logprob_swing", "degenerate", "accuracy", "prompt_logprobs"]

LONGEST_PATTERN_CHARS = 120
SHORTEST_LOOP_CHARS = 24
LOOP_REPEATS = 4
GARBAGE_CHARS = 4

_RUN_OF_TOKEN_ZERO = "!" * 8  # the best of logits that are all NaN, in most vocabularies
_THOUSANDS_SEPARATOR = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")


def loops(reply: RecordedReply) -> bool:
    """Whether the reply was still repeating a short pattern when it was cut off."""
    text = _generated(reply)
    for period in range(1, LONGEST_PATTERN_CHARS + 1) if ran_out(reply) else ():
        span = max(SHORTEST_LOOP_CHARS, LOOP_REPEATS * period)
        if len(text) >= span and text[-span:-period] == text[period - span :]:
            return True
    return False


class PartFigures(Struct, kw_only=True):
    """How one server behaved under one condition."""

    name: str
    title: str
    replies: int
    failed: int
    accuracy: float | None
    mean_output_tokens: float | None
    finish_reasons: dict[str, int]
    loops: int
    garbage: int
    most_running: int | None
    acceptance_rate: float | None


class LosslessRecording(Result, kw_only=True):
    folder: str
    status: Status
    model: str | None
    version: str | None
    parts: list[PartFigures]
    scores: list[Score]
    warnings: list[Caveat]


class Example(Struct, kw_only=True):
    """Two replies side by side: the end of what they share, then how each goes on."""

    condition: str
    prompt: str
    shared: str = ""
    baseline: str
    candidate: str
    swing: float | None = None
    swing_is_bound: bool = False  # the true swing is at least this


class Finding(Struct, kw_only=True):
    kind: FindingKind
    condition: str
    count: int
    summary: str
    way_out: str | None = None
    p_value: float | None = None
    examples: list[Example]


class PartComparison(Struct, kw_only=True):
    name: str
    title: str
    compared: int
    identical: int
    near_ties: int
    undecided: int
    faults: int
    largest_swing: float | None
    baseline: PartFigures
    candidate: PartFigures


class ScoreComparison(Struct, kw_only=True):
    length: int
    baseline: float | None
    candidate: float | None


class LosslessComparison(Result, kw_only=True):
    verdict: Verdict
    sentence: str
    findings: list[Finding] = []
    doubts: list[str] = []  # each one rules out `equivalent`
    exercised: list[str] = []
    not_exercised: list[str] = []
    swing_limit: float | None = None
    floor_swing: float | None = None
    parts: list[PartComparison] = []
    scores: list[ScoreComparison] = []
    warnings: list[Caveat] = []


def overview(recording: Recording) -> LosslessRecording:
    info = recording.info
    return LosslessRecording(
        folder=str(recording.folder),
        status=info.status,
        model=info.server.model,
        version=info.server.version,
        parts=[part_figures(recording, part) for part in info.parts],
        scores=list(recording.scores.values()),
        warnings=list(recording_warnings(recording)),
    )


def part_figures(recording: Recording, part: Part) -> PartFigures:
    sent = recording.replies_in(part)
    replies = [reply for reply in sent if not reply.failure]
    graded = [is_right(reply) for reply in replies if reply.answer]
    lengths = [reply.output_tokens for reply in replies if reply.output_tokens]
    drafted, accepted = part.draft_tokens, part.accepted_tokens
    return PartFigures(
        name=part.name,
        title=part.title,
        replies=len(replies),
        failed=len(sent) - len(replies),
        accuracy=fmean(graded) if graded else None,
        mean_output_tokens=fmean(lengths) if lengths else None,
        finish_reasons=dict(Counter(reply.finish_reason or "unknown" for reply in replies)),
        loops=sum(map(loops, replies)),
        garbage=sum(map(is_garbage, replies)),
        most_running=part.most_running,
        acceptance_rate=accepted / drafted if drafted and accepted is not None else None,
    )


def recording_warnings(recording: Recording) -> Iterator[Caveat]:
    info = recording.info
    yield from info.warnings
    if info.status != "finished":
        yield Caveat(Kind.PARTIAL, f"The recording is partial. {info.stop_reason or 'It was stopped before its end.'}")
    failures = [reply.failure for reply in recording.replies.values() if reply.failure]
    for kind, count in Counter(failure.kind for failure in failures).items():
        first = next(failure.message for failure in failures if failure.kind == kind)
        yield Caveat(Kind.FAILED_TASKS, f"{count:,} of {len(recording.replies):,} requests failed like this: {first}")
    unscored = {length: score.failure for length, score in recording.scores.items() if score.failure}
    if nans := [str(length) for length, failure in unscored.items() if failure.kind == NAN]:
        yield Caveat(Kind.SERVER_FAULT, f"prompt_logprobs held NaN at {', '.join(nans)} tokens.")
    if others := [failure.message for failure in unscored.values() if failure.kind != NAN]:
        yield Caveat(
            Kind.UNKNOWN_FIGURE, f"{len(others)} of {len(recording.scores)} prompt scores are missing: {others[0]}"
        )
    if any(part.alone and (part.most_running or 0) > 1 for part in info.parts):
        yield Caveat(
            Kind.OTHER_TRAFFIC,
            "Other clients were using the server, so the requests that were sent alone did not run alone.",
        )


def is_right(reply: RecordedReply) -> bool:
    """Whether the known answer stands in the reply, and not as part of a longer word or number."""
    answer, text = (_THOUSANDS_SEPARATOR.sub("", text).casefold() for text in (reply.answer or "", reply.text))
    return bool(re.search(rf"(?<!\w)(?<!\d\.){re.escape(answer)}(?!\w|\.\d*[1-9])", text))


def is_garbage(reply: RecordedReply) -> bool:
    broken = sum(char == "\ufffd" or (unicodedata.category(char) == "Cc" and not char.isspace()) for char in reply.text)
    return broken >= GARBAGE_CHARS or _RUN_OF_TOKEN_ZERO in _generated(reply)


def ran_out(reply: RecordedReply) -> bool:
    return reply.finish_reason in ("length", "repetition")


def _generated(reply: RecordedReply) -> str:
    """A parser may have kept reasoning or a tool call out of the text."""
    return reply.text or "".join(token.text or "" for token in reply.tokens)
