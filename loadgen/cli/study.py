"""`loadgen study`"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from loadgen.api import run_study
from loadgen.cli import options
from loadgen.cli.command import command, group
from loadgen.cli.output import show
from loadgen.core.errors import InputError, Interrupted
from loadgen.report.files import PAGE
from loadgen.report.progress import ProgressDisplay
from loadgen.report.study import dry_run_document, study_document
from loadgen.report.terminal import print_note
from loadgen.study.folder import read_study
from loadgen.study.results import Study
from loadgen.study.scenario import Overrides
from loadgen.study.scenario_file import scenario_text
from loadgen.study.study import dry_run as rehearse


@command(first="--simulate --dry-run --show --model --card --trace --agents --launches --out --json")
def study(
    scenario: Annotated[
        str,
        typer.Argument(
            metavar="SCENARIO",
            help="A YAML file, or rtx4090-mtp, rtx4090-offload, kv-sweep, agent-sweep, minimal or docker.",
        ),
    ],
    simulate: Annotated[bool, typer.Option("--simulate", help="Use the simulator, and start no server.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the commands, and about how long they take.")
    ] = False,
    show_file: Annotated[bool, typer.Option("--show", help="Print the scenario's file, to copy and change.")] = False,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="The study's folder. Its finished arms are kept.",
            show_default="runs/SCENARIO[-simulated]",
        ),
    ] = None,
    as_json: options.Json = False,
    overrides: Overrides = group(Overrides),
    metrics_port: options.MetricsPort = None,
    metrics_host: options.MetricsHost = None,
) -> None:
    if show_file and as_json:
        raise InputError("--show prints the scenario's own YAML. Leave out --json.")
    if show_file:
        print(scenario_text(scenario), end="")
        return
    if dry_run:
        plan = rehearse(scenario, overrides, out)
        show(plan, dry_run_document(plan), as_json=as_json)
        return
    try:
        with ProgressDisplay() as progress:
            result = run_study(
                scenario,
                simulate=simulate,
                out=out,
                metrics_port=metrics_port,
                metrics_host=metrics_host,
                observer=progress,
                **asdict(overrides),
            )
    except Interrupted as interruption:
        if interruption.folder:
            _present(read_study(interruption.folder), as_json)
        raise
    _present(result, as_json)
    raise typer.Exit(result.failed)


def _present(result: Study, as_json: bool) -> None:
    show(result, study_document(result), as_json=as_json)
    print_note(f"\nReport: {Path(result.folder, PAGE)}", stderr=as_json)
