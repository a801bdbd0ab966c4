"""`loadgen capture`"""

from typing import Annotated

import typer

from loadgen.cli import options
from loadgen.cli.options import connection
from loadgen.cli.run import energy


def capture(
    url: options.Url,
    vllm_flags: Annotated[
        list[str] | None,
        typer.Argument(metavar="[-- VLLM_FLAGS...]", help="The flags that the server was started with, to record."),
    ] = None,
    port: Annotated[int, typer.Option(metavar="P", help="Where to listen, on 127.0.0.1. 0 picks a free one.")] = 8100,
    out: options.Out = None,
    as_json: options.Json = False,
    model: Annotated[
        str | None, connection(metavar="NAME", help="Record only the requests for this model.", show_default="all")
    ] = None,
    api_key_env: options.ApiKeyEnv = None,
    headers: options.Headers = None,
    ca_file: options.CaFile = None,
    metrics_url: Annotated[str | None, connection(metavar="URL", help="vLLM's /metrics, if not at --url.")] = None,
    block_size: Annotated[int | None, connection(metavar="N", help="The KV block size, without metrics.")] = None,
    gpu: Annotated[list[str] | None, energy(metavar="0,1", help="The server's cards: indices, UUIDs or all.")] = None,
    dcgm_url: Annotated[str | None, energy(metavar="URL", help="A DCGM exporter on the server's machine.")] = None,
    card: Annotated[str | None, energy(metavar="NAME", help="The card's name, to record without a meter.")] = None,
) -> None:
    """Record your own agent's traffic through a proxy, without its text, and say why the cache misses."""
    from loadgen.cli.output import show
    from loadgen.cli.parsing import parse_headers
    from loadgen.live.capture import capture as live
    from loadgen.live.settings import Endpoint, Metering
    from loadgen.report.capture import CaptureNotices, announce, print_capture

    endpoint = Endpoint(
        url,
        model=model,
        api_key_env=api_key_env,
        headers=parse_headers(headers),
        ca_file=ca_file,
        metrics_url=metrics_url,
        block_size=block_size,
    )
    result = live.capture(
        endpoint,
        port=port,
        out=out,
        metering=Metering(gpus=tuple(gpu or ()), dcgm_url=dcgm_url),
        card=card,
        vllm_flags=vllm_flags or (),
        on_ready=announce,
        observer=CaptureNotices(),
    )
    show(result, print_capture, as_json=as_json)
    raise typer.Exit(result.partial)
