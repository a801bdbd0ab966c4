"""The servers recorded on an H100, beside their simulations: KV size, weights, and a sliding-window model's reuse.

Usage: python -m benchmarks.sizing_recorded

Servers of 0.32 were given their cache's size, and those of 0.36 sized it themselves. Exits with 1 if a given size or a
label of cache_config_info differs, an estimated size is over 3% off, or a mean cached fraction is over 3 points off.
"""

import re
import sys
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import loadgen
from loadgen.core.records import ServerInfo
from loadgen.core.run_folder import read_run
from loadgen.core.vllm.flags import Flags
from loadgen.core.vllm.releases.release import RELEASES
from loadgen.sim.sizing.cards import CARDS
from loadgen.sim.sizing.memory import GIB
from loadgen.sim.sizing.model_config import load_model
from loadgen.sim.sizing.server import Server
from loadgen.sim.sizing.start_up import size_server

SEEDS = 20
TOLERANCE = 0.03
RECORDINGS = Path(__file__).with_name("recordings")
SELF_SIZED = sorted(path.parent for path in RECORDINGS.glob("h100-0.36*/*/startup.log"))
SERVERS = sorted(path.parent for path in RECORDINGS.glob("h100-mtp/*/config.json"))
WINDOWED_RUNS = sorted(run for server in SERVERS if "gemma" in server.name for run in server.glob("*-agents"))


def real_and_sized(folder: Path) -> tuple[ServerInfo, Server]:
    """The sized one knows only the model's config and the flags."""
    real = read_run(min(folder.glob("*/run.json")).parent).info.server
    return real, size_server(load_model(folder), CARDS["h100-sxm"], Flags.parse(real.args or ()), RELEASES["0.32"])


def logged_and_estimated(folder: Path) -> tuple[int, Server]:
    """The estimate reads only the flags of the log."""
    log = (folder / "startup.log").read_text()
    flags = Flags.parse([re.search(r"non-default args: .*", log)[0]])
    tokens = int(re.search(r"GPU KV cache size: ([\d,]+)", log)[1].replace(",", ""))
    return tokens, size_server(load_model(folder), CARDS["h100-sxm"], flags, RELEASES["0.36"])


def cached_fractions(run: Path, seeds: int = SEEDS) -> tuple[float, list[float]]:
    """A cache that evicts is chaotic: which agent arrives first moves its hits by several points."""
    real = loadgen.read_summary(run)
    loads = (loadgen.Load(agents=read_run(run).info.agents, seed=seed) for seed in range(seeds))
    with TemporaryDirectory() as scratch:
        runs = [
            loadgen.simulate(run.parent, load, like=run, seeds=1, out=Path(scratch, str(load.seed))) for load in loads
        ]
    return real.cached_fraction or 0, [each.cached_fraction or 0 for each in runs]


def main() -> int:
    missed = False
    for folder in SERVERS:
        real, sized = real_and_sized(folder)
        logged = re.findall(r"Model loading took (\S+)", (folder / "startup.log").read_text())[0]
        labels = dict(real.cache_config.items() - sized.cache_labels.items())
        missed |= real.kv_cache_tokens != sized.pool.tokens or bool(labels)
        print(
            f"{folder.name:32} {real.kv_cache_tokens:>8,} tokens, sized {sized.pool.tokens:>8,}; "
            f"{logged:>5} GiB of weights, sized {sized.weight_bytes / GIB:5.2f}",
            labels or "",
        )
    for folder in SELF_SIZED:
        tokens, estimated = logged_and_estimated(folder)
        missed |= abs(off := estimated.pool.tokens / tokens - 1) > TOLERANCE
        name = f"{folder.parent.name}/{folder.name}"
        print(f"{name:48} {tokens:>8,} tokens, estimated {estimated.pool.tokens:>8,} ({off:+.1%})")
    for run in WINDOWED_RUNS:
        measured, simulated = cached_fractions(run)
        missed |= abs(measured - fmean(simulated)) > 0.03
        print(
            f"{run.parent.name}/{run.name}: {measured:.1%} cached, simulated {fmean(simulated):.1%} "
            f"({min(simulated):.1%} to {max(simulated):.1%} over {SEEDS} seeds)"
        )
    return missed


if __name__ == "__main__":
    sys.exit(main())
