"""What two recordings can vouch for: the conditions that were really exercised, and the reasons for doubt."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from loadgen.core.records import TOO_LONG
from loadgen.lossless.findings import ReplyPair, answers_lost, degenerate, is_nan, judged, score_differences
from loadgen.lossless.recording import NAN, Material, Part, Recording

LEAST_PROMPTS = 40  # some 70 replies then run beside others: a fault in one of 20 shows 97 times in 100
MOST_LOST = 0.05

Claim = tuple[bool, str]  # whether a condition was exercised, and the words for it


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
