"""Each cure, simulated on the twin with as many agents as today. A cause whose cure gains little is no finding."""

from collections.abc import Iterator, Sequence
from math import ceil, exp, log
from statistics import fmean

import numpy as np
from msgspec.structs import replace

from loadgen.analysis.estimate import Estimate
from loadgen.diagnosis import causes
from loadgen.diagnosis.causes import LEAST_GAIN, MANY_MISSES
from loadgen.diagnosis.results import Finding, Headroom
from loadgen.diagnosis.traffic import Traffic, usual_growth
from loadgen.diagnosis.twin import Twin
from loadgen.planning.candidate import BLOCKS_MARGIN, SPECULATION, Candidate, power_of_two
from loadgen.sim.sizing.memory import GIB

UNSEEN_PAUSE_S = 2.0  # assumed: how long the agents' pauses may be, where no gauge tells
UNSURE_FIT = 0.4  # of a gain's logarithm, where the check does not agree in every figure
USUAL_UTILIZATION = 0.9
HOST_SPARE = 2  # times what the sessions hold, since those that have ended stay for a while too
UNSEEN_CROWD = 1.3  # assumed: a cache that thrashes does not show how far short it is
LOSSY_MUST_ADD = 1.25


def priced_findings(twin: Twin) -> list[Finding]:
    found = [finding for finding in _candidates(twin) if (finding.change or 0) >= LEAST_GAIN]
    return sorted(found, key=lambda finding: -(finding.change or 0))


def _candidates(twin: Twin) -> Iterator[Finding]:
    signs, fits, server = twin.signs, twin.fits, twin.candidate.server
    if not signs.caches:
        finding = causes.caching_off(signs)
        yield _priced(twin, finding, _with(twin, finding.flags), others=[_with_more_new_text(fits[0])])
    elif fits[0].changing_fraction > MANY_MISSES and signs.needless_share > MANY_MISSES:
        mended = twin.trial(replace(fits[0], changing_fraction=0.0))
        yield _with_ratios(twin, causes.changing_prompts(signs), [mended.over(twin.trial(fits[0]))])
    if (
        signs.caches
        and twin.trial(fits[0]).crowded
        and (signs.preempts or signs.needless_share > causes.SOME_MISSES / 2)
    ):
        yield from _more_room(twin)
    if server.max_num_seqs < fits[0].agents and signs.observed.queue_s > LEAST_GAIN * signs.observed.request_s:
        finding = causes.queueing(signs, server.max_num_seqs)
        if server.layout.state_groups:  # vLLM wants a block for each
            finding.flags[1] = str(min(int(finding.flags[1]), int(BLOCKS_MARGIN * server.engine.blocks)))
        yield _priced(twin, finding, _with(twin, finding.flags))
    if server.drafter.tokens:
        yield _priced(twin, causes.speculation_loses(signs), twin.candidate.changed(SPECULATION, ""))
    if signs.observed.replicas > 1:
        yield from _evened(twin)


def _with_more_new_text(traffic: Traffic) -> Traffic:
    """Among many misses, a large tool result cannot be told from a miss, and no cure would save its prefill."""
    growth = max(2 * traffic.growth_tokens, round(2 * usual_growth(traffic.prompt_tokens)))
    return replace(traffic, growth_tokens=growth, shared_tokens=traffic.shared_tokens // 2)


def _with(twin: Twin, flags: Sequence[str]) -> Candidate:
    return twin.candidate.changed("cure", " ".join(flags))


def _more_room(twin: Twin) -> Iterator[Finding]:
    """The cure that gains most. One that may change the answers must gain clearly more."""
    signs, traffic = twin.signs, twin.fits[0]
    certain = signs.preempts or twin.trial(replace(traffic, agents=max(1, round(signs.observed.in_flight)))).crowded
    certain = certain and (signs.preempts or traffic.agents <= signs.traffic.agents or traffic.pause_s < UNSEEN_PAUSE_S)
    others = [_with_more_new_text(traffic), replace(traffic, agents=ceil(UNSEEN_CROWD * traffic.agents))]
    priced = []
    for cure, flags, lossy in _roomier(twin, traffic):
        finding = replace(causes.evictions(signs, certain=certain), cure=cure, flags=flags)
        priced.append((_priced(twin, finding, _with(twin, flags), others), LOSSY_MUST_ADD if lossy else 1))
    if priced:
        yield max(priced, key=lambda pair: _sure_gain(pair[0]) / pair[1])[0]


def _sure_gain(finding: Finding) -> float:
    """Between the likely gain and the least, so that a cure which only just suffices loses to an ample one."""
    if finding.change is None or finding.change_range is None:
        return 0
    return 1 + (finding.change + finding.change_range[0]) / 2


def _roomier(twin: Twin, traffic: Traffic) -> Iterator[tuple[str, list[str], bool]]:
    server = twin.candidate.server
    settings, free_blocks = server.model.settings, int(0.97 * server.free_bytes / server.layout.block_bytes)
    if server.pool_is_stated and free_blocks > server.engine.blocks:
        flags = ["--num-gpu-blocks-override", "None", "--kv-cache-memory-bytes", "None"]
        stated = flags[:2] * bool(settings.num_gpu_blocks_override) + flags[2:] * bool(settings.kv_cache_memory_bytes)
        yield f"Let vLLM size the KV cache: take `{'` and `'.join(stated[::2])}` off the line.", stated, False
    elif server.utilization < USUAL_UTILIZATION - 0.05:
        cure = "Give vLLM more of the card's memory, unless something else needs it."
        yield cure, ["--gpu-memory-utilization", str(USUAL_UTILIZATION)], False
    if "kv-transfer-config" not in server.flags:
        session_bytes = server.layout.blocks_for(traffic.prompt_tokens) * server.layout.block_bytes * server.model.gpus
        had_gib = float(server.flags.text("kv-offloading-size") or 0)
        wanted = max(
            HOST_SPARE * max(traffic.agents * session_bytes, server.pool_bytes * server.model.gpus) / GIB, 2 * had_gib
        )
        gib = power_of_two(ceil(wanted))
        yield f"Keep evicted KV in {gib} GiB of the host's memory.", ["--kv-offloading-size", str(gib)], False
    if server.card.fp8 and not settings.kv_cache_dtype.startswith("fp8") and not settings.num_gpu_blocks_override:
        cure = "Halve each token's KV with an fp8 cache. That may change the answers: check with `loadgen lossless`."
        yield cure, ["--kv-cache-dtype", "fp8"], True


def _priced(twin: Twin, finding: Finding, cured: Candidate, others: Sequence[Traffic] = ()) -> Finding:
    """`others` are traffics that the metrics do not rule out. They only lower the range's low end."""
    ratios = []
    for traffic in (*twin.fits, *others):
        if (after := twin.under(traffic).trial(cured, traffic.agents)) is None:
            return finding
        ratios.append(after.over(twin.trial(traffic)))
    return _with_ratios(twin, finding, ratios)


def _with_ratios(twin: Twin, finding: Finding, ratios: Sequence[Estimate]) -> Finding:
    fitted, observed = ratios[: len(twin.fits)], twin.signs.observed
    gain = twin.between([log(ratio.value) for ratio in fitted])
    below, above = (twin.between([ratio.margins[side] for ratio in fitted]) for side in (0, 1))
    gains = [gain, *(min(gain, log(ratio.value)) for ratio in ratios[len(twin.fits) :])]
    gains += [(gain + log(ratio.value)) / 2 for ratio in fitted]
    if observed.paused is None:  # a pause is not shortened by a quicker server
        cycle_s = observed.request_s + twin.fits[0].pause_s
        cured_s = max(cycle_s / exp(gain) - twin.fits[0].pause_s, observed.decode_s / 4)
        gains += (log((observed.request_s + pause_s) / (cured_s + pause_s)) for pause_s in (0, UNSEEN_PAUSE_S))
    if not all(row.agrees for row in twin.check):
        gains += [gain * (1 - UNSURE_FIT), gain * (1 + UNSURE_FIT)]
    low, high = exp(gain - np.hypot(below, gain - min(gains))), exp(gain + np.hypot(above, max(gains) - gain))
    low = min(low, 1) if finding.could_be else low
    return replace(finding, change=round(exp(gain) - 1, 3), change_range=(round(low - 1, 3), round(high - 1, 3)))


def _evened(twin: Twin) -> Iterator[Finding]:
    """Each replica finishes what the twin does with as many agents. A few counts are simulated, and joined by lines."""
    observed, traffic = twin.signs.observed, twin.fits[0]
    loads = [traffic.agents * load / observed.in_flight for load in observed.in_flight_by_replica]
    if max(loads) < 1.25 * traffic.agents + 1:
        return
    counts = sorted({traffic.agents, *(max(1, round(load)) for load in np.quantile(loads, (0, 0.25, 0.75, 1)))})
    trials = {count: twin.trial(replace(traffic, agents=count)) for count in counts}
    today = fmean(np.interp(loads, [0, *counts], [0, *(trial.rate for trial in trials.values())]))
    even, busiest = trials[traffic.agents], trials[counts[-1]]
    ratio = even.over(busiest).scaled(busiest.rate / today)
    yield _with_ratios(twin, causes.uneven_replicas(twin.signs), [ratio] * len(twin.fits))


def headroom(twin: Twin, max_ttft: float) -> Headroom | None:
    traffic = twin.fits[0]
    if (most := twin.under(traffic).capacity(twin.candidate, near=traffic.agents, effort="quick")) is None:
        return None
    change = most.rate / twin.trial(traffic).rate - 1 if most.within else -1
    return Headroom(
        max_ttft=max_ttft, agents=traffic.agents, most_agents=most.load * most.within, change=round(change, 3)
    )
