"""How a candidate differs from its baseline. The fields are the JSON keys."""

from typing import Literal

from loadgen.core.records import Source
from loadgen.core.result import Result

Verdict = Literal["faster", "slower", "inconclusive"]
Metric = Literal["solved_per_hour", "tasks_per_hour"]
IntervalBasis = Literal["launches", "batch_means", "simulator_error"]


class Comparison(Result, kw_only=True):
    source: Source
    metric: Metric
    baseline: float | None  # in `metric`, as the mean over launches
    candidate: float | None
    control: float | None = None  # the baseline, cut to the candidate's KV size
    reverse_control: float | None = None  # the candidate, with the baseline's KV size

    change: float | None  # −0.56 is 56% fewer
    interval: tuple[float, float] | None  # around `change`, at 95%
    interval_basis: IntervalBasis | None
    provisional: bool
    memory_share: float | None
    verdict: Verdict
    why_no_interval: str | None = None  # a sentence; the verdict is then inconclusive

    launches: tuple[int, int] = (1, 1)  # of the baseline and of the candidate
    adds_speculation: bool = False
    like_for_like: bool = True  # the same tasks, agents, model, card and source

    # These need more than the runs: a plain benchmark, a simulation, a check of the answers.
    plain_change: float | None = None  # in output tokens a second, on short prompts at 8 streams
    turning_acceptance: float | None = None  # simulated: the first draft's acceptance at which the arms would tie
    acceptance_can_turn: bool | None = None  # False: they would tie at no acceptance; None: not simulated
    answers: Literal["equivalent", "not_equivalent", "inconclusive"] | None = None  # from the lossless check

    warnings: list[str] = []
