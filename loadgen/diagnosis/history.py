"""vLLM's metrics over time, engine by engine, whichever source they came from and however it renamed them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from math import inf

from loadgen.live.telemetry.metrics import OLD_NAMES

CACHE_CONFIG = "cache_config_info"
REQUEST_TIME = "e2e_request_latency_seconds_sum"
GAUGES = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
_COUNTERS = (
    *("prefix_cache_queries", "prefix_cache_hits", "external_prefix_cache_hits", "num_preemptions"),
    *("spec_decode_num_drafts", "spec_decode_num_accepted_tokens_per_pos", "generation_tokens"),
    "iteration_tokens_total_count",
)
_MEANS = (
    *("request_prompt_tokens", "request_generation_tokens", "time_to_first_token_seconds"),
    *(f"request_{phase}_time_seconds" for phase in ("queue", "prefill", "decode")),
    "e2e_request_latency_seconds",
)
_WANTED = {
    CACHE_CONFIG,
    *GAUGES,
    *_COUNTERS,
    *(f"{name}_{part}" for name in _MEANS for part in ("sum", "count")),
    *(f"request_{name}_tokens_bucket" for name in ("prompt", "prefill_kv_computed")),
}
_PREFIX = re.compile(r"(?:^|[_:.])vllm[_:.]")  # Ray and OpenTelemetry put words before it, or drop the colon

Points = list[tuple[float, float]]


def _bare(name: str) -> str:
    """Exporters also add or drop `_total`, and some leave it out of the middle of a name."""
    bare = _PREFIX.split(name, maxsplit=1)[-1].removesuffix("_total")
    return "iteration_tokens_total_count" if bare == "iteration_tokens_count" else bare


_RENAMED = {_bare(old): _bare(new) for old, new in OLD_NAMES.items()}


def wanted_names(names: Iterable[str]) -> dict[str, str]:
    """From a source's own names to ours. Of two names for one metric, today's is taken."""
    bare = {name: _bare(name) for name in sorted(names) if _PREFIX.search(name)}
    renamed = {_RENAMED[short]: name for name, short in bare.items() if short in _RENAMED}
    today = {short: name for name, short in bare.items() if short in _WANTED}
    return {name: short for short, name in (renamed | today).items()}


@dataclass
class EngineHistory:
    """One engine of one process. It has a cache of its own."""

    model: str | None = None
    cache_config: dict[str, str] = field(default_factory=dict)
    alive: tuple[float, float] = (-inf, inf)  # at least, in Unix time
    since_start: bool = False  # its counters count whole, and not from their first reading
    # By name, then by bucket or draft position. A metric with neither has the key 0.
    series: dict[str, dict[float, Points]] = field(default_factory=lambda: defaultdict(lambda: defaultdict(list)))

    def add(self, name: str, labels: Mapping[str, str], points: Points) -> None:
        """Points that are no newer than the last are those of a second scraper of the same server."""
        self.model = labels.get("model_name", self.model)
        if name == CACHE_CONFIG:
            self.cache_config = dict(labels)
            return
        known = self.series[name][float(labels.get("le") or labels.get("position") or 0)]
        last = known[-1][0] if known else -inf
        known += (point for point in points if point[0] > last)

    def values(self, name: str) -> list[float]:
        return [value for _, value in self.series[name][0]] if name in self.series else []

    def moved_by_key(self, name: str) -> dict[float, float]:
        """A counter that falls has been reset by a restart, and has counted from 0 since."""
        moved = {}
        for key, points in sorted(self.series.get(name, {}).items()):
            values = [0.0] * self.since_start + [value for _, value in points]
            moved[key] = sum(after - before if after >= before else after for before, after in pairwise(values))
        return moved

    def moved(self, name: str) -> float:
        return sum(self.moved_by_key(name).values())

    @property
    def requests(self) -> float:
        return self.moved("e2e_request_latency_seconds_count")

    @property
    def resets(self) -> int:
        return sum(after < before for before, after in pairwise(self.values(REQUEST_TIME)))

    @property
    def batch(self) -> float | None:
        """How many requests a step served, on average. Each of them gets one token and its accepted drafts."""
        steps = self.moved("iteration_tokens_total_count")
        served = self.moved("generation_tokens") - self.moved("spec_decode_num_accepted_tokens_per_pos")
        return max(1.0, served / steps) if steps else None
