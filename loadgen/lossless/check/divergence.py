"""Where two replies to one prompt part ways, what kind of change it is, and how far the servers disagree there."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from loadgen.lossless.recording import RecordedReply, Token
from loadgen.lossless.symptoms import ran_out

Change = Literal["repeated_token", "skipped_token", "other"]

LONGEST_SLIP = 3  # tokens repeated or skipped at once: a step's worth of drafts
REJOINED_TOKENS = 3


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
