"""`loadgen serve`"""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from loadgen.cli import options
from loadgen.cli.command import command, keywords
from loadgen.workload.load import Load

if TYPE_CHECKING:
    from loadgen.core.records import RunInfo


@command(first="--model --card --port --speed --vllm-version --acceptance-length")
def serve(
    vllm_flags: options.VllmFlags = None,
    model: options.Model = None,
    card: options.Card = None,
    profile: options.Profile = None,
    vllm_version: options.VllmVersion = None,
    acceptance_length: options.AcceptanceLength = None,
    acceptance: options.Acceptance = None,
    port: Annotated[int, typer.Option(metavar="P", help="0 picks a free one.")] = 8000,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Where to listen. The server asks for no key.")
    ] = "127.0.0.1",
    speed: Annotated[float, typer.Option(metavar="X", help="Run X times as fast as the real server would.")] = 1.0,
    suite: dict[str, Any] = keywords(Load, "Workload", only="tasks seed context"),
) -> None:
    from loadgen.report.terminal import print_warnings
    from loadgen.sim.stand_in.serve import serve as run_server

    run_server(
        model,
        card=card,
        profile=profile,
        vllm_flags=vllm_flags or (),
        vllm_version=vllm_version,
        acceptance=acceptance or (),
        acceptance_length=acceptance_length,
        host=host,
        port=port,
        speed=speed,
        **suite,
        on_ready=_announce,
        on_warning=lambda warning: print_warnings([warning]),
    )


def _announce(url: str, info: "RunInfo") -> None:

    from loadgen.report.terminal import print_warnings, printable

    print_warnings(info.warnings)
    server = info.server
    what = f"{server.model} on {info.card} and vLLM {server.vllm_version}"
    print(printable(f"Simulating {what}, with {server.kv_cache_tokens:,} tokens of KV cache. Ctrl-C stops it."))
    print(f"Try: loadgen run --url {url}", flush=True)
