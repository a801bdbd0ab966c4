"""The last word of a plan's check: whether the plan held."""

from collections.abc import Iterator

from loadgen.analysis.run.limits import LATENCIES
from loadgen.report.document import Paragraph
from loadgen.report.units import joined, number, seconds, signed_percent
from loadgen.study.results import PlanCheck, Study


def plan_check_lines(study: Study) -> Iterator[Paragraph]:
    if (check := study.plan_check) is None:
        return
    if check.held is None:
        yield Paragraph("It is not known whether the plan held, since a server has no full result.", "bad")
        return
    outcome = f"The plan {'held' if check.held else 'did not hold'}{' in simulation' * (study.source == 'simulated')}"
    text = f"{outcome}: {study.details[check.arm].label} finished {_figures(check)}."
    faults = [
        f"{LATENCIES[name]} took {seconds(p95)} at p95, over its limit" for name, p95 in check.missed_limits.items()
    ]
    faults += ["the gain is more than ten points short"] * (check.gain_held is False)
    faults += ["the rate is below the plan's range"] * (check.rate_held is False)
    if faults:
        text += f" Here {joined(faults)}. To plan by this card's own speed, give these runs to `loadgen calibrate`."
    yield Paragraph(text, "good" if check.held else "bad")


def _figures(check: PlanCheck) -> str:
    rate = f"{number(check.tasks_per_hour)} tasks an hour, for a predicted {number(check.predicted_per_hour)}"
    if check.change is None or check.predicted_change is None:
        return rate
    return (
        f"{rate}, and gained {signed_percent(check.change)}, for a predicted {signed_percent(check.predicted_change)}"
    )
