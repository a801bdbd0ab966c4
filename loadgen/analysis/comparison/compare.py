"""From the runs of a baseline and a candidate to a verdict."""

from collections.abc import Iterator, Sequence

from loadgen.analysis.comparison import comparability, noise
from loadgen.analysis.comparison.interval import Estimate, around, estimate_change
from loadgen.analysis.comparison.launches import ComparedArm
from loadgen.analysis.comparison.results import Comparison, Metric, Verdict
from loadgen.core.accuracy import Calibration
from loadgen.core.records import Run


def compare_runs(
    baseline: Sequence[Run],
    candidate: Sequence[Run],
    *,
    control: Sequence[Run] = (),
    reverse_control: Sequence[Run] = (),
) -> Comparison:
    """One run a launch. Launch i of each arm belongs to round i."""
    before, after = ComparedArm("baseline", baseline), ComparedArm("candidate", candidate)
    metric = _metric(before, after)
    old, new = before.rate(metric), after.rate(metric)
    estimate = estimate_change(before, after, metric)
    differences = list(comparability.differences(before, after))
    simulated = any(run.info.source == "simulated" for run in (*baseline, *candidate))
    comparison = Comparison(
        source="simulated" if simulated else "measured",
        metric=metric,
        baseline=old,
        candidate=new,
        change=new / old - 1 if old and new is not None else None,
        interval=estimate.interval,
        interval_basis=estimate.basis,
        provisional=estimate.basis == "batch_means",
        memory_share=None,
        verdict=estimate.verdict,
        why_no_interval=estimate.why_none,
        launches=(len(baseline), len(candidate)),
        adds_speculation=after.typical.speculates and not before.typical.speculates,
        like_for_like=not differences,
    )
    warnings = [estimate.why_none] if estimate.why_none else []
    warnings += [*differences, *_metric_doubts(before, after, metric), *comparability.doubts(before, after)]
    if estimate.interval:
        warnings += comparability.unmeasured_error(before, after)
    for arm, other in ((before, after), (after, before)):
        if not comparability.why_unfit(arm, other):
            warnings += comparability.lost_tasks(arm)
    if control:
        comparison.control, doubts = _control_rate(
            ComparedArm("control", control), metric, set_like=before, sized_like=after
        )
        comparison.memory_share = _memory_share(comparison, before, after)
        warnings += doubts
    if reverse_control:
        reverse = ComparedArm("reverse control", reverse_control)
        comparison.reverse_control, doubts = _control_rate(reverse, metric, set_like=after, sized_like=before)
        warnings += doubts
    comparison.warnings = list(dict.fromkeys(warnings))
    return comparison


def simulated_change(
    baseline: float, candidate: float, *calibrations: Calibration | None
) -> tuple[float, tuple[float, float], Verdict]:
    """The change between two simulated rates, its interval and the verdict, where only summaries are at hand."""
    interval = around(candidate / baseline, noise.simulator_margin(*calibrations))
    return candidate / baseline - 1, interval, Estimate(interval).verdict


def _metric(baseline: ComparedArm, candidate: ComparedArm) -> Metric:
    graded = baseline.rate("solved_per_hour") and candidate.rate("solved_per_hour") is not None
    return "solved_per_hour" if graded else "tasks_per_hour"


def _metric_doubts(baseline: ComparedArm, candidate: ComparedArm, metric: Metric) -> Iterator[str]:
    bases = [arm.typical.summary.solved_basis for arm in (baseline, candidate)]
    if metric == "solved_per_hour" or not all(arm.typical.summary.tasks for arm in (baseline, candidate)):
        return
    if all(bases) and baseline.rate("solved_per_hour") == 0:
        yield "The baseline solved no task, so completed tasks are compared, right or wrong."
    elif any(bases):
        yield "Not every run was graded, so completed tasks are compared, right or wrong."


def _control_rate(
    control: ComparedArm, metric: Metric, *, set_like: ComparedArm, sized_like: ComparedArm
) -> tuple[float | None, list[str]]:
    if reason := comparability.why_unfit(control, sized_like):
        return None, [f"{reason} It is left out."]
    doubts = [
        *comparability.control_doubts(control, sized_like=sized_like, set_like=set_like),
        *comparability.differences(set_like, control),
    ]
    if (rate := control.rate(metric)) is None:
        solve_rate = (set_like.rate(metric) or 0) / (set_like.rate("tasks_per_hour") or 1)
        rate = solve_rate * (control.rate("tasks_per_hour") or 0)
        doubts.append(f"The {control.name} was not graded, and is taken to solve as many as the {set_like.name}.")
    return rate, doubts


def _memory_share(comparison: Comparison, baseline: ComparedArm, candidate: ComparedArm) -> float | None:
    """Needs a significant loss. One in completed tasks will do, where the luck of grading blurs that in solved ones."""
    old, cut, new = comparison.baseline, comparison.control, comparison.candidate
    if old is None or cut is None or new is None or new >= old:
        return None
    if comparison.verdict != "slower" and estimate_change(baseline, candidate, "tasks_per_hour").verdict != "slower":
        return None
    return min(max((old - cut) / (old - new), 0.0), 1.0)
