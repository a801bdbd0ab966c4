"""`loadgen lossless record` and `loadgen lossless compare`"""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from loadgen.cli import options
from loadgen.cli.command import command, hide_switch_types, keywords
from loadgen.cli.options import connection, workload
from loadgen.core.errors import Interrupted
from loadgen.live.settings import Endpoint


@command(first="--url --out --limit --prompts --json")
def record(
    url: options.Url,
    out: options.Out = None,
    as_json: options.Json = False,
    html: options.Html = None,
    markdown: options.Markdown = None,
    limit: Annotated[
        int | None, workload(metavar="PROMPTS", help="Fewer prompts, and less of all else.", show_default="400")
    ] = None,
    prompts: Annotated[
        Path | None, workload(metavar="FILE", help='Your own, as JSON lines with "prompt" and perhaps "answer".')
    ] = None,
    seed: Annotated[int, workload(metavar="N", help="Another seed gives other prompts of the same kinds.")] = 0,
    reach: dict[str, Any] = keywords(Endpoint, "Connection", without="block_size timeout stall_timeout"),
    timeout: Annotated[float, connection(metavar="SECONDS", help="The longest that one request may take.")] = 600.0,
) -> None:
    """Save one server's greedy answers, alone and under load, to a folder."""
    from loadgen.cli.output import show
    from loadgen.lossless.record import record_lossless
    from loadgen.lossless.recording import read_recording
    from loadgen.lossless.results import overview
    from loadgen.report.lossless import recording_document
    from loadgen.report.progress import ProgressDisplay
    from loadgen.report.saving import destinations, save

    paths = destinations(filter(None, (out, prompts)), html=html, markdown=markdown)
    endpoint = Endpoint(url, timeout=timeout, **reach)
    try:
        with ProgressDisplay() as progress:
            recording = record_lossless(endpoint, out, limit=limit, seed=seed, prompts=prompts, observer=progress)
    except Interrupted as interruption:
        if interruption.folder:
            recording = overview(read_recording(interruption.folder))
            show(recording, recording_document(recording), as_json=as_json)
        raise
    document = recording_document(recording)
    save(document, paths)
    show(recording, document, as_json=as_json, saved=paths.values())
    raise typer.Exit(recording.status != "finished" or not any(part.replies for part in recording.parts))


@command()
def compare(
    baseline: Annotated[Path, typer.Argument(metavar="BASELINE", help="The recording to trust: no speculation.")],
    candidate: Annotated[Path, typer.Argument(metavar="CANDIDATE", help="The recording to check.")],
    floor: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A second recording of the baseline, to measure its noise.")
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with status 1 when inconclusive, too.")] = False,
    html: options.Html = None,
    markdown: options.Markdown = None,
    as_json: options.Json = False,
) -> None:
    """Say whether two recordings hold the same answers. Exit with status 1 if they do not."""
    from loadgen.cli.output import show
    from loadgen.lossless.compare import compare_lossless
    from loadgen.report.lossless import answers_document
    from loadgen.report.saving import destinations, save

    paths = destinations(filter(None, (baseline, candidate, floor)), html=html, markdown=markdown)
    comparison = compare_lossless(baseline, candidate, floor)
    document = answers_document(comparison)
    save(document, paths)
    show(comparison, document, as_json=as_json, saved=paths.values())
    raise typer.Exit(comparison.verdict == "not_equivalent" or (strict and comparison.verdict == "inconclusive"))


lossless = TyperGroup(name="lossless", commands=[record, compare], no_args_is_help=True)
hide_switch_types(lossless)
