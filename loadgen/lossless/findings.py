"""Two recordings' replies and scores, prompt by prompt: where they part ways, and which fault that shows."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Literal

import numpy as np

from loadgen.lossless.recording import NAN, Part, RecordedReply, Recording, Score, Token
from loadgen.lossless.results import (
    Example,
    Finding,
    FindingKind,
    ScoreComparison,
    is_garbage,
    is_right,
    loops,
    ran_out,
)

ONSET_SHARE = 0.25  # of the worst concurrency's rate; fewer are strays, and do not set the threshold

_EVEN_ALONE = "even alone"
_WRONG_STATE = (
    "Start vLLM with --no-async-scheduling or --no-enable-prefix-caching, "
    "or use the V2 model runner (VLLM_USE_V2_MODEL_RUNNER=1), the default in 0.32."
)
_STALE_COUNTS = "Start vLLM with --no-async-scheduling. Before 0.19, async scheduling lost accuracy in this way."

Change = Literal["repeated_token", "skipped_token", "other"]
_OVERWRITTEN = "Start vLLM with --enforce-eager, or use the V2 model runner (VLLM_USE_V2_MODEL_RUNNER=1)."
_CHANGES: dict[Change, tuple[FindingKind, str]] = {
    "repeated_token": ("repeated_token", "repeat a token"),
    "skipped_token": ("skipped_token", "skip a token"),
    "other": ("logprob_swing", "take another token"),
}

TOLERANCE = 0.05  # healthy servers agree within 0.3%, and the known fault is sixfold or more
LEAST_DIFFERENCE = 0.02  # nats a token: near zero, a ratio means nothing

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


def reply_findings(pairs: Sequence[ReplyPair], baseline: Recording, candidate: Recording) -> list[Finding]:
    """Garbage also swings and is also wrong. It is reported once, as garbage."""
    broken, p_value = degenerate(judged(pairs, "fault", "undecided"))
    findings = [_degenerate_finding(broken, pairs, p_value)] if broken else []
    explained = set(broken)
    rest = [pair for pair in pairs if pair not in explained]
    changes = [*sorted(_token_findings(rest), key=lambda finding: -finding.count), *_accuracy_findings(rest)]
    lost_alone = any(finding.kind == "accuracy" and finding.condition == _EVEN_ALONE for finding in changes)
    for finding in changes:
        finding.way_out = _STALE_COUNTS if lost_alone and changes[0].kind == "logprob_swing" else _WRONG_STATE
    return [*findings, *_nan_findings(baseline, candidate), *changes]


def degenerate(pairs: Sequence[ReplyPair]) -> tuple[list[ReplyPair], float]:
    """The pairs in which only the candidate broke down, if there are too many for chance, and the p-value."""
    return _worsened(pairs, _breakdown)


def answers_lost(pairs: Sequence[ReplyPair]) -> tuple[list[ReplyPair], float]:
    """The pairs in which only the candidate is wrong, if there are too many for chance, and the p-value."""
    return _worsened([pair for pair in pairs if pair.candidate.answer], lambda reply: not is_right(reply))


def _breakdown(reply: RecordedReply) -> int:
    return 2 if is_garbage(reply) or loops(reply) else int(ran_out(reply))


def _worsened(pairs: Sequence[ReplyPair], badness: Callable[[RecordedReply], int]) -> tuple[list[ReplyPair], float]:
    changes = {pair: badness(pair.candidate) - badness(pair.baseline) for pair in pairs}
    worse = [pair for pair, change in changes.items() if change > 0]
    p_value = sign_test(len(worse), better=sum(change < 0 for change in changes.values()))
    return worse if p_value < ALPHA else [], p_value


def _degenerate_finding(broken: Sequence[ReplyPair], pairs: Sequence[ReplyPair], p_value: float) -> Finding:
    signs = {"hold garbage": is_garbage, "end in a loop": loops, "run to max_tokens": ran_out}
    counts = {sign: sum(shows(pair.candidate) for pair in broken) for sign, shows in signs.items()}
    details = ", ".join(f"{count:,} {sign}" for sign, count in counts.items() if count)
    condition, way_out = _onset([pair.part for pair in broken], [pair.part for pair in pairs])
    return Finding(
        kind="degenerate",
        condition=condition,
        count=len(broken),
        summary=f"{len(broken):,} of {len(pairs):,} replies break down ({details}), {condition}.",
        way_out=way_out,
        p_value=p_value,
        examples=_worst_examples(broken),
    )


def _nan_findings(baseline: Recording, candidate: Recording) -> Iterator[Finding]:
    """NaN logits give a run of `!`. Where logprobs are asked for, vLLM answers HTTP 400 instead."""
    sent = [(part, reply) for part in candidate.info.parts for reply in candidate.replies_in(part)]
    nans = [(part, reply, reply.failure) for part, reply in sent if reply.failure and reply.failure.kind == NAN]
    if not nans:
        return
    condition, way_out = _onset([part for part, _, _ in nans], [part for part, _ in sent])
    yield Finding(
        kind="degenerate",
        condition=condition,
        count=len(nans),
        summary=f"{len(nans):,} of {len(sent):,} replies have NaN for a logprob, {condition}.",
        way_out=way_out,
        examples=[
            Example(
                condition=part.title,
                prompt=reply.prompt,
                baseline=ours.text[:SHOWN_CHARS] if (ours := baseline.replies.get((part.name, reply.probe))) else "",
                candidate=failure.message,
            )
            for part, reply, failure in nans[:EXAMPLES]
        ],
    )


def _token_findings(pairs: Sequence[ReplyPair]) -> Iterator[Finding]:
    faults = judged(pairs, "fault")
    for change, (kind, what) in _CHANGES.items():
        if found := [pair for pair in faults if pair.divergence and pair.divergence.change == change]:
            condition = _condition([pair.part for pair in found], [pair.part for pair in pairs])
            yield Finding(
                kind=kind,
                condition=condition,
                count=len(found),
                summary=f"{len(found):,} of {len(pairs):,} replies {what}, {condition}, "
                f"with swings of up to {largest_swing(found):.1f} nats.",
                examples=_worst_examples(found),
            )


def _accuracy_findings(pairs: Sequence[ReplyPair]) -> Iterator[Finding]:
    """An answer that was won or lost at a near-tie counts for neither server."""
    graded = [pair for pair in pairs if pair.candidate.answer]
    lost, drops, p_values = [], [], []
    for alone, where in ((True, "alone"), (False, "under load")):
        group = [pair for pair in graded if pair.part.alone == alone]
        worse, p_value = answers_lost(judged(group, "fault", "undecided"))
        if worse:
            before = sum(is_right(pair.baseline) for pair in group) / len(group)
            after = sum(is_right(pair.candidate) for pair in group) / len(group)
            drops.append(f"from {before:.0%} to {after:.0%} {where}")
            lost += worse
            p_values.append(p_value)
    if lost:
        faulty = [pair.part for pair in (*lost, *judged(graded, "fault"))]
        yield Finding(
            kind="accuracy",
            condition=_condition(faulty, [pair.part for pair in graded]),
            count=len(lost),
            summary=f"Accuracy falls {' and '.join(drops)}.",
            p_value=min(p_values),
            examples=_worst_examples(lost),
        )


def _condition(affected: Sequence[Part], compared: Sequence[Part]) -> str:
    """`Only` is said when the other side was really tried."""
    if not any(part.alone for part in affected):
        return "only under load" if any(part.alone for part in compared) else "under load"
    if all(part.material == "conversations" for part in affected):
        return "only in tool conversations"
    return _EVEN_ALONE


def _onset(affected: Sequence[Part], compared: Sequence[Part]) -> tuple[str, str | None]:
    """The least concurrency at which replies break down, and the cap that stays below it."""
    hits, totals = (
        Counter(part.concurrency for part in parts if part.material == "long_replies") for parts in (affected, compared)
    )
    rates = {level: count / totals[level] for level, count in hits.items()}
    onset = min((level for level, rate in rates.items() if rate >= ONSET_SHARE * max(rates.values())), default=0)
    if safe := [level for level in totals if level < onset]:
        return f"from {onset} requests up", f"Start vLLM with --max-num-seqs {max(safe)}, below the threshold."
    return _condition(affected, compared), None


def score_rows(baseline: Recording, candidate: Recording) -> list[ScoreComparison]:
    return [
        ScoreComparison(length=length, baseline=_nll(baseline, length), candidate=_nll(candidate, length))
        for length in sorted(baseline.scores.keys() | candidate.scores.keys())
    ]


def score_differences(baseline: Recording, candidate: Recording) -> dict[int, float]:
    """By length, as a share of the baseline's score. A NaN from the candidate is infinitely far off."""
    differences = {length: inf for length, score in candidate.scores.items() if is_nan(score)}
    for row in score_rows(baseline, candidate):
        if row.baseline is not None and row.candidate is not None:
            differences[row.length] = abs(row.candidate - row.baseline) / max(
                row.baseline, LEAST_DIFFERENCE / TOLERANCE
            )
    return differences


def score_findings(baseline: Recording, candidate: Recording, floor: Recording | None) -> list[Finding]:
    noise = score_differences(baseline, floor) if floor else {}
    differences = score_differences(baseline, candidate)
    wrong = sorted(
        length
        for length, difference in differences.items()
        if difference == inf or difference > max(TOLERANCE, FLOOR_MARGIN * noise.get(length, 0))
    )
    if not wrong:
        return []
    if len(wrong) == len(differences):
        condition = "at every length"
    elif wrong[-1] < max(differences):
        condition = f"up to {wrong[-1]:,} tokens"
    else:
        condition = f"at {', '.join(map(str, wrong))} tokens"
    measured = [differences[length] for length in wrong if differences[length] != inf]
    details = [f"off by as much as {max(measured):,.0%}"] if measured else []
    details += ["NaN"] if len(measured) < len(wrong) else []
    finding = Finding(
        kind="prompt_logprobs",
        condition=condition,
        count=len(wrong),
        summary=f"Prompt scores are {' or '.join(details)}, {condition}.",
        way_out=_OVERWRITTEN,
        examples=[
            Example(
                condition=f"{length:,} tokens",
                prompt="The mean negative log-likelihood of a fixed text",
                baseline=_shown(baseline.scores.get(length)),
                candidate=_shown(candidate.scores[length]),
            )
            for length in sorted(wrong, key=differences.__getitem__, reverse=True)[:EXAMPLES]
        ],
    )
    return [finding]


def is_nan(score: Score) -> bool:
    return score.failure is not None and score.failure.kind == NAN


def _nll(recording: Recording, length: int) -> float | None:
    return score.nll if (score := recording.scores.get(length)) else None


def _shown(score: Score | None) -> str:
    if score and score.failure:
        return score.failure.message
    return f"{score.nll:.3f}" if score and score.nll is not None else "not recorded"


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
    from scipy.special import bdtrc

    return float(bdtrc(worse - 1, worse + better, 0.5)) if worse else 1.0


def _worst_examples(pairs: Iterable[ReplyPair]) -> list[Example]:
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
