"""From two recordings, and perhaps a noise floor, to a verdict."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from loadgen.lossless.check.evidence import Evidence
from loadgen.lossless.check.findings import answers_lost, reply_findings
from loadgen.lossless.check.pairs import FAULT_NATS, ReplyPair, against_floor, judged, largest_swing, pair_up
from loadgen.lossless.check.scores import score_differences, score_findings, score_rows
from loadgen.lossless.overview import part_figures, recording_warnings
from loadgen.lossless.recording import Part, Recording, read_recording
from loadgen.lossless.results import Finding, LosslessComparison, PartComparison, Verdict

NOISIEST_FLOOR_NATS = 3.0  # above this, noise would hide the faults that are looked for
NOISIEST_FLOOR_SCORE = 0.25


def compare_lossless(
    baseline: Path | str, candidate: Path | str, floor: Path | str | None = None
) -> LosslessComparison:
    """Say whether the candidate's answers are the baseline's. `floor` is a second recording of the baseline."""
    ours, theirs = read_recording(Path(baseline)), read_recording(Path(candidate))
    again = None if floor is None else read_recording(Path(floor))
    if mismatches := [text for other in (theirs, again) if other and (text := _mismatch(ours, other))]:
        return LosslessComparison(verdict="inconclusive", sentence=mismatches[0], doubts=mismatches)

    noise = pair_up(ours, again) if again else []
    pairs, swing_limit = against_floor(pair_up(ours, theirs), noise)
    findings = [*reply_findings(pairs, ours, theirs), *score_findings(ours, theirs, again)]
    if _other_model(ours, theirs) or any(pair.prompts_differ for pair in pairs):
        for finding in findings:
            finding.way_out = None  # the known cures are for speculation
    evidence = Evidence(ours, theirs, pairs)
    doubts, claims = [*evidence.doubts(), *_doubts_on_floor(ours, again, noise)], evidence.claims()
    verdict, sentence = _verdict(findings, doubts, pairs, speculated=evidence.speculation()[0])
    return LosslessComparison(
        verdict=verdict,
        sentence=sentence,
        findings=findings,
        doubts=doubts,
        exercised=[text for exercised, text in claims if exercised],
        not_exercised=[text for exercised, text in claims if not exercised],
        swing_limit=swing_limit,
        floor_swing=(largest_swing(noise) or 0.0) if noise else None,
        parts=[
            _compare_part(ours, theirs, both, pairs) for both in zip(ours.info.parts, theirs.info.parts, strict=False)
        ],
        scores=score_rows(ours, theirs),
        warnings=list(_warnings(ours, theirs, again, pairs)),
    )


def _mismatch(baseline: Recording, other: Recording) -> str | None:
    ours, theirs = baseline.info, other.info
    if ours.seed != theirs.seed:
        cause = f"seeds ({ours.seed} and {theirs.seed})"
    elif ours.limit != theirs.limit:
        cause = f"limits ({ours.limit} and {theirs.limit})"
    elif ours.digest != theirs.digest:
        cause = "prompts"
    else:
        return None
    return (
        f"{baseline.folder} and {other.folder} were recorded with different {cause}, so they cannot be compared: "
        "record both with the same flags and the same version of loadgen."
    )


def _doubts_on_floor(baseline: Recording, floor: Recording | None, noise: Sequence[ReplyPair]) -> Iterator[str]:
    if (swing := largest_swing(noise) or 0) > NOISIEST_FLOOR_NATS:
        yield f"The baseline disagrees with itself by up to {swing:.1f} nats, which is enough to hide a fault."
    if floor and max(score_differences(baseline, floor).values(), default=0) > NOISIEST_FLOOR_SCORE:
        yield "The baseline disagrees with itself on prompt scores, by enough to hide a fault."


def _verdict(
    findings: Sequence[Finding], doubts: Sequence[str], pairs: Sequence[ReplyPair], *, speculated: bool
) -> tuple[Verdict, str]:
    if findings:
        return (
            "not_equivalent",
            f"The candidate does not answer as the baseline does: {_lower_first(findings[0].summary)}",
        )
    if doubts:
        return "inconclusive", f"No fault was shown, but {_lower_first(doubts[0])}"
    seen = f"all {len(pairs):,} replies are identical"
    if near_ties := judged(pairs, "near_tie"):
        noise = "a near-tie" if (largest_swing(near_ties) or 0) <= FAULT_NATS else "the baseline's own noise"
        seen = f"{len(near_ties):,} of {len(pairs):,} replies differ, none by more than {noise}"
    caveat = "" if speculated else ", though it was not seen to speculate"
    return "equivalent", f"The candidate answers as the baseline does{caveat}: {seen}."


def _lower_first(sentence: str) -> str:
    return sentence[0].lower() + sentence[1:]


def _compare_part(
    baseline: Recording, candidate: Recording, both: tuple[Part, Part], all_pairs: Sequence[ReplyPair]
) -> PartComparison:
    ours, theirs = both
    pairs = [pair for pair in all_pairs if pair.part is theirs]
    return PartComparison(
        name=theirs.name,
        title=theirs.title,
        compared=len(pairs),
        identical=len(judged(pairs, "identical")),
        near_ties=len(judged(pairs, "near_tie")),
        undecided=len(judged(pairs, "undecided")),
        faults=len(judged(pairs, "fault")),
        largest_swing=largest_swing(pairs),
        baseline=part_figures(baseline, ours),
        candidate=part_figures(candidate, theirs),
    )


def _other_model(baseline: Recording, candidate: Recording) -> bool:
    return baseline.info.server.model != candidate.info.server.model


def _warnings(
    baseline: Recording, candidate: Recording, floor: Recording | None, pairs: Sequence[ReplyPair]
) -> Iterator[str]:
    for role, recording in (("Baseline", baseline), ("Candidate", candidate), ("Floor", floor)):
        if recording is None:
            continue
        yield from (f"{role}: {warning}" for warning in recording_warnings(recording))
        if recording is not baseline and recording.folder.samefile(baseline.folder):
            yield f"{role}: this is the baseline's own folder, which shows nothing. Make a second recording."
        if _other_model(baseline, recording):
            yield f"{role}: the model is {recording.info.server.model}, not {baseline.info.server.model}."
    if any(part.draft_tokens for part in baseline.info.parts):
        yield "The baseline speculates too, so a fault that both servers share would not show."
    if retokenized := sum(pair.prompts_differ for pair in pairs):
        yield (
            f"The servers turned {retokenized:,} prompts into different tokens, which alone can change the replies. "
            "Give both the same chat template and tokenizer. Some templates hold today's date."
        )
    if lost := answers_lost(judged(pairs, "near_tie"))[0]:
        yield f"The candidate loses {len(lost):,} right answers at near-ties, and wins far fewer. They are no finding."
    faults = judged(pairs, "fault")
    if floor is None and faults and (largest_swing(faults) or 0) <= NOISIEST_FLOOR_NATS:
        yield "The swings are small, and some servers differ as much from themselves. Measure that with --floor."
