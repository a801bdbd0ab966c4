"""What a reader skipped, mended or assumed: one warning for each kind, however often it happened."""

from collections import Counter

from loadgen.core.warnings import Caveat, Kind


class Notes:
    def __init__(self) -> None:
        self._counts = Counter[str]()
        self._first_places: dict[str, str | None] = {}

    def add(self, text: str, where: str | None = None, times: int = 1) -> None:
        """`text` has `{}` where the count and the first place belong."""
        if times:
            self._counts[text] += times
            self._first_places.setdefault(text, where)

    def warnings(self) -> list[Caveat]:
        return [Caveat(Kind.MENDED_INPUT, text.replace("{}", self._tally(text))) for text in self._counts]

    def _tally(self, text: str) -> str:
        count, where = self._counts[text], self._first_places[text]
        return f"({count:,}; first at {where})" if where else f"({count:,})"
