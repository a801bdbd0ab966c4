"""The tables of docs/results.md, from the kept runs. Nothing here is simulated.

Usage: python -m benchmarks.timing.mtp_study
"""

from pathlib import Path

from loadgen import read_summary
from loadgen.report.terminal import print_table

RUNS = Path(__file__).parents[1] / "recordings/h100-mtp"
HEADER = ("KV tokens", "Tasks/h", "Change", "Cached", "Preemptions", "J/task", "Tokens/s, one stream")


def row(server: Path, baseline: Path, load: str) -> tuple[str, ...]:
    agents, before = (read_summary(each / load) for each in (server, baseline))
    return (
        server.name,
        f"{agents.kv_cache_tokens:,}",
        f"{agents.tasks_per_hour:,.0f}",
        f"{agents.tasks_per_hour / before.tasks_per_hour - 1:+.0%}",
        f"{agents.cached_fraction:.0%}",
        str(agents.preemptions),
        f"{agents.joules_per_task:,.0f}",
        f"{read_summary(server / 'plain-1x64x200').output_tokens_per_s:.0f}",
    )


def main() -> None:
    for baseline in (RUNS / "27b-small-cache", RUNS / "27b-large-cache"):
        for load in sorted(run.name for run in baseline.glob("*-agents")):
            servers = sorted(RUNS.glob(f"{baseline.name}*"))
            print_table((load, *HEADER), (row(server, baseline, load) for server in servers))


if __name__ == "__main__":
    main()
