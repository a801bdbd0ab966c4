"""What a reader must know before trusting a summary: one function a concern, each naming the cure."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from statistics import median

from loadgen.analysis.run.cures import NO_USAGE_CURE, cures_for, no_cached_count
from loadgen.analysis.run.open_loop import is_open_loop
from loadgen.analysis.run.reuse import with_previous
from loadgen.analysis.run.server_counters import counter_ratio, moved
from loadgen.analysis.run.spoilt_figures import MOST_CLIENT_WAIT, TOLERANCE, others_requests, spoilt_figures
from loadgen.analysis.run.summary import Summary
from loadgen.analysis.run.unsolved import early_endings
from loadgen.core.records import TOO_LONG, Run
from loadgen.core.shape import shared_tokens
from loadgen.core.vllm import counters
from loadgen.core.warnings import Caveat, Kind

MIN_TASKS_PER_AGENT = 5
NOTABLE_MARGIN = 0.035  # a window ends at 3%, and its last replies move that a little
NOTICEABLE_LAG_S = 0.02
UNFINISHED_TASKS_LISTED = 10
MIN_QUEUED_SAMPLES = 5
FULL_CACHE = 0.9
SHARE_AT_THE_PEAK = 0.8
DEFAULT_MAX_NUM_SEQS = 128  # the least that vLLM chooses for any card
SHORTEST_NOTABLE_PREFIX = 32  # less is only the chat template's opening


def warnings_for(run: Run, summary: Summary) -> list[Caveat]:
    failures = [text for check in (_partial, _lost_tasks) for text in check(run, summary)]
    withheld = [spoilt.reason for spoilt in spoilt_figures(run, summary)]
    pacing = () if summary.captured else (_overload, _capped) if is_open_loop(run) else (_few_tasks,)
    pacing = (_wide_interval,) if run.info.window else pacing
    about_server = (_slight_traffic, _hit_rate_gap, _queueing, _prefix_under_a_block)
    checks = (*pacing, _compactions, _forced_text, _cut_replies, *about_server, _client_delays, _unknown_figures)
    notes = [text for check in checks for text in check(run, summary)]
    return list(dict.fromkeys([*failures, *withheld, *run.info.warnings, *notes]))


def distortions(run: Run, summary: Summary) -> list[Caveat]:
    """The reasons for which a run says nothing about how fast its server is."""
    return [spoilt.reason for spoilt in spoilt_figures(run, summary) if spoilt.distorts_speed]


def _partial(run: Run, summary: Summary) -> Iterator[Caveat]:
    if not summary.partial:
        return
    causes = {"interrupted": "It was interrupted.", "incomplete": "It was killed, or is still going."}
    text = f"This run is partial. {run.info.stop_reason or causes.get(summary.status, 'It failed.')}"
    unfinished = [str(task.task) for task in run.tasks if task.outcome == "unfinished"]
    if run.info.window and not summary.wall_s:
        text = f"{text.rstrip('.')}. It ended in or just after its warm-up, so nothing was measured."
    elif unfinished and not run.info.window:
        more = " and more" if len(unfinished) > UNFINISHED_TASKS_LISTED else ""
        listed = ", ".join(unfinished[:UNFINISHED_TASKS_LISTED])
        text += f" Unfinished tasks ({listed}{more}) are not counted, though the time that they took is."
    yield Caveat(Kind.PARTIAL, text)


def _lost_tasks(run: Run, summary: Summary) -> Iterator[Caveat]:
    if summary.captured:
        yield from _failed_requests(run)
        return
    for kind, count in summary.errors.items():
        example = next(step.error for step in run.steps if step.failed and (step.error_kind or "other") == kind)
        flag = "--rate" if run.info.settings.get("rate") else "--agents"
        cure = {"rate_limited": f"Lower {flag}, or raise the gateway's limit.", "timeout": "Raise --timeout."}
        cause = f'{_tasks(count)} ended in an error of kind {kind}, such as "{example}".'
        yield Caveat(Kind.FAILED_TASKS, cause, cure.get(kind, ""))
    if summary.too_long:
        yield Caveat(
            Kind.TOO_LONG,
            f"{_tasks(summary.too_long)} grew too long for the server's context, and did not complete.",
            f"{cures_for(run.info.server).longer_context}.",
        )
    yield from early_endings(run)
    if at_limit := summary.endings.get("step_limit"):
        yield Caveat(Kind.STEP_LIMIT, f"{_tasks(at_limit)} reached the step limit unsolved.", "--max-steps raises it.")
    if cut := summary.endings.get("output_limit"):
        yield Caveat(
            Kind.CUT_REPLIES,
            f"{_tasks(cut)} ended on a reply that the output limit cut short.",
            "--max-tokens raises it.",
        )


def _few_tasks(run: Run, summary: Summary) -> Iterator[Caveat]:
    if summary.tasks and len(run.tasks) < MIN_TASKS_PER_AGENT * summary.agents:
        cure = f"Use --limit {MIN_TASKS_PER_AGENT * summary.agents} or more, or --duration."
        if run.info.settings.get("trace"):
            cure = "Replay more tasks, or lower --agents."
        yield Caveat(
            Kind.FEW_TASKS,
            f"{_tasks(len(run.tasks))} for {summary.agents:,} agent{'s' * (summary.agents != 1)} is under five "
            "tasks an agent, so the rates are those of this batch, with its start and its tail. A steady load "
            "may reach more.",
            cure,
        )


def _wide_interval(run: Run, summary: Summary) -> Iterator[Caveat]:
    if not summary.tasks and not summary.partial and not summary.errors:
        yield Caveat(Kind.NOT_STEADY, "No request fell in the window, so it has no rate.", "Give a longer --duration.")
    elif summary.tasks_per_hour and (margin := summary.rate.margin) > NOTABLE_MARGIN:
        known = f"only within {margin:.0%}" if summary.tasks_per_hour_interval else "from too few steps for an interval"
        yield Caveat(Kind.NOT_STEADY, f"The window gives the rate {known}.", "A longer --duration narrows that.")


def _compactions(run: Run, summary: Summary) -> Iterator[Caveat]:
    if summary.compactions or (run.info.window and run.info.window.compacted_for):
        yield Caveat(
            Kind.ASSUMED,
            "Sessions that outgrow the server's context had their history summarised, as an agent would. That call's "
            "time is counted, but not the steps that an agent may repeat for what it forgot.",
            "`loadgen inspect` gives the context that they need.",
        )


def _overload(run: Run, summary: Summary) -> Iterator[Caveat]:
    if summary.overloaded:
        slower = "Lower --rate" if run.info.settings.get("rate") else "Raise --time-scale"
        yield Caveat(
            Kind.OVERLOADED,
            "Overloaded: tasks arrived faster than they ended, and the backlog kept growing. Task times and their "
            "percentiles then depend on the run's length, and a longer run gives worse ones.",
            f"{slower}.",
        )
    elif summary.overloaded is None and summary.tasks and not summary.partial:
        yield Caveat(
            Kind.NOT_STEADY,
            f"{_tasks(len(run.tasks))} cannot show whether the server keeps up with these arrivals, so task times "
            "may still be growing.",
            "Run for longer, with --limit or --duration.",
        )


def _capped(run: Run, summary: Summary) -> Iterator[Caveat]:
    if summary.tasks_under_way and summary.tasks_under_way.peak > summary.agents:
        yield Caveat(
            Kind.CLIENT_LIMITS,
            f"Up to {summary.tasks_under_way.peak:,.0f} tasks were under way and --agents allows "
            f"{summary.agents:,}, so some waited in the client, not at the server. That wait is part of their "
            "task time.",
            "Raise --agents, unless your own service has such a cap.",
        )


def _forced_text(run: Run, summary: Summary) -> Iterator[Caveat]:
    synthetic = any("synthetic" in argument for argument in run.info.server.args or ())
    drafted = summary.source == "measured" and summary.acceptance_rate is not None
    if drafted and synthetic:
        yield Caveat(
            Kind.FORCED_ACCEPTANCE, "Draft acceptance was set by the server's synthetic rates, not by its model."
        )
    elif drafted and summary.workload in ("scripted", "trace"):
        yield Caveat(
            Kind.FORCED_ACCEPTANCE,
            "Draft acceptance was measured on replies of a forced length. On the model's own replies it will differ.",
        )


def _cut_replies(run: Run, summary: Summary) -> Iterator[Caveat]:
    cut = [step for step in run.steps if step.finish_reason == "length" and not step.failed]
    if cut and summary.workload == "natural":
        whose = "--max-tokens" if run.info.settings.get("max_tokens") else "their limit"
        yield Caveat(
            Kind.CUT_REPLIES,
            f"{len(cut):,} of {len(run.steps):,} replies were cut at {whose}, after at most "
            f"{max(step.output_tokens or 0 for step in cut):,} tokens.",
            "A higher --max-tokens lets them end.",
        )


def _slight_traffic(run: Run, summary: Summary) -> Iterator[Caveat]:
    if not summary.other_traffic and (requests := others_requests(run, summary)):
        yield Caveat(
            Kind.OTHER_TRAFFIC,
            f"The server also had traffic that was not ours ({requests:,.0f} of its requests), but that was under "
            f"{TOLERANCE:.0%} of its work.",
        )


def _hit_rate_gap(run: Run, summary: Summary) -> Iterator[Caveat]:
    hit_rate, cached_fraction = summary.prefix_cache_hit_rate, summary.cached_fraction
    if hit_rate is None or cached_fraction is None or summary.source != "measured" or summary.partial or summary.errors:
        return
    if run.info.window:  # the counters are read a moment from its edges
        return
    elsewhere = (moved(run.info, counters.EXTERNAL_HITS) or 0) / (summary.prompt_tokens or 1)
    if abs(hit_rate + elsewhere - cached_fraction) > TOLERANCE:
        yield Caveat(
            Kind.UNKNOWN_FIGURE,
            f"The server's prefix-cache hit rate ({hit_rate:.0%}) differs from the cached fraction in its replies "
            f"({cached_fraction:.0%}), because it counts some lookups again.",
            "Trust the cached fraction.",
        )


def _client_delays(run: Run, summary: Summary) -> Iterator[Caveat]:
    """Those too small to spoil a figure, each with the most that it can have cost."""
    cure = "Split the agents over processes with --workers, or give loadgen a core of its own."
    lag_s = summary.loop_lag_s or 0
    if lag_s > NOTICEABLE_LAG_S and summary.ttft_s and lag_s > summary.ttft_s.p50 / 10:
        yield Caveat(
            Kind.CLIENT_LIMITS,
            f"The client's event loop lagged by {lag_s * 1000:.0f} ms at p99, which the p99 times may include.",
            cure,
        )
    if 0 < (share := run.info.client_wait_fraction or 0) <= MOST_CLIENT_WAIT:
        yield Caveat(
            Kind.CLIENT_LIMITS,
            f"Agents spent {share:.0%} of their time waiting for the client, so rates may be that much low.",
            cure,
        )


def _unknown_figures(run: Run, summary: Summary) -> Iterator[Caveat]:
    if not summary.steps:
        return
    if summary.prompt_tokens is None or summary.output_tokens is None:
        stripped = Caveat(
            Kind.UNKNOWN_FIGURE,
            "Replies came without usage, so token counts are unknown.",
            "Let stream_options through the gateway.",
        )
        yield _missing_usage(run) if summary.captured else stripped
    elif summary.cached_tokens is None:
        yield _why_no_cached_count(run)
    if summary.block_size is None and summary.workload != "plain":
        cure = "Start the replicas with the same flags." if _blocks_differ(run) else "Give --block-size."
        yield Caveat(Kind.UNKNOWN_FIGURE, "The KV block size is unknown, and so is reuse.", cure)
    if all(step.ttft_s is None for step in run.steps):
        why = "No reply was streamed" if summary.captured else "No reply held any text"
        yield Caveat(Kind.UNKNOWN_FIGURE, f"{why}, so the time to the first token is unknown.")
    if run.info.status == "running":
        yield Caveat(
            Kind.UNKNOWN_FIGURE,
            "The server's counters and the energy are read at a run's end, so here they are unknown.",
        )
    elif run.info.joules is None:
        why = run.info.why_no_energy or "Run on the server's machine, or give --dcgm-url."
        yield Caveat(Kind.NO_ENERGY, "Energy was not measured.", why)


def _why_no_cached_count(run: Run) -> Caveat:
    if not (wrong := [step for step in run.steps if step.overcounted]):
        return no_cached_count(run.info.server)
    return Caveat(
        Kind.UNKNOWN_FIGURE,
        f"{len(wrong):,} of the replies claimed more cached tokens than their prompts had, such as "
        f"{wrong[0].cached_tokens:,} of {wrong[0].prompt_tokens:,}, so reuse is unknown.",
        "If a gateway rewrites the usage, load the server directly.",
    )


def _blocks_differ(run: Run) -> bool:
    return len({replica.server.block_size for replica in run.info.replicas} - {None}) > 1


def _tasks(count: int) -> str:
    return f"{count:,} task" + "s" * (count != 1)


def _queueing(run: Run, summary: Summary) -> Iterator[Caveat]:
    """Requests also wait while others are prefilled, as all do at the start. That is no limit on how many run."""
    read = [sample for sample in run.samples if sample.running is not None and sample.waiting is not None]
    queued = [(sample.running, sample.kv_usage or 0) for sample in read if sample.waiting and sample.running]
    if not summary.running or len(queued) < max(MIN_QUEUED_SAMPLES, len(read) / 2):
        return
    if summary.captured:  # its conversations may be idle, so their number says nothing of how many waited
        return
    peak, engines = summary.running.peak, run.info.server.engines
    busy = min(summary.agents, summary.tasks_under_way.peak) if summary.tasks_under_way else summary.agents
    if peak >= busy:
        return
    held = f"The server ran at most {peak:.0f} of {busy:.0f} agents at once, and the rest waited"
    if median(usage * (1 + engines / running) for running, usage in queued) >= FULL_CACHE:
        yield Caveat(
            Kind.QUEUEING,
            f"{held}, because its KV cache had no room for another.",
            "Give it a larger cache, or less load.",
        )
    elif sum(running == peak for running, _ in queued) >= SHARE_AT_THE_PEAK * len(queued) and _may_be_capped(run, peak):
        yield Caveat(Kind.QUEUEING, f"{held}, although its KV cache had room.", "That points to its --max-num-seqs.")


def _may_be_capped(run: Run, peak: float) -> bool:
    if not (args := run.info.server.args):
        return peak > 2 * run.info.server.engines  # as many as share a step when long prompts are prefilled in turn
    caps = [value for flag, value in pairwise(args) if flag == "--max-num-seqs" and value.isdecimal()]
    return peak >= (int(caps[-1]) if caps else DEFAULT_MAX_NUM_SEQS)


def _prefix_under_a_block(run: Run, summary: Summary) -> Iterator[Caveat]:
    """Where most of what requests share is too short for the cache to hold."""
    if not (unit := summary.match_unit) or summary.cached_tokens is None or not summary.prompt_tokens:
        return
    if summary.cached_tokens > summary.prompt_tokens / 2 or (summary.rewritten_fraction or 0) > 1 / 2:
        return  # where the workload rewrites its history, that is the cause, and the verdict names it
    least = 2 * unit if summary.acceptance_rate is not None and not summary.cached_tokens else unit
    shared = _shared_prefixes(run)
    short = [tokens for tokens in shared if SHORTEST_NOTABLE_PREFIX <= tokens < least]
    if sum(short) <= max(summary.cached_tokens, sum(shared) - sum(short), summary.prompt_tokens / 100):
        return
    dropped = ", of which MTP and EAGLE drop the last" if max(short) >= unit else ""
    cure = "A larger cache will not help, but a shared prefix of more than a block would be found."
    if summary.rewritten_fraction is not None and unit > SHORTEST_NOTABLE_PREFIX:
        cure = "A larger cache will not help. On a hybrid model, vLLM's --prefix-match-unit matches in smaller units."
    yield Caveat(
        Kind.LOST_REUSE,
        f"{'Little' if summary.cached_tokens else 'Nothing'} was cached, because requests share a prefix of only "
        f"about {median(short):,.0f} tokens, and this server matches whole blocks of {unit:,}{dropped}.",
        cure,
    )


def _shared_prefixes(run: Run) -> list[int]:
    """What each request has in common with the step before it, or a task's first with another task's."""
    openings = sorted(shape.steps[0].prompt for shape in run.workload if shape.steps)
    later = (
        (previous.prompt_tokens or 1) - 1 if step.shared_tokens is None else step.shared_tokens
        for step, previous in with_previous(run.steps)
    )
    return [*(shared_tokens(*pair) for pair in pairwise(openings)), *later]


def _failed_requests(run: Run) -> Iterator[Caveat]:
    failures = Counter((step.error_kind, str(step.error).rstrip(".")) for step in run.steps if step.failed)
    for (kind, error), count in failures.most_common():
        cure = f"{cures_for(run.info.server).longer_context}." if kind == TOO_LONG else ""
        cause = f'{count:,} of the requests ended with "{error}". Their tokens are not counted.'
        yield Caveat(Kind.FAILED_TASKS, cause, cure)


def _missing_usage(run: Run) -> Caveat:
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
