"""The latencies on which a plan sets limits, and on which its check judges them."""

from loadgen.analysis.run.summary import Percentiles, Summary

LATENCIES = {  # by a summary's key
    "later_ttft_s": "a later step's first token",
    "ttft_s": "the first token",
    "tpot_s": "each token",
    "task_s": "a task",
}


def p95_of(summary: Summary, figure: str) -> float | None:
    """Requests that stand alone have no later step, so their only one counts as that."""
    times: Percentiles | None = getattr(summary, figure) or (summary.ttft_s if figure == "later_ttft_s" else None)
    return times.p95 if times else None
