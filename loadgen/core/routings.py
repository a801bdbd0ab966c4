"""The balancers that can be simulated, by what each does."""

from typing import Literal

SimulatedRouting = Literal["sticky", "round-robin", "in-turn", "least-loaded", "cache-aware"]

ROUTINGS = {  # each to follow "a balancer that"
    "sticky": "keeps each conversation on one replica",
    "round-robin": "moves each conversation to the next replica at each step, as a client that cycles its URLs does",
    "in-turn": "deals out all requests in one rotation, as nginx and Envoy do by default",
    "least-loaded": "sends each request to the replica with the fewest",
    "cache-aware": "follows the longest prefix that it has sent before, as vllm-router does",
}
ROUTING_HELP = "What your balancer does. " + " ".join(f"{name}: it {deed}." for name, deed in ROUTINGS.items())
