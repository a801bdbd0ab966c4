"""The speculations that a plan tries, and the draft acceptance that it takes for each."""

import json
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from loadgen.core.errors import InputError
from loadgen.core.vllm.draft_methods import methods_of
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.server_settings import speculative_config
from loadgen.planning.candidate import NO_SPECULATION, SPECULATION, Candidate
from loadgen.planning.options import Sweep
from loadgen.sim.acceptance.from_text import rates_from_text
from loadgen.sim.acceptance.given import GivenAcceptance, given_rates
from loadgen.sim.acceptance.rates import DraftRates
from loadgen.sim.recorded_run import RecordedRun
from loadgen.sim.sizing.server import Server
from loadgen.workload.sessions import Sessions


def speculation_names(sweep: Sweep, own: Server) -> list[str]:
    """None first, where it is among them."""
    own_names = [f"{own.drafter.method}-{own.drafter.tokens}"] if own.drafter.tokens else []
    unasked = [NO_SPECULATION, *_at_hand(own), *own_names] if sweep.search else own_names or [NO_SPECULATION]
    names = sorted(dict.fromkeys(sweep.speculation or unasked), key=NO_SPECULATION.__ne__)
    for name in names:
        method = methods_of().get(name.partition("-")[0])
        has_its_model = method and method.name == own.drafter.method and "model" in _real_keys(own.flags)
        if method and method.has_checkpoint and not has_its_model:
            raise InputError(
                f"--speculation {name} needs its checkpoint: give --speculative-config with a model after `--`."
            )
    return names


def with_speculation(candidate: Candidate, name: str) -> Candidate:
    own = candidate.without(SPECULATION)
    if name == own.speculation:
        return own
    method, _, depth = name.partition("-")
    keys = dict(own.draft_keys) if own.draft_keys.get("method") == method else {}
    return own.changed(SPECULATION, depth and _typed(keys | {"method": method, "num_speculative_tokens": int(depth)}))


def real_speculation(own: Server) -> str:
    """The server's, with its method and depth spelt out, and without rates that were only for a test."""
    if not own.drafter.tokens:
        return ""
    return _typed(_real_keys(own.flags) | {"method": own.drafter.method, "num_speculative_tokens": own.drafter.tokens})


def known_acceptance(
    sweep: Sweep, names: list[str], yours: Candidate, recording: RecordedRun | None, sessions: Sessions
) -> dict[str, DraftRates]:
    """By method, or by speculation where the text decides. For the others it is assumed."""
    own, (given, for_lookups) = yours.unchecked(), sweep.given_acceptance
    drafter, known, depths = own.drafter, dict[str, DraftRates](), dict[str, int]()
    for method, _, depth in (name.partition("-") for name in names if name != NO_SPECULATION):
        depths[method] = max(int(depth), depths.get(method, 0))
    if drafter.synthetic_rates:
        known[str(drafter.method)] = DraftRates(drafter.synthetic_rates, "synthetic")
    elif rates := given_rates(None, own) or (recording and drafter.tokens and recording.acceptance(own, Flags())):
        known[str(drafter.method)] = rates
    lookups = [method for method in depths if methods_of()[method].is_lookup]
    for stated, methods in ((given, _methods_of(given, depths, own) if given else []), (for_lookups, lookups)):
        if stated:
            known |= {each: stated.at(drafter.tokens if each == drafter.method else depths[each]) for each in methods}
    for name in (name for name in names if name.partition("-")[0] in set(lookups) - known.keys()):
        drafting = replace(yours.setup, flags=with_speculation(yours, name).flags).draft()
        if from_text := rates_from_text(drafting, sessions.text_sample):
            known[name] = from_text
    return known


def _methods_of(given: GivenAcceptance, depths: Mapping[str, int], own: Server) -> list[str]:
    """What a server logged holds for its own method alone."""
    method = own.drafter.method
    if not given.rates and method is not None:
        if method not in depths:
            raise InputError(f"{given.flag} is taken to be that of your flags' {method}. Add it to --speculation.")
        return [method]
    kinds = [methods_of()[each] for each in depths]
    at_hand = (kind.name for kind in kinds if not kind.is_lookup and (kind.name == method or own.model.mtp_layers))
    if trained := list(at_hand):
        return trained
    if not given.rates and len(kinds) == 1 and kinds[0].is_lookup:
        return list(depths)
    raise InputError(f"{given.flag} is for a trained drafter, and this plan has none. Lookups have --ngram-acceptance.")


def _at_hand(own: Server) -> Iterator[str]:
    """The methods that need nothing more than the flags name, each at its usual depths."""
    methods, drafter = methods_of(own.release), own.drafter
    suffix = [] if methods["suffix"].on_host else [methods["suffix"]]  # on the host it needs a further package
    for method in (methods["mtp"], methods["ngram"], *suffix, *[drafter.kind] * drafter.kind.has_checkpoint):
        deepest = drafter.weights.trained_depth if method is drafter.kind else None
        yield from (f"{method.name}-{min(depth, deepest or depth)}" for depth in method.usual_depths)


def _real_keys(flags: Flags) -> dict[str, Any]:
    keys = speculative_config(flags) or {}
    return {key: value for key, value in keys.items() if "synthetic" not in f"{key}{value}"}


def _typed(config: dict[str, Any]) -> str:
    return shlex.join(["--speculative-config", json.dumps(config, separators=(",", ":"))])
