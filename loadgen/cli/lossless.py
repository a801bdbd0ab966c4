"""`loadgen lossless record` and `loadgen lossless compare`"""

from pathlib import Path
from typing import Annotated

import typer

from loadgen.cli import options
from loadgen.cli.options import connection
from loadgen.cli.workload_options import workload

lossless = typer.Typer(no_args_is_help=True, help="Check that speculation leaves the answers unchanged, under load.")


@lossless.command()
def record(
    url: options.Url,
    out: options.Out = None,
    as_json: options.Json = False,
    limit: Annotated[
        int | None, workload(metavar="PROMPTS", help="Fewer prompts, and less of all else.", show_default="400")
    ] = None,
    prompts: Annotated[
        Path | None, workload(metavar="FILE", help='Your own, as JSON lines with "prompt" and perhaps "answer".')
    ] = None,
    seed: Annotated[int, workload(metavar="N", help="Another seed gives other prompts of the same kinds.")] = 0,
    model: options.ServedModel = None,
    api_key_env: options.ApiKeyEnv = None,
    headers: options.Headers = None,
    ca_file: options.CaFile = None,
    proxy: options.Proxy = None,
    metrics_url: Annotated[str | None, connection(metavar="URL", help="vLLM's /metrics, if not at --url.")] = None,
    timeout: options.Timeout = 600.0,
) -> None:
    """Save one server's greedy answers, alone and under load, to a folder."""
    from loadgen.cli.output import show
    from loadgen.cli.parsing import parse_headers
    from loadgen.core.errors import Interrupted
    from loadgen.live.settings import Endpoint
    from loadgen.lossless.overview import overview
    from loadgen.lossless.record.record import record_lossless
    from loadgen.lossless.recording import read_recording
    from loadgen.report.lossless import print_recording
    from loadgen.report.progress import ProgressDisplay

    endpoint = Endpoint(
        url, model, api_key_env, parse_headers(headers), ca_file, proxy, metrics_url=metrics_url, timeout=timeout
    )
    try:
        with ProgressDisplay() as progress:
            recording = record_lossless(endpoint, out, limit=limit, seed=seed, prompts=prompts, observer=progress)
    except Interrupted as interruption:
        if interruption.folder:
            recording = overview(read_recording(interruption.folder))
            show(recording, print_recording, as_json=as_json)
        raise
    show(recording, print_recording, as_json=as_json)
    raise typer.Exit(recording.status != "finished" or not any(part.replies for part in recording.parts))


@lossless.command()
def compare(
    baseline: Annotated[Path, typer.Argument(metavar="BASELINE", help="The recording to trust: no speculation.")],
    candidate: Annotated[Path, typer.Argument(metavar="CANDIDATE", help="The recording to check.")],
    floor: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A second recording of the baseline, to measure its noise.")
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with status 1 when inconclusive, too.")] = False,
    as_json: options.Json = False,
) -> None:
    """Say whether two recordings hold the same answers. Exit with status 1 if they do not."""
    from loadgen.cli.output import show
    from loadgen.lossless.check.compare import compare_lossless
    from loadgen.report.lossless import print_comparison

    comparison = compare_lossless(baseline, candidate, floor)
    show(comparison, print_comparison, as_json=as_json)
    raise typer.Exit(comparison.verdict == "not_equivalent" or (strict and comparison.verdict == "inconclusive"))
