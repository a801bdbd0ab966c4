"""`loadgen plan`"""

import shlex
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from loadgen import api
from loadgen.cli import options
from loadgen.cli.command import command, group, keywords
from loadgen.cli.output import show
from loadgen.core.errors import InputError, Interrupted
from loadgen.core.settings import split_commas, whole_numbers
from loadgen.live.settings import Endpoint
from loadgen.planning.goals import Goals
from loadgen.planning.results import read_plan
from loadgen.planning.sweep import Sweep
from loadgen.report.files import PAGE
from loadgen.report.plan.terminal import PlanProgress, print_plan
from loadgen.report.terminal import print_note, print_warnings
from loadgen.workload.load import Load

_sweep = partial(Option, rich_help_panel="Sweep")
_goal = partial(Option, rich_help_panel="Limits, demand and prices")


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
    agents: Annotated[
        list[str] | None, _sweep(metavar="N,N", help="Agent counts.", show_default="1 to 32, and on while that pays")
    ] = None,
    speculation: Annotated[
        list[str] | None,
        _sweep(metavar="S,S", help="Methods and depths.", show_default="none,mtp-1,mtp-3,ngram-3,suffix-4"),
    ] = None,
    kv_dtypes: Annotated[list[str] | None, _sweep(metavar="auto,fp8", help="Values of --kv-cache-dtype.")] = None,
    tensor_parallel: Annotated[
        list[str] | None, _sweep(metavar="1,2", help="Values of --tensor-parallel-size.")
    ] = None,
    acceptance_length: options.AcceptanceLength = None,
    acceptance: Annotated[
        str | None, _sweep(metavar="0.8,0.6", help="For each MTP draft, the chance that it and all before it pass.")
    ] = None,
    ngram_acceptance: Annotated[str | None, _sweep(metavar="0.2,0.1", help="The same for n-gram and suffix.")] = None,
    draw_map: Annotated[
        bool,
        _sweep("--map/--no-map", help="Also try MTP with other memory and contexts, which takes half of the time."),
    ] = True,
    search: Annotated[
        bool, _sweep(help="Search the vLLM flags that you left open, or simulate only the settings that you name.")
    ] = True,
    allow_lossy: Annotated[
        bool, _sweep("--allow-lossy", help="Also search flags that may change the answers, such as an fp8 KV cache.")
    ] = False,
    host_memory: Annotated[
        float | None, _sweep(metavar="GIB", help="Also try KV offload, into this much host memory for each server.")
    ] = None,
    replicas: options.Replicas = None,
    routing: options.Routing = None,
    max_task_time: Annotated[float | None, _goal(metavar="SECONDS", help="A limit on a task's time, at p95.")] = None,
    max_ttft: Annotated[
        float | None, _goal(metavar="SECONDS", help="A limit on the time to a first token, at p95.")
    ] = None,
    max_tpot: Annotated[
        float | None, _goal(metavar="SECONDS", help="A limit on the time for each output token, at p95.")
    ] = None,
    users: Annotated[int | None, _goal(metavar="N", help="Count the replicas that this many people need.")] = None,
    think_time: Annotated[
        float | None,
        _goal(metavar="SECONDS", help="A person's mean pause between two tasks.", show_default="a log's own"),
    ] = None,
    demand: Annotated[
        float | None,
        _goal(metavar="PER_HOUR", help="Count the cards for so many tasks an hour.", show_default="--rate"),
    ] = None,
    headroom: Annotated[
        float, _goal(metavar="SHARE", help="The share of each card that the demand leaves spare.")
    ] = 0.2,
    card_price: Annotated[
        list[str] | None, _goal(metavar="CARD=PRICE", help="What an hour of one card costs. May be repeated.")
    ] = None,
    kwh_price: Annotated[float | None, _goal(metavar="PRICE", help="What a kWh costs, where you pay for it.")] = None,
    like: options.Like = None,
    load: Load = group(
        Load, "Workload", without="agents users think_time natural plain prompt_tokens output_tokens duration max_steps"
    ),
    solve_rate: options.SolveRate = None,
) -> None:
    sweep = Sweep(
        agents=whole_numbers("--agents", agents),
        speculation=[name.lower() for name in split_commas(speculation)],
        kv_dtypes=split_commas(kv_dtypes),
        tensor_parallel=whole_numbers("--tensor-parallel", tensor_parallel),
        acceptance=acceptance or (),
        acceptance_length=acceptance_length,
        ngram_acceptance=ngram_acceptance or (),
        map=draw_map,
        search=search,
        allow_lossy=allow_lossy,
        host_memory=host_memory,
        replicas=1 if replicas is None else replicas,
        routing=routing or "sticky",
    )
    goals = Goals(
        max_task_time=max_task_time,
        max_ttft=max_ttft,
        max_tpot=max_tpot,
        users=users,
        think_time=think_time,
        demand=demand,
        headroom=headroom,
        card_price=dict(map(_price, card_price or ())),
        kwh_price=kwh_price,
    )
    try:
        with PlanProgress() as progress:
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
            show(read_plan(interruption.folder), lambda _: None, as_json=as_json)
            folder = shlex.quote(str(interruption.folder))
            cure = "" if url else f" Add --out {folder} to the same command to go on."
            print_warnings([f"Interrupted. The rows so far are kept in {folder}.{cure}"])
        raise
    show(result, print_plan, as_json=as_json)
    print_note(f"The page, with JSON and CSV beside it: {Path(result.folder, PAGE)}", stderr=as_json)


def _price(text: str) -> tuple[str, float]:
    card, _, price = text.rpartition("=")
    try:
        return card.strip(), float(price)
    except ValueError as error:
        raise InputError(f"--card-price takes a card and a plain number, such as l4=0.80, not {text}.") from error
