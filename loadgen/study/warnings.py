"""Of all that a study's runs and comparisons warn of, the few things that bear on its decision."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields

from loadgen.core.vllm.releases.flag_table import SPELLINGS
from loadgen.core.warnings import Caveat, Kind
from loadgen.study.folder import LaunchRecord
from loadgen.study.results import Study
from loadgen.study.scenario.keys import KEYS_BY_FLAG
from loadgen.study.scenario.scenario import Overrides

_SAID_BY_A_COMPARISON = (Kind.ASSUMED_ACCEPTANCE, Kind.ACCEPTANCE_FROM_TEXT, Kind.FORCED_ACCEPTANCE)
_CURES_IN_A_SCENARIO = {Kind.ASSUMED_ACCEPTANCE: "Give the arm a simulation.acceptance_length."}
# Those of vLLM, and those that `loadgen study` has too.
_STILL_FLAGS = {*SPELLINGS, *("--" + field.name.replace("_", "-") for field in fields(Overrides))}
_FLAG = re.compile(r"--[a-z][a-z-]*")
_FIGURE = re.compile(r"\d[\d,.]*")


def study_warnings(
    study: Study, general: Sequence[Caveat], records: Mapping[str, Sequence[LaunchRecord]]
) -> Iterator[Caveat]:
    """One that several arms share stands once, and names them."""
    if study.status == "interrupted":
        cure = "Run the same command again: it keeps the finished arms, and goes on."
        yield Caveat(Kind.PARTIAL, "This study was interrupted.", cure)
    yield from general
    arms_of: dict[Caveat, dict[str, None]] = defaultdict(dict)
    for name, warning in (*_of_launches(study, records), *_of_runs(study), *_of_comparisons(study)):
        arms_of[for_a_scenario(warning)][name] = None
    for warning, names in arms_of.items():
        of_all = len(names) > 1 and names.keys() >= study.comparisons.keys()
        yield warning if of_all else warning.about(", ".join(names))


def for_a_scenario(warning: Caveat) -> Caveat:
    cure = _CURES_IN_A_SCENARIO.get(warning.kind, warning.cure)
    return Caveat(warning.kind, with_keys_for_flags(warning.cause), with_keys_for_flags(cure))


def with_keys_for_flags(message: str) -> str:
    """Most flags of `loadgen run` are keys of a scenario, and `loadgen study` does not take them."""
    return _FLAG.sub(lambda flag: flag[0] if flag[0] in _STILL_FLAGS else KEYS_BY_FLAG.get(flag[0], flag[0]), message)


def _of_launches(study: Study, records: Mapping[str, Sequence[LaunchRecord]]) -> Iterator[tuple[str, Caveat]]:
    for name in study.details:
        for record in records[name]:
            yield from ((name, warning) for warning in record.warnings)
            if record.failure and name in study.arms:
                yield name, Caveat(Kind.SERVER_FAULT, f"A launch failed, and is left out. {record.failure}")


def _of_runs(study: Study) -> Iterator[tuple[str, Caveat]]:
    """Those that every run has, and those of the runs that the decision rests on."""
    runs = {rank.arm: study.arms[rank.arm].warnings for rank in study.ranking}
    decisive = [study.recommendation.arm] if study.recommendation and len(runs) > 2 else list(runs)[:2]
    first: dict[str, Caveat] = {}  # of those that differ only in their figures
    for name, warnings in runs.items():
        for warning in warnings:
            matters = name in decisive or all(warning in others for others in runs.values())
            is_repeat = study.comparisons and warning.kind in _SAID_BY_A_COMPARISON
            if matters and not is_repeat and first.setdefault(_FIGURE.sub("", warning), warning) == warning:
                yield name, warning


def _of_comparisons(study: Study) -> Iterator[tuple[str, Caveat]]:
    for name, comparison in study.comparisons.items():
        needless = {
            Kind.ACCEPTANCE_DECIDES: comparison.acceptance_can_turn is False,
            Kind.NO_INTERVAL: len(study.own_arms) == 2,  # the verdict says why
        }
        yield from ((name, warning) for warning in comparison.warnings if not needless.get(warning.kind))
