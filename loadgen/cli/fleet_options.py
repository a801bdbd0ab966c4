"""The options that put several simulated servers behind a router."""

from typing import Annotated, Literal

from typer import Option

Replicas = Annotated[
    int, Option(metavar="N", help="Simulate this many servers, which share the agents.", rich_help_panel="Replicas")
]
Routing = Annotated[
    Literal["sticky", "round-robin", "least-loaded", "cache-aware"],
    Option(help="How each request finds its replica. cache-aware is vllm-router's.", rich_help_panel="Replicas"),
]
