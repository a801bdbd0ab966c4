"""What the terminal adds to a run's summary where it is simulated."""

from loadgen.analysis.run.summary import Summary
from loadgen.report.run.terminal import print_summary
from loadgen.report.terminal import console
from loadgen.report.units import number


def print_simulation(summary: Summary) -> None:
    print_summary(summary)
    if (calibration := summary.calibration) is None:
        return
    if spread := calibration.spread:
        span = f"{number(spread.lowest)} to {number(spread.highest)} tasks an hour"
        console().print(f"This is the most typical of {spread.seeds} seeds, which gave {span}.")
    if calibration.error is not None:
        console().print(f"On runs held out of its fit, the profile missed by at most {calibration.error:.1%}.")
