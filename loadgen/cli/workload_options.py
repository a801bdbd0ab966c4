"""The options that say what the agents do."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

if TYPE_CHECKING:
    from loadgen.workload.load import Load

workload = partial(Option, rich_help_panel="Workload")

Tasks = Annotated[
    str,
    workload(
        metavar="SUITE",
        help="Task families, with commas: built-in names, .py files or folders of them. "
        "Or long tasks without text: coding, support.",
    ),
]
TraceFormat = Annotated[
    str | None, workload(metavar="NAME", help="Such as conversations or requests.", show_default="told by content")
]
Tokenizer = Annotated[
    str | None,
    workload(
        metavar="M", help="Count text by a tokenizer.json, its folder or a Hugging Face id.", show_default="an estimate"
    ),
]
Seed = Annotated[int, workload(metavar="N", help="Another seed gives other tasks of the same kinds.")]


def load(
    agents: Annotated[
        int | None, Option(metavar="N", help="How many agents work at once.", show_default="4; with --rate, as needed")
    ] = None,
    tasks: Tasks = "default",
    context: Annotated[
        int | None, workload(metavar="TOKENS", help="How long a `coding` task may grow.", show_default="100,000")
    ] = None,
    trace: Annotated[
        Path | None, workload(metavar="FILE", help="Replay your own traffic: a log, a folder of logs or a run.")
    ] = None,
    trace_format: TraceFormat = None,
    time_scale: Annotated[
        float, workload(metavar="FACTOR", help="Multiply a trace's waits and arrival times. 0 turns them off.")
    ] = 1.0,
    mend: Annotated[
        str | None,
        workload(
            metavar="CAUSE", help="Replay a trace as if these causes from `inspect` were mended, or `all` of them."
        ),
    ] = None,
    natural: Annotated[
        bool, workload("--natural", help="Let the model answer a trace at its own length, for real draft acceptance.")
    ] = False,
    tokenizer: Tokenizer = None,
    scripted: Annotated[
        bool,
        workload("--scripted", help="Send each task's reference conversation, so that all servers do the same work."),
    ] = False,
    plain: Annotated[bool, workload("--plain", help="The usual benchmark: short, unrelated prompts.")] = False,
    prompt_tokens: Annotated[int, workload(metavar="N", help="The length of each --plain prompt.")] = 64,
    output_tokens: Annotated[int, workload(metavar="N", help="The length of each --plain reply.")] = 200,
    rate: Annotated[
        float | None,
        workload(metavar="PER_HOUR", help="Tasks arrive at random (Poisson), however busy the server is."),
    ] = None,
    limit: Annotated[
        int | None, workload(metavar="TASKS", help="How many tasks.", show_default="enough for the agents")
    ] = None,
    duration: Annotated[
        float | None, workload(metavar="SECONDS", help="Start fresh tasks for this long, then let those under way end.")
    ] = None,
    tool_delay: Annotated[float, workload(metavar="SECONDS", help="Time added between a task's steps.")] = 0.0,
    max_steps: Annotated[int, workload(metavar="N", help="A graded task ends unsolved after this many steps.")] = 20,
    seed: Seed = 0,
) -> "Load":
    options = dict(locals())
    from loadgen.workload.load import Load

    return Load(**options)
