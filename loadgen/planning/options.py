"""The options of a plan: what it may vary, and the limits, the demand and the prices."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from loadgen.analysis.run.summary import Summary, p95_of
from loadgen.core.errors import InputError, require_range
from loadgen.core.routings import ROUTING_HELP, SimulatedRouting
from loadgen.core.settings import Settings, option, split_commas
from loadgen.core.vllm.draft_methods import METHOD_NAMES
from loadgen.planning.candidate import NO_SPECULATION
from loadgen.sim.acceptance.given import GivenAcceptance, Length, Shares, read_acceptance
from loadgen.sim.fleet.routing import MAX_REPLICAS, Deployment

MAX_AGENTS = 4096
MAX_USERS = 5000  # the whole fleet is simulated
MAX_FIGURE = 10**12
HOURS_A_MONTH = 730
USABLE_TTFT_S = 10.0  # of later steps at p95, where the user sets no limit

_SPECULATION = re.compile(rf"({'|'.join(METHOD_NAMES)})-([1-9][0-9]?)")


@dataclass(frozen=True, kw_only=True)
class Sweep(Settings):
    """What a plan varies."""

    agents: Sequence[int] = option(
        (), "N,N", "Agent counts.", shown_default="as many as pay within the limits", within=(1, MAX_AGENTS)
    )
    speculation: Sequence[str] = option(
        (), "S,S", "Methods and depths.", shown_default="none,mtp-1,mtp-3,ngram-3,suffix-4"
    )
    kv_dtypes: Sequence[str] = option((), "auto,fp8", "Values of --kv-cache-dtype.")
    tensor_parallel: Sequence[int] = option((), "1,2", "Values of --tensor-parallel-size.", within=(1, 1024))
    acceptance_length: Length = option(
        None,
        "TOKENS",
        "The mean acceptance length that vLLM logs, or its SpecDecoding lines, or the log's file.",
        shown_default="assumed from published figures",
    )
    acceptance: Shares = option((), "0.8,0.6", "For each MTP draft, the chance that it and all before it pass.")
    ngram_acceptance: Shares = option((), "0.2,0.1", "The same for n-gram and suffix.")
    map: bool = option(True, None, "Also try the advice with other KV sizes, and MTP at other contexts.")
    search: bool = option(True, None, "Search the vLLM flags that you left open, or simulate only what you name.")
    allow_lossy: bool = option(False, None, "Also advise flags that may change the answers, such as an fp8 KV cache.")
    host_memory: float | None = option(
        None, "GIB", "Also advise KV offload, into this much host memory for each server.", within=(1, 2**20)
    )
    replicas: int = option(1, "N", "Simulate this many servers, which share the agents.", within=(1, MAX_REPLICAS))
    routing: SimulatedRouting = option("sticky", "R", ROUTING_HELP)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "speculation", tuple(name.lower() for name in self.speculation))
        for name in self.speculation:
            if name != NO_SPECULATION and not _SPECULATION.fullmatch(name):
                raise InputError(
                    f"--speculation takes none, or a method and a depth like mtp-1 or ngram-3, not {name}. "
                    f"The methods are {', '.join(METHOD_NAMES)}."
                )
        if (self.allow_lossy or self.host_memory) and not self.search:
            raise InputError("--allow-lossy and --host-memory widen the search. Leave them out, or --no-search.")
        _ = self.given_acceptance, Deployment(self.replicas, self.routing)

    @cached_property
    def given_acceptance(self) -> tuple[GivenAcceptance | None, GivenAcceptance | None]:
        """The second is that of n-gram."""
        for_lookups = read_acceptance(self.ngram_acceptance, flag="--ngram-acceptance")
        return read_acceptance(self.acceptance, self.acceptance_length), for_lookups


def _card_prices(texts: list[str]) -> dict[str, float]:
    pairs = [text.rpartition("=") for text in texts]
    try:
        return {card.strip(): float(price) for card, _, price in pairs}
    except ValueError as error:
        given = ", ".join(texts)
        raise InputError(f"--card-price takes a card and a plain number, such as l4=0.80, not {given}.") from error


@dataclass(frozen=True, kw_only=True)
class Goals(Settings):
    """The limits, the demand and the prices."""

    max_ttft: float | None = option(
        None,
        "SECONDS",
        "A limit on the time to a first token, at p95.",
        shown_default="10 for later steps; with --users, 3",
        within=(0.001, MAX_FIGURE),
    )
    max_tpot: float | None = option(
        None, "SECONDS", "A limit on the time for each output token, at p95.", within=(0.0001, MAX_FIGURE)
    )
    max_task_time: float | None = option(
        None, "SECONDS", "A limit on a task's time, at p95.", within=(0.001, MAX_FIGURE)
    )
    users: int | None = option(None, "N", "Count the replicas that this many people need.", within=(1, MAX_USERS))
    think_time: float | None = option(
        None, "SECONDS", "A person's mean pause between two tasks.", shown_default="a log's own", within=(0, 86_400)
    )
    demand: float | None = option(
        None,
        "PER_HOUR",
        "Count the cards for so many tasks an hour.",
        shown_default="--rate",
        within=(0.001, MAX_FIGURE),
    )
    headroom: float = option(0.2, "SHARE", "The share of each card that the demand leaves spare.", within=(0, 0.9))
    busy_hours: float = option(
        HOURS_A_MONTH, "HOURS", "How many hours a month the demand lasts. Cards are paid for all.", within=(0.1, 744)
    )
    card_price: Mapping[str, float] = option(
        {}, "CARD=PRICE", "What an hour of one card costs. May be repeated.", read=_card_prices
    )
    kwh_price: float | None = option(None, "PRICE", "What a kWh costs, where you pay for it.", within=(0, MAX_FIGURE))
    api_price: Sequence[float] = option(
        (),
        "INPUT,CACHED,OUTPUT",
        "What an API charges for a million tokens, to set against the cards.",
        read=split_commas,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.think_time is not None and not self.users:
            raise InputError("--think-time is the pause of each of --users. Give --users too.")
        if self.users and self.demand:
            raise InputError("--users and --demand each say how much work there is. Give one of them.")
        for price in self.card_price.values():
            require_range("--card-price", price, 0, MAX_FIGURE)
        if self.api_price:
            object.__setattr__(self, "api_price", _api_prices(self.api_price))

    @property
    def has_limits(self) -> bool:
        return bool(self.max_task_time or self.max_ttft or self.max_tpot)

    @property
    def limits(self) -> dict[str, float]:
        """In seconds at p95, by a summary's key."""
        given = {"ttft_s": self.max_ttft, "tpot_s": self.max_tpot, "task_s": self.max_task_time}
        return {figure: limit for figure, limit in given.items() if limit} or {"later_ttft_s": USABLE_TTFT_S}

    def strain(self, summary: Summary) -> float:
        """The p95 times over their limits, at the worst."""
        return max((p95_of(summary, figure) or 0) / limit for figure, limit in self.limits.items())


def _api_prices(given: Sequence[object]) -> tuple[float, ...]:
    words = split_commas([str(each) for each in given])
    try:
        fresh, cached, output = map(float, words)
    except ValueError as error:
        raise InputError(
            "--api-price takes three plain numbers, for a million input, cached input and output tokens, such as "
            f"3,0.3,15, not {','.join(words)}."
        ) from error
    for price in (fresh, cached, output):
        require_range("--api-price", price, 0, MAX_FIGURE)
    return fresh, cached, output
