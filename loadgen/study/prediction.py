"""Whether what a plan predicted for its check held."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from loadgen.analysis.run.limits import p95_of
from loadgen.analysis.run.summarize import summarize
from loadgen.core.records import Run
from loadgen.study.results import PlanCheck, Study
from loadgen.study.scenario.keys import PredictionKeys

MAY_FALL_SHORT = 0.10  # of the baseline's rate: ten points of the gain


def check_prediction(study: Study, predicted: PredictionKeys, runs: Mapping[str | None, Sequence[Run]]) -> PlanCheck:
    """In finished tasks, as a plan counts them. A server that does better than predicted does not break it."""
    arm = predicted.arm
    rate, before = (_mean_rate(runs.get(name, ())) for name in (arm, study.details[arm].baseline))
    change = rate / before - 1 if rate and before else None
    times = {name: p95_of(study.arms[arm], name) for name in predicted.limits} if rate else {}
    missed: dict[str, float] = {
        name: p95 for name, p95 in times.items() if p95 is not None and p95 > predicted.limits[name]
    }
    gain_held = None if predicted.change is None or change is None else change >= predicted.change - MAY_FALL_SHORT
    rate_held = None if rate is None else rate >= predicted.tasks_per_hour_range[0]
    is_known = rate is not None and (predicted.change is None or change is not None)
    return PlanCheck(
        arm=arm,
        held=gain_held is not False and bool(rate_held) and not missed if is_known else None,
        predicted_change=predicted.change,
        change=change,
        gain_held=gain_held,
        predicted_per_hour=predicted.tasks_per_hour,
        tasks_per_hour=rate,
        rate_held=rate_held,
        missed_limits=missed,
    )


def _mean_rate(runs: Sequence[Run]) -> float | None:
    rates = [
        summary.tasks_per_hour for summary in map(summarize, runs) if summary.tasks_per_hour and not summary.partial
    ]
    return fmean(rates) if rates else None
