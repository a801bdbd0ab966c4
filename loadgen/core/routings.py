"""The balancers that can be simulated, by what each does, and the replica on which a task begins."""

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


class Homes:
    """The replica on which each agent's task began."""

    def __init__(self, replicas: int) -> None:
        self._home_of: dict[int, int] = {}
        self._tasks_on = [0] * replicas
        self._longest_unchosen = list(range(replicas))

    def leave(self, agent: int) -> int | None:
        if (home := self._home_of.pop(agent, None)) is not None:
            self._tasks_on[home] -= 1
        return home

    def choose(self, agent: int, home: int | None = None) -> int:
        """The least busy, or the `home` of the conversation that it continues.

        Not by the task's number: families take turns too, so each would always meet the same.
        """
        if home is None:
            home = min(self._longest_unchosen, key=self._tasks_on.__getitem__)
            self._longest_unchosen.remove(home)
            self._longest_unchosen.append(home)
        self._home_of[agent] = home
        self._tasks_on[home] += 1
        return home
