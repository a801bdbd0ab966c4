"""The stand-in server's /metrics page, with vLLM's names, labels and buckets."""

from collections.abc import Iterator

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
_BUCKETS = {
    "time_to_first_token": _FIRST_TOKEN_S,
    "inter_token_latency": _TOKEN_S,
    "request_time_per_output_token": _TOKEN_S,
    "e2e_request_latency": _REQUEST_S,
    **{f"request_{phase}_time": _REQUEST_S for phase in ("queue", "prefill", "decode", "inference")},
}
_FINISH_REASONS = ("stop", "length", "abort", "error", "repetition")
_HELP = "Simulated by loadgen."


class Metrics:
    def __init__(self, clock: RealTimeEngine, server: Server, model: str) -> None:
        self._clock = clock
        self._server = server
        self._labels = {"engine": "0", "model_name": model}
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._histograms = {
            name: Histogram(
                f"vllm:{name}_seconds", _HELP, self._labels, registry=self._registry, buckets=buckets
            ).labels(**self._labels)
            for name, buckets in _BUCKETS.items()
        }

    def page(self) -> bytes:
        return generate_latest(self._registry)

    def observe_tokens(self, waited_s: float, *, first: bool) -> None:
        self._histograms["time_to_first_token" if first else "inter_token_latency"].observe(waited_s)

    def observe_request(self, request: EngineRequest, received_s: float, queued_s: float) -> None:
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
            self._histograms[name].observe(max(0.0, seconds))

    def collect(self) -> Iterator[Metric]:
        scheduler = self._clock.engine.scheduler
        yield from self._counters()
        yield CounterMetricFamily("loadgen:simulated_energy_joules_total", _HELP, self._clock.joules())
        yield _gauge("vllm:num_requests_running", len(scheduler.running), self._labels)
        yield _gauge("vllm:num_requests_waiting", len(scheduler.waiting), self._labels)
        yield _gauge("vllm:kv_cache_usage_perc", scheduler.cache.pool.usage, self._labels)
        yield _gauge("vllm:cache_config_info", 1, self._cache_config())

    def _counters(self) -> Iterator[Metric]:
        drafts, counts = self._server.engine.draft_tokens, self._clock.engine.counters()
        series: dict[str, list[dict[str, str]]] = {name: [{}] for name in counters.ALWAYS_EXPORTED}
        series[counters.REQUESTS] = [{"finished_reason": reason} for reason in _FINISH_REASONS]
        if drafts:
            series |= {name: [{}] for name in (counters.DRAFTS, counters.DRAFT_TOKENS, counters.ACCEPTED_TOKENS)}
            series[counters.ACCEPTED_BY_POSITION] = [{"position": str(position)} for position in range(drafts)]
        for name, label_sets in series.items():
            family = CounterMetricFamily(name, _HELP)
            for labels in label_sets:
                family.add_sample(name, self._labels | labels, counts.get(counters.labelled(name, **labels), 0))
            yield family

    def _cache_config(self) -> dict[str, str]:
        config, settings = self._server.engine, self._server.model.settings
        labels = {
            "engine": 0,
            "block_size": config.block_size,
            "num_gpu_blocks": config.blocks,
            "num_gpu_blocks_override": settings.num_gpu_blocks_override,
            "kv_cache_size_tokens": self._server.pool.tokens,
            "kv_cache_memory_bytes": settings.kv_cache_memory_bytes,
            "gpu_memory_utilization": settings.gpu_memory_utilization,
            "cache_dtype": settings.kv_cache_dtype,
            "enable_prefix_caching": config.prefix_caching,
            "mamba_cache_mode": "align" if config.state_groups and config.prefix_caching else "none",
            "mamba_ssm_cache_dtype": settings.mamba_ssm_cache_dtype,
            "prefix_match_unit": config.prefix_match_unit,
            "prefix_cache_retention_interval": config.retention_interval,
        }
        return {name: str(value) for name, value in labels.items()}


def _gauge(name: str, value: float, labels: dict[str, str]) -> Metric:
    family = GaugeMetricFamily(name, _HELP)
    family.add_sample(name, labels, value)
    return family
