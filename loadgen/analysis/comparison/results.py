"""How a candidate differs from its baseline. The fields are the JSON keys."""

from typing import Literal

from msgspec import Struct

from loadgen.analysis.estimate import Basis, Estimate
from loadgen.analysis.estimate import Verdict as Verdict
from loadgen.analysis.run.summary import Requirement
from loadgen.core.records import Source
from loadgen.core.result import Result
from loadgen.core.warnings import Caveat

Metric = Literal["solved_per_hour", "tasks_per_hour"]
AcceptanceBasis = Literal["assumed", "from_text", "synthetic", "forced_text"]
DifferenceKind = Literal["flag", "environment", "metrics", "version", "start", "deployment", "load"]

SPECULATION = "--speculative-config"


class Difference(Struct, frozen=True):
    """One thing that the two arms did not share. A value of `None` was not set."""

    kind: DifferenceKind
    name: str
    baseline: str | None
    candidate: str | None


class Gate(Struct, kw_only=True):
    """--max-loss."""

    max_loss: float
    passed: bool  # the runs can be compared, and the change is no worse than the limit
    certain: bool  # the whole interval lies on one side of the limit


class Comparison(Result, kw_only=True):
    source: Source
    metric: Metric
    baseline: float | None  # in `metric`, as the mean over launches
    candidate: float | None
    control: float | None = None  # the baseline, cut to the candidate's KV size
    reverse_control: float | None = None  # the candidate, with the baseline's KV size

    change: float | None  # −0.56 is 56% fewer
    interval: tuple[float, float] | None  # around `change`, at 95%
    interval_basis: Basis | None
    provisional: bool
    memory_share: float | None
    verdict: Verdict
    why_no_interval: str | None = None  # a sentence; the verdict is then inconclusive
    too_short: bool = False  # that reason is only the runs' length
    comparable: bool = True  # false where that reason spoils the ratio of any figure, as other work does
    gate: Gate | None = None
    requirements: list[Requirement] = []

    launches: tuple[int, int] = (1, 1)  # of the baseline and of the candidate
    differences: list[Difference] = []  # between the servers
    load_differences: list[Difference] = []
    flags_recorded: bool | None = None  # by both arms; where not, `differences` may lack some
    adds_speculation: bool = False
    drops_speculation: bool = False
    acceptance_basis: AcceptanceBasis | None = None  # where an arm's draft acceptance was not its model's own
    like_for_like: bool = True  # the same tasks, agents, model, card and source

    # These need more than the runs: a plain benchmark, a simulation, a check of the answers.
    plain_change: float | None = None  # in output tokens a second, on short prompts at 8 streams
    speculation: str | None = None  # such as mtp-2, of the one arm that drafts
    break_even_length: float | None = None  # simulated: the tokens a step with which the arms would tie
    published_lengths: tuple[float, float] | None = None  # the least and the most, of that method at that depth
    turning_acceptance: float | None = None  # the first draft's acceptance at that tie
    acceptance_can_turn: bool | None = None  # False: they would tie at no acceptance; None: not simulated
    answers: Literal["equivalent", "not_equivalent", "inconclusive"] | None = None  # from the lossless check

    warnings: list[Caveat] = []

    @property
    def ratio(self) -> Estimate:
        """The candidate's rate over the baseline's."""
        interval = self.interval and (1 + self.interval[0], 1 + self.interval[1])
        return Estimate(1 + (self.change or 0), interval, self.interval_basis)

    @property
    def sole_difference(self) -> Difference | None:
        """The one setting that may be credited with the change."""
        alone = self.flags_recorded and len(self.differences) == 1 and not self.load_differences
        return self.differences[0] if alone else None

    @property
    def only_adds_speculation(self) -> bool:
        return self.adds_speculation and self.sole_difference is not None and self.sole_difference.name == SPECULATION
