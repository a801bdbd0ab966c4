"""The page of a single run."""

from pathlib import Path

from loadgen.analysis.run.summary import Summary
from loadgen.core.records import Run
from loadgen.report.html import palette
from loadgen.report.html.figures import reuse_bars
from loadgen.report.html.histories import draw_histories, history
from loadgen.report.html.page import render
from loadgen.report.run import text as summary_text
from loadgen.report.run.commands import run_commands
from loadgen.report.run.verdicts import simulation_notes, verdicts

MOST_LANES = 64


def run_page(run: Run, summary: Summary) -> str:
    return render(
        "run/page.jinja",
        title=Path(summary.folder).resolve().name if summary.folder else "run",
        simulated=summary.source == "simulated",
        summary=summary,
        text=summary_text,
        verdicts=verdicts(summary),
        simulation=simulation_notes(summary),
        reuse=reuse_bars([("", summary, False)]),
        reuse_legend=palette.REUSE,
        histories=draw_histories(
            [history("", run, most_lanes=MOST_LANES)], ("kv_usage", "preemptions", "waiting", "watts")
        ),
        commands=run_commands(run.info),
    )
