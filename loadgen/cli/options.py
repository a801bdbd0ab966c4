"""The flags that several commands share, and that are no field of a settings class."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from loadgen.core.routings import ROUTING_HELP, SimulatedRouting

workload = partial(Option, rich_help_panel="Workload")
connection = partial(Option, rich_help_panel="Connection")
dashboards = partial(Option, rich_help_panel="Dashboards")

Json = Annotated[bool, Option("--json", help="Print one JSON object, and nothing else, on standard output.")]
Out = Annotated[Path | None, Option(metavar="DIR", help="A new folder for the results.", show_default="under runs/")]
Html = Annotated[Path | None, Option(metavar="FILE", help="Save a page that needs no other file.")]
Markdown = Annotated[Path | None, Option(metavar="FILE", help="Save the verdict and tables as Markdown.")]
Require = Annotated[
    list[str] | None,
    Option(
        metavar="RULE",
        help="Exit with 1 unless a figure of the summary meets this, such as 'cached_fraction>=0.7' or, against a "
        "baseline, 'later_ttft_s.p95<=1.1x'. May be repeated.",
    ),
]
VllmFlags = Annotated[
    list[str] | None, Argument(metavar="[-- VLLM_FLAGS...]", help="The server's flags, as `vllm serve` spells them.")
]

MetricsPort = Annotated[
    int | None, dashboards(metavar="P", help="Serve loadgen's own Prometheus metrics. grafana/ expects 9464.")
]
MetricsHost = Annotated[
    str | None,
    dashboards(metavar="ADDRESS", help="Where to serve them. They ask for no key.", show_default="127.0.0.1"),
]

Url = Annotated[str, Option("--url", metavar="URL", help="The server, such as http://localhost:8000.")]
RecordedFlags = Annotated[
    list[str] | None,
    Argument(metavar="[-- VLLM_FLAGS...]", help="The flags that the server was started with, to record."),
]
RecordedCard = Annotated[
    str | None, Option(metavar="NAME", help="The card's name, to record without a meter.", rich_help_panel="Energy")
]

Model = Annotated[
    str | None,
    Option(metavar="M", help="A preset such as qwen3.5-27b-int4, a config.json, its folder or a Hugging Face id."),
]
Card = Annotated[str | None, Option(metavar="C", help="A preset such as rtx-4090 or h100-sxm, or a YAML file.")]
Profile = Annotated[Path | None, Option(metavar="FILE", help="A card's measured costs, from `loadgen calibrate`.")]
VllmVersion = Annotated[
    str | None,
    Option(
        metavar="0.36",
        help="The release of vLLM whose rules and defaults to follow.",
        show_default="that of a run, a log or an image, else the installed one, else the newest",
    ),
]
AcceptanceLength = Annotated[
    str | None,
    Option(
        metavar="TOKENS",
        help="The mean acceptance length that vLLM logs, or its SpecDecoding lines, or the log's file.",
        show_default="assumed from published figures",
    ),
]
Acceptance = Annotated[
    str | None, Option(metavar="0.8,0.6", help="For each draft token, the chance that it and all before it pass.")
]
Like = Annotated[
    Path | None, workload(metavar="RUN", help="Take a run's tasks and settings. Flags after `--` override its own.")
]
SolveRate = Annotated[
    float | None, workload(metavar="SHARE", help="Assume that this share of the completed tasks is solved.")
]
Replicas = Annotated[
    int | None,
    Option(metavar="N", help="Simulate this many servers, which share the agents.", show_default="1"),
]
Routing = Annotated[
    SimulatedRouting | None,
    Option(
        help=ROUTING_HELP,
        show_default="sticky",
    ),
]
