"""The stand-in server's /metrics page, with vLLM's names, labels and buckets."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product

from prometheus_client import CollectorRegistry, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from loadgen.core.vllm import counters
from loadgen.sim.engine.request import EngineRequest
from loadgen.sim.sizing.server import Server
from loadgen.sim.stand_in.realtime import RealTimeEngine

_REQUEST_S = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
_TOKEN_S = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_FIRST_TOKEN_S = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560),
)
_SECONDS = {
    "time_to_first_token": _FIRST_TOKEN_S,
    "inter_token_latency": _TOKEN_S,
    "request_time_per_output_token": _TOKEN_S,
    "e2e_request_latency": _REQUEST_S,
    **{f"request_{phase}_time": _REQUEST_S for phase in ("queue", "prefill", "decode", "inference")},
}
_STEP_TOKENS = (1, *(2**power for power in range(3, 15)))
_LENGTHS = ("prompt", "generation", "prefill_kv_computed")
_FINISH_REASONS = ("stop", "length", "abort", "error", "repetition")
_HELP = "Simulated by loadgen."


class Metrics:
    def __init__(self, clocks: Sequence[RealTimeEngine], server: Server, model: str) -> None:
        self._clocks = clocks
        self._server = server
        self._model = model
        self._registry = CollectorRegistry()
        self._registry.register(self)
        longest = server.engine.max_model_len
        lengths = [bound for power in range(8) for digit in (1, 2, 5) if (bound := digit * 10**power) <= longest]
        bounds: dict[str, Sequence[float]] = {
            **{f"{name}_seconds": seconds for name, seconds in _SECONDS.items()},
            **{f"request_{name}_tokens": lengths for name in _LENGTHS},
            "iteration_tokens_total": _STEP_TOKENS,
        }
        self._histograms = {
            name: Histogram(f"vllm:{name}", _HELP, self._labels(0), registry=self._registry, buckets=buckets)
            for name, buckets in bounds.items()
        }
        for histogram, engine in product(self._histograms.values(), range(len(clocks))):
            histogram.labels(**self._labels(engine))
        for engine, clock in enumerate(clocks):
            clock.on_output = partial(self._observe, engine, "iteration_tokens_total")

    def page(self) -> bytes:
        return generate_latest(self._registry)

    def observe_tokens(self, engine: int, waited_s: float, *, first: bool) -> None:
        name = "time_to_first_token" if first else "inter_token_latency"
        self._observe(engine, f"{name}_seconds", waited_s)

    def observe_request(self, engine: int, request: EngineRequest, received_s: float, queued_s: float) -> None:
        decode_s = request.end_s - request.first_token_s
        durations = {
            "e2e_request_latency": request.end_s - received_s,
            "request_queue_time": request.admitted_s - queued_s,
            "request_prefill_time": request.first_token_s - request.admitted_s,
            "request_decode_time": decode_s,
            "request_inference_time": request.end_s - request.admitted_s,
            "request_time_per_output_token": decode_s / max(1, request.output_tokens - 1),
        }
        for name, seconds in durations.items():
            self._observe(engine, f"{name}_seconds", max(0.0, seconds))
        lengths = (request.prompt_tokens, request.output_tokens, request.prompt_tokens - (request.cached_tokens or 0))
        for name, tokens in zip(_LENGTHS, lengths, strict=True):
            self._observe(engine, f"request_{name}_tokens", tokens)

    def _observe(self, engine: int, name: str, value: float) -> None:
        self._histograms[name].labels(**self._labels(engine)).observe(value)

    def collect(self) -> Iterator[Metric]:
        yield from self._counters()
        joules = sum(clock.joules() for clock in self._clocks)
        yield CounterMetricFamily("loadgen:simulated_energy_joules_total", _HELP, joules)
        schedulers = [clock.engine.scheduler for clock in self._clocks]
        yield self._gauge("vllm:num_requests_running", [len(each.running) for each in schedulers])
        yield self._gauge("vllm:num_requests_waiting", [len(each.waiting) for each in schedulers])
        yield self._gauge("vllm:kv_cache_usage_perc", [each.cache.pool.usage for each in schedulers])
        yield self._cache_config()

    def _labels(self, engine: int) -> dict[str, str]:
        return {"engine": str(engine), "model_name": self._model}

    def _gauge(self, name: str, values: Sequence[float]) -> Metric:
        family = GaugeMetricFamily(name, _HELP)
        for engine, value in enumerate(values):
            family.add_sample(name, self._labels(engine), value)
        return family

    def _counters(self) -> Iterator[Metric]:
        drafts, counts = self._server.engine.draft_tokens, [clock.engine.counters() for clock in self._clocks]
        series: dict[str, list[dict[str, str]]] = {name: [{}] for name in counters.ALWAYS_EXPORTED}
        series[counters.REQUESTS] = [{"finished_reason": reason} for reason in _FINISH_REASONS]
        if self._server.engine.host:
            series[counters.EXTERNAL_HITS] = [{}]
            series[counters.CACHED_BY_SOURCE] = [{"source": "device"}, {"source": "host"}]
        if drafts:
            series |= {name: [{}] for name in (counters.DRAFTS, counters.DRAFT_TOKENS, counters.ACCEPTED_TOKENS)}
            series[counters.ACCEPTED_BY_POSITION] = [{"position": str(position)} for position in range(drafts)]
            if self._server.release.metrics.verified_tokens:
                series[counters.VERIFIED_TOKENS] = [{}]
                counts = [own | {counters.VERIFIED_TOKENS: own.get(counters.DRAFT_TOKENS, 0)} for own in counts]
        for name, label_sets in series.items():
            family = CounterMetricFamily(name, _HELP)
            for (engine, own), labels in product(enumerate(counts), label_sets):
                family.add_sample(name, self._labels(engine) | labels, own.get(counters.labelled(name, **labels), 0))
            yield family

    def _cache_config(self) -> Metric:
        """As in vLLM, each engine shows its own tokens and the blocks of all."""
        family = GaugeMetricFamily("vllm:cache_config_info", _HELP)
        labels = self._server.cache_labels | {"num_gpu_blocks": str(len(self._clocks) * self._server.engine.blocks)}
        for engine in range(len(self._clocks)):
            family.add_sample(family.name, labels | {"engine": str(engine)}, 1)
        return family
