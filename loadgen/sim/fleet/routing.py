"""Which replica gets each request."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_args

from msgspec.structs import replace

from loadgen.core.errors import InputError, suggest, whole_number
from loadgen.core.records import Replica, RunInfo
from loadgen.core.routings import SimulatedRouting as SimulatedRouting
from loadgen.core.shape import Prompt

MAX_REPLICAS = 1024

# The defaults of vllm-router's cache_aware policy.
CACHE_THRESHOLD = 0.3
BALANCE_GAP = 64
BALANCE_RATIO = 1.5


@dataclass(frozen=True)
class Deployment:
    """--replicas and --routing."""

    replicas: int = 1
    routing: SimulatedRouting = "sticky"

    def __post_init__(self) -> None:
        object.__setattr__(self, "replicas", whole_number("--replicas", self.replicas, 1, MAX_REPLICAS))
        if self.routing not in (known := get_args(SimulatedRouting)):
            raise InputError(f"--routing {self.routing} is not known. {suggest(self.routing, known)}")

    def router(self) -> "Router":
        return _ROUTERS[self.routing](self.replicas)

    def describe(self, info: RunInfo, data_parallel: int) -> None:
        """Turn the one engine of `info.server` into all of them, as a live run on replicas records them."""
        if (count := self.replicas * data_parallel) == 1:
            return
        one = info.server
        info.replicas = [Replica(url=f"simulated-{number}", server=one) for number in range(count)]
        blocks, tokens = count * (one.blocks or 0), count * (one.kv_cache_tokens or 0)
        info.server = replace(one, blocks=blocks, kv_cache_tokens=tokens, engines=count)
        info.settings["routing"] = self.routing if self.replicas > 1 else "data-parallel"


ONE_SERVER = Deployment()


class Router:
    """Sticky, as in `loadgen run`: a task stays at its home."""

    def __init__(self, replicas: int) -> None:
        self.requests = [0] * replicas  # under way on each

    def choose(self, home: int, step: int, prompt: Prompt) -> int:
        return home


class _RoundRobin(Router):
    """As in `loadgen run`: each step goes to the replica after the last step's."""

    def choose(self, home: int, step: int, prompt: Prompt) -> int:
        return (home + step) % len(self.requests)


class _InTurn(Router):
    """As a balancer's round robin: all tasks share one turn, so a step meets its history again by chance."""

    _last = -1

    def choose(self, home: int, step: int, prompt: Prompt) -> int:
        self._last = (self._last + 1) % len(self.requests)
        return self._last


class _LeastLoaded(Router):
    """The fewest requests under way. Ties take turns, as they do in nginx and Envoy."""

    _last = -1

    def choose(self, home: int, step: int, prompt: Prompt) -> int:
        start, fewest = self._last + 1, min(self.requests)
        self._last = self.requests.index(fewest, start if fewest in self.requests[start:] else 0)
        return self._last


class _CacheAware(Router):
    """As vllm-router: it remembers where it sent each prompt, and never learns what a replica has evicted."""

    def __init__(self, replicas: int) -> None:
        super().__init__(replicas)
        self._sent: dict[int, dict[int, int]] = {}  # for a segment in its place: how far each replica's prompts went

    def choose(self, home: int, step: int, prompt: Prompt) -> int:
        places = list(_places(prompt))
        fewest, most = min(self.requests), max(self.requests)
        imbalanced = most - fewest > BALANCE_GAP and most > BALANCE_RATIO * fewest
        holders = [] if imbalanced else self._best_holders(places)
        replica = min(holders, key=self.requests.__getitem__) if holders else self.requests.index(fewest)
        for place, end in places:
            reach = self._sent.setdefault(place, {})
            reach[replica] = max(end, reach.get(replica, 0))
        return replica

    def _best_holders(self, places: list[tuple[int, int]]) -> list[int]:
        """The replicas that were sent the longest prefix of the prompt, if that is enough of it."""
        for place, end in reversed(places):
            if reach := self._sent.get(place):
                matched = min(end, max(reach.values()))
                enough = matched > CACHE_THRESHOLD * places[-1][1]
                return sorted(replica for replica, tokens in reach.items() if enough and tokens >= matched)
        return []


def _places(prompt: Prompt) -> Iterator[tuple[int, int]]:
    """For each segment, a name for it with all that comes before it, and the position of its end."""
    place = end = 0
    for name, tokens in prompt:
        place = hash((place, end, name))
        end += tokens
        yield place, end


_ROUTERS = {
    "sticky": Router,
    "round-robin": _RoundRobin,
    "in-turn": _InTurn,
    "least-loaded": _LeastLoaded,
    "cache-aware": _CacheAware,
}
