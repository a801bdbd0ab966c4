"""What `record` and `compare` return. These are also their JSON."""

from typing import Literal

from msgspec import Struct

from loadgen.core.records import Status
from loadgen.core.result import Result
from loadgen.core.warnings import Caveat
from loadgen.lossless.recording import Score

Verdict = Literal["equivalent", "not_equivalent", "inconclusive"]
Kind = Literal["repeated_token", "skipped_token", "logprob_swing", "degenerate", "accuracy", "prompt_logprobs"]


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
    kind: Kind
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
