"""`loadgen plan`"""

import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from loadgen import api
from loadgen.cli import options
from loadgen.cli.command import command, group, keywords
from loadgen.cli.output import show
from loadgen.core.errors import Interrupted
from loadgen.core.settings import split_commas
from loadgen.live.settings import Endpoint
from loadgen.planning.options import Goals, Sweep
from loadgen.planning.results import read_plan
from loadgen.report.files import PAGE
from loadgen.report.plan.document import plan_document
from loadgen.report.progress import ProgressDisplay
from loadgen.report.terminal import print_note, print_warnings
from loadgen.workload.load import Load


@command(first="--model --card --trace --tasks --agents --users --max-ttft --card-price --out --json")
def plan(
    vllm_flags: options.VllmFlags = None,
    model: options.Model = None,
    card: Annotated[
        list[str] | None,
        Option(metavar="C", help="A preset such as rtx-4090, or a YAML file. Repeat it for each card."),
    ] = None,
    profile: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="A card's measured costs, from `loadgen calibrate`. May be repeated."),
    ] = None,
    vllm_version: options.VllmVersion = None,
    url: Annotated[
        str | None, Option("--url", metavar="URL", help="Measure this running server, in place of a simulation.")
    ] = None,
    reach: dict[str, Any] = keywords(Endpoint, "Connection", only="api_key_env headers ca_file"),
    workers: Annotated[
        int | None, Option(metavar="N", help="How many simulations run at once.", show_default="one a core")
    ] = None,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Run the simulations on this Ray cluster.")] = None,
    out: options.Out = None,
    as_json: options.Json = False,
    sweep: Sweep = group(Sweep, "Sweep"),
    goals: Goals = group(Goals, "Limits, demand and prices"),
    like: options.Like = None,
    load: Load = group(
        Load, "Workload", without="agents users think_time natural plain prompt_tokens output_tokens duration max_steps"
    ),
    solve_rate: options.SolveRate = None,
) -> None:
    try:
        with ProgressDisplay() as progress:
            result = api.plan(
                model,
                load,
                cards=[name for text in card or () for name in ([text] if Path(text).suffix else split_commas([text]))],
                profiles=profile or (),
                like=like,
                url=url and Endpoint(url, **reach),
                vllm_flags=vllm_flags or (),
                vllm_version=vllm_version,
                sweep=sweep,
                goals=goals,
                solve_rate=solve_rate,
                workers=workers,
                ray=ray,
                out=out,
                progress=progress.advance,
            )
    except Interrupted as interruption:
        if interruption.folder:
            kept = read_plan(interruption.folder)
            show(kept, plan_document(kept), as_json=as_json)
            folder = shlex.quote(str(interruption.folder))
            cure = "" if url else f" Add --out {folder} to the same command to go on."
            print_warnings([f"Interrupted. The rows so far are kept in {folder}.{cure}"])
        raise
    show(result, plan_document(result), as_json=as_json)
    print_note(f"The page, with Markdown, JSON and CSV beside it: {Path(result.folder, PAGE)}", stderr=as_json)
