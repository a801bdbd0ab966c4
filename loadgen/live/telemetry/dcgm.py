"""Another machine's cards, through NVIDIA's DCGM exporter."""

import re
from collections import defaultdict
from collections.abc import Sequence

from loadgen.core.errors import InputError
from loadgen.live.http.client import Client
from loadgen.live.http.failure import RequestFailure
from loadgen.live.settings import metrics_page
from loadgen.live.telemetry.energy import NoEnergy, Reading
from loadgen.live.telemetry.metrics import read_samples

_MILLIJOULES = "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION"
_WATTS = "DCGM_FI_DEV_POWER_USAGE"
_UTILIZATION = "DCGM_FI_DEV_GPU_UTIL"
_WANTED_LINE = re.compile(rf"^(?:{_MILLIJOULES}|{_WATTS}|{_UTILIZATION})[{{ ].*", re.MULTILINE)


class DcgmMeter:
    source = "DCGM"
    interval_s = 0.5
    refreshes_slowly = True

    def __init__(self, client: Client, url: str, gpus: Sequence[str]) -> None:
        self.card: str | None = None
        self.warnings: list[str] = []
        self._client = client
        self._url = metrics_page("--dcgm-url", url)
        self._gpus = set(gpus)

    async def read(self) -> Reading:
        try:
            samples = list(read_samples(await self._client.get(self._url), _WANTED_LINE))
        except (RequestFailure, ValueError) as error:
            raise NoEnergy(f"--dcgm-url cannot be read: {error}") from error
        # Keyed by card, since the exporter repeats a card's figures for each of its MIG slices.
        cards: dict[str, dict[str, float]] = defaultdict(dict)
        found: set[str] = set()
        for name, labels, value, *_ in samples:
            names = {labels.get("gpu", ""), labels.get("UUID", "")}
            found |= names
            if not self._gpus or self._gpus & names:
                cards[labels.get("UUID") or labels.get("gpu", "")][name] = value
                self.card = labels.get("modelName")
        if not samples:
            raise NoEnergy(f"--dcgm-url exports neither {_MILLIJOULES} nor {_WATTS}.")
        if unknown := self._gpus - found:
            raise InputError(f"--gpu {','.join(sorted(unknown))}: the exporter has no such card.")
        if len(cards) > 1 and not self._gpus:
            self.warnings = [f"Energy is the sum of all {len(cards)} cards at --dcgm-url. --gpu picks the server's."]

        def of_all_cards(name: str) -> list[float]:
            values = [card[name] for card in cards.values() if name in card]
            return values if len(values) == len(cards) else []

        millijoules, watts, utilization = map(of_all_cards, (_MILLIJOULES, _WATTS, _UTILIZATION))
        return Reading(
            joules=sum(millijoules) / 1000 if millijoules else None,
            watts=sum(watts) if watts else None,
            utilization=min(utilization) / 100 if utilization else None,
        )
