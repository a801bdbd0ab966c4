"""`loadgen compare`"""

from pathlib import Path
from typing import Annotated

import typer

from loadgen.cli import options


def compare(
    baseline: Annotated[
        Path, typer.Argument(metavar="BASELINE", help="A run folder, or a folder that holds one for each launch.")
    ],
    candidate: Annotated[Path, typer.Argument(metavar="CANDIDATE", help="The same, with the setting to judge.")],
    control: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The baseline at the candidate's KV size, to say how much loss is memory."),
    ] = None,
    model: options.Model = None,
    card: options.Card = None,
    profile: options.Profile = None,
    as_json: options.Json = False,
) -> None:
    """Say whether a candidate finishes more tasks an hour than a baseline, and why.

    --model, --card and --profile serve only to simulate the draft acceptance at which the verdict would turn.
    """
    from loadgen.analysis.comparison.launches import ComparedArm, read_launches
    from loadgen.cli.output import show
    from loadgen.report.study.comparison import folder_labels, print_comparison
    from loadgen.study.compare import compare as compare_folders

    comparison = compare_folders(baseline, candidate, control, model=model, card=card, profile=profile)
    runs = [read_launches(folder) for folder in (baseline, candidate, control) if folder]
    labels = folder_labels(baseline, candidate)
    summaries = [ComparedArm("", launches).typical.summary for launches in runs]
    unsaid = [warning for warning in comparison.warnings if as_json or warning != comparison.why_no_interval]
    show(comparison, lambda result: print_comparison(result, labels, summaries), as_json=as_json, warnings=unsaid)
