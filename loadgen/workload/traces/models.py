"""Which models a log's calls went to. One server serves one."""

from collections import Counter
from collections.abc import Iterable, Iterator
from sys import intern

from loadgen.core.errors import InputError
from loadgen.workload.traces.calls import Call
from loadgen.workload.traces.notes import Notes

MODELS_NAMED = 5


class Models:
    def __init__(self, wanted: str | None) -> None:
        self._wanted = wanted and _plain(wanted)
        self._calls = Counter[str]()

    def chosen(self, calls: Iterable[Call]) -> Iterator[Call]:
        for call in calls:
            if call.model:
                call.model = _plain(call.model)
                self._calls[call.model] += not call.failed
            if self._wanted in (None, call.model):
                yield call

    def conclude(self, notes: Notes) -> None:
        """Once the calls are read."""
        calls = +self._calls
        named = ", ".join(f"{name} ({count:,})" for name, count in calls.most_common(MODELS_NAMED))
        named = "".join(filter(str.isprintable, named)) or "none that it names"
        if self._wanted and self._wanted not in calls:
            raise InputError(f"--trace-model: the log has no call to {self._wanted}. Its calls go to {named}.")
        if len(calls) > 1 and not self._wanted:
            notes.add(
                f"The log holds calls to {len(calls):,} models, and the figures are for one server that takes them "
                f"all. Most go to {named}. --trace-model chooses one."
            )


def _plain(name: str) -> str:
    """Gateways put the provider before a name in some records and not in others."""
    return intern(name.rpartition("/")[2][:80])
