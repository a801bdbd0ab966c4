"""From a scenario's name or file to its arms, with everything checked that can be before a server starts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from loadgen.analysis.comparison.compare import check_max_loss
from loadgen.analysis.requirements import Rule
from loadgen.core.errors import InputError
from loadgen.core.settings import Settings, option
from loadgen.core.user_files import UserFile, read_user_file
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.releases.flag_table import long_name
from loadgen.core.vllm.releases.release import Release, choose_release
from loadgen.core.vllm.server_settings import speculative_config
from loadgen.core.warnings import Caveat, Kind
from loadgen.live.settings import Endpoint, Metering, Sampling
from loadgen.sim.fleet.routing import MAX_REPLICAS, Deployment, SimulatedRouting
from loadgen.sim.logged_memory import with_logged_memory
from loadgen.sim.recorded_run import RecordedRun
from loadgen.sim.resolve import require_same_model, resolve_hardware, resolve_setup
from loadgen.sim.setup import Setup
from loadgen.sim.sizing.model_config import load_model
from loadgen.study.arms import DEFAULT_PORT, Arm, Commands, Versions, make_arms, with_flags
from loadgen.study.compare import rules_for_a_study
from loadgen.study.folder import is_study, read_study
from loadgen.study.scenario_file import (
    MAX_LAUNCHES,
    SHIPPED,
    ArmKeys,
    LosslessKeys,
    ScenarioFile,
    at_key,
    beside,
    card_in,
    families_in,
    find_scenario,
    model_in,
)
from loadgen.workload.load import Load
from loadgen.workload.sources import make_workload
from loadgen.workload.traces.text_replay import TextWorkload


@dataclass(frozen=True)
class SimulatedServer:
    """They stay names until a simulation starts, since a study of real servers may have none, or need none."""

    scenario: Path
    model: str | None
    card: str | None
    profile: Path | None

    @cached_property
    def shared(self) -> Setup:
        if self.model is None:
            raise InputError(f"{self.scenario}: the key model is missing. Add it, or give --model.")
        if self.card is None and self.profile is None:
            raise InputError(f"{self.scenario}: the key card is missing. Add it, or give --card or --profile.")
        return resolve_setup(self.model, self.card, self.profile)

    def setup(self, flags: Flags, release: Release) -> Setup:
        """With an arm's flags, which may name a model of their own."""
        model = load_model(flags.model) if flags.model else self.shared.model
        return with_logged_memory(Setup(model, self.shared.hardware, flags, release))

    def setup_like(self, arm_model: str | None, recording: RecordedRun) -> Setup:
        """The card that a real run was metered on wins over the scenario's."""
        card, profile = self.card, self.profile
        metered = recording.card if recording.run.info.source == "measured" else None
        if metered and not (profile and resolve_hardware(None, profile).card == metered):
            card = profile = None
        return resolve_setup(arm_model or self.model, card, profile, (), recording)


@dataclass(frozen=True, kw_only=True)
class Scenario:
    name: str
    path: Path
    folder: Path  # of its study
    keys: ScenarioFile
    simulated: bool
    release: Release  # of the arms that have none of their own
    arms: Sequence[Arm]
    shared_flags: Flags
    commands: Commands
    simulated_server: SimulatedServer
    sampling: Sampling
    metering: Metering
    lossless: LosslessKeys | None
    warm_up: bool
    card_to_record: str | None
    max_loss: float | None
    rules: Sequence[Rule]
    warnings: Sequence[Caveat]

    @property
    def other_flags(self) -> list[str]:
        return [long_name(flag)[0] for flag in self.keys.server.other_flags]

    def commands_of(self, arm: Arm) -> Commands:
        own = _without_none(start=arm.start, stop=arm.stop)
        return replace(self.commands, keys=self.commands.keys.model_copy(update=own))

    def flags_to_record(self, arm: Arm) -> list[str] | None:
        if arm.flags is None:
            return None
        return arm.flags.with_environment() if arm.url else self.commands_of(arm).to_record(arm.flags)

    def endpoint(self, url: str, flags: Flags | None) -> Endpoint:
        """A server that we start with --api-key is asked with that key."""
        given = _given(self.keys.connection)
        if flags and (key := flags.text("api-key")):
            given["headers"] = {"Authorization": f"Bearer {key}", **given.get("headers", {})}
        if "ca_file" in given:
            given["ca_file"] = beside(self.path, given["ca_file"])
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


@dataclass(frozen=True, kw_only=True)
class Overrides(Settings):
    """The command line's settings, which win over the file's."""

    model: str | None = option(None, "M", "The model to serve or to simulate.")
    card: str | None = option(None, "C", "A preset such as rtx-4090 or h100-sxm, or a YAML file.")
    profile: Path | str | None = option(None, "FILE", "A card's measured costs, from `loadgen calibrate`.")
    vllm_version: str | None = option(None, "0.36", "The release of vLLM of the arms that name none.")
    agents: int | None = option(None, "N", "How many agents work at once.")
    limit: int | None = option(None, "TASKS", "How many tasks each arm does.")
    trace: Path | str | None = option(None, "FILE", "Replay your own traffic in each arm.")
    natural: bool | None = option(
        None,
        None,
        "Let the model answer a trace at its own length, for real draft acceptance.",
        shown_default="where --trace has text and an arm drafts",
    )
    launches: int | None = option(
        None, "N", "Launch each arm N times, for an interval that is not provisional.", within=(1, MAX_LAUNCHES)
    )
    reverse_controls: bool = option(False, None, "Also give each candidate the baseline's KV size.")
    replicas: int | None = option(None, "N", "Simulate each arm on this many servers.", within=(1, MAX_REPLICAS))
    routing: SimulatedRouting | None = option(None, None, "How each request finds its replica.", shown_default="sticky")
    max_loss: float | None = option(
        None, "SHARE", "Exit with 1 if a candidate is slower by more than this: 0.05 is 5%."
    )
    require: Sequence[str] = option(
        (),
        "RULE",
        "Exit with 1 unless each candidate meets this, such as 'cached_fraction>=0.7' or, against its baseline, "
        "'later_ttft_s.p95<=1.1x'. May be repeated.",
        read=tuple,
    )


def load_scenario(
    name: Path | str,
    simulated: bool,
    overrides: Overrides = Overrides(),
    out: Path | str | None = None,
) -> Scenario:
    """Without `out` the folder is the same each time, so that a study that is run again finds its finished arms."""
    check_max_loss(overrides.max_loss)
    path = find_scenario(name)
    folder = Path("runs", path.stem + "-simulated" * simulated) if out is None else Path(out)
    keys = _overridden(read_user_file(path, ScenarioFile), overrides)
    load = _load(path, keys, simulated, overrides)
    with at_key(path, "flags"):
        shared = with_flags(path, Flags(), keys.flags)
        if keys.model:
            require_same_model(
                str(model_in(path.parent, keys.model)), replace(shared, model=model_in(path.parent, shared.model))
            )
    served = model_in(Path.cwd(), overrides.model) or model_in(path.parent, keys.model or shared.model)
    with at_key(path):
        port = keys.server.port or _port(shared)
        commands = Commands(keys.server, served, port, Path.cwd() if path.parent == SHIPPED else path.parent)
    with at_key(path, "requests"):
        sampling = Sampling(**_given(keys.requests))
    energy = _given(keys.energy)
    card_to_record = energy.pop("card", None)
    with at_key(path, "energy"):
        metering = Metering(**energy)
    lossless = keys.lossless
    if lossless and lossless.prompts:
        lossless = lossless.model_copy(update={"prompts": str(beside(path, lossless.prompts))})
    own, chosen = _simulated_servers(path, keys, keys.model or shared.model, overrides)
    own_server = not simulated or _is_same_server(own, chosen)
    begun_as = read_study(folder).vllm_version if simulated and is_study(folder) else None
    versions = Versions(overrides.vllm_version, begun_as)
    made = make_arms(
        path, keys, replace(shared, model=None), load, versions, simulated=simulated, own_server=own_server
    )
    arms = _with_replies(list(made), keys, overrides, simulated=simulated)
    scenario = Scenario(
        name=path.stem,
        path=path,
        folder=folder,
        keys=keys,
        simulated=simulated,
        release=versions.of_arm(keys, ArmKeys(), shared)[0],
        arms=arms,
        shared_flags=shared,
        commands=commands,
        simulated_server=chosen,
        sampling=sampling,
        metering=metering,
        lossless=lossless,
        warm_up=_given(keys.workload).get("warm_up", True),
        card_to_record=card_to_record,
        max_loss=overrides.max_loss,
        rules=rules_for_a_study(overrides.require, has_candidates=any(arm.baseline for arm in arms)),
        warnings=[*_warnings(keys, simulated, overrides), *_lone_shares(arms if simulated else ())],
    )
    _check_arms(scenario)
    return scenario


def _overridden(keys: ScenarioFile, overrides: Overrides) -> ScenarioFile:
    choose_release(overrides.vllm_version)
    Deployment(**_without_none(replicas=overrides.replicas, routing=overrides.routing))
    for key, keepers in _arms_with_their_own(keys, overrides).items():
        if len(keepers) == len(keys.arms):
            raise InputError(f"--{key} would change nothing, since every arm sets its own. Change the scenario's file.")
    update = _without_none(launches=overrides.launches, replicas=overrides.replicas, routing=overrides.routing)
    update["reverse_controls"] = overrides.reverse_controls or keys.reverse_controls
    if overrides.trace:  # the solve rate was assumed of other tasks
        update["simulation"] = keys.simulation.model_copy(update={"solve_rate": None})
    return keys.model_copy(update=update)


def _arms_with_their_own(keys: ScenarioFile, overrides: Overrides) -> dict[str, list[str]]:
    given = (key for key in ("agents", "replicas", "routing", "vllm_version") if getattr(overrides, key))
    return {key.replace("_", "-"): [name for name, arm in keys.arms.items() if getattr(arm, key)] for key in given}


def _load(path: Path, keys: ScenarioFile, simulated: bool, overrides: Overrides) -> Load:
    given = _given(keys.workload)
    given.pop("warm_up", None)
    if simulated and keys.simulation.trace:
        kept = ("agents", "rate", "limit", "duration", "tool_delay", "think_time", "seed")
        given = {key: given[key] for key in kept if key in given} | {"trace": keys.simulation.trace}
    if given.get("trace"):
        given["trace"] = beside(path, given["trace"])
    if "tasks" in given:
        given["tasks"] = families_in(path.parent, given["tasks"])
    if given.get("tokenizer"):
        given["tokenizer"] = model_in(path.parent, str(given["tokenizer"]))
    with at_key(path, "workload"):
        load = Load(**given)
    if overrides.trace:
        load = replace(load, trace=Path(overrides.trace).absolute(), tasks=Load.tasks, scripted=False, plain=False)
    return replace(load, **_without_none(agents=overrides.agents, limit=overrides.limit))


def _with_replies(arms: list[Arm], keys: ScenarioFile, overrides: Overrides, *, simulated: bool) -> list[Arm]:
    """Drafts are judged on the model's own replies, so a --trace with text gets those where an arm drafts."""
    natural = overrides.natural
    if natural and simulated:
        raise InputError("A simulation has no model to answer, and keeps the log's lengths. Leave out --natural.")
    if natural is None and overrides.trace and not simulated and "natural" not in _given(keys.workload):
        configs = [speculative_config(arm.flags) for arm in arms if arm.flags]
        drafts = any(config and "synthetic" not in str(config) for config in configs)
        natural = drafts and isinstance(make_workload(arms[0].load), TextWorkload)
    return arms if natural is None else [replace(arm, load=replace(arm.load, natural=natural)) for arm in arms]


def _simulated_servers(
    path: Path, keys: ScenarioFile, served: str | None, overrides: Overrides
) -> tuple[SimulatedServer, SimulatedServer]:
    """As the file has it, and with the command line's choices. A profile brings its own card."""
    profile = beside(path, keys.simulation.profile) if keys.simulation.profile else None
    card = None if profile else card_in(path.parent, keys.card)
    own = SimulatedServer(path, model_in(path.parent, keys.simulation.model or served), card, profile)
    chosen = replace(own, model=model_in(Path.cwd(), overrides.model) or own.model)
    if overrides.card or overrides.profile:
        profile = Path(overrides.profile).absolute() if overrides.profile else None
        chosen = replace(chosen, card=card_in(Path.cwd(), overrides.card), profile=profile)
    return own, chosen


def _is_same_server(own: SimulatedServer, chosen: SimulatedServer) -> bool:
    """What the file leaves to the command line counts as its own."""
    if own.model and own.model.lower() != str(chosen.model).lower():
        return False
    if (own.card, own.profile) in ((None, None), (chosen.card, chosen.profile)):
        return True
    ours, theirs = (resolve_hardware(server.card, server.profile).card for server in (own, chosen))
    return ours == theirs


def _check_arms(scenario: Scenario) -> None:
    if (predicted := scenario.keys.prediction) and predicted.arm not in scenario.keys.arms:
        raise InputError(f"{scenario.path}: prediction.arm is {predicted.arm}, which is none of its arms.")
    for arm in scenario.arms:
        with at_key(scenario.path, f"arms.{arm.name}"):
            url = scenario.commands_of(arm).launch(Flags()).url
        with at_key(scenario.path, f"arms.{arm.name}.url" if arm.url else "connection"):
            scenario.endpoint(arm.url or url, arm.flags)
    with at_key(scenario.path, "plain_benchmark"):
        scenario.plain_loads()
    if scenario.max_loss is not None and not any(arm.baseline for arm in scenario.arms):
        raise InputError(f"--max-loss judges candidates, and {scenario.path} has only a baseline. Add an arm.")
    deployments = [arm.deployment for arm in scenario.arms]
    if all(each.replicas == 1 for each in deployments) and any(each != Deployment() for each in deployments):
        raise InputError(f"{scenario.path}: routing spreads requests over replicas. Set replicas, or leave it out.")


def _port(flags: Flags) -> int:
    port = flags.text("port") or str(DEFAULT_PORT)
    if not port.isdecimal() or not 0 < int(port) < 2**16:
        raise InputError(f"flags: --port must be from 1 to 65535, not {port}.")
    return int(port)


def _warnings(keys: ScenarioFile, simulated: bool, overrides: Overrides) -> Iterator[Caveat]:
    for key, keepers in _arms_with_their_own(keys, overrides).items():
        if keepers:
            yield Caveat(
                Kind.UNUSED_SETTING, f"--{key} does not change the arms that set their own: {', '.join(keepers)}."
            )
    if simulated and keys.simulation.trace and overrides.limit and not overrides.trace:
        yield (
            Caveat(
                Kind.LEFT_OUT,
                f"--limit keeps the first {overrides.limit:,} tasks of {keys.simulation.trace}. If those are not "
                "typical of it, the verdicts differ from the whole workload's.",
            )
        )
    if simulated and keys.lossless:
        yield Caveat(
            Kind.UNUSED_SETTING,
            "A simulation has no answers, so the lossless check was not made.",
            "It needs real servers.",
        )


def _lone_shares(arms: Sequence[Arm]) -> Iterator[Caveat]:
    for arm in arms:
        if not (arm.flags and arm.acceptance and len(arm.acceptance.rates) == 1):
            continue
        if (speculative_config(arm.flags) or {}).get("num_speculative_tokens", 1) not in (1, None):
            yield (
                Caveat(
                    Kind.ASSUMED,
                    f"{arm.name}: its one acceptance is taken as the chance of the first draft, which vLLM's average "
                    "rate is not.",
                    "For the figures in vLLM's log, set simulation.acceptance_length.",
                )
            )


def _without_none(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _given(section: UserFile) -> dict[str, Any]:
    return section.model_dump(exclude_unset=True)
