"""What makes some of a run's figures wrong. The summary gives those as null, and the reason as a warning."""

from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from loadgen.analysis.run.server_counters import moved
from loadgen.analysis.run.summary import Summary
from loadgen.analysis.run.unsolved import wrong_parser
from loadgen.core.records import Run, known_sum
from loadgen.core.vllm import counters
from loadgen.core.warnings import Caveat, Kind

TOLERANCE = 0.01
MOST_CLIENT_WAIT = 0.1  # of the agents' time
MOST_USUAL_LAG_S = 0.005

_TASK_RATES = (
    *("tasks_per_hour", "tasks_per_hour_interval", "tasks_per_hour_range"),
    *("solved_per_hour", "steady_tasks_per_hour", "task_s"),
)
_TASK_ENERGY = ("joules_per_task", "joules_per_solved_task")
_TOKEN_TIMES = ("ttft_s", "first_ttft_s", "later_ttft_s", "tpot_s", "decode_tokens_per_s")
_GAUGES = ("kv_usage", "running", "waiting")
_FROM_COUNTERS = (
    *("prefix_cache_hit_rate", "host_cached_fraction", "preemptions"),
    *("acceptance_rate", "acceptance_by_position", "mean_acceptance_length"),
)
_SET_BY_THE_AGENTS = (
    *("tasks_per_hour", "tasks_per_hour_range", "steady_s", "steady_tasks_per_hour", "output_tokens_per_s"),
    *("offered_per_hour", "overloaded", "wait_s", "joules_per_task"),
)


class Spoilt(NamedTuple):
    reason: Caveat
    figures: tuple[str, ...]  # of the summary
    distorts_speed: bool  # the run then says nothing about how fast the server is


def spoilt_figures(run: Run, summary: Summary) -> list[Spoilt]:
    """The checks read no figure that one of them withholds, so a finished summary gives the same answer."""
    checks = (
        _own_pace,
        _wrong_parser,
        _unforced_lengths,
        _busy_client,
        _late_client,
        _other_traffic,
        _partial_counters,
    )
    return [spoilt for check in checks for spoilt in check(run, summary)]


def has_other_traffic(run: Run, summary: Summary) -> bool:
    """Whether the server's counters show noticeably more work than our replies do."""
    if not summary.partial and not summary.errors and summary.prompt_tokens and summary.output_tokens:
        return max(_token_gaps(run)) > TOLERANCE
    # A failed or cancelled request moves the token counters by an amount that we never learn.
    return others_requests(run, summary) > TOLERANCE * len(run.steps)


def others_requests(run: Run, summary: Summary) -> float:
    """At least so many of the requests that the server counted were not ours."""
    cancelled = summary.agents + summary.subagents if summary.partial else 0
    counted = moved(run.info, counters.REQUESTS) or 0
    return max(0, counted - len(run.steps) - cancelled) if _was_served(run) else 0


def _own_pace(run: Run, summary: Summary) -> Iterator[Spoilt]:
    if summary.captured:
        reason = Caveat(
            Kind.UNKNOWN_FIGURE,
            "A capture gives no tasks an hour and no energy a task, since the agents set the pace and idle time "
            "counts in.",
            "`loadgen plan --like` on this folder finds how much of this traffic a card can take.",
        )
        yield Spoilt(reason, _SET_BY_THE_AGENTS, distorts_speed=False)


def _wrong_parser(run: Run, summary: Summary) -> Iterator[Spoilt]:
    if reason := wrong_parser(run):
        yield Spoilt(reason, (*_TASK_RATES, *_TASK_ENERGY, "output_tokens_per_s"), distorts_speed=True)


def _unforced_lengths(run: Run, summary: Summary) -> Iterator[Spoilt]:
    too_long = {task.task for task in run.tasks if task.outcome == "too_long"}
    lengths = [
        (step.forced_tokens, step.output_tokens)
        for step in run.steps
        if step.forced_tokens and step.output_tokens is not None and step.task not in too_long
    ]
    if sum(abs(given - asked) for asked, given in lengths) > TOLERANCE * sum(asked for asked, _ in lengths):
        missed = sum(given != asked for asked, given in lengths)
        reason = Caveat(
            Kind.UNFORCED_LENGTHS,
            f"The server ignored the forced output length on {missed:,} of {len(lengths):,} steps. It did other work "
            "than these tasks, so tasks an hour, task times and energy a task are unknown.",
            "Let ignore_eos and max_tokens through the gateway, or load the server directly.",
        )
        yield Spoilt(reason, _TASK_RATES + _TASK_ENERGY, distorts_speed=True)


def _busy_client(run: Run, summary: Summary) -> Iterator[Spoilt]:
    if (share := run.info.client_wait_fraction or 0) > MOST_CLIENT_WAIT:
        reason = Caveat(
            Kind.CLIENT_LIMITS,
            f"Agents spent {share:.0%} of their time waiting for the client, so the server's own rates are unknown.",
            "Split the agents over more processes with --workers, each with a core of its own.",
        )
        yield Spoilt(reason, (*_TASK_RATES, *_TASK_ENERGY, "output_tokens_per_s"), distorts_speed=True)


def _late_client(run: Run, summary: Summary) -> Iterator[Spoilt]:
    lag_s = run.info.median_loop_lag_s or 0
    ttfts_s = [step.ttft_s for step in run.steps if step.ttft_s is not None] if lag_s > MOST_USUAL_LAG_S else []
    if ttfts_s and lag_s > median(ttfts_s) / 10:
        reason = Caveat(
            Kind.CLIENT_LIMITS,
            f"The client usually saw a token {lag_s * 1000:.0f} ms late, so the times to the first token and between "
            "tokens are unknown.",
            "Split the agents over processes with --workers, or give loadgen a core of its own.",
        )
        yield Spoilt(reason, _TOKEN_TIMES, distorts_speed=True)


def _other_traffic(run: Run, summary: Summary) -> Iterator[Spoilt]:
    if has_other_traffic(run, summary):
        shared = "" if summary.captured else " The rates are what was left for our agents."
        reason = Caveat(
            Kind.OTHER_TRAFFIC,
            "The server's counters show other traffic that was not ours, so our own energy, preemptions and draft "
            f"acceptance are unknown.{shared}",
            "Measure a server that nobody else uses.",
        )
        yield Spoilt(reason, (*_FROM_COUNTERS, *_TASK_ENERGY, "joules", "mean_watts"), distorts_speed=True)


def _partial_counters(run: Run, summary: Summary) -> Iterator[Spoilt]:
    if min(_token_gaps(run)) < -TOLERANCE:
        reason = Caveat(
            Kind.NO_METRICS,
            "The server's counters show less work than our replies, so its metrics cover only part of this run, and "
            "the figures from them are unknown.",
            "Point --metrics-url at the server behind --url, or give each replica as a --url.",
        )
        counted_energy = (*_TASK_ENERGY, "joules", "mean_watts") if run.info.source == "simulated" else ()
        yield Spoilt(reason, (*_FROM_COUNTERS, *_GAUGES, *counted_energy, "kv_cache_tokens"), distorts_speed=False)


def _was_served(run: Run) -> bool:
    """Over HTTP, by a real server or a stand-in, which others can reach too."""
    return run.info.source == "measured" or "url" in run.info.settings


def _token_gaps(run: Run) -> Iterator[float]:
    """How much more the server counted than our replies did, as a share."""
    answered = [step for step in run.steps if not step.failed]
    totals = {
        counters.PROMPT_TOKENS: known_sum(step.prompt_tokens for step in answered),
        counters.OUTPUT_TOKENS: known_sum(step.output_tokens for step in answered),
    }
    for name, ours in totals.items():
        counted = (run.info.counters or {}).get(name)
        yield (counted - ours) / ours if counted is not None and ours and _was_served(run) else 0.0
