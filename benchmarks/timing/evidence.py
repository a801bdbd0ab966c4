"""The measured runs that the default terms are fitted to and scored on: our own, and others' published benchmarks."""

import csv
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import chdir
from dataclasses import dataclass, replace
from math import ceil
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from loadgen.core.errors import InputError
from loadgen.core.vllm.draft_rates import rates_for
from loadgen.sim.acceptance.rates import DraftRates
from loadgen.sim.calibration.cases import BANDS, FIGURES, Case
from loadgen.sim.recorded_run import open_recorded_run
from loadgen.sim.resolve import resolve_setup
from loadgen.sim.simulate import shapes_of
from loadgen.sim.simulation import Simulation
from loadgen.sim.sizing.model_config import load_model
from loadgen.sim.timing.profile import Hardware
from loadgen.workload.load import Load
from loadgen.workload.sources import make_workload

ROOT = Path(__file__).parents[2]
OWN_RUNS = (ROOT / "benchmarks/recordings", ROOT / "benchmarks/timing/runs")
MEASURED = ROOT.with_name("shared") / "measured"  # runs.csv and its configs are others' data, and not in the project
EARLY_HOSTS_MODEL = "qwen3.5-27b-int4"
FITTED_ELSEWHERE = ("llama-8b-offload",)  # the engine's cost of offloading was set by it
HELD_OUT = "27b-long-"  # the servers that check the attention kernels end to end

# How far a right model would still miss a published figure: the flags and lengths are known only roughly.
RATE_NOISE, WATTS_NOISE, TTFT_NOISE = 0.04, 0.05, 0.25
OWN_NOISE = 2  # times that of a calibration, which has only one host to match
REQUESTS_A_STREAM = 4
SHORTEST_LONE_REPLY = 256  # so that the luck of the drafts evens out
HASH_TOKENS = 512
PUBLIC_ROWS_VERSION = "0.32"  # they all ran on an earlier one


@dataclass(frozen=True, kw_only=True)
class Evidence:
    name: str
    quality: str  # good or noisy for a published row, pair for one side of a published pair, and own for a run of ours
    group: str  # a model on a card, which is left out of the fit as a whole
    host: str
    load: str  # runs with the same group, host and load differ only in the server's settings
    case: Case
    pinned: bool = True  # vLLM's version is known
    median_ttft_s: float = np.nan
    mean_token_s: float = np.nan

    @property
    def card(self) -> str:
        return self.case.simulation.server.card.name

    @property
    def release(self) -> str:
        return self.case.simulation.server.model.release.version

    @property
    def counts(self) -> bool:
        """Our probes of a request or two are fitted to, but are too short to show an error."""
        return self.quality == "good" or (self.quality == "own" and self.case.has_agents)


def own_runs(roots: Sequence[Path] = OWN_RUNS) -> Iterator[Evidence]:
    """They lie in HOST/SERVER/RUN."""
    for file in sorted(file for root in roots for file in root.glob("*/*/*/run.json")):
        folder, server = file.parent, file.parents[1]
        if server.name in FITTED_ELSEWHERE or server.name.startswith(HELD_OUT):
            continue
        recording = open_recorded_run(folder)
        model = load_model(server if (server / "config.json").exists() else EARLY_HOSTS_MODEL)
        case = Case.of(recording, model, Hardware(recording.card), _local_head(server))
        size = sum(layer.bytes for layer in case.simulation.server.model.layers)
        group = f"our {size / 1e9:.1f} GB model on {recording.card.name}"
        if not case.simulation.server.graphs.fused:  # no other model shows what that costs
            group = f"{server.parent.name}, without torch.compile"
        yield Evidence(
            name=str(folder.relative_to(file.parents[3])),
            quality="own",
            group=group,
            host=server.parent.name,
            load=f"{folder.name}/{len(case.tasks)}",
            case=replace(case, noise=OWN_NOISE * case.noise),
            median_ttft_s=float(np.median([step.ttft_s for step in recording.run.steps])),
        )


def _local_head(server: Path) -> list[str]:
    return ["-sc.model", str(server / "head")] if (server / "head").exists() else []


def public_rows(measured: Path = MEASURED) -> Iterator[Evidence]:
    """A row that the simulator refuses is named and left out."""
    with (measured / "runs.csv").open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            try:
                case = _row_case(row, measured / "configs" / row["config"])
            except InputError as error:
                print(f"Refused {row['id']}: {error}")
                continue
            model = re.sub(r"-(nvfp4|fp8|int4|awq)$", "", row["config"])
            yield Evidence(
                name=row["id"],
                quality=row["quality"],
                group=f"{model} on {row['card']}",
                host=f"{row['source']} {row['card']}",
                load="x".join(row[key] for key in ("concurrency", "prompt_tokens", "output_tokens")),
                case=case,
                mean_token_s=float(row["tpot_s"] or "nan"),
                pinned=bool(row["vllm_version"]),
            )


def _row_case(row: dict[str, str], config: Path) -> Case:
    setup = resolve_setup(config, row["card"], None, shlex.split(row["serve_flags"]), None, PUBLIC_ROWS_VERSION)
    streams, prompt, output = (int(row[key]) for key in ("concurrency", "prompt_tokens", "output_tokens"))
    requests = min(int(row["requests"] or REQUESTS_A_STREAM * streams), max(REQUESTS_A_STREAM * streams, 8))
    load = Load(plain=True, agents=streams, prompt_tokens=prompt, output_tokens=output, limit=requests)
    server = setup.start()
    noted = re.search(r"acceptance_length=(\d+\.?\d*)", row["note"])
    acceptance = _acceptance(noted[1] if noted else "", server.drafter.tokens)

    ttft_s, token_s, watts = (float(row[key] or "nan") for key in ("ttft_s", "tpot_s", "watts"))
    rate = float(row["output_tokens_per_s"] or streams * output / (ttft_s + (output - 1) * token_s))
    measured, noise = np.full(FIGURES, np.nan), np.full(FIGURES, TTFT_NOISE)
    measured[:2], noise[:2] = (requests * output / rate, watts), (RATE_NOISE, WATTS_NOISE)
    if streams == 1:  # with more, it depends on how their requests are staggered, which is not published
        measured[2 + BANDS // 2] = ttft_s
    simulation = Simulation(server=server, hardware=setup.hardware, agents=streams, acceptance=acceptance)
    return Case(simulation=simulation, tasks=list(shapes_of(make_workload(load))), measured=measured, noise=noise)


def pair_load(row: dict[str, str], scratch: Path) -> Load:
    """Of a row of speculation.csv."""
    streams, prompt, reply = (int(row[key]) for key in ("concurrency", "prompt_tokens", "output_tokens"))
    reply = max(reply, SHORTEST_LONE_REPLY) if row["measure"] == "decode" and streams == 1 else reply
    requests = max(REQUESTS_A_STREAM * streams, 8)
    if "shared_prompt" not in row["note"]:
        return Load(plain=True, agents=streams, limit=requests, prompt_tokens=prompt, output_tokens=reply)
    hashes, trace = list(range(ceil(prompt / HASH_TOKENS))), scratch / f"{streams}x{prompt}x{reply}.jsonl"
    line = f'{{"timestamp": 0, "input_length": {prompt}, "output_length": {reply}, "hash_ids": {hashes}}}\n'
    trace.write_text(requests * line)
    return Load(trace=trace, trace_format="mooncake", time_scale=0, agents=streams)


def pair_rows(measured: Path = MEASURED) -> list[dict[str, str]]:
    with (measured / "speculation.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def public_pairs(measured: Path = MEASURED) -> Iterator[Evidence]:
    """The server without drafts, and then with them, of each good pair whose acceptance was measured."""
    with TemporaryDirectory() as scratch, chdir(measured / "configs"):  # where a drafter's folder is found
        for row in pair_rows(measured):
            if row["quality"] != "good" or not row["acceptance_length"] or "also in runs.csv" in row["note"]:
                continue
            load = pair_load(row, Path(scratch))
            try:
                cases = {side: _side_case(row, side, load) for side in ("off", "on")}
            except InputError as error:
                print(f"Refused {row['id']}: {error}")
                continue
            for side, case in cases.items():
                group = f"{row['config']} on {row['card']}"
                yield Evidence(
                    name=f"{row['id']} {side}",
                    quality="pair",
                    group=group,
                    host=row["source"],
                    load=row["id"],
                    case=case,
                )


def _side_case(row: dict[str, str], side: str, load: Load) -> Case:
    flags = shlex.split(row[f"flags_{side}"])
    setup = resolve_setup(Path(row["config"]), row["card"], None, flags, None, PUBLIC_ROWS_VERSION)
    server, tasks = setup.start(), list(shapes_of(make_workload(load)))
    acceptance = _acceptance(row["acceptance_length"], server.drafter.tokens)
    measured, noise = np.full(FIGURES, np.nan), np.full(FIGURES, RATE_NOISE)
    if row["measure"] == "decode":
        measured[2 + BANDS + BANDS // 2] = 1 / float(row[side])
    else:
        measured[0] = sum(task.steps[0].output.tokens for task in tasks) / float(row[side])
    simulation = Simulation(server=server, hardware=setup.hardware, agents=load.agents, acceptance=acceptance)
    return Case(simulation=simulation, tasks=tasks, measured=measured, noise=noise)


def _acceptance(length: str, drafts: int) -> DraftRates | None:
    """Each draft passes with the same chance, such that a step yields the published number of tokens."""
    return DraftRates(rates_for(float(length), drafts), "given") if drafts and length else None
