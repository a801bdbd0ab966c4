"""The figures that a server's metrics give, for one engine on average."""

from collections import Counter
from collections.abc import Sequence
from itertools import dropwhile
from math import isfinite
from statistics import fmean

from msgspec import Struct

from loadgen.core.errors import InputError
from loadgen.diagnosis.history import GAUGES, REQUEST_TIME, EngineHistory

TOO_FEW_REQUESTS = 10
FEW_READINGS = 10

Buckets = list[tuple[float, float]]  # each finite bound, with the share of requests at or below it


class Observed(Struct, kw_only=True):
    """All are measured, but without readings of the gauges `in_flight` is estimated from the mean batch.

    Tokens and seconds are means for a request.
    """

    requests: int
    replicas: int  # engines that ran side by side, each with its own cache
    restarts: int
    prompt_tokens: float
    output_tokens: float
    cached_fraction: float  # from the GPU or the host
    host_fraction: float
    preemptions_per_request: float
    queue_s: float
    prefill_s: float
    decode_s: float
    request_s: float
    ttft_s: float
    in_flight: float  # running or waiting, on one engine
    in_flight_by_replica: list[float]
    paused: float | None  # agents between two requests, by how much `in_flight` varies. None without enough readings
    most_running: int | None
    kv_usage: float | None
    acceptance: list[float]  # for each draft position, the tokens accepted in a decoding step
    drafted_fraction: float  # of the decoding steps
    prompt_buckets: Buckets
    uncached_buckets: Buckets

    @property
    def requests_per_s(self) -> float:
        """On one engine, by Little's law. It needs no clock, which saved pages lack."""
        return self.in_flight / self.request_s

    @property
    def running(self) -> float:
        return self.in_flight * (1 - self.queue_s / self.request_s)

    @property
    def uncached_tokens(self) -> float:
        return self.prompt_tokens * (1 - self.cached_fraction)


def observe(engines: Sequence[EngineHistory]) -> Observed:
    def moved(name: str) -> float:
        return sum(engine.moved(name) for engine in engines)

    def mean(name: str) -> float:
        if not (count := moved(f"{name}_count")):
            raise InputError(f"The metrics lack vllm:{name}, which a diagnosis needs. Does something filter them?")
        return moved(f"{name}_sum") / count

    requests = sum(engine.requests for engine in engines)
    if requests < TOO_FEW_REQUESTS and any(REQUEST_TIME in engine.series for engine in engines):
        raise InputError(
            f"A diagnosis needs {TOO_FEW_REQUESTS} finished requests, and the server has had {requests:.0f} since it "
            "started. Try again once it has done some work."
        )
    request_s, queue_s = mean("e2e_request_latency_seconds"), mean("request_queue_time_seconds")
    together = max(
        ([e for e in engines if e.alive[0] <= at <= e.alive[1]] for at, _ in (e.alive for e in engines)), key=len
    )
    loads = [_in_flight(engine) for engine in together]
    readings = [each for engine in together if len(each := _readings(engine)) >= FEW_READINGS]
    accepted = _summed(engines, "spec_decode_num_accepted_tokens_per_pos")
    steps = max(moved("generation_tokens") - accepted.total() - requests, moved("spec_decode_num_drafts"), 1)
    queries = moved("prefix_cache_queries") or 1
    return Observed(
        requests=round(requests),
        replicas=len(together),
        restarts=len(engines) - len(together) + sum(engine.resets for engine in engines),
        prompt_tokens=mean("request_prompt_tokens"),
        output_tokens=mean("request_generation_tokens"),
        cached_fraction=min(1.0, (moved("prefix_cache_hits") + moved("external_prefix_cache_hits")) / queries),
        host_fraction=moved("external_prefix_cache_hits") / queries,
        preemptions_per_request=moved("num_preemptions") / requests,
        queue_s=queue_s,
        prefill_s=mean("request_prefill_time_seconds"),
        decode_s=mean("request_decode_time_seconds"),
        request_s=request_s,
        ttft_s=mean("time_to_first_token_seconds"),
        in_flight=fmean(loads) or fmean(map(_in_flight, engines)),
        in_flight_by_replica=loads,
        paused=fmean(map(_paused, readings)) if readings else None,
        most_running=round(max(max(e.values(GAUGES[0]), default=0) for e in together)) if readings else None,
        kv_usage=fmean(usage) if readings and (usage := [v for e in together for v in e.values(GAUGES[2])]) else None,
        acceptance=[count / steps for _, count in sorted(accepted.items())],
        drafted_fraction=moved("spec_decode_num_drafts") / steps,
        prompt_buckets=_buckets(engines, "request_prompt_tokens"),
        uncached_buckets=_buckets(engines, "request_prefill_kv_computed_tokens"),
    )


def _summed(engines: Sequence[EngineHistory], name: str) -> Counter[float]:
    total = Counter[float]()
    for engine in engines:
        total.update(engine.moved_by_key(name))
    return total


def _buckets(engines: Sequence[EngineHistory], name: str) -> Buckets:
    counts = _summed(engines, f"{name}_bucket")
    most = max(counts.values(), default=0)
    return [(bound, count / most) for bound, count in sorted(counts.items()) if most and isfinite(bound)]


def _readings(engine: EngineHistory) -> list[float]:
    """Of the requests in flight, without the idle time before the load began and after it ended."""
    readings = [sum(pair) for pair in zip(engine.values(GAUGES[0]), engine.values(GAUGES[1]), strict=False)]
    for _ in range(2):
        readings = list(dropwhile(lambda count: not count, readings))[::-1]
    return readings


def _in_flight(engine: EngineHistory) -> float:
    """From the gauges, or else from the mean batch, which tells of the time in which the engine worked."""
    if len(readings := _readings(engine)) >= FEW_READINGS:
        return fmean(readings)
    if not engine.requests:
        return 0.0
    if engine.batch is None:
        raise InputError("The metrics lack vllm:iteration_tokens_total, so they must be watched for longer: use --url.")
    whole_s = engine.moved(REQUEST_TIME)
    return engine.batch * whole_s / (whole_s - engine.moved("request_queue_time_seconds_sum"))


def _paused(readings: Sequence[float]) -> float:
    """Agents come and go at random, so the number away varies as much as it is large. Differences ignore a drift."""
    lag, mean = min(len(readings) // 3, 5), fmean(readings)
    variance = fmean((after - before) ** 2 for before, after in zip(readings, readings[lag:], strict=False)) / 2
    return variance / max(1 - variance / mean, 0.25)
