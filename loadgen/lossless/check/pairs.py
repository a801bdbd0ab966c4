"""Two recordings' replies, prompt by prompt: where each pair parts ways, and whether that is more than noise."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.special import bdtrc

from loadgen.lossless.overview import ran_out
from loadgen.lossless.recording import Part, RecordedReply, Recording, Token
from loadgen.lossless.results import Example

Change = Literal["repeated_token", "skipped_token", "other"]

LONGEST_SLIP = 3  # tokens repeated or skipped at once: a step's worth of drafts
REJOINED_TOKENS = 3

Judgement = Literal["identical", "near_tie", "undecided", "fault"]

FAULT_NATS = 1.0
FLOOR_MARGIN = 2.0  # the largest of a second sample of noise is often above the first's, but rarely twice it

# Four tests can raise a finding: swings against the floor, degenerate replies, accuracy alone and under load.
FALSE_ALARM_RATE = 0.01
ALPHA = FALSE_ALARM_RATE / 4

EXAMPLES = 3
SHOWN_CHARS = 60


@dataclass(frozen=True)
class Divergence:
    position: int
    change: Change
    swing: float | None = None  # nats; None without logprobs for both tokens
    swing_is_bound: bool = False


def first_divergence(baseline: RecordedReply, candidate: RecordedReply) -> Divergence | None:
    ours, theirs = comparable(baseline, candidate)
    shared = min(len(ours), len(theirs))
    position = next((index for index in range(shared) if ours[index] != theirs[index]), shared)
    if position == shared:
        shorter = baseline if len(ours) < len(theirs) else candidate
        return None if len(ours) == len(theirs) or ran_out(shorter) else Divergence(position, "other")
    change = _change(ours, theirs, position)
    if isinstance(ours, str):
        return Divergence(position, change)
    return Divergence(position, change, *_swing(baseline.tokens[position], candidate.tokens[position]))


def comparable(baseline: RecordedReply, candidate: RecordedReply) -> tuple[Sequence[object], Sequence[object]]:
    """Token ids where both replies have them, else the tokens' texts, else characters."""
    if baseline.tokens and candidate.tokens:
        for field in ("id", "text"):
            ours, theirs = ([getattr(token, field) for token in reply.tokens] for reply in (baseline, candidate))
            if None not in ours and None not in theirs:
                return ours, theirs
    return baseline.text, candidate.text


def _change(ours: Sequence[object], theirs: Sequence[object], position: int) -> Change:
    def rejoin(our_start: int, their_start: int) -> bool:
        rest = ours[our_start : our_start + REJOINED_TOKENS]
        return bool(rest) and rest == theirs[their_start : their_start + REJOINED_TOKENS]

    for slip in range(1, LONGEST_SLIP + 1):
        said_before = slip <= position and theirs[position : position + slip] == theirs[position - slip : position]
        if said_before and rejoin(position, position + slip):
            return "repeated_token"
        if rejoin(position + slip, position):
            return "skipped_token"
    return "other"


def _swing(ours: Token, theirs: Token) -> tuple[float | None, bool]:
    """Each server leads with its own token by some margin. Their disagreement is the sum of the two margins."""
    our_lead, their_lead = _lead(ours, over=theirs), _lead(theirs, over=ours)
    if our_lead is None or their_lead is None:
        return None, False
    margins = our_lead[0], their_lead[0]
    # A server that accepts a draft it should have refused agrees on the gap, yet takes the token that trails.
    return round(max(sum(margins), -min(margins)), 4), our_lead[1] or their_lead[1]


def _lead(chosen: Token, *, over: Token) -> tuple[float, bool] | None:
    """The margin, and whether it is only a bound: a rival that is not listed is no likelier than the last that is."""
    if chosen.logprob is None or not chosen.top:
        return None
    rival = over.id if isinstance(chosen.top[0][0], int) else over.text
    if rival is None:
        return None
    if listed := [logprob for name, logprob in chosen.top if name == rival]:
        return chosen.logprob - max(listed), False
    return chosen.logprob - min(logprob for _, logprob in chosen.top), True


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
