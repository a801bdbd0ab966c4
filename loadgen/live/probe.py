"""A few short loads that tell the speed of a GPU from that of its host, for `loadgen calibrate`."""

from collections.abc import Callable
from pathlib import Path

from loadgen.analysis.run.summary import Probe, Summary
from loadgen.core.run_folder import new_folder
from loadgen.core.warnings import Kind
from loadgen.workload.load import Load

# Streams, prompt tokens, output tokens and requests a stream. In turn they time a decode, a batch of them, the
# launching of a prefill, and its arithmetic. The counts are fixed, as a duration would leave a tail of streams.
_PLAIN_SIZES = ((1, 64, 100, 2), (16, 64, 100, 1), (1, 600, 1, 5), (1, 6000, 20, 2))


def probe_loads(seed: int = 0) -> dict[str, Load]:
    loads = {
        f"probe-{streams}x{prompt}x{output}": Load(
            plain=True, agents=streams, prompt_tokens=prompt, output_tokens=output, limit=streams * each, seed=seed
        )
        for streams, prompt, output, each in _PLAIN_SIZES
    }
    return loads | {"probe-agents": Load(scripted=True, agents=4, limit=4, seed=seed)}


def run_probe(measure: Callable[[Load, Path], Summary], out: Path | None, seed: int = 0) -> Probe:
    """One run folder a load, under `out`. Stops at the first run that fails."""
    parent = new_folder(out, "probe")
    runs = {}
    for name, load in probe_loads(seed).items():
        runs[name] = measure(load, parent / name)
        if runs[name].partial:
            break
    # Calibration replays each run whole, tail included, so few tasks do no harm here.
    warnings = (each for summary in runs.values() for each in summary.warnings if each.kind is not Kind.FEW_TASKS)
    return Probe(folder=str(parent), runs=runs, warnings=list(dict.fromkeys(warnings)))
