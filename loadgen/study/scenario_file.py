"""A scenario's YAML file: where it is, its keys, and the paths in it, which count from its own folder.

docs/reference/study.md explains each key.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import MISSING, fields
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt, create_model

from loadgen.core.errors import MAX_SECONDS, InputError, suggest
from loadgen.core.files import read_text
from loadgen.core.user_files import UserFile
from loadgen.core.vllm.flags import mask_pasted
from loadgen.core.vllm.releases.release import choose_release
from loadgen.live.settings import Endpoint, Metering, Sampling
from loadgen.sim.fleet.routing import MAX_REPLICAS, SimulatedRouting
from loadgen.sim.simulate import MAX_SEEDS
from loadgen.sim.sizing.cards import find_card
from loadgen.sim.sizing.model_config import is_preset
from loadgen.workload.load import Load
from loadgen.workload.long_shapes import LONG_SHAPES
from loadgen.workload.suite.families import BUILT_IN, DEFAULT_SUITE

MAX_ARMS = 200
MAX_LAUNCHES = 50

SHIPPED = Path(str(files("loadgen.scenarios")))


def _keys_of(name: str, settings: type[Any], *, without: str = "", **more: Any) -> type[UserFile]:
    """A section that has a key for each flag of `loadgen run`, so that the two cannot drift apart."""
    keys: dict[str, Any] = {
        field.name: (field.type, None if field.default is MISSING else field.default)
        for field in fields(settings)
        if field.name != without
    }
    return create_model(name, __base__=UserFile, **keys, **more)


def _release_name(version: str) -> str:
    try:
        return choose_release(version).asked_for
    except InputError as error:
        raise ValueError(str(error)) from error


_LISTED = BeforeValidator(lambda value: value if isinstance(value, list) else [] if value is None else [value])
_MAY_BE_EMPTY = BeforeValidator(lambda value: {} if value is None else value)
_OR_ONLY_FLAGS = BeforeValidator(lambda value: {"flags": value} if isinstance(value, str | list) else value or {})
_OR_A_SWITCH = BeforeValidator(lambda value: {} if value is True else None if value is False else value)

Share = Annotated[float, Field(ge=0, le=1)]
Timeout = Annotated[float, Field(gt=0, le=MAX_SECONDS)]
Replicas = Annotated[int, Field(ge=1, le=MAX_REPLICAS)]
VllmVersion = Annotated[str, AfterValidator(_release_name)]
Words = Annotated[tuple[str, ...], _LISTED]

WorkloadKeys = _keys_of("WorkloadKeys", Load, warm_up=(bool, True))
RequestKeys = _keys_of("RequestKeys", Sampling)
ConnectionKeys = _keys_of("ConnectionKeys", Endpoint, without="url")
EnergyKeys = _keys_of("EnergyKeys", Metering, card=(str | None, None))

_SECTIONS = {"workload": WorkloadKeys, "requests": RequestKeys, "connection": ConnectionKeys, "energy": EnergyKeys}
KEYS_BY_FLAG = {
    "--" + key.replace("_", "-"): f"{name}.{key}" for name, section in _SECTIONS.items() for key in section.model_fields
} | {"--acceptance-length": "simulation.acceptance_length"}


class ServerKeys(UserFile):
    start: str = "vllm serve {model} --host 127.0.0.1 --port {port} {flags}"
    stop: str | None = None
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=1, le=65535)] | None = None
    start_timeout: Timeout = 1200.0
    stop_timeout: Timeout = 60.0
    other_flags: Words = ()


class ArmSimulationKeys(UserFile):
    flags: Words = ()
    acceptance: Annotated[tuple[Share, ...], _LISTED] = ()
    acceptance_length: float | str | None = None


class SimulationKeys(UserFile):
    model: str | None = None
    profile: str | None = None
    trace: str | None = None
    flags: Words = ()
    solve_rate: Share | None = None
    seeds: Annotated[int, Field(ge=1, le=MAX_SEEDS)] | None = None


class ArmKeys(UserFile):
    label: str | None = None
    vllm_version: VllmVersion | None = None
    flags: Words | None = None
    url: str | None = None
    start: str | None = None
    stop: str | None = None
    replicas: Replicas | None = None
    routing: SimulatedRouting | None = None
    agents: PositiveInt | None = None
    baseline: str | None = None
    simulation: Annotated[ArmSimulationKeys, _MAY_BE_EMPTY] = ArmSimulationKeys()


class PlainKeys(UserFile):
    streams: Annotated[tuple[PositiveInt, ...], _LISTED] = (1, 8)
    requests_per_stream: PositiveInt = 3
    prompt_tokens: PositiveInt = Load.prompt_tokens
    output_tokens: PositiveInt = Load.output_tokens


class LosslessKeys(UserFile):
    limit: PositiveInt | None = None
    seed: NonNegativeInt = 0
    prompts: str | None = None


class PredictionKeys(UserFile):
    """What a plan expects of one arm."""

    arm: str
    tasks_per_hour: float
    tasks_per_hour_range: tuple[float, float]
    change: float | None = None
    limits: dict[Literal["ttft_s", "later_ttft_s", "tpot_s", "task_s"], float] = Field(default_factory=dict)


class ScenarioFile(UserFile):
    format: Literal[1] = 1
    description: str | None = None
    model: str | None = None
    card: str | None = None
    vllm_version: VllmVersion | None = None
    flags: Words = ()
    replicas: Replicas = 1
    routing: SimulatedRouting = "sticky"
    arms: Annotated[dict[str, Annotated[ArmKeys, _OR_ONLY_FLAGS]], Field(min_length=1, max_length=MAX_ARMS)]
    server: Annotated[ServerKeys, _MAY_BE_EMPTY] = ServerKeys()
    workload: Annotated[WorkloadKeys, _MAY_BE_EMPTY] = WorkloadKeys()  # type: ignore[valid-type]
    requests: Annotated[RequestKeys, _MAY_BE_EMPTY] = RequestKeys()  # type: ignore[valid-type]
    connection: Annotated[ConnectionKeys, _MAY_BE_EMPTY] = ConnectionKeys()  # type: ignore[valid-type]
    energy: Annotated[EnergyKeys, _MAY_BE_EMPTY] = EnergyKeys()  # type: ignore[valid-type]
    plain_benchmark: Annotated[PlainKeys | None, _OR_A_SWITCH] = PlainKeys()
    lossless: Annotated[LosslessKeys | None, _OR_A_SWITCH] = None
    prediction: PredictionKeys | None = None
    controls: bool = True
    reverse_controls: bool = False
    launches: Annotated[int, Field(ge=1, le=MAX_LAUNCHES)] = 1
    simulation: Annotated[SimulationKeys, _MAY_BE_EMPTY] = SimulationKeys()


def shipped_scenarios() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.yaml"))


def find_scenario(name: Path | str) -> Path:
    if (path := Path(name).expanduser()).is_file() or path.suffix in (".yaml", ".yml"):
        return path
    if str(name) not in shipped_scenarios():
        raise InputError(f"{name} is neither a file nor a shipped scenario. {suggest(str(name), shipped_scenarios())}")
    return SHIPPED / f"{name}.yaml"


def scenario_text(name: Path | str) -> str:
    """A shipped scenario's own files are named in full, so that a copy finds them from anywhere."""
    path = find_scenario(name)
    text = mask_pasted(read_text(path))
    for file in SHIPPED.glob("*/*") if path.parent == SHIPPED else ():
        text = text.replace(f": {file.relative_to(SHIPPED)}\n", f": {file}\n")
    return text


def beside(scenario: Path, name: Path | str) -> Path:
    return (scenario.parent / Path(name).expanduser()).absolute()


def model_in(folder: Path, name: str | None) -> str | None:
    return _file_or_name(folder, name, lambda word: is_preset(word, folder))


def card_in(folder: Path, name: str | None) -> str | None:
    return _file_or_name(folder, name, find_card)


def families_in(folder: Path, names: str) -> str:
    built_in = {DEFAULT_SUITE, *BUILT_IN, *LONG_SHAPES}
    return ",".join(str(_file_or_name(folder, name.strip(), built_in.__contains__)) for name in names.split(","))


def _file_or_name(folder: Path, name: str | None, is_built_in: Callable[[str], object]) -> str | None:
    """A built-in name wins over a file or folder that is called the same. `./name` is always a path."""
    if name and not is_built_in(name) and (path := folder / Path(name).expanduser()).exists():
        return str(path.absolute())
    return name


@contextmanager
def at_key(path: Path, key: str = "") -> Iterator[None]:
    """Name the file and the key in any error."""
    try:
        yield
    except InputError as error:
        raise InputError(": ".join(filter(None, (str(path), key, str(error))))) from error
