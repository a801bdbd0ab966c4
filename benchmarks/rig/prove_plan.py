#!/usr/bin/env python3
"""Does a real server gain what `loadgen plan` predicts? The target is an agreement within 10 points.

Usage: prove_plan.py plan FOLDER CASE...          anywhere: writes each case's scenario and predictions
       prove_plan.py measure FOLDER RIG CASE...   on the GPU's host; RIG is an unpacked pack_gpu.py archive
       prove_plan.py compare FOLDER CASE...       anywhere: sets the runs against both those predictions and today's

Each case is planned for an H100 that is held to a smaller card's memory. The defaults and the advised line of the
plan's own check are launched twice each, with a shorter window. The models have no weights, so drafts pass at the
rates that the plan assumed.
"""

import json
import re
import shlex
import signal
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import make_model
import make_waves
import yaml

import loadgen
from loadgen.core.vllm.flags import Flags
from loadgen.sim.acceptance.rates import rates_of
from loadgen.sim.resolve import resolve_setup

TARGET = 0.10
CARD, VERSION, LAUNCHES, WINDOW_S = "h100-sxm", "0.36", 2, 30
ARMS = ("defaults", "advised")
NEED_REAL_WEIGHTS = ("enable-auto-tool-choice", "tool-call-parser", "reasoning-parser")
KERNEL = "--attention-backend FLASH_ATTN"  # the archive has no FlashInfer. For an fp8 cache it also lacks version 4


class Case(NamedTuple):
    model: str
    flags: str
    agents: int
    sweep: dict[str, Any]  # without n-gram, whose drafts need real text


MTP, PLAIN = {"speculation": ("none", "mtp-1", "mtp-2", "mtp-3")}, {"speculation": "none"}
CASES = {
    "speculation-0.36": Case("27b-int4", f"{make_waves.share(0.45)} {make_waves.HYBRID}", 3, MTP),
    "offload-0.36": Case("llama-8b", make_waves.AS_24_GB, 32, PLAIN | {"host_memory": 32}),
    "fp8-cache-0.36": Case("llama-8b", make_waves.AS_24_GB, 24, PLAIN | {"allow_lossy": True}),
}


def plan(case: Case) -> None:
    Path("models", case.model).mkdir(parents=True, exist_ok=True)
    Path("models", case.model, "config.json").write_text(json.dumps(make_model.MODELS[case.model]))
    with TemporaryDirectory() as folder:
        advice = advice_for(case, Path(folder))
        scenario = yaml.safe_load(Path(advice.scenario or "").read_text().replace(f"{Path.cwd()}/", ""))
    scenario["arms"] = {name: scenario["arms"][name] for name in ARMS}
    for arm in scenario["arms"].values():
        arm["flags"] = rig_flags(case, " ".join(arm["flags"]))
    scenario["workload"]["duration"], scenario["launches"] = WINDOW_S, LAUNCHES
    del scenario["prediction"]  # of the plan's longer run
    scenario["server"] = {"start": "python3 -m serve rig {model} --port {port} {flags}"}
    Path("scenario.yaml").write_text(yaml.safe_dump(scenario, sort_keys=False, width=10_000))
    predicted = figures(simulated())
    predicted["advised"]["change_in_the_plan"] = advice.change
    Path("predicted.json").write_text(json.dumps(predicted, indent=1) + "\n")
    print(scenario["arms"]["advised"]["flags"], predicted, sep="\n", flush=True)


def advice_for(case: Case, folder: Path) -> Any:
    return loadgen.plan(
        f"models/{case.model}",
        loadgen.Load(scripted=True),
        cards=CARD,
        vllm_flags=f"{case.flags} {KERNEL} --max-model-len 16384",
        vllm_version=VERSION,
        sweep=loadgen.Sweep(agents=case.agents, map=False, **case.sweep),
        out=folder,
    ).advice[0]


def rig_flags(case: Case, planned: str) -> str:
    flags = Flags.parse(planned).without(*NEED_REAL_WEIGHTS)
    if drafts := rates_of(resolve_setup(f"models/{case.model}", CARD, None, planned, None, VERSION).start()):
        rates = json.dumps([round(rate, 3) for rate in drafts.rates], separators=(",", ":"))
        flags = flags.override(["-sc.rejection_sample_method", "synthetic", "-sc.synthetic_acceptance_rates", rates])
    return shlex.join(flags.arguments())


def measure(rig: Path) -> None:
    """What is kept holds no path of the host."""
    Path("rig").symlink_to(rig)
    try:
        print(figures(loadgen.run_study("scenario.yaml", out="measured")), flush=True)
    finally:
        Path("rig").unlink()
        folders = "|".join(re.escape(f"{folder}/") for folder in (Path.cwd(), rig, Path(__file__).parent, Path.home()))
        for path in (path for path in Path("measured").rglob("*") if path.is_file()):
            path.write_text(re.sub(rf"{folders}|/\S+/site-packages/", "", path.read_text(errors="replace")))


def simulated() -> loadgen.Study:
    with TemporaryDirectory() as folder:
        return loadgen.run_study("scenario.yaml", simulate=True, out=folder)


def figures(study: loadgen.Study) -> dict[str, dict[str, Any]]:
    return {
        name: {"tasks_per_hour": study.rate(name), "cached_fraction": arm.cached_fraction}
        for name, arm in study.arms.items()
    }


def compare(name: str) -> float:
    """Prints the case's rows, and returns the largest gap between today's predicted gain and the measured one."""
    measured = [Path("measured"), *Path().glob("*/measured")]  # an arm that failed may have been run again
    columns = (
        json.loads(Path("predicted.json").read_text()),
        figures(simulated()),
        {name: arm for folder in measured for name, arm in figures(loadgen.read_study(folder)).items()},
    )
    gaps = []
    for arm in columns[0]:
        gains = [each[arm]["tasks_per_hour"] / each["defaults"]["tasks_per_hour"] - 1 for each in columns]
        cells = (
            f"{each[arm]['tasks_per_hour']:,.0f} ({gain:+.1%}), {each[arm]['cached_fraction']:.1%} cached"
            for each, gain in zip(columns, gains, strict=True)
        )
        print(f"| {name} | {arm} | {' | '.join(cells)} |", flush=True)
        gaps.append(abs(gains[1] - gains[2]))
    return float(max(gaps))


def main(step: str, folder: Path, names: list[str]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))  # so that the server is stopped too
    rig = Path(names.pop(0)).resolve() if step == "measure" else Path()
    if step == "compare":
        print("| Case | Line | Predicted beforehand | Predicted today | Measured |\n|---|---|--:|--:|--:|")
    gaps = []
    for name in names:
        (folder / name).mkdir(parents=True, exist_ok=True)
        with chdir(folder / name):
            match step:
                case "plan":
                    plan(CASES[name])
                case "measure":
                    measure(rig)
                case "compare":
                    gaps.append(compare(name))
                case _:
                    sys.exit(__doc__)
    sys.exit(max(gaps, default=0) > TARGET)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
