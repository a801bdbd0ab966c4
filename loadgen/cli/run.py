"""`loadgen run`"""

from pathlib import Path
from typing import Annotated, Any

import typer

from loadgen.cli import options
from loadgen.cli.command import command, group, keywords
from loadgen.cli.options import connection, workload
from loadgen.core.errors import InputError, Interrupted
from loadgen.live.settings import Endpoint, Fleet, Metering, Sampling
from loadgen.workload.load import Load


@command(first="--url --agents --trace --tasks --duration --limit --scripted --thinking --out --json")
def run(
    urls: Annotated[
        list[str],
        typer.Option("--url", metavar="URL", help="The server, such as http://localhost:8000. Repeat it for replicas."),
    ],
    vllm_flags: options.RecordedFlags = None,
    out: options.Out = None,
    as_json: options.Json = False,
    require: options.Require = None,
    load: Load = group(Load, "Workload"),
    probe: Annotated[bool, workload("--probe", help="A minute of short runs, for `loadgen calibrate`.")] = False,
    warm_up: Annotated[bool, workload(help="Send a few untimed requests first.")] = True,
    sampling: Sampling = group(Sampling, "Requests"),
    reach: dict[str, Any] = keywords(Endpoint, "Connection", without="metrics_url"),
    metrics_url: Annotated[
        list[str] | None, connection(metavar="URL", help="vLLM's /metrics, if not at --url. One for each replica.")
    ] = None,
    metering: Metering = group(Metering, "Energy"),
    card: options.RecordedCard = None,
    fleet: dict[str, Any] = keywords(Fleet, "Workers and replicas"),
    metrics_port: options.MetricsPort = None,
    metrics_host: options.MetricsHost = None,
) -> None:
    from loadgen.analysis.run.summarize import read_summary
    from loadgen.analysis.run.summary import Summary
    from loadgen.cli.output import show
    from loadgen.core.warnings import Kind, of_kind
    from loadgen.live import run as live
    from loadgen.live.probe import run_probe
    from loadgen.live.telemetry.exporter import Exporter
    from loadgen.report.progress import ProgressDisplay
    from loadgen.report.run import probe_document, run_document

    if metrics_url and len(metrics_url) not in (1, len(urls)):
        raise InputError("Give one --metrics-url for each --url, in the same order, or one that covers them all.")
    endpoints = [
        Endpoint(url, metrics_url=metrics_url[replica % len(metrics_url)] if metrics_url else None, **reach)
        for replica, url in enumerate(urls)
    ]
    if probe and load != Load(seed=load.seed):
        raise InputError("--probe chooses its own loads. Leave out --agents and the other workload flags.")
    if probe and require:
        raise InputError("--probe makes several runs, and --require judges one. Leave one of them out.")
    if probe and len(urls) > 1:
        raise InputError("--probe measures one server's costs. Give one --url.")

    def measure(load: Load, folder: Path | None) -> Summary:
        with ProgressDisplay() as progress:
            return live.run(
                endpoints,
                load,
                sampling=sampling,
                metering=metering,
                out=folder,
                warm_up=warm_up,
                require=require,
                card=card,
                vllm_flags=vllm_flags or (),
                observer=exporter.observer(folder.name if folder else "run", progress),
                **fleet,
            )

    with Exporter(metrics_port, metrics_host) as exporter:
        if probe:
            probed = run_probe(measure, out, load.seed)
            show(probed, probe_document(probed), as_json=as_json)
            raise typer.Exit(any(summary.partial or not summary.tasks for summary in probed.runs.values()))
        try:
            summary = measure(load, out)
        except Interrupted as interruption:
            if interruption.folder:
                summary = read_summary(interruption.folder)
                show(summary, run_document(summary), as_json=as_json)
            raise
        show(summary, run_document(summary), as_json=as_json)
        failed = summary.partial or not summary.tasks or bool(of_kind(summary.warnings, Kind.WRONG_PARSER))
        raise typer.Exit(failed or not all(each.passed for each in summary.requirements))
