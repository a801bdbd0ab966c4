"""What a reader must know before trusting a result. Code decides on a warning's kind, and never on its words."""

from collections.abc import Iterable
from enum import StrEnum, auto
from typing import Self

import msgspec


class Kind(StrEnum):
    """The names are stored, so one that was released keeps its meaning."""

    # How a run went
    PARTIAL = auto()
    FAILED_TASKS = auto()
    TOO_LONG = auto()
    STEP_LIMIT = auto()
    CUT_REPLIES = auto()
    FEW_TASKS = auto()
    NOT_STEADY = auto()
    OVERLOADED = auto()
    CLIENT_LIMITS = auto()
    OTHER_TRAFFIC = auto()
    UNFORCED_LENGTHS = auto()
    FORCED_ACCEPTANCE = auto()

    # What it could not measure
    NO_ENERGY = auto()
    NO_METRICS = auto()
    UNKNOWN_FIGURE = auto()

    # The server
    QUEUEING = auto()
    LOST_REUSE = auto()
    UNUSED_SETTING = auto()
    MAY_NOT_START = auto()
    SERVER_FAULT = auto()
    WRONG_PARSER = auto()
    OTHER_RELEASE = auto()

    # What a simulation rests on
    EXTRAPOLATED = auto()
    POOR_FIT = auto()
    NOT_MODELLED = auto()
    ASSUMED = auto()
    ASSUMED_ACCEPTANCE = auto()
    INEXACT_ACCEPTANCE = auto()
    ACCEPTANCE_FROM_TEXT = auto()

    # The input
    LEFT_OUT = auto()
    MENDED_INPUT = auto()

    # Comparisons
    NO_INTERVAL = auto()
    NOT_COMPARABLE = auto()
    NO_CONTROL = auto()
    ACCEPTANCE_DECIDES = auto()
    OTHER_ANSWERS = auto()

    UNKNOWN = auto()  # of a file that holds only the words

    @classmethod
    def _missing_(cls, value: object) -> "Kind":
        """A later release may have stored a kind of its own."""
        return cls.UNKNOWN


Parts = tuple[Kind, str, str]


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

    @property
    def parts(self) -> Parts:
        return self.kind, self.cause, self.cure

    def __reduce__(self) -> tuple[type[Self], Parts]:
        return type(self), self.parts

    def about(self, subject: str) -> "Caveat":
        """The same warning, said of one among several arms, cards or recordings."""
        return Caveat(self.kind, f"{subject}: {self.cause}", self.cure)


def as_parts(warning: Caveat) -> Parts:
    """msgspec's `enc_hook`, for files that only loadgen reads. Where others do, the hook is `str`."""
    return warning.parts


def read_warning(wanted: type, stored: object) -> object:
    """msgspec's `dec_hook`. It takes a warning's parts, or its text."""
    if wanted is not Caveat:
        return stored
    return Caveat(Kind.UNKNOWN, stored) if isinstance(stored, str) else Caveat(*msgspec.convert(stored, Parts))


def of_kind(warnings: Iterable[str], *kinds: Kind) -> list[Caveat]:
    return [warning for warning in warnings if isinstance(warning, Caveat) and warning.kind in kinds]
