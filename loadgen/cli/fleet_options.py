"""The options that put several simulated servers behind a router."""

from typing import Annotated, Literal

from typer import Option

Replicas = Annotated[
    int | None,
    Option(
        metavar="N",
        help="Simulate this many servers, which share the agents.",
        show_default="1",
        rich_help_panel="Replicas",
    ),
]
Routing = Annotated[
    Literal["sticky", "round-robin", "in-turn", "least-loaded", "cache-aware"] | None,
    Option(
        help="How each request finds its replica. in-turn is a balancer's round robin; cache-aware is vllm-router's.",
        show_default="sticky",
        rich_help_panel="Replicas",
    ),
]
