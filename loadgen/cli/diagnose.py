"""`loadgen diagnose`"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from loadgen.cli import options
from loadgen.cli.command import command, keywords
from loadgen.cli.double_dash import after_dashes
from loadgen.live.settings import Endpoint


@command(first="--url --duration --prometheus --since --match --model --card --max-ttft --out --json")
def diagnose(
    context: typer.Context,
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[PAGE...] [-- VLLM_FLAGS...]",
            help="Saved /metrics pages, or folders of them; then any of the server's flags that you know.",
        ),
    ] = None,
    urls: Annotated[
        list[str] | None, Option("--url", metavar="URL", help="Watch this server's /metrics. Repeat it for replicas.")
    ] = None,
    duration: Annotated[
        float | None, Option(metavar="SECONDS", help="How long to watch.", show_default="40; 5 if it is idle")
    ] = None,
    prometheus: Annotated[str | None, Option(metavar="URL", help="Ask this Prometheus for the metrics.")] = None,
    since: Annotated[
        str | None, Option(metavar="24h", help="How far back to ask. The busiest hour decides.", show_default="24h")
    ] = None,
    match: Annotated[
        str | None, Option(metavar="LABELS", help="""Only these series, such as 'namespace="prod"'.""")
    ] = None,
    model: options.Model = None,
    card: options.Card = None,
    profile: options.Profile = None,
    vllm_version: options.VllmVersion = None,
    max_ttft: Annotated[
        float | None,
        Option(metavar="SECONDS", help="The limit on a first token at p95, for the room left.", show_default="10"),
    ] = None,
    out: options.Out = None,
    as_json: options.Json = False,
    reach: dict[str, Any] = keywords(Endpoint, "Connection", only="api_key_env headers ca_file proxy"),
) -> None:
    """It sends only GET requests, and none that runs the model. With --model and --card, it prices each cure."""
    from loadgen import api
    from loadgen.cli.output import show
    from loadgen.report.diagnosis import diagnosis_document, has_nothing_to_show
    from loadgen.report.files import PAGE
    from loadgen.report.progress import ProgressDisplay
    from loadgen.report.terminal import print_note

    flags, words = after_dashes(context), arguments or []
    with ProgressDisplay() as progress:
        reading = "Watching the metrics" if urls else "Reading the metrics"
        progress.stage(f"{reading}, and then simulating the cures" if card or profile else reading)
        diagnosis = api.diagnose(
            [Path(word) for word in words[: len(words) - len(flags)]],
            url=[Endpoint(url, **reach) for url in urls or ()],
            duration=duration,
            prometheus=Endpoint(prometheus, **reach) if prometheus else None,
            since=since,
            match=match,
            model=model,
            card=card,
            profile=profile,
            vllm_flags=flags,
            vllm_version=vllm_version,
            max_ttft=max_ttft,
            out=out,
        )
    document = diagnosis_document(diagnosis)
    if has_nothing_to_show(diagnosis):
        show(diagnosis, replace(document, subtitle=""), as_json=as_json)
    else:
        show(diagnosis, document, as_json=as_json)
        print_note(f"The page, with Markdown, JSON and CSV beside it: {Path(diagnosis.folder, PAGE)}", stderr=as_json)
