"""Reading vLLM's /metrics page, across engines, renamed metrics and restarts."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import fmean

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from loadgen.core.records import ServerInfo, known_sum
from loadgen.core.vllm import counters

SIMULATED_JOULES = "loadgen:simulated_energy_joules_total"

_KV_USAGE = "vllm:kv_cache_usage_perc"
_RUNNING = "vllm:num_requests_running"
_WAITING = "vllm:num_requests_waiting"
_CACHE_CONFIG = "vllm:cache_config_info"
OLD_NAMES = {
    "vllm:gpu_prefix_cache_queries_total": counters.CACHE_QUERIES,
    "vllm:gpu_prefix_cache_hits_total": counters.CACHE_HITS,
    "vllm:gpu_cache_usage_perc": _KV_USAGE,
}
_ORIGIN_LABELS = ("engine", "model_name")

# Histograms are nine tenths of the page, and parsing them would stall the event loop for milliseconds.
_WANTED_LINE = re.compile(
    r"^(?:vllm|loadgen):(?:\w+_total|\w+_usage_perc|num_requests_running|num_requests_waiting|cache_config_info)[{ ].*",
    re.MULTILINE,
)

Series = tuple[str, tuple[tuple[str, str], ...]]


def read_samples(page: str, wanted_line: re.Pattern[str]) -> Iterator[Sample]:
    """Raises ValueError on a page that is not Prometheus text."""
    for family in text_string_to_metric_families("\n".join(wanted_line.findall(page))):
        yield from (sample for sample in family.samples if abs(sample.value) < float("inf"))


@dataclass
class Scrape:
    totals: dict[Series, float] = field(default_factory=dict)
    gauges: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    cache_configs: list[dict[str, str]] = field(default_factory=list)

    @classmethod
    def parse(cls, page: str) -> "Scrape":
        scrape = cls()
        samples = list(read_samples(page, _WANTED_LINE))
        names = {sample.name for sample in samples}
        for sample in samples:
            name = OLD_NAMES.get(sample.name, sample.name)
            if name != sample.name and name in names:
                continue
            if name == _CACHE_CONFIG:
                scrape.cache_configs.append(sample.labels)
            elif name.endswith("_total"):
                scrape.totals[name, tuple(sorted(sample.labels.items()))] = sample.value
            else:
                scrape.gauges[name].append(sample.value)
        return scrape

    @property
    def kv_usage(self) -> float | None:
        return fmean(self.gauges[_KV_USAGE]) if self.gauges[_KV_USAGE] else None

    @property
    def running(self) -> float | None:
        return known_sum(self.gauges[_RUNNING])

    @property
    def waiting(self) -> float | None:
        return known_sum(self.gauges[_WAITING])

    def total(self, name: str) -> float | None:
        return known_sum(value for (series, _), value in self.totals.items() if series == name)

    def describe_cache(self, server: ServerInfo) -> None:
        if not self.cache_configs:
            return
        config = self.cache_configs[0]
        sizes = [_whole_number(engine.get("kv_cache_size_tokens")) for engine in self.cache_configs]
        server.engines = len(self.cache_configs)
        server.cache_config = {label: value for label, value in config.items() if label != "engine"}
        server.block_size = _whole_number(config.get("block_size"))
        server.blocks = _whole_number(config.get("num_gpu_blocks"))  # each engine already shows the sum over all
        server.kv_cache_tokens = known_sum(sizes)


class CounterWindow:
    """How far each counter has moved since the first scrape."""

    def __init__(self, first: Scrape) -> None:
        self.was_reset = False
        self._first = first
        self._last = first

    def add(self, scrape: Scrape) -> None:
        """Each series is checked by itself: one engine's reset can hide in a sum that still rises."""
        self.was_reset |= any(scrape.totals.get(series, 0) < value for series, value in self._last.totals.items())
        self._last = scrape

    def moved(self) -> dict[str, float]:
        moved: dict[str, float] = defaultdict(float)
        for (name, labels), value in self._last.totals.items():
            kept = {label: text for label, text in labels if label not in _ORIGIN_LABELS}
            moved[counters.labelled(name, **kept)] += value - self._first.totals.get((name, labels), 0)
        return dict(moved)

    def moved_total(self, name: str) -> float | None:
        total = self._last.total(name)
        return None if total is None or self.was_reset else total - (self._first.total(name) or 0)

    def missing(self) -> list[str]:
        speculating = self._last.total(counters.DRAFTS) is not None
        expected = counters.ALWAYS_EXPORTED + (counters.ABOUT_DRAFTS if speculating else ())
        return [name for name in expected if self._last.total(name) is None]


def _whole_number(label: str | None) -> int | None:
    return int(label) or None if label and label.isdecimal() else None
