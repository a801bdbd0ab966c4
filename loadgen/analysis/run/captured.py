"""Runs that `loadgen capture` recorded. Their agents set the pace, and the server may have idled for most of it."""

from collections import Counter
from collections.abc import Iterator

from loadgen.analysis.run.cures import cures_for
from loadgen.analysis.run.server_counters import counter_ratio, moved
from loadgen.core.records import TOO_LONG, Run, RunInfo
from loadgen.core.vllm import counters
from loadgen.core.warnings import Caveat, Kind

CAPTURED = "captured"
NO_USAGE_CURE = (
    'Have the agent send `"stream_options": {"include_usage": true}`, or start vLLM with --enable-force-include-usage.'
)
SET_BY_THE_AGENTS = (
    *("tasks_per_hour", "tasks_per_hour_range", "steady_s", "steady_tasks_per_hour", "output_tokens_per_s"),
    *("offered_per_hour", "overloaded", "wait_s", "joules_per_task"),
)
WHY_NO_RATES = Caveat(
    Kind.UNKNOWN_FIGURE,
    "A capture gives no tasks an hour and no energy a task, since the agents set the pace and idle time counts in.",
    "`loadgen plan --like` on this folder finds how much of this traffic a card can take.",
)


def is_captured(info: RunInfo) -> bool:
    """A simulation that replays a capture has its workload, but no URL."""
    return info.workload == CAPTURED and "url" in info.settings


def failed_requests(run: Run) -> Iterator[Caveat]:
    failures = Counter((step.error_kind, str(step.error).rstrip(".")) for step in run.steps if step.failed)
    for (kind, error), count in failures.most_common():
        cure = f"{cures_for(run.info.server).longer_context}." if kind == TOO_LONG else ""
        cause = f'{count:,} of the requests ended with "{error}". Their tokens are not counted.'
        yield Caveat(Kind.FAILED_TASKS, cause, cure)


def missing_usage(run: Run) -> Caveat:
    answered = [step for step in run.steps if not step.failed]
    missing = sum(step.prompt_tokens is None or step.output_tokens is None for step in answered)
    prompt, output = (moved(run.info, name) for name in (counters.PROMPT_TOKENS, counters.OUTPUT_TOKENS))
    hit_rate, counted = counter_ratio(run.info, counters.CACHE_HITS, counters.CACHE_QUERIES), ""
    if prompt and output and hit_rate is not None:
        counted = f" For all its clients, the server counted {prompt:,.0f} in and {output:,.0f} out, at a prefix-cache"
        counted += f" hit rate of {hit_rate:.0%}."
    return Caveat(
        Kind.UNKNOWN_FIGURE,
        f"{missing:,} of {len(answered):,} replies came without usage, so the token totals and reuse are unknown. For "
        f"those steps, the saved workload and the causes of misses use counts estimated from the text.{counted}",
        NO_USAGE_CURE,
    )
