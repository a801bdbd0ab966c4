"""What the user asks of a plan: limits, a demand or a number of people, and prices."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from loadgen.analysis.run.summary import Summary
from loadgen.core.errors import InputError, require_range

MAX_FIGURE = 10**12
MAX_USERS = 5000  # the whole fleet is simulated
MAX_THINK_S = 86_400


@dataclass(frozen=True, kw_only=True)
class Goals:
    """Each field is the command-line flag of the same name."""

    max_task_time: float | None = None  # seconds, at p95
    max_ttft: float | None = None
    max_tpot: float | None = None
    demand: float | None = None  # tasks an hour
    users: int | None = None
    think_time: float | None = None  # seconds between a person's tasks, on average
    headroom: float = 0.2  # the share of each card that the demand leaves unused
    card_price: Mapping[str, float] = field(default_factory=dict)  # of an hour, by card
    kwh_price: float | None = None

    def __post_init__(self) -> None:
        require_range("--max-task-time", self.max_task_time, 0.001)
        require_range("--max-ttft", self.max_ttft, 0.001)
        require_range("--max-tpot", self.max_tpot, 0.0001)
        require_range("--users", self.users, 1, MAX_USERS)
        require_range("--think-time", self.think_time, 0, MAX_THINK_S)
        if self.think_time is not None and not self.users:
            raise InputError("--think-time is the pause of each of --users. Give --users too.")
        if self.users and self.demand:
            raise InputError("--users and --demand each say how much work there is. Give one of them.")
        require_range("--demand", self.demand, 0.001, MAX_FIGURE)
        require_range("--headroom", self.headroom, 0, 0.9)
        require_range("--kwh-price", self.kwh_price, 0, MAX_FIGURE)
        for price in self.card_price.values():
            require_range("--card-price", price, 0, MAX_FIGURE)

    @property
    def has_limits(self) -> bool:
        return bool(self.max_task_time or self.max_ttft or self.max_tpot)

    def strain(self, summary: Summary) -> float | None:
        """The p95 times over their limits, at the worst. None without limits."""
        pairs = ((summary.task_s, self.max_task_time), (summary.ttft_s, self.max_ttft), (summary.tpot_s, self.max_tpot))
        return max((times.p95 / limit if times else 0 for times, limit in pairs if limit), default=None)
