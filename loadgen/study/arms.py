"""An arm, which is one server setting under one load, and the commands that start and stop its server."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from loadgen.core.errors import InputError, suggest
from loadgen.core.records import RunInfo
from loadgen.core.secrets import mask_arguments, mask_text
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.pasted import named_version
from loadgen.core.vllm.releases.flag_table import SPELLINGS
from loadgen.core.vllm.releases.release import UNSTATED, Release, choose_release
from loadgen.core.vllm.server_settings import ServerSettings, speculative_config
from loadgen.core.vllm.start_up_log import logs_acceptance
from loadgen.live.launcher import ServerCommands
from loadgen.live.settings import with_scheme
from loadgen.sim.acceptance.given import GivenAcceptance, read_acceptance
from loadgen.sim.fleet.routing import ONE_SERVER, Deployment
from loadgen.study.folder import LaunchRecord
from loadgen.study.results import Role
from loadgen.study.scenario_file import ArmKeys, ArmSimulationKeys, ScenarioFile, ServerKeys, at_key, beside, model_in
from loadgen.workload.load import Load

T = TypeVar("T")

CONTROL_PREFIXES = {"control": "control-", "reverse_control": "reverse-control-"}

_ARM_NAME = re.compile(r"\w[\w.+=@,-]{0,63}")
_TAKEN_NAMES = ("earlier", "study.json", "report.html", "report.md", "report.csv")
_KV_SIZES = ("num-gpu-blocks-override", "kv-cache-memory-bytes")

DEFAULT_PORT = 8000

_PLACEHOLDERS = ("model", "port", "flags")
_PLACEHOLDER = re.compile(r"""(?<![$\{])(["']?)\{(\w+)\}\1""")  # not ${NAME}, {{.Go}} or JSON
_VARIABLE = re.compile(r"[A-Z_][A-Z_\d]*=\S*$")
_SETTINGS = {*ServerSettings.__struct_encode_fields__, "spec-method", "spec-model", "spec-tokens"}


@dataclass(frozen=True, kw_only=True)
class Arm:
    name: str
    label: str
    role: Role
    flags: Flags | None  # None: a server that is already up, of which nothing was said
    real_flags: Flags = field(default_factory=Flags)  # without those that are only for the simulator
    release: Release  # to simulate. Of a real server it is a guess, until the server says
    stated_version: str | None = None  # by the command line or by a key
    written_for: str = UNSTATED  # the release in whose blocks its flags count
    load: Load
    url: str | None = None
    start: str | None = None  # in place of the scenario's commands
    stop: str | None = None
    deployment: Deployment = ONE_SERVER
    baseline: str | None = None
    acceptance: GivenAcceptance | None = None  # for the simulator
    most_kv_tokens: int | None = None  # a control's KV size is the largest that does not exceed this

    @property
    def work(self) -> object:
        """Equal for two arms that would give the same result."""
        return self.flags, self.release, self.url, self.start, self.deployment, self.load, self.acceptance


class Job(NamedTuple):
    """One launch of one arm."""

    arm: Arm
    number: int
    folder: Path


class Bench(Protocol):
    def check(self, arms: Sequence[Arm]) -> None:
        """Raise whatever would stop every arm, before any starts."""

    def settings(self, arm: Arm) -> dict[str, Any]:
        """What decides the arm's result, beside its flags, its load and files."""

    def files(self, arm: Arm) -> list[Path]:
        """The files and folders that its server reads."""

    def server_is_unchanged(self, arm: Arm, earlier: RunInfo) -> bool:
        """For a server that the study does not start, and so cannot know by its files."""

    def measure(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, LaunchRecord]]:
        """Fill each job's folder, and yield how it went."""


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


@dataclass(frozen=True)
class Commands:
    keys: ServerKeys
    model: str | None
    port: int
    directory: Path

    def __post_init__(self) -> None:
        for key, template in (("start", self.keys.start), ("stop", self.keys.stop or "")):
            for _, name in _PLACEHOLDER.findall(template):
                if name not in _PLACEHOLDERS:
                    raise InputError(f"server.{key} holds {{{name}}}. {suggest(name, _PLACEHOLDERS)}")
        words = self._words()
        for spelling in (re.split("[=.]", word)[0].replace("_", "-") for word in words if word.startswith("-")):
            if spelling in SPELLINGS and SPELLINGS[spelling][0] in _SETTINGS:
                raise InputError(
                    f"server.start sets {spelling}, where the controls and the simulator cannot see it. "
                    "Move it to `flags`."
                )
        if "--port" in self.keys.start and "{port}" not in self.keys.start and str(self.port) not in self.keys.start:
            raise InputError(f"server.start names another port than {self.port}. Write {{port}}, and set server.port.")

    def launch(self, flags: Flags) -> ServerCommands:
        keys = self.keys
        start = keys.start if "{flags}" in keys.start else f"{keys.start.rstrip()} {{flags}}"
        return ServerCommands(
            start=self._filled(start, flags),
            stop=keys.stop and self._filled(keys.stop, flags),
            directory=self.directory,
            environment={**flags.environment, **flags.secret_environment},
            host=keys.host,
            port=self.port,
            start_timeout=keys.start_timeout,
            stop_timeout=keys.stop_timeout,
        )

    def shown(self, flags: Flags) -> str:
        variables = (f"{name}={shlex.quote(value)}" for name, value in flags.environment.items())
        return mask_text(" ".join([*variables, self.launch(flags).start]))

    def to_record(self, flags: Flags) -> list[str]:
        """The flags, after their own variables and those that the start command sets."""
        variables = [word for word in self._words() if _VARIABLE.match(word)]
        return Flags.parse(variables).override(flags.with_environment()).with_environment()

    def program(self) -> list[str]:
        """The start command without its variables."""
        words = (word for word in self._words() if word not in ("env", "-e", "--env", "{flags}"))
        return mask_arguments([word for word in words if not _VARIABLE.match(word)])

    def _words(self) -> list[str]:
        try:
            return [word.removeprefix("--env=") for word in shlex.split(self.keys.start.replace("\\\n", " "))]
        except ValueError as error:
            raise InputError(f"server.start is not a whole shell command: {error}.") from error

    def _filled(self, template: str, flags: Flags) -> str:
        """Each value is quoted for the shell, so quotes that the user put around a placeholder are dropped."""
        values = {
            "model": shlex.quote(flags.model or self.model or "MODEL"),
            "port": str(self.port),
            "flags": shlex.join(flags.without("port").arguments(as_typed=True)),
        }
        return _PLACEHOLDER.sub(lambda match: values[match[2]], template).strip()
