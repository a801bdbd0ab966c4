"""`loadgen compare`"""

from pathlib import Path
from typing import Annotated

import typer

from loadgen.cli import options
from loadgen.cli.command import command


@command(first="--max-loss --require --control --html --markdown --json")
def compare(
    baseline: Annotated[
        Path, typer.Argument(metavar="BASELINE", help="A run folder, or a folder that holds one for each launch.")
    ],
    candidate: Annotated[Path, typer.Argument(metavar="CANDIDATE", help="The same, with the setting to judge.")],
    control: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The baseline at the candidate's KV size, to say how much loss is memory."),
    ] = None,
    max_loss: Annotated[
        float | None,
        typer.Option(metavar="SHARE", help="Exit with 1 if the candidate is slower by more than this: 0.05 is 5%."),
    ] = None,
    require: options.Require = None,
    compare_loads: Annotated[
        bool, typer.Option("--compare-loads", help="Give a verdict though the agents or the tasks differ.")
    ] = False,
    html: options.Html = None,
    markdown: options.Markdown = None,
    model: options.Model = None,
    card: options.Card = None,
    profile: options.Profile = None,
    as_json: options.Json = False,
) -> None:
    """--model, --card and --profile serve only to simulate the acceptance at which speculation would break even."""
    from loadgen.cli.output import show
    from loadgen.report.files import save_comparison
    from loadgen.report.study import comparison_document
    from loadgen.study.compare import compare_as_study

    study = compare_as_study(
        baseline,
        candidate,
        control,
        max_loss=max_loss,
        require=require,
        compare_loads=compare_loads,
        model=model,
        card=card,
        profile=profile,
    )
    save_comparison(study, html, markdown)
    comparison = study.comparisons["candidate"]
    show(comparison, comparison_document(study), as_json=as_json, saved=(html, markdown))
    raise typer.Exit(not study.passed_gates)
