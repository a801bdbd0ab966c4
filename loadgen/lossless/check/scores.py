"""The check on `prompt_logprobs`: does the candidate score a fixed text as the baseline does, at every length?"""

from math import inf

from loadgen.lossless.check.pairs import EXAMPLES, FLOOR_MARGIN
from loadgen.lossless.recording import NAN, Recording, Score
from loadgen.lossless.results import Example, Finding, ScoreComparison

TOLERANCE = 0.05  # healthy servers agree within 0.3%, and the known fault is sixfold or more
LEAST_DIFFERENCE = 0.02  # nats a token: near zero, a ratio means nothing

_OVERWRITTEN = "Start vLLM with --enforce-eager, or use the V2 model runner (VLLM_USE_V2_MODEL_RUNNER=1)."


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
