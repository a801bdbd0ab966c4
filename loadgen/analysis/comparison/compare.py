"""From the runs of a baseline and a candidate to a verdict."""

from collections.abc import Iterator, Sequence

from loadgen.analysis.comparison import comparability
from loadgen.analysis.comparison.attribution import control_rate, memory_share
from loadgen.analysis.comparison.differences import recorded_flags, replica_differences, server_differences
from loadgen.analysis.comparison.interval import Change, estimate_change
from loadgen.analysis.comparison.launches import ComparedArm
from loadgen.analysis.comparison.results import Comparison, Difference, Gate, Metric
from loadgen.analysis.comparison.same_work import load_differences
from loadgen.analysis.estimate import Estimate, Verdict, simulated_ratio
from loadgen.core.accuracy import Calibration
from loadgen.core.errors import InputError
from loadgen.core.records import Run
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
        comparison.control, doubts = control_rate(cut, metric, set_like=before, sized_like=after)
        comparison.memory_share = memory_share(comparison, before, after)
        warnings += doubts
    if reverse_control:
        roomy = ComparedArm("reverse control", reverse_control)
        comparison.reverse_control, doubts = control_rate(roomy, metric, set_like=after, sized_like=before)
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


def simulated_change(
    baseline: float, candidate: float, before: Calibration | None, after: Calibration | None
) -> tuple[float, tuple[float, float], Verdict]:
    """The change between two settings on one simulated card, its interval and the verdict, from their rates alone."""
    ratio = simulated_ratio(Estimate(baseline), Estimate(candidate), before, after)
    return ratio.change, ratio.change_interval or (-1, 0), ratio.verdict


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
