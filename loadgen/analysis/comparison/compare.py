"""From the runs of a baseline and a candidate to a verdict, and what controls say about the cause of a loss."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from loadgen.analysis.comparison import comparability
from loadgen.analysis.comparison.comparability import asked_differently, load_differences
from loadgen.analysis.comparison.differences import (
    SIZING_FLAGS,
    recorded_flags,
    replica_differences,
    server_differences,
)
from loadgen.analysis.comparison.interval import Change, estimate_change
from loadgen.analysis.comparison.launches import ComparedArm
from loadgen.analysis.comparison.results import Comparison, Difference, Gate, Metric
from loadgen.analysis.estimate import Estimate
from loadgen.core.errors import InputError
from loadgen.core.records import Run
from loadgen.core.run_folder import read_run
from loadgen.core.warnings import Caveat, Kind


def compare_runs(
    baseline: Sequence[Run],
    candidate: Sequence[Run],
    *,
    control: Sequence[Run] = (),
    reverse_control: Sequence[Run] = (),
    compare_loads: bool = False,
    unseen_noise: float = 0,
    why_not: str | None = None,
) -> Comparison:
    """One run a launch. Launch i of each arm belongs to round i.

    A study knows more than the runs show: `unseen_noise` widens the interval, and `why_not` withholds the verdict.
    """
    before, after = ComparedArm("baseline", baseline), ComparedArm("candidate", candidate)
    metric = _metric(before, after)
    old, new = before.rate(metric), after.rate(metric)
    servers, loads = _server_differences(before, after), _load_differences(before, after)
    why_not = why_not or comparability.why_unfit(before, after) or comparability.why_unfit(after, before)
    if loads and not compare_loads:
        why_not = why_not or comparability.why_other_work(loads)
    change = Change(Estimate(0), why_not) if why_not else estimate_change(before, after, metric, unseen_noise)
    estimate = change.ratio
    basis = comparability.acceptance_basis(after.typical) or comparability.acceptance_basis(before.typical)
    comparison = Comparison(
        source="simulated" if any(run.info.source == "simulated" for run in (*baseline, *candidate)) else "measured",
        metric=metric,
        baseline=old,
        candidate=new,
        change=new / old - 1 if old and new is not None else None,
        interval=estimate.change_interval,
        interval_basis=estimate.basis,
        provisional=estimate.basis == "batch_means" or (estimate.basis == "launches" and unseen_noise > 0),
        memory_share=None,
        verdict=estimate.verdict,
        why_no_interval=change.why_no_interval,
        too_short=change.too_short,
        comparable=not why_not,
        launches=(len(before.launches), len(after.launches)),
        differences=servers,
        load_differences=loads,
        flags_recorded=all(recorded_flags(arm.typical.run.info) is not None for arm in (before, after)),
        adds_speculation=after.typical.speculates and not before.typical.speculates,
        drops_speculation=before.typical.speculates and not after.typical.speculates,
        acceptance_basis=basis,
        like_for_like=not loads and not any(each.name in ("model", "card", "source") for each in servers),
    )
    warnings = [Caveat(Kind.NO_INTERVAL, change.why_no_interval)] if change.why_no_interval else []
    warnings += comparability.repeats(before, after)
    if estimate.interval:
        warnings += [*_metric_doubts(before, after, metric), *comparability.doubts(before, after)]
        warnings += [comparability.acceptance_warning(basis)] if basis else []
    if control:
        cut = ComparedArm("control", control)
        comparison.control, doubts = _control_rate(cut, metric, set_like=before, sized_like=after)
        comparison.memory_share = _memory_share(comparison, before, after)
        warnings += doubts
    if reverse_control:
        roomy = ComparedArm("reverse control", reverse_control)
        comparison.reverse_control, doubts = _control_rate(roomy, metric, set_like=after, sized_like=before)
        warnings += doubts
    comparison.warnings = list(dict.fromkeys(warnings))
    return comparison


def check_max_loss(max_loss: float | None) -> None:
    if max_loss is not None and not 0 <= max_loss < 1:
        raise InputError(f"--max-loss is a share from 0 to under 1, such as 0.05 for 5%, not {max_loss:g}.")


def gate(comparison: Comparison, max_loss: float | None) -> Gate | None:
    """It goes by the change as measured. Runs that cannot be compared at all do not pass."""
    if max_loss is None:
        return None
    ratio = comparison.ratio
    loss_is_bounded = comparison.too_short or bool(ratio.interval and ratio.interval[0])
    return Gate(
        max_loss=max_loss,
        passed=loss_is_bounded and (comparison.change or 0) >= -max_loss,
        certain=ratio.scaled(1 / (1 - max_loss)).verdict != "inconclusive",
    )


def _server_differences(baseline: ComparedArm, candidate: ComparedArm) -> list[Difference]:
    ours, theirs = baseline.typical, candidate.typical
    found = server_differences(ours.run.info, theirs.run.info)
    if not any(each.name == "--data-parallel-size" for each in found):
        found += replica_differences(ours.summary, theirs.summary)
    return found


def _load_differences(baseline: ComparedArm, candidate: ComparedArm) -> list[Difference]:
    rounds = zip(baseline.launches, candidate.launches, strict=False)
    return next(filter(None, (load_differences(ours.run, theirs.run) for ours, theirs in rounds)), [])


def _metric(baseline: ComparedArm, candidate: ComparedArm) -> Metric:
    graded = baseline.rate("solved_per_hour") and candidate.rate("solved_per_hour") is not None
    return "solved_per_hour" if graded else "tasks_per_hour"


def _metric_doubts(baseline: ComparedArm, candidate: ComparedArm, metric: Metric) -> Iterator[Caveat]:
    bases = [arm.typical.summary.solved_basis for arm in (baseline, candidate)]
    if metric == "tasks_per_hour" and any(bases):
        cause = "The baseline solved no task" if all(bases) else "Not every run was graded"
        yield Caveat(Kind.NOT_COMPARABLE, f"{cause}, so finished tasks are compared, whether right or wrong.")


def _control_rate(
    control: ComparedArm, metric: Metric, *, set_like: ComparedArm, sized_like: ComparedArm
) -> tuple[float | None, list[Caveat]]:
    """A control has one arm's KV size and the other's settings. Any other gives no rate, and a warning."""
    reason = (
        comparability.why_unfit(control, sized_like)
        or _why_other_size(control, sized_like)
        or _why_unlike(control, set_like)
    )
    if reason:
        return None, [Caveat(Kind.NO_CONTROL, f"{reason} Until then it is left out, and says nothing about the cause.")]
    if (rate := control.rate(metric)) is not None:
        return rate, []
    solve_rate = (set_like.rate(metric) or 0) / (set_like.rate("tasks_per_hour") or 1)
    assumption = Caveat(
        Kind.ASSUMED, f"The {control.name} was not graded, and is taken to solve the same share as the {set_like.name}."
    )
    return solve_rate * (control.rate("tasks_per_hour") or 0), [assumption]


def _memory_share(comparison: Comparison, baseline: ComparedArm, candidate: ComparedArm) -> float | None:
    """Needs a significant loss. One in completed tasks will do, where the luck of grading blurs that in solved ones."""
    old, cut, new = comparison.baseline, comparison.control, comparison.candidate
    if old is None or cut is None or new is None or new >= old or comparison.interval is None:
        return None
    if (
        comparison.verdict != "slower"
        and estimate_change(baseline, candidate, "tasks_per_hour").ratio.verdict != "slower"
    ):
        return None
    return min(max((old - cut) / (old - new), 0.0), 1.0)


def _why_other_size(control: ComparedArm, other: ComparedArm) -> str | None:
    ours, theirs = control.typical, other.typical
    size, wanted = ours.summary.kv_cache_tokens, theirs.summary.kv_cache_tokens
    if not size or not wanted:
        return f"The KV size of the {control.name} or the {other.name} is unknown. Run them with --metrics-url."
    if abs(size - wanted) > max(comparability.KV_TOLERANCE * wanted, ours.summary.block_size or 0):
        return (
            f"The {control.name}'s KV size ({size:,} tokens) does not match the {other.name}'s ({wanted:,}). "
            "Start it again with another --num-gpu-blocks-override."
        )
    if any(each.name == "--max-model-len" for each in server_differences(ours.run.info, theirs.run.info)):
        return (
            f"The {control.name} and the {other.name} have different contexts, by which vLLM counts a KV size. "
            "Give both the same --max-model-len."
        )
    return None


def _why_unlike(control: ComparedArm, model: ComparedArm) -> str | None:
    ours, theirs = model.launches[0], control.launches[0]
    found = [*server_differences(ours.run.info, theirs.run.info), *load_differences(ours.run, theirs.run)]
    if names := [each.name for each in found if not _is_sizing(each, control)]:
        return (
            f"The {control.name} should be the {model.name} with another KV size, but they also differ in "
            f"{', '.join(names)}. Run it again with the {model.name}'s."
        )
    return None


def _is_sizing(difference: Difference, control: ComparedArm) -> bool:
    """A hybrid model starts with no more sequences than blocks, and a limit that is never met changes nothing."""
    if difference.name == "--max-num-seqs" and (sequences := difference.candidate or "").isdecimal():
        info = control.typical.run.info
        return int(sequences) >= min(info.agents, info.server.blocks or info.agents)
    return difference.name in (*SIZING_FLAGS, "--max-model-len")


def read_launches(folder: Path) -> dict[Path, Run]:
    """Their KV sizes may differ, since vLLM measures free memory anew each time, and so may their seeds."""
    runs = {path: read_run(path) for path in _launch_folders(folder)}
    (first, model), *others = runs.items()
    for path, run in others:
        if unlike := [*server_differences(model.info, run.info), *asked_differently(model, run)]:
            raise InputError(
                f"{first} and {path} differ in {', '.join(each.name for each in unlike)}, so {folder} does not hold "
                "launches of one configuration. Name one run folder, or move the others out."
            )
    return runs


def _launch_folders(folder: Path) -> list[Path]:
    """`folder` is a run folder, a folder of run folders, or a study's arm, which holds launch-N/agents."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give a run folder, or a folder that holds one for each launch.")
    for pattern in ("run.json", "agents/run.json", "*/agents/run.json", "*/run.json"):
        if found := [path.parent for path in folder.glob(pattern)]:
            return sorted(found, key=lambda path: (len(str(path)), path))  # launch-10 after launch-9
    if any(folder.glob("launch-*/launch.json")):
        raise InputError(f"{folder} is a study's arm without a result. `loadgen report {folder.parent}` says why.")
    arms = sorted(path.parents[2] for path in folder.glob("*/*/agents/run.json"))
    advice = f"Name one arm, such as {arms[0]}." if arms else "Give the --out folder of `loadgen run` or `simulate`."
    raise InputError(f"{folder} is not a run folder, and holds none: there is no run.json. {advice}")
