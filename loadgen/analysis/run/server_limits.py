"""Limits of the server that a run met, each named only where the records show it."""

from collections.abc import Iterator
from itertools import pairwise
from statistics import median

from loadgen.analysis.run.reuse import with_previous
from loadgen.analysis.run.summary import Summary
from loadgen.core.records import Run
from loadgen.core.shape import shared_tokens
from loadgen.core.warnings import Caveat, Kind

MIN_QUEUED_SAMPLES = 5
FULL_CACHE = 0.9
SHARE_AT_THE_PEAK = 0.8
DEFAULT_MAX_NUM_SEQS = 128  # the least that vLLM chooses for any card
SHORTEST_NOTABLE_PREFIX = 32  # less is only the chat template's opening


def queueing(run: Run, summary: Summary) -> Iterator[Caveat]:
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


def prefix_under_a_block(run: Run, summary: Summary) -> Iterator[Caveat]:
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
