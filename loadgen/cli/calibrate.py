"""`loadgen calibrate`"""

from pathlib import Path
from typing import Annotated

import typer

from loadgen.cli import options
from loadgen.cli.command import command
from loadgen.cli.double_dash import after_dashes


@command()
def calibrate(
    context: typer.Context,
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="RUN... [-- VLLM_FLAGS...]",
            help="Measured runs of one model on one host, or folders of them; then any flags that they did not record.",
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="Where to write the profile.")],
    model: options.Model = None,
    card: options.Card = None,
    vllm_version: options.VllmVersion = None,
    html: options.Html = None,
    markdown: options.Markdown = None,
    as_json: options.Json = False,
) -> None:
    from loadgen.cli.output import show
    from loadgen.report.calibration import profile_document
    from loadgen.report.progress import ProgressDisplay
    from loadgen.report.saving import destinations, save
    from loadgen.sim.calibration import calibrate as calibration

    flags = after_dashes(context)
    runs = arguments[: len(arguments) - len(flags)]
    paths = destinations([*runs, out], html=html, markdown=markdown)
    with ProgressDisplay() as progress:
        progress.stage("Fitting")
        profile = calibration.calibrate(runs, model, out=out, card=card, vllm_flags=flags, vllm_version=vllm_version)
    document = profile_document(profile, out)
    save(document, paths)
    show(profile, document, as_json=as_json, saved=paths.values())
