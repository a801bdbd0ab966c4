"""`loadgen capture`"""

from typing import Annotated, Any

import typer

from loadgen.cli import options
from loadgen.cli.command import command, group, keywords
from loadgen.cli.options import connection
from loadgen.live.settings import Endpoint, Metering


@command(first="--url --port --model --out --json")
def capture(
    url: options.Url,
    vllm_flags: options.RecordedFlags = None,
    port: Annotated[int, typer.Option(metavar="P", help="Where to listen, on 127.0.0.1. 0 picks a free one.")] = 8100,
    out: options.Out = None,
    as_json: options.Json = False,
    model: Annotated[
        str | None, connection(metavar="NAME", help="Record only the requests for this model.", show_default="all")
    ] = None,
    reach: dict[str, Any] = keywords(Endpoint, "Connection", only="api_key_env headers ca_file metrics_url block_size"),
    metering: Metering = group(Metering, "Energy"),
    card: options.RecordedCard = None,
) -> None:
    from loadgen.cli.output import show
    from loadgen.live.capture import capture as live
    from loadgen.report.capture import CaptureNotices, announce, capture_document

    result = live.capture(
        Endpoint(url, model, **reach),
        port=port,
        out=out,
        metering=metering,
        card=card,
        vllm_flags=vllm_flags or (),
        on_ready=announce,
        observer=CaptureNotices(),
    )
    show(result, capture_document(result), as_json=as_json)
    raise typer.Exit(result.partial)
