"""One recording's figures."""

from collections import Counter
from statistics import fmean

from loadgen.core.warnings import Caveat, Kind
from loadgen.lossless.recording import NAN, Part, Recording
from loadgen.lossless.results import LosslessRecording, PartFigures
from loadgen.lossless.symptoms import is_garbage, is_right, loops


def overview(recording: Recording) -> LosslessRecording:
    info = recording.info
    return LosslessRecording(
        folder=str(recording.folder),
        status=info.status,
        model=info.server.model,
        version=info.server.version,
        parts=[part_figures(recording, part) for part in info.parts],
        scores=list(recording.scores.values()),
        warnings=recording_warnings(recording),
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


def recording_warnings(recording: Recording) -> list[Caveat]:
    info = recording.info
    warnings = list(info.warnings)
    if info.status != "finished":
        warnings.append(
            Caveat(Kind.PARTIAL, f"The recording is partial. {info.stop_reason or 'It was stopped before its end.'}")
        )
    failures = [reply.failure for reply in recording.replies.values() if reply.failure]
    for kind, count in Counter(failure.kind for failure in failures).items():
        first = next(failure for failure in failures if failure.kind == kind)
        warnings.append(
            Caveat(
                Kind.FAILED_TASKS, f"{count:,} of {len(recording.replies):,} requests failed like this: {first.message}"
            )
        )
    unscored = {length: score.failure for length, score in recording.scores.items() if score.failure}
    if nans := [str(length) for length, failure in unscored.items() if failure.kind == NAN]:
        warnings.append(Caveat(Kind.SERVER_FAULT, f"prompt_logprobs held NaN at {', '.join(nans)} tokens."))
    if others := [failure for failure in unscored.values() if failure.kind != NAN]:
        warnings.append(
            Caveat(
                Kind.UNKNOWN_FIGURE,
                f"{len(others)} of {len(recording.scores)} prompt scores are missing: {others[0].message}",
            )
        )
    if any(part.alone and (part.most_running or 0) > 1 for part in info.parts):
        warnings.append(
            Caveat(
                Kind.OTHER_TRAFFIC,
                "Other clients were using the server, so the requests that were sent alone did not run alone.",
            )
        )
    return warnings
