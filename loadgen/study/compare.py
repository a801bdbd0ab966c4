"""`loadgen compare`: a study of two servers whose runs already exist."""

from functools import partial
from pathlib import Path

from loadgen.analysis.comparison.compare import compare_runs
from loadgen.analysis.comparison.launches import launch_folders, read_launches
from loadgen.analysis.comparison.results import Comparison
from loadgen.sim.resolve import resolve_setup
from loadgen.study.break_even import add_break_even


def compare(
    baseline: Path | str,
    candidate: Path | str,
    control: Path | str | None = None,
    *,
    model: Path | str | None = None,
    card: Path | str | None = None,
    profile: Path | str | None = None,
) -> Comparison:
    """Say how many more tasks an hour the candidate finishes than the baseline, and whether that is beyond the noise.

    Each is a run folder, or a folder that holds one for each launch. `control` is the baseline with its KV cache cut to
    the candidate's size, and gives the share of a loss that is due to memory. `model`, `card` and `profile` serve only
    to simulate the draft acceptance at which the verdict would turn.
    """
    controls = () if control is None else read_launches(Path(control))
    comparison = compare_runs(read_launches(Path(baseline)), read_launches(Path(candidate)), control=controls)
    resolve = partial(resolve_setup, model, card, profile, ())
    return add_break_even(comparison, launch_folders(Path(candidate))[0], resolve)
