"""From the keys of a scenario to its arms."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from loadgen.core.errors import InputError, suggest
from loadgen.core.secrets import mask_arguments
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.pasted import named_version
from loadgen.core.vllm.releases.release import UNSTATED, Release, choose_release
from loadgen.core.vllm.server_settings import speculative_config
from loadgen.core.vllm.start_up_log import logs_acceptance
from loadgen.live.settings import with_scheme
from loadgen.sim.acceptance.given import GivenAcceptance, read_acceptance
from loadgen.sim.fleet.routing import Deployment
from loadgen.study.arm import Arm
from loadgen.study.scenario_file import ArmKeys, ArmSimulationKeys, ScenarioFile, at_key, beside, model_in
from loadgen.workload.load import Load

T = TypeVar("T")

CONTROL_PREFIXES = {"control": "control-", "reverse_control": "reverse-control-"}

_ARM_NAME = re.compile(r"\w[\w.+=@,-]{0,63}")
_TAKEN_NAMES = ("earlier", "study.json", "report.html", "report.md", "report.csv")
_KV_SIZES = ("num-gpu-blocks-override", "kv-cache-memory-bytes")


class Versions(NamedTuple):
    """Of vLLM, as they come from outside the scenario."""

    given: str | None  # by --vllm-version
    begun_as: str | None  # by the study that is being resumed

    def of_arm(self, keys: ScenarioFile, arm: ArmKeys, flags: Flags) -> tuple[Release, str | None, str]:
        """The release, the version that was stated for it, and the one that its flags were written for."""
        own = arm.vllm_version or named_version(arm.start or "")
        shared = keys.vllm_version or flags.version or named_version(arm.start or keys.server.start)
        release = choose_release(own or self.given, shared, self.begun_as)
        is_stated = arm.vllm_version or (not own and (self.given or keys.vllm_version))
        return release, release.asked_for if is_stated else None, own or shared or UNSTATED


def make_arms(
    path: Path, keys: ScenarioFile, shared: Flags, load: Load, versions: Versions, *, simulated: bool, own_server: bool
) -> Iterator[Arm]:
    """KV sizes under `simulation` are those of the scenario's own model and card, and so need `own_server`."""
    first = next(iter(keys.arms))
    for name, arm in keys.arms.items():
        with at_key(path, f"arms.{name}"):
            _check(name, arm, keys.arms)
            flags = real = with_flags(path, shared, arm.flags or ())
            if simulated:
                extra = with_flags(path, with_flags(path, real, keys.simulation.flags), arm.simulation.flags)
                flags = _with_local_models(path, extra if own_server else _with_kv_size_of(real, extra))
            flags.json("speculative-config")
            if flags.text("port") != shared.text("port"):
                raise InputError("all arms share one port. Set server.port, or give this arm a url.")
            is_baseline = name == (arm.baseline or first) or (
                arm.baseline is None and any(other.baseline == name for other in keys.arms.values())
            )
            release, stated_version, written_for = versions.of_arm(keys, arm, real)
            yield Arm(
                name=name,
                label=arm.label or name,
                role="baseline" if is_baseline else "candidate",
                flags=None if arm.url and arm.flags is None else flags,
                real_flags=real,
                release=release,
                stated_version=stated_version,
                written_for=written_for,
                load=replace(load, agents=arm.agents) if arm.agents else load,
                url=arm.url and with_scheme(arm.url),
                start=arm.start,
                stop=arm.stop,
                deployment=Deployment(arm.replicas or keys.replicas, arm.routing or keys.routing),
                baseline=None if is_baseline else arm.baseline or first,
                acceptance=_acceptance(path, arm.simulation),
            )


def _acceptance(path: Path, keys: ArmSimulationKeys) -> GivenAcceptance | None:
    length = keys.acceptance_length
    if isinstance(length, str) and not logs_acceptance(length) and (log := beside(path, length)).is_file():
        length = str(log)
    return read_acceptance(keys.acceptance, length)


def with_flags(path: Path, flags: Flags, lines: Sequence[str]) -> Flags:
    flags = flags.override(lines[0] if len(lines) == 1 else lines)
    if config := flags.text("config"):
        flags = flags.override(["--config", str(beside(path, config))])
    return flags


def _with_kv_size_of(model: Flags, flags: Flags) -> Flags:
    sizes = {name: model.values[name] for name in _KV_SIZES if name in model}
    return replace(flags, values={**flags.without(*_KV_SIZES).values, **sizes})


def distinct_flags(arm: Arm, arms: Sequence[Arm], shared: Flags) -> list[str]:
    """The flags and variables by which an arm is known: its own, unless every arm has them too."""
    flags, others = arm.real_flags, [other.real_flags for other in arms]
    values = _distinct(flags.values, shared.values, [other.values for other in others])
    variables = _distinct(flags.environment, shared.environment, [other.environment for other in others])
    return mask_arguments(Flags(values, environment=variables).with_environment())


def other_choices(arm: Arm, arms: Sequence[Arm]) -> Iterator[str]:
    """What sets an arm apart, beside its flags."""
    if arm.real_flags.model and len({other.real_flags.model for other in arms}) > 1:
        yield f"the model {arm.real_flags.model}"
    if arm.stated_version and len({other.release.asked_for for other in arms}) > 1:
        yield f"vLLM {arm.stated_version}"
    if arm.start and len({other.start for other in arms}) > 1:
        yield "its own start command"
    if arm.load.agents and len({other.load.agents for other in arms}) > 1:
        yield f"{arm.load.agents:,} agent{'s' * (arm.load.agents > 1)}"
    if len({other.deployment for other in arms}) > 1:
        replicas, routing = arm.deployment.replicas, arm.deployment.routing
        yield f"{replicas:,} replicas behind {routing} routing" if replicas > 1 else "1 replica"


def _distinct(own: Mapping[str, T], shared: Mapping[str, T], everyones: Sequence[Mapping[str, T]]) -> dict[str, T]:
    stated = ((name, value) for name, value in own.items() if shared.get(name) != value)
    return {name: value for name, value in stated if any(other.get(name) != value for other in everyones)}


def _with_local_models(path: Path, flags: Flags) -> Flags:
    """vLLM starts in the scenario's folder, and the simulator does not."""
    draft = (speculative_config(flags) or {}).get("model")
    if isinstance(draft, str) and (found := model_in(path.parent, draft)) != draft:
        flags = flags.override(["--spec-model" if "spec-model" in flags else "--speculative-config.model", str(found)])
    return replace(flags, model=model_in(path.parent, flags.model))


def _check(name: str, arm: ArmKeys, arms: dict[str, ArmKeys]) -> None:
    if not _ARM_NAME.fullmatch(name):
        raise InputError(
            "the name becomes a folder, so use up to 64 letters, digits and - _ . + Put the rest in `label`."
        )
    others = [other for other in arms if other != name]
    taken = [*_TAKEN_NAMES, *others, *(prefix + other for other in others for prefix in CONTROL_PREFIXES.values())]
    if name.casefold() in map(str.casefold, taken):
        raise InputError("the study uses this name for another folder. Rename the arm.")
    if arm.baseline is not None and arm.baseline not in arms:
        raise InputError(f"its baseline {arm.baseline} is not an arm. {suggest(arm.baseline, arms)}")
    if arm.url and (arm.start or arm.stop):
        raise InputError("a server with a url is already up. Give the arm either a url or its start and stop.")
