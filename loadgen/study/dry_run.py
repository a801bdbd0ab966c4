"""`loadgen study --dry-run`: the commands that a study would run, and about how long they would take."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec import Struct

from loadgen.analysis.run.steady_window import LONGEST_WINDOW_S
from loadgen.core.errors import InputError
from loadgen.core.observer import Observer
from loadgen.core.result import Result
from loadgen.core.run_folder import read_info
from loadgen.core.secrets import mask_text
from loadgen.core.vllm.flags import Flags
from loadgen.core.warnings import Caveat, Kind
from loadgen.live.launcher import START_AND_STOP_S
from loadgen.study.arm import Arm
from loadgen.study.controls import BLOCKS_FLAG, SEQUENCES_FLAG
from loadgen.study.findings import Findings
from loadgen.study.folder import AGENTS, launch_folder, plain_folder
from loadgen.study.real_bench import RealBench
from loadgen.study.resume import Resume
from loadgen.study.scenario.checks import flag_warnings, version_started, why_not_on, why_unservable
from loadgen.study.scenario.scenario import Overrides, Scenario, load_scenario
from loadgen.study.simulated_bench import SimulatedBench
from loadgen.study.study import Rounds
from loadgen.workload.sources import make_workload

_SIZING = (BLOCKS_FLAG, SEQUENCES_FLAG, "max-model-len")


class PlannedArm(Struct, kw_only=True):
    command: str | None
    stop: str | None
    url: str | None
    launches: int  # those still to make
    seconds: float | None  # of each: simulated load, and an assumed start


class DryRun(Result, kw_only=True):
    folder: str
    arms: dict[str, PlannedArm]
    seconds: float | None
    warnings: list[Caveat]


def dry_run(name: Path | str, overrides: Overrides, out: Path | None) -> DryRun:
    scenario = load_scenario(name, False, overrides, out)
    make_workload(scenario.arms[0].load)
    folder = scenario.folder
    refusals = filter(None, (why_unservable(scenario, arm) for arm in scenario.arms))
    warnings = [
        *(Caveat(Kind.MAY_NOT_START, f"The study would not start. {refusal}") for refusal in refusals),
        *scenario.warnings,
    ]
    warnings += flag_warnings(scenario)
    doubts = {arm.written_for: problem for arm in scenario.arms if (problem := why_not_on(arm.release, scenario, arm))}
    if doubts and not any(arm.stated_version or version_started(scenario, arm) for arm in scenario.arms):
        overrides = replace(overrides, vllm_version=min(doubts))
        warnings.append(Caveat(Kind.OTHER_RELEASE, f"This is worked out for vLLM {min(doubts)}. {doubts[min(doubts)]}"))
    arms, load_s = list(scenario.arms), dict[str, float]()
    with TemporaryDirectory() as scratch:
        try:
            rehearsal = _rehearse(load_scenario(name, True, overrides, scratch), Path(scratch))
        except InputError as error:
            warnings.append(
                Caveat(
                    Kind.UNKNOWN_FIGURE,
                    f"The time and the controls are unknown, since the study cannot be simulated. {error}",
                )
            )
        else:
            load_s = {arm: _load_s(rehearsal, arm) for arm, runs in rehearsal.runs.items() if runs}
            arms += [_for_real(control, rehearsal, scenario) for control in rehearsal.controls.arms]
            failures = ((arm, records[0].failure) for arm, records in rehearsal.records.items() if records)
            warnings += [
                Caveat(Kind.MAY_NOT_START, f"{arm}, by simulation: {failure}") for arm, failure in failures if failure
            ]
    if len(arms) > len(scenario.arms):
        warnings.append(
            Caveat(
                Kind.ASSUMED,
                "The controls are those that the simulator expects. The servers' own KV sizes will decide.",
            )
        )
    if scenario.lossless:
        warnings.append(Caveat(Kind.LEFT_OUT, "The time leaves out the lossless recordings."))
    resume = Resume(scenario, RealBench(scenario, Observer()))
    planned = {arm.name: _planned(arm, scenario, resume, folder, load_s.get(arm.name)) for arm in arms}
    total_s = sum(arm.launches * (arm.seconds or START_AND_STOP_S) for arm in planned.values()) if load_s else None
    return DryRun(folder=str(folder), arms=planned, seconds=total_s, warnings=list(dict.fromkeys(warnings)))


def _rehearse(scenario: Scenario, scratch: Path) -> Findings:
    one_seed = scenario.keys.simulation.model_copy(update={"seeds": 1})
    scenario = replace(scenario, keys=scenario.keys.model_copy(update={"simulation": one_seed}))
    bench = SimulatedBench(scenario)
    bench.check(scenario.arms)
    rounds = Rounds(scenario, bench, scratch, Observer())
    rounds.run()
    return rounds.findings


def _load_s(rehearsal: Findings, arm: str) -> float:
    launch = next(iter(rehearsal.runs[arm])).parent
    folders = [launch / AGENTS, *(plain_folder(launch, streams) for streams in rehearsal.scenario.plain_loads())]
    return sum(map(_real_s, folders))


def _real_s(folder: Path) -> float:
    """A simulated window may be longer than a real one, which stops at ten minutes."""
    info = read_info(folder)
    if not info.window:
        return info.wall_s or 0
    return (info.window.start_s or 0) + (info.settings.get("duration") or min(info.wall_s or 0, LONGEST_WINDOW_S))


def _for_real(control: Arm, rehearsal: Findings, scenario: Scenario) -> Arm:
    """The simulated control's size and context, on the real arm's flags and load."""
    arms = {arm.name: arm for arm in scenario.arms}
    candidate = next(arms[name] for (name, _), its in rehearsal.controls.names.items() if its == control.name)
    model = arms[str(candidate.baseline)] if control.role == "control" else candidate
    sizing = {name: value for name, value in (control.flags or Flags()).values.items() if name in _SIZING}
    return replace(control, flags=(model.flags or Flags()).override(Flags(sizing).arguments()), load=model.load)


def _planned(arm: Arm, scenario: Scenario, resume: Resume, folder: Path, load_s: float | None) -> PlannedArm:
    flags, commands = arm.flags or Flags(), scenario.commands_of(arm)
    launches = (launch_folder(folder, arm.name, number + 1) for number in range(scenario.keys.launches))
    stop = None if arm.url else commands.launch(flags).stop
    return PlannedArm(
        command=None if arm.url else commands.shown(flags),
        stop=stop and mask_text(stop),
        url=arm.url and mask_text(arm.url),
        launches=sum(resume.kept(arm, launch) is None for launch in launches),
        seconds=load_s and load_s + (0 if arm.url else START_AND_STOP_S),
    )
