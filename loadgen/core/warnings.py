"""What a reader must know before trusting a result. Code decides on a warning's kind, and never on its words."""

from collections.abc import Iterable
from enum import StrEnum, auto
from typing import Self


class Kind(StrEnum):
    """The names are stored, so one that was released keeps its meaning."""

    # How a run went
    PARTIAL = auto()
    FAILED_TASKS = auto()
    TIMEOUTS = auto()
    TOO_LONG = auto()
    STEP_LIMIT = auto()
    CUT_REPLIES = auto()
    FEW_TASKS = auto()
    NOT_STEADY = auto()
    OVERLOADED = auto()
    CLIENT_LIMITS = auto()
    OTHER_TRAFFIC = auto()
    UNFORCED_LENGTHS = auto()

    # What it could not measure
    NOT_GRADED = auto()
    NO_ENERGY = auto()
    NO_METRICS = auto()
    UNKNOWN_FIGURE = auto()

    # The server
    QUEUEING = auto()
    LOST_REUSE = auto()
    UNUSED_SETTING = auto()
    MAY_NOT_START = auto()
    SERVER_FAULT = auto()
    OTHER_RELEASE = auto()

    # What a simulation rests on
    EXTRAPOLATED = auto()
    POOR_FIT = auto()
    NOT_MODELLED = auto()
    ASSUMED = auto()
    ASSUMED_ACCEPTANCE = auto()
    INEXACT_ACCEPTANCE = auto()

    # The input
    LEFT_OUT = auto()
    MENDED_INPUT = auto()

    # Comparisons
    NO_INTERVAL = auto()
    NOT_COMPARABLE = auto()
    NO_CONTROL = auto()

    UNKNOWN = auto()  # of a file that holds only the words


class Caveat(str):
    """A warning. It is also its own text, the cause and then the cure, which is all that JSON and most programs see."""

    __slots__ = ("cause", "cure", "kind")
    kind: Kind
    cause: str
    cure: str

    def __new__(cls, kind: Kind, cause: str, cure: str = "") -> Self:
        caveat = super().__new__(cls, f"{cause} {cure}" if cure else cause)
        caveat.kind, caveat.cause, caveat.cure = kind, cause, cure
        return caveat

    def __reduce__(self) -> tuple[type[Self], tuple[Kind, str, str]]:
        return type(self), (self.kind, self.cause, self.cure)

    def about(self, subject: str) -> "Caveat":
        """The same warning, said of one among several arms, cards or recordings."""
        return Caveat(self.kind, f"{subject}: {self.cause}", self.cure)


def of_kind(warnings: Iterable[str], *kinds: Kind) -> list[Caveat]:
    return [warning for warning in warnings if isinstance(warning, Caveat) and warning.kind in kinds]
