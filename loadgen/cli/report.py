"""`loadgen report`"""

from pathlib import Path
from typing import Annotated

import typer

from loadgen.cli import options
from loadgen.cli.command import command


@command()
def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder of a run, a study or a plan.")],
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Save a page that needs no other file.")] = None,
    markdown: Annotated[Path | None, typer.Option(metavar="FILE", help="Save the verdict and tables.")] = None,
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Save the figures, a row an arm.")] = None,
    as_json: options.Json = False,
) -> None:
    from loadgen import Plan, Study, write_report
    from loadgen.cli.output import show
    from loadgen.report.plan.terminal import print_plan
    from loadgen.report.run.terminal import print_summary
    from loadgen.report.study.terminal import print_study
    from loadgen.report.terminal import print_note

    result = write_report(folder, html, markdown=markdown, csv=csv)
    if isinstance(result, Plan):
        show(result, print_plan, as_json=as_json)
    elif isinstance(result, Study):
        show(result, print_study, as_json=as_json)
    else:
        show(result, print_summary, as_json=as_json)
    for path in filter(None, (html, markdown, csv)):
        print_note(f"Saved {path}", stderr=True)
