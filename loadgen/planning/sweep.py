"""From the user's cards, lists and flags to the settings to simulate."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, TypeVar

from loadgen.core.errors import InputError, require_range
from loadgen.core.records import SolveRate
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.server_settings import read_settings, speculative_config, with_config_file
from loadgen.planning.setting import NO_SPECULATION, POOL_FLAGS, Setting, Site
from loadgen.planning.tasks import TaskSupply
from loadgen.sim.recorded_run import RecordedRun
from loadgen.sim.simulation import DraftRates
from loadgen.sim.sizing.cards import load_card
from loadgen.sim.sizing.drafter import check_rates
from loadgen.sim.sizing.model_config import ModelConfig
from loadgen.sim.sizing.server import WouldNotStartError, draft_server
from loadgen.sim.timing.profile import Hardware, load_profile

T = TypeVar("T")

DEFAULT_AGENTS = (1, 2, 4, 8, 16, 32)
DEFAULT_SPECULATIONS = (NO_SPECULATION, "mtp-1", "mtp-3", "ngram-3")
MAX_AGENTS = 4096
MAX_ROWS = 10_000

_SPECULATION = re.compile(r"(mtp|ngram|ngram_gpu|eagle|eagle3)-([1-9][0-9]?)")
_SPECULATION_FLAGS = ("speculative-config", "spec-method", "spec-model", "spec-tokens")


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """What a plan varies. Each field is the command-line flag of the same name."""

    agents: Sequence[int] = ()  # empty: 1 to 32, and on from there while that finishes more
    speculation: Sequence[str] = ()  # empty: none, mtp-1, mtp-3, ngram-3 and that of the flags
    kv_dtypes: Sequence[str] = ()  # empty: that of the flags
    tensor_parallel: Sequence[int] = ()
    acceptance: Sequence[float] = ()  # of MTP and EAGLE
    ngram_acceptance: Sequence[float] = ()
    map: bool = True

    def __post_init__(self) -> None:
        for count in self.agents:
            require_range("--agents", count, 1, MAX_AGENTS)
        for count in self.tensor_parallel:
            require_range("--tensor-parallel", count, 1, 1024)
        for name in self.speculation:
            if name != NO_SPECULATION and not _SPECULATION.fullmatch(name):
                raise InputError(
                    f"--speculation takes none, or a method and a depth like mtp-1 or ngram-3, not {name}."
                )
        check_rates(self.acceptance, "--acceptance")
        check_rates(self.ngram_acceptance, "--ngram-acceptance")

    @property
    def agent_counts(self) -> list[int]:
        return sorted(set(self.agents or DEFAULT_AGENTS))


def open_sites(
    cards: Sequence[Path | str], profiles: Sequence[Path | str], recording: RecordedRun | None
) -> list[Site]:
    """Each goes by its card's name, and also by its file where two have the same card."""
    found = [(Hardware(load_card(card)), str(card)) for card in cards]
    found += [(load_profile(Path(profile)), str(profile)) for profile in profiles]
    if not found and recording and recording.card:
        found.append((Hardware(recording.card), recording.card.name))
    if not found:
        raise InputError("Name the GPUs: give --card, such as rtx-4090 or h100-sxm, or --profile, once for each.")
    distinct = [pair for index, pair in enumerate(found) if pair[0] not in (other for other, _ in found[:index])]
    uses = Counter(hardware.card.name for hardware, _ in distinct)
    sites = []
    for hardware, given in distinct:
        name = hardware.card.name
        sites.append(Site(name if uses[name] == 1 or given == name else f"{name} ({given})", hardware, given))
    return sites


def inherit(recording: RecordedRun, model: ModelConfig, sites: Sequence[Site]) -> tuple[Flags, list[Site], list[str]]:
    """A run's flags, the sites with what it showed of its card's memory, and what to know about both."""
    card = recording.card or sites[0].hardware.card
    flags, warnings = Flags.parse(recording.run.info.server.args or ()), []
    with suppress(WouldNotStartError):  # as with another --model; the rows will say why
        server = recording.setup(model, Hardware(card)).start()
        flags, extra_bytes = server.flags, server.free_bytes - draft_server(model, card, server.flags).free_bytes
        if extra_bytes and recording.card:
            sites = [replace(site, extra_bytes=extra_bytes) if site.hardware.card == card else site for site in sites]
    if fixed := [name for name in POOL_FLAGS if flags.text(name)]:
        flags = flags.without("gpu-memory-utilization")  # it sized nothing there, so it may be any value
        warnings.append(
            f"{recording.folder} fixed its KV cache by --{fixed[0]}, and the plan gives each card all of its memory. "
            "To keep the size, repeat it among the vLLM flags."
        )
    return flags.without(*POOL_FLAGS), list(sites), warnings


def joined_flags(inherited: Flags, given: Sequence[str]) -> Flags:
    stated = with_config_file(Flags.parse(given))
    if any(name in stated for name in _SPECULATION_FLAGS):
        inherited = inherited.without(*_SPECULATION_FLAGS)
    return Flags({**inherited.values, **stated.values}, stated.model or inherited.model)


def settings_of(
    sweep: Sweep,
    sites: Sequence[Site],
    model: ModelConfig,
    flags: Flags,
    supply: TaskSupply,
    recording: RecordedRun | None,
    solve_rate: SolveRate | None,
) -> list[Setting]:
    """Plainer ones first."""
    stated = read_settings(flags)
    speculations = list(_speculations(sweep, model, sites[0], flags, recording))
    dtypes = _once(sweep.kv_dtypes or [stated.kv_cache_dtype])
    gpu_counts = sorted(set(sweep.tensor_parallel or [stated.tensor_parallel_size]))
    points = list(product(sites, gpu_counts, dtypes, speculations))
    if (rows := len(points) * len(sweep.agent_counts)) > MAX_ROWS:
        raise InputError(f"The sweep has {rows:,} rows, and a plan holds at most {MAX_ROWS:,}. Shorten its lists.")
    supply.take(supply.count_for(sweep.agent_counts[-1]))
    settings = []
    for site, gpus, dtype, (name, drafting, acceptance) in points:
        words = [
            *(["--kv-cache-dtype", dtype] if dtype != stated.kv_cache_dtype else []),
            *(["--tensor-parallel-size", str(gpus)] if gpus != stated.tensor_parallel_size else []),
            *(["--speculative-config", json.dumps(drafting, separators=(",", ":"))] if drafting else []),
        ]
        settings.append(
            Setting(
                site=site,
                model=model,
                speculation=name,
                kv_cache_dtype=dtype,
                gpus=gpus,
                flags=flags.without(*_SPECULATION_FLAGS).override(words),
                acceptance=acceptance,
                solve_rate=solve_rate,
                least_context=supply.contexts[0],
                longest_context=supply.contexts[-1],
                agents=sweep.agent_counts[-1],
            )
        )
    return settings


def _speculations(
    sweep: Sweep, model: ModelConfig, site: Site, flags: Flags, recording: RecordedRun | None
) -> Iterator[tuple[str, dict[str, Any], DraftRates | None]]:
    """Each one's name, --speculative-config and acceptance. The flags' own config holds for all of its method."""
    own = draft_server(model, site.hardware.card, flags)
    drafter = own.drafter
    keys = {
        key: value for key, value in (speculative_config(flags) or {}).items() if "synthetic" not in f"{key}{value}"
    }
    own_names = [f"{drafter.method}-{drafter.tokens}"] if drafter.tokens else []
    names = sorted(_once(sweep.speculation or [*DEFAULT_SPECULATIONS, *own_names]), key=NO_SPECULATION.__ne__)
    methods = {name.partition("-")[0] for name in names}
    if sweep.acceptance and not methods & {"eagle", "eagle3", "mtp" if own.model.mtp_layers else ""}:
        raise InputError("--acceptance is for MTP and EAGLE, and this plan has neither. n-gram has --ngram-acceptance.")
    for name in names:
        method, _, depth = name.partition("-")
        if name == NO_SPECULATION:
            yield name, {}, None
            continue
        same = method == drafter.method
        if method.startswith("eagle") and not (same and keys.get("model")):
            raise InputError(f"--speculation {name} needs its head: give --speculative-config with a model after `--`.")
        rates = None
        if given := sweep.ngram_acceptance if method.startswith("ngram") else sweep.acceptance:
            rates = DraftRates(tuple(given), "given")
        elif same and drafter.synthetic_rates:
            rates = DraftRates(drafter.synthetic_rates, "synthetic")
        elif same and recording:
            rates = recording.acceptance(own, Flags())
        yield name, (keys if same else {}) | {"method": method, "num_speculative_tokens": int(depth)}, rates


def _once(values: Sequence[T]) -> list[T]:
    return list(dict.fromkeys(values))
