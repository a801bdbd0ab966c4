"""What a diagnosis found. The fields are the JSON keys."""

from pathlib import Path
from typing import Literal

from msgspec import Struct

from loadgen.core.files import read_stored
from loadgen.core.result import Result, Row
from loadgen.core.warnings import Caveat
from loadgen.diagnosis.observed import Observed
from loadgen.diagnosis.traffic import Traffic

FORMAT = 1
DIAGNOSIS_FILE = "diagnosis.json"

Cause = Literal[
    "evictions", "queueing", "prefix_caching_off", "changing_prompts", "speculation_loses", "uneven_replicas"
]


class Finding(Struct, kw_only=True):
    cause: Cause
    evidence: str
    cure: str
    flags: list[str] = []  # to add to `vllm serve`. A cure in the agent or the balancer has none
    change: float | None = None  # simulated, in tasks an hour with as many agents as today: 0.4 is 40% more
    change_range: tuple[float, float] | None = None
    could_be: list[str] = []  # other causes that would leave the same metrics
    doubt: str | None = None  # what the metrics cannot tell, and what would settle it


class Reproduced(Struct, kw_only=True):
    figure: str  # a key of `observed`
    measured: float
    simulated: float
    agrees: bool


class Headroom(Struct, kw_only=True):
    """Simulated, for one replica with its flags as they are."""

    max_ttft: float  # the limit on a later step's first token, at p95
    agents: int  # today
    most_agents: int  # within the limit, and while more of them still finish more. It may be 0
    change: float  # in tasks an hour


class Diagnosis(Result, kw_only=True):
    format: int = FORMAT
    folder: str = ""
    period: str
    model: str | None
    card: str | None
    vllm_version: str | None
    kv_cache_tokens: int | None  # of one replica
    findings: list[Finding]
    why_unpriced: str | None = None
    headroom: Headroom | None = None
    observed: Observed
    traffic: Traffic  # fitted
    check: list[Reproduced] = []
    warnings: list[Caveat] = []

    def table(self) -> list[Row]:
        return [{name: getattr(each, name) for name in ("cause", "change", "cure")} for each in self.findings]


def read_diagnosis(folder: Path | str) -> Diagnosis:
    diagnosis = read_stored(
        Path(folder, DIAGNOSIS_FILE), Diagnosis, FORMAT, "the diagnosis.json of a loadgen diagnosis"
    )
    diagnosis.folder = str(folder)
    return diagnosis
