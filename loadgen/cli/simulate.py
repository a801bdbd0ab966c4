"""`loadgen simulate`"""

from typing import Annotated

import typer

from loadgen.cli import options
from loadgen.cli.command import command, group
from loadgen.workload.load import Load


@command(first="--model --card --agents --trace --tasks --like --vllm-version --acceptance-length --out --json")
def simulate(
    vllm_flags: options.VllmFlags = None,
    model: options.Model = None,
    card: options.Card = None,
    profile: options.Profile = None,
    vllm_version: options.VllmVersion = None,
    replicas: options.Replicas = None,
    routing: options.Routing = None,
    acceptance_length: options.AcceptanceLength = None,
    acceptance: options.Acceptance = None,
    seeds: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="Simulate N times, keep the most typical run and give the spread.",
            show_default="1; 7 with a profile, if the cache thrashes",
        ),
    ] = None,
    out: options.Out = None,
    as_json: options.Json = False,
    like: options.Like = None,
    load: Load = group(Load, "Workload", without="natural max_steps"),
    solve_rate: options.SolveRate = None,
) -> None:
    from loadgen.cli.output import show
    from loadgen.report.run import run_document
    from loadgen.sim import simulate as simulator

    summary = simulator.simulate(
        model,
        load,
        card=card,
        profile=profile,
        like=like,
        vllm_flags=vllm_flags or (),
        vllm_version=vllm_version,
        replicas=replicas,
        routing=routing,
        acceptance=acceptance or (),
        acceptance_length=acceptance_length,
        solve_rate=solve_rate,
        seeds=seeds,
        out=out,
    )
    show(summary, run_document(summary), as_json=as_json)
    raise typer.Exit(not summary.tasks)
