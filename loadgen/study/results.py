"""What a study found. The fields are the JSON keys, and study.json holds them."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from loadgen.analysis.comparison.results import Comparison
from loadgen.analysis.run.summary import Summary
from loadgen.core.records import Source
from loadgen.core.result import Result
from loadgen.lossless.results import LosslessComparison

FORMAT = 1

Role = Literal["baseline", "candidate", "control", "reverse_control"]


class ArmReport(Struct, kw_only=True):
    """How one arm was run. Secrets are masked."""

    role: Role
    label: str  # for people, such as "MTP 1"
    command: str | None = None  # None for a server that was already up
    url: str | None = None
    baseline: str | None = None  # a candidate's: the arm that it is compared with
    control: str | None = None  # a candidate's; several may name the same one
    reverse_control: str | None = None
    runs: list[str] = []  # the agents' run folders within the study's, one a launch
    plain_tokens_per_s: dict[int, float | None] = {}  # by the number of streams
    failure: str | None = None  # why it has no result


class Study(Result, kw_only=True):
    format: int = FORMAT
    name: str
    description: str | None = None
    source: Source
    status: Literal["finished", "interrupted"]
    folder: str
    arms: dict[str, Summary]  # those with a result, controls included; of several launches, the median one
    comparisons: dict[str, Comparison]  # by candidate
    details: dict[str, ArmReport]  # every arm, in the order to show them
    lossless: dict[str, LosslessComparison] = {}  # by candidate
    warnings: list[str] = []

    @property
    def failed(self) -> bool:
        """One of the scenario's own arms finished no task, or changed the answers."""
        own = (name for name, report in self.details.items() if report.role in ("baseline", "candidate"))
        changed_answers = any(check.verdict == "not_equivalent" for check in self.lossless.values())
        return changed_answers or not all(name in self.arms and self.arms[name].tasks for name in own)

    def table(self) -> list[Mapping[str, object]]:
        changes = {name: comparison.change for name, comparison in self.comparisons.items()}
        return [{"arm": name, **arm.main_figures(), "change": changes.get(name)} for name, arm in self.arms.items()]
