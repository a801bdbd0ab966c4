"""From two recordings, and perhaps a noise floor, to a verdict."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path

from loadgen.core.warnings import Caveat, Kind
from loadgen.lossless.check.evidence import Evidence
from loadgen.lossless.findings import (
    FAULT_NATS,
    FLOOR_MARGIN,
    ReplyPair,
    against_floor,
    alone_against_loaded,
    judged,
    largest_swing,
    pair_up,
    reply_findings,
    score_differences,
    score_findings,
    score_rows,
)
from loadgen.lossless.recording import Part, Recording, read_recording
from loadgen.lossless.results import (
    Finding,
    LosslessComparison,
    PartComparison,
    Verdict,
    part_figures,
    recording_warnings,
)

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

    noise = [pair for pair in pair_up(ours, again) if not pair.prompts_differ] if again else []
    every_pair = pair_up(ours, theirs)
    pairs, swing_limit = against_floor([pair for pair in every_pair if not pair.prompts_differ], noise)
    doubts = []
    if retokenized := len(every_pair) - len(pairs):
        doubts.append(
            f"The servers turned {retokenized:,} prompts into different tokens, so their replies cannot be compared. "
            "Give both the same chat template and tokenizer. Some templates hold today's date."
        )
    if not again and (own_noise := _noise_that_explains(pairs, ours)):
        swing_limit = FLOOR_MARGIN * own_noise
        pairs = [replace(pair, swing_limit=swing_limit) for pair in pairs]
        doubts.append(
            f"Replies differ by up to {largest_swing(pairs):.1f} nats, and the baseline differs from itself by up to "
            f"{own_noise:.1f} under load. To tell a fault from noise, record the baseline again and give it as --floor."
        )
    findings = [*reply_findings(pairs, ours, theirs), *score_findings(ours, theirs, again)]
    if _other_model(ours, theirs):
        for finding in findings:
            finding.way_out = None  # the known cures are for speculation
    evidence = Evidence(ours, theirs, pairs)
    doubts += [*evidence.doubts(), *_doubts_on_floor(ours, again, noise), *_doubts_on_copies(ours, theirs, again)]
    claims = evidence.claims()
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
        warnings=list(_warnings(ours, theirs, again)),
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


def _noise_that_explains(pairs: Sequence[ReplyPair], baseline: Recording) -> float | None:
    """The baseline's largest swing against itself, where a floor as noisy as that would forgive every fault."""
    own, worst = largest_swing(alone_against_loaded(baseline)) or 0, largest_swing(judged(pairs, "fault"))
    return own if worst and worst <= FLOOR_MARGIN * own and own <= NOISIEST_FLOOR_NATS else None


def _doubts_on_copies(*recordings: Recording | None) -> Iterator[str]:
    for first, second in combinations(filter(None, recordings), 2):
        if first.folder.samefile(second.folder) or (first.info.id and first.info.id == second.info.id):
            yield f"Both {first.folder} and {second.folder} are the same recording. Record each server on its own."


def _doubts_on_floor(baseline: Recording, floor: Recording | None, noise: Sequence[ReplyPair]) -> Iterator[str]:
    if (swing := largest_swing(noise) or 0) > NOISIEST_FLOOR_NATS:
        yield f"The baseline disagrees with itself by up to {swing:.1f} nats, which is enough to hide a fault."
    if floor and _other_model(baseline, floor):
        yield f"The floor is a recording of {floor.info.server.model}. It must be the baseline, recorded again."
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


def _warnings(baseline: Recording, candidate: Recording, floor: Recording | None) -> Iterator[Caveat]:
    for role, recording in (("Baseline", baseline), ("Candidate", candidate), ("Floor", floor)):
        yield from (warning.about(role) for warning in (recording_warnings(recording) if recording else ()))
    if _other_model(baseline, candidate):
        yield Caveat(
            Kind.NOT_COMPARABLE,
            f"The candidate serves {candidate.info.server.model}, and the baseline {baseline.info.server.model}.",
        )
    if any(part.draft_tokens for part in baseline.info.parts):
        yield Caveat(
            Kind.NOT_COMPARABLE, "The baseline speculates too, so a fault that both servers share would not show."
        )
