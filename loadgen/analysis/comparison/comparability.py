"""Whether two arms can be compared, and what a reader must know about it: one function a concern."""

from collections.abc import Callable, Hashable, Iterator

from loadgen.analysis.comparison.launches import ComparedArm, Launch
from loadgen.analysis.comparison.noise import UNCALIBRATED_ERROR
from loadgen.analysis.comparison.same_work import apart, paired_tasks, solved_differently, work_differences
from loadgen.analysis.run.warnings import distortions

MAX_LOST_SHARE = 0.02
PACED_SHARE = 0.8  # of the offered rate; a server that keeps up falls short of it by its last tasks' time
LOAD_TOLERANCE = 0.05
KV_TOLERANCE = 0.03
CLOSED_LOOP = "To compare capacities, run a fixed number of --agents, without --rate or a trace's arrival times."


def why_unfit(arm: ComparedArm, other: ComparedArm) -> str | None:
    """Why `arm`'s rate cannot be set against `other`'s."""
    for number, launch in enumerate(arm.launches, 1):
        summary = launch.summary
        who = f"The {arm.name}" if len(arm.launches) == 1 else f"Launch {number} of the {arm.name}"
        if not summary.tasks or not summary.wall_s:
            return f"{who} completed no task."
        if summary.partial:
            return f"{who} is a partial run ({summary.status}). Run it again, to its end."
        if lost_share(launch, other.typical) > MAX_LOST_SHARE:
            return f"{who} lost too many tasks: {_losses(launch)}"
    return None


def lost_share(launch: Launch, other: Launch) -> float:
    """The share of its tasks that a run lost. A task that was too long for both runs favours neither."""
    lost = launch.summary.errored
    if launch.summary.too_long:
        ours, theirs = paired_tasks(launch.run, other.run)
        too_long = [key for key, task in ours.items() if task.outcome == "too_long"]
        lost += sum(key not in theirs or theirs[key].outcome != "too_long" for key in too_long)
    return lost / len(launch.run.tasks)


def why_load_decides(baseline: ComparedArm, candidate: ComparedArm) -> str | None:
    """Where tasks arrive on a schedule, a server that keeps up does as many as arrive, however fast it is."""
    pair = (baseline.typical, candidate.typical)
    paced = [_kept_up(launch) for launch in pair]
    offered = [launch.summary.offered_per_hour or 0 for launch in pair]
    if all(paced):
        ours, theirs = (launch.summary.task_s.p50 if launch.summary.task_s else 0 for launch in pair)
        return (
            "Tasks arrived on a schedule and both servers kept up, so tasks an hour is the offered load. "
            f"The median task took {ours:,.1f} s on the baseline and {theirs:,.1f} s on the candidate. {CLOSED_LOOP}"
        )
    if any(paced) and apart(min(offered), max(offered), LOAD_TOLERANCE):
        return f"The arms were offered different loads, and one did only the tasks that arrived. {CLOSED_LOOP}"
    return None


def differences(arm: ComparedArm, other: ComparedArm) -> Iterator[str]:
    """What differs besides the server's settings, and so may be the real cause of a change."""
    ours, theirs = arm.typical, other.typical
    aspects: dict[str, Callable[[Launch], Hashable]] = {
        "sources": lambda launch: launch.summary.source,
        "models": lambda launch: launch.summary.model,
        "cards": lambda launch: launch.summary.card,
        "numbers of agents": lambda launch: launch.summary.agents,
        "workloads": lambda launch: launch.summary.workload,
    }
    for aspect, read in aspects.items():
        if None not in (read(ours), read(theirs)) and read(ours) != read(theirs):
            yield f"The {aspect} differ: {read(ours)} for the {arm.name}, {read(theirs)} for the {other.name}."
    if how := next(work_differences(arm.launches[0].run, other.launches[0].run), None):
        yield (
            f"The workloads of the {arm.name} and the {other.name} differ in {how}, so the change is not the server's "
            "alone. Give both the same --tasks or --trace, --limit and --seed."
        )


def doubts(baseline: ComparedArm, candidate: ComparedArm) -> Iterator[str]:
    ours, theirs = baseline.typical, candidate.typical
    if ours.context and theirs.context and ours.context != theirs.context:
        yield (
            f"The contexts differ: {ours.context:,} tokens for the baseline, {theirs.context:,} for the candidate. "
            "vLLM's KV sizes depend on --max-model-len, and the shorter context takes fewer of the long tasks."
        )
    old, new = (launch.run.info.server.version for launch in (ours, theirs))
    if old and new and old != new and ours.summary.source == theirs.summary.source == "measured":
        yield f"The versions of vLLM differ: {old} for the baseline, {new} for the candidate."
    yield from solved_differently(baseline, candidate)
    for arm in (baseline, candidate):
        yield from _acceptance(arm)
        yield from _unsteady_cache(arm)
        for launch in arm.launches:
            yield from (f"In the {arm.name}: {text}" for text in distortions(launch.run, launch.summary))
    if any(run.summary.offered_per_hour for run in (ours, theirs)) and not why_load_decides(baseline, candidate):
        yield "Tasks arrived on a schedule, which caps tasks an hour: the servers may differ by more than this shows."


def unmeasured_error(*arms: ComparedArm) -> Iterator[str]:
    simulated = [arm.typical.summary.calibration for arm in arms if arm.typical.summary.source == "simulated"]
    if any(known is None or known.error is None for known in simulated):
        yield (
            f"This simulation's own error was not measured, so the interval takes at least {UNCALIBRATED_ERROR:.0%}: "
            "what a change from a data sheet missed a real one by. `loadgen calibrate` on agent runs measures it."
        )


def lost_tasks(arm: ComparedArm) -> Iterator[str]:
    worst = max(arm.launches, key=lambda launch: launch.summary.errored + launch.summary.too_long)
    if worst.summary.errored or worst.summary.too_long:
        yield f"The {arm.name} lost tasks, which took time and are not counted: {_losses(worst)}"


def control_doubts(control: ComparedArm, *, sized_like: ComparedArm, set_like: ComparedArm) -> Iterator[str]:
    """A control has one arm's KV size and the other's settings."""
    ours, theirs = control.typical, sized_like.typical
    size, wanted = ours.summary.kv_cache_tokens, theirs.summary.kv_cache_tokens
    if not size or not wanted:
        yield f"A KV size is unknown, so the {control.name} may not match the {sized_like.name}."
    elif abs(size - wanted) > max(KV_TOLERANCE * wanted, ours.summary.block_size or 0):
        yield (
            f"The {control.name}'s KV size ({size:,} tokens) does not match the {sized_like.name}'s ({wanted:,}), so "
            "it misstates what memory costs. Start it again with another --num-gpu-blocks-override."
        )
    if ours.context and theirs.context and ours.context != theirs.context:
        yield (
            f"The {control.name}'s context ({ours.context:,} tokens) is not the {sized_like.name}'s "
            f"({theirs.context:,}), so their KV sizes are not comparable. Give both the same --max-model-len."
        )
    if ours.speculates != set_like.typical.speculates:
        yield f"The {control.name} should be the {set_like.name} with another KV size, but only one of them speculates."


def _losses(launch: Launch) -> str:
    summary = launch.summary
    counts = {"ended in errors": summary.errored, "outgrew the context": summary.too_long}
    cure = "Raise vLLM's --max-model-len." if summary.too_long > summary.errored else "`loadgen report` shows them."
    listed = " and ".join(f"{count:,} {how}" for how, count in counts.items() if count)
    return f"of {len(launch.run.tasks):,}, {listed}. {cure}"


def _kept_up(launch: Launch) -> bool:
    summary = launch.summary
    if not summary.offered_per_hour or summary.overloaded:
        return False
    return (summary.tasks_per_hour or 0) >= PACED_SHARE * summary.offered_per_hour


def _unsteady_cache(arm: ComparedArm) -> Iterator[str]:
    sizes = sorted(filter(None, (launch.summary.kv_cache_tokens for launch in arm.launches)))
    if sizes and apart(sizes[0], sizes[-1], KV_TOLERANCE):
        yield (
            f"The {arm.name}'s launches had KV sizes from {sizes[0]:,} to {sizes[-1]:,} tokens. If they are of one "
            "configuration, --num-gpu-blocks-override or --kv-cache-memory-bytes fixes the size."
        )


def _acceptance(arm: ComparedArm) -> Iterator[str]:
    launch = arm.typical
    if not launch.speculates:
        return
    summary, speculation = launch.summary, launch.settings.speculative_config
    basis = summary.calibration.acceptance if summary.calibration else None
    forced = summary.workload not in (None, "graded") and not launch.run.info.settings.get("natural")
    rate = "" if summary.acceptance_rate is None else f" ({summary.acceptance_rate:.0%} of all draft tokens)"
    if basis in ("assumed", "given"):
        origin = "is assumed"
    elif basis == "synthetic" or (speculation and speculation.rejection_sample_method == "synthetic"):
        origin = "is synthetic, set by a flag and not by the model"
    elif forced:
        origin = "comes from forced text"
    else:
        return
    yield (
        f"The {arm.name}'s draft acceptance{rate} {origin}, and its speed depends on that. "
        "`loadgen run` on graded tasks, with the real model, measures it."
    )
