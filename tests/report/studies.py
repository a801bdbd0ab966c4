"""Studies and runs to report on, made from the H100 recordings."""

import shutil

from loadgen.analysis.comparison.compare import compare_runs
from loadgen.analysis.run.summarize import summarize
from loadgen.core.records import Run, RunInfo, Sample, ServerInfo, StepRecord, TaskRecord
from loadgen.core.run_folder import read_run
from loadgen.lossless.results import Example, Finding, LosslessComparison
from loadgen.study.folder import save_study
from loadgen.study.results import ArmReport, Study, ranked
from tests.places import RECORDINGS

PLAIN, MTP, CUT = (
    RECORDINGS / arm / "tools-4-agents" for arm in ("host-a/plain-104", "host-a/mtp1-59", "host-b/plain-56")
)

HOSTILE = "=1+1 <img src=x onerror=alert(1)> $x^2$ 日本語 | **b** [a](http://x.invalid) `c` \"'&amp; {{7*7}}"


def recorded_study(folder, *, source="measured", label="MTP 1", baseline=PLAIN, candidate=MTP):
    recordings = {"baseline": baseline, "mtp": candidate, "cut": CUT}
    runs = {name: read_run(shutil.copytree(path, folder / name)) for name, path in recordings.items()}
    for run in runs.values():
        run.info.source = source
    study = Study(
        name="recorded",
        source=source,
        status="finished",
        folder=str(folder),
        arms={name: summarize(run, folder / name) for name, run in runs.items()},
        comparisons={"mtp": compare_runs([runs["baseline"]], [runs["mtp"]], control=[runs["cut"]])},
        details={
            "baseline": ArmReport(
                role="baseline", label="plain", command="vllm serve m", runs=["baseline"], plain_tokens_per_s={8: 400}
            ),
            "mtp": ArmReport(
                role="candidate",
                label=label,
                command="vllm serve m  --spec-method 'mtp' \\\n  --spec-tokens 1",
                baseline="baseline",
                control="cut",
                runs=["mtp"],
                plain_tokens_per_s={8: 500},
            ),
            "cut": ArmReport(role="control", label="control for MTP 1", url="http://localhost:8001", runs=["cut"]),
        },
    )
    save_study(study := ranked(study))
    return study


def hostile_study(folder):
    """`HOSTILE` stands wherever a user's or a server's text can."""
    study = recorded_study(folder, label=HOSTILE)
    study.name = study.description = HOSTILE
    study.warnings = [HOSTILE, "x" * 300]
    study.details["mtp"].command = f"```\n</pre>{HOSTILE}"
    study.details[HOSTILE] = ArmReport(role="candidate", label="W" * 80, baseline="baseline", failure=HOSTILE)
    for summary in study.arms.values():
        summary.model = summary.card = HOSTILE
    return with_changed_answers(study, HOSTILE)


def with_changed_answers(study, text="It repeats a token."):
    example = Example(condition="alone", prompt=text, shared=text, baseline=" the end", candidate=" the the end")
    fault = Finding(kind="repeated_token", condition="alone", count=3, summary=text, examples=[example])
    study.lossless["mtp"] = LosslessComparison(verdict="not_equivalent", sentence=text, findings=[fault])
    study.comparisons["mtp"].answers = "not_equivalent"
    return ranked(study)


def steady_run(agents, steps_each, *, cached=lambda agent, step: 16 * step):
    """Steps of a second, in one task an agent. By default each reuses all that it can."""
    steps = [
        StepRecord(
            task=agent,
            agent=agent,
            step=step,
            start_s=step,
            latency_s=1,
            prompt_tokens=16 * (step + 1) + 1,
            output_tokens=1,
            cached_tokens=cached(agent, step),
        )
        for agent in range(agents)
        for step in range(steps_each)
    ]
    return Run(
        info=RunInfo(source="measured", agents=agents, server=ServerInfo(block_size=16)),
        steps=steps,
        tasks=[TaskRecord(task=agent, arrival_s=0, end_s=steps_each, outcome="completed") for agent in range(agents)],
        samples=[Sample(time_s=time, kv_usage=0.5, preemptions=time) for time in range(steps_each)],
    )
