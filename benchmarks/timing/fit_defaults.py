"""Fit the terms that a card has without a profile, and measure their errors on what each fit leaves out.

Usage: python -m benchmarks.timing.fit_defaults [--tables FOLDER]      Two minutes of CPU.

Writes loadgen/sim/timing/fitted.json, and each run's errors to benchmarks/timing/left_out.csv. Rows marked noisy are
scored, and not fitted to. Without the tables of others' benchmarks it fits our own runs, and writes nothing.
"""

import argparse
from collections.abc import Callable, Sequence
from math import exp, expm1
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from benchmarks.timing.evidence import MEASURED, Evidence, own_runs, public_pairs, public_rows
from benchmarks.timing.scores import Score, measure_errors, print_scores, write_scores
from loadgen.core.files import pretty_json
from loadgen.report.terminal import print_table
from loadgen.sim.calibration.cases import FrozenCase
from loadgen.sim.calibration.fit import Deviations, Expectation, Fit, Freedom, slower_frontend, slower_gpu, slower_host
from loadgen.sim.timing.defaults import DESKTOP, FITTED, Fitted, card_terms, families_of, fitted
from loadgen.sim.timing.terms import Terms

# What each term was expected to be before any run was seen, and the spread of its logarithm.
PRIORS = {
    "bandwidth_share": (1, 0.05),
    "arithmetic_share": (0.95, 0.1),
    "overlap": (2, 0.2),
    "unpack_share": (0.8, 0.3),
    "unpack_rows": (30, 0.5),
    "expert_bandwidth_share": (1, 0.1),
    "expert_arithmetic_share": (1, 0.2),
    "kv_bandwidth_share": (1, 0.1),
    "attention_share": (1, 0.15),
    "expert_skew": (0.4, 1),
    "state_bandwidth_share": (0.8, 0.15),
    "link_share": (0.9, 0.3),
    "activation_passes": (2.5, 0.12),
    "unfused_passes": (2, 0.5),
    "scan_passes": (15, 0.4),
    "logit_passes": (4, 0.7),
    "floor_scale": (1, 0.3),
    "layer_s": (15e-6, 0.6),
    "router_s": (10e-6, 0.8),
    "unfused_kernels": (3.5, 0.6),
    "hand_fused_kernels": (1.5, 0.4),
    "draft_pass_s": (0.3e-3, 0.7),
    "launch_s": (0.5e-3, 0.7),
    "unfused_launch": (2.3, 0.05),  # set so as to match our four older hosts, which ran nothing else
    "hand_fused_launch": (1.3, 0.3),
    "expert_launch": (1.5, 0.5),
    "state_launch": (1.5, 0.7),
    "mixing_share": (0.5, 0.7),
    "draft_mixing": (2, 0.5),
    "piecewise_share": (0.4, 0.6),
    "schedule_s": (2e-3, 0.5),
    "sequence_s": (20e-6, 0.7),
    "prefill_s": (2e-3, 1),
    "request_s": (5e-3, 0.7),
    "handling_s": (2e-3, 0.05),
    "tokenize_s": (2.5e-6, 0.7),
    "chunk_s": (100e-6, 0.05),
    "idle_power": (1, 0.3),
    "memory_power": (1, 0.3),
    "arithmetic_power": (1.3, 0.3),
}
# The terms that may differ between families of cards, and how far.
BY_FAMILY = {
    "unpack_share": 0.15,
    "bandwidth_share": 0.05,
    "arithmetic_share": 0.1,
    "layer_s": 0.3,
    "link_share": 0.15,
    "unpack_rows": 0.8,
    "memory_power": 0.2,
}
ON_DESKTOPS = {"launch_s": 0.7}
# What is particular to one host, or to one model on one card, is fitted and dropped, lest it bend the terms.
HOST_SPREAD, GROUP_SPREAD = 0.3, {"own": 0.02, "good": 0.05, "unpinned": 0.15, "pair": 0.15}
# Two of our hosts ran vLLM 0.32's defaults, one about twice as fast as the other. The default host lies between them,
# and nearer the quick one, since two of the three that ran 0.36 were quick too.
BETWEEN = {"h100": 1.6, "h100-mtp": -0.4}
# Ours take longer to plan a step than some published servers take for a whole one, so they do not set that term.
SLOW_PLANNING = {"schedule_s": 1.0}
ROUNDS = 2
WITHOUT_TABLES = """\
{folder} has no runs.csv, so fitted.json stays as it is: our own runs are all on one kind of card, and would make worse
defaults for the others. The shipped terms are also fitted to others' benchmarks, which are not ours to ship:
  runs.csv         github.com/SemiAnalysisAI/InferenceX (as sampled in github.com/ai-dynamo/aiconfigurator),
                   github.com/cloudrift-ai/deplodock and github.com/ish-codes-magic/bytes-per-token
  speculation.csv  cadamcat's dual-radeon-vllm and lichen9240's qwen27b-spec-decode-2x5090, on GitHub
  configs/NAME/    each model's config.json
benchmarks/timing/left_out.csv names the rows, and evidence.py beside it reads their columns. Give --tables a folder."""


def spreads_of(family: str) -> dict[str, float]:
    return ON_DESKTOPS if family == DESKTOP else BY_FAMILY


def expected(run: Evidence) -> Expectation:
    """Of a server that nothing else is known of."""
    card = run.case.simulation.server.card
    terms = card_terms(card, {name: value for name, (value, _) in PRIORS.items()})
    freedoms: dict[str, Freedom] = {name: {name: spread} for name, (_, spread) in PRIORS.items()}
    for family in families_of(card):
        freedoms |= {f"{family}: {name}": {name: spread} for name, spread in spreads_of(family).items()}
    return Expectation(terms, freedoms)


def with_own_freedoms(run: Evidence) -> Expectation:
    terms, freedoms = expected(run)
    own = {
        f"{run.group}, {run.host}, {run.quality}": slower_gpu(GROUP_SPREAD[run.quality if run.pinned else "unpinned"])
    }
    if run.quality == "own":
        key, sign = ("between hosts", BETWEEN[run.host]) if run.host in BETWEEN else (run.host, 1)
        own |= {key: slower_host(sign * HOST_SPREAD), f"{key}, API server": slower_frontend(sign * HOST_SPREAD)}
        own["our hosts' planning"] = SLOW_PLANNING
    return Expectation(terms, {**freedoms, **own})


def fit_all(runs: Sequence[Evidence]) -> tuple[list[FrozenCase], Fit, Deviations]:
    """The steps depend on the terms a little, so they are recorded again after a first fit."""
    expectations, deviations = [with_own_freedoms(run) for run in runs], Deviations()
    for _ in range(ROUNDS):
        frozen = [FrozenCase(run.case, each.at(deviations), 1) for run, each in zip(runs, expectations, strict=True)]
        fit = Fit(frozen, expectations)
        deviations = fit.solve(deviations)
    return frozen, fit, deviations


def blind_terms(runs: Sequence[Evidence], fit: Fit, whole: Deviations, part: Callable[[Evidence], str]) -> list[Terms]:
    """For each run, the terms that are fitted without its part."""
    blind = {
        name: fit.solve(whole, without={index for index, run in enumerate(runs) if part(run) == name})
        for name in dict.fromkeys(map(part, runs))
    }
    return [expected(run).at(blind[part(run)]) for run in runs]


def with_host_of(known: Terms, terms: Terms) -> Terms:
    """Only our runs on the H100 show the host's terms, and these do not depend on the card."""
    names = Terms.__struct_fields__
    of_host = names[names.index("launch_s") : names.index("idle_power")]
    return replace(terms, **{name: getattr(known, name) for name in of_host})


def pair_errors(runs: Sequence[Evidence], frozen: Sequence[FrozenCase], fit: Fit, whole: Deviations) -> list[float]:
    """In the ratio of a server with drafts to the one without, when the fit leaves out all pairs of its source."""
    blind = blind_terms(runs, fit, whole, lambda run: run.host if run.quality == "pair" else "")
    sides = zip(runs, frozen, blind, strict=True)
    misses = [np.nansum(steps.misses(terms)) for run, steps, terms in sides if run.quality == "pair"]
    return [expm1(off - on) for off, on in zip(misses[::2], misses[1::2], strict=True)]


def shipped(runs: Sequence[Evidence], deviations: Deviations) -> tuple[dict[str, float], dict[str, dict[str, float]]]:
    def value(name: str, family: str = "") -> float:
        own = spreads_of(family)[name] * deviations[f"{family}: {name}"] if family else 0
        return float(f"{PRIORS[name][0] * exp(PRIORS[name][1] * deviations[name] + own):.3g}")

    families = sorted({family for run in runs for family in families_of(run.case.simulation.server.card)})
    by_family = {family: {name: value(name, family) for name in spreads_of(family)} for family in families}
    return {name: value(name) for name in PRIORS}, by_family


def fit_own_runs() -> None:
    runs = list(own_runs())
    terms, _ = shipped(runs, fit_all(runs)[2])
    rows = ((name, f"{value:g}", f"{fitted().terms[name]:g}") for name, value in terms.items())
    print_table(("Term", f"Fitted to our {len(runs)} runs", "Shipped"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=Path, default=MEASURED, help="with runs.csv, speculation.csv and configs/")
    folder = parser.parse_args().tables.resolve()
    if not (folder / "runs.csv").exists():
        fit_own_runs()
        print(WITHOUT_TABLES.format(folder=folder))
        return
    evidence = [*own_runs(), *public_rows(folder), *public_pairs(folder)]
    runs = [run for run in evidence if run.quality != "noisy"]
    frozen, fit, deviations = fit_all(runs)
    without_groups = zip(runs, blind_terms(runs, fit, deviations, lambda run: run.group), strict=True)
    left_out = [Score.of(run, terms) for run, terms in without_groups if run.quality != "pair"]
    left_out += [Score.of(run, expected(run).at(deviations)) for run in evidence if run.quality == "noisy"]
    without_cards = zip(runs, frozen, blind_terms(runs, fit, deviations, lambda run: run.card), strict=True)
    on_new_cards = [
        steps.errors(with_host_of(expected(run).at(deviations), terms))[0]
        for run, steps, terms in without_cards
        if run.counts and run.pinned
    ]
    own_hosts = {run.host for run in runs if run.quality == "own"}
    speeds = deviations | {host: place * deviations["between hosts"] for host, place in BETWEEN.items()}
    hosts = [HOST_SPREAD * speeds[host] for host in sorted(own_hosts)]

    terms, by_family = shipped(runs, deviations)
    errors = measure_errors(left_out, on_new_cards, hosts)
    FITTED.write_bytes(pretty_json(Fitted(terms=terms, by_family=by_family, errors=errors)))
    fitted.cache_clear()
    write_scores(left_out)
    more = {
        "agents and known versions, the GPU's terms fitted without the card": on_new_cards,
        "drafts on over off, the whole source left out": pair_errors(runs, frozen, fit, deviations),
    }
    print_scores("Left out of the fit", left_out, more)


if __name__ == "__main__":
    main()
