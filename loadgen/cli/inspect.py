"""`loadgen inspect`"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from loadgen.cli import options
from loadgen.cli.command import command, keywords
from loadgen.core.settings import whole_numbers
from loadgen.workload.load import Load


@command(first="--model --card --agents --tokenizer --limit --out --json")
def inspect(
    trace: Annotated[
        Path,
        Argument(
            metavar="FILE", help="A trace or a folder of them, a run, a task family, `default`, `coding` or `support`."
        ),
    ],
    vllm_flags: options.VllmFlags = None,
    model: options.Model = None,
    card: options.Card = None,
    profile: options.Profile = None,
    vllm_version: options.VllmVersion = None,
    agents: Annotated[str, Option(metavar="N,N", help="The numbers of agents to size the KV cache for.")] = (
        "1,2,4,8,16,32"
    ),
    block_size: Annotated[
        int | None,
        Option(
            metavar="N",
            help="The server's KV block size, for the best reuse.",
            show_default="a capture's own, or the release's, or 16",
        ),
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Save the shape as a new workload.jsonl, which holds no text.")
    ] = None,
    html: options.Html = None,
    markdown: options.Markdown = None,
    as_json: options.Json = False,
    reading: dict[str, Any] = keywords(Load, "Workload", only="limit tokenizer trace_format trace_model context"),
) -> None:
    """With --model and --card, it also simulates what each cure is worth."""
    from loadgen.cli.output import show
    from loadgen.report.inspection import inspection_document
    from loadgen.report.saving import destinations, save
    from loadgen.workload.traces.inspection import inspect_trace, recorded_server

    paths = destinations(filter(None, (trace, out)), html=html, markdown=markdown)
    setup = None
    if model or card or profile or vllm_flags:
        from loadgen.core.vllm.pasted import read_pasted
        from loadgen.planning.cures import add_cures
        from loadgen.sim.resolve import resolve_setup

        found_version = read_pasted(vllm_flags or ()).version or recorded_server(trace).vllm_version
        setup = resolve_setup(model, card, profile, vllm_flags or (), vllm_version=vllm_version or found_version)
        vllm_version = setup.release.asked_for
    found = inspect_trace(
        trace,
        agents=whole_numbers("--agents", [agents]),
        block_size=block_size,
        vllm_version=vllm_version,
        **reading,
        out=out,
    )
    if setup and found.misses:
        add_cures(found, Load(trace=trace, **reading), setup)
    document = inspection_document(found, trace.name)
    save(document, paths)
    show(found, document, as_json=as_json, saved=paths.values())
