"""The terminal's view of a run, measured or simulated."""

import shlex

from rich.text import Text

from loadgen.analysis.run.summary import Probe, Summary
from loadgen.report.run.text import headline, rows, subtitle
from loadgen.report.run.verdicts import simulation_notes, verdicts
from loadgen.report.terminal import console, print_table, printable
from loadgen.report.units import number, seconds, whole


def print_summary(summary: Summary) -> None:
    out = console()
    out.print(headline(summary), style="bold")
    out.print(printable(subtitle(summary)), style="dim", end="\n\n")
    for label, text in rows(summary):
        out.print(Text.assemble((f"  {label:<17}", "cyan"), printable(text)))
    if sentences := [*verdicts(summary), *simulation_notes(summary)]:
        out.print("", *map(printable, sentences), sep="\n")
    if summary.folder:
        out.print(printable(f"\nRun folder: {summary.folder}"), style="dim")
        out.print(printable(f"As a page: loadgen report {shlex.quote(summary.folder)} --html report.html"), style="dim")


def print_probe(probe: Probe) -> None:
    body = (
        (
            name,
            whole(s.steps),
            seconds(s.ttft_s.p50 if s.ttft_s else None),
            number(s.output_tokens_per_s),
            whole(s.mean_watts),
        )
        for name, s in probe.runs.items()
    )
    print_table(("Load", "Steps", "First token", "Tokens/s", "Watts"), body)
    console().print(printable(f"\nNext: loadgen calibrate {shlex.quote(probe.folder)} --model M --out profile.json"))
