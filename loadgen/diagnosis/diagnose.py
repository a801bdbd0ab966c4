"""`loadgen diagnose`: from a server's metrics to what limits it, and to a folder that `plan --like` can go on from."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from loadgen.analysis.run.reuse import derived_kv_tokens
from loadgen.core.errors import MAX_SECONDS, InputError, listed, require_range
from loadgen.core.event_loop import run_to_end
from loadgen.core.files import pretty_json, write_atomically
from loadgen.core.records import FITTED, Run, RunInfo, ServerInfo, Window
from loadgen.core.run_folder import check_unused, new_folder, write_run
from loadgen.core.secrets import mask_arguments
from loadgen.core.vllm import counters
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.releases.release import checked_version
from loadgen.core.vllm.server_settings import speculative_config
from loadgen.core.warnings import Caveat, Kind
from loadgen.diagnosis.causes import LEAST_GAIN, Signs, suspects
from loadgen.diagnosis.observed import Observed, observe
from loadgen.diagnosis.pricing import headroom, priced_findings
from loadgen.diagnosis.results import DIAGNOSIS_FILE, Diagnosis
from loadgen.diagnosis.sources import Reading, query_prometheus, read_pages, watch
from loadgen.diagnosis.twin import HangsError, Twin
from loadgen.live.fleet.parallel_jobs import open_runner
from loadgen.live.settings import Endpoint
from loadgen.live.telemetry.metrics import Scrape
from loadgen.planning.candidate import Candidate
from loadgen.planning.memory import Memory
from loadgen.planning.options import USABLE_TTFT_S, Goals
from loadgen.sim.acceptance.rates import DraftRates
from loadgen.sim.recorded_run import RecordedRun, UnknownModelError
from loadgen.sim.resolve import Name, resolve_hardware, resolve_setup

ALIKE = 1.1  # in their KV caches, which differ a little from launch to launch
LOOKS_UP = 0.8  # n-gram drafts in fewer of the steps, since it needs a match in the text


def diagnose(
    pages: Path | str | Sequence[Path | str] = (),
    *,
    url: Endpoint | str | Sequence[Endpoint | str] | None = None,
    duration: float | None = None,
    prometheus: Endpoint | str | None = None,
    since: str | None = None,
    match: str | None = None,
    model: Name = None,
    card: Name = None,
    profile: Name = None,
    vllm_flags: str | Sequence[str] = (),
    vllm_version: str | None = None,
    max_ttft: float | None = None,
    out: Path | str | None = None,
) -> Diagnosis:
    """Say what limits a running server, from saved /metrics `pages`, by watching its `url`, or from `prometheus`.

    It sends only GET requests, and none that runs the model. With a model and a card, each cure's gain is simulated.
    """
    check_unused(folder := None if out is None else Path(out))
    require_range("--duration", duration, 1, MAX_SECONDS)
    goals = Goals(max_ttft=max_ttft)
    if (card or profile) and (model or Flags.parse(vllm_flags).model):  # a slip should not cost the wait
        resolve_setup(model, card, profile, vllm_flags, vllm_version=vllm_version)
    elif card or profile:
        resolve_hardware(card, profile)
    reading = _read(pages, url, duration, prometheus, since, match)
    diagnosis, run = examine(reading, model, card, profile, vllm_flags, vllm_version, goals)
    folder = new_folder(folder, "diagnosis")
    diagnosis.folder = str(folder)
    write_run(folder, run)
    write_atomically(folder / DIAGNOSIS_FILE, pretty_json(diagnosis))
    return diagnosis


def _read(
    pages: Path | str | Sequence[Path | str],
    url: Endpoint | str | Sequence[Endpoint | str] | None,
    duration: float | None,
    prometheus: Endpoint | str | None,
    since: str | None,
    match: str | None,
) -> Reading:
    paths: list[Path | str] = listed(pages)
    urls: list[Endpoint | str] = listed(url)
    if bool(paths) + bool(urls) + bool(prometheus) != 1:
        raise InputError("Give one source of metrics: --url for a server, --prometheus, or saved /metrics pages.")
    if duration and not urls:
        raise InputError("--duration says how long to watch --url. Leave it out, or give --since with --prometheus.")
    if (since or match) and not prometheus:
        raise InputError("--since and --match say what to ask of --prometheus. Add it, or leave them out.")
    if prometheus:
        return run_to_end(query_prometheus(_endpoint(prometheus), since or "24h", match))
    return run_to_end(watch(list(map(_endpoint, urls)), duration)) if urls else read_pages(list(map(Path, paths)))


def _endpoint(given: Endpoint | str) -> Endpoint:
    return given if isinstance(given, Endpoint) else Endpoint(given)


def examine(
    reading: Reading,
    model: Name,
    card: Name,
    profile: Name = None,
    vllm_flags: str | Sequence[str] = (),
    vllm_version: str | None = None,
    goals: Goals | None = None,
) -> tuple[Diagnosis, Run]:
    """The run holds no requests: only the server as it was found, and the fitted sessions."""
    server = _server_of(reading)
    server.version = checked_version(vllm_version) if vllm_version else server.version
    signs = Signs(observe(reading.engines), server)
    info = RunInfo(source="measured", workload=FITTED, agents=1, server=server, window=Window(mean_task=[]))
    info.counters = _draft_counters(signs.observed)
    recorded = RecordedRun(Path("The server"), Run(info=info))
    diagnosis = Diagnosis(
        period=reading.period,
        model=str(model) if model else server.model,
        card=None,
        vllm_version=recorded.version,
        kv_cache_tokens=server.kv_cache_tokens,
        findings=[found for found, cost in sorted(suspects(signs), key=lambda pair: -pair[1]) if cost >= LEAST_GAIN],
        why_unpriced=f"Give {'--card' if model else '--model and --card'} to simulate what a change would gain.",
        warnings=list(_unlike_replicas(reading)),
        observed=signs.observed,
        traffic=signs.traffic,
    )
    if card or profile:
        try:
            _price(diagnosis, signs, _candidate(signs, recorded, model, card, profile, vllm_flags), vllm_flags, goals)
        except UnknownModelError as error:
            diagnosis.why_unpriced = str(error)
    server.model = str(model) if model else server.model
    info.card = None if diagnosis.why_unpriced else diagnosis.card  # `plan --like` must not go on from a wrong one
    info.agents, recorded.run.workload = diagnosis.traffic.agents, diagnosis.traffic.shapes(server.max_model_len)
    return diagnosis, recorded.run


def _price(
    diagnosis: Diagnosis, signs: Signs, candidate: Candidate, vllm_flags: str | Sequence[str], goals: Goals | None
) -> None:
    setup = candidate.setup
    diagnosis.model, diagnosis.card = setup.model.name, setup.hardware.card.name
    if candidate.refusal:
        diagnosis.why_unpriced = (
            f"The server cannot be simulated. {candidate.refusal} "
            "Check --model and --card, and give the server's flags after `--`."
        )
        return
    diagnosis.vllm_version = setup.release.asked_for
    with open_runner(workers=1) as runner:
        twin = Twin(signs, candidate, goals or Goals(), Memory(runner))
        diagnosis.warnings += [*setup.warnings, *_assumed_flags(twin, Flags.parse(vllm_flags))]
        _simulate(diagnosis, twin)
    if not diagnosis.why_unpriced:
        signs.server.args = mask_arguments(candidate.flags.arguments())


def _server_of(reading: Reading) -> ServerInfo:
    """One engine. The others must be like it, since one simulation stands for all."""
    engines, server = [engine for engine in reading.engines if engine.requests] or reading.engines, reading.server
    if len(models := sorted({engine.model for engine in engines if engine.model})) > 1:
        raise InputError(
            f"The metrics are of {len(models)} models, such as {models[0]} and {models[1]}. Give those of one, as "
            f"with --match 'model_name=\"{models[0]}\"' or the labels of its pods."
        )
    labels = max(engines, key=lambda engine: (bool(engine.cache_config), engine.requests)).cache_config
    Scrape(cache_configs=[labels] * bool(labels)).describe_cache(server)
    numbers = (engine.cache_config.get("engine", "") for engine in reading.engines)
    server.blocks = server.blocks and server.blocks // (1 + max(map(int, filter(str.isdecimal, numbers)), default=0))
    server.model = server.model or next(iter(models), None)
    if server.kv_cache_tokens and (concurrency := labels.get("kv_cache_max_concurrency", "None")) != "None":
        server.max_model_len = server.max_model_len or round(server.kv_cache_tokens / float(concurrency))
    server.kv_cache_tokens = server.kv_cache_tokens or derived_kv_tokens(server, None)
    return server


def _unlike_replicas(reading: Reading) -> Iterator[Caveat]:
    labels = (engine.cache_config.get("kv_cache_size_tokens", "") for engine in reading.engines if engine.requests)
    sizes = sorted(map(int, filter(str.isdecimal, labels)))
    if sizes and sizes[-1] > ALIKE * sizes[0]:
        yield Caveat(
            Kind.POOR_FIT,
            f"The KV caches range from {sizes[0]:,} to {sizes[-1]:,} tokens, and the busiest stands for all.",
            "Diagnose each kind of replica alone, with --match or its own --url.",
        )


def _draft_counters(observed: Observed) -> dict[str, float] | None:
    """As if every decoding step had drafted, which is how the simulator takes them."""
    steps = observed.requests * observed.output_tokens
    by_position = {
        counters.labelled(counters.ACCEPTED_BY_POSITION, position=position): steps * rate
        for position, rate in enumerate(observed.acceptance)
    }
    totals = {counters.DRAFT_TOKENS: steps * len(by_position), counters.ACCEPTED_TOKENS: sum(by_position.values())}
    return {counters.DRAFTS: steps, **totals, **by_position} if by_position else None


def _candidate(
    signs: Signs, recorded: RecordedRun, model: Name, card: Name, profile: Name, vllm_flags: str | Sequence[str]
) -> Candidate:
    """With the flags that were given, and else those that the metrics give away."""
    stated, observed = Flags.parse(vllm_flags), signs.observed
    setup = resolve_setup(model, card, profile, vllm_flags, recorded)
    setup = replace(setup, flags=setup.flags.without("data-parallel-size"))
    if signs.batch_limit and "max-num-seqs" not in stated:
        setup = setup.with_flags(f"--max-num-seqs {signs.batch_limit}")
    elif "max-num-seqs" in setup.flags and "max-num-seqs" not in stated:  # assumed, so that a hybrid starts
        setup = setup.with_flags(f"--max-num-seqs {min(max(16, 2 * signs.traffic.agents), signs.server.blocks or 16)}")
    if observed.acceptance and observed.drafted_fraction < LOOKS_UP and not speculative_config(stated):
        setup = setup.with_flags("-sc.method ngram")
    method = (speculative_config(setup.flags) or {}).get("method")
    rates = {str(method): DraftRates(tuple(observed.acceptance), "measured")} if observed.acceptance else {}
    candidate = Candidate(setup=setup, acceptance=rates)
    if candidate.refusal and "max-num-batched-tokens" not in stated:  # it runs, so it needs less room than the default
        return Candidate(setup=setup.with_flags("--max-num-batched-tokens 2048"), acceptance=rates)
    return candidate


def _assumed_flags(twin: Twin, stated: Flags) -> Iterator[Caveat]:
    server, assumed = twin.candidate.server, []
    if server.drafter.tokens and not speculative_config(stated):
        assumed.append(f"drafts by {server.drafter.method}")
    if "max-num-batched-tokens" not in stated:
        assumed.append(f"--max-num-batched-tokens {server.engine.token_budget}")
    if "max-num-seqs" not in stated and not twin.signs.batch_limit:
        assumed.append(f"--max-num-seqs {server.max_num_seqs}")
    if assumed:
        cause = f"The metrics do not show every flag, so the simulation assumes {', '.join(assumed)}."
        yield Caveat(Kind.ASSUMED, cause, "Give the server's flags after `--`.")


def _simulate(diagnosis: Diagnosis, twin: Twin) -> None:
    try:
        diagnosis.check = twin.check
        if twin.is_refuted:
            diagnosis.why_unpriced = (
                "The simulation does not reproduce the server's figures, so it cannot say what a cure would gain. "
                "Check --model and --card, and give the server's flags after `--`."
            )
            return
        diagnosis.findings, diagnosis.traffic, diagnosis.why_unpriced = priced_findings(twin), twin.fits[0], None
        diagnosis.headroom = headroom(twin, twin.goals.max_ttft or USABLE_TTFT_S)
    except HangsError:
        diagnosis.why_unpriced = "The simulated server hangs on this traffic. Give the server's flags after `--`."
        return
    if not all(row.agrees for row in twin.check):
        diagnosis.warnings.append(
            Caveat(
                Kind.POOR_FIT,
                "The simulation reproduces the server's figures only roughly, so the ranges are wider.",
                "Give the server's flags after `--`, or a --profile of its host.",
            )
        )
