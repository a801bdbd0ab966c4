"""A recording's stored format: written as it goes, and read back however it ended."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from msgspec import Meta, Struct

from loadgen.core.errors import InputError
from loadgen.core.files import RecordFiles, decode_json, numbered_lines, pretty_json, read_stored, write_atomically
from loadgen.core.records import Count, Positive, ServerInfo, Status
from loadgen.core.warnings import Caveat

T = TypeVar("T")

FORMAT = 1
NAN = "nan"  # the `kind` of a failure that the server's own numbers caused

Material = Literal["prompts", "conversations", "long_replies"]


class Token(Struct, array_like=True):
    """A generated token. `top` names its rivals by id, or by text where the server will not give ids."""

    id: int | None
    text: str | None
    logprob: float | None = None
    top: list[tuple[int | str, float]] = []


class Failure(Struct):
    kind: str
    message: str


class RecordedReply(Struct, kw_only=True, omit_defaults=True):
    part: str
    probe: Count
    prompt: str  # its end, to show beside an example
    answer: str | None = None  # the right one, where it is known
    step: Count = 0
    text: str = ""
    finish_reason: str | None = None
    prompt_tokens: Count | None = None
    prompt_checksum: int | None = None  # of its token ids, as the chat template laid it out
    cached_tokens: Count | None = None
    output_tokens: Count | None = None
    failure: Failure | None = None
    tokens: list[Token] = []


class Score(Struct, kw_only=True, omit_defaults=True):
    """The mean negative log-likelihood of the fixed text's first `length` tokens."""

    length: Positive
    nll: Annotated[float, Meta(ge=0)] | None = None
    failure: Failure | None = None


class Part(Struct, kw_only=True):
    """One condition: what was to be sent, and what the server was seen to do meanwhile."""

    name: str
    material: Material
    probes: Positive
    concurrency: Positive
    background: Count = 0
    background_finished: Count = 0
    background_failed: Count = 0
    most_running: Count | None = None
    draft_tokens: Count | None = None
    accepted_tokens: Count | None = None
    cache_hit_tokens: Count | None = None

    @property
    def alone(self) -> bool:
        return self.concurrency == 1 and not self.background

    @property
    def title(self) -> str:
        if self.material == "long_replies":
            return f"long replies, {self.concurrency} at once"
        return f"{self.material} {'alone' if self.alone else 'under load'}"


class RecordingInfo(Struct, kw_only=True):
    format: int = FORMAT
    status: Status = "running"
    stop_reason: str | None = None
    started_at: str
    server: ServerInfo
    seed: int
    limit: Positive
    digest: str  # of everything that is asked: recordings match only if theirs are equal
    parts: list[Part]
    warnings: list[Caveat] = []
    id: str | None = None  # random, so that a copy of the folder is known as one


@dataclass(frozen=True)
class Recording:
    folder: Path
    info: RecordingInfo
    replies: dict[tuple[str, int], RecordedReply]
    scores: dict[int, Score]

    def replies_in(self, part: Part) -> list[RecordedReply]:
        return [reply for reply in self.replies.values() if reply.part == part.name]


class RecordingWriter(RecordFiles):
    def __init__(self, folder: Path, info: RecordingInfo) -> None:
        super().__init__(folder, {RecordedReply: "replies.jsonl", Score: "scores.jsonl"})
        self._info = info
        self.save_info()

    def save_info(self) -> None:
        write_atomically(self.folder / "recording.json", pretty_json(self._info))

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self.save_info()


def read_recording(folder: Path) -> Recording:
    path = folder / "recording.json"
    if not path.is_file():
        raise InputError(f"{folder} has no recording.json. Give a folder that `loadgen lossless record` made.")
    info = read_stored(path, RecordingInfo, FORMAT, "the recording.json of a lossless recording")
    replies = {(reply.part, reply.probe): reply for reply in _lines(folder / "replies.jsonl", RecordedReply, info)}
    scores = {score.length: score for score in _lines(folder / "scores.jsonl", Score, info)}
    return Recording(folder, info, replies, scores)


def _lines(path: Path, kind: type[T], info: RecordingInfo) -> Iterator[T]:
    """A recorder that was killed may have left half a line."""
    for number, line in numbered_lines(path):
        if line.endswith("\n") or info.status == "finished":
            yield decode_json(line, kind, f"{path}, line {number}")
