"""From a scenario's name or file to its arms, with everything checked that can be before a server starts."""

import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from loadgen.core.errors import InputError, require_range, suggest
from loadgen.core.user_files import UserFile, read_user_file
from loadgen.core.vllm.flags import Flags
from loadgen.live.settings import Endpoint, Metering, Sampling
from loadgen.study.arm import Arm
from loadgen.study.scenario.commands import DEFAULT_PORT, Commands
from loadgen.study.scenario.keys import MAX_LAUNCHES, ArmKeys, LosslessKeys, ScenarioFile
from loadgen.study.scenario.shipped import SHIPPED, find_scenario
from loadgen.workload.load import Load

CONTROL_PREFIXES = {"control": "control-", "reverse_control": "reverse-control-"}

_ARM_NAME = re.compile(r"\w[\w.+=@,-]{0,63}")
_TAKEN_NAMES = ("earlier", "study.json", "report.html", "report.md", "report.csv")


@dataclass(frozen=True, kw_only=True)
class Scenario:
    name: str
    path: Path
    keys: ScenarioFile
    simulated: bool
    arms: Sequence[Arm]
    commands: Commands
    simulated_model: str | None
    card: str | None
    profile: Path | None
    sampling: Sampling
    metering: Metering
    lossless: LosslessKeys | None
    warnings: Sequence[str]

    def endpoint(self, url: str, flags: Flags | None) -> Endpoint:
        """A server that we start with --api-key is asked with that key."""
        given = _given(self.keys.connection)
        if flags and (key := flags.text("api-key")):
            given["headers"] = {"Authorization": f"Bearer {key}", **given.get("headers", {})}
        if "ca_file" in given:
            given["ca_file"] = _beside(self.path, given["ca_file"])
        return Endpoint(url, **given)

    def plain_loads(self) -> dict[int, Load]:
        """By the number of streams."""
        if (plain := self.keys.plain_benchmark) is None:
            return {}
        return {
            streams: Load(
                plain=True,
                agents=streams,
                limit=streams * plain.requests_per_stream,
                prompt_tokens=plain.prompt_tokens,
                output_tokens=plain.output_tokens,
            )
            for streams in plain.streams
        }


class Overrides(NamedTuple):
    """The command line's settings, which win over the file's."""

    model: str | None = None
    card: str | None = None
    profile: Path | str | None = None
    agents: int | None = None
    limit: int | None = None
    trace: Path | str | None = None
    launches: int | None = None
    reverse_controls: bool = False


def load_scenario(name: Path | str, simulated: bool, overrides: Overrides = Overrides()) -> Scenario:  # noqa: B008
    model, card, profile, agents, limit, trace, launches, reverse_controls = overrides
    require_range("--launches", launches, 1, MAX_LAUNCHES)
    path = find_scenario(name)
    keys = read_user_file(path, ScenarioFile)
    keys = keys.model_copy(
        update={"launches": launches or keys.launches, "reverse_controls": reverse_controls or keys.reverse_controls}
    )
    with _at(path, "workload"):
        load = _load(path, keys, simulated)
    if trace:
        load = replace(load, trace=Path(trace).absolute(), tasks=Load.tasks, scripted=False, plain=False)
        ungraded = keys.simulation.model_copy(update={"solve_rate": None})  # it was assumed of other tasks
        keys = keys.model_copy(update={"simulation": ungraded})
    load = replace(load, **_without_none(agents=agents, limit=limit))
    with _at(path, "flags"):
        shared = _with_flags(path, Flags(), keys.flags)
    served = _file_or_name(Path.cwd(), model) or _file_or_name(path.parent, keys.model or shared.model)
    with _at(path):
        port = keys.server.port or _port(shared)
        commands = Commands(keys.server, served, port, Path.cwd() if path.parent == SHIPPED else path.parent)
    with _at(path, "requests"):
        sampling = Sampling(**_given(keys.requests))
    with _at(path, "energy"):
        metering = Metering(**_given(keys.energy))
    if not (profile or card) and keys.simulation.profile:
        profile = _beside(path, keys.simulation.profile)
    lossless = keys.lossless
    if lossless and lossless.prompts:
        lossless = lossless.model_copy(update={"prompts": str(_beside(path, lossless.prompts))})
    scenario = Scenario(
        name=path.stem,
        path=path,
        keys=keys,
        simulated=simulated,
        arms=list(_arms(path, keys, Flags(shared.values), load, simulated)),
        commands=commands,
        simulated_model=served if model else _file_or_name(path.parent, keys.simulation.model) or served,
        card=_file_or_name(Path.cwd(), card) or (None if profile else _file_or_name(path.parent, keys.card)),
        profile=Path(profile).absolute() if profile else None,
        sampling=sampling,
        metering=metering,
        lossless=lossless,
        warnings=list(_warnings(keys, simulated, overrides)),
    )
    for arm in scenario.arms:
        with _at(path, f"arms.{arm.name}.url" if arm.url else "connection"):
            scenario.endpoint(arm.url or commands.launch(Flags()).url, arm.flags)
    return scenario


def _load(path: Path, keys: ScenarioFile, simulated: bool) -> Load:
    given = _given(keys.workload)
    if simulated and keys.simulation.trace:
        kept = {
            key: given[key] for key in ("agents", "rate", "limit", "duration", "tool_delay", "seed") if key in given
        }
        given = kept | {"trace": keys.simulation.trace}
    if given.get("trace"):
        given["trace"] = _beside(path, given["trace"])
    if "tasks" in given:
        given["tasks"] = ",".join(str(_file_or_name(path.parent, name.strip())) for name in given["tasks"].split(","))
    if given.get("tokenizer"):
        given["tokenizer"] = _file_or_name(path.parent, str(given["tokenizer"]))
    return Load(**given)


def _arms(path: Path, keys: ScenarioFile, shared: Flags, load: Load, simulated: bool) -> Iterator[Arm]:
    first = next(iter(keys.arms))
    for name, arm in keys.arms.items():
        with _at(path, f"arms.{name}"):
            _check_name(name, keys.arms)
            if arm.baseline is not None and arm.baseline not in keys.arms:
                raise InputError(f"its baseline {arm.baseline} is not an arm. {suggest(arm.baseline, keys.arms)}")
            flags = _with_flags(path, shared, arm.flags or ())
            if simulated:
                flags = _with_flags(path, _with_flags(path, flags, keys.simulation.flags), arm.simulation.flags)
            flags.json("speculative-config")
            if flags.text("port") != shared.text("port"):
                raise InputError("all arms share one port. Set server.port, or give this arm a url.")
            is_baseline = name == (arm.baseline or first) or (
                arm.baseline is None and any(other.baseline == name for other in keys.arms.values())
            )
            yield Arm(
                name=name,
                label=arm.label or name,
                role="baseline" if is_baseline else "candidate",
                flags=None if arm.url and arm.flags is None else flags,
                load=replace(load, agents=arm.agents) if arm.agents else load,
                url=arm.url,
                baseline=None if is_baseline else arm.baseline or first,
                acceptance=arm.simulation.acceptance,
            )


def _check_name(name: str, arms: dict[str, ArmKeys]) -> None:
    if not _ARM_NAME.fullmatch(name):
        raise InputError(
            "the name becomes a folder, so use up to 64 letters, digits and - _ . + Put the rest in `label`."
        )
    others = [other for other in arms if other != name]
    taken = [*_TAKEN_NAMES, *others, *(prefix + other for other in others for prefix in CONTROL_PREFIXES.values())]
    if name.casefold() in map(str.casefold, taken):
        raise InputError("the study uses this name for another folder. Rename the arm.")


def _with_flags(path: Path, flags: Flags, lines: Sequence[str]) -> Flags:
    """An item of a YAML list is a line of flags, or one value of the flag before it."""
    if not lines:
        return flags
    first, *rest = lines
    flags = flags.override(" ".join([first, *(line if line.startswith("-") else shlex.quote(line) for line in rest)]))
    if config := flags.text("config"):
        flags = flags.override(["--config", str(_beside(path, config))])
    return flags


def _port(flags: Flags) -> int:
    port = flags.text("port") or str(DEFAULT_PORT)
    if not port.isdecimal() or not 0 < int(port) < 2**16:
        raise InputError(f"flags: --port must be from 1 to 65535, not {port}.")
    return int(port)


def _warnings(keys: ScenarioFile, simulated: bool, overrides: Overrides) -> Iterator[str]:
    if overrides.agents and (own := [name for name, arm in keys.arms.items() if arm.agents]):
        yield f"--agents does not change the arms that set their own: {', '.join(own)}."
    if simulated and (overrides.card or overrides.model or overrides.profile):
        lines = [*keys.simulation.flags, *(line for arm in keys.arms.values() for line in arm.simulation.flags)]
        if any("num-gpu-blocks-override" in line.replace("_", "-") for line in lines):
            yield (
                "The scenario's `simulation` flags fix the KV sizes, so they are not those of another card or model. "
                "To change that, copy it with --show, and leave out their --num-gpu-blocks-override."
            )
    if simulated and keys.simulation.trace and overrides.limit and not overrides.trace:
        yield (
            f"--limit keeps the first {overrides.limit:,} tasks of {keys.simulation.trace}. If those are not typical "
            "of it, the verdicts differ from the whole workload's."
        )
    if simulated and keys.lossless:
        yield "A simulation has no answers, so the lossless check was not made. It needs real servers."
    if not simulated and keys.launches > 1 and any(arm.url for arm in keys.arms.values()):
        yield "An arm with a url is measured again, not launched again, so its interval leaves out what launches vary."


def _without_none(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _given(section: UserFile) -> dict[str, Any]:
    return section.model_dump(exclude_unset=True)


def _beside(scenario: Path, name: Path | str) -> Path:
    return (scenario.parent / Path(name).expanduser()).absolute()


def _file_or_name(folder: Path, name: str | None) -> str | None:
    """A bare word is a preset's or a family's name, even where a folder is called the same."""
    if name and (path := folder / Path(name).expanduser()).exists() and ("/" in name or path.suffix):
        return str(path.absolute())
    return name


@contextmanager
def _at(path: Path, key: str = "") -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(": ".join(filter(None, (str(path), key, str(error))))) from error
