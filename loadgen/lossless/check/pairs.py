"""Two recordings' replies, prompt by prompt, each pair judged against the noise."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.special import bdtrc

from loadgen.lossless.check.divergence import Divergence, comparable, first_divergence
from loadgen.lossless.recording import Part, RecordedReply, Recording
from loadgen.lossless.results import Example

Judgement = Literal["identical", "near_tie", "undecided", "fault"]

FAULT_NATS = 1.0
FLOOR_MARGIN = 2.0  # the largest of a second sample of noise is often above the first's, but rarely twice it

# Four tests can raise a finding: swings against the floor, degenerate replies, accuracy alone and under load.
FALSE_ALARM_RATE = 0.01
ALPHA = FALSE_ALARM_RATE / 4

EXAMPLES = 3
SHOWN_CHARS = 60


@dataclass(frozen=True, eq=False)
class ReplyPair:
    part: Part  # the candidate's
    baseline: RecordedReply
    candidate: RecordedReply
    divergence: Divergence | None
    swing_limit: float = FAULT_NATS

    @property
    def swing(self) -> float | None:
        return self.divergence.swing if self.divergence else None

    @property
    def prompts_differ(self) -> bool:
        ours, theirs = self.baseline, self.candidate
        both = ((ours.prompt_tokens, theirs.prompt_tokens), (ours.prompt_checksum, theirs.prompt_checksum))
        return any(None not in (first, second) and first != second for first, second in both)

    @property
    def judgement(self) -> Judgement:
        """A bound can show a fault, but never a near-tie."""
        if self.divergence is None:
            return "identical"
        if self.swing is not None and self.swing > self.swing_limit:
            return "fault"
        return "undecided" if self.swing is None or self.divergence.swing_is_bound else "near_tie"


def pair_up(baseline: Recording, candidate: Recording) -> list[ReplyPair]:
    return [pair for part in candidate.info.parts for pair in _pairs(baseline, part, candidate, part)]


def alone_against_loaded(recording: Recording) -> list[ReplyPair]:
    """One server's replies to the same prompts, alone and under load: its noise within one start."""
    alone = {part.material: part for part in recording.info.parts if part.alone}
    loaded = (part for part in recording.info.parts if not part.alone and part.material in alone)
    return [pair for part in loaded for pair in _pairs(recording, alone[part.material], recording, part)]


def _pairs(baseline: Recording, baselines_part: Part, candidate: Recording, part: Part) -> Iterator[ReplyPair]:
    """A request that failed on either side makes no pair."""
    for theirs in sorted(candidate.replies_in(part), key=lambda reply: reply.probe):
        ours = baseline.replies.get((baselines_part.name, theirs.probe))
        if ours and not ours.failure and not theirs.failure:
            yield ReplyPair(part, ours, theirs, first_divergence(ours, theirs))


def against_floor(pairs: Sequence[ReplyPair], floor: Sequence[ReplyPair]) -> tuple[list[ReplyPair], float]:
    """Forgive swings like the baseline's own, unless the candidate has clearly more of them. Returns the limit too."""
    limit = max(FAULT_NATS, FLOOR_MARGIN * (largest_swing(floor) or 0))
    if limit > FAULT_NATS:
        from scipy.stats import fisher_exact  # at the top, it would add half a second to every command

        table = [[(faults := len(judged(group, "fault"))), len(group) - faults] for group in (pairs, floor)]
        if fisher_exact(np.array(table), alternative="greater").pvalue < ALPHA:
            limit = FAULT_NATS
    return [replace(pair, swing_limit=limit) for pair in pairs], limit


def judged(pairs: Iterable[ReplyPair], *judgements: Judgement) -> list[ReplyPair]:
    return [pair for pair in pairs if pair.judgement in judgements]


def largest_swing(pairs: Iterable[ReplyPair]) -> float | None:
    return max((pair.swing for pair in pairs if pair.swing is not None), default=None)


def sign_test(worse: int, better: int) -> float:
    """McNemar's exact test, one-sided: the chance of so many changes for the worse if both ways were equally likely."""
    return float(bdtrc(worse - 1, worse + better, 0.5)) if worse else 1.0


def worst_examples(pairs: Iterable[ReplyPair]) -> list[Example]:
    return [_example(pair) for pair in sorted(pairs, key=lambda pair: -(pair.swing or 0))[:EXAMPLES]]


def _example(pair: ReplyPair) -> Example:
    assert pair.divergence
    position = pair.divergence.position
    ours, theirs = _pieces(pair)
    return Example(
        condition=pair.part.title,
        prompt=pair.candidate.prompt,
        shared="".join(ours[:position])[-SHOWN_CHARS:],
        baseline="".join(ours[position:])[:SHOWN_CHARS],
        candidate="".join(theirs[position:])[:SHOWN_CHARS],
        swing=pair.swing,
        swing_is_bound=pair.divergence.swing_is_bound,
    )


def _pieces(pair: ReplyPair) -> list[Sequence[str]]:
    replies = pair.baseline, pair.candidate
    if isinstance(comparable(*replies)[0], str):
        return [reply.text for reply in replies]
    return [[f"<{token.id}>" if token.text is None else token.text for token in reply.tokens] for reply in replies]
