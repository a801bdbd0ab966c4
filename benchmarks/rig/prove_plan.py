#!/usr/bin/env python3
"""Does a real server gain what `loadgen plan` predicts? The target is an agreement within 10 points.

Usage: prove_plan.py RIG OUT CASE...      RIG is an unpacked pack_gpu.py archive; `rehearsal` suits vLLM on a CPU

Each case is planned for an H100 with an RTX 4090's memory, and the plan's own check scenario is measured. The models
have no weights, so drafts pass at the rates that the plan assumed. The servers start side by side, so each is given the
number of blocks that the plan found for it. A case that OUT holds already is only simulated again.
"""

import json
import os
import shlex
import shutil
import signal
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import make_model
import yaml
from record_waves import FIRST_PORT, Entry, side_by_side

import loadgen
from loadgen.core.vllm.flags import Flags
from loadgen.sim.resolve import resolve_setup

TARGET = 0.10
CARD = "h100-sxm"
AS_AN_RTX_4090 = "--gpu-memory-utilization 0.273"  # 92% of 23.5 GiB, as a share of 79.2
ARMS = ("defaults", "advised", "runner-up")
NEED_REAL_WEIGHTS = ("enable-auto-tool-choice", "tool-call-parser", "reasoning-parser")
EAGLE_HEAD = "llama-8b-eagle3"
EAGLE = json.dumps({"method": "eagle3", "model": f"models/{EAGLE_HEAD}", "num_speculative_tokens": 3})


class Case(NamedTuple):
    model: str
    flags: str
    speculation: tuple[str, ...]  # without n-gram, whose drafts need real text
    agents: int
    tasks: int
    synthetic_drafts: bool = True  # vLLM on a CPU has none


ON_A_CPU = "--enforce-eager --block-size 128 --num-gpu-blocks-override 600 --no-enable-prefix-caching"
MTP = ("none", "mtp-1", "mtp-2", "mtp-3")
CASES = {
    "hybrid": Case("27b-int4", "--gdn-prefill-backend triton", MTP, 8, 32),
    "dense": Case("llama-8b", f"--speculative-config '{EAGLE}'", ("none", "eagle3-1", "eagle3-3"), 16, 80),
    "rehearsal": Case("tiny", ON_A_CPU, MTP[:2], 2, 2, synthetic_drafts=False),
}


def planned_scenario(case: Case) -> dict[str, Any]:
    model, load = f"models/{case.model}", loadgen.Load(scripted=True)
    sweep = loadgen.Sweep(agents=[case.agents], speculation=case.speculation, map=False)
    shutil.rmtree("plan", ignore_errors=True)
    plan = loadgen.plan(model, load, cards=CARD, vllm_flags=f"{AS_AN_RTX_4090} {case.flags}", sweep=sweep, out="plan")
    check = Path(plan.advice[0].scenario or "")
    check.write_text(check.read_text().replace(str(Path.cwd()), ".."))
    scenario: dict[str, Any] = yaml.safe_load(check.read_text())
    arms = {name: arm for name, arm in scenario["arms"].items() if name in ARMS}
    for port, arm in enumerate(arms.values(), FIRST_PORT):
        arm |= {"flags": rig_flags(case, " ".join(arm["flags"])), "url": f"http://127.0.0.1:{port}"}
    scenario["workload"]["limit"] = case.tasks
    shortened = {"controls": False, "plain_benchmark": False, "lossless": False}
    return scenario | shortened | {"model": model, "arms": arms, "simulation": {"seeds": 7}}


def rig_flags(case: Case, planned: str) -> str:
    server = resolve_setup(f"models/{case.model}", CARD, None, planned).start()
    blocks, rates = server.engine.blocks, json.dumps(server.drafter.assumed_rates, separators=(",", ":"))
    words = f"--gpu-memory-utilization 0.05 --num-gpu-blocks-override {blocks}"
    words += f" --kv-cache-memory-bytes {blocks * server.layout.block_bytes}"
    if server.drafter.tokens and case.synthetic_drafts:
        words += f" -sc.rejection_sample_method synthetic -sc.synthetic_acceptance_rates {rates}"
    return shlex.join(Flags.parse(planned).without(*NEED_REAL_WEIGHTS).override(words.split()).arguments())


def record(rig: Path, case: Case) -> None:
    for kind in (case.model, *[EAGLE_HEAD] * (EAGLE_HEAD in case.flags)):
        make_model.main(kind, rig / "models" / kind, rig / "tokenizer.json")
        Path("models", kind).mkdir(parents=True, exist_ok=True)
        shutil.copy(rig / "models" / kind / "config.json", Path("models", kind))
    scenario = planned_scenario(case)
    Path("scenario.yaml").write_text(yaml.safe_dump(scenario, sort_keys=False, width=10_000))
    entries = {name: Entry(model=case.model, flags=arm["flags"], runs={}) for name, arm in scenario["arms"].items()}
    with side_by_side(rig, Path("servers").absolute(), lambda: entries):
        loadgen.run_study("scenario.yaml", out="measured")


def largest_gap(name: str) -> float:
    with TemporaryDirectory() as folder:
        studies = loadgen.run_study("scenario.yaml", simulate=True, out=folder), loadgen.read_study("measured")
    if failures := [f"{arm}: {each.failure}" for arm, each in studies[1].details.items() if each.failure]:
        sys.exit("\n".join([*failures, f"Remove {Path.cwd()} to record it again."]))
    gaps = []
    for arm in list(studies[0].arms)[1:]:
        predicted, measured = (each.arms[arm].tasks_per_hour / each.arms["defaults"].tasks_per_hour for each in studies)
        print(f"| {name} | {arm} | {predicted - 1:+.0%} | {measured - 1:+.0%} |", flush=True)
        gaps.append(abs(predicted - measured))
    return max(gaps)


def main(rig: Path, out: Path, names: list[str]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the servers are stopped too
    print("| Case | Line | Predicted gain | Measured gain |\n|---|---|--:|--:|")
    gaps = []
    for name in names:
        (out / name).mkdir(parents=True, exist_ok=True)
        os.chdir(out / name)  # so that what is kept holds no path of the host
        if not Path("measured/study.json").exists():
            record(rig, CASES[name])
        gaps.append(largest_gap(name))
    sys.exit(max(gaps) > TARGET)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), sys.argv[3:])
