"""What the metrics alone say of each cause, before any simulation. Each rule gives a finding, or None."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import ceil
from statistics import fmean

from loadgen.analysis.run.reuse import label, stated_match_unit
from loadgen.core.records import ServerInfo
from loadgen.diagnosis.observed import Observed
from loadgen.diagnosis.results import Finding
from loadgen.diagnosis.traffic import Traffic, first_guess, warm_share

LEAST_GAIN = 0.1  # a cause that costs less is no finding
SOME_MISSES = 0.05  # of the prompt tokens, beyond the new ones
MANY_MISSES = 0.25  # agents also compact their history and start sub-agents, which is no fault
SOME_PREEMPTIONS = 0.01  # a request
FULL = 0.7  # of the cache: the sessions' lengths vary, so it overflows now and then from here on
LONGEST_PAUSE_S = 300  # of a person who is still at work
ONLY_GROW = "The gain assumes that each of an agent's prompts extends its last, which the metrics cannot show."
CAPTURE = "Ten minutes of `loadgen capture` would settle it."


@dataclass(frozen=True)
class Signs:
    observed: Observed
    server: ServerInfo  # one engine

    @cached_property
    def traffic(self) -> Traffic:
        return first_guess(self.observed, self.match_unit, caches=self.caches)

    @property
    def match_unit(self) -> int:
        return stated_match_unit(self.server) or 16

    @property
    def caches(self) -> bool:
        return self.server.cache_config.get("enable_prefix_caching") != "False"

    @property
    def needless_tokens(self) -> float:
        """Of an average prompt, those that were computed although a cache might have held them."""
        lost_to_blocks = self.match_unit * (1.5 if self.observed.acceptance else 0.5)
        return max(0.0, self.observed.uncached_tokens - self.traffic.new_tokens - lost_to_blocks)

    @property
    def needless_share(self) -> float:
        return self.needless_tokens / self.observed.prompt_tokens

    @property
    def cost_of_misses(self) -> float:
        """Roughly the share of the server's time that they take."""
        return self.prefilling * self.needless_tokens / max(self.observed.uncached_tokens, 1)

    @property
    def prefilling(self) -> float:
        """Roughly the share of its time in which it works on a prompt."""
        return min(1.0, self.observed.prefill_s * max(1, self.observed.in_flight) / self.observed.request_s)

    def fullness(self, requests: float) -> float | None:
        """Of a cache that holds so many sessions. A recurrent layer also keeps states for each."""
        traffic, size = self.traffic, self.server.kv_cache_tokens
        states = 6 * (label(self.server, "mamba_block_size") or 0) * self.caches
        own = traffic.prompt_tokens - traffic.shared_tokens * self.caches + traffic.output_tokens + states
        return size and (traffic.shared_tokens * self.caches + requests * own) / size

    @property
    def preempts(self) -> bool:
        return self.observed.preemptions_per_request > SOME_PREEMPTIONS

    @property
    def overflows(self) -> bool:
        return self.preempts or (self.fullness(self.traffic.agents) or 0) > FULL

    @property
    def lifetime_s(self) -> float | None:
        """How long an idle prefix stays, before new tokens have pushed it out."""
        observed, size = self.observed, self.server.kv_cache_tokens
        used = observed.kv_usage or min(1.0, self.fullness(observed.running) or 0)
        return size and size * (1 - used) / (
            observed.requests_per_s * (observed.uncached_tokens + observed.output_tokens)
        )

    @property
    def batch_limit(self) -> int | None:
        """The --max-num-seqs that requests wait behind, where neither memory nor others' prompts explain their wait."""
        observed = self.observed
        room = (observed.kv_usage or self.fullness(observed.running + 1) or 0) < FULL
        if observed.queue_s < LEAST_GAIN * observed.request_s or self.preempts or not room:
            return None
        if observed.most_running:
            return observed.most_running if observed.running > 0.75 * observed.most_running else None
        return ceil(observed.running - 0.15) if self.prefilling < 0.75 else None


def suspects(signs: Signs) -> Iterator[tuple[Finding, float]]:
    """Each with a rough share of the time that it costs, by which to order them where nothing is simulated."""
    observed = signs.observed
    if not signs.caches:
        yield caching_off(signs), signs.cost_of_misses
    elif signs.overflows and (signs.preempts or signs.needless_share > SOME_MISSES):
        yield (
            evictions(signs, certain=signs.preempts or (signs.fullness(observed.in_flight) or 0) > 1),
            max(signs.cost_of_misses, observed.queue_s / observed.request_s),
        )
    elif signs.needless_share > MANY_MISSES:
        yield changing_prompts(signs), signs.cost_of_misses
    if signs.batch_limit:
        yield queueing(signs, signs.batch_limit), observed.queue_s / observed.request_s
    if observed.acceptance:  # assumed: a draft makes a step a fifth longer
        cost = 1 + 0.2 * len(observed.acceptance) * observed.drafted_fraction
        yield speculation_loses(signs), 1 - (1 + sum(observed.acceptance)) / cost
    if max(observed.in_flight_by_replica) > 1.5 * observed.in_flight + 1:
        loads = observed.in_flight_by_replica
        yield uneven_replicas(signs), 1 - fmean(min(load, observed.in_flight) for load in loads) / observed.in_flight


def _cached(observed: Observed) -> str:
    return f"{observed.cached_fraction:.0%} of the prompt tokens came from the cache"


def caching_off(signs: Signs) -> Finding:
    observed = signs.observed
    return Finding(
        cause="prefix_caching_off",
        evidence=f"Each request computes all {observed.prompt_tokens:,.0f} tokens of its prompt.",
        cure="Turn prefix caching on.",
        flags=["--enable-prefix-caching"],
        doubt=f"{ONLY_GROW} {CAPTURE}",
    )


def evictions(signs: Signs, *, certain: bool) -> Finding:
    observed, size = signs.observed, signs.server.kv_cache_tokens
    facts = [f"Only {_cached(observed)}." if signs.needless_share > SOME_MISSES else ""]
    if size:
        whose = "On average, a replica's" if observed.replicas > 1 else "The"
        facts.append(
            f"{whose} cache holds {size:,} tokens, for about {observed.in_flight:,.1f} requests in flight "
            f"with {observed.prompt_tokens:,.0f} prompt tokens each."
        )
    if signs.preempts:
        facts.append(f"There were {100 * observed.preemptions_per_request:,.1f} preemptions for every 100 requests.")
    finding = Finding(
        cause="evictions",
        evidence=" ".join(filter(None, facts)),
        cure="Give the KV cache more room, with `--kv-offloading-size` or `--kv-cache-dtype fp8`.",
    )
    if not certain or observed.cached_fraction < 0.03:
        finding.could_be = ["changing_prompts"]
        finding.doubt = (
            f"Prompts that change would leave the same metrics, and more room would then gain nothing. {CAPTURE}"
        )
    elif (warm_share(observed) or 0) < 0.1:
        finding.doubt = f"{ONLY_GROW} {CAPTURE}"
    return finding


def changing_prompts(signs: Signs) -> Finding:
    observed, lifetime_s = signs.observed, signs.lifetime_s
    others = {"new_text": "prompts that are new each time"}
    if lifetime_s is None or lifetime_s < LONGEST_PAUSE_S:
        others["evictions"] = (
            f"agents that pause for longer than {'that' if lifetime_s else 'the cache keeps a prefix'}"
        )
    if observed.replicas > 1:
        others["scattered_sessions"] = "a balancer that sends a session's steps to several replicas"
    stays = f", although an idle prefix stays in it for about {lifetime_s:,.0f} s" if lifetime_s else ""
    return Finding(
        cause="changing_prompts",
        evidence=f"Only {_cached(observed)}{stays}.",
        cure="Keep the start of each prompt unchanged. Look for a time, an id or an order of tools that varies.",
        could_be=list(others),
        doubt=f"The metrics cannot tell this from {', or from '.join(others.values())}. {CAPTURE}",
    )


def queueing(signs: Signs, limit: int) -> Finding:
    observed = signs.observed
    wanted = 1 << ceil(1.25 * max(observed.in_flight_by_replica)).bit_length()
    return Finding(
        cause="queueing",
        evidence=f"A request waits for {observed.queue_s:,.1f} s of its {observed.request_s:,.1f} s. No more than "
        f"{limit} run at once, of {observed.in_flight:,.1f} in flight, although the KV cache has room.",
        cure="Let more requests run at once.",
        flags=["--max-num-seqs", str(wanted)],
    )


def speculation_loses(signs: Signs) -> Finding:
    observed = signs.observed
    return Finding(
        cause="speculation_loses",
        evidence=f"At a depth of {len(observed.acceptance)}, a step yields {1 + sum(observed.acceptance):.2f} "
        "tokens. The drafts also take time and KV memory.",
        cure="Take `--speculative-config` and its dotted keys off the line. `loadgen plan` also tries other depths.",
        flags=["--speculative-config", "None"],
    )


def uneven_replicas(signs: Signs) -> Finding:
    loads = signs.observed.in_flight_by_replica
    return Finding(
        cause="uneven_replicas",
        evidence=f"The busiest of {len(loads)} replicas has {max(loads):,.1f} requests in flight, "
        f"and the idlest {min(loads):,.1f}.",
        cure="Have the balancer give each new session to the replica with the fewest, and keep it there.",
    )
