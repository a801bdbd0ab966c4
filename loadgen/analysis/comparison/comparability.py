"""Whether two arms' rates can be set against each other, and what a reader must then know: one function a concern."""

from collections.abc import Iterator, Sequence
from operator import truediv
from statistics import fmean

from loadgen.analysis.comparison.launches import ComparedArm, Launch, is_copy
from loadgen.analysis.comparison.results import AcceptanceBasis, Difference
from loadgen.analysis.comparison.same_work import apart, paired_tasks, solved_differently
from loadgen.analysis.run.warnings import distortions
from loadgen.core.warnings import Caveat, Kind

MAX_LOST_SHARE = 0.02  # of a run's tasks; a smaller loss widens the interval
PACED_SHARE = 0.8  # of the offered rate; a server that keeps up falls short of it by its last tasks' time
LOAD_TOLERANCE = 0.05
LEAST_BUSY = 0.05  # of the agents' time
KV_TOLERANCE = 0.03
CLOSED_LOOP = "To compare capacities, run a fixed number of --agents, without --rate or a trace's arrival times."

_ENDINGS = {"interrupted": "was interrupted", "failed": "failed before its end"}
_ACCEPTANCE_ORIGINS = {
    "assumed": "is assumed or given, not counted in these runs",
    "from_text": "is worked out from the workload's text",
    "synthetic": "is synthetic, set by a flag and not by the model",
    "forced_text": "was counted on forced text",
}


def why_unfit(arm: ComparedArm, other: ComparedArm) -> str | None:
    """Why `arm`'s rate cannot be set against `other`'s."""
    for number, launch in enumerate(arm.launches, 1):
        summary = launch.summary
        who = f"The {arm.name}" if len(arm.launches) == 1 else f"Launch {number} of the {arm.name}"
        if summary.partial:
            ending = _ENDINGS.get(summary.status, "did not finish")
            return f"{who} {ending}, so its run is partial. Run it again, to its end."
        if not summary.tasks or not summary.wall_s:
            return f"{who} completed no task."
        if lost_share(launch, other.typical) > MAX_LOST_SHARE:
            return f"{who} lost too many tasks: {_losses(launch)}"
        for reason in distortions(launch.run, summary):
            return f"{who} does not show its server's speed. {reason}"
    return None


def why_other_work(differences: Sequence[Difference]) -> str:
    listed = "; ".join(f"{each.name}: {each.baseline} against {each.candidate}" for each in differences)
    return (
        f"The two runs did different work ({listed}), so their rates say nothing about the servers. "
        "Run both with the same load, or add --compare-loads if the load is what you are comparing."
    )


def why_load_decides(baseline: ComparedArm, candidate: ComparedArm) -> str | None:
    """Where tasks arrive on a schedule, a server that keeps up does as many as arrive, however fast it is."""
    pair = (baseline.typical, candidate.typical)
    paced = [kept_up(launch) for launch in pair]
    offered = [launch.summary.offered_per_hour or 0 for launch in pair]
    if all(paced):
        ours, theirs = (launch.summary.task_s.p50 if launch.summary.task_s else 0 for launch in pair)
        return (
            "Tasks arrived on a schedule and both servers kept up, so tasks an hour is the offered load. "
            f"The median task took {ours:,.1f} s on the baseline and {theirs:,.1f} s on the candidate. {CLOSED_LOOP}"
        )
    if any(paced) and apart(min(offered), max(offered), LOAD_TOLERANCE):
        return f"The servers were offered different loads, and one did only the tasks that arrived. {CLOSED_LOOP}"
    return None if any(offered) else _why_waits_decide(*pair)


def _why_waits_decide(*pair: Launch) -> str | None:
    """Agents that nearly always wait finish as many tasks on a far slower server."""
    served_s = [[step.latency_s for step in launch.run.steps] for launch in pair]
    spans_s = [launch.summary.agents * max(step.end_s for step in launch.run.steps) for launch in pair]
    waits = all(any(step.delay_s for shape in launch.run.workload for step in shape.steps) for launch in pair)
    busy, (ours, theirs) = max(map(truediv, map(sum, served_s), spans_s)), map(fmean, served_s)
    if not waits or busy > LEAST_BUSY or not apart(ours, theirs, 2 * LOAD_TOLERANCE):
        return None
    return (
        f"The agents spent {1 - busy:.0%} of their time in the workload's waits, so tasks an hour hides the servers' "
        f"speed. A request took {ours:,.2f} s on the baseline and {theirs:,.2f} s on the candidate. Run both with "
        "more --agents, or a shorter --max-wait."
    )


def kept_up(launch: Launch) -> bool:
    summary = launch.summary
    if not summary.offered_per_hour or summary.overloaded:
        return False
    return (summary.tasks_per_hour or 0) >= PACED_SHARE * summary.offered_per_hour


def doubts(baseline: ComparedArm, candidate: ComparedArm) -> Iterator[Caveat]:
    """For a comparison that has an interval."""
    yield from solved_differently(baseline, candidate)
    for arm in (baseline, candidate):
        yield from _lost_tasks(arm)
        yield from _unsteady_cache(arm)
    if len({_compacted_for(arm.typical) for arm in (baseline, candidate)}) > 1:
        yield Caveat(
            Kind.NOT_COMPARABLE,
            "The servers' contexts differ, so their agents summarised different amounts of history. What that does "
            "to the answers is not measured.",
            "Give both the same --max-model-len.",
        )
    simulated = (arm.typical.summary for arm in (baseline, candidate) if arm.typical.summary.source == "simulated")
    if not all(summary.calibration and summary.calibration.rate_factors for summary in simulated):
        yield Caveat(
            Kind.ASSUMED,
            "A simulated run was stored without its error, so that is assumed.",
            "Simulate it again to get its own.",
        )
    if any(arm.typical.summary.offered_per_hour for arm in (baseline, candidate)):
        yield Caveat(
            Kind.NOT_COMPARABLE,
            "Tasks arrived on a schedule, which caps tasks an hour, so the servers may differ by more than this shows.",
            CLOSED_LOOP,
        )


def _compacted_for(launch: Launch) -> int | None:
    if window := launch.run.info.window:
        return window.compacted_for
    return launch.run.info.server.max_model_len if launch.summary.compactions else None


def repeats(baseline: ComparedArm, candidate: ComparedArm) -> Iterator[Caveat]:
    for arm in (baseline, candidate):
        if arm.copies:
            yield Caveat(
                Kind.NOT_COMPARABLE, f"The {arm.name}'s folder holds copies of one run, which count as one launch."
            )
    measured = (launch.run for launch in baseline.launches if launch.summary.source == "measured")
    if any(is_copy(run, launch.run) for run in measured for launch in candidate.launches):
        yield Caveat(
            Kind.NOT_COMPARABLE, "The same run stands in both the baseline and the candidate.", "Check the two folders."
        )


def acceptance_basis(launch: Launch) -> AcceptanceBasis | None:
    """None where the server does not draft, or its model's own answers decided which drafts passed."""
    summary = launch.summary
    simulated = summary.calibration.acceptance if summary.calibration else None
    if not launch.speculates or simulated == "logged":
        return None
    if simulated == "from_text":
        return "from_text"
    if simulated in ("assumed", "given"):
        return "assumed"
    if simulated == "synthetic" or "synthetic" in launch.speculation:
        return "synthetic"
    forced = summary.workload not in (None, "graded") and not launch.run.info.settings.get("natural")
    return "forced_text" if forced else None


def acceptance_warning(basis: AcceptanceBasis) -> Caveat:
    return Caveat(
        Kind.ACCEPTANCE_DECIDES,
        f"The draft acceptance {_ACCEPTANCE_ORIGINS[basis]}, and the speed of speculation depends on it.",
        "`loadgen run` on graded tasks, with the real model, measures it.",
    )


def lost_share(launch: Launch, other: Launch) -> float:
    """The share of its tasks that a run lost. A task that was too long for both runs favours neither."""
    if window := launch.run.info.window:
        left_out = max(0, window.too_long - (other.run.info.window.too_long if other.run.info.window else 0))
        failed = sum(step.failed for step in launch.run.steps)
        return left_out / max(1, len(launch.run.workload)) + failed / len(launch.run.steps)
    lost = launch.summary.errored
    if launch.summary.too_long:
        ours, theirs = paired_tasks(launch.run, other.run)
        too_long = [key for key, task in ours.items() if task.outcome == "too_long"]
        lost += sum(key not in theirs or theirs[key].outcome != "too_long" for key in too_long)
    return lost / len(launch.run.tasks)


def _lost_tasks(arm: ComparedArm) -> Iterator[Caveat]:
    worst = max(arm.launches, key=lambda launch: launch.summary.errored + launch.summary.too_long)
    if worst.summary.errored or worst.summary.too_long:
        yield Caveat(
            Kind.FAILED_TASKS, f"The {arm.name} lost tasks, which took time and are not counted: {_losses(worst)}"
        )


def _losses(launch: Launch) -> str:
    summary = launch.summary
    counts = {"ended in errors": summary.errored, "outgrew the context": summary.too_long}
    cure = "Raise vLLM's --max-model-len." if summary.too_long > summary.errored else "`loadgen report` shows them."
    listed = " and ".join(f"{count:,} {how}" for how, count in counts.items() if count)
    return f"{listed}. {cure}" if launch.run.info.window else f"of {len(launch.run.tasks):,}, {listed}. {cure}"


def _unsteady_cache(arm: ComparedArm) -> Iterator[Caveat]:
    sizes = sorted(filter(None, (launch.summary.kv_cache_tokens for launch in arm.launches)))
    if sizes and apart(sizes[0], sizes[-1], KV_TOLERANCE):
        yield (
            Caveat(
                Kind.NOT_COMPARABLE,
                f"The {arm.name}'s launches had KV sizes from {sizes[0]:,} to {sizes[-1]:,} tokens, which adds to the "
                "noise.",
                "--kv-cache-memory-bytes gives every launch the same size.",
            )
        )
