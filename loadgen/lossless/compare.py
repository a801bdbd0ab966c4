"""From two recordings, and perhaps a noise floor, to a verdict and the conditions that it vouches for."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

from loadgen.core.records import TOO_LONG
from loadgen.core.warnings import Caveat, Kind
from loadgen.lossless.findings import (
    FAULT_NATS,
    FLOOR_MARGIN,
    ReplyPair,
    against_floor,
    alone_against_loaded,
    answers_lost,
    degenerate,
    is_nan,
    judged,
    largest_swing,
    pair_up,
    reply_findings,
    score_differences,
    score_findings,
    score_rows,
)
from loadgen.lossless.recording import NAN, Material, Part, Recording, read_recording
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

LEAST_PROMPTS = 40  # some 70 replies then run beside others: a fault in one of 20 shows 97 times in 100
MOST_LOST = 0.05

Claim = tuple[bool, str]  # whether a condition was exercised, and the words for it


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


@dataclass(frozen=True)
class Evidence:
    baseline: Recording
    candidate: Recording
    pairs: Sequence[ReplyPair]

    def doubts(self) -> Iterator[str]:
        """Each is a sentence, and rules out `equivalent`."""
        partial = [each.folder for each in (self.baseline, self.candidate) if each.info.status != "finished"]
        for folder in partial:
            yield f"The recording {folder} is partial: record it again."
        for part in () if partial else self.candidate.info.parts:
            yield from self._doubts_on(part)
        fewest = min(len(self._of("prompts", alone=alone)) for alone in (True, False))
        if fewest < LEAST_PROMPTS:
            yield (
                f"Only {fewest} prompts could be compared both alone and under load, and it takes {LEAST_PROMPTS}: "
                "record both servers with a higher --limit or more prompts."
            )
        if undecided := judged(self.pairs, "undecided"):
            yield f"{len(undecided):,} replies changed where the logprobs cannot tell a near-tie from a fault."
        if broken := degenerate(judged(self.pairs, "near_tie"))[0]:
            yield f"{len(broken):,} of the candidate's replies break down after a near-tie, too many for chance."
        if lost := answers_lost(judged(self.pairs, "near_tie"))[0]:
            yield f"The candidate loses {len(lost):,} right answers at near-ties, too many for chance."
        yield from self._doubts_on_scores()
        if any(reply.failure and reply.failure.kind == NAN for reply in self.baseline.replies.values()):
            yield "The baseline's own logprobs hold NaN."

    def claims(self) -> list[Claim]:
        return [
            self.speculation(),
            self._prompts_alone(),
            self._under_load("prompts"),
            self._resumed(alone=True),
            self._resumed(alone=False),
            *self._long_replies(),
            self._accuracy(),
            self._scores(),
        ]

    def _of(self, material: Material, *, alone: bool | None = None) -> list[ReplyPair]:
        return [pair for pair in self.pairs if pair.part.material == material and alone in (None, pair.part.alone)]

    def _doubts_on(self, part: Part) -> Iterator[str]:
        compared = sum(pair.part is part for pair in self.pairs)
        lost = part.probes - compared - sum(self._cannot_be_asked(part, probe) for probe in range(part.probes))
        if lost > MOST_LOST * part.probes:
            yield f"{lost:,} of {part.probes:,} requests failed or are missing in {part.title}."
        if part.background and not _was_loaded(part):
            yield f"{part.background_failed:,} background requests failed in {part.title}, so the load was not there."

    def _cannot_be_asked(self, part: Part, probe: int) -> bool:
        """Too long for a context, or refused by both servers alike: untested, but no sign of a fault."""
        replies = (each.replies.get((part.name, probe)) for each in (self.baseline, self.candidate))
        kinds = [reply.failure.kind if reply and reply.failure else None for reply in replies]
        return TOO_LONG in kinds or kinds == ["http_4xx", "http_4xx"]

    def _doubts_on_scores(self) -> Iterator[str]:
        if any(map(is_nan, self.baseline.scores.values())):
            yield "The baseline's own prompt scores hold NaN."
        for length, score in self.candidate.scores.items():
            ours = self.baseline.scores.get(length)
            if score.failure and not is_nan(score) and ours and not ours.failure:
                yield f"Only the candidate failed to score {length:,} tokens: {score.failure.message}"
                return

    def speculation(self) -> Claim:
        """Background requests draft too, so only the parts without them show that the compared replies did."""
        parts = [part for part in self.candidate.info.parts if not part.background]
        if drafted := sum(part.draft_tokens or 0 for part in parts):
            accepted = sum(part.accepted_tokens or 0 for part in parts)
            return True, f"speculation: the candidate drafted {drafted:,} tokens and accepted {accepted:,}"
        if all(part.draft_tokens is None for part in parts):
            return False, "speculation: without the candidate's metrics, it is not known to have drafted"
        return False, "speculation: the candidate drafted no tokens"

    def _prompts_alone(self) -> Claim:
        pairs = self._of("prompts", alone=True)
        if pairs and (pairs[0].part.most_running or 0) > 1:
            return False, "prompts alone: other clients were using the candidate"
        return (True, f"{len(pairs):,} prompts alone") if pairs else (False, "prompts alone")

    def _under_load(self, material: Material) -> Claim:
        pairs = self._of(material, alone=False)
        if not pairs or not _was_loaded(part := pairs[0].part):
            return False, f"{material} under load"
        if part.most_running == 1:
            return False, f"{material} under load: the candidate ran one request at a time"
        return True, f"{len(pairs):,} {material} beside {part.background} other requests, {_running(part.most_running)}"

    def _resumed(self, *, alone: bool) -> Claim:
        what = f"resumed from cached prefixes, {'alone' if alone else 'under load'}"
        later = [pair for pair in self._of("conversations", alone=alone) if pair.candidate.step]
        if not later or not (alone or self._under_load("conversations")[0]):
            return False, f"tool conversations {what}"
        if resumed := sum(bool(pair.candidate.cached_tokens) for pair in later):
            return True, f"{resumed:,} steps of tool conversations {what}"
        if alone and (hits := later[0].part.cache_hit_tokens):  # under load, the background's hits are counted too
            return True, f"tool conversations {what} ({hits:,} tokens, by the server's counter)"
        if all(pair.candidate.cached_tokens is None for pair in later):
            return False, f"tool conversations {what}: no hit was reported (see --enable-prompt-tokens-details)"
        return False, f"tool conversations {what}: no step hit the cache"

    def _long_replies(self) -> Iterator[Claim]:
        pairs = self._of("long_replies")
        if not pairs:
            yield False, "long replies"
            return
        sent = max(pair.part.concurrency for pair in pairs)
        running = max(pair.part.most_running or 0 for pair in pairs)
        yield True, f"{len(pairs):,} long replies, {_running(running)}"
        if 0 < running < sent:
            yield False, f"more than {running} at once: {sent} were sent, and the candidate was not seen to run more"

    def _accuracy(self) -> Claim:
        graded = sum(bool(pair.candidate.answer) for pair in self.pairs)
        return (True, f"accuracy on {graded:,} replies") if graded else (False, "accuracy: no answers are known")

    def _scores(self) -> Claim:
        if lengths := sorted(score_differences(self.baseline, self.candidate)):
            return True, f"prompt scores at {len(lengths)} lengths from {lengths[0]:,} to {lengths[-1]:,} tokens"
        return False, "prompt scores"


def _was_loaded(part: Part) -> bool:
    return part.background_finished > 0 and part.background_failed <= MOST_LOST * part.background_finished


def _running(most: int | None) -> str:
    return f"with up to {most} running at once" if most else "though it is not known how many ran at once"
