"""What a study found, and how its arms rank. The fields are the JSON keys, and study.json holds them."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from loadgen.analysis.comparison.results import Comparison, Metric
from loadgen.analysis.estimate import Estimate
from loadgen.analysis.run.summary import Requirement, Summary
from loadgen.core.records import Source
from loadgen.core.result import Result
from loadgen.core.warnings import Caveat
from loadgen.lossless.results import LosslessComparison

FORMAT = 1

Role = Literal["baseline", "candidate", "control", "reverse_control"]

_OUT_OF_THE_RUNNING = ("no_verdict", "changes_answers")


class ArmReport(Struct, kw_only=True):
    """How one arm was run. Secrets are masked."""

    role: Role
    label: str  # for people, such as "MTP 1"
    vllm_version: str | None = None  # as simulated, or as its server said
    command: str | None = None  # None for a server that was already up
    url: str | None = None
    flags: list[str] = []  # those that not every arm has, after any such variables, as a real server takes them
    choices: list[str] = []  # what else sets it apart, such as "8 agents"
    serve_command: str | None = None  # `command`, without what is only for the simulator
    baseline: str | None = None  # a candidate's: the arm that it is compared with
    control: str | None = None  # a candidate's; several may name the same one
    reverse_control: str | None = None
    runs: list[str] = []  # the agents' run folders within the study's, one a launch
    plain_tokens_per_s: dict[int, float | None] = {}  # by the number of streams
    failure: str | None = None  # why it has no result
    interrupted: bool = False  # the study ended during its first launch

    @property
    def is_control(self) -> bool:
        return self.role in ("control", "reverse_control")


class Rank(Struct, kw_only=True):
    """One of the scenario's own arms. The change, interval and verdict are against its own baseline."""

    arm: str
    flags: list[str]
    rate: float | None  # in the study's metric, as the mean over launches
    change: float | None = None
    interval: tuple[float, float] | None = None
    verdict: Literal["baseline", "faster", "slower", "inconclusive", "no_verdict", "changes_answers"]


class Recommendation(Struct, kw_only=True):
    """The fastest of the baselines and of the candidates that clearly beat theirs."""

    arm: str
    flags: list[str]
    command: str | None
    ties: list[str]  # the arms that the noise does not tell from it


class PlanCheck(Struct, kw_only=True):
    """A plan's prediction beside the result. `None` is what the runs could not tell."""

    arm: str
    held: bool | None
    predicted_change: float | None  # against its baseline; None where the plan changed nothing
    change: float | None
    gain_held: bool | None
    predicted_per_hour: float
    tasks_per_hour: float | None
    rate_held: bool | None
    missed_limits: dict[str, float]  # the p95 of each, by a summary's key


class Study(Result, kw_only=True):
    format: int = FORMAT
    name: str
    description: str | None = None
    source: Source
    status: Literal["finished", "interrupted"]
    folder: str
    vllm_version: str | None = None  # of a simulated study, for the arms that have none of their own
    arms: dict[str, Summary]  # those with a result, controls included; of several launches, the median one
    comparisons: dict[str, Comparison]  # by candidate
    details: dict[str, ArmReport]  # every arm, in the order to show them
    lossless: dict[str, LosslessComparison] = {}  # by candidate
    ranking: list[Rank] = []  # fastest first, and then those that cannot be judged
    recommendation: Recommendation | None = None
    plan_check: PlanCheck | None = None
    requirements: list[Requirement] = []
    warnings: list[Caveat] = []

    @property
    def own_arms(self) -> list[str]:
        """The scenario's, without the controls."""
        return [name for name, report in self.details.items() if not report.is_control]

    @property
    def has_several_baselines(self) -> bool:
        return len({self.details[name].baseline or name for name in self.own_arms}) > 1

    @property
    def passed_gates(self) -> bool:
        """--max-loss and --require."""
        gates = [comparison.gate for comparison in self.comparisons.values() if comparison.gate]
        return all(gate.passed for gate in gates) and all(each.passed for each in self.requirements)

    @property
    def failed(self) -> bool:
        """One of the scenario's own arms finished no task, changed the answers, or did not pass a gate."""
        changed_answers = any(check.verdict == "not_equivalent" for check in self.lossless.values())
        all_worked = all(name in self.arms and self.arms[name].tasks for name in self.own_arms)
        return changed_answers or not self.passed_gates or not all_worked

    @property
    def metric(self) -> Metric:
        graded = all(summary.solved is not None for summary in self.arms.values() if summary.tasks)
        agreed = all(comparison.metric == "solved_per_hour" for comparison in self.comparisons.values())
        return "solved_per_hour" if graded and agreed else "tasks_per_hour"

    def rate(self, name: str) -> float | None:
        """Over the arm's launches, as a verdict has it. An arm that no verdict uses gives its median launch."""
        for candidate, comparison in self.comparisons.items():
            report = self.details[candidate]
            rates = {
                report.control: comparison.control,
                report.reverse_control: comparison.reverse_control,
                report.baseline: comparison.baseline,
                candidate: comparison.candidate,
            }
            if (rate := rates.get(name)) and comparison.metric == self.metric:
                return rate
        summary = self.arms[name]
        return summary.solved_per_hour if self.metric == "solved_per_hour" else summary.tasks_per_hour

    def table(self) -> list[Mapping[str, object]]:
        changes = {name: comparison.change for name, comparison in self.comparisons.items()}
        return [{"arm": name, **arm.main_figures(), "change": changes.get(name)} for name, arm in self.arms.items()]


def ranked(study: Study) -> Study:
    ranks = (_rank(study, name) for name in study.own_arms if name in study.arms)
    ranking = sorted(ranks, key=lambda rank: (rank.verdict in _OUT_OF_THE_RUNNING, -(rank.rate or 0)))
    best = next((rank for rank in ranking if rank.verdict in ("baseline", "faster")), None)
    unfinished = study.status != "finished" and len(ranking) < len(study.own_arms)
    if best is None or unfinished:
        return replace(study, ranking=ranking, recommendation=None)
    report = study.details[best.arm]
    ties = [rank.arm for rank in ranking if rank is not best and _is_tie(study, best, rank)]
    command = report.serve_command or report.command
    return replace(
        study,
        ranking=ranking,
        recommendation=Recommendation(arm=best.arm, flags=best.flags, command=command, ties=ties),
    )


def _rank(study: Study, name: str) -> Rank:
    """A baseline stands only if some candidate could be judged against it."""
    rank = Rank(arm=name, flags=study.details[name].flags, rate=study.rate(name), verdict="no_verdict")
    if (comparison := study.comparisons.get(name)) is None:
        return replace(rank, verdict="baseline") if _margins(study, name) else rank
    rank = replace(rank, change=comparison.change, interval=comparison.interval)
    if _changes_answers(study, name):
        return replace(rank, verdict="changes_answers")
    return replace(rank, verdict=comparison.verdict) if comparison.interval else rank


def _changes_answers(study: Study, name: str) -> bool:
    """So does an arm that only repeats the answers of a candidate which changed them."""
    unseen = dict(study.comparisons)
    while comparison := unseen.pop(name, None):
        if comparison.answers == "not_equivalent":
            return True
        name = str(study.details[name].baseline)
    return False


def _margins(study: Study, name: str) -> list[float]:
    """For each comparison that the arm is in, how far the true ratio may exceed the one that was found."""
    return [
        comparison.ratio.margins[1]
        for candidate, comparison in study.comparisons.items()
        if name in (candidate, study.details[candidate].baseline) and comparison.interval and comparison.ratio.value
    ]


def _is_tie(study: Study, best: Rank, other: Rank) -> bool:
    """Two arms that were not compared directly are taken to be as uncertain as the comparisons that they are in."""
    if other.verdict in _OUT_OF_THE_RUNNING or study.details[best.arm].baseline == other.arm:
        return False
    if study.details[other.arm].baseline == best.arm:
        return other.verdict == "inconclusive"
    margin = max([0.0, *_margins(study, best.arm), *_margins(study, other.arm)])
    return Estimate.within((other.rate or 0) / (best.rate or 1), margin, margin, None).verdict != "slower"
