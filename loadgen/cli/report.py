"""`loadgen report`"""

from pathlib import Path
from typing import Annotated

import typer

from loadgen.cli import options
from loadgen.cli.command import command


@command()
def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder of a run, a study, a plan or a diagnosis.")],
    html: options.Html = None,
    markdown: options.Markdown = None,
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Save the figures, a row an arm.")] = None,
    require: options.Require = None,
    as_json: options.Json = False,
) -> None:
    from loadgen import Study, Summary, write_report
    from loadgen.cli.output import show
    from loadgen.report.files import document_of

    result = write_report(folder, html, markdown=markdown, csv=csv, require=require)
    show(result, document_of(result), as_json=as_json, saved=(html, markdown, csv))
    if require and isinstance(result, Summary | Study):
        raise typer.Exit(not all(each.passed for each in result.requirements))
