"""Agents' sessions that would leave the observed figures. The metrics give lengths and loads; the rest is assumed."""

from itertools import accumulate, pairwise
from math import exp, log, sqrt
from random import Random
from statistics import NormalDist, fmean

from msgspec import Struct
from msgspec.structs import replace

from loadgen.core.shape import Segment, StepShape, TaskShape
from loadgen.diagnosis.observed import Buckets, Observed

SESSIONS = 24
MOST_STEPS = 120
ASSUMED_PAUSE_S = 0.3  # of a tool, where no gauge tells
STEPS_UNDERCOUNT = 1.4  # assumed: small batches make more steps a second, so the mean batch understates the load
SHARED_SHARE = 0.9  # assumed: of a first prompt, the system prompt and the tools
REPLY_SPREAD = 0.8  # assumed: the standard deviation of the logarithm
WARM_WITHIN = 4  # a request that computes no more than so many usual steps' growth has found its history


class Traffic(Struct, frozen=True, kw_only=True):
    """Of one replica. Each prompt extends the one before, unless it is among those that change."""

    agents: int
    pause_s: float
    shared_tokens: int  # that open every session of a kind
    kinds: int = 1  # of session, each with its own system prompt
    first_prompt_tokens: int
    prompt_tokens: int
    growth_tokens: int  # from one step to the next
    output_tokens: int
    changing_fraction: float = 0.0  # of the steps: their prompt differs from the last, right after the shared tokens

    @property
    def mean_steps(self) -> float:
        """Sessions take from 0.4 to 1.6 times as many, and the longer ones send more of the prompts."""
        return min(
            MOST_STEPS, max(1.0, (1 + 2 * (self.prompt_tokens - self.first_prompt_tokens) / self.growth_tokens) / 1.12)
        )

    @property
    def new_tokens(self) -> float:
        """Of an average prompt, those that no cache could hold."""
        return (
            self.growth_tokens + (self.first_prompt_tokens - self.shared_tokens - self.growth_tokens) / self.mean_steps
        )

    @property
    def held_tokens(self) -> float:
        """What a cache must hold for every agent to find its history."""
        own = self.prompt_tokens - self.shared_tokens + self.output_tokens
        return self.kinds * self.shared_tokens + self.agents * own

    def shapes(self, context: int | None) -> list[TaskShape]:
        rng = Random(0)
        counts = [max(1, round(self.mean_steps * (0.4 + 1.2 * (task + 0.5) / SESSIONS))) for task in range(SESSIONS)]
        mean_step = fmean(step for count in counts for step in range(count))
        growth = min(2 * self.growth_tokens, (self.prompt_tokens - self.first_prompt_tokens) / (mean_step or 1))
        first = self.prompt_tokens - growth * mean_step
        quantiles = [(place + 0.5) / sum(counts) for place in range(sum(counts))]
        replies = _with_mean(self.output_tokens, [exp(REPLY_SPREAD * NormalDist().inv_cdf(q)) for q in quantiles], rng)
        pauses = _with_mean(self.pause_s, [-log(q) for q in quantiles], rng)
        changes = _with_mean(self.changing_fraction, [q < self.changing_fraction for q in quantiles], rng)
        shapes = []
        for task, count in enumerate(counts):
            steps = []
            for step, version in enumerate(accumulate(changes.pop() > 0 for _ in range(count))):
                reply = max(1, min(round(replies.pop()), (context or 10**9) // 4))
                tokens = min(round(first + growth * step), (context or 10**9) - reply - 1)
                shared = min(self.shared_tokens, tokens - 1)
                prompt = (Segment(f"system {task % self.kinds}", shared),) * bool(shared) + (
                    Segment(f"{task}.{version:d}", tokens - shared),
                )
                steps.append(StepShape(prompt, Segment(f"{task}.{step}:out", reply), round(pauses.pop(), 3)))
            shapes.append(TaskShape(task, "fitted", tuple(steps)))
        return shapes


def _with_mean(mean: float, values: list[float], rng: Random) -> list[float]:
    scale = mean / (fmean(values) or 1)
    return rng.sample([value * scale for value in values], len(values))


def usual_growth(prompt_tokens: float) -> float:
    """Assumed, from agents whose prompts range from a few thousand tokens to over 100,000: longer ones add more."""
    return float(min(8 * prompt_tokens**0.47, prompt_tokens / 3))


def warm_share(observed: Observed) -> float | None:
    """Of the requests, those that found nearly all of their history in the cache."""
    most = min(WARM_WITHIN * usual_growth(observed.prompt_tokens), observed.prompt_tokens / 3)
    within = [share for bound, share in observed.uncached_buckets if bound <= most * sqrt(2)]
    return within[-1] if within else None


def first_guess(observed: Observed, match_unit: int, *, caches: bool) -> Traffic:
    """Sessions whose prompts only grow."""
    prompt, usual = observed.prompt_tokens, usual_growth(observed.prompt_tokens)
    growth = usual
    if (warm := warm_share(observed) or 0) > 0.15:
        growth = min(max(_mean_of_lowest(observed.uncached_buckets, warm) - match_unit / 2, usual / 3), 2 * usual)
    first = prompt / 3
    if observed.prompt_buckets:  # by the fifth that are shortest, but not by the shortest, which may be pings
        lowest, low = (share * _mean_of_lowest(observed.prompt_buckets, share) for share in (0.1, 0.3))
        first = max(prompt / 10, 1.3 * (low - lowest) / 0.2 - 0.3 * prompt)
    first = min(first, max(prompt - 2 * growth, prompt / 2))
    shared = SHARED_SHARE * first
    if caches:  # a busy server keeps the shared tokens, whatever else it loses
        shared = min(shared, observed.cached_fraction * (prompt + 4 * match_unit))
    paused = ASSUMED_PAUSE_S * observed.requests_per_s if observed.paused is None else observed.paused
    agents = max(1, round(observed.in_flight + paused), int(observed.in_flight + 0.8))
    traffic = Traffic(
        agents=agents,
        pause_s=0,
        shared_tokens=round(shared),
        first_prompt_tokens=max(round(shared) + 1, round(first)),
        prompt_tokens=max(2, round(prompt)),
        growth_tokens=max(1, round(growth)),
        output_tokens=max(1, round(observed.output_tokens)),
    )
    return with_agents(traffic, observed, agents)


def with_agents(traffic: Traffic, observed: Observed, agents: int) -> Traffic:
    """They pause for as long as leaves the observed number of requests in flight."""
    in_flight = observed.in_flight
    if observed.paused is None:
        in_flight = max(
            in_flight, min(STEPS_UNDERCOUNT * in_flight, agents - ASSUMED_PAUSE_S * observed.requests_per_s)
        )
    pause_s = max(0.0, agents - in_flight) * observed.request_s / in_flight
    return replace(traffic, agents=agents, pause_s=round(pause_s, 3))


def sharing(traffic: Traffic, tokens: float) -> Traffic:
    first = max(traffic.first_prompt_tokens, round(tokens) + 1)
    return replace(traffic, shared_tokens=round(tokens), first_prompt_tokens=first)


def _mean_of_lowest(buckets: Buckets, share: float) -> float:
    """Each bucket counts by the middle of its bounds' logarithms."""
    total = 0.0
    for (low, below), (high, up_to) in pairwise([(1.0, 0.0), *buckets]):
        total += sqrt(low * high) * (min(up_to, share) - min(below, share))
    return total / share
